// Runs the queued work. It is booked on the GPU's engines only shortly before it starts, so that
// a fall of the clock or a co-tenant also reaches work that was queued long before.
#pragma once
#include "work.h"
#include <signal.h>

enum { QUEUE_DEPTH = 1024, LAUNCH_NS = 3000, KERNEL_NS = 4000, BYTES_PER_NS = 12 };
#define AHEAD_NS (8 * MS)

static struct stream *streams; // those that have ever had work
static int64_t queued_count;
static int sleeps_in_waits;

// ---- The log, which is the truth that the lab scores against ----

static void log_mark(struct stream *stream, struct work *mark) {
    static FILE *file;
    const char *prefix = file ? 0 : getenv("TAILCAUSE_SIMULATED_LOG");
    if (prefix) {
        char path[4096];
        snprintf(path, sizeof(path), "%s%d.csv", prefix, visible_gpu(stream->device));
        if ((file = fopen(path, "we")))
            fputs("phase,host_ns,device_ns,busy_ns,copy_ns,communication_ns,idle_ns,shared_ns,"
                  "syncs,contexts,events_created,events_recorded,events_in_capture\n", file);
    }
    if (!file)
        return;
    struct totals *t = &stream->totals;
    __auto_type c = &simgpu_counters;
    fprintf(file, "%d,%ld,%ld,%ld,%ld,%ld,%ld,%ld,%ld,%ld,%ld,%ld,%ld\n", mark->phase,
            mark->queued_ns, mark->end_ns, t->busy_ns, t->copy_ns, t->communication_ns, t->idle_ns,
            t->shared_ns, c->syncs, c->contexts, c->events_created, c->events_recorded,
            c->events_in_capture);
    if (!mark->phase) // the end of a step
        fflush(file);
}

// ---- Booking. All of it needs the lock ----

static int64_t ready_ns(struct stream *stream) {
    return later(stream->booked_ns, stream->unbooked->queued_ns);
}

// When the last rank reaches the collective, or 0 while one is missing.
static int64_t arrival_of_all(struct work *work, int64_t own_ns, int64_t now) {
    struct communicator *group = work->communicator;
    if (work->number != group->booked + 1)
        return 0;
    struct arrivals *own = &group->arrivals[group->rank];
    if (own->count < work->number) {
        work->start_ns = own->at_ns[work->number % ROUNDS] = own_ns;
        __atomic_store_n(&own->count, work->number, __ATOMIC_RELEASE);
    }
    int64_t last_ns = group->waited_until_ns;
    for (struct arrivals *one = group->arrivals; one < group->arrivals + group->size; one++) {
        if (__atomic_load_n(&one->count, __ATOMIC_ACQUIRE) < work->number)
            return group->waited_until_ns = now, 0;
        last_ns = later(last_ns, one->at_ns[work->number % ROUNDS]);
    }
    return last_ns;
}

static int can_book(struct stream *stream, int64_t now) {
    struct work *work = stream->unbooked;
    if (!work || ready_ns(stream) > now + AHEAD_NS)
        return 0;
    if (work->kind == COLLECTIVE)
        return arrival_of_all(work, ready_ns(stream), now) != 0;
    return !work->awaited || work->awaited->end_ns;
}

static void book(struct stream *stream, int64_t now) {
    struct work *work = stream->unbooked;
    struct gpu *gpu = contexts[stream->device].gpu;
    struct totals *totals = &stream->totals;
    int64_t ready = ready_ns(stream), start_ns = ready, end_ns = ready;
    int64_t *total_ns = &totals->busy_ns;
    totals->idle_ns += stream->booked_ns ? ready - stream->booked_ns : 0;
    if (work->kind == KERNEL) {
        int64_t length_ns = at_current_clock(gpu, work->length_ns) * (97 + rand() % 7) / 100;
        end_ns = reserve_from(&gpu->compute_free_ns, ready, length_ns);
        start_ns = end_ns - length_ns;
    } else if (work->kind == COPY_IN || work->kind == COPY_OUT) {
        int64_t lanes = FULL_WIDTH - gpu->controls.lost_lanes;
        int64_t length_ns = KERNEL_NS + work->bytes / BYTES_PER_NS * FULL_WIDTH / lanes;
        end_ns += length_ns, total_ns = &totals->copy_ns;
        // The two directions have separate lanes, and a copy holds none while it awaits its stream.
        if (work->kind == COPY_IN)
            end_ns = later(end_ns, reserve_from(&gpu->copy_free_ns, earlier(ready, now), length_ns));
    } else if (work->kind == COLLECTIVE) {
        int64_t length_ns = at_current_clock(gpu, work->length_ns) + gpu->controls.late_rank_ns;
        end_ns = reserve_from(&gpu->fabric_free_ns, arrival_of_all(work, ready, now), length_ns);
        work->communicator->booked++, total_ns = &totals->communication_ns;
    } else if (work->awaited) {
        end_ns = later(ready, work->awaited->end_ns);
        if (work->awaited->is_communication)
            total_ns = &totals->communication_ns;
    }
    totals->shared_ns += start_ns - ready, *total_ns += end_ns - start_ns;
    if (work->kind < EVENT)
        stream->is_communication = work->kind == COLLECTIVE;
    work->is_communication = stream->is_communication;
    work->start_ns = start_ns, work->end_ns = stream->booked_ns = end_ns;
    stream->unbooked = work->next;
    if (work->kind == MARK)
        log_mark(stream, work);
}

// NVML must see work when it runs, and not when it is queued.
static void retire(int device, int64_t now) {
    struct context *own = &contexts[device];
    int64_t kernel_ns = 0, collective_ns = 0;
    for (struct stream *stream = streams; stream; stream = stream->next) {
        for (struct work *work; stream->device == device && (work = stream->oldest);) {
            int64_t until_ns = work->end_ns ? earlier(work->end_ns, now) : now;
            int64_t ran_ns = later(until_ns - later(work->start_ns, own->counted_ns), 0);
            if (work->start_ns && work->kind == KERNEL)
                kernel_ns += ran_ns;
            if (work->start_ns && work->kind == COLLECTIVE) // also while it awaits a peer
                collective_ns += ran_ns;
            if (!work->end_ns || work->end_ns > now)
                break;
            if (work->kind == COPY_IN || work->kind == COPY_OUT)
                __atomic_add_fetch(work->kind == COPY_IN ? &own->gpu->rx_bytes : &own->gpu->tx_bytes,
                                   work->bytes, __ATOMIC_RELAXED);
            queued_count -= work->kind < EVENT;
            if (!(stream->oldest = work->next))
                stream->newest = 0;
            release(work);
        }
    }
    collective_ns = earlier(collective_ns, now - own->counted_ns - kernel_ns); // overlap counts once
    own->counted_ns = now, own->process->busy_ns += kernel_ns + collective_ns;
    __atomic_add_fetch(&own->gpu->busy_ns, kernel_ns, __ATOMIC_RELAXED);
    __atomic_add_fetch(&own->gpu->fabric_ns, collective_ns, __ATOMIC_RELAXED);
}

static void advance(int64_t now) {
    for (;;) {
        struct stream *first = 0;
        for (struct stream *one = streams; one; one = one->next)
            if (can_book(one, now) && (!first || ready_ns(one) < ready_ns(first)))
                first = one;
        if (!first)
            break;
        book(first, now);
    }
    for (int device = 0; device < GPUS; device++)
        if (contexts[device].gpu)
            retire(device, now);
}

// The GPU goes on while the job makes no call.
static void *keep_running(void *unused) {
    sigset_t all;
    sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, 0);
    pthread_setname_np(pthread_self(), "cuda00001400006"); // as a real driver's thread is named
    for (;; usleep(AHEAD_NS / 2000))
        if (!pthread_mutex_trylock(&lock))
            advance(now_ns()), pthread_mutex_unlock(&lock);
    return 0;
}

static struct work *append(struct stream *stream, struct work piece, int64_t now) {
    pthread_t thread;
    if (!streams && pthread_create(&thread, 0, keep_running, 0))
        abort();
    if (!stream->is_listed)
        stream->is_listed = 1, stream->next = streams, streams = stream;
    struct work *work = copy_of(piece);
    work->queued_ns = now, queued_count += work->kind < EVENT;
    if (work->kind == COLLECTIVE)
        work->number = ++work->communicator->queued;
    *(stream->newest ? &stream->newest->next : &stream->oldest) = work;
    stream->unbooked = stream->unbooked ?: work;
    return stream->newest = work;
}

// ---- What the host does. None of it may have the lock ----

static void pass_time(int64_t until_ns, int may_sleep) {
    for (int64_t left_ns; (left_ns = until_ns - now_ns()) > 0;)
        if (may_sleep)
            usleep(left_ns / 1000);
        else // a real driver spins in its own code, and not in the clock's
            for (volatile int turn = left_ns > 20000 ? 2000 : 50; turn; turn--)
                ;
}

// When the work ends, or 0 if that is not known yet.
static int64_t end_ns_of(struct work *work, int64_t *now) {
    pthread_mutex_lock(&lock);
    advance(*now = now_ns());
    int64_t end_ns = work ? work->end_ns : *now;
    pthread_mutex_unlock(&lock);
    return end_ns;
}

static int has_ended(struct work *work) {
    int64_t now, end_ns = end_ns_of(work, &now);
    return end_ns && end_ns <= now;
}

// It takes over the caller's reference.
static void await(struct work *work, int may_sleep) {
    int64_t now, end_ns;
    while (!(end_ns = end_ns_of(work, &now)))
        pass_time(now + (may_sleep ? MS / 2 : MS / 10), may_sleep);
    pass_time(end_ns, may_sleep);
    release(work);
}

static void lock_with_room(void) {
    pthread_mutex_lock(&lock);
    while (queued_count >= QUEUE_DEPTH) {
        pthread_mutex_unlock(&lock);
        pass_time(now_ns() + (sleeps_in_waits ? MS : MS / 50), sleeps_in_waits);
        pthread_mutex_lock(&lock), advance(now_ns());
    }
}

// Returns a reference to the work, or none if it went into a graph.
static struct work *submit(struct stream *stream, struct work piece) {
    struct work *work = 0;
    if (piece.kind < EVENT)
        COUNT(launches), pass_time(now_ns() + LAUNCH_NS, 0), lock_with_room();
    else
        pthread_mutex_lock(&lock);
    struct graph *graph = stream->capture;
    if (!graph) {
        int64_t now = now_ns();
        work = hold(append(stream, piece, now)), advance(now);
    } else if (piece.kind < EVENT) {
        struct work **place = graph->last ? &graph->last->next : &graph->first;
        graph->last = *place = copy_of(piece), graph->nodes++;
    }
    pthread_mutex_unlock(&lock);
    return work;
}

// A job says that it enters a phase, or with 0 that a step ends. The device logs when it gets there.
API void simgpu_mark(int phase) { release(submit(known(0), (struct work){MARK, .phase = phase})); }
