// The driver's functions. tailcause probes these, so the runtime's waits and copies call them.
// Waits spin, unless they are told to block.
#pragma once
#include "graphs.h"

enum { BLOCKING_EVENT = 1, UNTIMED_EVENT = 2, BLOCKING_CONTEXT = 4 };
enum { INLINE_BYTES = 64 << 10, MOVED_BYTES = 1 << 20 }; // a larger copy only takes time
enum arena { DEVICE_MEMORY, PINNED_MEMORY };
#define ARENA_BYTES (1LL << 38)

struct event {
    unsigned flags;
    struct work *recorded;
    struct graph *capture;
};

static char *arenas;

// Several ranks on few CPUs cannot all spin.
__attribute__((constructor)) static void choose_waits(void) {
    sleeps_in_waits = getenv("TAILCAUSE_SIMULATED_SLEEP") != 0;
}

API int cuCtxSetFlags(unsigned flags) { return sleeps_in_waits = flags & BLOCKING_CONTEXT, 0; }

// ---- Contexts ----

API int cuDeviceGet(int *device, int index) {
    if (device)
        return *device = index, 0;
    return current_device = index, context(), 0; // how the lab's own small jobs choose a GPU
}

API int cuDevicePrimaryCtxRetain(struct context **out, int device) {
    if (out)
        *out = &contexts[device];
    if (!contexts[device].gpu)
        pass_time(now_ns() + 300 * MS, 0);
    return 0;
}

API int cuCtxGetCurrent(struct context **out) {
    return *out = contexts[current_device].gpu ? &contexts[current_device] : 0, 0;
}

API int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    return *flags = 0, *is_active = contexts[device].gpu != 0, 0;
}

// For the lab's own small jobs, a kernel's address is its length in nanoseconds.
API int cuLaunchKernel(int64_t length_ns) { return launch_kernel(0, length_ns); }

// ---- Waits ----

static struct work *newest_of(struct stream *stream) {
    pthread_mutex_lock(&lock);
    struct work *work = hold(stream->newest);
    pthread_mutex_unlock(&lock);
    return work;
}

static int check_stream(struct stream *stream) {
    return stream->capture ? break_capture(stream->capture, NOT_IN_CAPTURE) : check_unsafe_call();
}

static int check_event(struct event *event) {
    if (!event)
        return fail(INVALID_HANDLE);
    struct graph *graph = event->capture;
    if (graph)
        return graph->origin->capture == graph ? break_capture(graph, CAPTURED_EVENT)
                                               : fail(INVALID_VALUE);
    return check_unsafe_call();
}

static int await_device(void) {
    context();
    for (struct stream *one = streams; one; one = one->next)
        if (one->device == current_device && one->capture)
            return break_capture(one->capture, NOT_IN_CAPTURE);
    for (struct stream *one = streams; one; one = one->next)
        if (one->device == current_device)
            await(newest_of(one), sleeps_in_waits);
    return 0;
}

API int cuCtxSynchronize(void) { return COUNT(syncs), await_device(); }

API int cuStreamSynchronize(struct stream *stream) {
    COUNT(syncs);
    return check_stream(stream = known(stream)) ?: (await(newest_of(stream), sleeps_in_waits), 0);
}

API int cuEventSynchronize(struct event *event) {
    COUNT(syncs);
    int error = check_event(event);
    if (!error)
        await(hold(event->recorded), sleeps_in_waits || event->flags & BLOCKING_EVENT);
    return error;
}

// ---- Events. One completes when its stream reaches it, and its time is the device's ----

API int cuEventCreate(struct event **out, unsigned flags) {
    context(), COUNT(events_created);
    *out = malloc(sizeof(**out)), **out = (struct event){flags};
    return 0;
}

API int cuEventRecord(struct event *event, struct stream *stream) {
    COUNT(events_recorded), pass_time(now_ns() + LAUNCH_NS / 2, 0);
    if (open_captures)
        COUNT(events_in_capture);
    release(event->recorded);
    event->recorded = submit(stream = known(stream), (struct work){EVENT});
    event->capture = stream->capture;
    return 0;
}

API int cuEventQuery(struct event *event) {
    return check_event(event) ?: has_ended(event->recorded) ? 0 : NOT_READY;
}

// ---- Copies ----

static int is_in(const void *address, enum arena arena) {
    return arenas && (uintptr_t)((char *)address - arenas) / ARENA_BYTES == arena;
}

// The bytes move at once. With pageable memory, the call returns only when the copy is done.
static int copy(void *to, const void *from, struct work piece, struct stream *stream, int waits) {
    if (to && from && piece.bytes <= MOVED_BYTES)
        memmove(to, from, piece.bytes);
    if (!waits)
        return launch(stream, piece);
    COUNT(syncs);
    if ((stream = known(stream))->capture)
        return break_capture(stream->capture, NOT_IN_CAPTURE);
    return await(submit(stream, piece), sleeps_in_waits), 0;
}

API int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, struct stream *stream) {
    int waits = !is_in(from, PINNED_MEMORY) && bytes > INLINE_BYTES;
    return copy(to, from, (struct work){COPY_IN, .bytes = bytes}, stream, waits);
}

API int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, struct stream *stream) {
    return copy(to, from, (struct work){COPY_OUT, .bytes = bytes}, stream, !is_in(to, PINNED_MEMORY));
}

// ---- Callbacks ----

struct callback {
    struct work *after;
    void (*function)(void *);
    void *data;
};
static int callbacks[2];

static void *run_callbacks(void *unused) {
    pthread_setname_np(pthread_self(), "cuda-EvtHandlr");
    for (struct callback one; read(callbacks[0], &one, sizeof(one)) > 0; one.function(one.data))
        await(one.after, 1);
    return 0;
}

API int cuLaunchHostFunc(struct stream *stream, void (*function)(void *), void *data) {
    pthread_t thread;
    if (!callbacks[1] && (pipe(callbacks) || pthread_create(&thread, 0, run_callbacks, 0)))
        abort();
    struct callback one = {newest_of(known(stream)), function, data};
    return write(callbacks[1], &one, sizeof(one)) != sizeof(one);
}
