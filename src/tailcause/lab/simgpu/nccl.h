// NCCL. A collective returns at once, and on the device it waits until every rank has reached it.
// No values pass between the ranks: each receives its own.
#pragma once
#include "driver.h"

enum { SYSTEM_ERROR = 2, FABRIC_BYTES_PER_NS = 10, LATENCY_NS = 20000 };
typedef struct communicator *group;

API int ncclGetVersion(int *version) { return *version = 22809, 0; }
API const char *ncclGetErrorString(int error) { return "an error in the simulated NCCL"; }
API const char *ncclGetLastError(group group) { return ""; }
API int ncclCommGetAsyncError(group group, int *error) { return *error = 0; }
API int ncclCommCount(group group, int *size) { return *size = group->size, 0; }
API int ncclCommUserRank(group group, int *rank) { return *rank = group->rank, 0; }

API int ncclGetUniqueId(unique_id *id) {
    return snprintf(id->text, sizeof(*id), "%d-%ld", getpid(), now_ns()), 0;
}

// The ranks meet in a file beside the GPUs'.
API int ncclCommInitRank(group *out, int size, unique_id id, int rank) {
    char path[4096];
    size_t bytes = MOST_RANKS * sizeof(struct arrivals);
    snprintf(path, sizeof(path), "%s-nccl-%.127s", getenv("TAILCAUSE_SIMULATED_GPU"), id.text);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (size > MOST_RANKS || fd < 0 || ftruncate(fd, bytes))
        return SYSTEM_ERROR;
    void *shared = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    *out = malloc(sizeof(**out)), **out = (struct communicator){shared, rank, size, id};
    return context(), close(fd);
}
API typeof(ncclCommInitRank) ncclCommInitRankConfig __attribute__((alias("ncclCommInitRank")));

// The ranks with one color make a group, in the order of their keys. A negative color joins none.
API int ncclCommSplit(group parent, int color, int key, group *out) {
    struct arrivals *all = parent->arrivals, *own = &all[parent->rank];
    int number = own->splits + 1, round = number % ROUNDS, size = 0, rank = 0;
    own->color[round] = color, own->key[round] = key;
    __atomic_store_n(&own->splits, number, __ATOMIC_RELEASE);
    for (struct arrivals *one = all; one < all + parent->size; one++) {
        while (__atomic_load_n(&one->splits, __ATOMIC_ACQUIRE) < number)
            usleep(1000);
        if (one->color[round] == color)
            size++, rank += one->key[round] < key || (one->key[round] == key && one < own);
    }
    unique_id id;
    snprintf(id.text, sizeof(id), "%.100s-%d-%d", parent->id.text, number, color);
    return color < 0 ? (*out = 0, 0) : ncclCommInitRank(out, size, id, rank);
}

// For a replayed trace, which knows how long each took. With 0, the bytes decide again.
API void simgpu_fix_collectives(group group, int64_t length_ns) { group->fixed_ns = length_ns; }

static size_t bytes_of(size_t count, int type) {
    static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return count * sizes[type];
}

// `copies` of what is sent are received.
static int collective(const char *from, char *to, size_t bytes, int copies, size_t moved_bytes,
                      group group, struct stream *stream) {
    for (int copy = 0; from && to && bytes <= INLINE_BYTES && copy < copies; copy++)
        memmove(to + copy * bytes, from, bytes);
    int64_t length_ns = group->fixed_ns ?: LATENCY_NS + moved_bytes / FABRIC_BYTES_PER_NS;
    return launch(stream, (struct work){COLLECTIVE, .length_ns = length_ns, .communicator = group});
}

API int ncclAllReduce(void *from, void *to, size_t count, int type, int how, group group, void *on) {
    size_t bytes = bytes_of(count, type);
    return collective(from, to, bytes, 1, bytes, group, on);
}
API int ncclReduce(void *from, void *to, size_t count, int type, int how, int root, group group,
                   void *on) {
    size_t bytes = bytes_of(count, type);
    return collective(from, to, bytes, root == group->rank, bytes / 2, group, on);
}
API int ncclBroadcast(void *from, void *to, size_t count, int type, int root, group group, void *on) {
    size_t bytes = bytes_of(count, type);
    return collective(from, to, bytes, 1, bytes / 2, group, on);
}
API int ncclBcast(void *both, size_t count, int type, int root, group group, void *on) {
    return ncclBroadcast(both, both, count, type, root, group, on);
}
API int ncclAllGather(void *from, void *to, size_t count, int type, group group, void *on) {
    size_t bytes = bytes_of(count, type);
    return collective(from, to, bytes, group->size, bytes * group->size / 2, group, on);
}
API int ncclReduceScatter(void *from, void *to, size_t count, int type, int how, group group,
                          void *on) {
    size_t bytes = bytes_of(count, type);
    return collective(from, to, bytes, 1, bytes * group->size / 2, group, on);
}
API int ncclAlltoAll(void *from, void *to, size_t count, int type, group group, void *on) {
    size_t bytes = bytes_of(count, type) * group->size;
    return collective(from, to, bytes, 1, bytes / 2, group, on);
}
