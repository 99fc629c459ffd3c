// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Names what a thread waited on. A name is sent once, and from then on its key stands for it.
#pragma once
#include "identity.h"

#define PATH_BYTES 512
#define LEVEL_BYTES 256
#define MAX_LEVELS 32
#define KERNEL_FRAMES 4

enum form { LEVELS, CUT_LEVELS, TEXT, CUT_TEXT, ADDRESS, OWN_PORT, FUNCTIONS };

// LEVELS are a path's names, last first, each with its zero byte.
struct object {
    u64 key, inode;
    u16 form, size, family, port;
    char text[PATH_BYTES + LEVEL_BYTES];
};
struct endpoint {
    u64 address[2];
    u16 family, port;
    u32 unused;
};
struct frames { u64 at[KERNEL_FRAMES]; };
struct opening { u64 words[16]; };

RING(object_ring, 1 << 20);
MAP(described, MAP_LRU, u64, u32, 8192, 0);

INLINE u64 mixed(u64 key, u64 value) {
    key = (key ^ value) * 0x9e3779b97f4a7c15ULL;
    return key ^ key >> 29;
}

// Room for the name, unless it was sent. It is sent anew now and then, as files are renamed.
INLINE struct object *new_object(u64 key, enum form form) {
    u32 epoch = monotonic_ns() >> 35, *known = map_lookup(&described, &key);
    if (known && *known == epoch)
        return 0;
    struct object *object = ring_reserve(&object_ring, sizeof(*object), 0);
    if (!object) {
        count_loss(LOST_SAMPLES);
        return 0;
    }
    map_update(&described, &key, &epoch, ANY);
    object->key = key;
    object->form = form;
    object->inode = object->size = 0;
    return object;
}

// Returns its length with the zero byte. Older verifiers lose the bound inside a loop.
INLINE u64 add_level(struct object *object, u64 size, struct dentry *entry) {
    long added = read_kernel_text(object->text + (size & PATH_BYTES - 1), LEVEL_BYTES,
                                  READ(entry->d_name.name));
    return added > 0 ? added : 0;
}

// The path as the task sees it. A global function takes no pointers to the kernel's structs.
__attribute__((noinline)) int name_file(u64 key, u64 file_at, u64 fs_at) {
    struct object *object = new_object(key, CUT_LEVELS);
    if (!object)
        return 0;
    struct file *file = (void *)file_at;
    struct fs_struct *fs = (void *)fs_at;
    struct dentry *entry = READ(file->f_path.dentry), *top = READ(fs->root.dentry);
    struct vfsmount *inner = READ(file->f_path.mnt), *top_mount = READ(fs->root.mnt);
    struct inode *inode = READ(file->f_inode);
    object->inode = READ(inode->i_ino);
    for (int level = 0; level < MAX_LEVELS && object->size < PATH_BYTES; level++) {
        struct mount *mount = (void *)inner - OFFSET(((struct mount *)0)->mnt);
        struct mount *above = READ(mount->mnt_parent);
        bool is_mount_root = entry == READ(inner->mnt_root);
        if ((entry == top && inner == top_mount) || (is_mount_root && above == mount)) {
            object->form = LEVELS;
            break;
        }
        if (is_mount_root) {
            entry = READ(mount->mnt_mountpoint);
            inner = (void *)above + OFFSET(((struct mount *)0)->mnt);
            continue;
        }
        object->size += add_level(object, object->size, entry);
        struct dentry *parent = READ(entry->d_parent);
        if (parent == entry)
            break;
        entry = parent;
    }
    ring_submit(object, NO_WAKEUP);
    return 0;
}

INLINE u64 file_key(struct file *file, struct task_struct *task) {
    struct inode *inode = READ(file->f_inode);
    struct dentry *entry = READ(file->f_path.dentry);
    u64 key = mixed(mixed((u64)entry, READ(inode->i_ino)), READ(entry->d_name.hash_len));
    name_file(key, (u64)file, (u64)READ(task->fs));
    return key;
}

// A path as it was given to a system call, or a Unix socket's.
NOINLINE u64 text_key(const char *text, bool is_users) {
    struct opening start = {};
    long size = is_users ? read_user_text(&start, sizeof(start), text)
                         : read_kernel_text(&start, sizeof(start), text);
    if (size < 2)
        return 0;
    u64 key = TEXT;
    for (int at = 0; at < 16; at++)
        key = mixed(key, start.words[at]);
    struct object *object = new_object(key, size < sizeof(start) ? TEXT : CUT_TEXT);
    if (object) {
        __builtin_memcpy(object->text, &start, sizeof(start));
        object->size = size;
        ring_submit(object, NO_WAKEUP);
    }
    return key;
}

INLINE u64 endpoint_key(struct endpoint *end, enum form form) {
    u64 key = mixed(mixed(mixed(form, end->port), end->address[0]), end->address[1]);
    struct object *object = new_object(key, form);
    if (object) {
        __builtin_memcpy(object->text, end->address, sizeof(end->address));
        object->size = sizeof(end->address);
        object->family = end->family;
        object->port = end->port;
        ring_submit(object, NO_WAKEUP);
    }
    return key;
}

// The other end, unless that is a client: then it is our own port.
NOINLINE u64 socket_key(struct sock *socket) {
    struct endpoint end = {.family = READ(socket->__sk_common.skc_family)};
    if (end.family == AF_UNIX && HAS_FIELD(((struct unix_sock *)0)->peer)) {
        struct unix_sock *own = (void *)socket, *peer = (void *)READ(own->peer);
        struct unix_address *address = READ(own->addr) ?: READ(peer->addr);
        return address ? text_key((void *)address + OFFSET(address->name) + sizeof(u16), 0) : 0;
    }
    if (end.family != AF_INET && end.family != AF_INET6)
        return 0;
    end.port = __builtin_bswap16(READ(socket->__sk_common.skc_dport));
    bool is_own = !end.port || READ(socket->sk_max_ack_backlog);
    if (is_own)
        end.port = READ(socket->__sk_common.skc_num);
    else if (end.family == AF_INET)
        end.address[0] = READ(socket->__sk_common.skc_daddr);
    else if (HAS_FIELD(socket->__sk_common.skc_v6_daddr))
        read_kernel(end.address, sizeof(end.address), &socket->__sk_common.skc_v6_daddr);
    return endpoint_key(&end, is_own ? OWN_PORT : ADDRESS);
}

// What the current task asked to connect to.
NOINLINE u64 address_key(void *address) {
    u16 head[2] = {};
    read_user(head, sizeof(head), address);
    struct endpoint end = {.family = head[0], .port = __builtin_bswap16(head[1])};
    if (end.family == AF_INET)
        read_user(end.address, 4, address + 4);
    else if (end.family == AF_INET6)
        read_user(end.address, sizeof(end.address), address + 8);
    else
        return end.family == AF_UNIX ? text_key(address + sizeof(u16), 1) : 0;
    return endpoint_key(&end, ADDRESS);
}

// The kernel functions that a sleeping task is in.
NOINLINE u64 functions_key(struct task_struct *task) {
    struct frames frames = {};
    if (task_stack(task, &frames, sizeof(frames), 0) <= 0)
        return 0;
    u64 key = FUNCTIONS;
    for (int at = 0; at < KERNEL_FRAMES; at++)
        key = mixed(key, frames.at[at]);
    struct object *object = new_object(key, FUNCTIONS);
    if (object) {
        const char *format = (const char *)settings.functions_format;
        object->size = format_text(object->text, PATH_BYTES, format, frames.at, sizeof(frames));
        ring_submit(object, NO_WAKEUP);
    }
    return key;
}

INLINE struct file *open_file(struct task_struct *task, u64 number) {
    struct fdtable *table = task->files->fdt;
    if (number >= table->max_fds)
        return 0;
    struct file **files = READ(table->fd);
    return READ(files[number]);
}
