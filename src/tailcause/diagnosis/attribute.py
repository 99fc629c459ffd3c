"""The default method: gathers every rule's share of an incident into ranked causes."""

from collections import defaultdict

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes import (
    application,
    collector,
    cpu,
    disk,
    fabric,
    first_use,
    gpu,
    helpers,
    memory,
    network,
    queueing,
    quota,
    steal,
    unexplained,
)
from tailcause.diagnosis.causes.share import MIN_BLAME_NS, MIN_BLAME_SHARE, Share, unknown
from tailcause.model.advice import ADVICE
from tailcause.model.findings import Cause, CauseName
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, State
from tailcause.model.units import duration

_RULES = (
    cpu,
    quota,
    steal,
    network,
    disk,
    memory,
    gpu,
    collector,
    first_use,
    application,
    helpers,
    unexplained,
)
_MIN_SHARE = 0.05

# A cause is ruled out when none of the states that it would show in grew.
_SHOWS_IN: dict[CauseName, tuple[State, ...]] = {
    "cpu_contention": (State.RUNNABLE,),
    "cpu_throttling": (State.THROTTLED,),
    "cpu_steal": (State.STOLEN,),
    "network_contention": (State.NETWORK, State.SOFTIRQ_NET),
    "io_pressure": (State.DISK,),
    "memory_pressure": (State.MEMORY,),
    "gpu_throttling": (State.GPU,),
    "gpu_contention": (State.GPU,),
    "pcie_pressure": (State.GPU,),
}
_UNCLEAR = (State.UNSEEN, State.ASLEEP, State.THREAD)


def attribute(case: Case) -> tuple[list[Cause], list[CauseName]]:
    """The causes, worst first, and what was ruled out."""
    by_cause: dict[CauseName, list[Share]] = defaultdict(list)
    shares = [share for rule in _RULES for share in rule.explain(case)]
    for settle in (memory.with_paging, fabric.with_congestion, queueing.settle):
        shares = settle(case, shares)
    for share in shares:
        by_cause[share.cause].append(share)
    for name in list(by_cause):
        if name != "unknown" and _total_ns(by_cause[name]) < _MIN_SHARE * case.total_ns:
            del by_cause[name]
    rest_ns = case.total_ns - sum(map(_total_ns, by_cause.values()))
    by_cause["unknown"].append(unknown(rest_ns, f"{duration(rest_ns)} in parts too small to tell"))
    causes = [_merge(case, shares) for shares in by_cause.values() if _total_ns(shares) > MS / 20]
    causes.sort(key=lambda cause: -(cause.excess_ms or 0))
    return causes, [
        name for name in _SHOWS_IN if name not in by_cause and _is_ruled_out(case, name)
    ]


def _total_ns(shares: list[Share]) -> float:
    return sum(share.excess_ns for share in shares)


def _merge(case: Case, shares: list[Share]) -> Cause:
    excess_ns = _total_ns(shares)
    shares = sorted(shares, key=lambda share: -share.excess_ns)
    lead, part = shares[0], excess_ns / case.total_ns
    # A small part may be noise in the ledger, however clear its evidence.
    confidence = lead.strength * min(0.5 + part, 1)
    overlaps_loss = any(
        loss.start_ns <= case.slow.end_ns and loss.end_ns >= case.slow.start_ns
        for loss in case.scene.losses
    )
    pid = lead.suspect.task.pid if lead.suspect else None
    blamed_ns = _total_ns([s for s in shares if s.suspect and s.suspect.task.pid == pid])
    is_blamed = blamed_ns >= max(MIN_BLAME_NS, MIN_BLAME_SHARE * case.total_ns)
    evidence = [
        line
        for share in shares
        if share is lead or share.excess_ns > 0.15 * excess_ns
        for line in share.evidence
    ]
    return Cause(
        cause=lead.cause,
        excess_ms=round(excess_ns / MS, 1),
        confidence=round(confidence * (0.7 if overlaps_loss else 1), 2),
        culprit=lead.suspect.culprit if lead.suspect and is_blamed else None,
        evidence=(
            *dict.fromkeys(evidence),
            *(["some events were lost during this incident"] * overlaps_loss),
        ),
        advice=lead.advice or ADVICE[lead.cause],
        gpu_uuid=lead.gpu_uuid,
    )


def _is_ruled_out(case: Case, name: CauseName) -> bool:
    """What was not measured is never ruled out."""
    states = _SHOWS_IN[name]
    if case.excess_ns(*states, *_UNCLEAR) >= _MIN_SHARE * case.total_ns:
        return False
    if name == "network_contention" and case.telemetry.series(Signal.RDMA_TX):
        return case.scene.has_probes and case.excess_ns(State.GPU) < _MIN_SHARE * case.total_ns
    if State.GPU in states:
        return len(case.pieces(State.GPU)[0]) > 0
    if name == "memory_pressure":
        return case.scene.sees("memory reclaim")
    if name == "cpu_contention":
        return "run queues" not in case.telemetry.unobserved
    if name == "cpu_throttling":
        return case.scene.has_probes or bool(case.telemetry.series(Signal.THROTTLED))
    return case.scene.has_probes or name == "io_pressure"
