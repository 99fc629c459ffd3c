"""The job had to find free memory, or read back what was evicted."""

from dataclasses import replace

import numpy as np

from tailcause.diagnosis.case import Case, Suspect
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, Share
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, State, Use
from tailcause.model.units import duration

_LAG_NS = 100 * MS, 250 * MS
_PAGING_PER_STALL = 2  # at most, so that real extra work beside a shortage still shows


def explain(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.MEMORY)
    evidence = [f"{duration(excess_ns)} reclaiming memory or reading evicted pages back"]
    found, who = sign(case), suspect(case)
    evidence += [found] if found else []
    evidence += [f"{who} was allocating against the same limit"] if who else []
    return [Share("memory_pressure", excess_ns, MEASURED if found else LIKELY, evidence, who)]


def with_paging(case: Case, shares: list[Share]) -> list[Share]:
    """Reading evicted pages back also takes CPU time and disk waits, which look like any other."""
    stalls = [share for share in shares if share.cause == "memory_pressure"]
    stalled_ns = sum(share.excess_ns for share in stalls)
    direct_ns = sum(share.excess_ns for share in shares if not share.is_crowding)
    if stalled_ns < 0.1 * direct_ns or not sign(case):
        return shares
    who, settled = suspect(case), []
    for share in shares:
        is_reading = share.cause == "io_pressure" and share.suspect is None
        is_computing = share.is_own_cpu_time and share.cause == "application"
        if is_reading or (is_computing and not share.is_crowding):
            paging_ns = min(share.excess_ns, _PAGING_PER_STALL * stalled_ns)
            where = "waiting for disk" if is_reading else "more on the CPU"
            evidence = [f"{duration(paging_ns)} {where} while pages were read back"]
            settled.append(Share("memory_pressure", paging_ns, LIKELY, evidence, who))
            share = replace(share, excess_ns=share.excess_ns - paging_ns)
        settled.append(share)
    return settled


def _full_cgroups(case: Case) -> dict[str, float]:
    hits = case.rise(Signal.MEMORY_LIMIT_HITS, case.slow.padded(*_LAG_NS))
    return {path: per_s for path, per_s in hits.items() if per_s > 10}


def sign(case: Case) -> str | None:
    """What shows, apart from the ledger, that memory was short."""
    if hits := _full_cgroups(case):
        cgroup = max(hits, key=lambda path: (hits[path], len(path)))
        return f"{cgroup} hit its memory limit {hits[cgroup]:,.0f} more times a second"
    stalled = case.rise(Signal.MEMORY_PRESSURE, case.slow.padded(*_LAG_NS)).get("", 0)
    return f"tasks stalled on memory for {stalled:.0%} more of the time" if stalled > 0.05 else None


def suspect(case: Case) -> Suspect | None:
    """Whoever allocates fastest has to reclaim most often, and starts before the victim does."""
    stalls = case.usage(Use.RECLAIM)
    pids = case.pids(State.MEMORY, State.DISK)
    stalls = stalls[~np.isin(stalls["pid"], pids)]
    rises = case.rise_by_pid(stalls, stalls["count"], case.slow.padded(500 * MS, 0))
    # Whoever lowers a limit reclaims too, but from outside the cgroup.
    if full := _full_cgroups(case):
        paths = [*full, *(task.cgroup for task in map(case.task, pids) if task)]
        below = tuple(f"{path.rstrip('/')}/" for path in paths if path)
        tasks = {pid: task for pid in rises if (task := case.task(pid))}
        rises = {pid: rises[pid] for pid, t in tasks.items() if f"{t.cgroup}/".startswith(below)}
    found = case.suspect(rises)
    return found if found and found.amount >= 10 else None
