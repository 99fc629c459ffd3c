// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// What a thread asked for and did not get, and who had it. The sleep that follows is a wait for that.
#pragma once
#include "samples.h"

enum { LOCK_DEFERRED = 1, AT_FDCWD = -100, MAX_FD = 1 << 20 };
enum { ENOENT = 2, EAGAIN = 11, EBUSY = 16, EEXIST = 17, ECONNREFUSED = 111, EINPROGRESS = 115 };

INLINE void refuse(struct thread *thread, s64 call, u64 object, enum doing doing, u32 holder) {
    thread->refused_ns = monotonic_ns();
    thread->refused_call = call;
    thread->refused_object = object;
    thread->refused_doing = doing;
    thread->refused_by = holder;
}

NOINLINE int after_locking(struct inode *inode, struct file_lock *lock, s32 result, bool is_flock) {
    struct task_struct *task = current_task();
    if (!lock)
        return 0;
    u32 tid = tid_of(task), number = READ(inode->i_ino);
    if (!result) {
        note_locker(number, task);
        return 0;
    }
    struct thread *thread = map_lookup(&threads, &tid);
    if (thread && (result == -EAGAIN || result == LOCK_DEFERRED)) {
        struct file_lock_context *all = READ(inode->i_flctx);
        u64 list = (u64)all + (is_flock ? OFFSET(all->flc_flock) : OFFSET(all->flc_posix));
        u32 holder = blocking_pid(list, (u64)READ(lock));
        thread->refused_inode = number;
        refuse(thread, syscall_of(task).number, file_key(locked_file(lock), task), ON_FILE_LOCK,
               holder);
    }
    return 0;
}

SEC("tp_btf/flock_lock_inode") int on_flock(u64 *args) {
    return after_locking((void *)args[0], (void *)args[1], args[2], 1);
}

SEC("tp_btf/posix_lock_inode") int on_posix_lock(u64 *args) {
    return after_locking((void *)args[0], (void *)args[1], args[2], 0);
}

// This slows every system call on the host, so it is attached only while a slow job keeps sleeping.
SEC("tp_btf/sys_exit") int on_failed_call(u64 *args) {
    s64 error = -args[1];
    if (error != ENOENT && error != EAGAIN && error != EBUSY && error != EEXIST &&
        error != ECONNREFUSED && error != EINPROGRESS)
        return 0;
    struct task_struct *task = current_task();
    u32 tid = tid_of(task);
    struct thread *thread = map_lookup(&threads, &tid);
    if (!thread || monotonic_ns() - thread->timed_out_ns >= RETRY_NS)
        return 0;
    struct syscall call = syscall_of(task);
    struct sample found = {};
    struct file *file;
    u32 operand = operand_of(call.number);
    if (operand == A_PATH) {
        bool is_second = (s32)call.first_argument == AT_FDCWD || call.first_argument < MAX_FD;
        found.object = text_key((void *)(is_second ? call.second_argument : call.first_argument), 1);
    } else if (operand == AN_ADDRESS) {
        found.object = address_key((void *)call.second_argument);
    } else if (operand == AN_FD && (file = open_file(task, call.first_argument))) {
        on_file(&found, file, task);
    }
    if (found.object || found.doing)
        refuse(thread, call.number, found.object, RETRYING, 0);
    return 0;
}
