// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Time that tasks spend finding free memory for themselves.
#pragma once
#include "identity.h"

INLINE int reclaim_begins(bool is_host_short) {
    struct task_struct *task = current_task();
    u32 tid = tid_of(task);
    struct thread *thread = map_lookup(&threads, &tid);
    if (thread)
        thread->reclaim_since_ns = monotonic_ns();
    struct usage_key key = {.kind = RECLAIM, .resource = is_host_short, .pid = pid_of(task)};
    if (!(task->flags & PF_KTHREAD) && add_usage(&key, 0, 0))
        name_task(task);
    return 0;
}

INLINE int reclaim_ends(void) {
    u32 tid = tid_of(current_task());
    struct thread *thread = map_lookup(&threads, &tid);
    if (thread && thread->reclaim_since_ns) {
        u64 since_ns = MAX(thread->reclaim_since_ns, thread->since_ns);
        thread->reclaim_since_ns = 0;
        thread->reclaim_ns += monotonic_ns() - since_ns;
    }
    return 0;
}

// Their arguments differ between kernels, and none is needed.
#define RECLAIM_PROBES(event, is_host_short)                                                       \
    SEC("raw_tp/" #event "_begin") int on_##event##_begin(void *args) {                            \
        return reclaim_begins(is_host_short);                                                      \
    }                                                                                              \
    SEC("raw_tp/" #event "_end") int on_##event##_end(void *args) { return reclaim_ends(); }

RECLAIM_PROBES(mm_vmscan_direct_reclaim, 1)
RECLAIM_PROBES(mm_vmscan_memcg_reclaim, 0)
RECLAIM_PROBES(mm_compaction, 1)
