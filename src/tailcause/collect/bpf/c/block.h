// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Who sends each disk how much, and how long the disk takes.
#pragma once
#include "identity.h"

MAP(dirtiers, MAP_LRU, u64, u32, 8192, 0); // a file's page cache -> who last wrote to it

INLINE int note_dirtier(u64 mapping) {
    struct task_struct *task = current_task();
    if (task->flags & PF_KTHREAD)
        return 0;
    u32 pid = pid_of(task), *known = map_lookup(&dirtiers, &mapping);
    if (!known || *known != pid) {
        map_update(&dirtiers, &mapping, &pid, ANY);
        name_task(task);
    }
    return 0;
}

// Kernels have one of the two; the loader asks BTF which.
SEC("raw_tp/writeback_dirty_folio") int on_dirty_folio(u64 *args) { return note_dirtier(args[1]); }
SEC("raw_tp/writeback_dirty_page") int on_dirty_page(u64 *args) { return note_dirtier(args[1]); }

SEC("tp_btf/block_bio_queue") int on_bio(u64 *args) {
    struct bio *bio = (void *)args[0];
    if (is_member(bio->bi_bdev)) // a copy of what was counted on the array or the volume
        return 0;
    struct task_struct *task = current_task();
    struct usage_key key = {.kind = DISK_SUBMIT, .resource = disk_number(bio->bi_bdev->bd_disk)};
    bool on_behalf = !task->pid || task->flags & PF_KTHREAD;
    if (on_behalf) {
        u64 mapping = (u64)bio->bi_io_vec->bv_page->mapping;
        u32 *dirtier = map_lookup(&dirtiers, &mapping);
        key.pid = dirtier ? *dirtier : 0;
    } else {
        key.pid = pid_of(task);
    }
    if (add_usage(&key, bio->bi_iter.bi_size, 0) && !on_behalf)
        name_task(task);
    return 0;
}

SEC("tp_btf/block_rq_complete") int on_request_done(u64 *args) {
    struct request *request = (void *)args[0];
    u64 start_ns = request->start_time_ns, now_ns = monotonic_ns();
    struct cpu *cpu = this_cpu();
    if (cpu)
        cpu->disk_done_us = now_ns / 1000;
    if (!start_ns || start_ns > now_ns)
        return 0;
    struct usage_key key = {.kind = DISK_DONE, .resource = disk_number(request_disk(request))};
    add_usage(&key, now_ns - start_ns, 0);
    return 0;
}
