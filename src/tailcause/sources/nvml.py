"""Polls NVML from threads of its own, as any call may be slow or hang on a sick GPU.

Each field fails alone. One that fails has no samples: it is never stored as zero.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pynvml as nv

from tailcause.model.notes import GpuFault
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, SECOND, Use
from tailcause.sources.procfs import tasks
from tailcause.sources.sink import Sink

_FAST_PERIOD_S, _SLOW_PERIOD_S = 0.1, 1.0
_HUNG_AFTER_NS = 5 * SECOND
_DRIVER_NOT_LOADED, _TIMEOUT, _LIBRARY_NOT_FOUND = 9, 10, 12
_LOST = (15, 16)
_PERMANENT = (2, 3, 4, 13)  # invalid argument, not supported, no permission, no such function
_XID_EVENTS = 0x8
_PCIE_BYTE_FIELDS = {197: Signal.PCIE_TX, 198: Signal.PCIE_RX}
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")

Getter = Callable[[Any], Any]


def _call(name: str, *arguments: int, then: Getter = float) -> Getter:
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
_FAST: dict[Signal, list[Getter]] = {
    Signal.GPU_UTIL: [_call("UtilizationRates", then=lambda rates: rates.gpu)],
    Signal.GPU_MEMORY_UTIL: [_call("UtilizationRates", then=lambda rates: rates.memory)],
    Signal.GPU_MEMORY_USED: [_call("MemoryInfo", then=lambda memory: memory.used)],
    Signal.GPU_SM_CLOCK: [_call("ClockInfo", nv.NVML_CLOCK_SM)],
    Signal.GPU_MEMORY_CLOCK: [_call("ClockInfo", nv.NVML_CLOCK_MEM)],
    Signal.GPU_POWER: [_call("PowerUsage", then=_watts)],
    Signal.GPU_TEMPERATURE: [_call("TemperatureV", 0), _call("Temperature", 0)],
    Signal.PCIE_GENERATION: [_call("CurrPcieLinkGeneration")],
    Signal.PCIE_WIDTH: [_call("CurrPcieLinkWidth")],
    Signal.GPU_REASONS: [_call("CurrentClocksEventReasons"), _call("CurrentClocksThrottleReasons")],
}
_SLOW: dict[Signal, list[Getter]] = {
    Signal.GPU_POWER_LIMIT: [_call("EnforcedPowerLimit", then=_watts)],
    Signal.PCIE_REPLAYS: [_call("PcieReplayCounter")],
    Signal.GPU_POWER_VIOLATION: [_call("ViolationStatus", 0, then=_violation_s)],
    Signal.GPU_THERMAL_VIOLATION: [_call("ViolationStatus", 1, then=_violation_s)],
}
# These block for 20 ms each, so they serve only where the byte counters are missing.
_PCIE_RATES: dict[Signal, list[Getter]] = {
    Signal.PCIE_TX: [_call("PcieThroughput", 0, then=lambda kb_per_s: kb_per_s * 1024)],
    Signal.PCIE_RX: [_call("PcieThroughput", 1, then=lambda kb_per_s: kb_per_s * 1024)],
}
_TOTALS = {Signal.PCIE_REPLAYS, Signal.GPU_POWER_VIOLATION, Signal.GPU_THERMAL_VIOLATION}
FIELDS = (*_FAST, *_SLOW, *_PCIE_RATES)
_PCIE_COUNTERS: list[Getter] = [
    lambda handle: nv.nvmlDeviceGetFieldValues(handle, list(_PCIE_BYTE_FIELDS))
]
_PROCESS_LISTS = [
    _call(f"ComputeRunningProcesses{version}", then=list) for version in ("_v3", "_v2")
]


@dataclass(eq=False)
class _Gpu:
    index: int
    handle: Any
    uuid: str
    has_pcie_counters: bool = True
    is_lost: bool = False
    unsupported: set[Getter] = field(default_factory=set)
    sampled_until_us: int = 0

    def process_use(self, handle: Any) -> list[Any]:
        return list(nv.nvmlDeviceGetProcessUtilization(handle, self.sampled_until_us))


class Nvml:
    period_ns = 250 * MS

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._pending: deque[Callable[[], None]] = deque(maxlen=100_000)  # run by `poll`
        self._gpus: list[_Gpu] = []
        self._beats_ns: dict[str, int] = {"start-up": time.monotonic_ns()}
        self._missing: set[str] = set()
        self._named: set[int] = set()
        self._stop = threading.Event()
        self.started = threading.Event()
        threading.Thread(target=self._start, name="nvml", daemon=True).start()

    def poll(self, now_ns: int) -> None:
        while self._pending:
            self._pending.popleft()()
        for name, beat_ns in list(self._beats_ns.items()):
            if now_ns - beat_ns > _HUNG_AFTER_NS:
                self._sink.unobserved("NVML", f"a call hung ({name}), so GPU samples have gaps")

    def close(self) -> None:
        self._stop.set()
        self.poll(time.monotonic_ns())

    def _later(self, action: Callable[..., None], *arguments: object) -> None:
        self._pending.append(partial(action, *arguments))

    def _start(self) -> None:
        try:
            nv.nvmlInit()
            for index in range(nv.nvmlDeviceGetCount()):
                self._open(index)
            problem = "" if self._gpus else "NVML lists no GPU that this user may read"
        except nv.NVMLError as error:
            problem = {
                _LIBRARY_NOT_FOUND: "the NVML library was not found",
                _DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
            }.get(error.value, f"NVML did not start ({error})")
        self._later(self._sink.unobserved, "GPU", problem)
        del self._beats_ns["start-up"]
        self.started.set()
        if problem:
            return
        loops = [
            ("fast", _FAST_PERIOD_S, self._poll_fast),
            ("slow", _SLOW_PERIOD_S, self._poll_slow),
        ]
        # One thread for each GPU and rate: a hung GPU leaves the others' samples whole.
        for gpu in self._gpus:
            for name, period_s, poll in loops:
                arguments = (f"{name} fields of GPU {gpu.index}", period_s, poll, gpu)
                threading.Thread(target=self._repeat, args=arguments, daemon=True).start()
        self._await_xids()

    def _open(self, index: int) -> None:
        try:
            handle = nv.nvmlDeviceGetHandleByIndex(index)
            gpu = _Gpu(index, handle, nv.nvmlDeviceGetUUID(handle))
            self._later(self._sink.label, "gpu", index, gpu.uuid, nv.nvmlDeviceGetName(handle))
            self._gpus.append(gpu)
        except nv.NVMLError as error:
            self._later(self._sink.unobserved, f"GPU {index}", f"NVML cannot open it ({error})")

    def _repeat(self, name: str, period_s: float, poll: Callable[[_Gpu], None], gpu: _Gpu) -> None:
        while not gpu.is_lost and not self._stop.is_set():
            self._beats_ns[name] = time.monotonic_ns()
            poll(gpu)
            self._stop.wait(period_s - time.monotonic() % period_s)
        self._beats_ns.pop(name, None)

    def _get(self, gpu: _Gpu, what: str, getters: list[Getter]) -> Any:
        for getter in getters:
            if getter in gpu.unsupported:
                continue
            try:
                return getter(gpu.handle)
            except nv.NVMLError as error:
                if error.value in _LOST and not gpu.is_lost:
                    gpu.is_lost = True
                    self._later(self._sink.note, GpuFault(time.monotonic_ns(), gpu.index, None))
                if error.value not in _PERMANENT:
                    return None
                gpu.unsupported.add(getter)
        if what and f"{what} (GPU {gpu.index})" not in self._missing:
            self._missing.add(f"{what} (GPU {gpu.index})")
            self._later(self._report_missing)
        return None

    def _report_missing(self) -> None:
        self._sink.unobserved("GPU fields", "not supported: " + ", ".join(sorted(self._missing)))

    def _poll_signals(self, gpu: _Gpu, signals: dict[Signal, list[Getter]]) -> None:
        for signal, getters in signals.items():
            if (value := self._get(gpu, signal.value, getters)) is not None:
                store = self._sink.counter if signal in _TOTALS else self._sink.gauge
                self._later(store, signal, time.monotonic_ns(), value, gpu.uuid)

    def _poll_fast(self, gpu: _Gpu) -> None:
        self._poll_signals(gpu, _FAST)
        if not gpu.has_pcie_counters:
            return
        entries = self._get(gpu, "", _PCIE_COUNTERS) or []
        is_refused = any(entry.nvmlReturn in _PERMANENT for entry in entries)
        gpu.has_pcie_counters = not is_refused and _PCIE_COUNTERS[0] not in gpu.unsupported
        for entry in entries:
            if entry.nvmlReturn == 0 and entry.valueType < len(_VALUE_MEMBERS):
                total = getattr(entry.value, _VALUE_MEMBERS[entry.valueType])
                signal = _PCIE_BYTE_FIELDS[entry.fieldId]
                self._later(
                    self._sink.counter, signal, time.monotonic_ns(), total, gpu.uuid, 1 << 32
                )

    def _poll_slow(self, gpu: _Gpu) -> None:
        self._poll_processes(gpu)
        self._poll_signals(gpu, _SLOW if gpu.has_pcie_counters else _SLOW | _PCIE_RATES)

    def _poll_processes(self, gpu: _Gpu) -> None:
        now_ns, wall_ns = time.monotonic_ns(), time.time_ns()
        for process in self._get(gpu, "process list", _PROCESS_LISTS) or []:
            used = process.usedGpuMemory
            self._add_use(Use.GPU_MEMORY, gpu, process.pid, now_ns - SECOND, now_ns, used)
        # The driver gives each process's use since the time that we pass.
        window_ns = min(max(wall_ns - gpu.sampled_until_us * 1000, MS), 2 * SECOND)
        gpu.sampled_until_us = (wall_ns - window_ns) // 1000
        for sample in self._get(gpu, "per-process utilisation", [gpu.process_use]) or []:
            self._add_use(Use.GPU_BUSY, gpu, sample.pid, now_ns - window_ns, now_ns, sample.smUtil)
        gpu.sampled_until_us = wall_ns // 1000

    def _add_use(
        self, kind: Use, gpu: _Gpu, pid: int, start_ns: int, end_ns: int, amount: int | None
    ) -> None:
        row = (start_ns, end_ns, kind, gpu.index, pid, amount or 0, amount is not None)
        self._later(self._sink.add_usage, *row)
        if pid not in self._named and (task := tasks.describe(pid, pid, end_ns, is_target=False)):
            self._named.add(pid)
            self._later(self._sink.note, task)

    def _await_xids(self) -> None:
        try:
            events = nv.nvmlEventSetCreate()
        except nv.NVMLError as error:
            self._later(self._sink.unobserved, "Xid errors", f"NVML has no events ({error})")
            return
        for gpu in self._gpus:
            try:
                nv.nvmlDeviceRegisterEvents(gpu.handle, _XID_EVENTS, events)
            except nv.NVMLError as error:
                self._later(self._sink.unobserved, "Xid errors", f"GPU {gpu.index}: {error}")
        while not self._stop.is_set():
            try:
                event = nv.nvmlEventSetWait(events, 1000)
                index = nv.nvmlDeviceGetIndex(event.device)
                self._later(self._sink.note, GpuFault(time.monotonic_ns(), index, event.eventData))
            except nv.NVMLError as error:
                self._stop.wait(0 if error.value == _TIMEOUT else 1)
