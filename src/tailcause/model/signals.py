"""The names of time series. Shares are seconds per second, summed over CPUs where that applies."""

from enum import Enum


class Signal(str, Enum):
    SWITCHES = "context_switches_per_s"
    RUNQ_DELAY = "run_queue_delay_share"
    NET_RX_RATE = "net_rx_softirqs_per_s"
    NET_RX_SHARE = "net_rx_softirq_share"
    STEAL = "steal_share"
    PROC_STEAL = "proc_stat_steal_share"
    CPU_PRESSURE = "cpu_pressure_share"
    IO_PRESSURE = "io_pressure_share"
    MEMORY_PRESSURE = "memory_pressure_share"
    DISK_BYTES = "disk_bytes_per_s"

    CPU_IDLE = "cpu_idle_share"
    # The resource is an RDMA device and port.
    RDMA_TX = "rdma_tx_bytes_per_s"
    RDMA_RX = "rdma_rx_bytes_per_s"
    RDMA_WAIT = "rdma_wait_ticks_per_s"
    RDMA_CONGESTION = "rdma_congestion_notices_per_s"
    RDMA_RETRIES = "rdma_retries_per_s"
    # The resource is a cgroup's path.
    THROTTLED = "throttled_share"
    CPU_QUOTA = "cpu_quota_cores"
    MEMORY_LIMIT_HITS = "memory_limit_hits_per_s"
    REFAULTS = "refaulted_bytes_per_s"  # evicted, and then needed again

    # The resource is a scraped server's address.
    REQUESTS_WAITING = "requests_waiting"
    REQUESTS_RUNNING = "requests_running"
    PREEMPTIONS = "preemptions_per_s"
    KV_CACHE_USED = "kv_cache_used_share"

    # The resource is a GPU's UUID.
    GPU_UTIL = "gpu_util_percent"
    GPU_MEMORY_UTIL = "gpu_memory_util_percent"
    GPU_MEMORY_USED = "gpu_memory_used_bytes"
    GPU_SM_CLOCK = "gpu_sm_clock_mhz"
    GPU_MEMORY_CLOCK = "gpu_memory_clock_mhz"
    GPU_POWER = "gpu_power_w"
    GPU_POWER_LIMIT = "gpu_power_limit_w"
    GPU_TEMPERATURE = "gpu_temperature_c"
    GPU_REASONS = "gpu_clock_reasons_mask"
    GPU_POWER_VIOLATION = "gpu_power_violation_share"
    GPU_THERMAL_VIOLATION = "gpu_thermal_violation_share"
    GPU_SM_ACTIVE = "gpu_sm_active_percent"
    GPU_TENSOR_ACTIVE = "gpu_tensor_active_percent"
    GPU_MEMORY_ACTIVE = "gpu_memory_bandwidth_percent"
    GPU_NVLINK_TX = "gpu_nvlink_tx_bytes_per_s"
    GPU_NVLINK_RX = "gpu_nvlink_rx_bytes_per_s"
    PCIE_TX = "pcie_tx_bytes_per_s"
    PCIE_RX = "pcie_rx_bytes_per_s"
    PCIE_GENERATION = "pcie_generation"
    PCIE_WIDTH = "pcie_width_lanes"
    PCIE_REPLAYS = "pcie_replays_per_s"


# The bits of GPU_REASONS that mean trouble.
THROTTLE_REASONS = {"power": 0x4 | 0x80, "heat": 0x20 | 0x40, "a hardware slowdown": 0x8}
HARDWARE_REASONS = ("heat", "a hardware slowdown")  # a job's own load meets any GPU's power cap
# These explain a fallen clock, but are no trouble as such: many GPUs have the first all day.
CLOCK_REASONS = THROTTLE_REASONS | {"a clock setting": 0x2 | 0x100, "its sync boost group": 0x10}
IDLE_REASON, NO_REASON = 0x1, "an unreported limit"
VIOLATIONS = {"power": Signal.GPU_POWER_VIOLATION, "heat": Signal.GPU_THERMAL_VIOLATION}
APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)

# By what their resource is. The others are the whole host's.
CGROUP_SIGNALS = {Signal.THROTTLED, Signal.CPU_QUOTA, Signal.MEMORY_LIMIT_HITS, Signal.REFAULTS}
SERVER_SIGNALS = {
    Signal.REQUESTS_WAITING,
    Signal.REQUESTS_RUNNING,
    Signal.PREEMPTIONS,
    Signal.KV_CACHE_USED,
}
RDMA_SIGNALS = {signal for signal in Signal if signal.name.startswith("RDMA_")}
GPU_SIGNALS = {signal for signal in Signal if signal.name.startswith(("GPU_", "PCIE_"))}

FULL_PERCENT = 100  # NVML's unit
GPU_USE_PERIOD_NS = 1_000_000_000  # NVML averages a GPU's use over about this long
