"""Running totals that a sandbox may show. One that is missing reads as None."""

from __future__ import annotations

import gc
import os
import resource
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from tailcause._hooks import GC, GcWatch, ImportWatch

SECOND = 10**9
_TICK_NS = SECOND // os.sysconf("SC_CLK_TCK")
_SHARED_MAX_AGE_NS = SECOND // 4
_MAX_THREADS = 4
_FIXED_WORK = range(200)


def read(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 4096).decode(errors="replace")
        finally:
            os.close(fd)
    except OSError:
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


class Shared(NamedTuple):
    """Totals for the cgroup or the host."""

    at_ns: int
    throttled_ns: int | None
    stolen_ns: int | None
    io_stall_ns: int | None
    pace_ns: int


class Own(NamedTuple):
    """Totals for the calling thread, or for the whole process."""

    at_ns: int
    cpu_ns: int
    process_cpu_ns: int
    queued_ns: tuple[int | None, ...]
    blocks: int
    gc_ns: int
    import_ns: int


class Meters:
    def __init__(self) -> None:
        self.created_ns = time.monotonic_ns()
        self.gc_ns = self.import_ns = self.in_flight = 0
        self.longest_gc = (0, 0, 0)  # when it ended, its length, and the generation
        self.is_cold = True
        self.imports = ImportWatch(self._count)
        self._busy_threads: list[str] = []
        self._thread_cpu_ns: dict[str, int] = {}
        self._quota_files = _quota_files()
        self._shared = self.shared()
        gc.callbacks.append(GcWatch(self._count))
        sys.meta_path.insert(0, self.imports)
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.in_flight, self._busy_threads, self.is_cold = 0, [], True

    def _count(self, kind: int, start_ns: int, end_ns: int, value: float) -> None:
        if kind != GC:
            self.import_ns += end_ns - start_ns
            return
        self.gc_ns += end_ns - start_ns
        if end_ns - start_ns > self.longest_gc[1] or start_ns - self.longest_gc[0] > SECOND:
            self.longest_gc = (end_ns, end_ns - start_ns, int(value))

    def threads(self, whole_process: bool) -> list[str]:
        own = (
            f"/proc/self/task/{threading.get_native_id()}/schedstat"
            if whole_process
            else "/proc/thread-self/schedstat"
        )
        return (
            [own, *(path for path in self._busy_threads if path != own)] if whole_process else [own]
        )

    def own(self, threads: list[str], whole_process: bool) -> Own:
        usage = resource.getrusage(
            resource.RUSAGE_SELF if whole_process else resource.RUSAGE_THREAD
        )
        queued_ns = tuple([_word(read(path).split(), 1) for path in threads])
        process_ns = time.process_time_ns()
        cpu_ns = process_ns if whole_process else time.thread_time_ns()
        blocks = usage.ru_inblock + usage.ru_oublock
        return Own(
            time.monotonic_ns(), cpu_ns, process_ns, queued_ns, blocks, self.gc_ns, self.import_ns
        )

    def recent_shared(self, whole_process: bool) -> Shared:
        """These files cost more, so a reading serves for a while."""
        if time.monotonic_ns() - self._shared.at_ns > _SHARED_MAX_AGE_NS:
            self.shared()
            if whole_process:
                self._find_busy_threads()
        return self._shared

    def shared(self) -> Shared:
        stolen, stalled = (
            _word(read("/proc/stat").split(None, 9), 8),
            _word(read("/proc/pressure/io").split(), 4),
        )
        self._shared = Shared(
            time.monotonic_ns(),
            sum(map(_throttled_ns, self._quota_files)) if self._quota_files else None,
            None if stolen is None else stolen * _TICK_NS,
            None if stalled is None else stalled * 1000,
            min(_time_fixed_work() for _ in range(3)),
        )
        return self._shared

    def _find_busy_threads(self) -> None:
        with suppress(OSError):
            paths = [
                f"/proc/self/task/{tid}/schedstat" for tid in os.listdir("/proc/self/task")[:64]
            ]
            before, now = (
                self._thread_cpu_ns,
                {path: _word(read(path).split(), 0) or 0 for path in paths},
            )
            grown = {path: now[path] - before.get(path, 0) for path in paths}
            busiest = sorted(filter(grown.__getitem__, paths), key=grown.__getitem__)[
                -_MAX_THREADS:
            ]
            self._thread_cpu_ns, self._busy_threads = now, busiest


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
