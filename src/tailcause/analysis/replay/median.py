"""The median without one part of a usual span."""

from collections.abc import Iterator
from functools import cached_property
from math import inf

import numpy as np

from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.replay import device, spread
from tailcause.analysis.replay.excerpt import Excerpt
from tailcause.model.kinds import Interval
from tailcause.model.profiles import Prediction
from tailcause.model.rows import is_in
from tailcause.model.states import State
from tailcause.model.tables import Floats, Mask

_FOR_A_CPU = ("cpu_contention", "cpu_throttling", "cpu_steal")


class Medians:
    """`p50_ns` is that of the `whole` series, for which the excerpt stands."""

    def __init__(self, excerpt: Excerpt, whole: Series, p50_ns: float) -> None:
        self._excerpt, self._whole, self._p50_ns = excerpt, whole, p50_ns

    @cached_property
    def _speeds(self) -> Interval:
        return spread.core_times(self._excerpt, self._whole)

    def without(self, part: str, is_gone: Mask) -> Prediction | None:
        """Takes the excerpt's rows of that part."""
        excerpt = self._excerpt
        if not self._is_gained(part):
            return None
        if (error_times := excerpt.error_times(0.5)) is None:
            return None
        if part == "cpu_contention":
            is_own = is_gone & (excerpt.rows["thread_state"] == State.RUNNABLE)
            is_own &= ~excerpt.held_by_others()
            if (
                excerpt.takes_turns
                and excerpt.time_ns(is_own).sum() > 0.5 * excerpt.time_ns(is_gone).sum()
            ):
                return None  # what more CPUs would give its own threads cannot be replayed
            is_gone = is_gone & ~is_own
        if part == "lock_contention" and excerpt.takes_turns:  # its holder takes the CPU too
            rows = excerpt.rows
            holders = np.unique(rows["holder"][is_gone & (rows["state"] == State.HELPER)])
            is_gone = is_gone | (rows["state"] == State.RUNNABLE) & is_in(rows["holder"], holders)
        replays_ns = list(self._replays_ns(part, ~is_gone))
        times = self._p50_ns / float(np.median(excerpt.dur_ns[excerpt.own]))
        ns = float(np.median(replays_ns[0])) * times * error_times
        low_ns, high_ns = spread.interval(replays_ns, 0.5)
        # The replay's own error may belong to the part, or to the rest.
        range_ns = low_ns * times * min(error_times, 1), high_ns * times * max(error_times, 1)
        return found if (found := Prediction(ns, range_ns)).is_gain(self._p50_ns) else None

    def _is_gained(self, part: str) -> bool:
        seen = self._excerpt.seen
        if seen.series.job.is_traced:  # it does not say who waited for a collective, or why
            return part == "input_pipeline"
        if device.is_idle_in_rows(seen):
            return True
        return part == "input_pipeline" and device.is_idle_while_loading(seen)

    def _replays_ns(self, part: str, is_left: Mask) -> Iterator[Floats]:
        """The likeliest, the quickest and the slowest that the evidence allows."""
        excerpt, (fast, slow) = self._excerpt, self._speeds
        slots = inf if part == "queueing" else None
        least_ns = excerpt.least_ns() if part in _FOR_A_CPU and excerpt.takes_turns else 0
        likely_ns = excerpt.run(excerpt.needs(is_left), slots)
        yield likely_ns
        # More workers may bring more cores with them.
        yield excerpt.run(excerpt.at_best(is_left & ~device.may_hide(excerpt), fast), slots, slots)
        slow_ns = excerpt.run(excerpt.at_worst(is_left, slow), slots)
        yield slow_ns + (least_ns - likely_ns).clip(0)
