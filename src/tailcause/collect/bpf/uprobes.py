"""Records the targets' CUDA waits and NCCL collectives, within a budget of the job's time."""

import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tailcause.collect import procfs
from tailcause.collect.bpf import attach, canary, layout
from tailcause.collect.bpf.attach import Attacher, ProbedProcess
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.maps import RingBuffer
from tailcause.collect.bpf.probes import Probes
from tailcause.collect.bpf.symbols import NCCL_TYPE_BYTES
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.notes import Unprobed
from tailcause.model.rows import convert
from tailcause.model.tables import FIRST_COLLECTIVE, GPU_CALLS, MS, SECOND, GpuFunction, Table

BUDGET = 0.005  # of one thread's time
_FIRST_PAUSE_NS = 30 * SECOND
_EAGER_SCANS, _SCAN_PERIOD_NS = 20, 3 * SECOND
_WAITS = {GpuFunction.STREAM_WAIT, GpuFunction.DEVICE_WAIT, GpuFunction.EVENT_WAIT}
_WAITS |= {GpuFunction.COPY_OUT, GpuFunction.ASYNC_COPY, GpuFunction.CALLBACK}
_DIRECTIONS = {1: GpuFunction.COPY_IN, 2: GpuFunction.COPY_OUT}  # cudaMemcpyKind
_COLLECTIVES = {kind for kind in GpuFunction if kind >= FIRST_COLLECTIVE}
_TYPE_BYTES = np.array([*NCCL_TYPE_BYTES, 0])


class Uprobes:
    """Reading libraries and changing probes is slow, so one worker thread does both."""

    period_ns = 250 * MS

    def __init__(self, sink: Sink, targets: Targets, probes: Probes) -> None:
        self._sink, self._targets, self._probes = sink, targets, probes
        self._ring = RingBuffer(probes.loaded.object.map("gpu_ring"), layout.GPU_CALL)
        self._attacher = Attacher(probes.loaded.object)
        self._worker = ThreadPoolExecutor(1, "uprobes")
        self._scanning: Future[None] | None = None
        self._processes: dict[int, ProbedProcess] = {}
        self._pid_of: dict[int, int] = {}
        self.is_busy = False
        self._code_kb: dict[int, int | None] = {}
        self._hits: Counter[tuple[int, int]] = Counter()
        self._counting_since_ns = time.monotonic_ns()
        self._attached: set[GpuFunction] = set()
        self._fired: set[GpuFunction] = set()

    def poll(self, now_ns: int) -> None:
        self._read()
        self._keep_to_budget(now_ns)
        for process in self._processes.values():
            self._attached |= set(process.links)
            if process.problem:
                self._sink.unobserved("CUDA probes", process.problem)
        for pid in self._processes.keys() - self._targets.pids:
            self._worker.submit(attach.detach, self._processes.pop(pid), list(GpuFunction))
            self._worker.submit(self._code_kb.pop, pid, None)
            self._pid_of = {tid: owner for tid, owner in self._pid_of.items() if owner != pid}
        for pid in self._targets.pids - self._processes.keys():
            self._processes[pid] = ProbedProcess(pid)
        due = [process for process in self._processes.values() if process.next_scan_ns <= now_ns]
        if due and (self._scanning is None or self._scanning.done()):
            self._scanning = self._worker.submit(self._scan, due, now_ns)
        self._report_silence()

    def try_on(self, pid: int) -> str:
        """Attaches a harmless uprobe to a process of ours, and says what went wrong."""
        try:
            canary.probe_libc(self._probes.loaded.object.programs["on_gpu_return"], pid).close()
        except BpfError as error:
            return f"{error}; add CAP_SYS_ADMIN, and use a kernel built with CONFIG_UPROBE_EVENTS"
        return ""

    def _scan(self, processes: list[ProbedProcess], now_ns: int) -> None:
        for process in processes:
            process.scans += 1
            process.next_scan_ns = now_ns + _SCAN_PERIOD_NS if process.scans > _EAGER_SCANS else 0
            # A large job's list of mappings is slow to read, and news only if its code grew.
            code_kb = procfs.number(procfs.read(f"/proc/{process.pid}/status"), "VmLib:")
            is_same = self._code_kb.get(process.pid) == code_kb and not process.paused_until_ns
            self._code_kb[process.pid] = code_kb
            if is_same and process.scans > _EAGER_SCANS:
                continue
            stat = procfs.stat(process.pid)
            parent = self._processes.get(stat.parent_pid) if stat and stat.is_fork else None
            # CUDA does not work in a fork of a process that has used it, such as a data loader.
            if parent is None or not parent.fired:
                self._attacher.scan(process, now_ns)

    def _read(self) -> None:
        records = self._ring.drain()
        if not len(records):
            return
        kind = records["function"]
        item_bytes = _TYPE_BYTES[np.minimum(records["datatype"], len(NCCL_TYPE_BYTES))]
        size_bytes = records["count"] * np.where(kind >= FIRST_COLLECTIVE, item_bytes, 1)
        calls = convert(records, GPU_CALLS, function=kind, bytes=size_bytes)
        self._count(calls)
        for direction, function in _DIRECTIONS.items():
            is_it = (kind == GpuFunction.ASYNC_COPY) & (records["datatype"] == direction)
            calls["function"][is_it] = function
        self._probes.add("gpu_calls", calls)

    def _count(self, calls: Table) -> None:
        keys, counts = np.unique(
            calls["tid"].astype(np.int64) << 8 | calls["function"], return_counts=True
        )
        for key, count in zip(keys.tolist(), counts.tolist(), strict=True):
            tid, kind = key >> 8, GpuFunction(key & 0xFF)
            self._hits[tid, kind] += count
            self._fired.add(kind)
            if tid not in self._pid_of:
                self._pid_of[tid] = procfs.number(procfs.read(f"/proc/{tid}/status"), "Tgid:") or 0
            if process := self._processes.get(self._pid_of[tid]):
                process.fired.add(kind)

    def _keep_to_budget(self, now_ns: int) -> None:
        """Judged over a second, or as soon as a second's budget is spent."""
        elapsed_ns = now_ns - self._counting_since_ns
        by_thread: dict[int, dict[GpuFunction, int]] = {}
        for (tid, number), hits in self._hits.items():
            if process := self._processes.get(self._pid_of.get(tid, 0)):
                kind = GpuFunction(number)
                by_thread.setdefault(tid, {})[kind] = hits * process.cost_ns.get(kind, 0)
        highest_ns = max((sum(costs_ns.values()) for costs_ns in by_thread.values()), default=0)
        self.is_busy = highest_ns > BUDGET / 2 * max(elapsed_ns, SECOND)
        for tid, costs_ns in by_thread.items():
            while sum(costs_ns.values()) > BUDGET * max(elapsed_ns, SECOND):
                kind = max(costs_ns, key=costs_ns.__getitem__)
                del costs_ns[kind]
                rate = self._hits.pop((tid, kind)) * SECOND / elapsed_ns
                self._pause(self._processes[self._pid_of[tid]], kind, rate, now_ns)
        if elapsed_ns >= SECOND:
            self._hits.clear()
            self._counting_since_ns = now_ns

    def _pause(self, process: ProbedProcess, kind: GpuFunction, rate: float, now_ns: int) -> None:
        if process.paused_until_ns.get(kind, 0) > now_ns:
            return
        # Loading a model is a burst of copies, so the probe gets another try, ever more rarely.
        process.paused_until_ns[kind] = now_ns + (_FIRST_PAUSE_NS << min(process.pauses, 6))
        process.pauses += 1
        until_ns = process.paused_until_ns[kind] + _SCAN_PERIOD_NS
        for function in (kind, *_DIRECTIONS.values()) if kind == GpuFunction.ASYNC_COPY else [kind]:
            if function == kind or not process.has_driver:
                self._sink.note(Unprobed(now_ns, until_ns, process.pid, function))
        self._worker.submit(attach.detach, process, [kind])
        self._sink.unobserved(
            f"{kind.name.lower()} calls",
            f"not traced for part of the time: tracing {rate:,.0f} a second would slow the job by "
            f"over {BUDGET:.1%}",
        )

    def _report_silence(self) -> None:
        for topic, wanted, reason in (
            ("CUDA waits", _WAITS, "the job may poll events, or not use the GPU"),
            ("NCCL collectives", _COLLECTIVES, "the job may replay them from a graph, or use none"),
        ):
            kinds = self._attached & wanted
            is_silent = kinds and not kinds & self._fired
            self._sink.unobserved(topic, f"the probes never fired; {reason}" if is_silent else "")

    def close(self) -> None:
        self._worker.shutdown()
        self._read()
        for process in self._processes.values():
            self._attached |= set(process.links)
            attach.detach(process, list(GpuFunction))
        self._report_silence()
        del self._ring
