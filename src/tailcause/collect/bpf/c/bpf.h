// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The few BPF helpers and conventions that we use, so that building needs no headers.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
typedef _Bool bool;

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PER_CPU = 6, MAP_LRU = 9 };
enum { MAP_SOCKET_STORAGE = 24, MAP_RING = 27 };
enum { ANY = 0, NOEXIST = 1, NO_WAKEUP = 1, FORCE_WAKEUP = 2, MMAPABLE = 1024 };
enum { NO_PREALLOC = 1, CREATE = 1 };

#define MAP(name, kind, key_t, value_t, size, flags)                                               \
    struct {                                                                                       \
        int (*type)[kind];                                                                         \
        int (*max_entries)[size];                                                                  \
        int (*map_flags)[flags];                                                                   \
        key_t *key;                                                                                \
        value_t *value;                                                                            \
    } name SEC(".maps")

#define RING(name, bytes)                                                                          \
    struct {                                                                                       \
        int (*type)[MAP_RING];                                                                     \
        int (*max_entries)[bytes];                                                                 \
    } name SEC(".maps")

struct task_struct;
struct tcp_sock;
static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const monotonic_ns)(void) = (void *)5;
static u32 (*const random_u32)(void) = (void *)7;
static u32 (*const this_cpu_id)(void) = (void *)8;
static void *(*const socket_storage)(void *map, void *socket, void *first, u64 flags) = (void *)107;
static long (*const read_user)(void *to, u32 size, const void *from) = (void *)112;
static long (*const read_kernel)(void *to, u32 size, const void *from) = (void *)113;
static long (*const read_user_text)(void *to, u32 size, const void *from) = (void *)114;
static long (*const read_kernel_text)(void *to, u32 size, const void *from) = (void *)115;
static long (*const ring_output)(void *ring, void *data, u64 size, u64 flags) = (void *)130;
static void *(*const ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const ring_submit)(void *data, u64 flags) = (void *)132;
static struct tcp_sock *(*const as_tcp)(void *socket) = (void *)137;
static long (*const task_stack)(struct task_struct *, void *to, u32 size, u64 flags) = (void *)141;
static struct task_struct *(*const current_task)(void) = (void *)158;
static long (*const format_text)(char *to, u32 size, const char *, u64 *values, u32) = (void *)165;
static long (*const task_registers)(struct task_struct *) = (void *)175;

#define HAS_FIELD(field) __builtin_preserve_field_info(field, 2)
#define ENUM_VALUE(type, name) __builtin_preserve_enum_value(*(typeof(enum type) *)name, 1)
#define OFFSET(field) __builtin_preserve_field_info(field, 0)

// Reads through a pointer whose type the verifier does not know. A fault gives zero.
#define READ(field)                                                                                \
    ({                                                                                             \
        __typeof__(field) value_;                                                                  \
        read_kernel(&value_, sizeof(value_), &(field));                                            \
        value_;                                                                                    \
    })

// Compiler-assisted read of a one-bit field, wherever this kernel put it.
#define READ_BIT(field, base)                                                                      \
    ({                                                                                             \
        u64 bits_ = 0;                                                                             \
        read_kernel(&bits_, __builtin_preserve_field_info(field, 1),                               \
                    (void *)(base) + __builtin_preserve_field_info(field, 0));                     \
        (bits_ << __builtin_preserve_field_info(field, 4)) >>                                      \
            __builtin_preserve_field_info(field, 5);                                               \
    })

// The same through a pointer whose type the verifier knows, which saves a call.
#define LOAD(field) (field)
#define LOAD_BIT(field, base)                                                                      \
    ({                                                                                             \
        void *at_ = (void *)(base) + __builtin_preserve_field_info(field, 0);                      \
        u32 size_ = __builtin_preserve_field_info(field, 1);                                       \
        u64 bits_ = size_ == 1 ? *(u8 *)at_ : size_ == 8 ? *(u64 *)at_ : *(u32 *)at_;              \
        (bits_ << __builtin_preserve_field_info(field, 4)) >>                                      \
            __builtin_preserve_field_info(field, 5);                                               \
    })
