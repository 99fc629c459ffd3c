"""The calls behind each of a GPU's signals."""

from collections.abc import Callable
from typing import Any

import pynvml as nv

from tailcause.model.signals import Signal
from tailcause.model.tables import SECOND

PCIE_BYTE_FIELDS = {197: Signal.PCIE_TX, 198: Signal.PCIE_RX}
FAST_PERIOD_S = 0.1

Getter = Callable[[Any], Any]


def call(name: str, *arguments: int, then: Getter = float) -> Getter:
    def get(handle: Any) -> Any:
        if not hasattr(nv, f"nvmlDeviceGet{name}"):
            raise nv.NVMLError(nv.NVML_ERROR_FUNCTION_NOT_FOUND)
        return then(getattr(nv, f"nvmlDeviceGet{name}")(handle, *arguments))

    return get


def _watts(milliwatts: int) -> float:
    return milliwatts / 1000


def _violation_s(status: Any) -> float:
    return float(status.violationTime / SECOND)


# Each signal's getters, newest interface first.
FAST: dict[Signal, list[Getter]] = {
    Signal.GPU_UTIL: [call("UtilizationRates", then=lambda rates: rates.gpu)],
    Signal.GPU_MEMORY_UTIL: [call("UtilizationRates", then=lambda rates: rates.memory)],
    Signal.GPU_MEMORY_USED: [call("MemoryInfo", then=lambda memory: memory.used)],
    Signal.GPU_SM_CLOCK: [call("ClockInfo", nv.NVML_CLOCK_SM)],
    Signal.GPU_MEMORY_CLOCK: [call("ClockInfo", nv.NVML_CLOCK_MEM)],
    Signal.GPU_POWER: [call("PowerUsage", then=_watts)],
    Signal.GPU_TEMPERATURE: [call("TemperatureV", 0), call("Temperature", 0)],
    Signal.PCIE_GENERATION: [call("CurrPcieLinkGeneration")],
    Signal.PCIE_WIDTH: [call("CurrPcieLinkWidth")],
    Signal.GPU_REASONS: [call("CurrentClocksEventReasons"), call("CurrentClocksThrottleReasons")],
}
SLOW: dict[Signal, list[Getter]] = {
    Signal.GPU_POWER_LIMIT: [call("EnforcedPowerLimit", then=_watts)],
    Signal.PCIE_REPLAYS: [call("PcieReplayCounter")],
    Signal.GPU_POWER_VIOLATION: [call("ViolationStatus", 0, then=_violation_s)],
    Signal.GPU_THERMAL_VIOLATION: [call("ViolationStatus", 1, then=_violation_s)],
}
# These block for 20 ms each, so they serve only where the byte counters cannot.
PCIE_RATES: dict[Signal, list[Getter]] = {
    Signal.PCIE_TX: [call("PcieThroughput", 0, then=lambda kb_per_s: kb_per_s * 1024)],
    Signal.PCIE_RX: [call("PcieThroughput", 1, then=lambda kb_per_s: kb_per_s * 1024)],
}
TOTALS = {Signal.PCIE_REPLAYS, Signal.GPU_POWER_VIOLATION, Signal.GPU_THERMAL_VIOLATION}
FIELDS = (*FAST, *SLOW, *PCIE_RATES)
PCIE_COUNTERS: list[Getter] = [
    lambda handle: nv.nvmlDeviceGetFieldValues(handle, list(PCIE_BYTE_FIELDS))
]
PROCESS_LISTS, MPS_LISTS = (
    [call(f"{kind}RunningProcesses{version}", then=list) for version in ("_v3", "_v2")]
    for kind in ("Compute", "MPSCompute")
)
