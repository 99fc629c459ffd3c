"""Sorts the latency lost into the losses that rules lay claim to."""

from typing import NamedTuple

import numpy as np

from tailcause.analysis.compare import gpu_waits
from tailcause.analysis.compare.contrast import COUNTER_LAG_NS, Contrast, shared_out
from tailcause.analysis.compare.usage import Usage
from tailcause.analysis.limits import MAX_THREADS
from tailcause.model import thresholds as T
from tailcause.model.notes import Task
from tailcause.model.rows import is_in
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import SECOND, Activity, Floats, Use


class Wait(NamedTuple):
    """`holder` had the CPU, was the helper, or is the file system's device or the GPU's Phase.
    0 is no one known."""

    state: State
    holder: int = 0
    activity: int = 0


class Losses(dict[Wait, float]):
    """Nanoseconds, which add up to the latency lost."""

    def of(self, *states: State) -> "Losses":
        return Losses({wait: ns for wait, ns in self.items() if wait.state in states})

    def held(self, state: State, *holders: int) -> "Losses":
        chosen = set(holders)
        return Losses({wait: ns for wait, ns in self.of(state).items() if wait.holder in chosen})

    def during(self, activity: int) -> "Losses":
        return Losses({wait: ns for wait, ns in self.items() if wait.activity == activity})

    def times(self, share: float) -> "Losses":
        return Losses({wait: ns * share for wait, ns in self.items() if share > 0})

    def plus(self, *others: "Losses") -> "Losses":
        return Losses({wait: ns for one in (self, *others) for wait, ns in one.items()})

    def without(self, *others: "Losses") -> "Losses":
        return Losses({wait: ns for wait, ns in self.items() if all(wait not in x for x in others)})

    def by_holder(self, state: State) -> dict[int, float]:
        """Largest first."""
        found: dict[int, float] = {}
        for wait, ns in self.of(state).items():
            found[wait.holder] = found.get(wait.holder, 0) + ns
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    def holders(self, c: Contrast, state: State) -> list[Task]:
        return list(filter(None, map(c.scope.task, self.by_holder(state))))

    def main_holders(self, c: Contrast, state: State) -> list[Task]:
        return self.holders(c, state)[:MAX_THREADS]

    def held_by(self, state: State, tasks: list[Task]) -> "Losses":
        return self.held(state, *(task.tid for task in tasks))

    def own(self, c: Contrast, state: State) -> "Losses":
        """Those that one of the job's own threads held. For spans that may be steps, only one in
        their own process."""
        pids = c.scope.own_pids if c.slow.series.is_requests else c.slow.pids
        return self.held(state, *(x for x in self.by_holder(state) if c.scope.pids_of([x]) & pids))

    def behind_kernel(self, c: Contrast, *names: str) -> "Losses":
        """The waits for a CPU that kernel threads of those names held."""
        tasks = (task for task in self.holders(c, State.RUNNABLE) if task.is_kernel)
        return self.held_by(State.RUNNABLE, [x for x in tasks if x.comm.startswith(names)])

    @property
    def ns(self) -> float:
        return sum(self.values())


def losses(c: Contrast) -> Losses:
    by_state = {state: {0: float(c.excess[state])} for state in State}
    by_state[State.RUNNABLE] = c.excess_by(State.RUNNABLE, "holder")
    by_state[State.HELPER] = c.excess_by(State.HELPER, "holder")
    by_state[State.DISK] = c.excess_by(State.DISK, "resource", "mount")
    if c.slow.is_gpu_timed:
        by_state[State.GPU] = c.excess_by(State.GPU, "resource", "phase")
    if not c.scope.has_probes:
        _fill_in_from_counters(c, by_state)
    found = Losses()
    for activity, shares in _by_activity(c).items():
        for state, held in by_state.items():
            parts = {Wait(state, key, activity): ns * shares[state] for key, ns in held.items()}
            found |= {wait: float(ns) for wait, ns in parts.items() if ns > 0}
    on_host = found.of(*gpu_waits.DISGUISES).without(found.during(Activity.LOADING))
    if gpu_waits.are_disguised(c, on_host.ns):
        found = found.without(on_host)
        found[Wait(State.GPU)] = found.get(Wait(State.GPU), 0) + on_host.ns
    return found


def _by_activity(c: Contrast) -> dict[int, Floats]:
    """For each, its share of every state's growth."""
    found, left = {}, np.ones(len(State))
    for kind in (Activity.LOADING, Activity.COMPILING, Activity.STARTING):
        if (c.slow.rows["activity"] == kind).any():
            found[int(kind)] = c.grown_share("activity", kind).clip(max=left)
            left = left - found[kind]
    return found | {0: left}


def _fill_in_from_counters(c: Contrast, by_state: dict[State, dict[int, float]]) -> None:
    """Samples of /proc name no waker and no holder, and a quota reads as time in the run queue."""
    asleep_ns, queued_ns = c.excess[State.ASLEEP], c.excess[State.RUNNABLE]
    if asleep_ns > T.NOISE_SHARE * c.lost_ns:
        # The most active threads that it could have awaited stand in for the one that it did.
        others = [tid for tid in c.scope.threads(_family(c)) if tid not in c.slow.tids]
        held_up = c.growth_in(others)[[State.RUNNABLE, State.DISK]]
        held_up *= min(asleep_ns / max(held_up.sum(), 1), 1)
        queued_ns += held_up[0]
        by_state[State.DISK][0] = by_state[State.DISK].get(0, 0) + held_up[1]
        by_state[State.ASLEEP][0] -= held_up.sum()
    # Each moment of it stops all the spans in flight.
    counted_ns = c.highest_rise(Signal.THROTTLED)[1] * SECOND * max(c.slow.in_flight, 1)
    # cpu.stat misses a period at each edge.
    stopped_ns = queued_ns if counted_ns > T.DOMINANT_SHARE * queued_ns else counted_ns
    by_state[State.THROTTLED][0] += stopped_ns
    queued_ns -= stopped_ns
    used = Usage.of(c, Use.CPU, lag_ns=COUNTER_LAG_NS)
    used = used.where(lambda rows, side: ~is_in(rows["pid"], side.pids))
    users = used.rise_by_pid()
    used_ns = sum(users.values()) * used.windows[0].length_s
    is_seen = users and used_ns >= min(T.MINOR_SHARE * queued_ns, 2 * T.MIN_EXCESS_NS)
    own = min(c.slow.tids, default=0) if c.slow.overlaps else 0
    by_state[State.RUNNABLE] = shared_out(queued_ns, users if is_seen else {own: 1})


def _family(c: Contrast) -> set[int]:
    """The spans' processes, and those below them, such as a loader's workers."""
    tasks, found = list(filter(None, map(c.scope.task, c.scope.own_pids))), set(c.slow.pids)
    while children := {task.pid for task in tasks if task.parent_pid in found} - found:
        found |= children
    return found
