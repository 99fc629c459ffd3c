// The pieces of work that a process has queued, and the streams that hold them.
#pragma once
#include "device.h"
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum kind { KERNEL, COPY_IN, COPY_OUT, COLLECTIVE, EVENT, WAIT, MARK };
enum { MOST_RANKS = 64, ROUNDS = 4 };

// Shared by the ranks. None gets more than a collective ahead, so a few rounds are enough.
struct arrivals {
    int64_t count, at_ns[ROUNDS];
    int splits, color[ROUNDS], key[ROUNDS];
};

typedef struct { char text[128]; } unique_id;

struct communicator {
    struct arrivals *arrivals;
    int rank, size;
    unique_id id;
    int64_t queued, booked, fixed_ns;
    int64_t waited_until_ns; // when a rank was last seen to be missing
};

struct work {
    enum kind kind;
    int references, is_communication, phase;
    int64_t length_ns, bytes, number;
    int64_t queued_ns, start_ns, end_ns; // end_ns is 0 until the work is booked
    struct work *next, *awaited;
    struct communicator *communicator;
};

// Where a stream's time has gone. They add up to all of it.
struct totals {
    int64_t busy_ns, copy_ns, communication_ns, idle_ns, shared_ns;
};

struct graph {
    struct work *first, *last;
    struct stream *origin;
    pthread_t thread;
    int mode, is_invalid;
    int64_t id, nodes;
    struct graph *next_open;
};

struct stream {
    int device, is_listed, is_communication;
    struct work *oldest, *unbooked, *newest; // all that has not ended, in order
    int64_t booked_ns;
    struct totals totals;
    struct graph *capture;
    struct stream *next;
};

struct context {
    struct gpu *gpu;
    struct process *process;
    struct stream default_stream;
    int64_t counted_ns; // busy time has been counted up to here
};

// For the lab and the tests, which read it by name.
__attribute__((visibility("default"))) struct {
    int64_t launches, syncs, contexts, events_created, events_recorded;
    int64_t events_in_capture, captures_broken;
} simgpu_counters;
#define COUNT(name) __atomic_add_fetch(&simgpu_counters.name, 1, __ATOMIC_RELAXED)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // over all of the above
static struct context contexts[GPUS];
static __thread int current_device;

static int64_t earlier(int64_t a, int64_t b) { return a < b ? a : b; }

static void release(struct work *work) {
    if (work && !__atomic_sub_fetch(&work->references, 1, __ATOMIC_ACQ_REL))
        release(work->awaited), free(work);
}

static struct work *hold(struct work *work) {
    if (work)
        __atomic_add_fetch(&work->references, 1, __ATOMIC_RELAXED);
    return work;
}

static struct work *copy_of(struct work work) {
    struct work *copy = malloc(sizeof(work));
    *copy = work, copy->references = 1, copy->next = 0;
    return copy;
}

// The number of the GPU that this process knows as `device`, or -1.
static int visible_gpu(int device) {
    char *rest = getenv("CUDA_VISIBLE_DEVICES");
    long index = device;
    for (int place = 0; rest && place <= device; place++, rest += *rest == ',') {
        char *number = rest;
        index = strtol(number, &rest, 10);
        if (rest == number)
            return -1;
    }
    return index >= 0 && index < gpu_count() ? index : -1;
}

// As in CUDA, nearly every call makes the current device's context if there is none.
static struct context *context(void) {
    struct context *own = &contexts[current_device];
    if (__atomic_load_n(&own->gpu, __ATOMIC_ACQUIRE))
        return own;
    pthread_mutex_lock(&lock);
    if (!own->gpu) {
        struct gpu *gpu = gpu_at(visible_gpu(current_device));
        // Slot 0 is never reused: it holds the first user, which is the job.
        int64_t number = __atomic_fetch_add(&gpu->joined, 1, __ATOMIC_SEQ_CST);
        own->process = &gpu->processes[number ? 1 + number % (PROCESSES - 1) : 0];
        *own->process = (struct process){.pid = getpid()};
        own->default_stream.device = current_device;
        __atomic_store_n(&own->gpu, gpu, __ATOMIC_RELEASE);
        COUNT(contexts);
    }
    pthread_mutex_unlock(&lock);
    return own;
}

// The handles 0, 1 and 2 stand for default streams.
static struct stream *known(struct stream *stream) {
    return (uintptr_t)stream > 2 ? stream : &context()->default_stream;
}
