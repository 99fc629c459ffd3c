"""Joins the ranks' summaries: who was late, what to ask of them, and who only waited."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Literal

import numpy as np

from tailcause.analysis.limits import MAX_TIMED_RANKS
from tailcause.analysis.ranks import align, grid, hang, lateness
from tailcause.analysis.ranks.lateness import Late
from tailcause.analysis.ranks.questions import Answer, Question
from tailcause.analysis.ranks.summary import RankSummary
from tailcause.model import thresholds as T
from tailcause.model.causes import CAUSES
from tailcause.model.confidence import is_clear
from tailcause.model.ranks import RankGrid
from tailcause.model.result import Result
from tailcause.model.states import State
from tailcause.model.tables import MS, Floats, Ints, Mask, Table
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, LateRank, Part, Slowdown

_LEAST_STEPS_LOST = 10  # a shared host stalls any rank now and then
_STEP_EDGE_NS = MS // 10  # keeps an incident's edges inside its own steps
# These delay a rank inside its waits, where only its own node can see them.
_IN_WAITS = ("gpu_fault", *(name for name, entry in CAUSES.items() if State.GPU in entry.states))
_ON_HOST = ("python_gc", *(name for name, entry in CAUSES.items() if entry.states))


class Ranks:
    """`_late_ns` has a row for each rank whose steps match the others', with a value a step."""

    def __init__(self, ranks: list[RankSummary]) -> None:
        reference = max(ranks, key=lambda one: one.times.edges)
        self._step_ns = float(np.median(np.diff(reference.times.edges_ns())))
        matches = list(zip(ranks, align.matches(ranks, reference), strict=True))
        self._remarks = align.remarks(matches, reference)
        self._apart = [one for one, found in matches if not found]
        self._ranks = ranks = [one for one, found in matches if found]
        self._matches = [found for _, found in matches if found]
        self._first = min(int(found.steps[0]) for found in self._matches)
        last_steps = [int(found.steps[-1]) - self._first for found in self._matches]
        self._incidents: list[tuple[int, range, Slowdown]] = []  # with their ranks' rows and steps
        own_ns, dur_ns = self._on_grid(max(last_steps) + 1)
        self._groups = [one.rank.group or one.name for one in ranks]
        self._harm_ns = np.nan_to_num(dur_ns - self._step_ns)
        usual_ns, by_design = grid.step_medians(own_ns), lateness.by_design(own_ns, self._groups)
        lateness.subtract_usual(own_ns, self._groups)
        self._late_ns = own_ns
        self._add_delays_on_gpus()
        self._held = self._add_delays_in_waits()
        # A delay after the collective slows the others only in the next step.
        harm_ns = np.maximum(self._harm_ns, np.r_[self._harm_ns[1:], 0])
        hosts = [one.host for one in ranks]
        self._late, remarks = lateness.judge(
            self._late_ns, usual_ns, self._step_ns, hosts, harm_ns, _LEAST_STEPS_LOST
        )
        self._remarks += remarks + by_design
        self._level_ns = grid.levels(self._late_ns)
        self._hung_ns, self._absent = hang.absent(ranks, last_steps)

    def _numbers(self, row: int) -> Ints:
        return self._matches[row].numbers() - self._first

    def _on_grid(self, steps: int) -> tuple[list[Floats], Floats]:
        """Each rank's own time, and how long each step took. All ranks wait for it alike."""
        # All ranks must be measured alike.
        by_marks = all(one.times.has_marks for one in self._ranks)
        if any(one.waits_for_gpu for one in self._ranks):
            # On a GPU a collective returns once it is queued, and the wait comes after its mark.
            by_marks &= any(one.times.has_long_marks for one in self._ranks)
        own_ns, dur_ns = list[Floats](), list[Floats]()

        for row, one in enumerate(self._ranks):
            numbers, edges_ns = self._numbers(row), one.times.edges_ns()
            self._incidents += [(row, _steps(x, edges_ns, numbers), x) for x in one.slowdowns]
            own_ns.append(_placed(one.times.take_own_ns(by_marks=by_marks), numbers, steps))
            if row % (len(self._ranks) // MAX_TIMED_RANKS + 1) == 0:
                dur_ns.append(_placed(np.diff(edges_ns), numbers, steps))
        return own_ns, grid.step_medians(dur_ns)

    def _add_delays_on_gpus(self) -> None:
        """The last rank to have its gradients spends least time in the collectives after them.
        A collective earlier in the step hides that, and then the host's time still tells."""
        if not all(one.times.has_gpu_times for one in self._ranks):
            return
        on_gpu_ns = [
            _placed(one.times.on_gpu_ns(), self._numbers(row), len(self._harm_ns))
            for row, one in enumerate(self._ranks)
        ]
        lateness.subtract_usual(on_gpu_ns, self._groups)
        for late_ns, later_ns in zip(self._late_ns, on_gpu_ns, strict=True):
            np.fmax(late_ns, later_ns, out=late_ns)

    def _add_delays_in_waits(self) -> dict[int, list[Answer]]:
        suspects = [
            (row, steps, Answer(found.parts[0], found.states))
            for row, steps, found in self._incidents
            if found.method == "ledger" and found.parts[0].cause in _IN_WAITS + _ON_HOST
        ]
        if not suspects:
            return {}
        worst = grid.worst(self._late_ns, grid.levels(self._late_ns), [x for _, x, _ in suspects])

        def is_hidden(part: Part, steps: range) -> bool:
            # A rank that spins in its collective seems to work all the time, so no one looks late.
            is_sure = part.kind.basis in (Basis.CONFIRMED, Basis.MEASURED)
            is_unseen = worst[steps][1] < T.LEADER_SHARE * (part.excess_ns or 0)
            return part.cause in _IN_WAITS or (part.cause in _ON_HOST and is_sure and is_unseen)

        seen = [
            (n, slice(x.start, x.stop), why) for n, x, why in suspects if is_hidden(why.part, x)
        ]
        hits = np.zeros(len(self._harm_ns))
        for _, own in groupby(seen, lambda one: one[0]):
            hits[np.r_[tuple(steps for _, steps, _ in own)]] += 1
        is_few = hits <= 0.5 * len(self._ranks)  # else the fabric is to blame
        held: dict[int, list[Answer]] = {}
        for row, steps, why in seen:
            if is_few[steps].mean() > 0.5:
                self._late_ns[row][steps] = np.fmax(self._late_ns[row][steps], self._harm_ns[steps])
                held.setdefault(row, []).append(why)
        return held

    def _held_answer(self, late: Late) -> Answer | None:
        found = self._held.get(late.row, [])
        is_most = sum(one.part.excess_ns or 0 for one in found) > 0.5 * late.excess_ns
        return max(found, key=lambda one: one.part.excess_ns or 0) if is_most else None

    def questions(self) -> Iterator[Question]:
        is_calm = self._harm_ns < T.MINOR_SHARE * self._step_ns
        usual_rows = {
            group: min(peers, key=lambda one: abs(self._level_ns[one]))
            for group, peers in lateness.members(self._groups).items()
        }

        def ask(row: int, steps: Mask, excess_ns: float, is_steady: bool = False) -> Question:
            own, usual = self._numbers(row)[1:], self._ranks[usual_rows[self._groups[row]]].job
            masks = steps[own], (is_calm & ~steps)[own]
            return Question(
                row, self._ranks[row].job, *masks, excess_ns, usual if is_steady else None
            )

        for late in self._late:
            if self._held_answer(late) is None and late.row not in self._absent:
                yield ask(late.row, late.steps, late.excess_ns, late.is_steady)
        yield from (ask(row, np.zeros(len(is_calm), bool), self._hung_ns) for row in self._absent)

    def result(self, answers: Mapping[int, Answer]) -> Result:
        """To be asked once, as it takes the grid."""
        numbers = np.array([one.rank.rank for one in self._ranks])
        result = Result(slowdowns=self._slowdowns(), remarks=self._remarks)
        result.grid = RankGrid(numbers, self._own_steps(), self._late_ns)
        for row_ns in self._late_ns:
            row_ns /= MS

        def name(
            row: int, excess_ns: float, why: Answer, *facts: Fact, is_node: bool = False
        ) -> None:
            one, part = self._ranks[row], replace(why.part, facts=(*facts, *why.part.facts))
            scope: Literal["rank", "node"] = "node" if is_node else "rank"
            result.late_ranks.append(
                LateRank(one.rank.rank, one.host, excess_ns, part, scope, why.states)
            )

        for row, sign in self._absent.items():
            facts = [Fact("absent", sign=sign)]
            if stack := self._ranks[row].ending.stack:
                facts.append(Fact("stack", stack=stack))
            name(row, self._hung_ns, answers[row], *facts)
        late = [one for one in self._late if one.row not in self._absent]
        stage = _alike([one for one in late if one.is_steady], answers)
        by_design = set(stage)
        for one in (one for one in late if one.row not in by_design):
            facts, why = [one.fact], self._held_answer(one) or answers[one.row]
            if one.is_node:
                facts.append(Fact("whole_node", host=self._ranks[one.row].host))
            name(one.row, one.excess_ns, why, *facts, is_node=one.is_node)
        if self._hung_ns:
            absent = numbers[list(self._absent)].tolist()
            remark = Fact("hung_on" if absent else "hung", ns=self._hung_ns, ranks=absent)
            result.remarks.append(remark)
            result.hangs.append(hang.told_by(remark, self._ranks, absent, self._hung_ns))
        if stage:
            result.remarks.append(Fact("stage", ranks=numbers[stage].tolist()))
        return result

    def _own_steps(self) -> Ints:
        """The job's own number for each column, where it has one."""
        known = (
            one.first_step - int(self._numbers(row)[0])
            for row, one in enumerate(self._ranks)
            if one.first_step is not None
        )
        return np.arange(len(self._harm_ns)) + next(known, 0)

    def _slowdowns(self) -> list[Slowdown]:
        """Every rank's own, with the time that it waited for another marked as `peer`."""
        slowdowns = [found for one in self._apart for found in one.slowdowns]
        periods = [range(max(steps.start - 1, 0), steps.stop) for _, steps, _ in self._incidents]
        worst = grid.worst(self._late_ns, self._level_ns, periods)
        for (row, _, found), steps in zip(self._incidents, periods, strict=True):
            (last, worst_ns), lost_ns = worst[steps], found.excess_ns
            spikes_ns = self._late_ns[row][steps.start : steps.stop] - self._level_ns[row]
            own_ns = np.nansum(spikes_ns, dtype=float)
            if 0 < 0.5 * self._hung_ns < found.end_ns - self._ranks[row].times.last_ns:
                if self._absent:
                    last, worst_ns = min(self._absent), np.inf
                    own_ns = np.inf if row in self._absent else own_ns
                if row in self._absent or not self._absent:
                    found = replace(found, method="hang")
            is_late = own_ns >= 0.5 * lost_ns or last == row
            if not is_late and worst_ns >= T.LEADER_SHARE * lost_ns:
                only_waited = bool(own_ns < T.NOTABLE_SHARE * lost_ns)
                found = _as_waiting(found, self._ranks[last], only_waited)
            slowdowns.append(found)
        return slowdowns


def _placed(values_ns: Table, numbers: Ints, steps: int) -> Table:
    found, is_whole = np.full(steps, np.nan, np.float32), np.diff(numbers) == 1
    found[numbers[1:][is_whole]] = values_ns[is_whole]
    return found


def _steps(found: Slowdown, edges_ns: Ints, numbers: Ints) -> range:
    inside_ns = [found.start_ns + _STEP_EDGE_NS, found.end_ns - _STEP_EDGE_NS]
    first, last = np.searchsorted(edges_ns, inside_ns)
    return range(int(numbers[min(first, len(numbers) - 1)]), int(numbers[: last + 1][-1]) + 1)


def _alike(steady: list[Late], answers: Mapping[int, Answer]) -> list[int]:
    """Several ranks whose own code takes equally longer are taken for a group."""
    own = [o for o in steady if o.row in answers and answers[o.row].part.cause == "application"]
    levels_ns = [one.excess_ns / one.steps.sum() for one in own]
    is_group = len(own) > 1 and max(levels_ns) < (1 + T.NOTABLE_SHARE) * min(levels_ns)
    return [one.row for one in own] if is_group and not all(one.is_node for one in own) else []


def _as_waiting(found: Slowdown, late: RankSummary, only_waited: bool) -> Slowdown:
    """A rank that spins in its collective looks busy, but the steps say that it only waited."""
    waiting = ("peer", "unknown", "application") if only_waited else ("peer", "unknown")
    if not (waited_ns := sum(p.excess_ns or 0 for p in found.parts if p.cause in waiting)):
        return found
    kind = EvidenceKind(Basis.MEASURED, late.has_probes, is_clear(waited_ns, found.excess_ns))
    fact, advice = (
        Fact(key, rank=late.rank.rank, host=late.host) for key in ("rank_wait", "try_rank")
    )
    peer = Part("peer", waited_ns, kind, (fact,), advice=advice)
    parts = [peer, *(part for part in found.parts if part.cause not in waiting)]
    return replace(found, parts=tuple(sorted(parts, key=lambda part: -(part.excess_ns or 0))))
