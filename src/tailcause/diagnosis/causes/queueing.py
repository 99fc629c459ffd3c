"""Requests waited behind others. That is the cause only if serving each did not get slower."""

from dataclasses import replace

import numpy as np

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, MIN_BLAME_NS, PLAUSIBLE, Share
from tailcause.model.tables import MS, SECOND, State
from tailcause.model.units import duration

_SURGE = 1.5
_SLOWER = 0.2  # of the usual time to serve a request


def settle(case: Case, shares: list[Share]) -> list[Share]:
    """Gives the time that requests spent behind each other to whatever made them pile up."""
    queued_ns = case.excess_ns(State.QUEUED)
    crowding = [share for share in shares if share.is_crowding]
    slower = [share for share in shares if not share.is_crowding]
    behind_ns = queued_ns + _total_ns(crowding)
    if surge := _surge(case):
        # On one thread, an event loop say, the other requests' work reads as this one's own.
        others = [s for s in slower if s.cause != "application" and not _is_own_cpu_use(case, s)]
        behind_ns += _total_ns(slower) - _total_ns(others)
        if (
            _total_ns(others) < _SLOWER * _usual_service_ns(case)
            or _total_ns(others) < behind_ns / 10
        ):
            evidence = [f"{duration(behind_ns)} behind other requests", surge]
            return [
                *others,
                Share("queueing", behind_ns, MEASURED if queued_ns else LIKELY, evidence),
            ]
        behind_ns = queued_ns + _total_ns(crowding)
    if not behind_ns:
        return shares
    weighty_ns = sum(share.excess_ns * _weight(case, share) for share in slower)
    if weighty_ns > _SLOWER * _usual_service_ns(case):
        return [_with_pile_up(share, behind_ns / _total_ns(slower)) for share in slower]
    locks = [share for share in crowding if share.cause == "lock_contention"]
    behind_ns -= _total_ns(locks)
    evidence = [
        f"{duration(behind_ns)} behind other requests, while each took about as long to serve"
    ]
    return [*slower, *locks, Share("queueing", behind_ns, (LIKELY + PLAUSIBLE) / 2, evidence)]


def _total_ns(shares: list[Share]) -> float:
    return sum(share.excess_ns for share in shares)


def _is_own_cpu_use(case: Case, share: Share) -> bool:
    holder = share.suspect.task.pid if share.suspect else None
    return share.cause == "cpu_contention" and holder in case.span_pids


def _weight(case: Case, share: Share) -> float:
    """The job's own work varies by itself, and any burst makes its threads compete."""
    if _is_own_cpu_use(case, share):
        return 0.3
    return 1 if share.cause in ("application", "unknown") else 2


def _usual_service_ns(case: Case) -> float:
    pieces = case.normal_pieces
    return float(pieces["dur_ns"][pieces["state"] != State.QUEUED].sum())


def _with_pile_up(share: Share, ratio: float) -> Share:
    added_ns = share.excess_ns * ratio
    evidence = [f"other requests then waited {duration(added_ns)} behind these"] * (ratio > 0.05)
    # A queue can blow up any passer-by's moment on the CPU.
    is_slight = share.cause == "cpu_contention" and share.excess_ns < MIN_BLAME_NS
    suspect = None if is_slight else share.suspect
    return replace(
        share,
        suspect=suspect,
        excess_ns=share.excess_ns + added_ns,
        evidence=share.evidence + evidence,
    )


def _surge(case: Case) -> str | None:
    """Says so if requests both came faster and overlapped more than usual."""
    normal_ns = (case.normal_spans["end_ns"] - case.normal_spans["start_ns"]).sum()
    in_flight, usual_in_flight = (
        case.slow_ns / SECOND / case.slow.length_s,
        normal_ns / SECOND / case.normal.length_s,
    )
    if in_flight < _SURGE * usual_in_flight:
        return None
    starts_ns = np.sort(case.all_spans["start_ns"])
    gaps_ns = np.diff(starts_ns)[
        np.searchsorted(starts_ns, case.normal_spans["start_ns"]).clip(0, len(starts_ns) - 2)
    ]
    usual_per_s = SECOND / max(float(gaps_ns.mean()), 1)
    # Over the stretches in which requests were slow: between bursts the rate falls back.
    window = case.slow.padded(10 * MS, 10 * MS)
    count = window.count(starts_ns)
    expected = usual_per_s * window.length_s
    if count < max(_SURGE * expected, expected + 3 * np.sqrt(expected)):
        return None
    return (
        f"{count / window.length_s:.0f} requests a second came (normally {usual_per_s:.0f}), "
        f"and {in_flight:.1f} were in flight (normally {usual_in_flight:.1f})"
    )
