"""Reduces one rank's telemetry to what the other ranks are compared with."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tailcause.diagnosis import ledger, stuck, threads
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.window import Window
from tailcause.model.findings import Incident
from tailcause.model.notes import Rank, Task
from tailcause.model.ranks import COLLECTIVE_NAMES
from tailcause.model.tables import (
    FIRST_COLLECTIVE,
    MS,
    SPANS,
    Activity,
    Floats,
    Ints,
    State,
    Table,
    convert,
    groups,
)
from tailcause.model.telemetry import Telemetry

_STEP_NAMES = re.compile("step|iter|batch", re.IGNORECASE)
_WAITS = (State.NETWORK, State.GPU, State.THREAD, State.ASLEEP, State.DEVICE)
MIN_STEPS = 4


@dataclass(frozen=True)
class Tail:
    """What a rank did after its last step."""

    length_ns: int
    stalled_ns: int  # since any span or GPU call of its last ended
    is_in_step: bool
    collectives: int  # entered, by its own marks or by NCCL calls
    own_share: float  # of the time that was not spent waiting for others
    stack: str
    is_cut_off: bool  # it was the recording that ended, and not the rank


@dataclass(frozen=True)
class Lane:
    """A step runs from one of `edges_ns` to the next, so that the gaps between spans count."""

    rank: Rank
    host: str
    name: str
    edges_ns: Ints
    own_ns: NDArray[np.float32]  # the step, less its waits for other ranks
    own_by_marks_ns: NDArray[np.float32] | None  # the same, if it marks its collectives
    is_from_start: bool
    wall_offset_ns: int
    tail: Tail
    incidents: tuple[Incident, ...]


def views(telemetry: Telemetry) -> dict[Rank, Telemetry]:
    """The host as each rank with spans sees it. Empty unless this is a job of several ranks."""
    places = {note.pid: note for note in telemetry.all(Rank) if note.size > 1}
    family = defaultdict(set)
    for note in places.values():
        family[note.job, note.size, note.rank].add(note.pid)
    pids, counts = np.unique(telemetry["spans"]["pid"], return_counts=True)
    busiest = {}  # a loader has its rank's environment, and a restarted rank a new process
    for pid in pids[np.argsort(counts, kind="stable")].tolist():
        if own := places.get(pid):
            busiest[own.job, own.size, own.rank] = own
    if any(_is_shared(telemetry["spans"], note.pid, family[key]) for key, note in busiest.items()):
        return {}
    return {
        note: telemetry.seen_by(family[key], family[key]) for key, note in sorted(busiest.items())
    }


def _is_shared(spans: Table, pid: int, family: set[int]) -> bool:
    """Workers that a rank spawns are ranks of their own, but inherit its number."""
    if len(family) < 2:
        return False
    own = spans[spans["pid"] == pid]
    same = spans[np.isin(spans["pid"], list(family - {pid})) & np.isin(spans["name"], own["name"])]
    is_meanwhile = (same["end_ns"] > own["start_ns"].min()) & (same["end_ns"] < own["end_ns"].max())
    return bool(is_meanwhile.sum() > len(own) / 2)


class Steps:
    """One rank's steps, end to end."""

    def __init__(self, view: Telemetry, rank: Rank) -> None:
        self.scene = Scene(view)
        spans = view["spans"][view["spans"]["pid"] == rank.pid]
        spans = spans[np.argsort(spans["end_ns"], kind="stable")]
        named = {view.label("span", n): spans[rows] for n, rows in groups(spans["name"]).items()}
        waits = [name for name in named if COLLECTIVE_NAMES.search(name)]

        def fitness(name: str) -> tuple[object, ...]:
            dur_ns = named[name]["end_ns"] - named[name]["start_ns"]
            is_step = bool(_STEP_NAMES.search(name))
            return len(dur_ns) >= MIN_STEPS, is_step, name in waits, np.median(dur_ns) * len(dur_ns)

        self.name = max(named, key=fitness)
        self.marked = marked = named[self.name]
        self._waits = np.concatenate([spans[:0], *(named[name] for name in waits)])
        self.spans = convert(marked[1:], SPANS, start_ns=marked["end_ns"][:-1], queue_ns=0)
        self._all_tids = threads.resolve(marked, view, self.scene.timelines)[0]
        self.tids = self._all_tids[1:]

    def own_by_marks_ns(self) -> NDArray[np.float32] | None:
        if not len(self._waits):
            return None
        start_ns, end_ns = self.spans["start_ns"], self.spans["end_ns"]
        waited_ns = Window(self._waits["start_ns"], self._waits["end_ns"]).overlap_ns(
            start_ns, end_ns
        )
        is_regular = np.mean(waited_ns > 0) > 0.8
        return (end_ns - start_ns - waited_ns).astype(np.float32) if is_regular else None

    def own_ns(self, spans: Table, tids: Ints) -> Floats:
        view = self.scene.telemetry
        pieces = ledger.pieces(self.scene.timelines, spans, tids, np.ones(len(spans)))
        ours = [task.tid for task in view.all(Task) if task.is_target]
        is_unseen = pieces["state"] == State.UNSEEN
        is_own = ~np.isin(pieces["state"], _WAITS) & np.isin(pieces["tid"], ours) & ~is_unseen
        own_ns, unseen_ns = (
            np.bincount(pieces["span"], pieces["dur_ns"] * mask, len(spans))
            for mask in (is_own, is_unseen)
        )
        return np.where(unseen_ns > (spans["end_ns"] - spans["start_ns"]) / 4, np.nan, own_ns)

    def after(self) -> tuple[Table, Ints]:
        """The time since the last step, as one span, for as long as its thread was seen."""
        tids, last = self._all_tids[-1:], self.marked[-1:]
        seen_ns = self.scene.timelines[int(tids[0])]["end_ns"].max(initial=last["end_ns"][0])
        return convert(last, SPANS, start_ns=last["end_ns"], end_ns=seen_ns, queue_ns=0), tids

    def tail(self) -> Tail:
        view, (span, tids) = self.scene.telemetry, self.after()
        since_ns, length_ns = int(span["start_ns"][0]), int((span["end_ns"] - span["start_ns"])[0])
        names = [view.label("span", name) for name in stuck.still_open(view)["name"].tolist()]
        calls = view["gpu_calls"][view["gpu_calls"]["start_ns"] >= since_ns]
        collectives = int((calls["function"] >= FIRST_COLLECTIVE).sum()) or int(
            # One that ended counts only in a step that is still open.
            (self._waits["start_ns"] >= since_ns).sum() * bool(names)
            + sum(map(bool, map(COLLECTIVE_NAMES.search, names)))
        )
        stack = ""
        if task := view.task(int(tids[0]), since_ns):
            samples = self.scene.timelines.activities(task, Activity.STACK)[0]
            if len(late := samples["value"][samples["start_ns"] >= since_ns]):
                stack = view.label("stack", int(np.bincount(late).argmax()))
        own_share = float(self.own_ns(span, tids)[0]) / max(length_ns, 1)
        was_there_to_the_end = view["clock"]["t_ns"][-1] - span["end_ns"][0] < 600 * MS
        is_cut_off = "recording" in view.unobserved or bool(was_there_to_the_end)
        ended_ns = max(view["spans"]["end_ns"].max(), calls["end_ns"].max(initial=0))
        stalled_ns = int(span["end_ns"][0] - ended_ns)
        return Tail(length_ns, stalled_ns, bool(names), collectives, own_share, stack, is_cut_off)


def lane(view: Telemetry, rank: Rank, incidents: tuple[Incident, ...]) -> Lane | None:
    steps, clock = Steps(view, rank), view["clock"][0]
    if len(steps.marked) < MIN_STEPS:
        return None
    return Lane(
        rank=rank,
        host=view.origin.host,
        name=steps.name,
        edges_ns=steps.marked["end_ns"].copy(),
        own_ns=steps.own_ns(steps.spans, steps.tids).astype(np.float32),
        own_by_marks_ns=steps.own_by_marks_ns(),
        is_from_start=bool(steps.marked["is_first"][0]),
        wall_offset_ns=int(clock["wall_ns"] - clock["t_ns"]),
        tail=steps.tail(),
        incidents=incidents,
    )
