// As much of the CUDA 13 runtime as PyTorch needs to train. Its other functions do nothing.
#pragma once
#include "driver.h"

#define GIVES(name, parameters, ...) API int name parameters { return __VA_ARGS__, 0; }
#define MEMORY_BYTES (80LL << 30)
enum { MULTIPROCESSORS = 132, THREADS_PER_NS = 50, OPTIMIZER_BLOCK_NS = 200, SLOTS = 1 << 16 };

// ---- Devices ----

API int cudaGetDeviceCount(int *count) {
    for (*count = 0; *count < GPUS && visible_gpu(*count) >= 0;)
        ++*count;
    return 0;
}
API int cudaSetDevice(int device) {
    if (device < 0 || device >= GPUS || visible_gpu(device) < 0)
        return fail(INVALID_DEVICE);
    return current_device = device, context(), 0;
}
GIVES(cudaGetDevice, (int *device), *device = current_device)
GIVES(cudaDriverGetVersion, (int *version), *version = 13000)
GIVES(cudaRuntimeGetVersion, (int *version), *version = 13000)
GIVES(cudaMemGetInfo, (size_t *free, size_t *total), context(), *free = *total = MEMORY_BYTES)
GIVES(cudaDeviceGetStreamPriorityRange, (int *least, int *most), *least = 0, *most = -5)
GIVES(cudaDeviceCanAccessPeer, (int *can), *can = 0)

struct properties { // cudaDeviceProp, with a gap wherever PyTorch can do with zeros
    char name[256], uuid[16], gap0[16];
    size_t memory, block_shared;
    int block_registers, warp, gap1[2], block_threads, block_shape[3], grid_shape[3], gap2[3];
    int major, minor, gap3[4], multiprocessors, gap4[54], multiprocessor_threads, gap5[4];
    size_t multiprocessor_shared;
    int multiprocessor_registers, gap6[9];
    size_t most_block_shared, gap7[41];
};
_Static_assert(sizeof(struct properties) == 1008, "the layout of CUDA 13");

GIVES(cudaGetDeviceProperties, (struct properties *out, int device), *out = (struct properties){
    .name = "Simulated GPU", .uuid = {[15] = visible_gpu(device)}, .memory = MEMORY_BYTES,
    .major = 9, .warp = 32, .multiprocessors = MULTIPROCESSORS, .block_threads = 1024,
    .block_shape = {1024, 1024, 64}, .grid_shape = {INT32_MAX, 65535, 65535},
    .block_shared = 48 << 10, .most_block_shared = 227 << 10, .block_registers = 65536,
    .multiprocessor_threads = 2048, .multiprocessor_shared = 228 << 10,
    .multiprocessor_registers = 65536})

// CUB, which sorts and scans, sizes its launches by these.
enum { MOST_BLOCKS = 5, MULTIPROCESSOR_COUNT = 16, MAJOR_VERSION = 75 };
GIVES(cudaDeviceGetAttribute, (int *value, int which),
      *value = which == MULTIPROCESSOR_COUNT ? MULTIPROCESSORS
               : which == MOST_BLOCKS        ? INT32_MAX
               : which == MAJOR_VERSION      ? 9 : 0)
struct kernel_attributes { int gap0[6], block_threads, registers, ptx, binary, gap1[26]; };
GIVES(cudaFuncGetAttributes, (struct kernel_attributes *out),
      *out = (struct kernel_attributes){.block_threads = 1024, .ptx = 90, .binary = 90})
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int *blocks), *blocks = 2)

// ---- Errors ----

API int cudaPeekAtLastError(void) { return last_error; }
API int cudaGetLastError(void) {
    int error = last_error;
    return last_error = 0, error;
}
API const char *cudaGetErrorString(int error) {
    switch (error) {
    case INVALID_DEVICE: return "invalid device ordinal";
    case INVALID_HANDLE: return "invalid resource handle";
    case NOT_READY: return "device not ready";
    case NOT_IN_CAPTURE: return "operation not permitted when stream is capturing";
    case CAPTURE_BROKEN: return "operation failed due to a previous error during capture";
    case CAPTURED_EVENT: return "operation not permitted on an event last recorded in a capture";
    default: return "an error on the simulated GPU";
    }
}
API const char *cudaGetErrorName(int error) { return "cudaErrorSimulated"; }

// ---- Memory. It is never reused, as PyTorch caches it ----

static void map_arenas(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if ((arenas = mmap(0, 2 * ARENA_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0)) == MAP_FAILED)
        abort();
}

static int allocate(void **out, size_t bytes, enum arena arena) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static int64_t used[2];
    context(), pthread_once(&once, map_arenas);
    int64_t offset = __atomic_fetch_add(&used[arena], (bytes + 4095) & -4096, __ATOMIC_RELAXED);
    return *out = arenas + arena * ARENA_BYTES + offset, check_unsafe_call();
}
API int cudaMalloc(void **out, size_t bytes) { return allocate(out, bytes, DEVICE_MEMORY); }
API int cudaHostAlloc(void **out, size_t bytes) { return allocate(out, bytes, PINNED_MEMORY); }
API int cudaFree(void *address) { return check_unsafe_call() ?: await_device(); }

struct pointer_attributes { int type, device; void *on_device, *on_host; };
GIVES(cudaPointerGetAttributes, (struct pointer_attributes *out, void *address),
      *out = (struct pointer_attributes){
          is_in(address, DEVICE_MEMORY) ? 2 : is_in(address, PINNED_MEMORY), current_device,
          address, address})

API int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, struct stream *stream) {
    if (!is_in(to, DEVICE_MEMORY))
        return cuMemcpyDtoHAsync_v2(to, from, bytes, stream);
    if (!is_in(from, DEVICE_MEMORY))
        return cuMemcpyHtoDAsync_v2(to, from, bytes, stream);
    return memmove(to, from, bytes > INLINE_BYTES ? 0 : bytes), launch_kernel(stream, KERNEL_NS);
}
API int cudaMemsetAsync(void *to, int value, size_t bytes, struct stream *stream) {
    return memset(to, value, bytes > INLINE_BYTES ? 0 : bytes), launch_kernel(stream, KERNEL_NS);
}

// ---- Streams and events ----

GIVES(cudaStreamCreate, (struct stream **out),
      context(), *out = calloc(1, sizeof(**out)), (*out)->device = current_device)
API int cudaStreamCreateWithPriority(struct stream **out) { return cudaStreamCreate(out); }
GIVES(cudaStreamGetPriority, (struct stream *stream, int *priority), *priority = 0)
API int cudaStreamSynchronize(struct stream *stream) { return cuStreamSynchronize(stream); }
API int cudaDeviceSynchronize(void) { return cuCtxSynchronize(); }
API int cudaLaunchHostFunc(struct stream *stream, void (*function)(void *), void *data) {
    return cuLaunchHostFunc(stream, function, data);
}

API int cudaStreamQuery(struct stream *stream) {
    struct work *work = newest_of(stream = known(stream));
    int result = check_stream(stream) ?: has_ended(work) ? 0 : NOT_READY;
    return release(work), result;
}

API int cudaStreamWaitEvent(struct stream *stream, struct event *event) {
    struct graph *graph = event->capture;
    stream = known(stream);
    if (graph && graph->origin->capture == graph)
        pthread_mutex_lock(&lock), join_capture(stream, graph), pthread_mutex_unlock(&lock);
    else if (event->recorded && !stream->capture)
        release(submit(stream, (struct work){WAIT, .awaited = hold(event->recorded)}));
    return 0;
}

API int cudaEventCreate(struct event **out) { return cuEventCreate(out, 0); }
API int cudaEventCreateWithFlags(struct event **out, int flags) { return cuEventCreate(out, flags); }
GIVES(cudaEventDestroy, (struct event *event), release(event->recorded), free(event))
API int cudaEventRecord(struct event *event, void *on) { return cuEventRecord(event, on); }
API int cudaEventRecordWithFlags(struct event *event, void *on) { return cuEventRecord(event, on); }
API int cudaEventQuery(struct event *event) { return cuEventQuery(event); }
API int cudaEventSynchronize(struct event *event) { return cuEventSynchronize(event); }

API int cudaEventElapsedTime(float *ms, struct event *from, struct event *to) {
    int error = check_event(from) ?: check_event(to);
    if (error)
        return error;
    if (!from->recorded || !to->recorded || (from->flags | to->flags) & UNTIMED_EVENT)
        return fail(INVALID_HANDLE);
    if (!has_ended(from->recorded) || !has_ended(to->recorded))
        return NOT_READY;
    return *ms = (to->recorded->end_ns - from->recorded->end_ns) / 1e6, 0;
}

// ---- Kernels. nvcc turns kernel<<<...>>>() into a push, a pop, a look-up and a launch ----

typedef struct { unsigned x, y, z; } dim3;
struct shape { dim3 grid, block; size_t shared; struct stream *stream; };
static __thread struct shape pushed;
static const void *sleep_kernel;

// The set of the kernels that optimizers use, in which a block does far more work than in others.
static const void **optimizer_slot(const void *kernel) {
    static const void *kernels[SLOTS];
    size_t at = (uintptr_t)kernel / 16 % SLOTS;
    while (kernels[at] && kernels[at] != kernel)
        at = (at + 1) % SLOTS;
    return &kernels[at];
}

GIVES(__cudaPushCallConfiguration, (dim3 grid, dim3 block, size_t shared, struct stream *stream),
      pushed = (struct shape){grid, block, shared, stream})
GIVES(__cudaPopCallConfiguration, (dim3 *grid, dim3 *block, size_t *shared, struct stream **stream),
      *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream)
GIVES(__cudaGetKernel, (const void **kernel, const void *function), *kernel = function)

API void __cudaRegisterFunction(void *binary, const void *kernel, const char *name) {
    if (strstr(name, "spin_kernel"))
        sleep_kernel = kernel;
    if (strstr(name, "multi_tensor_apply_kernel"))
        *optimizer_slot(kernel) = kernel;
}

API int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                         struct stream *stream) {
    if (kernel == sleep_kernel) // torch.cuda._sleep(cycles)
        return launch_kernel(stream, *(int64_t *)*arguments * 1000 / FULL_CLOCK_MHZ);
    if (*optimizer_slot(kernel))
        return launch_kernel(stream, KERNEL_NS + grid.x * OPTIMIZER_BLOCK_NS);
    int64_t threads = 1LL * grid.x * grid.y * grid.z * block.x * block.y * block.z;
    return launch_kernel(stream, KERNEL_NS + threads / THREADS_PER_NS);
}
API typeof(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));
API int cudaLaunchKernelExC(struct shape *shape, const void *kernel, void **arguments) {
    return cudaLaunchKernel(kernel, shape->grid, shape->block, arguments, 0, shape->stream);
}

// There is no CUPTI. A profiler that believed it had callbacks would wait for one for ever.
API int cuptiSubscribe(void) { return 15; } // CUPTI_ERROR_NOT_INITIALIZED
