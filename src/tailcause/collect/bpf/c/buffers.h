// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Looks into the buffers of the read or write call that the current task is in.
// What is looked at stays on the probe's stack.
#pragma once
#include "kernel.h"

#define GLIMPSE_BYTES 64

struct iovec { u64 at, size; };
struct cursor {
    struct iovec part; // what is left of the current buffer
    u64 next_part;     // the address of the next iovec, or 0
    u64 left;          // of all the bytes that the call moved
};
union glimpse {
    u8 bytes[GLIMPSE_BYTES];
    u64 words[GLIMPSE_BYTES / 8];
};

// Up to eight characters as a little-endian word, to compare in one instruction.
#define LETTER(text, at) (at < sizeof(text) - 1 ? (u64)(u8)text[at % sizeof(text)] << 8 * at : 0)
#define WORD(text)                                                                                 \
    (LETTER(text, 0) | LETTER(text, 1) | LETTER(text, 2) | LETTER(text, 3) | LETTER(text, 4) |     \
     LETTER(text, 5) | LETTER(text, 6) | LETTER(text, 7))
#define EACH_BYTE(value) (0x0101010101010101ULL * (value))

// With sendfile, splice or io_uring there is no buffer, and every glimpse is empty.
INLINE struct cursor call_buffers(u64 size_bytes) {
    struct cursor cursor = {.left = size_bytes};
    struct transfer call = transfer_of(current_task());
    if (call.form == ONE_BUFFER)
        cursor.part = (struct iovec){call.argument, size_bytes};
    else if (call.form == VECTOR)
        cursor.next_part = call.argument;
    else if (call.form == MESSAGE) // msg_iov follows the name and its length
        read_user(&cursor.next_part, sizeof(u64), (void *)call.argument + 16);
    return cursor;
}

// Returns how many bytes lie together at the cursor, or 0 if they cannot be found.
__attribute__((noinline)) int bytes_together(struct cursor *cursor) {
    if (!cursor)
        return 0;
    for (int empty = 0; empty < 4 && !cursor->part.size && cursor->next_part; empty++) {
        read_user(&cursor->part, sizeof(cursor->part), (void *)cursor->next_part);
        cursor->next_part += sizeof(cursor->part);
    }
    return MIN(cursor->part.size, cursor->left);
}

// Returns how many bytes it copied. The rest of `seen` is zero.
__attribute__((noinline)) int look(struct cursor *cursor, union glimpse *seen) {
    if (!cursor || !seen)
        return 0;
    *seen = (union glimpse){};
    u64 size = (u32)bytes_together(cursor);
    asm volatile("" : "+r"(size)); // or the compiler bounds a copy, unseen by the verifier
    if (size > GLIMPSE_BYTES)
        size = GLIMPSE_BYTES;
    return read_user(seen, size, (void *)cursor->part.at) ? 0 : size;
}

// No further than `bytes_together`, unless to the very end.
INLINE void advance(struct cursor *cursor, u64 size_bytes) {
    cursor->part.at += size_bytes;
    cursor->part.size -= size_bytes;
    cursor->left -= size_bytes;
}

// Skips up to `*wanted` bytes, and counts them off. False if it could not move.
INLINE bool skip(struct cursor *cursor, u64 *wanted) {
    u64 size_bytes = cursor->left;
    if (*wanted < size_bytes) {
        size_bytes = (u32)bytes_together(cursor);
        size_bytes = MIN(size_bytes, *wanted);
    }
    advance(cursor, size_bytes);
    *wanted -= size_bytes;
    return size_bytes;
}
