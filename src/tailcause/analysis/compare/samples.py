"""The samples and Python stacks that fall in some of a side's time."""

from collections import defaultdict
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tailcause.analysis.breakdown.series import span_keys
from tailcause.analysis.breakdown.table import ROWS
from tailcause.analysis.compare import startup
from tailcause.analysis.compare.growth import Amount
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.limits import MAX_THREADS
from tailcause.analysis.window import time_until_ns
from tailcause.model import thresholds as T
from tailcause.model.rows import convert, groups, is_in, joined, lengths_ns, sums
from tailcause.model.sites import NAME, OBJECT, STACK, Doing, Stack
from tailcause.model.states import State
from tailcause.model.tables import BIN_NS, MS, STALL_NS, Activity, Floats, Ints, Table

_STACK_PERIOD_NS = 40 * MS  # what a stack stands for
_ROUNDING_SHARE = 1e-6  # what is left where sums of rates should cancel
_ON_CPU = (State.RUNNING, State.GC, State.IMPORT)


class View(Enum):
    """Whose samples tell about a piece of time."""

    SPENDER = auto()  # the thread at the end of the chain of waits
    WAITER = auto()  # the span's own thread
    HOLDER = auto()  # the thread that had the CPU
    THREAD = auto()  # the threads that the focus names


class _Stage(IntEnum):
    """A stack stands only for time of its own stage. A start-up does nothing twice, so there it
    stands only for its own moment."""

    WORK = 0
    IMPORT = 1
    START_UP = 2


class Focus(NamedTuple):
    """Some rows. `tids` narrow them to helpers or holders, and `state` to what a helper did."""

    states: tuple[State, ...]
    view: View = View.SPENDER
    tids: tuple[int, ...] = ()
    state: State | None = None
    activity: int | None = None

    @property
    def main_state(self) -> State:
        return self.states[0] if self.state is None else self.state

    @property
    def is_running(self) -> bool:
        return self.main_state in _ON_CPU or self.view in (View.HOLDER, View.THREAD)


class Seen(NamedTuple):
    """A sample in words, which mean the same in any recording. `who` is of its own side."""

    doing: Doing
    call: str
    object: str
    library: str
    function: str
    who: int


_SEEN = np.dtype([(name, "u4") for name in Seen._fields])


class Sampled:
    """Samples come only in detail, and count `times` over. Those of stalls come at any time."""

    def __init__(self, side: SpanSet, focus: Focus, times: float = 1) -> None:
        self._job, self._times = side.series.job, times if side.detail_share else 0
        self._scope, self.is_running, every = side.scope, focus.is_running, side.rows
        self._is_start_up = startup.is_start_up(side.sample.spans)
        is_chosen = is_in(every["state"], focus.states)
        if focus.tids and focus.view is not View.THREAD:
            is_chosen &= is_in(every["holder" if focus.view is View.HOLDER else "tid"], focus.tids)
        if focus.state is not None:
            is_chosen &= every["thread_state"] == focus.state
        if focus.activity is not None:
            is_chosen &= every["activity"] == focus.activity
        self.rows = every.compress(is_chosen)
        self.ns = float(self.rows["dur_ns"].sum())
        if focus.view is View.WAITER:
            self.rows["tid"] = self.rows["waiter"]
        elif focus.view is View.HOLDER:
            every, self.rows["tid"] = self.rows, self.rows["holder"]
        elif focus.view is View.THREAD:
            every = self.rows = joined([convert(self.rows, ROWS, tid=tid) for tid in focus.tids])
        self._every = every
        self._every_tid = every["waiter" if focus.view is View.WAITER else "tid"]
        self._states = [*focus.states, State.THREAD] if focus.view is View.WAITER else focus.states
        self._states = self._states if focus.state is None else [focus.state]

    @cached_property
    def _threads(self) -> dict[int, Table]:
        by_tid, spent_ns = groups(self.rows["tid"]), sums(self.rows["tid"], self.rows["dur_ns"])
        tids = sorted(spent_ns, key=lambda tid: -spent_ns[tid])[:MAX_THREADS]
        return {tid: self.rows.take(by_tid[tid]) for tid in tids}

    @cached_property
    def is_mixed(self) -> bool:
        """Whether it is mostly short waits, of which only the sum in each slice is known."""
        own, every = (
            span_keys(x["start_ns"], x["start_ns"] + x["span"]) for x in (self.rows, self._every)
        )
        keys, counts = np.unique(every, return_counts=True)
        return bool(self.rows["dur_ns"][is_in(own, keys[counts > 1])].sum() > 0.5 * self.ns)

    def _samples_of(self, tid: int, spent: Table) -> tuple[Table, Floats]:
        """A thread's samples, and how many times each counts."""
        rows = self._scope.samples(tid)
        rows = rows.compress((rows["state"] == State.RUNNING) == self.is_running)
        times = _density(spent, rows["start_ns"], rows["end_ns"])
        rows, times = rows.compress(times > 0), times[times > 0]
        # A short wait or a tick shares its slice with other states, and says which is its own.
        if (is_short := self.is_running | (lengths_ns(rows) < MS)).any():
            every = self._every.compress(self._every_tid == tid)
            is_ours = self.is_running | is_in(rows["state"], self._states)
            whole = _density(every, rows["start_ns"], rows["end_ns"])
            times = np.where(is_short, whole * is_ours, times)
        is_in_detail = self._job.detail_shares(rows) > 0
        times = times * np.where(lengths_ns(rows) >= STALL_NS, 1, is_in_detail * self._times)
        return rows, times

    @cached_property
    def samples(self) -> dict[Seen, Amount]:
        found: dict[Seen, Amount] = {}
        for tid, spent in self._threads.items():
            rows, times = self._samples_of(tid, spent)
            if not times.any():
                continue
            rows, times = rows.compress(times > 0), times[times > 0]
            kinds, at = np.unique(
                convert(rows, _SEEN).view(f"V{_SEEN.itemsize}"), return_inverse=True
            )
            totals = (
                np.bincount(at, rows["dur_ns"] * x).tolist() for x in (times, (times > 0) / BIN_NS)
            )
            for (doing, *labels, who), ns, count in zip(
                kinds.view(_SEEN).tolist(), *totals, strict=True
            ):
                texts = map(self._text, (NAME, OBJECT, NAME, NAME), labels)
                before = found.get(seen := Seen._make([doing, *texts, who]), Amount(0, 0))
                found[seen] = Amount(before.ns + ns, before.samples + count)
        return found

    def _text(self, kind: str, number: int) -> str:
        label = self._scope.labels.get((kind, number))
        return label.text if label else ""

    def _stages(self, rows: Table) -> Ints:
        """Requests may also wait for a new worker's start-up."""
        is_early = self._is_start_up[rows["span"]] | (rows["activity"] == Activity.STARTING)
        is_import = rows["thread_state"] == State.IMPORT
        return np.select([is_early, is_import], [_Stage.START_UP, _Stage.IMPORT], _Stage.WORK)

    @cached_property
    def stacks(self) -> dict[Stack | None, Amount]:
        """They add up to its time, with None for those that are not known."""
        if not (stages := self._stages(self.rows)).any():
            return self._stacks_in(self._threads, self.ns)
        found: dict[Stack | None, Amount] = {}
        for stage, ns in sums(stages, self.rows["dur_ns"]).items():
            threads = {t: x.compress(self._stages(x) == stage) for t, x in self._threads.items()}
            own = self._stacks_in(threads, ns, is_scaled=stage != _Stage.START_UP)
            rest = Amount(max(ns - sum(amount.ns for amount in own.values()), 0), 0)
            for stack, amount in (*own.items(), (None, rest)):
                before = found.get(stack, Amount(0, 0))
                found[stack] = Amount(before.ns + amount.ns, before.samples + amount.samples)
        return found

    @property
    def unsampled_imports_ns(self) -> float:
        rows = self.rows.compress(self.rows["thread_state"] == State.IMPORT)
        threads = {tid: rows.take(at) for tid, at in groups(rows["tid"]).items()}
        ns = float(rows["dur_ns"].sum())
        return ns - sum(x.ns for x in self._stacks_in(threads, ns, is_scaled=False).values())

    def _stacks_in(
        self, threads: dict[int, Table], ns: float, *, is_scaled: bool = True
    ) -> dict[Stack | None, Amount]:
        numbers, weights, samples = [np.zeros(0, int)], [np.zeros(0)], 0.0
        for tid, spent in threads.items() if self._times else ():
            rows = self._scope.activities(tid, Activity.STACK)
            if not (len(rows) and len(spent)):
                continue
            # From when a stack was due until it could be taken, no other Python code ran.
            due_ns = np.minimum(rows["start_ns"] + _STACK_PERIOD_NS, rows["end_ns"] - 1)
            times = _density(spent, due_ns, rows["end_ns"])
            periods = lengths_ns(rows) / _STACK_PERIOD_NS
            # One that was taken at the brisk rate stands for less time, and is still one sample.
            samples += float(np.maximum(periods, 1) @ times) / max(times.max(initial=0), T.TINY)
            numbers.append(np.where(rows["is_late"] & self.is_running, 0, rows["value"])[times > 0])
            weights.append((periods * times)[times > 0])
        by_number = sums(np.concatenate(numbers), np.concatenate(weights))
        whole, shares = sum(by_number.values()), defaultdict[Stack | None, float](float)
        for number, weight in by_number.items():
            label = self._scope.labels.get((STACK, number))
            shares[Stack.of(label) if label and label.text else None] += weight / whole
        ns = ns if is_scaled else min(ns, whole * _STACK_PERIOD_NS)
        return {stack: Amount(ns * share, samples * share) for stack, share in shares.items()}


def _density(rows: Table, start_ns: Table, end_ns: Table) -> Floats:
    """The rows' time in each interval, over its length. Spans in flight together add up."""
    if not len(start_ns):
        return np.zeros(0)
    before_ns, after_ns = time_until_ns(rows, np.array([start_ns, end_ns]))
    found = (after_ns - before_ns) / (end_ns - start_ns).clip(1)
    return np.asarray(found * (found > _ROUNDING_SHARE))
