"""The one place where claims become parts. None gets more than it claimed, but for the backlog that
its delay explains, and what nobody claims is unknown."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tailcause.analysis.compare import Claim, Losses, Order, unknown
from tailcause.model import thresholds as T
from tailcause.model.causes import CauseName
from tailcause.model.confidence import is_clear
from tailcause.model.notes import Task
from tailcause.model.tables import MS, Floats
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part

_BACKLOG = (Order.BEHIND_LARGE, Order.BACKLOG, Order.LAST_BACKLOG)
# These have claimed their part of a queue already.
_WITH_QUEUE = (Order.LARGE_INPUT, Order.SURGE, *_BACKLOG)


@dataclass(frozen=True)
class Grant:
    claim: Claim  # with the losses that it got
    backlog_ns: float = 0  # in the queue that formed behind it

    @property
    def ns(self) -> float:
        return self.claim.losses.ns + self.backlog_ns


def granted(losses: Losses, claims: Iterable[Claim]) -> list[Grant]:
    left, grants = dict(losses), []
    for claim in sorted(claims, key=lambda claim: claim.order):
        wanted = Losses({wait: min(left[wait], ns) for wait, ns in claim.losses.items()})
        if (granted_ns := min(wanted.ns, claim.most_ns)) > T.TINY * losses.ns:
            own = wanted.times(granted_ns / wanted.ns)
            left |= {wait: max(left[wait] - ns, 0) for wait, ns in own.items()}
            grants.append(Grant(replace(claim, losses=own)))
    return grants


def with_backlog(grants: list[Grant], held_up_ns: Callable[[Losses, Losses], float]) -> list[Grant]:
    """Moves time in a backlog to the delays that formed it, as far as each can explain it."""
    backlog = Losses()
    for claim in (one.claim for one in grants if one.claim.order in _BACKLOG):
        backlog |= {wait: backlog.get(wait, 0) + ns for wait, ns in claim.losses.items()}
    if not backlog:
        return grants
    most_ns = [
        0 if one.claim.order in _WITH_QUEUE else held_up_ns(backlog, one.claim.losses)
        for one in grants
    ]
    moved_ns = min(sum(most_ns), backlog.ns)
    # Where the delays could explain more than all of it, each counts by its length.
    lengths_ns = [min(ns, one.ns) for one, ns in zip(grants, most_ns, strict=True)]
    given_ns = _shared_out(moved_ns, lengths_ns, most_ns)
    return [
        Grant(replace(one.claim, losses=one.claim.losses.times(1 - moved_ns / backlog.ns)))
        if one.claim.order in _BACKLOG
        else Grant(one.claim, ns)
        for one, ns in zip(grants, given_ns, strict=True)
    ]


def with_standstill(grant: Grant, queued_shares: Floats) -> Grant:
    """A request that queued through a standstill has its thread's states, but was in a backlog."""
    losses = grant.claim.losses
    own = Losses({wait: ns * (1 - queued_shares[wait.state]) for wait, ns in losses.items()})
    if grant.claim.order == Order.FIRST_CALL or own.ns <= T.TINY * losses.ns:
        return grant
    return Grant(replace(grant.claim, losses=own), grant.ns - own.ns)


def _shared_out(total: float, weights: list[float], limits: list[float]) -> list[float]:
    """By weight. What is beyond one's limit goes to the others."""
    found, weight_left = [0.0] * len(weights), sum(weights)
    for at in sorted(range(len(weights)), key=lambda at: limits[at] / max(weights[at], T.TINY)):
        found[at] = min(total * weights[at] / max(weight_left, T.TINY), limits[at])
        total, weight_left = total - found[at], weight_left - weights[at]
    return found


def by_cause(grants: list[Grant], lost_ns: float) -> list[list[Grant]]:
    """Worst first, and so within each. Those that are lost in the noise are unknown."""
    found: dict[CauseName, list[Grant]] = defaultdict(list)
    for grant in sorted(grants, key=lambda grant: -grant.ns):
        found[grant.claim.cause].append(grant)
    kept = {
        cause: own
        for cause, own in found.items()
        if cause == "unknown" or _total_ns(own) >= T.NOISE_SHARE * lost_ns
    }
    rest = Grant(
        unknown(Losses(), Fact("small_parts")), lost_ns - sum(map(_total_ns, kept.values()))
    )
    kept["unknown"] = sorted([*kept.get("unknown", []), rest], key=lambda grant: -grant.ns)
    least_ns = min(MS / 10, 0.5 * lost_ns)  # findings are in tenths of a millisecond
    return sorted(
        (x for x in kept.values() if _total_ns(x) >= least_ns), key=_total_ns, reverse=True
    )


def _total_ns(grants: list[Grant]) -> float:
    return sum(grant.ns for grant in grants)


def part(grants: list[Grant], lost_ns: float, *, has_probes: bool, doubts: list[Fact]) -> Part:
    """Of one cause's grants. With any doubt about the evidence, it is at best inferred."""
    lead, total_ns, facts = grants[0].claim, _total_ns(grants), []
    by_evidence = defaultdict(list)  # a rule may give the same for several claims
    for grant in grants:
        by_evidence[id(grant.claim.facts)].append(grant)
    for same in by_evidence.values():
        if same[0].claim is lead or _total_ns(same) > T.MINOR_SHARE * total_ns:
            first, *others = same[0].claim.facts
            ns = sum(grant.claim.losses.ns or grant.ns for grant in same)
            facts += [Fact(first.key, **{"ns": ns} | first.values), *others]
    backlog_ns = sum(grant.backlog_ns for grant in grants if grant.claim.losses)
    if backlog_ns > T.NOISE_SHARE * total_ns:
        facts.append(Fact("pile_up", ns=backlog_ns))
    basis = Basis.INFERRED if doubts and lead.basis != Basis.NONE else lead.basis
    kind = EvidenceKind(basis, has_probes, is_clear(total_ns, lost_ns))
    # Any process may hold a CPU for a moment.
    is_weighty = total_ns >= max(T.MIN_BLAME_NS, T.MINOR_SHARE * lost_ns)
    culprit = _culprit(grants) if is_weighty else None
    return Part(lead.cause, total_ns, kind, (*facts, *doubts), culprit, lead.advice, lead.gpu_uuid)


def _culprit(grants: list[Grant]) -> Task | None:
    blamed_ns: Counter[int] = Counter()
    tasks: dict[int, Task] = {}
    for grant in grants:
        if suspect := grant.claim.suspect:
            tasks.setdefault(suspect.task.pid, suspect.task)
            blamed_ns.update({suspect.task.pid: grant.ns})
    least_ns = T.LEADER_SHARE * _total_ns(grants)
    return next((tasks[pid] for pid, ns in blamed_ns.most_common(1) if ns >= least_ns), None)
