"""Reduces one rank's telemetry to what the other ranks are compared with."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tailcause.analysis.breakdown import open_spans, wall_clock
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.limits import MAX_USUAL_SPANS
from tailcause.analysis.ranks.times import StepTimes
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.coverage import Topic
from tailcause.model.notes import Position, Rank, Task
from tailcause.model.ranks import COLLECTIVE_NAMES
from tailcause.model.rows import by_end, is_in, joined, lengths_ns, split
from tailcause.model.sites import STACK
from tailcause.model.states import State
from tailcause.model.store import LATEST_NS, TIMELINES
from tailcause.model.tables import (
    FIRST_COLLECTIVE,
    KERNEL_PHASES,
    MS,
    Activity,
    Floats,
    Mask,
    Phase,
    Table,
)
from tailcause.model.verdicts import JobId, Slowdown

MIN_STEPS = 4  # the ends of three whole steps, which give a median
_CUT_OFF_NS = 600 * MS  # a thread seen this near the recording's end outlived it
_STEP_NAMES = re.compile("step|iter|batch", re.IGNORECASE)
_WAITS = (State.NETWORK, State.GPU, State.THREAD, State.ASLEEP, State.DEVICE)


@dataclass(frozen=True)
class Ending:
    """What a rank did after its last step."""

    length_ns: int
    stalled_ns: int  # since any span or GPU call of its last ended
    is_in_step: bool
    collectives: int  # entered, by its own marks or by NCCL calls
    own_share: float  # of the time that was not spent waiting for others
    stack: str
    step_ns: float  # as it was by then
    is_cut_off: bool  # it was the recording that ended, and not the rank


@dataclass(frozen=True)
class RankSummary:
    rank: Rank
    job: JobId
    host: str
    name: str
    times: StepTimes
    is_from_start: bool
    has_probes: bool
    waits_for_gpu: bool
    last_wall_ns: int
    ending: Ending
    slowdowns: tuple[Slowdown, ...]
    first_step: int | None  # by the job's own count, if that goes up by one with each


def jobs(host: Job) -> dict[Rank, Job]:
    """Each rank with spans. Empty unless this is a job of several ranks."""
    places = {note.pid: note for note in host.store.read(()).all(Rank) if note.size > 1}
    if not places:
        return {}
    family, spans = defaultdict(set), host.outline["spans"]
    for note in places.values():
        family[note.job, note.size, note.rank].add(note.pid)
    pids, counts = np.unique(spans["pid"], return_counts=True)
    busiest = {}  # a loader has its rank's environment, and a restarted rank a new process
    for pid in pids[np.argsort(counts, kind="stable")].tolist():
        if own := places.get(pid):
            busiest[own.job, own.size, own.rank] = own
    if any(_is_shared(spans, note.pid, family[key]) for key, note in busiest.items()):
        return {}
    return {
        one: host.part(family[key], family[key], one.rank) for key, one in sorted(busiest.items())
    }


def _is_shared(spans: Table, pid: int, family: set[int]) -> bool:
    """Workers that a rank spawns are ranks of their own, but inherit its number."""
    if len(family) == 1:
        return False
    own = spans[spans["pid"] == pid]
    same = spans[is_in(spans["pid"], family - {pid}) & is_in(spans["name"], own["name"])]
    is_meanwhile = (same["end_ns"] > own["start_ns"].min()) & (same["end_ns"] < own["end_ns"].max())
    return bool(is_meanwhile.sum() > 0.5 * len(own))


class Steps:
    """One rank's steps, end to end."""

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, seen = job, job.outline
        spans = by_end(seen["spans"].compress(seen["spans"]["pid"] == rank.pid))
        named = {seen.label("span", number): rows for number, rows in split(spans, "name").items()}
        waits = [name for name in named if COLLECTIVE_NAMES.search(name)]

        def fitness(name: str) -> tuple[object, ...]:
            dur_ns, is_step = lengths_ns(named[name]), bool(_STEP_NAMES.search(name))
            return (
                len(dur_ns) >= MIN_STEPS,
                is_step,
                name in waits,
                np.median(dur_ns) * len(dur_ns),
            )

        name = max(named, key=fitness)
        self.marked = named[name]
        self._waits = joined([spans[:0], *(named[name] for name in waits)])
        self._all = wall_clock.with_gaps(Series.of(job, name, self.marked))
        self.series = self._all[1:]

    def own_by_marks_ns(self) -> Floats | None:
        if not len(self._waits):
            return None
        spans = self.series.spans
        waited_ns = Window.of(self._waits).overlap_ns(spans["start_ns"], spans["end_ns"])
        is_regular = np.mean(waited_ns > 0) > T.DOMINANT_SHARE
        return lengths_ns(spans) - waited_ns if is_regular else None

    def times_ns(self, series: Series) -> Floats:
        """Three rows: each step's own time, its collectives on the GPU, and all its GPU time."""
        return np.concatenate([self._times_ns(series[rows]) for rows in series.blocks()], axis=1)

    def _times_ns(self, series: Series) -> Floats:
        period_ns = int(series.spans["start_ns"].min()), int(series.spans["end_ns"].max())
        rows = series.rows(self._job.read(*period_ns, TIMELINES).timelines)
        states, phases, seen = rows["state"], rows["phase"], self._job.outline
        ours = [task.tid for task in seen.all(Task) if task.is_target]
        is_own = ~is_in(states, (*_WAITS, State.UNSEEN)) & is_in(rows["tid"], ours)

        def each_ns(mask: Mask) -> Floats:
            return np.bincount(rows["span"], rows["dur_ns"] * mask, len(series)).astype(float)

        if (phases == Phase.COMMUNICATION).any() and seen.origin.ledger_source != "ebpf":
            # Between steps, a rank may be spinning in a collective of the job's own.
            is_own &= (phases != Phase.OTHER) | (rows["thread_state"] != State.RUNNING)
        own_ns = each_ns(is_own | ((phases == Phase.DATA) & (states != State.GPU)))
        # Launching delays the GPU by no more than it makes its phase longer than usual.
        for phase in KERNEL_PHASES if phases.any() else ():
            launched_ns, whole_ns = each_ns(is_own & (phases == phase)), each_ns(phases == phase)
            if each_ns((phases == phase) & (states == State.GPU)).any():
                own_ns -= (launched_ns - (whole_ns - np.median(whole_ns)).clip(0)).clip(0)
        is_unknown = each_ns(states == State.UNSEEN) > T.NOTABLE_SHARE * series.dur_ns
        on_gpu_ns = each_ns(phases == Phase.COMMUNICATION), each_ns(states == State.GPU)
        return np.where(is_unknown, np.nan, [own_ns, *on_gpu_ns])

    def after(self) -> Series:
        return wall_clock.after(self._all)

    @property
    def _is_followed(self) -> bool:
        """Then its positions say whether it hung, and they know a long evaluation from a hang."""
        seen = self._job.outline
        has_stacks = any(kind == STACK for kind, _ in seen.labels)
        return self.series.is_hooked and has_stacks and bool(seen.all(Position))

    def ending(self) -> Ending:
        seen, after = self._job.outline, self.after()
        since_ns, until_ns = (int(after.spans[edge][0]) for edge in ("start_ns", "end_ns"))
        names = [seen.label("span", name) for name in open_spans.still_open(seen)["name"].tolist()]
        since = self._job.read(since_ns, LATEST_NS, TIMELINES)
        calls = since.telemetry["gpu_calls"]
        calls = calls[calls["start_ns"] >= since_ns]
        collectives = int((calls["function"] >= FIRST_COLLECTIVE).sum()) or int(
            # One that ended counts only in a step that is still open.
            (self._waits["start_ns"] >= since_ns).sum() * bool(names)
            + sum(map(bool, map(COLLECTIVE_NAMES.search, names)))
        )
        stack = ""
        if task := seen.task(int(after.tids[0]), since_ns):
            samples = since.timelines.activities(task, Activity.STACK)
            if len(late := samples["value"][samples["start_ns"] >= since_ns]):
                stack = seen.label("stack", int(np.bincount(late).argmax()))
        return Ending(
            length_ns=until_ns - since_ns,
            stalled_ns=0
            if self._is_followed
            else int(until_ns - max(seen["spans"]["end_ns"].max(), calls["end_ns"].max(initial=0))),
            is_in_step=bool(names),
            collectives=collectives,
            own_share=float(self.times_ns(after)[0, 0]) / max(until_ns - since_ns, 1),
            stack=stack,
            step_ns=float(np.median(np.diff(self.marked["end_ns"][-MAX_USUAL_SPANS:]))),
            is_cut_off=Topic.RECORDING in seen.unobserved
            or bool(seen["clock"]["t_ns"][-1] - until_ns < _CUT_OFF_NS),
        )


def summarise(job: Job, rank: Rank, slowdowns: tuple[Slowdown, ...]) -> RankSummary | None:
    steps, clock = Steps(job, rank), job.outline["clock"][0]
    if len(steps.marked) < MIN_STEPS:
        return None
    own_ns, exposed_ns, gpu_waits_ns = steps.times_ns(steps.series)
    on_gpu_ns = lengths_ns(steps.series.spans) - exposed_ns if np.nansum(exposed_ns) else None
    own = steps.marked["step"]
    return RankSummary(
        rank=rank,
        job=job.id,
        host=job.outline.host,
        name=steps.series.name,
        times=StepTimes(steps.marked["end_ns"], own_ns, steps.own_by_marks_ns(), on_gpu_ns),
        is_from_start=bool(steps.marked["is_first"][0]),
        has_probes=job.outline.origin.ledger_source == "ebpf",
        waits_for_gpu=bool(np.nansum(gpu_waits_ns)),
        last_wall_ns=int(steps.marked["end_ns"][-1] + clock["wall_ns"] - clock["t_ns"]),
        ending=steps.ending(),
        slowdowns=slowdowns,
        first_step=int(own[0]) - 1 if own[0] and (np.diff(own) == 1).all() else None,
    )
