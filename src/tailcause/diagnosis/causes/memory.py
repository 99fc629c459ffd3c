"""The job had to find free memory, or read back what was evicted."""

import numpy as np

from tailcause.diagnosis.case import Case, Suspect
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, Share
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, State, Use
from tailcause.model.units import duration


def explain(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.MEMORY)
    evidence = [f"{duration(excess_ns)} reclaiming memory or reading evicted pages back"]
    found, who = sign(case), suspect(case)
    evidence += [found] if found else []
    evidence += [f"{who} was allocating against the same limit"] if who else []
    return [Share("memory_pressure", excess_ns, MEASURED if found else LIKELY, evidence, who)]


def sign(case: Case) -> str | None:
    """What shows, apart from the ledger, that memory was short."""
    window = case.slow.padded(100 * MS, 250 * MS)
    hits = case.rise(Signal.MEMORY_LIMIT_HITS, window)
    cgroup = max(hits, key=lambda path: (hits[path], len(path)), default=None)
    if cgroup is not None and hits[cgroup] > 10:
        return f"{cgroup} hit its memory limit {hits[cgroup]:,.0f} more times a second"
    stalled = case.rise(Signal.MEMORY_PRESSURE, window).get("", 0)
    return f"tasks stalled on memory for {stalled:.0%} more of the time" if stalled > 0.05 else None


def suspect(case: Case) -> Suspect | None:
    """Whoever allocates fastest has to reclaim most often, and starts before the victim does."""
    stalls = case.usage(Use.RECLAIM)
    pids = case.pids(State.MEMORY, State.DISK)
    stalls = stalls[~np.isin(stalls["pid"], pids)]
    found = case.suspect(case.rise_by_pid(stalls, stalls["count"], case.slow.padded(500 * MS, 0)))
    return found if found and found.amount >= 10 else None
