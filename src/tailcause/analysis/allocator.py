"""The one place where claims become parts. What nobody claims is unknown."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from tailcause.analysis import confidence
from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order, unknown
from tailcause.analysis.losses import Losses
from tailcause.model.causes import CauseName
from tailcause.model.notes import Task
from tailcause.model.sites import Place
from tailcause.model.states import State
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part

# These have claimed their part of a queue already.
_WITH_QUEUE = (Order.AHEAD_OF_QUEUE, Order.BIG_INPUT, Order.PILE_UP)


class _Grant(NamedTuple):
    claim: Claim
    direct_ns: float
    knock_on_ns: float = 0  # that other requests then waited


def allocate(
    losses: Losses,
    claims: Iterable[Claim],
    *,
    has_probes: bool,
    lost_events: bool = False,
    locate: Callable[[Claim], Place | None] = lambda _: None,
    is_interference: Callable[[Claim], bool] = lambda _: False,
) -> list[Part]:
    """Worst first. No part exceeds its claims, but for its share of the queue that it caused."""
    lost_ns, by_cause = losses.ns, defaultdict(list)
    for grant in _grants(losses, claims):
        by_cause[grant.claim.cause].append(grant)
    kept = {
        cause: grants
        for cause, grants in by_cause.items()
        if cause and (cause == "unknown" or _total_ns(grants) >= T.MIN_PART_SHARE * lost_ns)
    }
    rest_ns = max(lost_ns - sum(map(_total_ns, kept.values())), 0)
    kept.setdefault("unknown", []).append(_Grant(unknown(Losses(), Fact("small_parts")), rest_ns))
    parts = []
    for cause, grants in kept.items():
        if _total_ns(grants) >= min(T.MIN_PART_NS, T.MOST_SHARE * lost_ns):
            part = _part(cause, grants, lost_ns, has_probes, lost_events)
            place = locate(max(grants, key=lambda grant: _total_ns([grant])).claim)
            taken_ns = _total_ns([grant for grant in grants if is_interference(grant.claim)])
            parts.append(replace(part, place=place, interference_ns=taken_ns))
    return sorted(parts, key=lambda part: -(part.excess_ns or 0))


def _grants(losses: Losses, claims: Iterable[Claim]) -> list[_Grant]:
    left, grants = dict(losses), []
    for claim in sorted(claims, key=lambda claim: claim.order):
        wanted = {loss: min(left[loss], ns) for loss, ns in claim.losses.items()}
        open_ns = sum(wanted.values())
        if (granted_ns := min(open_ns, claim.most_ns)) > 0:
            for loss, ns in wanted.items():
                left[loss] = max(left[loss] - ns * granted_ns / open_ns, 0)
            grants.append(_Grant(replace(claim, losses=Losses(wanted)), granted_ns))
    piled_up = [grant for grant in grants if grant.claim.order in _WITH_QUEUE]
    knock_on_ns = _total_ns([grant for grant in piled_up if grant.claim.cause is None])
    ratio = knock_on_ns / max(losses.ns - _total_ns(piled_up), 1)
    return [
        _Grant(claim, ns, ns * ratio * (claim.order not in _WITH_QUEUE)) for claim, ns, _ in grants
    ]


def _total_ns(grants: list[_Grant]) -> float:
    return sum(grant.direct_ns + grant.knock_on_ns for grant in grants)


def _part(
    cause: CauseName, grants: list[_Grant], lost_ns: float, has_probes: bool, lost_events: bool
) -> Part:
    grants = sorted(grants, key=lambda grant: -_total_ns([grant]))
    lead, total_ns, facts = grants[0].claim, _total_ns(grants), []
    by_evidence = defaultdict(list)  # a rule may give the same for several claims
    for grant in grants:
        by_evidence[id(grant.claim.facts)].append(grant)
    for same in by_evidence.values():
        if same[0].claim is lead or _total_ns(same) > T.MIN_EVIDENCE_SHARE * total_ns:
            (first, *others), ns = same[0].claim.facts, sum(grant.direct_ns for grant in same)
            facts += [Fact(first.key, **{"ns": ns} | first.values), *others]
    if (knock_on_ns := sum(grant.knock_on_ns for grant in grants)) > T.MIN_PART_SHARE * total_ns:
        facts.append(Fact("pile_up", ns=knock_on_ns))
    basis = lead.basis
    if lost_events:
        facts.append(Fact("events_lost"))
        basis = basis if basis == Basis.NONE else Basis.INFERRED
    kind = EvidenceKind(basis, has_probes, bool(total_ns >= T.DOMINANT_SHARE * lost_ns))
    is_weighty = total_ns >= max(T.MIN_BLAME_NS, T.MIN_BLAME_SHARE * lost_ns)
    culprit = _culprit(grants) if is_weighty else None
    part = Part(cause, total_ns, kind, tuple(facts), culprit, lead.advice, lead.gpu_uuid)
    by_state_ns: Counter[State] = Counter()
    for grant in grants:
        for loss, ns in grant.claim.losses.items():
            by_state_ns.update({loss.state: ns * grant.direct_ns / grant.claim.losses.ns})
    return confidence.measured(replace(part, by_state_ns=dict(by_state_ns)))


def _culprit(grants: list[_Grant]) -> Task | None:
    blamed_ns: Counter[int] = Counter()
    tasks: dict[int, Task] = {}
    for grant in grants:
        if suspect := grant.claim.suspect:
            tasks.setdefault(suspect.task.pid, suspect.task)
            blamed_ns.update({suspect.task.pid: _total_ns([grant])})
    least_ns = T.LEADER_SHARE * _total_ns(grants)
    return next((tasks[pid] for pid, ns in blamed_ns.most_common(1) if ns >= least_ns), None)
