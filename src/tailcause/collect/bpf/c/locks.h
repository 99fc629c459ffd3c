// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Who stood in the way of a file's lock. The kernel's list of locks has only the host's pids.
#pragma once
#include "identity.h"

#define MAX_LOCKS 64 // that are looked at, of one file
#define TAKEN_EARLIER 0x80000000 // marks the host's pid of a holder whose locking we did not see

enum { F_WRLCK = 1 };

// A process's last change to its locks on one file.
struct locker {
    u64 at_ns;
    u32 tid, unused;
};
MAP(lockers, MAP_LRU, u64, struct locker, 16384, 0);

INLINE u64 locker_key(u32 inode, u32 host_pid) { return (u64)inode << 32 | host_pid; }

INLINE struct locker *find_locker(u32 inode, u32 host_pid) {
    u64 key = locker_key(inode, host_pid);
    return map_lookup(&lockers, &key);
}

INLINE void note_locker(u32 inode, struct task_struct *task) {
    u64 key = locker_key(inode, task->tgid);
    struct locker now = {monotonic_ns(), tid_of(task)}, *known = map_lookup(&lockers, &key);
    if (known)
        *known = now;
    else
        map_update(&lockers, &key, &now, ANY);
    name_task(task);
}

// The host's pid behind the first lock in the list that conflicts, as the kernel itself finds it.
__attribute__((noinline)) int blocking_pid(u64 list_at, u64 wanted_at) {
    struct file_lock *wanted = (void *)wanted_at;
    struct list_head *link = (void *)list_at;
    s64 start = READ(wanted->fl_start), end = READ(wanted->fl_end);
    u64 owner = lock_owner(wanted);
    bool is_exclusive = lock_type(wanted) == F_WRLCK;
    for (int n = 0; n < MAX_LOCKS; n++) {
        link = READ(link->next);
        if (!link || (u64)link == list_at)
            break;
        struct file_lock *held = lock_of(link);
        if (lock_owner(held) != owner && (is_exclusive || lock_type(held) == F_WRLCK) &&
            READ(held->fl_start) <= end && READ(held->fl_end) >= start)
            return MAX(lock_pid(held), 0);
    }
    return 0;
}

// As a wait ends. A lock that is handed on wakes no one but the next in line, so whoever stood in
// the way at first may have let go long ago. Only one who held it for half the wait is named.
NOINLINE u32 lock_holder(struct thread *thread, u64 now_ns, bool is_woken) {
    u64 middle_ns = thread->since_ns + (now_ns - thread->since_ns) / 2;
    struct task_struct *waker = current_task();
    if (is_woken && waker->tgid == thread->refused_by)
        return tid_of(waker);
    // Its unlocking is noted only after this, so the change is its locking.
    struct locker *last = is_woken ? find_locker(thread->refused_inode, waker->tgid) : 0;
    if (last && last->at_ns < middle_ns)
        return tid_of(waker);
    if (!thread->refused_by)
        return 0;
    struct locker *first = find_locker(thread->refused_inode, thread->refused_by);
    if (!first)
        return thread->refused_by | TAKEN_EARLIER;
    bool has_let_go = is_woken && first->at_ns > thread->refused_ns && first->at_ns < middle_ns;
    return has_let_go || first->tid == thread->tid ? 0 : first->tid;
}
