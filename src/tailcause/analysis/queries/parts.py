"""Labels a breakdown's rows with the parts of a profile or a budget, and finds each one's site."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.compare import Claim, Contrast, Focus, View, load, sites
from tailcause.analysis.compare.losses import Losses, losses
from tailcause.model import thresholds as T
from tailcause.model.rows import is_in, lengths_ns, sums
from tailcause.model.sites import GIL, Place
from tailcause.model.states import State
from tailcause.model.tables import Activity, Call, Ints, Mask, Table
from tailcause.model.verdicts import Basis, Fact

LOADER = "input_pipeline"
_BY_STATE = {
    State.RUNNING: "cpu",
    State.HOST: "cpu",
    State.IMPORT: "cold_start",
    State.GC: "python_gc",
    State.GPU: "gpu",
    State.DISK: "disk",
    State.NETWORK: "network",
    State.SOFTIRQ_NET: "network",
    State.TIMER: "sleep",
    State.RUNNABLE: "cpu_contention",
    State.SOFTIRQ_OTHER: "cpu_contention",
    State.THROTTLED: "cpu_throttling",
    State.STOLEN: "cpu_steal",
    State.MEMORY: "memory_pressure",
    State.STOPPED: "paused",
    State.QUEUED: "queueing",
}
_BY_RULE = (LOADER, "lock_contention", "peer")  # for the waits that may be any of these
PARTS = [*dict.fromkeys(_BY_STATE.values()), *_BY_RULE, "unknown"]
_NOWHERE = ("queueing", "unknown", "cpu_contention", "cpu_throttling", "cpu_steal", "paused")


class Claimed(NamedTuple):
    """What the rules make of all of some spans' time."""

    claims: list[Claim]
    lost: Losses

    @staticmethod
    def of(c: Contrast) -> "Claimed":
        lost = losses(c)
        return Claimed([grant.claim for grant in verdict.grants(c, lost)], lost)

    def advice(self, c: Contrast, part: str) -> Fact | None:
        if part in ("network", "peer") and c.slow.series.job.id.rank is not None:
            return Fact("try_slowest_rank")
        if part != "queueing":
            own = (claim for claim in self.claims if claim.cause == part)
            largest = max(own, key=lambda claim: claim.losses.ns, default=None)
            return largest.advice if largest else None
        queued = self.lost.of(State.QUEUED)
        largest = max(self.claims, key=lambda x: x.losses.of(State.QUEUED).ns, default=None)
        if largest and largest.advice and largest.advice.key != "try_finding_limit":
            return largest.advice
        # Nothing was full, so the queue may have formed behind a stall.
        for claim in sorted(self.claims, key=lambda claim: -claim.losses.ns):
            is_stall = claim.advice and claim.cause not in ("queueing", "application", "unknown")
            if is_stall and load.held_up_ns(c, queued, claim.losses) > 0.5 * queued.ns:
                return claim.advice
        return largest.advice if largest else None


def labelled(c: Contrast, rows: Table, known: Claimed | None = None) -> Ints:
    """Each row's place in PARTS, were it not for a loader's hook."""
    numbers = np.array([PARTS.index(_BY_STATE.get(state, "unknown")) for state in State])
    found = numbers[np.where(rows["hops"], rows["thread_state"], rows["state"])]
    claims, lost = known or Claimed.of(c)
    for claim in claims:
        if claim.cause not in _BY_RULE or claim.basis == Basis.INFERRED:
            continue
        for wait, ns in claim.losses.of(State.HELPER, State.ASLEEP, State.TIMER).items():
            is_it = (rows["state"] == wait.state) & (rows["activity"] == wait.activity)
            if wait.holder:
                is_it &= rows["holder"] == wait.holder
            if ns > 0.5 * lost[wait]:
                found[is_it] = PARTS.index(claim.cause)
    if any(claim.place and claim.place.object == GIL for claim in claims):
        found[_for_gil(rows)] = PARTS.index("lock_contention")
    return np.asarray(found)


def _for_gil(rows: Table) -> Mask:
    """Only a wait of 5 ms is known for the GIL's. Shorter ones for the same thread are too."""
    is_futex = (rows["state"] == State.HELPER) & is_in(rows["first_call"], (Call.FUTEX, Call.GIL))
    all_ns, gil_ns = (
        sums(rows["holder"], rows["dur_ns"] * is_it)
        for is_it in (is_futex, is_futex & (rows["first_call"] == Call.GIL))
    )
    holders = [tid for tid, ns in gil_ns.items() if ns > T.NOTABLE_SHARE * all_ns[tid]]
    return np.asarray(is_futex & is_in(rows["holder"], holders))


def place(c: Contrast, part: str, rows: Table, *, is_growth: bool = False) -> Place | None:
    """`rows` are that part's."""
    is_traced = c.slow.series.job.is_traced
    if part in _NOWHERE or not len(rows) or not (is_traced or c.scope.has_sites):
        return None
    if rows["activity"][0] == Activity.LOADING:
        return sites.in_loader(c)
    state = State(int(np.bincount(rows["state"], rows["dur_ns"]).argmax()))
    rows = rows.compress(rows["state"] == state)
    if state != State.HELPER:
        found = sites.of(c, Focus((state,), activity=0))
        # Short states share a slice, so a stack from there may be of any of them.
        purity = np.average(rows["dur_ns"] / lengths_ns(rows).clip(1), weights=rows["dur_ns"])
        is_clear = purity > 0.5 or (is_growth and part == "cpu")
        return found if is_clear else replace(found, stack=None)
    tids = tuple(np.unique(rows["tid"]).tolist())
    if part == "peer":
        return sites.of(c, Focus((State.HELPER,), View.WAITER, tids))
    found = sites.in_helpers(c, tids)
    return replace(found, state="lock") if part == "lock_contention" else found
