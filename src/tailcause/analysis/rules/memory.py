"""The job had to find free memory, or read back what was evicted."""

from collections.abc import Iterator
from dataclasses import replace

from tailcause.analysis.compare import Claim, Contrast, Losses, Order, Usage
from tailcause.analysis.compare.contrast import COUNTER_LAG_NS
from tailcause.analysis.compare.usage import BUSY_DISK_BYTES_PER_S, DiskLoad
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import Use
from tailcause.model.verdicts import Basis, Fact

_EVENTS_PER_S = 10  # a cgroup whose page cache fills its limit hits it now and then


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    length_s, signs = c.slow.window.padded(COUNTER_LAG_NS, COUNTER_LAG_NS).length_s, []
    for signal, key, least_per_s in (
        (Signal.MEMORY_LIMIT_HITS, "limit_hits", _EVENTS_PER_S),
        (Signal.REFAULTS, "refaults", BUSY_DISK_BYTES_PER_S),
    ):
        cgroup, amount = c.highest_rise(signal)
        if amount > least_per_s * length_s:
            signs.append(Fact(key, cgroup=cgroup, rate=amount / length_s))
    stalled = lost.of(State.MEMORY)
    behind = lost.behind_kernel(c, "kswapd", "kcompactd", "khugepaged")
    if not (signs or stalled or behind):
        return
    # Whoever allocates fastest has to reclaim most often, and starts before the victim does.
    stalls = Usage.of(c, Use.RECLAIM, 2 * COUNTER_LAG_NS).split(State.MEMORY, State.DISK)[1]
    who = c.suspect(stalls.rise_by_pid("count"))
    who = who if who and who.amount >= _EVENTS_PER_S else None
    facts = [*signs, Fact("allocator", who=who)] if who else signs
    basis = Basis.CONFIRMED if signs else Basis.MEASURED
    advice = None
    if signs and signs[0].key == "limit_hits":
        advice = Fact("try_memory", cgroup=(cgroup := signs[0].values["cgroup"]))
        if who and not who.task.is_target:
            advice = Fact("try_own_limit", who=who, cgroup=cgroup)

    def claim(waits: Losses, key: str) -> Claim:
        found = [Fact(key), *facts]
        return Claim(
            "memory_pressure", waits, basis, found, Order.PAGING, suspect=who, advice=advice
        )

    yield claim(stalled, "reclaiming")
    yield claim(behind, "reclaim_threads")
    if signs:
        # Reading evicted pages back also takes disk waits and CPU time, which look like any other.
        paging = lost.of(State.DISK) if DiskLoad(c).own_leads else Losses()
        yield claim(paging, "paging_disk")
        most_ns = 2 * (stalled.ns + behind.ns + paging.ns)  # so that real extra work still shows
        yield replace(claim(lost.of(State.RUNNING), "paging_cpu"), most_ns=most_ns)
