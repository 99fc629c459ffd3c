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
from tailcause.instrument.embedded.meters import Meters, OwnTotals, SharedTotals
from tailcause.instrument.embedded.verdict import MS, Spent
from tailcause.instrument.interrupts import raise_if_interrupt
from tailcause.instrument.trigger import HISTORY, Trigger
from tailcause.model import thresholds as T
from tailcause.model.findings import Cause

Log = Callable[[str], object]

_LEAST_LOST_NS = T.MIN_EXCESS_NS / 2  # two such calls would be an incident in a recording
_PATIENCE = 8 * HISTORY  # slow calls in a row, after which they are the new normal
_QUEUE_READ_PERIOD = 64  # normal calls, of which the first few read the run queue


@cache
def _instruments() -> tuple[Meters, GpuClock]:
    return Meters(), GpuClock()


def _to_stderr(line: str) -> None:
    sys.stderr.write(line + "\n")
    sys.stderr.flush()


def _medians(calls: deque[Spent]) -> Spent:
    return Spent(*(sorted(column)[len(calls) // 2] for column in zip(*calls, strict=True)))


class Watcher:
    def __init__(self, name: str, log: Log | None) -> None:
        self.name, self._log = name, log or _to_stderr
        self.meters, self.gpu = _instruments()
        self._trigger = Trigger(
            T.RISE_TIMES, spreads=T.CHANCE_SIGMAS, least_lost_ns=_LEAST_LOST_NS, patience=_PATIENCE
        )
        self._normal_calls: deque[Spent] = deque(maxlen=HISTORY)
        self._usual: Spent | None = None  # their medians, once a slow call has needed them

    def __reduce__(self) -> tuple[object, ...]:
        """A handler that is sent to another process starts afresh there."""
        return Watcher, (self.name, self._log)

    def queued_ns(self, wall_ns: int, before: dict[int, int | None]) -> float:
        """Read for slow calls, and for enough of the others to know what is usual."""
        is_known = self._trigger.learned % _QUEUE_READ_PERIOD >= T.MIN_SPANS
        if is_known and not self._trigger.is_slow(wall_ns):
            return self._normal_calls[-T.MIN_SPANS].queued_ns
        return max((meters.schedstat(tid, 1) or 0) - (total or 0) for tid, total in before.items())

    def judge(self, call: Spent, before: SharedTotals, start: OwnTotals) -> None:
        if not self._trigger.judge(call.wall_ns):
            self._normal_calls.append(call)
            self._usual = None
            return
        after = self.meters.shared()
        usual = self._usual = self._usual or _medians(self._normal_calls.copy())
        pause, drop = self.meters.longest_pause(start.gc_ns), self.gpu.drop_since(start.at_ns)
        call = call._replace(pace_ns=after.pace_ns)
        causes = verdict.causes(call, usual, before, after, pause, drop)
        counters = {
            "run queue": meters.schedstat(os.getpid(), 1),
            "CPU quota": after.throttled_ns,
            "steal": after.stolen_ns,
            "disk stalls": after.io_stall_ns,
        }
        unobserved = [name for name, total in counters.items() if total is None]
        self._report(call.wall_ns, usual.wall_ns, causes, unobserved)

    def report_cold(self, call: Spent, start: OwnTotals, children_before_ns: int) -> None:
        since_ready_ns = time.monotonic_ns() - self.meters.created_ns
        process_start_ns = max((meters.process_age_ns() or 0) - since_ready_ns, 0)
        children_ns = meters.children_cpu_ns() - children_before_ns
        if causes := verdict.cold_start(call, process_start_ns, start.import_ns, children_ns):
            self._report(call.wall_ns, None, causes, ["CUDA initialisation"])

    def _report(
        self, wall_ns: float, usual_ns: float | None, causes: list[Cause], unobserved: list[str]
    ) -> None:
        end = time.time()
        line = {
            "schema": 1,
            "name": self.name,
            "pid": os.getpid(),
            "start": round(end - wall_ns / 1e9, 6),
            "end": round(end, 6),
            "duration_ms": round(wall_ns / MS, 1),
            "normal_ms": None if usual_ns is None else round(usual_ns / MS, 1),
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
        self._start: OwnTotals | None = None
        self._children_ns: int | None = None  # set for the process's first call

    def __enter__(self) -> Call:
        totals = self.watcher.meters
        # Weakly, as an interrupt may keep `__exit__` from running.
        totals.in_flight.add(ref(self, totals.in_flight.discard))
        try:
            if totals.is_cold:
                totals.is_cold, self._children_ns = False, meters.children_cpu_ns()
            self.watcher.gpu.ask_for_reading()
            totals.imports.flush()
            self._in_flight = len(totals.in_flight)
            self._shared = totals.recent_shared(self._whole_process)
            self._queued_ns = totals.queued_ns(self._whole_process)
            self._start = totals.own(self._whole_process)
        except Exception as error:
            raise_if_interrupt(error)
        return self

    def __exit__(self, kind: object, raised: object, trace: object) -> None:
        totals = self.watcher.meters
        in_flight = len(totals.in_flight)
        totals.in_flight.discard(ref(self))
        if self._start is None:
            return
        try:
            totals.imports.flush()
            end = totals.own(self._whole_process)
            totals.completed += 1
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
