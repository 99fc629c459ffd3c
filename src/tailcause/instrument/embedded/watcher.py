"""Keeps one handler's baseline, and logs the calls that overrun it."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from weakref import ref

from tailcause.instrument.embedded import meters, verdict
from tailcause.instrument.embedded.gpu import GpuClock
from tailcause.instrument.embedded.meters import Meters, Own, Shared
from tailcause.instrument.embedded.verdict import Spent
from tailcause.instrument.interrupts import raise_if_interrupt
from tailcause.model.findings import Cause

Log = Callable[[str], object]

_MS = 10**6
_MIN_CALLS, _HISTORY, _REFRESH_EVERY = 8, 256, 64
_MIN_EXCESS_NS, _MIN_COLD_NS = 20 * _MS, 100 * _MS
_NEW_NORMAL_AFTER = 8 * _HISTORY  # slow calls in a row


@cache
def _instruments() -> tuple[Meters, GpuClock]:
    return Meters(), GpuClock()


def _to_stderr(line: str) -> None:
    sys.stderr.write(line + "\n")
    sys.stderr.flush()


class Watcher:
    def __init__(self, name: str, log: Log | None) -> None:
        self.name, self._log = name, log or _to_stderr
        self.meters, self.gpu = _instruments()
        self._history: deque[Spent] = deque(maxlen=_HISTORY)
        self._usual: Spent | None = None
        self._limit_ns = float("inf")
        self._calls = self._slow_in_a_row = 0

    def __reduce__(self) -> tuple[object, ...]:
        """A handler that is sent to another process starts afresh there."""
        return Watcher, (self.name, self._log)

    def queued_ns(self, wall_ns: int, before: dict[int, int | None]) -> float:
        """Read for slow calls, and for enough of the others to know what is usual."""
        if self._usual and wall_ns <= self._limit_ns and self._calls % _REFRESH_EVERY >= _MIN_CALLS:
            return self._history[-_MIN_CALLS].queued_ns
        return max((meters.schedstat(tid, 1) or 0) - (total or 0) for tid, total in before.items())

    def judge(self, call: Spent, before: Shared, start: Own) -> None:
        if (
            self._usual
            and call.wall_ns > self._limit_ns
            and self._slow_in_a_row < _NEW_NORMAL_AFTER
        ):
            self._slow_in_a_row += 1
            after = self.meters.shared()
            pause_ns, generation = self.meters.longest_pause(start.gc_ns)
            pause = f" (the longest pause {pause_ns / _MS:.0f} ms, in generation {generation})"
            call = call._replace(pace_ns=after.pace_ns)
            causes = verdict.causes(
                call, self._usual, before, after, pause, self.gpu.throttling_since(start.at_ns)
            )
            missing = {
                "run queue": meters.schedstat(os.getpid(), 1),
                "CPU quota": after.throttled_ns,
                "steal": after.stolen_ns,
                "disk stalls": after.io_stall_ns,
            }
            self.report(
                call.wall_ns,
                self._usual.wall_ns,
                causes,
                [name for name, total in missing.items() if total is None],
            )
            return
        # Slow calls stay out of the baseline, unless they have become the rule.
        self._slow_in_a_row *= call.wall_ns > self._limit_ns
        self._history.append(call)
        self._calls += 1
        if self._calls % (_MIN_CALLS if self._calls < _REFRESH_EVERY else _REFRESH_EVERY) == 0:
            columns = [sorted(column) for column in zip(*self._history.copy(), strict=True)]
            self._usual = Spent(*(column[len(column) // 2] for column in columns))
            median_ns, high_ns = self._usual.wall_ns, columns[0][len(columns[0]) * 9 // 10]
            self._limit_ns = median_ns + max(
                3 * (high_ns - median_ns), min(median_ns, 250 * _MS + median_ns / 4), _MIN_EXCESS_NS
            )

    def report_cold(self, call: Spent, start: Own, children_before_ns: int) -> None:
        """There is no baseline yet, so only what is known to happen once counts."""
        age_ns = meters.process_age_ns()
        since_ready_ns = time.monotonic_ns() - self.meters.created_ns
        asleep_ns = max(call.wall_ns - call.cpu_ns - call.queued_ns, 0)
        compile_ns = min(meters.children_cpu_ns() - children_before_ns, asleep_ns)
        phases = {
            "process start, with what loaded before the handler": max(
                (age_ns or 0) - since_ready_ns, 0
            ),
            "imports and library loading": start.import_ns + call.import_ns,
            "first-use compilation, in child processes": compile_ns,
            "reading weights": (asleep_ns - compile_ns)
            * (call.blocks > 2048 and call.import_ns < call.wall_ns / 2),
        }
        if (total_ns := sum(phases.values())) >= _MIN_COLD_NS:
            evidence = [f"{name}: {ns / _MS:.0f} ms" for name, ns in phases.items() if ns >= _MS]
            self.report(
                call.wall_ns,
                None,
                [verdict.cause("cold_start", total_ns, 0.9, *evidence)],
                ["CUDA initialisation"],
            )

    def report(
        self, wall_ns: float, usual_ns: float | None, causes: list[Cause], unobserved: list[str]
    ) -> None:
        end = time.time()
        line = {
            "schema": 1,
            "name": self.name,
            "pid": os.getpid(),
            "start": round(end - wall_ns / 1e9, 6),
            "end": round(end, 6),
            "duration_ms": round(wall_ns / _MS, 1),
            "normal_ms": None if usual_ns is None else round(usual_ns / _MS, 1),
            "excess_ms": round(sum(cause.excess_ms or 0 for cause in causes), 1),
            "method": "embedded",
            "cause": causes[0].cause,
            "causes": [
                {k: v for k, v in asdict(cause).items() if k != "gpu_uuid" and k[0] != "_"}
                for cause in causes
            ],
            "unobserved": unobserved,
        }
        self._log(json.dumps(line))


class Call:
    """Measures one call. Whatever goes wrong in here, the handler never sees it."""

    def __init__(self, watcher: Watcher, *, whole_process: bool) -> None:
        self.watcher, self._whole_process = watcher, whole_process
        self._start: Own | None = None
        self._children_ns: int | None = None  # set for the process's first call

    def __enter__(self) -> Call:
        gauges = self.watcher.meters
        # Weakly, as an interrupt may keep `__exit__` from running.
        gauges.in_flight.add(ref(self, gauges.in_flight.discard))
        try:
            if gauges.is_cold:
                gauges.is_cold, self._children_ns = False, meters.children_cpu_ns()
            self.watcher.gpu.want()
            gauges.imports.flush()
            self._in_flight = len(gauges.in_flight)
            self._shared = gauges.recent_shared(self._whole_process)
            self._queued_ns = gauges.queued_ns(self._whole_process)
            self._start = gauges.own(self._whole_process)
        except Exception as error:
            raise_if_interrupt(error)
        return self

    def __exit__(self, kind: object, raised: object, trace: object) -> None:
        gauges = self.watcher.meters
        in_flight = len(gauges.in_flight)
        gauges.in_flight.discard(ref(self))
        if self._start is None:
            return
        try:
            gauges.imports.flush()
            end = gauges.own(self._whole_process)
            gauges.completed += 1
            queued_ns = self.watcher.queued_ns(end.at_ns - self._start.at_ns, self._queued_ns)
            call = verdict.spent(
                self._start, end, queued_ns, max(in_flight, self._in_flight), self._shared.pace_ns
            )
            if self._children_ns is None:
                self.watcher.judge(call, self._shared, self._start)
            else:
                self.watcher.report_cold(call, self._start, self._children_ns)
        except Exception as error:
            raise_if_interrupt(error)
