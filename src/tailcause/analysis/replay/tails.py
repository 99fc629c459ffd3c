"""The p99 without a cause: every occurrence goes, also where it made no incident."""

from collections.abc import Collection
from functools import cached_property
from math import inf

import numpy as np

from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.replay import device, spread
from tailcause.analysis.replay.excerpt import Excerpt, Needs
from tailcause.model import thresholds as T
from tailcause.model.causes import CauseName
from tailcause.model.profiles import QUANTILES, Prediction
from tailcause.model.rows import is_in
from tailcause.model.states import State
from tailcause.model.tables import Activity, Floats, Ints, Mask, Table

_P99 = QUANTILES[2]
# No healthy span needs any of these.
_ALL_OF: dict[CauseName, State] = {
    "cpu_throttling": State.THROTTLED,
    "cpu_steal": State.STOLEN,
    "memory_pressure": State.MEMORY,
    "python_gc": State.GC,
    "paused": State.STOPPED,
    "cold_start": State.IMPORT,
}
# Of these, a cause has only what is far beyond the usual.
_SOME_OF: dict[CauseName, tuple[State, ...]] = {
    "io_pressure": (State.DISK,),
    "network_contention": (State.NETWORK, State.SOFTIRQ_NET),
    "peer": (State.NETWORK,),
    "lock_contention": (State.HELPER, State.ASLEEP),
    "application": (State.RUNNING, State.TIMER),
}


class Tails:
    """Of the spans of `series`, those at `rows` are replayed, and stand for the others of their
    length. `is_calm` are those in no incident, and `is_counted` a fair sample of all."""

    def __init__(self, series: Series, rows: Ints, is_calm: Mask, is_counted: Mask) -> None:
        self._is_counted = is_counted
        self._series, self._rows, self._is_calm = series, rows, is_calm
        self._excerpt = Excerpt(series[rows])

    @cached_property
    def _speeds(self) -> tuple[float, float]:
        return spread.core_times(self._excerpt, self._series)

    def without(
        self, cause: CauseName, who: Collection[str], others: Floats, size_ns: Floats
    ) -> Prediction | None:
        """`who` are its culprits' names. Where a span is known to have had the cause, `others` has
        the share of its loss that other causes have, and elsewhere NaN. `size_ns` goes too."""
        excerpt = self._excerpt
        if (error_times := excerpt.error_times(_P99)) is None:
            return None
        if cause == "cold_start":
            others = np.where(self._series.spans["is_first"], 0, others)
        left, (fast, slow) = self._left(cause, who), self._speeds
        slots, replays_ns = inf if cause == "queueing" else None, []
        for needs, cores in (
            (excerpt.needs(left), None),
            (excerpt.at_best(left, fast), slots),  # more workers may bring more cores with them
            (excerpt.at_worst(left, slow), None),
        ):
            # A surge's requests needed no more than others.
            if not slots or excerpt.takes_turns:
                needs = self._as_calm(needs, others[self._rows], size_ns[self._rows])
            replayed_ns = excerpt.run(needs, slots, cores)
            replays_ns.append(self._of_all(replayed_ns, others, size_ns))
        low_ns, high_ns = spread.interval(replays_ns, _P99)
        range_ns = low_ns * min(error_times, 1), high_ns * max(error_times, 1)
        return Prediction(float(np.quantile(replays_ns[0], _P99)) * error_times, range_ns)

    def _left(self, cause: CauseName, who: Collection[str]) -> Floats:
        """The share of each row that is not the cause's."""
        excerpt, rows = self._excerpt, self._excerpt.rows
        if not device.is_idle_in_rows(excerpt.seen):
            return np.ones(len(rows))
        if cause == "cpu_contention":
            is_gone = excerpt.held_by_others()
            tasks = map(excerpt.seen.scope.task, np.unique(rows["holder"][is_gone]).tolist())
            named = [task.tid for task in tasks if task and task.process_comm in who]
            return np.where(is_gone & is_in(rows["holder"], named) if named else is_gone, 0.0, 1)
        if cause in _ALL_OF:
            is_gone = rows["thread_state"] == _ALL_OF[cause]
            is_gone |= (cause == "cold_start") & (rows["activity"] == Activity.COMPILING)
            return np.where(is_gone, 0.0, 1)
        is_its = is_in(rows["state"], _SOME_OF.get(cause, ())) & (rows["activity"] == 0)
        is_its |= (cause == "input_pipeline") & (rows["activity"] == Activity.LOADING)
        own_ns = excerpt.time_ns(is_its)[excerpt.own]
        if not (is_calm := self._is_calm[self._rows]).any():
            return np.ones(len(rows))
        lower_ns, usual_ns, upper_ns = np.quantile(
            own_ns[is_calm], (T.NOTABLE_SHARE, 0.5, 1 - T.NOTABLE_SHARE)
        )
        # Its usual swings stay, or the p99 would fall to the median.
        far_ns = upper_ns + max(T.LARGE_RISE_TIMES * (upper_ns - lower_ns), upper_ns)
        shares = np.ones(len(excerpt.spans))
        shares[excerpt.own] = np.where(own_ns > far_ns, usual_ns / own_ns.clip(1), 1)
        return np.where(is_its, shares[rows["span"]], 1)

    def _as_calm(self, needs: Needs, others: Floats, size_ns: Floats) -> Needs:
        """A cause also costs what no row shows, such as cold caches. So a span that is known to
        have had it becomes like a calm one, but for its other causes."""
        excerpt, own = self._excerpt, self._excerpt.own
        found, was_ns = np.array(needs), excerpt.time_ns()[own]
        found[:, own] *= (1 - size_ns / excerpt.dur_ns[own].clip(1)).clip(0)
        is_hit = np.isfinite(others)
        calm = own[self._is_calm[self._rows] & ~is_hit]
        if len(calm) and is_hit.any():
            like, hit = found[:, _spread_over(calm, is_hit.sum())], own[is_hit]
            lost_ns = (was_ns[is_hit] - np.median(excerpt.time_ns()[calm])).clip(0)
            left_ns = (found[:, hit].sum(axis=0) - like.sum(axis=0)).clip(0)
            shares = found[:, hit] / found[:, hit].sum(axis=0).clip(1)
            found[:, hit] = like + shares * np.minimum(lost_ns * others[is_hit], left_ns)
        return Needs(*found)

    def _of_all(self, replayed_ns: Floats, others: Floats, size_ns: Floats) -> Floats:
        """The whole series' durations."""
        dur_ns, rows, is_calm = self._series.dur_ns, self._rows, self._is_calm
        found = dur_ns - size_ns
        if len(like := np.flatnonzero(is_calm[rows])):
            like = like[np.argsort(dur_ns[rows][like])]
            nearest = like[
                np.searchsorted(dur_ns[rows][like], dur_ns[is_calm]).clip(0, len(like) - 1)
            ]
            found[is_calm] = dur_ns[is_calm] * (replayed_ns / dur_ns[rows])[nearest]
        is_hit = np.isfinite(others)
        lost_ns = (dur_ns[is_hit] - np.median(dur_ns[is_calm])).clip(0)
        found[is_hit] = _spread_over(found[is_calm], len(lost_ns)) + lost_ns * others[is_hit]
        found[rows] = replayed_ns
        return np.asarray(found[self._is_counted])


def _spread_over(values: Table, count: int) -> Table:
    return np.asarray(values[np.linspace(0, len(values) - 1, count).astype(int)])
