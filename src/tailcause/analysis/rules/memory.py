"""The job had to find free memory, or read back what was evicted."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.analysis.usage import DiskLoad, Usage
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import Use
from tailcause.model.verdicts import Basis, Fact


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    length_s = c.slow.window.padded(T.COUNTER_LAG_NS, T.COUNTER_LAG_NS).length_s
    cgroup, hits = c.highest_rise(Signal.MEMORY_LIMIT_HITS)
    is_full = hits > T.MEMORY_EVENTS_PER_S * length_s
    signs = [Fact("limit_hits", cgroup=cgroup, rate=hits / length_s)] * is_full
    cgroup, refaulted = c.highest_rise(Signal.REFAULTS)
    if refaulted > T.BUSY_DISK_BYTES_PER_S * length_s:
        signs.append(Fact("refaults", cgroup=cgroup, rate=refaulted / length_s))
    # Whoever allocates fastest has to reclaim most often, and starts before the victim does.
    stalls = Usage.of(c, Use.RECLAIM, T.RECLAIM_LEAD_NS).split(State.MEMORY, State.DISK)[1]
    who = c.suspect(stalls.rise_by_pid("count"))
    who = who if who and who.amount >= T.MEMORY_EVENTS_PER_S else None
    basis = Basis.CONFIRMED if signs else Basis.MEASURED
    facts = signs + [Fact("allocator", who=who)] * bool(who)

    def claim(losses: Losses, key: str, most_ns: float = np.inf) -> Claim:
        found = [Fact(key), *facts]
        return Claim(
            "memory_pressure",
            losses,
            basis,
            found,
            order=Order.SPECIFIC,
            most_ns=most_ns,
            suspect=who,
        )

    stalled, behind = (
        lost.of(State.MEMORY),
        lost.behind_kernel(c, "kswapd", "kcompactd", "khugepaged"),
    )
    yield claim(stalled, "reclaiming")
    yield claim(behind, "reclaim_threads")
    if not signs:
        return
    # Reading evicted pages back also takes disk waits and CPU time, which look like any other.
    paging_ns = stalled.ns + behind.ns
    if DiskLoad(c).own_leads:
        yield claim(lost.of(State.DISK), "paging_disk")
        paging_ns += lost.of(State.DISK).ns
    if paging_ns >= T.PAGING_SHARE * (c.lost_ns - lost.of(State.QUEUED).ns):
        yield claim(lost.of(State.RUNNING), "paging_cpu", T.PAGING_CPU_TIMES * paging_ns)
