"""Running totals that a sandbox may show. One that is missing reads as None."""

from __future__ import annotations

import gc
import os
import resource
import sys
import threading
import time
from collections import deque
from itertools import accumulate, cycle, pairwise
from typing import NamedTuple

from tailcause.instrument.hooks import ImportWatch, gc_callback, gc_generations
from tailcause.instrument.interrupts import raise_if_interrupt

SECOND = 10**9
_TICK_NS = SECOND // os.sysconf("SC_CLK_TCK")
_SHARED_MAX_AGE_NS = SECOND // 4
_QUEUED_MAX_AGE_NS = SECOND // 100
_MAX_THREADS, _MAX_SURVEYED = 3, 32
_FIXED_WORK = range(200)


def read(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 4096).decode(errors="replace")
        finally:
            os.close(fd)
    except OSError as error:
        raise_if_interrupt(error)
        return ""


def _word(words: list[str], at: int) -> int | None:
    text = words[at].rpartition("=")[2] if 0 <= at < len(words) else ""
    return int(text) if text.isdigit() else None


def _quota_files() -> list[str]:
    """The cpu.stat of our cgroup and its ancestors. A container sees its own at the root."""
    files = []
    for line in read("/proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controllers in ("", "cpu") or "cpu" in controllers.split(","):
            parts = path.split("/")
            tree = "/sys/fs/cgroup/cpu" if controllers else "/sys/fs/cgroup"
            files += [
                f"{tree}{'/'.join(parts[: depth + 1])}/cpu.stat" for depth in range(len(parts))
            ]
    return [
        path for path in dict.fromkeys(map(os.path.normpath, files)) if "throttled" in read(path)
    ]


def _throttled_ns(path: str) -> int:
    words = read(path).split()
    for key, unit_ns in (("throttled_usec", 1000), ("throttled_time", 1)):
        if key in words:
            return (_word(words, words.index(key) + 1) or 0) * unit_ns
    return 0


class SharedTotals(NamedTuple):
    """Totals for the cgroup or the host."""

    at_ns: int
    throttled_ns: int | None
    stolen_ns: int | None
    io_stall_ns: int | None
    pace_ns: int


class OwnTotals(NamedTuple):
    """Totals for the calling thread, or for the whole process."""

    at_ns: int
    cpu_ns: int
    process_cpu_ns: int
    blocks: int
    gc_ns: int
    import_ns: int
    completed: int


class Meters:
    def __init__(self) -> None:
        self.created_ns = time.monotonic_ns()
        self.import_ns = self.completed = 0
        self.in_flight: set[object] = set()  # weak references to the calls
        self.is_cold = True
        self.imports = ImportWatch(self._count_import)
        self._busy_threads: list[int] = []
        self._thread_cpu_ns: dict[int, int] = {}
        self._queued: dict[int, tuple[int, int | None]] = {}  # when it was read, and the total
        self._quota_files = _quota_files()
        self._shared = self.shared()
        # Each time less the sum so far: after a stop, that is the time spent collecting.
        totals = accumulate(iter(time.monotonic_ns, None), int.__rsub__)
        self._collections = deque([(0, 0, True)], maxlen=4096)
        stamps = zip(totals, gc_generations(), cycle((False, True)), strict=False)
        gc.callbacks.append(gc_callback(map(self._collections.append, stamps)))
        sys.meta_path.insert(0, self.imports)
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.in_flight, self._busy_threads, self.is_cold = set(), [], True

    def _count_import(self, start_ns: int, end_ns: int) -> None:
        self.import_ns += end_ns - start_ns

    def _gc_ns(self) -> int:
        total_ns, _, is_stop = self._collections[-1]
        return total_ns if is_stop else self._collections[-2][0]

    def longest_pause(self, since_gc_ns: int) -> tuple[int, int]:
        """Its length and generation, among those since the total stood at `since_gc_ns`."""
        stops = [stop for stop in self._collections.copy() if stop[2] and stop[0] >= since_gc_ns]
        return max(
            ((after[0] - before[0], after[1]) for before, after in pairwise(stops)), default=(0, 0)
        )

    def own(self, whole_process: bool) -> OwnTotals:
        usage = resource.getrusage(
            resource.RUSAGE_SELF if whole_process else resource.RUSAGE_THREAD
        )
        process_ns = time.process_time_ns()
        cpu_ns = process_ns if whole_process else time.thread_time_ns()
        blocks = usage.ru_inblock + usage.ru_oublock
        return OwnTotals(
            time.monotonic_ns(),
            cpu_ns,
            process_ns,
            blocks,
            self._gc_ns(),
            self.import_ns,
            self.completed,
        )

    def queued_ns(self, whole_process: bool) -> dict[int, int | None]:
        """Time in the run queue, by thread. Reading a file gives up the GIL, which can take
        milliseconds to get back, so a recent reading serves."""
        now_ns, totals = time.monotonic_ns(), {}
        for tid in [threading.get_native_id(), *(self._busy_threads if whole_process else ())]:
            reading = self._queued.get(tid)
            if reading is None or now_ns - reading[0] > _QUEUED_MAX_AGE_NS:
                reading = self._queued[tid] = (now_ns, schedstat(tid, 1))
            totals[tid] = reading[1]
        return totals

    def recent_shared(self, whole_process: bool) -> SharedTotals:
        """These files cost more, so a reading serves for a while."""
        if time.monotonic_ns() - self._shared.at_ns > _SHARED_MAX_AGE_NS:
            self._queued.clear()
            self.shared()
            if whole_process:
                self._find_busy_threads()
        return self._shared

    def shared(self) -> SharedTotals:
        stolen, stalled = (
            _word(read("/proc/stat").split(None, 9), 8),
            _word(read("/proc/pressure/io").split(), 4),
        )
        self._shared = SharedTotals(
            time.monotonic_ns(),
            sum(map(_throttled_ns, self._quota_files)) if self._quota_files else None,
            None if stolen is None else stolen * _TICK_NS,
            None if stalled is None else stalled * 1000,
            min(_time_fixed_work() for _ in range(3)),
        )
        return self._shared

    def _find_busy_threads(self) -> None:
        try:
            tids = list(map(int, os.listdir("/proc/self/task")[:_MAX_SURVEYED]))
        except OSError as error:
            raise_if_interrupt(error)
            return
        before, now = self._thread_cpu_ns, {tid: schedstat(tid, 0) or 0 for tid in tids}
        grown = {tid: now[tid] - before.get(tid, 0) for tid in tids}
        busiest = sorted(filter(grown.__getitem__, tids), key=grown.__getitem__)[-_MAX_THREADS:]
        self._thread_cpu_ns, self._busy_threads = now, busiest


def schedstat(tid: int, column: int) -> int | None:
    return _word(read(f"/proc/self/task/{tid}/schedstat").split(), column)


def _time_fixed_work() -> int:
    start_ns = time.monotonic_ns()
    sum(_FIXED_WORK)
    return max(time.monotonic_ns() - start_ns, 1)


def process_age_ns() -> int | None:
    started = _word(read("/proc/self/stat").rpartition(") ")[2].split(), 19)
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) - started * _TICK_NS if started else None


def children_cpu_ns() -> int:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return int((usage.ru_utime + usage.ru_stime) * SECOND)
