"""Keeps the recorder out of the way when its cgroup runs short of memory or processes.

Kubernetes and Slurm fail the whole job when the kernel kills any of its processes, so being the
kernel's first choice is not enough. This loads no NumPy, so that it can be asked first.
"""

import os
import threading
import time
from collections.abc import Callable, Collection

from tailcause.collect import procfs
from tailcause.collect.procfs import cgroups
from tailcause.model.errors import TailcauseError

_MB = 1 << 20
_NEEDED_BYTES, _LOW_BYTES, _LAST_BYTES = 160 * _MB, 64 * _MB, 48 * _MB
_NEEDED_TASKS, _LAST_TASKS = 64, 16
# A job that takes memory fast must not run out while we leave. The kernel frees our own memory
# at once, and the probes' 32 MB only after 0.15 s, or later on a busy host.
_LEAVING_S, _BURST_BYTES, _PROBES_BURST_BYTES = 0.5, 128 * _MB, 1024 * _MB
_PROBES_BYTES = 1536 * _MB
_MOST_BYTES_PER_S, _MOST_TASKS_PER_S = 8e9, 2000  # a job's, which say how soon to look again
_PERIOD_S = (0.005, 1.0)
PLENTY = 1 << 60


class Limits:
    """Those that bind this process and, if `shared_with` is given, one of those as well."""

    def __init__(self, shared_with: Collection[int] | None = None) -> None:
        hierarchy = cgroups.Hierarchy()

        def binding(controller: str) -> list[cgroups.Cgroup]:
            own = hierarchy.lineage(cgroups.memberships(os.getpid()), controller)
            if shared_with is None:
                return own
            theirs = [hierarchy.lineage(cgroups.memberships(p), controller) for p in shared_with]
            return [group for group in own if any(group in lineage for lineage in theirs)]

        self._memory, self._tasks = binding("memory"), binding("pids")

    def free_bytes(self) -> int:
        limits = ((group, group.memory_limit()) for group in self._memory)
        return min((x - group.memory_used() for group, x in limits if x < PLENTY), default=PLENTY)

    def free_tasks(self) -> int:
        limits = ((group, _number(group, "pids.max")) for group in self._tasks)
        free = (most - _number(group, "pids.current") for group, most in limits if most < PLENTY)
        return min(free, default=PLENTY)

    def ebpf_problem(self) -> str | None:
        if (free_bytes := self.free_bytes()) >= _PROBES_BYTES:
            return None
        return (
            f"the memory limit leaves {free_bytes // _MB} MB, and eBPF needs {_PROBES_BYTES // _MB}"
        )

    def require_room(self) -> None:
        if (free_bytes := self.free_bytes()) < _NEEDED_BYTES:
            raise TailcauseError(
                f"The memory limit leaves {free_bytes // _MB} MB, and recording needs "
                f"{_NEEDED_BYTES // _MB}; raise the limit."
            )
        if (free_tasks := self.free_tasks()) < _NEEDED_TASKS:
            raise TailcauseError(
                f"pids.max leaves room for {free_tasks} processes, and recording needs "
                f"{_NEEDED_TASKS}; raise it."
            )


def _number(group: cgroups.Cgroup, name: str) -> int:
    text = procfs.read(f"{group.folder}/{name}").strip()
    return int(text) if text.isdigit() else PLENTY


class Guard:
    """Watches from a thread of its own. `shortage` is set when the recorder should finish.
    If there is no time for that, it calls `last_words` and ends the process."""

    def __init__(
        self, limits: Limits, last_words: Callable[[str], None], *, has_probes: bool
    ) -> None:
        self._burst_bytes = _PROBES_BURST_BYTES if has_probes else _BURST_BYTES
        self._limits, self._last_words = limits, last_words
        self.shortage: str | None = None
        self._stopped = threading.Event()
        if min(limits.free_bytes(), limits.free_tasks()) < PLENTY:
            threading.Thread(target=self._run, name="headroom", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        before_bytes, before_s, period_s = self._limits.free_bytes(), time.monotonic(), _PERIOD_S[0]
        while not self._stopped.wait(period_s):
            free_bytes, free_tasks = self._limits.free_bytes(), self._limits.free_tasks()
            now_s = time.monotonic()
            coming_bytes = (before_bytes - free_bytes) / (now_s - before_s) * _LEAVING_S
            memory = f"the job came within {max(free_bytes, 0) // _MB} MB of its memory limit"
            if free_bytes < max(_LAST_BYTES, min(coming_bytes, self._burst_bytes)):
                self._leave(memory)
            if free_tasks < _LAST_TASKS:
                self._leave(f"the job came within {free_tasks} processes of pids.max")
            if free_bytes < _LOW_BYTES:
                self.shortage = memory
            before_bytes, before_s = free_bytes, now_s
            left_s = min(free_bytes / _MOST_BYTES_PER_S, free_tasks / _MOST_TASKS_PER_S)
            period_s = min(max(left_s, _PERIOD_S[0]), _PERIOD_S[1])

    def _leave(self, shortage: str) -> None:
        try:
            self._last_words(shortage)
        finally:
            os._exit(1)
