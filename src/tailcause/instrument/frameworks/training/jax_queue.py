"""Times the steps of a JAX loop that runs ahead of its device, without ever waiting.

JAX says only whether a result is ready. Between two moments at which the device had caught up, it
ran just the steps that were queued meanwhile, so each of those gets an equal part of that time.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from time import monotonic_ns
from typing import Any
from weakref import ref

from .. import marks

# JAX queues at most 32 calls. After that a call returns whenever the device ends an earlier one.
_MAX_QUEUED, _RECENT_STEPS, _PATIENCE_NS = 32, 8, 10 * 10**9
_MAX_PARTS, _MAX_BRANCHES = 12, 4


class Queue:
    array_type: Any = None

    def __init__(self) -> None:
        self._results: list[ref[Any]] = []  # of the last step
        self._is_on_gpu: bool | None = None
        self._name, self._queued_ns = "", 0
        self._gaps_ns: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._ahead = 0  # steps that were queued, and are not reported yet
        self._is_paced = False  # the queue is as deep as it gets

    def watch(self, output: object) -> None:
        """The loss is not donated to the next call, and is mostly near the top or the end."""
        parts, self._results, self._queued_ns = [output], [], monotonic_ns()
        for part in islice(parts, _MAX_PARTS):
            if isinstance(part, self.array_type):
                self._results.append(ref(part))
                if self._is_on_gpu is None:
                    self._is_on_gpu = next(iter(part.sharding.device_set)).platform != "cpu"
            elif isinstance(part, (tuple, list)):
                parts += part[: -_MAX_BRANCHES - 1 : -1]
            else:
                named = part if isinstance(part, dict) else getattr(part, "__dict__", {})
                parts += islice(named.values(), _MAX_BRANCHES)

    def is_behind(self) -> bool:
        """False also where the job has kept no result."""
        for result in self._results:
            if (array := result()) is not None and not array.is_deleted():
                return not array.is_ready()
        return False

    def end_step(self, period: marks.Period, name: str) -> None:
        """A call has returned. The time since the one before is that one's, as it ran then."""
        now_ns, self._name = monotonic_ns(), name
        if not self.is_behind():
            self._catch_up(period, now_ns)
            period.go_on(name)
            return
        self.report_wait(self._queued_ns, now_ns)
        self._gaps_ns.append(now_ns - self._queued_ns)
        if self._is_paced:
            period.go_on(name)
            return
        self._ahead += 1
        held_ns = now_ns - period.start_ns
        if self._ahead > _MAX_QUEUED + _RECENT_STEPS and held_ns > _PATIENCE_NS:
            done = min(max(round(held_ns / self._usual_ns()), 1), self._ahead)
            done = max(done, self._ahead - _MAX_QUEUED)
            self._report(period, done, held_ns // done)
            self._is_paced = True

    def begin_wait(self) -> int:
        """Since when the device is known to have had work."""
        return self._queued_ns if self.is_behind() else monotonic_ns()

    def report_wait(self, start_ns: int, end_ns: int) -> None:
        if self._is_on_gpu:  # or else JAX's threads do the work, and are followed like any other
            marks.report_gpu_wait(start_ns, end_ns)

    def look(self, period: marks.Period) -> None:
        """For when the job may have waited for the device."""
        if (self._ahead or self._is_paced) and not self.is_behind():
            now_ns = monotonic_ns()
            if self._is_paced:
                # How many steps it waited for is only an estimate, so they prove no slowdown.
                left_ns = (self._ahead + 1) * self._usual_ns()
                period.start_ns = max(period.start_ns, now_ns - left_ns)
            self._catch_up(period, now_ns)

    def _catch_up(self, period: marks.Period, now_ns: int) -> None:
        """The last step's part stays in the period."""
        if self._ahead:
            self._report(period, self._ahead, (now_ns - period.start_ns) // (self._ahead + 1))
        self._is_paced = False

    def _report(self, period: marks.Period, count: int, length_ns: int) -> None:
        start_ns = period.start_ns
        for _ in range(count):
            marks.report_step(self._name, start_ns, start_ns + length_ns)
            start_ns += length_ns
        period.start_ns, self._ahead = start_ns, self._ahead - count

    def _usual_ns(self) -> int:
        return max(sorted(self._gaps_ns)[len(self._gaps_ns) // 2], 1)
