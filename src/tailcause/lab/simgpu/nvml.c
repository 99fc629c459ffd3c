// A stand-in NVML for the real nvidia-ml-py. Its sensors are coarse, late and noisy.
#include "device.h"
#include <stdio.h>

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, NO_FUNCTION = 13 };
enum { GPU_IS_LOST = 15, UNKNOWN = 999, SW_POWER_CAP = 4, MPS_SERVER = 4194303 };

struct sensors {
    int64_t util_at_ns, util_busy_ns, util, clock_at_ns, clock_mhz, reasons;
    int64_t next_clock_mhz, next_reasons, violation_ns[2], replays_milli;
    int64_t process_at_ns, process_pid[PROCESSES], process_busy_ns[PROCESSES];
    double power_w;
};
static struct sensors all_sensors[GPUS];
static int is_stale, is_started; // after a failure, handles work only once NVML is started again

// A handle is the GPU's index plus one.
#define DEVICE                                                                                     \
    struct gpu *gpu = gpu_at(handle - 1);                                                          \
    struct sensors *sensors __attribute__((unused)) = refresh(gpu, &all_sensors[handle - 1]);      \
    if ((is_stale |= gpu->controls.fails))                                                         \
        return UNKNOWN;                                                                            \
    if (gpu->controls.is_lost)                                                                     \
    return GPU_IS_LOST
#define UNLESS(control, error)                                                                     \
    if (gpu->controls.control)                                                                     \
    return error
#define GETTER(name, type, value)                                                                  \
    API int nvmlDeviceGet##name(intptr_t handle, type *out) {                                      \
        DEVICE;                                                                                    \
        *out = (value);                                                                            \
        return OK;                                                                                 \
    }

static struct sensors *refresh(struct gpu *gpu, struct sensors *s) {
    int64_t now = now_ns(), busy_ns = gpu->busy_ns + gpu->fabric_ns;
    if (!s->util_at_ns) {
        s->util_at_ns = s->clock_at_ns = s->process_at_ns = now;
        s->util_busy_ns = busy_ns;
        s->clock_mhz = s->next_clock_mhz = FULL_CLOCK_MHZ - gpu->controls.clock_drop_mhz;
    }
    int64_t elapsed_ns = now - s->util_at_ns;
    if (elapsed_ns >= 200 * MS) {
        int64_t util = (busy_ns - s->util_busy_ns) * 100 / elapsed_ns;
        s->util = util > 100 ? 100 : util;
        s->util_at_ns = now;
        s->util_busy_ns = busy_ns;
        s->power_w += (60 + 3.0 * s->util - s->power_w) / 5; // about a second's average
    }
    elapsed_ns = now - s->clock_at_ns;
    if (elapsed_ns >= 90 * MS) { // what is read is one period old
        s->clock_at_ns = now;
        s->clock_mhz = s->next_clock_mhz;
        s->reasons = s->next_reasons;
        s->next_clock_mhz = FULL_CLOCK_MHZ - gpu->controls.clock_drop_mhz - rand() % 3 * 15;
        s->next_reasons = gpu->controls.reasons;
        s->violation_ns[0] += s->reasons & SW_POWER_CAP ? elapsed_ns : 0;
        s->violation_ns[1] += s->reasons & 0x60 ? elapsed_ns : 0;
        s->replays_milli += gpu->controls.replays_per_s * elapsed_ns / MS;
    }
    return s;
}

static int is_alive(struct process *process) { return process->pid && getpgid(process->pid) >= 0; }

API int nvmlInitWithFlags(unsigned flags) {
    if (gpu_at(0)->controls.fails)
        return UNKNOWN;
    __atomic_add_fetch(&gpu_at(0)->controls.nvml_users, !is_started, __ATOMIC_SEQ_CST);
    return is_started = 1, is_stale = 0, OK;
}
API int nvmlShutdown(void) {
    __atomic_sub_fetch(&gpu_at(0)->controls.nvml_users, is_started, __ATOMIC_SEQ_CST);
    return is_started = 0, OK;
}
API const char *nvmlErrorString(int error) { return "simulated error"; }
API int nvmlDeviceGetCount_v2(unsigned *count) { return *count = gpu_count(), OK; }
API int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *out) {
    return *out = index + 1, OK;
}
API int nvmlDeviceGetIndex(intptr_t handle, unsigned *index) { return *index = handle - 1, OK; }

API int nvmlDeviceGetUUID(intptr_t handle, char *text, unsigned size) {
    return snprintf(text, size, "GPU-simulated-%d", (int)handle - 1), OK;
}
API int nvmlDeviceGetName(intptr_t handle, char *text, unsigned size) {
    return snprintf(text, size, "Simulated GPU"), OK;
}

GETTER(PowerUsage, unsigned, sensors->power_w * 1000 + rand() % 8000)
GETTER(EnforcedPowerLimit, unsigned, 400000)
GETTER(CurrPcieLinkGeneration, unsigned, 4)
GETTER(CurrPcieLinkWidth, unsigned, FULL_WIDTH - gpu->controls.lost_lanes)
GETTER(PcieReplayCounter, unsigned, sensors->replays_milli / 1000)
GETTER(CurrentClocksThrottleReasons, uint64_t, sensors->reasons)

API int nvmlDeviceGetCurrentClocksEventReasons(intptr_t handle, uint64_t *reasons) {
    DEVICE;
    UNLESS(is_old_driver, NO_FUNCTION);
    return *reasons = sensors->reasons, OK;
}

API int nvmlDeviceGetClockInfo(intptr_t handle, int which, unsigned *mhz) {
    DEVICE;
    return *mhz = which == 2 ? 1593 : sensors->clock_mhz, OK;
}

API int nvmlDeviceGetTemperature(intptr_t handle, int sensor, unsigned *celsius) {
    DEVICE;
    return *celsius = (sensors->reasons & 0x60 ? 75 : 35) + sensors->power_w / 12 + rand() % 2, OK;
}

API int nvmlDeviceGetUtilizationRates(intptr_t handle, unsigned rates[2]) {
    DEVICE;
    UNLESS(is_mig, NOT_SUPPORTED);
    return rates[0] = sensors->util, rates[1] = sensors->util / 3, OK;
}

API int nvmlDeviceGetMemoryInfo(intptr_t handle, uint64_t total_free_used[3]) {
    DEVICE;
    uint64_t used = 0;
    for (int slot = 0; slot < PROCESSES; slot++)
        used += (uint64_t)is_alive(&gpu->processes[slot]) << 30;
    total_free_used[0] = 80ULL << 30;
    total_free_used[1] = total_free_used[0] - used;
    return total_free_used[2] = used, OK;
}

API int nvmlDeviceGetViolationStatus(intptr_t handle, int policy, uint64_t reference_total[2]) {
    DEVICE;
    return reference_total[1] = sensors->violation_ns[policy & 1], OK;
}

API int nvmlDeviceGetPcieThroughput(intptr_t handle, int is_rx, unsigned *kb_per_s) {
    DEVICE;
    volatile int64_t *bytes = is_rx ? &gpu->rx_bytes : &gpu->tx_bytes;
    int64_t before = *bytes;
    usleep(20000);
    return *kb_per_s = (*bytes - before) * 50 / 1024, OK;
}

struct field {
    unsigned id, scope;
    int64_t timestamp, latency_us;
    unsigned type, result;
    uint64_t value;
};

API int nvmlDeviceGetFieldValues(intptr_t handle, int count, struct field *fields) {
    DEVICE;
    for (struct field *field = fields; field < fields + count; field++) {
        int is_known = (field->id == 197 || field->id == 198) && !gpu->controls.is_old_driver;
        field->result = is_known ? OK : NOT_SUPPORTED;
        field->type = 1; // 32 bits, so it wraps
        field->value = (uint32_t)(field->id == 197 ? gpu->tx_bytes : gpu->rx_bytes);
    }
    return OK;
}

struct listed {
    unsigned pid;
    uint64_t memory_bytes;
    unsigned gpu_instance, compute_instance;
};

static int list_processes(struct gpu *gpu, unsigned *count, struct listed *list) {
    unsigned room = *count;
    *count = 0;
    for (struct process *one = gpu->processes; one < gpu->processes + PROCESSES; one++)
        if (is_alive(one) && (*count)++ < room)
            list[*count - 1] = (struct listed){one->pid + gpu->controls.pid_offset, 1 << 30};
    return *count > room ? TOO_SMALL : OK;
}

API int nvmlDeviceGetComputeRunningProcesses_v2(intptr_t handle, unsigned *count,
                                                struct listed *list) {
    DEVICE;
    while (((volatile struct controls *)&gpu->controls)->slow_calls_hang)
        usleep(10000);
    if (!gpu->controls.is_mps)
        return list_processes(gpu, count, list);
    if (!*count)
        return *count = 1, TOO_SMALL;
    return *count = 1, *list = (struct listed){MPS_SERVER, 1 << 30}, OK;
}

API int nvmlDeviceGetMPSComputeRunningProcesses_v3(intptr_t handle, unsigned *count,
                                                   struct listed *list) {
    DEVICE;
    UNLESS(is_old_driver, NO_FUNCTION);
    return gpu->controls.is_mps ? list_processes(gpu, count, list) : (*count = 0, OK);
}

API int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count,
                                                struct listed *list) {
    DEVICE;
    UNLESS(is_old_driver, NO_FUNCTION);
    return nvmlDeviceGetComputeRunningProcesses_v2(handle, count, list);
}

struct use {
    unsigned pid;
    uint64_t timestamp_us;
    unsigned sm, memory, encoder, decoder;
};

// Use since the last call. A process that has exited meanwhile is not reported.
API int nvmlDeviceGetProcessUtilization(intptr_t handle, struct use *list, unsigned *count,
                                        uint64_t since_us) {
    DEVICE;
    UNLESS(is_mig, NOT_SUPPORTED);
    if (!list)
        return *count = PROCESSES, TOO_SMALL;
    int64_t elapsed_ns = now_ns() - sensors->process_at_ns + 1;
    sensors->process_at_ns += elapsed_ns;
    *count = 0;
    for (int slot = 0; slot < PROCESSES; slot++) {
        struct process *process = &gpu->processes[slot];
        int is_same = sensors->process_pid[slot] == process->pid;
        int64_t busy_ns = process->busy_ns - (is_same ? sensors->process_busy_ns[slot] : 0);
        sensors->process_pid[slot] = process->pid;
        sensors->process_busy_ns[slot] = process->busy_ns;
        if (busy_ns && is_alive(process))
            list[(*count)++] = (struct use){
                gpu->controls.is_mps ? MPS_SERVER : process->pid + gpu->controls.pid_offset, 0,
                busy_ns > elapsed_ns ? 100 : busy_ns * 100 / elapsed_ns};
    }
    return *count ? OK : NOT_FOUND;
}

struct gpm_sample {
    int64_t at_ns, busy_ns, fabric_ns, tx_bytes, rx_bytes;
};

struct gpm_request {
    unsigned version, count;
    struct gpm_sample *first, *second;
    struct {
        unsigned id, result;
        double value;
        char *texts[3];
    } metrics[];
};

API int nvmlGpmQueryDeviceSupport(intptr_t handle, unsigned version_is_supported[2]) {
    DEVICE;
    UNLESS(is_old_driver, NO_FUNCTION);
    return version_is_supported[1] = !gpu->controls.is_mig, OK;
}
API int nvmlGpmSampleAlloc(void **out) { return *out = malloc(sizeof(struct gpm_sample)), OK; }
API int nvmlGpmSampleFree(void *sample) { return free(sample), OK; }

API int nvmlGpmSampleGet(intptr_t handle, struct gpm_sample *out) {
    DEVICE;
    *out = (struct gpm_sample){now_ns(), gpu->busy_ns, gpu->fabric_ns, gpu->tx_bytes, gpu->rx_bytes};
    return OK;
}

API int nvmlGpmMetricsGet(struct gpm_request *request) {
    struct gpm_sample *a = request->first, *b = request->second;
    double ns = b->at_ns - a->at_ns, mib_per_s = 1e9 / (1 << 20) / ns;
    double sms = (0.8 * (b->busy_ns - a->busy_ns) + 0.1 * (b->fabric_ns - a->fabric_ns)) * 100 / ns;
    for (unsigned at = 0; at < request->count; at++) {
        unsigned id = request->metrics[at].id;
        request->metrics[at].result = id > 21 ? NOT_SUPPORTED : OK; // it has no NVLink
        request->metrics[at].value = id == 20   ? (b->tx_bytes - a->tx_bytes) * mib_per_s
                                     : id == 21 ? (b->rx_bytes - a->rx_bytes) * mib_per_s
                                                : (sms > 100 ? 100 : sms) / (id == 2 ? 1 : 2);
    }
    return OK;
}

struct event {
    intptr_t handle;
    uint64_t type, data;
};

API int nvmlEventSetCreate(intptr_t *set) { return *set = 1, OK; }
API int nvmlDeviceRegisterEvents(intptr_t handle, uint64_t types, void *set) { return OK; }

API int nvmlEventSetWait_v2(void *set, struct event *event, unsigned timeout_ms) {
    for (unsigned waited_ms = 0; waited_ms < timeout_ms; waited_ms += 100, usleep(100000))
        for (int index = 0; index < gpu_count(); index++) {
            int64_t xid = __atomic_exchange_n(&gpu_at(index)->controls.xid, 0, __ATOMIC_SEQ_CST);
            if (xid)
                return *event = (struct event){index + 1, 8, xid}, OK;
        }
    return TIMEOUT;
}
