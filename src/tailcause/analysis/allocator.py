"""The one place where claims become parts. What nobody claims is unknown."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tailcause.analysis import confidence
from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, unknown
from tailcause.analysis.losses import Losses
from tailcause.model.causes import CauseName
from tailcause.model.notes import Task
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part


class _Grant(NamedTuple):
    claim: Claim
    ns: float


def allocate(
    losses: Losses, claims: Iterable[Claim], *, has_probes: bool, lost_events: bool = False
) -> list[Part]:
    """Worst first. No part exceeds its claims, but for its share of the queue that it caused."""
    left, granted = dict(losses), defaultdict(list)
    for claim in sorted(claims, key=lambda claim: claim.order):
        open_ns = sum(left[loss] for loss in claim.losses)
        if (granted_ns := min(open_ns, claim.most_ns)) > 0:
            for loss in claim.losses:
                left[loss] *= 1 - granted_ns / open_ns
            granted[claim.cause].append(_Grant(claim, granted_ns))
    lost_ns, knock_on_ns = losses.ns, _total_ns(granted.pop(None, []))
    scale = lost_ns / max(lost_ns - knock_on_ns, 1)
    kept: dict[CauseName, list[_Grant]] = {
        cause: grants
        for cause, grants in granted.items()
        if cause and (cause == "unknown" or _total_ns(grants) * scale >= T.MIN_PART_SHARE * lost_ns)
    }
    rest_ns = lost_ns / scale - sum(map(_total_ns, kept.values()))
    rest = _Grant(unknown(Losses(), Fact("small_parts")), max(rest_ns, 0))
    kept["unknown"] = [*kept.get("unknown", ()), rest]
    parts = [
        _part(cause, grants, scale, lost_ns, has_probes, lost_events)
        for cause, grants in kept.items()
        if _total_ns(grants) * scale >= min(T.MIN_PART_NS, lost_ns / 2)
    ]
    return sorted(parts, key=lambda part: -(part.excess_ns or 0))


def _total_ns(grants: list[_Grant]) -> float:
    return sum(grant.ns for grant in grants)


def _part(
    cause: CauseName,
    grants: list[_Grant],
    scale: float,
    lost_ns: float,
    has_probes: bool,
    lost_events: bool,
) -> Part:
    grants = sorted(grants, key=lambda grant: -grant.ns)
    lead, direct_ns = grants[0].claim, _total_ns(grants)
    facts = []
    for claim, ns in grants:
        if claim is lead or ns > T.MIN_EVIDENCE_SHARE * direct_ns:
            first, *others = claim.facts
            facts += [Fact(first.key, **{"ns": ns} | first.values), *others]
    if scale > 1 + T.MIN_PART_SHARE:
        facts.append(Fact("pile_up", ns=direct_ns * (scale - 1)))
    basis = lead.basis
    if lost_events:
        facts.append(Fact("events_lost"))
        basis = basis if basis == Basis.NONE else Basis.INFERRED
    kind = EvidenceKind(basis, has_probes, bool(direct_ns * scale >= T.DOMINANT_SHARE * lost_ns))
    culprit = _culprit([_Grant(claim, ns * scale) for claim, ns in grants], lost_ns)
    part = Part(cause, direct_ns * scale, kind, tuple(facts), culprit, lead.advice, lead.gpu_uuid)
    return confidence.measured(part)


def _culprit(grants: list[_Grant], lost_ns: float) -> Task | None:
    blamed_ns: Counter[int] = Counter()
    tasks: dict[int, Task] = {}
    for claim, ns in grants:
        if claim.suspect:
            task = tasks.setdefault(claim.suspect.task.pid, claim.suspect.task)
            blamed_ns.update({task.pid: ns})
    least_ns = max(T.MIN_BLAME_NS, T.MIN_BLAME_SHARE * lost_ns, T.LEADER_SHARE * _total_ns(grants))
    return next((tasks[pid] for pid, ns in blamed_ns.most_common(1) if ns >= least_ns), None)
