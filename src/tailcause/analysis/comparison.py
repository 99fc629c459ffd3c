"""These spans against those. The two may be of different recordings, and neither is rewritten."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from functools import cached_property

import numpy as np

from tailcause.analysis import gpu_phases, sizes
from tailcause.analysis import thresholds as T
from tailcause.analysis.growth import Growth
from tailcause.analysis.sampled import Focus, Sampled, Seen
from tailcause.analysis.series import Series, requests
from tailcause.analysis.side import Side
from tailcause.analysis.timelines.pieces import by_state
from tailcause.analysis.window import Window
from tailcause.model.notes import Task
from tailcause.model.signals import Signal
from tailcause.model.sites import Stack
from tailcause.model.states import OWN_DOING, State
from tailcause.model.tables import Floats, is_in, sums
from tailcause.model.verdicts import Suspect


class Comparison:
    """The slow side's pieces less the reference's are the latency lost.

    `expected_ns` is what each slow span should have taken; by default, what the reference's did.
    `lost_ns` is for a loss that the durations do not show.
    """

    def __init__(
        self,
        slow: Series,
        reference: Series,
        expected_ns: Floats | None = None,
        lost_ns: float | None = None,
        *,
        counts_slow_core: bool = False,
    ) -> None:
        self.expected_ns = expected(slow, reference) if expected_ns is None else expected_ns
        counts = requests(slow.spans).astype(float)
        if reference.job.is_summed(reference.spans).all():  # then all would seem to have grown
            slow = slow.without_threads()
        weights = _like(slow, reference)
        weights *= self.expected_ns @ counts / max(weights @ reference.dur_ns, T.TINY)
        self.is_one_job = slow.job is reference.job
        self.slow, self.reference = (
            Side.of((slow, counts), (reference, weights))
            if self.is_one_job
            else Side.of((slow, counts)) + Side.of((reference, weights))
        )
        if self.slow.is_gpu_timed:
            gpu_phases.discount_overlap(self.slow, self.reference)
        self.scope = self.slow.scope
        self._sampled: dict[Focus, tuple[Sampled, Sampled]] = {}
        self.observed = self.scope.observed(self.slow.window)
        self._slowed_ns = sum(
            sign * float(side.series.slowed_ns @ side.weights)
            for sign, side in ((1, self.slow), (-1, self.reference))
            if side.series.slowed_ns is not None
        )
        self._slow_core_ns = max(self._slowed_ns, 0) * counts_slow_core
        lost_ns = lost_ns or float((slow.dur_ns - self.expected_ns) @ counts)
        self.lost_ns = lost_ns + self._slow_core_ns

    @cached_property
    def excess(self) -> Floats:
        """The latency lost, by state."""

        def growth(is_followed: bool) -> Floats:
            slow, usual = (
                by_state(side.pieces.compress((side.pieces["hops"] > 0) == is_followed))
                for side in (self.slow, self.reference)
            )
            return slow - usual

        # A prefetch queue hides a helper's usual work until it falls behind. That work is not to
        # blame: only what grew in the helper's own ledger is.
        helping = self.slow.pieces.compress(self.slow.pieces["hops"] > 0)
        waited_ns = sums(helping["tid"], helping["dur_ns"])
        helpers = sorted(waited_ns, key=lambda tid: -waited_ns[tid])
        # All that a process does is new if it was started for these spans, as there may be many.
        tasks = filter(None, map(self.scope.task, helpers[T.MAX_THREADS :]))
        new = [task.tid for task in tasks if task.started_ns > self.slow.window.start_ns]
        in_new = by_state(helping.compress(is_in(helping["tid"], new)))
        followed = np.minimum(growth(True), self.growth_in(helpers) + in_new)
        followed[State.HELPER] = followed[list(OWN_DOING)].sum()
        followed[list(OWN_DOING)] = 0
        grown = growth(False) + followed
        grown[State.RUNNING] -= self._slowed_ns
        grown[State.SLOW_CORE] = self._slow_core_ns
        grown = np.maximum(grown, 0)
        grown[State.UNSEEN] += not grown.any()
        # What shrank offsets what grew, so that the parts add up to the latency lost.
        return np.asarray(grown * self.lost_ns / grown.sum())

    def excess_ns(self, *states: State) -> float:
        return float(self.excess[list(states)].sum())

    def growth_in(self, tids: list[int]) -> Floats:
        """By state, how much more time the first of these threads spent in it during the spans."""
        tids = tids[: T.MAX_THREADS]
        usual = self.reference.time_of(self.counterparts(tids))
        return np.maximum(self.slow.time_of(tids) - usual, 0)

    def counterparts(self, tids: list[int]) -> list[int]:
        """The threads that do on the reference side what these do on the slow one."""
        if self.is_one_job:
            return tids
        roles, scope = Counter(self.slow.role("thread", tid) for tid in tids), self.reference.scope
        theirs = scope.threads(scope.own_pids | self.pids(self.reference, *State))
        by_role = defaultdict(list)
        for tid in theirs:
            by_role[self.reference.role("thread", tid)].append(tid)
        return [tid for role, count in roles.items() for tid in by_role[role][:count]]

    def grown(
        self, slow: Mapping[int, float], usual: Mapping[int, float], kind: str = "thread"
    ) -> dict[int, float]:
        """What rose, by the slow side's keys. Two recordings' keys are matched by their roles."""

        def by_role(side: Side, amounts: Mapping[int, float]) -> dict[Hashable, dict[int, float]]:
            found: dict[Hashable, dict[int, float]] = defaultdict(dict)
            for key, amount in amounts.items():
                found[key if self.is_one_job else side.role(kind, key)][key] = amount
            return found

        before, risen = by_role(self.reference, usual), dict[int, float]()
        for role, amounts in by_role(self.slow, slow).items():
            share = 1 - sum(before[role].values()) / max(sum(amounts.values()), T.TINY)
            risen |= {key: share * n for key, n in amounts.items() if share > 0 and n > 0}
        return risen

    def excess_by(self, state: State, column: str, kind: str = "thread") -> dict[int, float]:
        """A state's excess, split by its pieces' `who`, `what` or `tid`."""
        if not self.excess[state]:
            return {}
        slow, usual = (
            sums((rows := side.in_state(state))[column], rows["dur_ns"])
            for side in (self.slow, self.reference)
        )
        return scaled(self.grown(slow, usual, kind) or {0: 1}, self.excess_ns(state))

    def pids(self, side: Side, *states: State) -> set[int]:
        """The processes that ran a side's spans, or whose time in these states is part of them."""
        sides = (self.slow, self.reference) if self.is_one_job else (side,)
        tids = [
            tid for one in sides for state in states for tid in one.tids_by_state.get(state, ())
        ]
        return side.pids | side.scope.pids_of(tids)

    def levels(
        self, signal: Signal, window: Window, bits: int = 0
    ) -> dict[str, tuple[float, float | None]]:
        """Each resource's mean, and its usual one. With `bits`, how often any of them is set."""

        def means(side: Side, within: Window) -> dict[str, float]:
            found = {
                name: within.mean(rows, bits) for name, rows in side.scope.series(signal).items()
            }
            return {name: level for name, level in found.items() if level is not None}

        usual = means(self.reference, self.reference.window)
        other = float(np.mean(list(usual.values()))) if usual and not self.is_one_job else None
        return {name: (x, usual.get(name, other)) for name, x in means(self.slow, window).items()}

    def highest_rise(self, signal: Signal) -> tuple[str, float]:
        """The resource whose counter rose most, and by how much in all."""
        window = self.slow.window.padded(T.COUNTER_LAG_NS, T.COUNTER_LAG_NS)
        levels = self.levels(signal, window).items()
        rises = [((slow - (usual or 0)) * window.length_s, name) for name, (slow, usual) in levels]
        amount, name = max(rises, default=(0, ""))
        return name, max(amount, 0)

    def suspects(self, amounts: Mapping[int, float]) -> list[tuple[Suspect, Collection[int]]]:
        """Those behind amounts given by thread or process, each with its keys, largest first.
        Workers of one name count together."""
        kin: dict[Hashable, dict[int, Task]] = defaultdict(dict)
        for key in amounts:
            if task := self.scope.task(key):
                # A short-lived one of the job's may have gone before its cgroup was read.
                cgroup = None if task.is_target else task.cgroup
                kin[task.process_comm, cgroup, task.is_target][key] = task
        found: list[tuple[Suspect, Collection[int]]] = []
        for tasks in kin.values():
            by_pid: Counter[int] = Counter()
            for key, task in tasks.items():
                by_pid.update({task.pid: amounts[key]})
            lead = tasks[max(tasks, key=lambda key: (by_pid[tasks[key].pid], amounts[key]))]
            count = sum(n > T.MAIN_CPU_SHARE * by_pid[lead.pid] for n in by_pid.values())
            found.append((Suspect(lead, by_pid.total(), count), tasks.keys()))
        return sorted(found, key=lambda one: -one[0].amount)

    def suspect(self, amounts: Mapping[int, float]) -> Suspect | None:
        """None if no one stands out."""
        least = T.LEADER_SHARE * sum(amounts.values())
        return next((one for one, _ in self.suspects(amounts) if one.amount >= least), None)

    def sampled(self, focus: Focus) -> tuple[Sampled, Sampled]:
        if focus not in self._sampled:
            # With no counterpart, the reference has no such time.
            tids = tuple(self.counterparts(list(focus.tids)) or focus.tids)
            usual = Sampled(self.reference, focus._replace(tids=tids))
            self._sampled[focus] = Sampled(self.slow, focus), usual
        return self._sampled[focus]

    def samples(self, focus: Focus) -> Growth[Seen]:
        slow, usual = self.sampled(focus)
        return Growth(
            slow.samples, usual.samples, 0 if self.reference.scope.has_sites else usual.ns
        )

    def stacks(self, focus: Focus) -> Growth[Stack | None]:
        slow, usual = self.sampled(focus)
        if not focus.is_running and slow.is_mixed:
            # A stack may be from any state of its slice, so only what grew overall tells.
            others = (x for x in State if x not in (*focus.states, State.QUEUED))
            states = (*focus.states, *others) if focus.state is None else focus.states
            grown_ns = slow.ns - usual.ns
            slow, usual = self.sampled(focus._replace(states=states, state=None))
            if grown_ns < T.MOST_SHARE * (slow.ns - usual.ns):
                return Growth({}, {})
        return Growth(slow.stacks, usual.stacks, 0 if usual.stacks else usual.ns)


def expected(slow: Series, reference: Series) -> Floats:
    curve = sizes.SizeCurve(
        reference.spans["size"], reference.dur_ns, np.ones(len(reference), bool)
    )
    return curve.expected_ns(slow.spans["size"])


def scaled(amounts: Mapping[int, float], total: float) -> dict[int, float]:
    whole = max(sum(amounts.values()), T.TINY)
    return {key: amount * total / whole for key, amount in amounts.items()}


def _like(slow: Series, reference: Series) -> Floats:
    """Weights that give the reference the slow spans' mix of sizes."""
    wanted, held = np.split(
        sizes.classes(np.r_[slow.spans["size"], reference.spans["size"]]), [len(slow)]
    )
    demand = np.bincount(wanted, minlength=int(held.max()) + 1) + T.UNMATCHED_WEIGHT_SPANS
    return np.asarray(demand[held] / np.bincount(held)[held])
