// Graph capture and replay, and the calls that break a capture.
#pragma once
#include "timeline.h"

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_HANDLE = 400, ILLEGAL_STATE = 401 };
enum { NOT_READY = 600, NOT_IN_CAPTURE = 900, CAPTURE_BROKEN = 901, CAPTURED_EVENT = 907 };
enum { GLOBAL, THREAD_LOCAL, RELAXED }; // whose unsafe calls a capture forbids

static struct graph *open_captures;
static __thread int last_error, capture_mode;

static int fail(int error) { return last_error = error; }

static int break_capture(struct graph *graph, int error) {
    if (!graph->is_invalid)
        graph->is_invalid = 1, COUNT(captures_broken);
    return fail(error);
}

// For a call that waits for the device or asks about it. An error if a capture forbids that.
static int check_unsafe_call(void) {
    int error = 0;
    pthread_mutex_lock(&lock);
    for (struct graph *one = open_captures; one; one = one->next_open) {
        int is_own = pthread_equal(one->thread, pthread_self()) && one->mode != RELAXED;
        if (capture_mode != RELAXED && (is_own || (capture_mode == GLOBAL && one->mode == GLOBAL)))
            error = break_capture(one, NOT_IN_CAPTURE);
    }
    pthread_mutex_unlock(&lock);
    return error;
}

static int launch(struct stream *stream, struct work piece) {
    release(submit(stream = known(stream), piece));
    return stream->capture && stream->capture->is_invalid ? fail(CAPTURE_BROKEN) : 0;
}

static int launch_kernel(struct stream *stream, int64_t length_ns) {
    return launch(stream, (struct work){KERNEL, .length_ns = length_ns});
}

// Other streams join a capture by awaiting one of its events. Needs the lock.
static void join_capture(struct stream *stream, struct graph *graph) {
    if (!stream->is_listed)
        append(stream, (struct work){EVENT}, now_ns());
    stream->capture = graph;
}

API int cudaThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    return capture_mode = *mode, *mode = before, 0;
}

API int cudaStreamBeginCapture(struct stream *stream, int mode) {
    static int64_t count;
    if ((uintptr_t)stream < 2)
        return fail(NOT_IN_CAPTURE);
    if ((stream = known(stream))->capture)
        return fail(ILLEGAL_STATE);
    struct graph *graph = malloc(sizeof(*graph));
    pthread_mutex_lock(&lock);
    *graph = (struct graph){.origin = stream, .thread = pthread_self(), .mode = mode,
                            .id = ++count, .next_open = open_captures};
    join_capture(stream, open_captures = graph);
    return pthread_mutex_unlock(&lock);
}

API int cudaStreamEndCapture(struct stream *stream, struct graph **out) {
    struct graph *graph = known(stream)->capture, **place = &open_captures;
    if (!graph || graph->origin != known(stream))
        return fail(ILLEGAL_STATE);
    pthread_mutex_lock(&lock);
    for (struct stream *one = streams; one; one = one->next)
        if (one->capture == graph)
            one->capture = 0;
    while (*place != graph)
        place = &(*place)->next_open;
    *place = graph->next_open;
    pthread_mutex_unlock(&lock);
    *out = graph->is_invalid ? 0 : graph;
    return graph->is_invalid ? fail(CAPTURE_BROKEN) : 0;
}

API int cudaStreamIsCapturing(struct stream *stream, int *status) {
    struct graph *graph = known(stream)->capture;
    return *status = graph ? 1 + graph->is_invalid : 0, 0;
}

API int cudaStreamGetCaptureInfo(struct stream *stream, int *status, int64_t *id,
                                 struct graph **out) {
    struct graph *graph = known(stream)->capture;
    if (graph && id)
        *id = graph->id;
    if (graph && out)
        *out = graph;
    return cudaStreamIsCapturing(stream, status);
}

API int cudaGraphGetNodes(struct graph *graph, void *nodes, size_t *count) {
    return *count = graph->nodes, 0;
}

// A graph is never freed, so it serves as its own executable.
API int cudaGraphInstantiateWithFlags(struct graph **out, struct graph *graph) {
    return *out = graph, 0;
}

// One launch for the host. The nodes run one after the other, also those of forked streams.
API int cudaGraphLaunch(struct graph *graph, struct stream *stream) {
    if ((stream = known(stream))->capture)
        return break_capture(stream->capture, NOT_IN_CAPTURE);
    COUNT(launches), pass_time(now_ns() + LAUNCH_NS, 0), lock_with_room();
    int64_t now = now_ns();
    for (struct work *node = graph->first; node; node = node->next)
        append(stream, *node, now);
    advance(now);
    return pthread_mutex_unlock(&lock);
}
