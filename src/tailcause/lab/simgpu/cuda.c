// A stand-in CUDA runtime. Launches return at once, and waits spin unless told to block.
#include "device.h"

enum { SUCCESS = 0, NOT_READY = 600, BLOCKING_SYNC = 4, TO_HOST = 2 };
#define BYTES_PER_NS 12

static int blocks;
static int64_t event_done_ns;

static int wait_until(int64_t done_ns) {
    for (int64_t left_ns; (left_ns = done_ns - now_ns()) > 0;)
        if (blocks)
            usleep(left_ns / 1000);
    return SUCCESS;
}

static int64_t *stream_done_ns(uintptr_t stream) {
    struct gpu *gpu;
    return &context(&gpu)->stream_done_ns[stream % STREAMS];
}

static int64_t all_done_ns(void) {
    int64_t done_ns = 0;
    for (int stream = 0; stream < STREAMS; stream++)
        done_ns = later(done_ns, *stream_done_ns(stream));
    return done_ns;
}

static int enqueue(int64_t work_ns, uintptr_t stream) {
    struct gpu *gpu;
    struct process *process = context(&gpu);
    int64_t length_ns = at_current_clock(gpu, work_ns) * (97 + rand() % 7) / 100;
    int64_t *done_ns = stream_done_ns(stream);
    *done_ns = reserve(&gpu->compute_free_ns, *done_ns, length_ns);
    process->busy_ns += length_ns;
    __atomic_add_fetch(&gpu->busy_ns, length_ns, __ATOMIC_RELAXED);
    return SUCCESS;
}

API int cudaSetDevice(int index) {
    struct gpu *gpu = gpu_at(index);
    // Slot 0 is never reused: it holds the first user, which is the job.
    int64_t number = __atomic_fetch_add(&gpu->joined, 1, __ATOMIC_SEQ_CST);
    gpu->processes[number ? 1 + number % (PROCESSES - 1) : 0] = (struct process){.pid = getpid()};
    return SUCCESS;
}

API int cuDevicePrimaryCtxRetain(void *context, int index) {
    return wait_until(now_ns() + 300 * MS);
}

API int cudaSetDeviceFlags(unsigned flags) {
    blocks = flags & BLOCKING_SYNC;
    return SUCCESS;
}

API int cudaLaunchKernel(int64_t work_ns, uintptr_t stream) { return enqueue(work_ns, stream); }
API int cudaGraphLaunch(int64_t work_ns, uintptr_t stream) { return enqueue(work_ns, stream); }
API int cudaStreamSynchronize(uintptr_t stream) { return wait_until(*stream_done_ns(stream)); }
API int cudaDeviceSynchronize(void) { return wait_until(all_done_ns()); }
API int cudaEventSynchronize(void *event) { return wait_until(event_done_ns); }
API int cudaEventQuery(void *event) { return now_ns() < event_done_ns ? NOT_READY : SUCCESS; }

API int cudaEventRecord(void *event, uintptr_t stream) {
    event_done_ns = *stream_done_ns(stream);
    return SUCCESS;
}

API int cudaMemcpy(void *to, const void *from, size_t bytes, int direction) {
    struct gpu *gpu;
    context(&gpu);
    int64_t lanes = FULL_WIDTH - gpu->controls.lost_lanes;
    int64_t length_ns = 10000 + bytes / BYTES_PER_NS * FULL_WIDTH / lanes;
    // The two directions have separate lanes.
    int64_t own_ns = 0, *free_ns = direction == TO_HOST ? &own_ns : &gpu->copy_free_ns;
    wait_until(reserve(free_ns, all_done_ns(), length_ns));
    __atomic_add_fetch(direction == TO_HOST ? &gpu->tx_bytes : &gpu->rx_bytes, bytes,
                       __ATOMIC_RELAXED);
    return SUCCESS;
}
