"""Runs the offline diagnosis over the recent past, and follows each incident until it closes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tailcause.agent import tenants
from tailcause.agent.memory import Memory
from tailcause.agent.screening import Screen
from tailcause.diagnosis import pipeline
from tailcause.model.errors import InputError
from tailcause.model.findings import Incident
from tailcause.model.notes import GpuFault
from tailcause.model.tables import MS, SECOND, Floats, groups
from tailcause.model.telemetry import Telemetry
from tailcause.model.updates import Update

_MIN_HISTORY_NS, _MAX_HISTORY_NS = 40 * SECOND, 1800 * SECOND
_HISTORY_SPANS = 30
_CLOSE_AFTER_S = 2.5  # slow stretches up to a second apart are one incident, and sensors lag
_UNKNOWN_AFTER_S = 2  # a hang is news, with or without a cause
_FOLLOW_UP_NS = 1400 * MS
_ROUTINE_NS, _NEWS_S = 30 * SECOND, 35


@dataclass(eq=False)
class _Known:
    incident: Incident
    since_ns: int
    is_announced: bool = False
    is_closed: bool = False


@dataclass
class Job:
    active_ns: int
    screens: dict[int, Screen] = field(default_factory=dict)  # by span name
    known: list[_Known] = field(default_factory=list)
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
            if now_ns - job.active_ns < history_ns or not all(k.is_closed for k in job.known)
        }
        # An open incident needs the calm before it.
        since_ns = [k.since_ns for job in self.jobs.values() for k in job.known if not k.is_closed]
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
                    _told_ns(job, now_ns, now_unix),
                ).incidents
            except InputError:  # too few spans so far
                found = ()
            except Exception as error:  # one tenant's spans must not cost the others their news
                self._on_failure(error)
                found = ()
            unclaimed = list(job.known)
            for incident in found:
                _follow(job, unclaimed, incident, now_unix)
            news = _news(name, job, np.inf if is_last else now_unix)
            updates += news
            # The first slow spans may be too few to tell, so a flare gets a second look.
            is_told = any(update.state == "open" for update in news)
            job.looks_left = 0 if is_told else max(job.looks_left - 1, 0)
            job.known = [
                k for k in job.known if now_unix - k.incident.end < _MAX_HISTORY_NS / SECOND
            ][-200:]
        return updates


def _is_due(job: Job, now_ns: int) -> bool:
    waited_ns, ongoing = now_ns - job.diagnosed_ns, [k for k in job.known if not k.is_closed]
    if ongoing and all(known.is_announced for known in ongoing) and not job.looks_left:
        return waited_ns > _FOLLOW_UP_NS
    is_routine = job.active_ns > job.diagnosed_ns and waited_ns > _ROUTINE_NS
    return job.is_suspect or is_routine or bool(ongoing or job.looks_left)


def _told_ns(job: Job, now_ns: int, now_unix: float) -> dict[str, int]:
    """For each name, the end of the closed incidents that come before any open one."""
    told_ns, has_open = {}, set()
    for known in sorted(job.known, key=lambda known: known.incident.start):
        if not known.is_closed:
            has_open.add(known.incident.name)
        elif known.incident.name not in has_open:
            told_ns[known.incident.name] = now_ns - int((now_unix - known.incident.end) * SECOND)
    return told_ns


def _follow(job: Job, unclaimed: list[_Known], incident: Incident, now_unix: float) -> None:
    """An incident's edges move as it grows, so it is recognised by overlap and keeps its id."""

    def overlap_s(known: _Known) -> float:
        return min(known.incident.end, incident.end) - max(known.incident.start, incident.start)

    same = [k for k in unclaimed if k.incident.name == incident.name and overlap_s(k) >= 0]
    if same:
        # One that has split in two keeps its id for the first part.
        known = max(
            same,
            key=lambda k: (
                k.incident.causes[0].cause == incident.causes[0].cause,
                not k.is_closed,
                overlap_s(k),
            ),
        )
        unclaimed.remove(known)
        if not known.is_closed:
            known.incident = replace(incident, id=known.incident.id)
    # A shifting baseline may turn up something old. That is for `diagnose`, not for a page.
    elif now_unix - incident.end < _NEWS_S:
        job.known.append(_Known(incident, job.diagnosed_ns))


def _news(name: str, job: Job, now_unix: float) -> list[Update]:
    updates = []
    for known in job.known:
        incident = known.incident
        next_span_s = min(incident.worst_ms, 5 * incident.normal_ms + 1000) / 1000
        is_over = now_unix - incident.end > _CLOSE_AFTER_S + 2 * next_span_s
        # A hang may outlast the history that it is diagnosed against.
        seen_ns, began_ns = job.stuck
        is_hang = incident.worst_ms > _UNKNOWN_AFTER_S * 1000 and began_ns < known.since_ns
        if is_hang and job.diagnosed_ns - seen_ns < 2 * SECOND and now_unix < np.inf:
            is_over = False
        is_ripe = is_over or incident.end - incident.start > _UNKNOWN_AFTER_S
        if not known.is_announced and (is_ripe or incident.causes[0].cause != "unknown"):
            known.is_announced = True
            updates.append(Update(name, "open", incident))
        if is_over and not known.is_closed:
            known.is_closed = True
            updates.append(Update(name, "closed", incident))
    return updates
