// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Uprobes on CUDA's waits and NCCL's collectives. They never touch the ledger, as the scheduler
// can interrupt them: each call is sent as it is, and diagnosis lays it over the thread's time.
#pragma once
#include "identity.h"

struct gpu_call {
    u64 start_ns, end_ns, count, stream;
    u32 tid;
    u16 function, datatype;
};

// The attach cookie says which function was hit and where its arguments are (1-based, 0: none).
struct cookie {
    u16 function;
    u8 count_at, datatype_at, stream_at, awaits_return, unused, generation;
};

struct open_call {
    struct gpu_call call;
    u64 generation; // a call left open by an earlier attachment is stale
};

MAP(open_calls, MAP_LRU, u32, struct open_call, 4096, 0);
RING(gpu_ring, 2 << 20);

static u64 (*const attach_cookie)(void *context) = (void *)174;

INLINE struct cookie cookie_of(void *context) {
    u64 bits = attach_cookie(context);
    return *(struct cookie *)&bits;
}

INLINE u64 argument(void *context, u32 position) {
    struct pt_regs___x86 *x86 = context;
    struct pt_regs___arm *arm = context;
    u64 value = 0;
    if (!position || position > 8)
        return 0;
    if (!HAS_FIELD(x86->di)) {
        read_kernel(&value, sizeof(value), (void *)arm + (position - 1) * sizeof(u64));
        return value;
    }
    switch (position) {
    case 1:
        return READ(x86->di);
    case 2:
        return READ(x86->si);
    case 3:
        return READ(x86->dx);
    case 4:
        return READ(x86->cx);
    case 5:
        return READ(x86->r8);
    case 6:
        return READ(x86->r9);
    }
    read_user(&value, sizeof(value), (void *)READ(x86->sp) + (position - 6) * sizeof(u64));
    return value;
}

INLINE void send_gpu_call(struct gpu_call *call) {
    if (ring_output(&gpu_ring, call, sizeof(*call), NO_WAKEUP))
        count_loss(LOST_GPU_CALLS);
}

SEC("uprobe") int on_gpu_entry(void *context) {
    struct cookie cookie = cookie_of(context);
    struct open_call open = {.generation = cookie.generation};
    struct gpu_call *call = &open.call;
    call->start_ns = call->end_ns = monotonic_ns();
    call->tid = tid_of(current_task());
    call->function = cookie.function;
    call->count = argument(context, cookie.count_at);
    call->datatype = argument(context, cookie.datatype_at);
    call->stream = argument(context, cookie.stream_at);
    if (cookie.awaits_return)
        map_update(&open_calls, &call->tid, &open, ANY);
    else
        send_gpu_call(call);
    return 0;
}

SEC("uretprobe") int on_gpu_return(void *context) {
    u32 tid = tid_of(current_task());
    struct open_call *open = map_lookup(&open_calls, &tid);
    struct cookie cookie = cookie_of(context);
    if (!open || open->call.function != cookie.function || open->generation != cookie.generation)
        return 0;
    open->call.end_ns = monotonic_ns();
    send_gpu_call(&open->call);
    map_delete(&open_calls, &tid);
    return 0;
}
