"""Runs the offline diagnosis over the recent past, for each job when it is due."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tailcause.agent import tenants
from tailcause.agent.following import Following
from tailcause.agent.memory import Memory
from tailcause.agent.screening import Screen
from tailcause.diagnosis import pipeline
from tailcause.model.errors import InputError
from tailcause.model.notes import GpuFault
from tailcause.model.tables import MS, SECOND, Floats, groups
from tailcause.model.telemetry import Telemetry
from tailcause.model.updates import Update

_MIN_HISTORY_NS, _MAX_HISTORY_NS = 40 * SECOND, 1800 * SECOND
_HISTORY_SPANS = 30
_FOLLOW_UP_NS, _ROUTINE_NS = 1400 * MS, 30 * SECOND


@dataclass
class Job:
    active_ns: int
    screens: dict[int, Screen] = field(default_factory=dict)  # by span name
    incidents: Following = field(default_factory=Following)
    is_suspect: bool = False
    looks_left: int = 0  # at calm spans that have just given way to slow ones
    diagnosed_ns: int = 0
    stuck: tuple[int, int] = (0, 0)  # when an overdue span was last seen, and when it began


def _fail(error: Exception) -> None:
    raise error


class Live:
    def __init__(self, slo_ms: float = 0, on_failure: Callable[[Exception], None] = _fail) -> None:
        self._on_failure = on_failure
        self.memory = Memory()
        self.jobs: dict[str, Job] = {}
        self._slo_ms = slo_ms

    @property
    def is_unsettled(self) -> bool:
        """Whether a verdict may be only a few spans away."""
        return any(job.looks_left for job in self.jobs.values())

    def add(self, now_ns: int, chunk: Telemetry) -> list[tuple[str, int, Floats]]:
        """Returns the new durations, each with its job and its name's number."""
        self.memory.add(now_ns, chunk)
        spans, added = chunk["spans"], []
        for key, rows in groups(spans["pid"].astype(np.int64) << 32 | spans["name"]).items():
            if name := self._job(key >> 32, now_ns):
                dur_ns = (spans["end_ns"] - spans["start_ns"])[rows].astype(float)
                screen = self.jobs[name].screens.setdefault(key & 0xFFFFFFFF, Screen())
                was_calm = screen.is_calm
                if screen.is_suspect(dur_ns, spans["pace_ns"][rows]):
                    self.jobs[name].is_suspect = True
                    self.jobs[name].looks_left = max(self.jobs[name].looks_left, 2 * was_calm)
                added.append((name, key & 0xFFFFFFFF, dur_ns))
        long = chunk["open_spans"]
        for pid, number, start_ns in long[["pid", "name", "start_ns"]].tolist():
            if (name := self._job(pid, now_ns)) and number in self.jobs[name].screens:
                usual_ns = self.jobs[name].screens[number].usual_ns
                if now_ns - start_ns > 3 * usual_ns:
                    self.jobs[name].is_suspect = True
                    self.jobs[name].stuck = now_ns, start_ns
        # Steps are inferred inside the diagnosis, so there is no cheap way to screen them.
        for tid in np.unique(chunk["gpu_calls"]["tid"]).tolist():
            if (name := self._job(tid, now_ns)) and not self.jobs[name].screens:
                self.jobs[name].is_suspect = True
        for job in self.jobs.values() if chunk.all(GpuFault) else ():
            job.is_suspect = True
        self._forget(now_ns)
        return added

    def _job(self, tid: int, now_ns: int) -> str | None:
        if (task := self.memory.task(tid)) is None:
            return None
        name = tenants.job_of(task)
        self.jobs.setdefault(name, Job(now_ns)).active_ns = now_ns
        return name

    def _forget(self, now_ns: int) -> None:
        longest_ns = max(
            (s.latest_ns[-1] for job in self.jobs.values() for s in job.screens.values()), default=0
        )
        history_ns = min(max(int(_HISTORY_SPANS * longest_ns), _MIN_HISTORY_NS), _MAX_HISTORY_NS)
        self.jobs = {
            name: job
            for name, job in self.jobs.items()
            if now_ns - job.active_ns < history_ns or job.incidents.open_since_ns
        }
        # An open incident needs the calm before it.
        since_ns = [ns for job in self.jobs.values() for ns in job.incidents.open_since_ns]
        self.memory.forget(max(min([now_ns, *since_ns]) - history_ns, now_ns - _MAX_HISTORY_NS))

    def updates(self, now_ns: int, now_unix: float, *, is_last: bool = False) -> list[Update]:
        due = [name for name, job in self.jobs.items() if is_last or _is_due(job, now_ns)]
        telemetry = self.memory.telemetry() if due else Telemetry()
        updates = []
        for name in due:
            job = self.jobs[name]
            job.is_suspect, job.diagnosed_ns = False, now_ns
            try:
                found = pipeline.diagnose(
                    tenants.view(telemetry, name),
                    "auto",
                    self._slo_ms,
                    job.incidents.told_ns(now_ns, now_unix),
                ).incidents
            except InputError:  # too few spans so far
                found = ()
            except Exception as error:  # one tenant's spans must not cost the others their news
                self._on_failure(error)
                found = ()
            is_overtaken = job.incidents.follow(found, now_ns, now_unix)
            seen_ns, began_ns = job.stuck
            stuck_ns = began_ns if now_ns - seen_ns < 2 * SECOND and not is_last else None
            news = list(job.incidents.news(np.inf if is_last else now_unix, stuck_ns))
            updates += [Update(name, state, incident) for state, incident in news]
            # The first slow spans may be too few to tell, so a flare gets a second look.
            is_told = any(state == "open" for state, _ in news)
            job.looks_left = 1 if is_overtaken else 0 if is_told else max(job.looks_left - 1, 0)
        return updates


def _is_due(job: Job, now_ns: int) -> bool:
    waited_ns = now_ns - job.diagnosed_ns
    if job.looks_left or job.incidents.has_untold:
        return True
    if job.incidents.open_since_ns:
        return waited_ns > _FOLLOW_UP_NS
    return job.is_suspect or (job.active_ns > job.diagnosed_ns and waited_ns > _ROUTINE_NS)
