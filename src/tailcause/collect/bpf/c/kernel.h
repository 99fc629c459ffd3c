// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The kernel fields that we read. `fields.py` finds each by name in the running kernel's BTF.
// Every difference between kernels is settled here, by asking whether a field exists.
#pragma once
#include "bpf.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ns_common { u32 inum; };
struct pid_namespace { struct ns_common ns; };
struct upid { int nr; struct pid_namespace *ns; };
struct pid { u32 level; struct upid numbers[1]; };
struct rb_root { struct rb_node *rb_node; };
struct kernfs_elem_dir { struct rb_root children; };
struct kernfs_node { u64 id; struct kernfs_elem_dir dir; };
struct kobject { struct kernfs_node *sd; };
struct cgroup { struct kernfs_node *kn; };
struct cgroup_subsys_state { struct cgroup *cgroup; };
struct task_group { struct cgroup_subsys_state css; };
struct css_set { struct cgroup *dfl_cgrp; };
struct rq { u64 clock; u64 prev_steal_time; u64 prev_steal_time_rq; };
struct cfs_rq {
    struct rq *rq;
    int throttle_count;
    u64 throttled_clock_self, throttled_clock_self_time;
    u64 throttled_clock_pelt_time, throttled_clock_task_time;
};
struct sched_entity { struct cfs_rq *cfs_rq; u64 sum_exec_runtime; };
struct sched_info { u64 last_queued, run_delay; };
struct super_block { u32 s_dev; };
struct list_head { struct list_head *next; };
struct file_lock_context { struct list_head flc_flock, flc_posix; };
struct inode { u16 i_mode; struct super_block *i_sb; u64 i_ino; struct file_lock_context *i_flctx; };
struct qstr { u64 hash_len; const char *name; };
struct dentry { struct dentry *d_parent; struct qstr d_name; };
struct vfsmount { struct dentry *mnt_root; };
struct mount { struct mount *mnt_parent; struct dentry *mnt_mountpoint; struct vfsmount mnt; };
struct path { struct vfsmount *mnt; struct dentry *dentry; };
struct fs_struct { struct path root; };
struct filename { const char *name; };
struct nameidata { struct filename *name; };
struct file { struct inode *f_inode; void *private_data; struct path f_path; };
struct file_lock_core {
    struct list_head flc_list;
    void *flc_owner;
    int flc_pid;
    u8 flc_type;
    struct file *flc_file;
};
struct file_lock {
    struct file_lock_core c;
    struct list_head fl_list;
    void *fl_owner;
    int fl_pid;
    u8 fl_type;
    struct file *fl_file;
    s64 fl_start, fl_end;
};
struct fdtable { u32 max_fds; struct file **fd; };
struct files_struct { struct fdtable *fdt; };
struct sigpending { struct { unsigned long sig[1]; } signal; };
struct task_struct {
    struct sigpending pending;
    u32 __state;
    u32 flags;
    int pid, tgid, exit_code;
    u64 start_time, utime, stime, min_flt, maj_flt;
    int nr_cpus_allowed;
    char comm[16];
    u32 in_iowait : 1;
    u32 in_memstall : 1;
    u64 jobctl;
    struct sched_entity se;
    struct sched_info sched_info;
    struct task_group *sched_task_group;
    struct task_struct *group_leader, *real_parent;
    struct pid *thread_pid;
    struct css_set *cgroups;
    struct files_struct *files;
    struct fs_struct *fs;
    struct nameidata *nameidata;
};
struct pt_regs___x86 { u64 orig_ax, di, si, dx, cx, r8, r9, sp, ax, ip; };
struct pt_regs___arm { u64 regs[31]; u64 pc, orig_x0; s32 syscallno; };

struct gendisk { int major, first_minor; };
struct block_device { struct gendisk *bd_disk; struct kobject *bd_holder_dir; };
struct page { void *mapping; };
struct bio_vec { struct page *bv_page; };
struct bvec_iter { u32 bi_size; };
struct bio { struct block_device *bi_bdev; struct bio_vec *bi_io_vec; struct bvec_iter bi_iter; };
struct request_queue { struct gendisk *disk; };
struct request { struct request_queue *q; struct gendisk *rq_disk; u64 start_time_ns; };

struct net { struct ns_common ns; };
typedef struct { struct net *net; } possible_net_t;
struct net_device { char name[16]; int ifindex; possible_net_t nd_net; };
struct in6_addr { u8 unused; };
struct sock_common {
    u16 skc_family, skc_num, skc_dport;
    u8 skc_state;
    u32 skc_daddr;
    struct in6_addr skc_v6_daddr;
    possible_net_t skc_net;
};
struct sock { struct sock_common __sk_common; u32 sk_max_ack_backlog; int sk_err; u8 sk_shutdown; };
struct minmax_sample { u32 v; };
struct minmax { struct minmax_sample s[3]; };
struct tcp_sock { u32 rcv_nxt, copied_seq, write_seq, snd_una, srtt_us; struct minmax rtt_min; };
struct sockaddr_un { u16 sun_family; };
struct unix_address { struct sockaddr_un name[0]; };
struct unix_sock { struct unix_address *addr; struct sock *peer; };
struct inet_connection_sock { u8 icsk_ca_state : 5; };
struct socket { struct sock *sk; };
struct sk_buff {
    struct net_device *dev;
    struct sock *sk;
    u32 len;
    u16 protocol, network_header;
    u8 *head, *data;
};
struct dql { u32 num_queued, num_completed; };
struct netdev_queue { struct net_device *dev; struct dql dql; };
struct gnet_stats_queue { u32 backlog, drops; };
struct qdisc_skb_head { u32 qlen; };
struct Qdisc {
    u32 flags;
    struct qdisc_skb_head q;
    struct gnet_stats_queue qstats, *cpu_qstats;
    long privdata[0];
};
struct ptr_ring { int producer, consumer_head, size; struct sk_buff **queue; };
struct skb_array { struct ptr_ring ring; };
struct pfifo_fast_priv { struct skb_array q[3]; };
struct bpf_array { void *pptrs[0]; };
#pragma clang attribute pop

enum { TASK_INTERRUPTIBLE = 1, TASK_UNINTERRUPTIBLE = 2, TASK_WAKING = 0x200 };
enum { TASK_STOPPED = 4, TASK_STOPPED_OR_TRACED = 12 };
enum { TASK_FROZEN = 0x8000, JOBCTL_TRAP_FREEZE = 1 << 23 };
enum { PF_EXITING = 4, PF_KTHREAD = 0x200000 };
enum { VEC_TIMER = 1, VEC_NET_TX = 2, VEC_NET_RX = 3, VEC_BLOCK = 4 };
enum { TCQ_F_CPUSTATS = 0x20 };
enum { AF_UNIX = 1, AF_INET = 2, AF_INET6 = 10 };
enum { S_IFMT = 0170000, S_IFSOCK = 0140000, S_IFREG = 0100000 };
enum { S_IFBLK = 0060000, S_IFDIR = 0040000, S_IFIFO = 0010000 };
enum skb_drop_reason { SKB_DROP_REASON_NO_SOCKET = 3 };
enum { TCP_ESTABLISHED = 1, TCP_SYN_SENT = 2, TCP_CLOSE = 7, TCP_CLOSE_WAIT = 8, TCP_LISTEN = 10 };
enum { RCV_SHUTDOWN = 1 };

// The kernel's struct upid, which has had just these two fields since 4.15.
struct id_in_namespace { u32 number, unused; struct pid_namespace *namespace; };

// `pid->numbers` has one entry for each PID namespace that the task is in, outermost first.
// Unless `level` is a constant, `pid` must come from READ, or 6.1's verifier refuses the sum.
INLINE struct id_in_namespace id_at_level(struct pid *pid, u32 level) {
    struct id_in_namespace id;
    read_kernel(&id, sizeof(id), (void *)&pid->numbers[0] + level * sizeof(id));
    return id;
}

INLINE u64 cpu_stolen_ns(struct task_struct *on_cpu) {
    if (!HAS_FIELD(on_cpu->se.cfs_rq))
        return 0;
    struct rq *rq = on_cpu->se.cfs_rq->rq;
    // The first is exact at every switch. The second moves only at a tick.
    if (HAS_FIELD(rq->prev_steal_time_rq))
        return rq->prev_steal_time_rq;
    if (HAS_FIELD(rq->prev_steal_time))
        return rq->prev_steal_time;
    return 0;
}

INLINE u64 queued_for_ns(struct task_struct *task) {
    if (!HAS_FIELD(task->sched_info) || !HAS_FIELD(task->se.cfs_rq))
        return 0;
    u64 since = task->sched_info.last_queued, now = task->se.cfs_rq->rq->clock;
    return since && now > since ? now - since : 0;
}

INLINE u64 total_queued_ns(struct task_struct *task) {
    return HAS_FIELD(task->sched_info) ? READ(task->sched_info.run_delay) : 0;
}

INLINE struct cfs_rq *quota_queue(struct task_struct *task) {
    if (!HAS_FIELD(task->se.cfs_rq) || !HAS_FIELD(((struct cfs_rq *)0)->throttle_count))
        return 0;
    return task->se.cfs_rq;
}

// These take LOAD or READ, by whether the verifier knows the queue's type.
#define IS_THROTTLED(queue, get) (HAS_FIELD(queue->throttle_count) && get(queue->throttle_count) > 0)

// How long this queue has been stopped by its own or an ancestor's quota, in all.
#define THROTTLED_TOTAL_NS(queue, get)                                                             \
    ({                                                                                             \
        u64 total_ = 0;                                                                            \
        if (HAS_FIELD(queue->throttled_clock_self_time)) {                                         \
            u64 since_ = get(queue->throttled_clock_self);                                         \
            struct rq *rq_ = since_ ? get(queue->rq) : 0;                                          \
            u64 now_ = since_ ? get(rq_->clock) : 0;                                               \
            total_ = get(queue->throttled_clock_self_time) + now_ - MIN(since_, now_);             \
        } else if (HAS_FIELD(queue->throttled_clock_pelt_time)) {                                  \
            total_ = get(queue->throttled_clock_pelt_time);                                        \
        } else if (HAS_FIELD(queue->throttled_clock_task_time)) {                                  \
            total_ = get(queue->throttled_clock_task_time);                                        \
        }                                                                                          \
        total_;                                                                                    \
    })

struct syscall {
    s64 number; // negative in a page fault
    u64 first_argument, second_argument, instruction;
};

INLINE struct syscall syscall_of(struct task_struct *task) {
    struct pt_regs___x86 *x86 = (void *)task_registers(task);
    struct pt_regs___arm *arm = (void *)x86;
    if (HAS_FIELD(x86->orig_ax))
        return (struct syscall){x86->orig_ax, x86->di, x86->si, x86->ip};
    return (struct syscall){arm->syscallno, arm->orig_x0, arm->regs[1], arm->pc};
}

// How the system call in progress gives its data: as read, readv or recvmsg does, or a twin of it.
struct transfer {
    enum { NO_BUFFER, ONE_BUFFER, VECTOR, MESSAGE } form;
    u64 argument;
};

INLINE struct transfer transfer_of(struct task_struct *task) {
    struct pt_regs___x86 *x86 = (void *)task_registers(task);
    struct pt_regs___arm *arm = (void *)x86;
    bool is_x86 = HAS_FIELD(x86->orig_ax);
    u32 number = is_x86 ? x86->orig_ax : arm->syscallno;
    struct transfer call = {NO_BUFFER, is_x86 ? x86->si : arm->regs[1]};
    // On both machines each call that reads is numbered just before or after its twin.
    if (number - (is_x86 ? 0 : 63) < 2 || number - (is_x86 ? 44 : 206) < 2)
        call.form = ONE_BUFFER;
    else if (number - (is_x86 ? 19 : 65) < 2)
        call.form = VECTOR;
    else if (number - (is_x86 ? 46 : 211) < 2)
        call.form = MESSAGE;
    return call;
}

// 6.9 moved these fields.
INLINE u32 lock_type(struct file_lock *lock) {
    return HAS_FIELD(lock->fl_type) ? READ(lock->fl_type) : READ(lock->c.flc_type);
}

INLINE struct file *locked_file(struct file_lock *lock) {
    return HAS_FIELD(lock->fl_file) ? READ(lock->fl_file) : READ(lock->c.flc_file);
}

INLINE u64 lock_owner(struct file_lock *lock) {
    return (u64)(HAS_FIELD(lock->fl_owner) ? READ(lock->fl_owner) : READ(lock->c.flc_owner));
}

INLINE int lock_pid(struct file_lock *lock) {
    return HAS_FIELD(lock->fl_pid) ? READ(lock->fl_pid) : READ(lock->c.flc_pid);
}

INLINE struct file_lock *lock_of(struct list_head *link) {
    struct file_lock *any = 0;
    return (void *)link - (HAS_FIELD(any->fl_list) ? OFFSET(any->fl_list) : OFFSET(any->c.flc_list));
}

INLINE u32 disk_number(struct gendisk *disk) {
    return READ(disk->major) << 20 | READ(disk->first_minor);
}

// Whether it is a member of an array or a volume, as its holders/ in sysfs would say.
INLINE bool is_member(struct block_device *device) {
    if (!HAS_FIELD(device->bd_holder_dir))
        return 0;
    struct kernfs_node *holders = device->bd_holder_dir->sd;
    return READ(holders->dir.children.rb_node) != 0;
}

INLINE struct gendisk *request_disk(struct request *request) {
    if (HAS_FIELD(request->rq_disk))
        return request->rq_disk;
    return request->q->disk;
}

INLINE bool has_bands(void) {
    return HAS_FIELD(((struct pfifo_fast_priv *)0)->q[2].ring.consumer_head) &&
           HAS_FIELD(((struct bpf_array *)0)->pptrs);
}

INLINE u32 bytes_in_nic(struct netdev_queue *queue) {
    return HAS_FIELD(queue->dql) ? queue->dql.num_queued - queue->dql.num_completed : 0;
}
