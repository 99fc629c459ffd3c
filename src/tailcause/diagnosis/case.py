"""One incident beside comparable normal spans: what each cause gets to look at."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailcause.diagnosis import ledger
from tailcause.diagnosis.detect import Detection
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.window import Window
from tailcause.model.findings import Culprit
from tailcause.model.notes import Task
from tailcause.model.signals import Signal
from tailcause.model.tables import HIDDEN_ID, MS, Activity, Floats, Ints, State, Table, Use, groups

_MAX_SLOW_SPANS, _MAX_NORMAL_SPANS = 4000, 600
_MAX_TOTAL_NS = 3000 * 10**9  # of spans looked at: overlapping ones each copy their thread's rows
_MAX_HELPERS, _NEARBY_SPANS = 8, 5000
_MIN_CULPRIT_SHARE = 0.4
# In another thread, these are that thread's own doing and not something that befell it.
OWN_DOING = (State.RUNNING, State.TIMER)


@dataclass(frozen=True)
class Suspect:
    task: Task
    amount: float
    processes: int

    @property
    def culprit(self) -> Culprit:
        task = self.task
        pid = task.pid if task.pid < HIDDEN_ID else None
        return Culprit(pid=pid, comm=task.process_comm, cgroup=task.cgroup, owner=task.owner)

    def __str__(self) -> str:
        task = self.task
        details = [f"pid {task.pid}" if task.pid < HIDDEN_ID else "outside this PID namespace"]
        details += ["part of the job"] if task.is_target else [task.owner] if task.owner else []
        others = f" and {self.processes - 1} more of that name" if self.processes > 1 else ""
        return f"{task.process_comm} ({', '.join(details)}){others}"


class Case:
    """`slow_pieces` less `normal_pieces` is the latency lost; the normal ones are weighted so."""

    def __init__(
        self,
        scene: Scene,
        spans: Table,
        tids: Ints,
        detection: Detection,
        rows: Ints,
        lost_ns: float | None = None,
    ) -> None:
        normal_rows, weights = _comparable(detection, rows)
        dur_ns = spans["end_ns"][rows] - spans["start_ns"][rows]
        stride = max(len(rows) // _MAX_SLOW_SPANS, int(dur_ns.sum()) // _MAX_TOTAL_NS) + 1
        scale = np.full(len(rows[::stride]), dur_ns.sum() / max(dur_ns[::stride].sum(), 1))
        self._slow_spans = spans[rows[::stride]], tids[rows[::stride]], scale
        self._normal_spans = spans[normal_rows], tids[normal_rows], weights
        self.slow = Window(spans["start_ns"][rows], spans["end_ns"][rows])
        self.normal = Window(spans["start_ns"][normal_rows], spans["end_ns"][normal_rows])
        first_ns = min(self.slow.start_ns, self.normal.start_ns)
        last_ns = max(self.slow.end_ns, self.normal.end_ns)
        self.scene = scene.around(first_ns, last_ns)
        self.telemetry = self.scene.telemetry
        self.span_count, self.stride = len(rows), stride
        self.expected_ns = detection.expected_ns[rows]
        self.spans, self.normal_spans = spans[rows], spans[normal_rows]
        first, last = min(rows[0], normal_rows[0]), max(rows[-1], normal_rows[-1])
        self.all_spans = spans[max(first - _NEARBY_SPANS, 0) : last + _NEARBY_SPANS]
        self.slow_ns = float(dur_ns.sum())
        self.spans_overlap = self.slow_ns > 1.1e9 * self.slow.length_s
        self.total_ns = lost_ns or float(
            detection.dur_ns[rows].sum() - detection.expected_ns[rows].sum()
        )
        slowed_ns = detection.slowed_ns
        self.knows_pace = slowed_ns is not None
        self._slowed_ns = (
            0.0
            if slowed_ns is None
            else float(slowed_ns[rows].sum() - slowed_ns[normal_rows] @ weights)
        )
        # Work done in the normal window, times this, is what the slow spans should have done.
        self.work_scale = float(weights.mean())

    @cached_property
    def slow_pieces(self) -> Table:
        return ledger.pieces(self.scene.timelines, *self._slow_spans)

    @cached_property
    def normal_pieces(self) -> Table:
        return ledger.pieces(self.scene.timelines, *self._normal_spans)

    @cached_property
    def _excess(self) -> tuple[Floats, float]:
        def growth(is_followed: bool) -> Floats:
            slow, normal = (
                found[(found["hops"] > 0) == is_followed]
                for found in (self.slow_pieces, self.normal_pieces)
            )
            return ledger.by_state(slow) - ledger.by_state(normal)

        followed = np.minimum(growth(True), self._helpers_growth())
        helpers_ns = max(float(followed[list(OWN_DOING)].sum()), 0)
        followed[list(OWN_DOING)] = 0
        # What shrank offsets what grew, so that the parts add up to the latency lost.
        grown = growth(False) + followed
        grown[State.RUNNING] -= self._slowed_ns
        grown = np.maximum(grown, 0)
        if not self.scene.has_probes and grown[State.ASLEEP] > 0.1 * self.total_ns:
            held_up = self._siblings_growth() * np.isin(list(State), (State.RUNNABLE, State.DISK))
            held_up *= min(grown[State.ASLEEP] / max(held_up.sum(), 1), 1)
            grown += held_up
            grown[State.ASLEEP] -= held_up.sum()
        scale = self.total_ns / max(float(grown.sum()) + helpers_ns, 1)
        return grown * scale, helpers_ns * scale

    def _helpers_growth(self) -> Floats:
        """A prefetch queue hides a helper's usual work until it falls behind. That work is not
        to blame: only what grew in the helper's own ledger is."""
        followed = self.slow_pieces[self.slow_pieces["hops"] > 0]
        return self._growth_of(sums(followed["tid"], followed["dur_ns"]))

    def _siblings_growth(self) -> Floats:
        """Without wakers, the job's most active other threads stand in for the awaited one."""
        timelines = self.scene.timelines
        return self._growth_of(
            {tid: timelines.row_count(tid) for tid in timelines.tids - self.span_tids}
        )

    def _growth_of(self, weights: dict[int, float]) -> Floats:
        slow, normal = self.ledgers_of(weights)
        return np.asarray(np.maximum(slow - normal, 0).sum(axis=0))

    def ledgers_of(self, weights: dict[int, float]) -> tuple[Floats, Floats]:
        """The weightiest threads' own time by state, during the slow and the normal spans."""
        tids = sorted(weights, key=weights.__getitem__)[-_MAX_HELPERS:]
        found = np.zeros((2, len(tids), len(State)))
        for side, (spans, _, scale) in enumerate((self._slow_spans, self._normal_spans)):
            for row, tid in enumerate(tids):
                its = np.full(len(spans), tid)
                pieces = ledger.pieces(self.scene.timelines, spans, its, scale, follow=False)
                found[side, row] = ledger.by_state(pieces)
        return found[0], found[1]

    def excess_ns(self, *states: State) -> float:
        return float(self._excess[0][list(states)].sum())

    @property
    def helpers_excess_ns(self) -> float:
        """Time lost waiting for other threads that were running, or sleeping by choice."""
        return self._excess[1]

    def pieces(self, *states: State) -> tuple[Table, Table]:
        slow, normal = self.slow_pieces, self.normal_pieces
        is_wanted = np.zeros(len(State), bool)
        is_wanted[list(states)] = True
        return slow.compress(is_wanted[slow["state"]]), normal.compress(is_wanted[normal["state"]])

    def excess_by(self, column: str, *states: State) -> dict[int, float]:
        """The states' excess, split by `who`, `what` or `tid`."""
        grown = growth_by(column, *self.pieces(*states))
        scale = self.excess_ns(*states) / max(sum(grown.values()), 1)
        return {key: amount * scale for key, amount in grown.items()}

    def grown_stack(self, excess_ns: float) -> str | None:
        """The Python stack that the spans' threads spent that much more time in, if one did."""
        tasks = filter(None, map(self.task, self.span_tids))
        samples = [self.scene.timelines.activities(task, Activity.STACK)[0] for task in tasks]
        # The sampler gets the GIL only after 5 ms, so it misplaces anything shorter.
        if not samples or excess_ns < 8 * MS * self.span_count:
            return None
        rows = np.concatenate(samples)
        length_ns = rows["end_ns"] - rows["start_ns"]
        slow_ns = self.slow.overlap_ns(rows["start_ns"], rows["end_ns"]) * (
            self.slow.padded(0, MS).overlap_ns(rows["end_ns"] - 1, rows["end_ns"]) > 0
        )
        normal_ns = self.normal.shares(rows) * length_ns * self.work_scale
        grown = {
            stack: ns for stack, ns in sums(rows["value"], slow_ns - normal_ns).items() if ns > 0
        }
        best = max(grown, key=grown.__getitem__, default=None)
        if best is None or grown[best] < 0.4 * sum(grown.values()):
            return None
        return self.telemetry.label("stack", best)

    def task(self, tid: int) -> Task | None:
        return self.telemetry.task(tid, self.slow.end_ns) if tid else None

    @cached_property
    def span_tids(self) -> set[int]:
        return set(self._slow_spans[1].tolist()) - {0}

    @cached_property
    def span_pids(self) -> set[int]:
        return {task.pid for tid in self.span_tids if (task := self.task(tid))}

    def pids(self, *states: State) -> list[int]:
        """The processes whose time was spent in these states."""
        tids = np.unique(np.concatenate(self.pieces(*states))["tid"]).tolist()
        return sorted({task.pid for tid in tids if (task := self.task(tid))})

    def suspect(self, amounts: dict[int, float]) -> Suspect | None:
        """Who accounts for most of `amounts`, given by thread or process. Workers of one name
        count together. None if no one stands out."""
        kin: dict[tuple[str, str | None], dict[Task, float]] = defaultdict(dict)
        for tid, amount in amounts.items():
            if task := self.task(tid):
                kin[task.process_comm, task.cgroup][task] = amount
        best = max(kin.values(), key=lambda shares: sum(shares.values()), default={})
        total = sum(best.values())
        if not best or total < _MIN_CULPRIT_SHARE * sum(amounts.values()):
            return None
        by_pid = sums(np.array([task.pid for task in best]), np.array(list(best.values())))
        task = max(best, key=lambda task: (by_pid[task.pid], best[task]))
        return Suspect(
            task, total, sum(amount > by_pid[task.pid] / 10 for amount in by_pid.values())
        )

    def usage(self, kind: Use) -> Table:
        margin_ns = 2 * 10**9
        start_ns = min(self.slow.start_ns, self.normal.start_ns) - margin_ns
        return self.scene.usage(
            kind, start_ns, max(self.slow.end_ns, self.normal.end_ns) + margin_ns
        )

    def rise_by_pid(
        self, rows: Table, amounts: Table, slow: Window | None = None
    ) -> dict[int, float]:
        """How much more each process used per second than in normal spans."""
        slow = slow or self.slow
        change = slow.shares(rows) / slow.length_s - self.normal.shares(rows) / self.normal.length_s
        return {pid: rise for pid, rise in sums(rows["pid"], change * amounts).items() if rise > 0}

    def rise(self, signal: Signal, slow: Window | None = None) -> dict[str, float]:
        """How far each resource's signal stood above normal, where it was measured."""
        rises = {}
        for resource, samples in self.telemetry.series(signal).items():
            if (during := (slow or self.slow).mean(samples)) is not None:
                rises[resource] = during - (self.normal.mean(samples) or 0)
        return rises


def sums(keys: Table, amounts: Table) -> dict[int, float]:
    values, positions = np.unique(keys, return_inverse=True)
    return dict(zip(values.tolist(), np.bincount(positions, amounts).tolist(), strict=True))


def growth_by(column: str, slow: Table, normal: Table) -> dict[int, float]:
    keys, amounts = np.r_[slow[column], normal[column]], np.r_[slow["dur_ns"], -normal["dur_ns"]]
    return {key: amount for key, amount in sums(keys, amounts).items() if amount > 0}


def _comparable(detection: Detection, rows: Ints) -> tuple[Ints, Floats]:
    """The nearest normal spans, weighted to match the slow ones' sizes and expected time."""
    normal = detection.normal_rows
    count = int(np.clip(_MAX_TOTAL_NS / detection.expected_ns[rows].mean(), 30, _MAX_NORMAL_SPANS))
    first = np.clip(
        np.searchsorted(normal, rows[0]) - count * 2 // 3, 0, max(len(normal) - count, 0)
    )
    normal = normal[first : first + count]
    wanted = np.bincount(
        detection.size_class[rows], minlength=detection.size_class[normal].max() + 1
    )
    weights = np.zeros(len(normal))
    for number, members in groups(detection.size_class[normal]).items():
        weights[members] = (wanted[number] + 1e-6) / len(members)
    return normal, weights * detection.expected_ns[rows].sum() / max(
        weights @ detection.dur_ns[normal], 1e-9
    )
