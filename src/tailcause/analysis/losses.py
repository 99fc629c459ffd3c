"""Sorts a comparison's excess into the losses that rules lay claim to."""

from typing import NamedTuple

import numpy as np

from tailcause.analysis import gpu_waits
from tailcause.analysis import thresholds as T
from tailcause.analysis.comparison import Comparison, scaled
from tailcause.analysis.usage import Usage
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import SECOND, Activity, Use, is_in


class Loss(NamedTuple):
    """`holder` had the CPU, was the helper, or is the file system's device or the GPU's Phase. 0 is
    no one known."""

    state: State
    holder: int = 0


class Losses(dict[Loss, float]):
    """Nanoseconds, which add up to the latency lost."""

    def of(self, *states: State) -> "Losses":
        return Losses({loss: ns for loss, ns in self.items() if loss.state in states})

    def held(self, state: State, *holders: int) -> "Losses":
        return Losses({loss: ns for loss, ns in self.of(state).items() if loss.holder in holders})

    def own(self, c: Comparison, state: State) -> "Losses":
        """Those that one of the job's own threads held. For spans that may be steps, only one in
        their own process."""
        pids = c.scope.own_pids if c.slow.series.is_requests else c.slow.pids
        return self.held(state, *(t for t in self.by_holder(state) if c.scope.pids_of([t]) & pids))

    def by_holder(self, state: State) -> dict[int, float]:
        return {loss.holder: ns for loss, ns in self.of(state).items()}

    def plus(self, *others: "Losses") -> "Losses":
        return Losses({loss: ns for one in (self, *others) for loss, ns in one.items()})

    def without(self, *others: "Losses") -> "Losses":
        return Losses({loss: ns for loss, ns in self.items() if all(loss not in o for o in others)})

    def during(self, c: Comparison, kind: Activity) -> "Losses":
        """The part of each that was lost while the spans' threads did that."""
        if not len(c.slow.activities(kind)):
            return Losses()
        inside, whole = (c.slow.time_during(k) - c.reference.time_during(k) for k in (kind, None))
        shares = np.clip(inside / np.maximum(whole, 1), 0, 1)
        return Losses({x: ns * shares[x.state] for x, ns in self.items() if shares[x.state]})

    def main_holders(self, state: State) -> list[int]:
        held_ns = self.by_holder(state)
        return sorted(held_ns, key=lambda holder: -held_ns[holder])[: T.MAX_THREADS]

    def behind_kernel(self, c: Comparison, *names: str) -> "Losses":
        """The waits for a CPU that kernel threads of those names held."""
        tasks = filter(None, map(c.scope.task, self.by_holder(State.RUNNABLE)))
        return self.held(
            State.RUNNABLE, *(t.tid for t in tasks if t.is_kernel and t.comm.startswith(names))
        )

    @property
    def ns(self) -> float:
        return sum(self.values())


def losses(c: Comparison) -> Losses:
    by_state = {state: {0: c.excess_ns(state)} for state in State}
    by_state[State.RUNNABLE] = c.excess_by(State.RUNNABLE, "who")
    if c.slow.is_gpu_timed:
        by_state[State.GPU] = {0: 0.0} | c.excess_by(State.GPU, "what", "phase")
    by_state[State.HELPER] = c.excess_by(State.HELPER, "tid")
    by_state[State.DISK] = c.excess_by(State.DISK, "what", "mount")
    if not c.scope.has_probes:
        _fill_in_from_counters(c, by_state)
    if gpu_waits.are_disguised(c):
        for state, ns in gpu_waits.host_ns(c).items():
            by_state[State.GPU][0] += ns
            by_state[state] = scaled(by_state[state], max(c.excess_ns(state) - ns, 0))
    found = ((Loss(s, key), ns) for s, held in by_state.items() for key, ns in held.items())
    return Losses({loss: ns for loss, ns in found if ns > 0})


def _fill_in_from_counters(c: Comparison, by_state: dict[State, dict[int, float]]) -> None:
    """Samples of /proc name no waker and no holder, and a quota reads as time in the run queue."""
    asleep_ns, queued_ns = c.excess_ns(State.ASLEEP), c.excess_ns(State.RUNNABLE)
    if asleep_ns > T.STAND_IN_SHARE * c.lost_ns:
        # The job's most active other threads stand in for the one that was awaited.
        others = [tid for tid in c.scope.threads(c.scope.own_pids) if tid not in c.slow.tids]
        held_up = c.growth_in(others)[[State.RUNNABLE, State.DISK]]
        held_up *= min(asleep_ns / max(held_up.sum(), 1), 1)
        queued_ns += held_up[0]
        by_state[State.DISK][0] = by_state[State.DISK].get(0, 0) + held_up[1]
        by_state[State.ASLEEP][0] -= held_up.sum()
    counted_ns = c.highest_rise(Signal.THROTTLED)[1] * SECOND
    stopped_ns = queued_ns if counted_ns > T.COUNTED_QUOTA_SHARE * queued_ns else counted_ns
    by_state[State.THROTTLED][0] += stopped_ns
    queued_ns -= stopped_ns
    used = Usage.of(c, Use.CPU, lag_ns=T.SURVEY_LAG_NS)
    used = used.where(lambda rows, side: ~is_in(rows["pid"], side.pids))
    users = used.rise_by_pid()
    used_ns = sum(users.values()) * used.windows[0].length_s
    is_seen = used_ns >= min(T.SEEN_USE_SHARE * queued_ns, T.SEEN_USE_NS)
    own = min(c.slow.tids, default=0) if c.slow.overlaps else 0
    by_state[State.RUNNABLE] = scaled(users if users and is_seen else {own: 1}, queued_ns)
