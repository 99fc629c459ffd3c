// A simulated GPU: shared memory that the stand-in CUDA and NVML libraries both map.
// Work is booked on an engine's clock and "runs" as time passes. `__init__.py` mirrors `controls`.
#pragma once
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define GPUS 8 // at most; the file's size says how many there are
#define PROCESSES 64
#define FULL_CLOCK_MHZ 1800
#define FULL_WIDTH 16
#define MS 1000000LL

// Set by the lab. Zero is healthy.
struct controls {
    int64_t clock_drop_mhz, reasons, lost_lanes, replays_per_s, late_rank_ns;
    int64_t xid, is_lost, slow_calls_hang, is_mig, is_old_driver;
    int64_t fails, is_mps, pid_offset; // the last is added to pids, as if they were another namespace's
    int64_t nvml_users;                // counted by NVML, for the lab to read
};

struct process {
    int64_t pid, busy_ns;
};

struct gpu {
    struct controls controls;
    int64_t compute_free_ns, copy_free_ns, fabric_free_ns;
    int64_t busy_ns, fabric_ns, rx_bytes, tx_bytes, joined;
    struct process processes[PROCESSES];
};
#define GPU_STRIDE 8192

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

static inline int gpu_count(void) {
    static struct stat file;
    const char *path = file.st_size ? 0 : getenv("TAILCAUSE_SIMULATED_GPU");
    if (path)
        stat(path, &file);
    return file.st_size / GPU_STRIDE;
}

static inline struct gpu *gpu_at(int index) {
    static char *memory;
    if (!memory) {
        const char *path = getenv("TAILCAUSE_SIMULATED_GPU");
        int fd = path ? open(path, O_RDWR) : -1;
        if (fd < 0)
            abort();
        memory = mmap(0, GPUS * GPU_STRIDE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        close(fd);
    }
    return (struct gpu *)(memory + index * GPU_STRIDE);
}

static inline int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

// Books an engine behind whatever any process has booked, and returns when the work will end.
// No lock, as a user may be stopped or killed.
static inline int64_t reserve_from(int64_t *free_ns, int64_t ready_ns, int64_t length_ns) {
    int64_t seen = __atomic_load_n(free_ns, __ATOMIC_RELAXED), end_ns;
    do
        end_ns = later(seen, ready_ns) + length_ns;
    while (!__atomic_compare_exchange_n(free_ns, &seen, end_ns, 0, __ATOMIC_SEQ_CST,
                                        __ATOMIC_RELAXED));
    return end_ns;
}

static inline int64_t reserve(int64_t *free_ns, int64_t ready_ns, int64_t length_ns) {
    return reserve_from(free_ns, later(ready_ns, now_ns()), length_ns);
}

static inline int64_t at_current_clock(struct gpu *gpu, int64_t work_ns) {
    return work_ns * FULL_CLOCK_MHZ / (FULL_CLOCK_MHZ - gpu->controls.clock_drop_mhz);
}

#define API __attribute__((visibility("default"), noinline))
