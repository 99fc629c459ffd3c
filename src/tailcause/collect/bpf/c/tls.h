// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Finds HTTP/1.x requests under TLS by whose turn it is, and by the records' types and lengths.
#pragma once
#include "buffers.h"
#include "connection.h"

enum { RECORD_CIPHER_CHANGE = 20, RECORD_ALERT, RECORD_HANDSHAKE, RECORD_DATA };
enum { RECORD_HEADER = 5, LONGEST_RECORD = 16384 + 2048, TLS13_OVERHEAD = 17 };
// Lengths before encryption.
enum {
    ALERT = 2,
    KEY_UPDATE = 5,
    LAST_CHUNK = 5,
    TLS12_FINISHED = 16,
    DONE_CHUNK = 19,       // "data: [DONE]" as a chunk
    CONTINUE = 25,         // "HTTP/1.1 100 Continue"
    SHORTEST_REQUEST = 27, // with a Host header; the control frames of HTTP/2 are shorter
    FINISHED_SHA256 = 36,
    FINISHED_SHA384 = 52,
    SHORT_TICKET = 57,
    SHORTEST_REPLY = 61, // a status line and a date are longer, and HTTP/2's settings shorter
};
#define MOST_RECORD_STEPS 16
#define HANDSHAKE_SLACK_NS 25000000 // for the client to check the certificate

// The length after the header, or 0 if this is no record.
INLINE u32 record_length(union glimpse *seen) {
    u8 *b = seen->bytes;
    u32 length = b[3] << 8 | b[4];
    bool is_record = b[0] >= RECORD_CIPHER_CHANGE && b[0] <= RECORD_DATA && b[1] == 3 && b[2] <= 3;
    return is_record && length <= LONGEST_RECORD ? length : 0;
}

// The sizes of HTTP/2's acknowledgement, window update, ping, and the first two together.
INLINE bool is_control_frame(s32 plain) {
    return plain == 9 || plain == 13 || plain == 17 || plain == 22;
}

INLINE void follow_handshake(struct connection *c, u32 type, u32 length) {
    u32 plain = length - TLS13_OVERHEAD;
    if (type == RECORD_DATA) { // TLS 1.3 disguises the end of its handshake
        c->is_finishing = c->expects_tickets = 1;
        if (plain == FINISHED_SHA256 || plain == FINISHED_SHA384)
            c->turn = IDLE;
    } else if (type == RECORD_CIPHER_CHANGE) {
        c->is_finishing = 1;
    } else if (c->is_finishing && length >= 2 * TLS12_FINISHED && length <= 6 * TLS12_FINISHED) {
        c->tls_overhead = length - TLS12_FINISHED;
        c->turn = IDLE;
    }
}

// A client that connects in order to ask also waits for the handshake.
INLINE void include_handshake(struct connection *c, u64 round_trip_ns) {
    struct exchange *x = &c->exchange;
    // The longer it queued, the more would be lost by taking it for a connection made in advance.
    u64 slack_ns = HANDSHAKE_SLACK_NS + 2 * round_trip_ns + c->hello_queue_ns;
    if (c->hello_ns && x->start_ns < c->handshake_ns + slack_ns) {
        x->start_ns = c->hello_ns;
        x->queue_ns += c->hello_queue_ns;
    }
    c->hello_ns = 0;
}

// Walks the records before a request. Returns true while there is more of this read to follow.
__attribute__((noinline)) int follow_records(struct connection *c, struct cursor *cursor,
                                             u64 now_ns, u64 round_trip_ns) {
    if (!c || !cursor)
        return 0;
    if (c->record_left)
        return skip(cursor, &c->record_left) && cursor->left;
    union glimpse seen = {};
    look(cursor, &seen);
    u32 type = seen.bytes[0], length = record_length(&seen);
    s32 plain = length - c->tls_overhead;
    if (!length) {
        if (c->turn == HANDSHAKE)
            c->protocol = UNKNOWN, c->turn = IDLE;
        return 0;
    }
    if (c->turn == HANDSHAKE) {
        follow_handshake(c, type, length);
    } else if (c->unread_bytes && !is_control_frame(plain)) { // a body that was answered unread
        c->unread_bytes -= MIN(c->unread_bytes, RECORD_HEADER + length);
    } else if (type == RECORD_DATA && plain >= SHORTEST_REQUEST) {
        begin_request(c, cursor->left, now_ns);
        include_handshake(c, round_trip_ns);
        if (c->protocol == TLS)
            remember(c);
        return 0;
    } else if (type == RECORD_DATA && plain > KEY_UPDATE) {
        give_up(c, INTERLEAVED);
        return 0;
    }
    c->record_left = RECORD_HEADER + length;
    return 1;
}

INLINE void tls_read(struct connection *c, struct cursor *cursor, u64 now_ns, u64 round_trip_ns) {
    if (c->turn == READING) {
        c->exchange.request_bytes += cursor->left;
        return;
    }
    for (int step = 0; step < MOST_RECORD_STEPS; step++)
        if (!follow_records(c, cursor, now_ns, round_trip_ns))
            break;
}

__attribute__((noinline)) int tls_wrote(struct connection *c, struct cursor *cursor, u64 now_ns) {
    if (!c || !cursor)
        return 0;
    if (c->turn == HANDSHAKE) {
        c->handshake_ns = now_ns;
        if (c->expects_tickets) // the client's last flight was not split as we expected
            c->turn = IDLE, c->expects_tickets = 0;
        return 0;
    }
    union glimpse seen = {};
    look(cursor, &seen);
    struct exchange *x = &c->exchange;
    u32 length = record_length(&seen), size_bytes = cursor->left, whole = RECORD_HEADER + length;
    s32 plain = length - c->tls_overhead;
    bool is_data = seen.bytes[0] == RECORD_DATA, is_alone = length && size_bytes == whole;
    if (is_alone && (!is_data || plain == ALERT))
        return 0;
    if (c->turn != REPLYING) {
        // OpenSSL sends two session tickets of one length, even if it has read a request by then.
        bool are_tickets = c->expects_tickets && length &&
                           (plain == SHORT_TICKET || (!is_alone && size_bytes % whole == 0));
        c->expects_tickets = 0;
        if (c->turn == IDLE)
            c->handshake_ns = now_ns;
        if (are_tickets || (length && !is_data) || plain == CONTINUE || plain == KEY_UPDATE)
            return 0;
        if (length && plain < SHORTEST_REPLY)
            give_up(c, INTERLEAVED);
        if (c->turn == IDLE || c->protocol != TLS)
            return 0;
    }
    count_written(c, size_bytes, now_ns);
    x->traits = (x->traits | IS_ENCRYPTED) & ~HAS_LAST_CHUNK;
    if (c->turn == READING) {
        begin_reply(c, now_ns);
        c->reply.may_be_small = !is_unheard(c);
        forget(c); // whether more is owed cannot be seen
    } else if (is_alone && plain == LAST_CHUNK) {
        x->traits |= HAS_LAST_CHUNK;
    } else {
        count_chunk(x);
        c->reply.may_be_small &= x->chunks == 1;
        if (is_alone && plain == DONE_CHUNK && !is_unheard(c))
            x->traits |= HAS_SAID_DONE;
    }
    report(c, MAYBE_ENDED);
    return 0;
}
