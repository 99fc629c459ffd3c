"""One of the two sets of spans in a comparison, with its own timelines and scope."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cached_property

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.scope import Scope
from tailcause.analysis.series import Series, detailed
from tailcause.analysis.timelines.pieces import own_states, phases_of, pieces, time_in_threads
from tailcause.analysis.window import Window
from tailcause.model.states import State
from tailcause.model.tables import (
    ACTIVITIES,
    Activity,
    Floats,
    Ints,
    SpanSource,
    Table,
    groups,
    joined,
    lengths_ns,
)


class Side:
    """Its `pieces` add up to its spans' weighted time. They are those of the `sampled` rows, as
    there may be very many spans, or some whose detail was not kept."""

    def __init__(self, series: Series, weights: Floats, period_ns: tuple[int, int]) -> None:
        self.series, self.spans, self.window = series, series.spans, series.window
        self.weights, dur_ns = weights, lengths_ns(series.spans)
        self.sum_ns = float(dur_ns.sum())
        rows, shares, self.is_summed = np.arange(len(series)), weights, False
        if (is_summed := series.job.is_summed(series.spans)).any():
            rows, shares = _stand_ins(series, weights)
            self.is_summed = bool(is_summed[rows].any())
            series = replace(series, tids=np.where(is_summed, 0, series.tids))
        taken, self._weights = _thinned(dur_ns[rows], shares[rows])
        self.sampled = rows = rows[taken]
        self._sample = series[rows]
        self._timelines = series.job.read(*period_ns).timelines
        self.pieces = pieces(self._timelines, self._sample.spans, self._sample.tids, self._weights)
        self.tids = set(self._sample.tids.tolist()) - {0}
        self.in_flight = self.sum_ns / self.window.length_ns
        self.scope: Scope

    @staticmethod
    def of(*weighted: tuple[Series, Floats]) -> list["Side"]:
        """Sets of one job's spans share a scope."""
        spans = [series.spans for series, _ in weighted]
        first_ns = min(int(rows["start_ns"].min()) for rows in spans)
        last_ns = max(int(rows["end_ns"].max()) for rows in spans)
        sides = [Side(series, weights, (first_ns, last_ns)) for series, weights in weighted]
        scope = Scope(sides[0].series.job, first_ns, last_ns, joined([s.pieces for s in sides]))
        for side in sides:
            side.scope = scope
        return sides

    @cached_property
    def pids(self) -> set[int]:
        """The processes that ran the spans."""
        return self.scope.pids_of(self.tids)

    @property
    def overlaps(self) -> bool:
        return self.in_flight > T.OVERLAP_TIMES

    @property
    def is_event_loop(self) -> bool:
        return self.overlaps and len(self.tids) == 1

    @cached_property
    def nearby(self) -> Table:
        """These and all the other spans of their name at about that time."""
        whole = self.series.whole
        first, last = np.searchsorted(whole["end_ns"], self.spans["end_ns"][[0, -1]])
        return whole[max(first - T.NEARBY_SPANS, 0) : last + T.NEARBY_SPANS]

    def in_state(self, state: State) -> Table:
        """Here another thread's running and sleeping are `HELPER`."""
        return self.pieces.compress(self.states == state)

    @cached_property
    def states(self) -> Table:
        return own_states(self.pieces)

    @cached_property
    def tids_by_state(self) -> dict[int, list[int]]:
        pairs = np.unique(self.pieces["tid"].astype(np.int64) * len(State) + self.pieces["state"])
        tids, states = np.divmod(pairs, len(State))
        return {state: tids[rows].tolist() for state, rows in groups(states).items()}

    def time_of(self, tids: Collection[int]) -> Floats:
        """These threads' own time by state, during the spans."""
        return time_in_threads(self._timelines, self._sample.spans, tids, self._weights)

    def activities(self, kind: Activity) -> Table:
        """What the spans' threads reported of that kind, during the spans."""
        own = [self.scope.activities(tid, kind)[0] for tid in self.tids]
        rows = np.concatenate([np.zeros(0, ACTIVITIES), *own])
        return rows.compress(self.window.shares(rows) > 0)

    def time_during(self, kind: Activity | None) -> Floats:
        """The pieces' time by state while the spans' threads did that, or all of it."""
        dur_ns = self.pieces["dur_ns"]
        if kind is not None:
            rows = self.activities(kind)
            dur_ns = dur_ns * (Window.of(rows).shares(self.pieces) if len(rows) else 0)
        return np.bincount(self.states, dur_ns, len(State)).astype(float)

    @cached_property
    def waiters(self) -> Table:
        """For each piece, its span's own thread."""
        return np.asarray(self._sample.tids[self.pieces["span"]])

    @cached_property
    def is_gpu_timed(self) -> bool:
        """Whether the GPU's own events ended the spans."""
        is_hooked = self.spans["source"][0] == SpanSource.STEP_HOOK
        return bool(is_hooked and self.phases.any())

    @cached_property
    def phases(self) -> Ints:
        """For each piece, the Phase that the GPU was in, or 0."""
        return phases_of(self._timelines, self.pieces, self.waiters)

    def replace_pieces(self, found: Table) -> None:
        """With others of the same spans."""
        self.pieces = found
        for name in ("states", "tids_by_state", "waiters", "phases"):
            vars(self).pop(name, None)

    def role(self, kind: str, key: int) -> Hashable:
        """What a thread or a resource would be recognised by in another recording."""
        if kind != "thread":
            return self.scope.label(kind, key)
        task = self.scope.task(key)
        return task and (task.process_comm, task.comm, task.is_target, task.tid == task.pid)


def _thinned(dur_ns: Ints, weights: Floats) -> tuple[Ints, Floats]:
    """Few enough rows to follow, with weights that keep the total. A rare long span is taken as it
    is: left to chance it would be missed, or counted many times."""
    stride = max(len(dur_ns) // T.MAX_SLOW_SPANS, int(dur_ns.sum() // T.MAX_TOTAL_NS)) + 1
    each_ns = weights * dur_ns
    is_rare = each_ns > max(T.RARE_SPAN_SHARE * each_ns.sum(), stride * each_ns.mean())
    common = np.flatnonzero(~is_rare)[::stride]
    times = each_ns[~is_rare].sum() / max(each_ns[common].sum(), 1)
    rows = np.union1d(common, np.flatnonzero(is_rare))
    return rows, weights[rows] * np.where(is_rare[rows], 1, times)


def _stand_ins(series: Series, weights: Floats) -> tuple[Ints, Floats]:
    """Rows, and weights with which those that have detail stand for the spans of their length.
    A span that is like none of those stands for itself."""
    dur_ns, is_kept = lengths_ns(series.spans).clip(1), detailed(series.job, series.spans)
    if not is_kept.any():
        return np.arange(len(series)), weights
    levels = np.log(dur_ns) / np.log(T.STAND_IN_TIMES)
    kept = np.sort(levels[is_kept])
    nearest = kept[np.searchsorted((kept[1:] + kept[:-1]) / 2, levels)]
    is_unlike = np.abs(nearest - levels) > 1
    classes, is_taken = np.where(is_unlike, 0, nearest.astype(int) + 1), is_kept | is_unlike
    all_ns, taken_ns = (np.bincount(classes, weights * dur_ns * x) for x in (1, is_taken))
    return np.flatnonzero(is_taken), weights * (all_ns / taken_ns.clip(T.TINY))[classes]
