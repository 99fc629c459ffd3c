"""The samples and Python stacks that fall in some of a side's time."""

from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.growth import Amount
from tailcause.analysis.side import Side
from tailcause.analysis.window import Window
from tailcause.model.sites import NAME, OBJECT, STACK, Doing, Stack
from tailcause.model.states import State
from tailcause.model.tables import Activity, Floats, Table, convert, groups, is_in, joined

_ON_CPU = (State.RUNNING, State.GC, State.IMPORT)


class View(Enum):
    """Whose samples tell about a piece of time."""

    SPENDER = auto()  # the thread at the end of the chain of waits
    WAITER = auto()  # the span's own thread
    HOLDER = auto()  # the thread that had the CPU
    THREAD = auto()  # the one thread that the focus names


class Focus(NamedTuple):
    """`tids` narrow it to some helpers or holders, and `state` to what a helper itself did."""

    states: tuple[State, ...]
    view: View = View.SPENDER
    tids: tuple[int, ...] = ()
    state: State | None = None
    skips_loading: bool = False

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
    def __init__(self, side: Side, focus: Focus) -> None:
        self._scope, every = side.scope, side.pieces
        is_chosen = is_in(side.states, focus.states)
        if focus.tids and focus.view is not View.THREAD:
            is_chosen &= is_in(every["who" if focus.view is View.HOLDER else "tid"], focus.tids)
        if focus.state is not None:
            is_chosen &= every["state"] == focus.state
        self.is_running = focus.is_running
        skipped = side.activities(Activity.LOADING) if focus.skips_loading else every[:0]
        self._skipped = Window.of(skipped) if len(skipped) else None
        if focus.view is View.WAITER:
            every = convert(every, every.dtype, tid=side.waiters)
        elif focus.view is not View.SPENDER:
            tid = every["who"] if focus.view is View.HOLDER else focus.tids[0]
            every = convert(every, every.dtype, tid=tid).compress(is_chosen)
            is_chosen = np.ones(len(every), bool)
        self.pieces, self._every = every.compress(is_chosen), every
        self._states = [*focus.states, State.THREAD] if focus.view is View.WAITER else focus.states
        self._states = self._states if focus.state is None else [focus.state]
        self.ns = float(self.pieces["dur_ns"].sum())
        threads = list(groups(self.pieces["tid"]).items())
        threads.sort(key=lambda thread: -self.pieces["dur_ns"][thread[1]].sum())
        self._threads = {
            tid: self.pieces.take(rows) for tid, rows in threads[: T.MAX_PROFILED_THREADS]
        }

    @cached_property
    def is_mixed(self) -> bool:
        """Whether it is mostly short waits, of which only the sum in each slice is known."""
        own, every = (
            x["start_ns"] ^ x["span"].astype(np.int64) * T.KEY_PRIME
            for x in (self.pieces, self._every)
        )
        keys, counts = np.unique(every, return_counts=True)
        is_shared = is_in(own, keys[counts > 1])
        return bool(self.pieces["dur_ns"][is_shared].sum() > T.MOST_SHARE * self.ns)

    def _kept(self, rows: Table) -> Table:
        if self._skipped is None:
            return rows
        return rows.compress(self._skipped.overlap_ns(rows["end_ns"] - 1, rows["end_ns"]) == 0)

    def _rows(self) -> tuple[Table, Floats]:
        """The samples, and how many times each counts."""
        found, times = [self._scope.samples(0)], [np.zeros(0)]
        for tid, pieces in self._threads.items():
            rows = self._kept(self._scope.samples(tid))
            rows = rows.compress((rows["state"] == State.RUNNING) == self.is_running)
            own = _density(pieces, rows["start_ns"], rows["end_ns"])
            every = self._every.compress(self._every["tid"] == tid)
            whole = _density(every, rows["start_ns"], rows["end_ns"])
            # A short wait or a tick shares its slice with other states, and says which is its own.
            is_short = self.is_running | (rows["end_ns"] - rows["start_ns"] < T.LONG_WAIT_NS)
            is_ours = self.is_running | is_in(rows["state"], self._states)
            counts = np.where(is_short, whole * (is_ours & (own > 0)), own)
            found.append(rows.compress(counts > 0))
            times.append(counts[counts > 0])
        return joined(found), np.concatenate(times)

    @cached_property
    def samples(self) -> dict[Seen, Amount]:
        rows, times = self._rows()
        kinds, at = np.unique(convert(rows, _SEEN), return_inverse=True)
        sums = zip(
            *(np.bincount(at, rows["dur_ns"] * x) for x in (times, 1 / T.SAMPLE_NS)), strict=True
        )
        found: dict[Seen, Amount] = {}
        for (doing, call, thing, library, function, who), (ns, count) in zip(
            kinds.tolist(), sums, strict=True
        ):
            texts = map(self._text, (NAME, OBJECT, NAME, NAME), (call, thing, library, function))
            seen = Seen._make([doing, *texts, who])
            before = found.get(seen, Amount(0, 0))
            found[seen] = Amount(before.ns + ns, before.samples + count)
        return found

    def _text(self, kind: str, number: int) -> str:
        label = self._scope.labels.get((kind, number))
        return label.text if label else ""

    @cached_property
    def stacks(self) -> dict[Stack | None, Amount]:
        """They add up to its time, with None for those that are not known."""
        by_number: dict[int, Floats] = {}
        for tid, pieces in self._threads.items():
            rows = self._kept(self._scope.activities(tid, Activity.STACK)[0])
            # From when a stack was due until it could be taken, no other Python code ran.
            due_ns = np.minimum(rows["start_ns"] + T.STACK_PERIOD_NS, rows["end_ns"] - 1)
            periods = (rows["end_ns"] - rows["start_ns"]) / T.STACK_PERIOD_NS
            times = _density(pieces, due_ns, rows["end_ns"])
            # One that was taken at the brisk rate stands for less time, and is still one sample.
            counts = np.maximum(periods, 1) * times / max(times.max(initial=0), T.TINY)
            amounts = np.c_[periods * times, counts]
            numbers = np.where(rows["is_late"] & self.is_running, -1, rows["value"].astype(int))
            kinds, at = np.unique(numbers[is_hit := times > 0], return_inverse=True)
            totals = np.transpose([np.bincount(at, column) for column in amounts[is_hit].T])
            for number, total in zip(kinds.tolist(), totals, strict=True):
                by_number[number] = by_number.get(number, 0) + total
        if not by_number:
            return {}
        whole, samples = np.sum(list(by_number.values()), axis=0)
        found: dict[Stack | None, Amount] = {}
        for number, (weight, _) in by_number.items():
            label = self._scope.labels.get((STACK, number))
            stack = Stack.of(label) if label and label.text else None
            ns, count = found.get(stack, Amount(0, 0))
            found[stack] = Amount(ns + self.ns * weight / whole, count + samples * weight / whole)
        return found


def _density(pieces: Table, start_ns: Table, end_ns: Table) -> Floats:
    """The pieces' time in each interval, over its length. Spans in flight together add up."""
    if not len(pieces):
        return np.zeros(len(start_ns))
    rate = pieces["dur_ns"] / np.maximum(pieces["end_ns"] - pieces["start_ns"], 1)
    origin_ns = pieces["start_ns"].min()
    t_ns = np.r_[pieces["start_ns"], pieces["end_ns"]] - origin_ns
    order = np.argsort(t_ns, kind="stable")
    levels = np.cumsum(np.r_[rate, -rate][order])[:-1].clip(0)
    totals_ns = np.r_[0, np.cumsum(levels * np.diff(t_ns[order]))]
    before, after = (np.interp(t - origin_ns, t_ns[order], totals_ns) for t in (start_ns, end_ns))
    found = (after - before) / np.maximum(end_ns - start_ns, 1)
    return np.asarray(found * (found > T.ROUNDING_SHARE))
