"""Reads one GPU. Each field fails alone, and then has no samples: it is never stored as zero."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pynvml as nv

from tailcause.collect.gpu import fields
from tailcause.collect.gpu.activity import Activity
from tailcause.collect.gpu.fields import Getter
from tailcause.collect.gpu.pcie import PcieCounters
from tailcause.collect.procfs import tasks
from tailcause.collect.sink import Sink
from tailcause.model.notes import GpuFault, Settings
from tailcause.model.signals import Signal
from tailcause.model.tables import HIDDEN_ID, MS, SECOND, Use

_NO_NEW_SAMPLES, _LOST = (0, 6), (15, 16)  # the bindings raise a success that has no samples
# Invalid argument, not supported, no permission, no such function, another version of a struct.
_PERMANENT = (2, 3, 4, 13, 25)
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_MPS_SERVER = "nvidia-cuda-mps"
_MAX_NAMED, _CPU_WORDS = 4096, 16


class Gpu:
    """`later` hands a call to the sink's thread. `missing` is shared with the other GPUs."""

    def __init__(self, index: int, sink: Sink, later: Callable[..., None], missing: set[str]):
        self.index, self._sink, self._later, self._missing = index, sink, later, missing
        self.handle = nv.nvmlDeviceGetHandleByIndex(index)
        self._uuid = nv.nvmlDeviceGetUUID(self.handle)
        later(sink.label, "gpu", index, self._uuid, nv.nvmlDeviceGetName(self.handle))
        self.is_lost = self.is_in_use = False
        self.answered_ns, self.failed_ns = time.monotonic_ns(), 0
        self.activity = Activity()
        self._has_pcie_counters, self._has_pcie_activity = True, False
        self._pcie = PcieCounters()
        self._unsupported: set[Getter] = set()
        self._sampled_until_us = 0
        self._comms: dict[int, str] = {}
        self.levels, self.pids = dict[Signal, float](), set[int]()  # the latest
        if words := self._get("", [lambda handle: nv.nvmlDeviceGetCpuAffinity(handle, _CPU_WORDS)]):
            near = (str(n) for n in range(64 * len(words)) if words[n // 64] >> n % 64 & 1)
            later(
                sink.note, Settings(self.answered_ns, 0, self._uuid, {"near_cpus": " ".join(near)})
            )

    def poll_fast(self) -> None:
        self.levels = levels = self._poll_signals(fields.FAST)
        if not self._has_pcie_counters or self._has_pcie_activity:
            return
        self._pcie.note_link(levels.get(Signal.PCIE_GENERATION), levels.get(Signal.PCIE_WIDTH))
        asked_ns, entries = time.monotonic_ns(), self._get("", fields.PCIE_COUNTERS) or []
        is_refused = any(entry.nvmlReturn in _PERMANENT for entry in entries)
        self._has_pcie_counters = not (is_refused or fields.PCIE_COUNTERS[0] in self._unsupported)
        for entry in entries:
            if entry.nvmlReturn == 0 and entry.valueType < len(_VALUE_MEMBERS):
                total = getattr(entry.value, _VALUE_MEMBERS[entry.valueType])
                signal, now_ns = fields.PCIE_BYTE_FIELDS[entry.fieldId], time.monotonic_ns()
                if (rate := self._pcie.rate(signal, total, asked_ns, now_ns)) is not None:
                    self._later(self._sink.gauge, signal, now_ns, rate, self._uuid)

    def poll_activity(self) -> bool:
        """Returns whether the GPU has none. Its PCIe rates do not wrap, unlike the counters."""
        found = self._get("SM activity", [self.activity.read]) or {}
        self._has_pcie_activity = Signal.PCIE_RX in found
        for signal, value in found.items():
            self._later(self._sink.gauge, signal, time.monotonic_ns(), value, self._uuid)
        return self.activity.read in self._unsupported

    def poll_slow(self) -> None:
        self._poll_processes()
        can_count = self._has_pcie_counters and not self._pcie.may_wrap(fields.FAST_PERIOD_S)
        has_pcie = can_count or self._has_pcie_activity
        self._poll_signals(fields.SLOW if has_pcie else fields.SLOW | fields.PCIE_RATES)

    def _get(self, what: str, getters: list[Getter]) -> Any:
        for getter in (one for one in getters if one not in self._unsupported):
            try:
                found = getter(self.handle)
                self.answered_ns = time.monotonic_ns()
                return found
            except nv.NVMLError as error:
                if error.value not in _PERMANENT:
                    return self._failed(error)
                self._unsupported.add(getter)
        if what and (text := f"{what} (GPU {self.index})") not in self._missing:
            self._missing.add(text)
            listed = ", ".join(sorted(self._missing.copy()))
            self._later(self._sink.unobserved, "GPU fields", f"not supported: {listed}")
        return None

    def _failed(self, error: Any) -> None:
        if error.value in _LOST:
            if not self.is_lost:
                self.is_lost = True
                self._later(self._sink.note, GpuFault(time.monotonic_ns(), self.index, None))
        elif error.value not in _NO_NEW_SAMPLES:
            if not self.failed_ns:
                text = f"calls failed ({error}), so GPU samples have gaps"
                self._later(self._sink.unobserved, "NVML errors", text)
            self.failed_ns = time.monotonic_ns()

    def _poll_signals(self, signals: dict[Signal, list[Getter]]) -> dict[Signal, float]:
        found = {}
        for signal, getters in signals.items():
            if (value := self._get(signal.value, getters)) is not None:
                store = self._sink.counter if signal in fields.TOTALS else self._sink.gauge
                self._later(store, signal, time.monotonic_ns(), value, self._uuid)
                found[signal] = value
        return found

    def _older_use(self, handle: Any) -> Any:
        return fields.call("ProcessUtilization", self._sampled_until_us, then=list)(handle)

    def _newer_use(self, handle: Any) -> Any:
        return fields.call("ProcessesUtilizationInfo", self._sampled_until_us, then=list)(handle)

    def _process_use(self) -> list[Any]:
        """On Blackwell the older call can give nothing, or only zeros, which are no measurement."""
        getters: list[Getter] = [self._older_use, self._newer_use]
        for getter in getters:
            samples = self._get("", [getter]) or []
            if any(sample.smUtil for sample in samples):
                return samples
        if self._unsupported.issuperset(getters):
            self._get("per-process utilisation", [])  # which says that it is missing
        return []

    def _poll_processes(self) -> None:
        now_ns, wall_ns = time.monotonic_ns(), time.time_ns()
        listed, clients = (
            {self._named(one.pid): one.usedGpuMemory for one in self._get(*asked) or []}
            for asked in (("process list", fields.PROCESS_LISTS), ("", fields.MPS_LISTS))
        )
        # An MPS server's use is that of all its clients, the job among them.
        servers = {pid for pid in listed if self._comms[pid].startswith(_MPS_SERVER)}
        servers |= {pid for pid in listed.keys() - clients if clients and not self._comms[pid]}
        self.is_in_use, self.pids = bool(listed or clients), {*listed, *clients}
        for pid, used in (listed | clients).items():
            if pid not in servers:
                self._add_use(Use.GPU_MEMORY, pid, now_ns - SECOND, now_ns, used)
        window_ns = min(max(wall_ns - self._sampled_until_us * 1000, MS), 2 * SECOND)
        self._sampled_until_us = (wall_ns - window_ns) // 1000
        # A driver may give one sample for each process since that time, or several.
        percents = defaultdict(list)
        for sample in self._process_use():
            percents[self._named(sample.pid)].append(sample.smUtil)
        for pid in percents.keys() - servers:
            mean = sum(percents[pid]) // len(percents[pid])
            self._add_use(Use.GPU_BUSY, pid, now_ns - window_ns, now_ns, mean)
        self._sampled_until_us = wall_ns // 1000
        if servers:
            text = (
                "the driver reports all use under the MPS server, so other GPU users cannot be "
                "named"
            )
            self._later(self._sink.unobserved, "GPU sharing under MPS", text)
        if listed:
            is_blind = min(listed | clients) >= HIDDEN_ID and not self._sink.host_pids.has_any
            text = "the driver reports host pids; record with eBPF, or in the host's PID namespace"
            self._later(self._sink.unobserved, "GPU processes", text if is_blind else "")

    def _named(self, driver_pid: int) -> int:
        pid = self._sink.host_pids.ours(driver_pid)
        if pid not in self._comms:
            task = tasks.describe(pid, pid, time.monotonic_ns(), is_target=False)
            self._comms[pid] = task.process_comm if task else ""
            if task:
                self._later(self._sink.note, task)
            if len(self._comms) > _MAX_NAMED:
                del self._comms[next(iter(self._comms))]
        return pid

    def _add_use(self, kind: Use, pid: int, start_ns: int, end_ns: int, amount: int | None) -> None:
        row = (start_ns, end_ns, kind, self.index, pid, amount or 0, amount is not None)
        self._later(self._sink.add_usage, *row)
