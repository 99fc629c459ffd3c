"""Joins the ranks' lanes: who was late, what to ask of them, and who only waited."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tailcause.diagnosis.causes.share import LIKELY
from tailcause.diagnosis.ranks import align, hang, lateness
from tailcause.diagnosis.ranks.lane import Lane
from tailcause.diagnosis.ranks.lateness import Late
from tailcause.diagnosis.ranks.tables import by_design
from tailcause.diagnosis.ranks.why import Question
from tailcause.model import units
from tailcause.model.findings import Cause, Incident, Straggler
from tailcause.model.ranks import RankGrid
from tailcause.model.tables import MS, SECOND, Floats, Ints, Mask, Table

# These delay a rank inside its waits, where only its own node can see them.
_IN_WAITS = ("network_contention", "gpu_throttling", "gpu_contention", "pcie_pressure", "gpu_fault")
_ON_HOST = (
    "cpu_contention",
    "cpu_throttling",
    "cpu_steal",
    "io_pressure",
    "memory_pressure",
    "python_gc",
)
_LEAST_STEPS_LOST = 10  # a shared host stalls any rank now and then
_NOTABLE_OFFSET_NS = 100 * MS


class Job:
    """Arrays have a row for each of `lanes` and a column for each step."""

    def __init__(self, lanes: list[Lane]) -> None:
        reference = max(lanes, key=lambda lane: len(lane.edges_ns))
        matches = [align.match(lane, reference) for lane in lanes]
        self.remarks = _on_clocks(lanes, matches, reference)
        self._apart = [lane for lane, found in zip(lanes, matches, strict=True) if not found]
        self.lanes = [lane for lane, found in zip(lanes, matches, strict=True) if found]
        first = min(int(found.numbers.min()) for found in matches if found)
        self._numbers = [found.numbers - first for found in matches if found]
        own_ns, dur_ns = self._on_grid()
        groups = [lane.rank.group or lane.name for lane in self.lanes]
        self._step_ns = float(np.median(np.diff(reference.edges_ns)))
        self._harm_ns = np.nan_to_num(lateness.median(dur_ns, 0) - self._step_ns)
        late_ns = lateness.behind(own_ns, groups)
        self._held = self._add_delays_in_waits(late_ns)
        hosts = [lane.host for lane in self.lanes]
        # A delay after the collective slows the others only in the next step.
        harm_ns = np.maximum(self._harm_ns, np.r_[self._harm_ns[1:], 0])
        self._late, remarks = lateness.judge(
            late_ns, own_ns, self._step_ns, hosts, harm_ns, _LEAST_STEPS_LOST
        )
        self._groups, self._level_ns = groups, np.nan_to_num(lateness.median(late_ns, 1))
        self._spike_ns = np.nan_to_num(late_ns - self._level_ns[:, None])
        self._hung_ns, self._absent = hang.absent(self.lanes, [int(n[-1]) for n in self._numbers])
        self.remarks += remarks + by_design(own_ns, groups) + self._on_hang()
        ranks = np.array([lane.rank.rank for lane in self.lanes])
        self.grid = RankGrid(ranks, np.arange(late_ns.shape[1]), late_ns / MS)

    def _on_grid(self) -> tuple[Table, Table]:
        shape = len(self.lanes), max(int(numbers.max()) for numbers in self._numbers) + 1
        own_ns, dur_ns = (np.full(shape, np.nan, np.float32) for _ in range(2))
        # All ranks must be measured alike.
        marked = [lane.own_by_marks_ns for lane in self.lanes if lane.own_by_marks_ns is not None]
        owns_ns = marked if len(marked) == len(self.lanes) else [lane.own_ns for lane in self.lanes]
        for row, (lane, numbers) in enumerate(zip(self.lanes, self._numbers, strict=True)):
            is_whole = np.diff(numbers) == 1
            own_ns[row, numbers[1:][is_whole]] = owns_ns[row][is_whole]
            dur_ns[row, numbers[1:][is_whole]] = np.diff(lane.edges_ns)[is_whole]
        return own_ns, dur_ns

    def _steps(self, row: int, incident: Incident) -> slice:
        lane, numbers = self.lanes[row], self._numbers[row]
        edges_ns = [int(t * SECOND) - lane.wall_offset_ns for t in (incident.start, incident.end)]
        first, last = np.searchsorted(lane.edges_ns, np.add(edges_ns, (MS // 10, -MS // 10)))
        return slice(int(numbers[min(first, len(numbers) - 1)]), int(numbers[: last + 1][-1]) + 1)

    def _add_delays_in_waits(self, late_ns: Floats) -> dict[int, list[Cause]]:
        seen = [
            (row, self._steps(row, incident), incident.causes[0])
            for row, lane in enumerate(self.lanes)
            for incident in lane.incidents
            if incident.method == "ledger" and incident.causes[0].cause in _IN_WAITS + _ON_HOST
        ]
        # A rank that spins in its collective seems to work all the time, so no one looks late.
        spike_ns = np.nan_to_num(late_ns - lateness.median(late_ns, 1)[:, None])
        seen = [
            (row, steps, cause)
            for row, steps, cause in seen
            if cause.cause in _IN_WAITS
            or (
                cause.confidence >= LIKELY
                and spike_ns[:, steps].sum(axis=1).max() < 0.4 * (cause.excess_ms or 0) * MS
            )
        ]
        is_hit = np.zeros(late_ns.shape, bool)
        for row, steps, _ in seen:
            is_hit[row, steps] = True
        is_few = is_hit.sum(axis=0) <= len(self.lanes) / 2  # else the fabric is to blame
        held: dict[int, list[Cause]] = {}
        for row, steps, cause in seen:
            if is_few[steps].mean() > 0.5:
                late_ns[row, steps] = np.fmax(late_ns[row, steps], self._harm_ns[steps])
                held.setdefault(row, []).append(cause)
        return held

    def _on_hang(self) -> list[str]:
        if not self._hung_ns:
            return []
        ranks = units.ranks(self.lanes[row].rank.rank for row in self._absent)
        who = (
            f"{ranks} never entered the collective"
            if self._absent
            else "every recorded rank waits alike, so look at the fabric and at unrecorded ranks"
        )
        return [f"The job hung for {units.duration(self._hung_ns)} at its end: {who}."]

    def _held_cause(self, late: Late) -> Cause | None:
        causes = self._held.get(late.row, [])
        is_most = sum(cause.excess_ms or 0 for cause in causes) * MS > late.excess_ns / 2
        return max(causes, key=lambda cause: cause.excess_ms or 0) if is_most else None

    def questions(self) -> dict[int, Question]:
        """By row."""
        is_calm, asked = self._harm_ns < 0.15 * self._step_ns, {}

        def ask(row: int, steps: Mask, excess_ns: float, usual: int | None = None) -> None:
            own: Ints = self._numbers[row][1:]
            usual_rank = None if usual is None else self.lanes[usual].rank
            asked[row] = Question(
                self.lanes[row].rank, steps[own], (is_calm & ~steps)[own], excess_ns, usual_rank
            )

        for late in self._late:
            if self._held_cause(late) is None:
                ask(late.row, late.steps, late.excess_ns, self._usual(late))
        for row in self._absent:
            ask(row, np.zeros(len(is_calm), bool), self._hung_ns)
        return asked

    def _usual(self, late: Late) -> int | None:
        rows = lateness.members(self._groups)[self._groups[late.row]]
        return min(rows, key=lambda row: abs(self._level_ns[row])) if late.is_steady else None

    def stragglers(self, answers: Mapping[int, Cause]) -> tuple[list[Straggler], list[str]]:
        found = []
        for row, sign in self._absent.items():
            stack = self.lanes[row].tail.stack
            evidence = [f"it never entered the collective that the others wait in: {sign}"]
            evidence += [f"Python was in {stack}"] * bool(stack)
            found.append(self._straggler(row, self._hung_ns, answers[row], evidence))
        late = [one for one in self._late if one.row not in self._absent]
        stage = _alike([one for one in late if one.is_steady], answers)
        for one in (one for one in late if one.row not in stage):
            cause = self._held_cause(one) or answers[one.row]
            evidence = [one.evidence]
            evidence += [f"so were the other ranks on {self.lanes[one.row].host}"] * (
                one.scope == "node"
            )
            straggler = self._straggler(one.row, one.excess_ns, cause, evidence)
            found.append(replace(straggler, scope=one.scope))
        ranks = units.ranks(self.lanes[row].rank.rank for row in stage)
        remark = (
            f"In every step, {ranks} do the same extra work, as a pipeline stage would, so none is "
            "blamed. Set TAILCAUSE_GROUP to compare each stage within itself."
        )
        return sorted(found, key=lambda one: -one.excess_ms), [remark] * bool(stage)

    def _straggler(self, row: int, lost_ns: float, cause: Cause, evidence: list[str]) -> Straggler:
        return Straggler(
            rank=self.lanes[row].rank.rank,
            excess_ms=round(lost_ns / MS, 1),
            cause=cause.cause,
            confidence=cause.confidence,
            culprit=cause.culprit,
            host=self.lanes[row].host,
            evidence=tuple(dict.fromkeys((*evidence, *cause.evidence))),
            advice=cause.advice,
        )

    def incidents(self) -> list[Incident]:
        """Every rank's own, with the time that it waited for another marked as `peer`."""
        totals_ns = np.cumsum(np.pad(self._spike_ns, ((0, 0), (1, 0))), axis=1, dtype=float)
        found = [incident for lane in self._apart for incident in lane.incidents]
        for row, lane in enumerate(self.lanes):
            for incident in lane.incidents:
                steps = self._steps(row, incident)
                late_ns = totals_ns[:, steps.stop] - totals_ns[:, max(steps.start - 1, 0)]
                after_ns = incident.end * SECOND - lane.wall_offset_ns - lane.edges_ns[-1]
                if 0 < self._hung_ns / 2 < after_ns:
                    late_ns[list(self._absent)] = 10 * self._hung_ns
                    if row in self._absent or not self._absent:
                        incident = replace(incident, method="hang")
                last, lost_ns = int(late_ns.argmax()), incident.excess_ms * MS
                if late_ns[row] < lost_ns / 2 and late_ns[last] >= 0.4 * lost_ns and last != row:
                    incident = _as_waiting(
                        incident, self.lanes[last], bool(late_ns[row] < lost_ns / 4)
                    )
                found.append(incident)
        return found


def _alike(steady: list[Late], answers: Mapping[int, Cause]) -> set[int]:
    """Several ranks whose own code takes equally longer are taken for a group."""
    own = [o for o in steady if o.row in answers and answers[o.row].cause == "application"]
    levels_ns = [one.excess_ns / one.steps.sum() for one in own]
    is_group = len(own) > 1 and max(levels_ns) < 1.25 * min(levels_ns)
    return {one.row for one in own} if is_group and any(o.scope == "rank" for o in own) else set()


def _as_waiting(incident: Incident, late: Lane, is_all_waiting: bool) -> Incident:
    """A rank that spins in its collective looks busy, but the steps say that it only waited."""
    waiting = ("peer", "unknown", *(["application"] * is_all_waiting))
    waited_ms = sum(c.excess_ms or 0 for c in incident.causes if c.cause in waiting)
    if not waited_ms:
        return incident
    peer = Cause(
        cause="peer",
        excess_ms=round(waited_ms, 1),
        confidence=round(LIKELY * min(0.5 + waited_ms / incident.excess_ms, 1), 2),
        evidence=(f"it waited for rank {late.rank.rank} on {late.host}",),
        advice=f"see why rank {late.rank.rank} was late",
    )
    causes = [peer, *(cause for cause in incident.causes if cause.cause not in waiting)]
    return replace(incident, causes=tuple(sorted(causes, key=lambda c: -(c.excess_ms or 0))))


def _on_clocks(lanes: list[Lane], matches: list[align.Match | None], reference: Lane) -> list[str]:
    pairs = list(zip(lanes, matches, strict=True))
    remarks = []
    if apart := [lane.rank.rank for lane, found in pairs if not found]:
        remarks.append(
            f"The steps of {units.ranks(apart)} do not end with those of rank "
            f"{reference.rank.rank}, so they were not compared."
        )
    others = [(lane, found) for lane, found in pairs if found and lane.host != reference.host]
    lane, worst = max(others, key=lambda pair: abs(pair[1].offset_ns), default=(reference, None))
    if worst and abs(worst.offset_ns) > _NOTABLE_OFFSET_NS:
        remarks.append(
            f"The clock of {lane.host} is {worst.offset_ns / SECOND:+.2f} s from that of "
            f"{reference.host}, and drifts by {worst.drift * 1e6:+.0f} ppm. Steps were matched "
            "without it, but each incident's times are its own host's."
        )
    return remarks
