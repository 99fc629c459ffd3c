"""The job was ready to run, and something else had the CPU."""

from dataclasses import replace

import numpy as np

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes import disk, helpers, network, quota, steal
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, PLAUSIBLE, Share, unknown
from tailcause.model.tables import MS, SECOND, State, Use
from tailcause.model.units import duration

_MEMORY_THREADS = ("kswapd", "kcompactd", "khugepaged")


def explain(case: Case) -> list[Share]:
    return _by_holder(case) if case.scene.has_probes else _from_counters(case)


def _by_holder(case: Case) -> list[Share]:
    holders = case.excess_by("who", State.RUNNABLE)

    def take_kernel_threads(*prefixes: str) -> float:
        tasks = filter(None, map(case.task, list(holders)))
        chosen = [task for task in tasks if task.is_kernel and task.comm.startswith(prefixes)]
        return sum(holders.pop(task.tid, 0) for task in chosen)

    idle_ns = holders.pop(0, 0)
    waking = "waiting for an idle CPU to wake"
    memory_ns = take_kernel_threads(*_MEMORY_THREADS)
    shares = [
        steal.behind(case, idle_ns, waking) or unknown(idle_ns, f"{duration(idle_ns)} {waking}"),
        Share(
            "memory_pressure",
            memory_ns,
            LIKELY,
            [f"{duration(memory_ns)} queued behind reclaim threads"],
        ),
    ]
    if network.softirqs_rose(case):
        shares.append(network.processing(case, take_kernel_threads("ksoftirqd")))
    interrupts_ns = case.excess_ns(State.SOFTIRQ_OTHER)
    if flooder := disk.flooder(case):
        shares.append(
            disk.processing(interrupts_ns + take_kernel_threads("kworker", "ksoftirqd"), flooder)
        )
    else:
        evidence = [f"{duration(interrupts_ns)} interrupted by timer, disk or RCU softirqs"]
        shares.append(Share("cpu_contention", interrupts_ns, PLAUSIBLE, evidence))
    shares += helpers.on_our_cpu(case, holders)
    serving = {
        tid: holders.pop(tid) for tid in case.span_tids & holders.keys() if case.spans_overlap
    }
    crowding = replace(_contention(case, sum(serving.values()), serving), is_crowding=True)
    return [*shares, crowding, _contention(case, sum(holders.values()), holders)]


def _from_counters(case: Case) -> list[Share]:
    """Without probes, a quota and steal both read as time in the run queue."""
    queued_ns = case.excess_ns(State.RUNNABLE)
    counted_ns = quota.counted(case)[1]
    stopped_ns = queued_ns if counted_ns > 0.8 * queued_ns else counted_ns
    queued_ns -= stopped_ns
    rows = case.usage(Use.CPU)
    cpus = list(case.excess_by("what", State.RUNNABLE))
    is_near = np.isin(rows["resource"], cpus)
    rows = rows[is_near & ~np.isin(rows["pid"], list(case.span_pids))]
    # Other processes are read only while the job waits, so there is no normal level to subtract.
    window = case.slow.padded(0, 200 * MS)
    users = case.rise_by_pid(rows, rows["amount"], window)
    if sum(users.values()) * window.length_s < min(queued_ns / 5, 0.1 * SECOND):
        if stolen := steal.behind(case, queued_ns, "ready to run"):
            return [quota.stopped(case, stopped_ns), stolen]
        users = {}
    suspect = case.suspect(users)
    if (
        suspect
        and suspect.task.is_kernel
        and suspect.task.comm.startswith("kworker")
        and (flooder := disk.flooder(case))
    ):
        return [quota.stopped(case, stopped_ns), disk.processing(queued_ns, flooder)]
    found = replace(
        _contention(case, queued_ns, users), is_crowding=case.spans_overlap and not users
    )
    return [quota.stopped(case, stopped_ns), found]


def _contention(case: Case, excess_ns: float, holders: dict[int, float]) -> Share:
    by_cpu = case.excess_by("what", State.RUNNABLE)
    cpus = sorted(cpu for cpu, amount in by_cpu.items() if amount >= 0.1 * sum(by_cpu.values()))
    place = f"CPU {', '.join(map(str, cpus))}" if cpus else "a CPU"
    evidence = f"{duration(excess_ns)} waiting for {place}"
    suspect = case.suspect(holders)
    if suspect is None:
        return Share("cpu_contention", excess_ns, LIKELY, [evidence])
    evidence += f", held by {suspect}"
    advice = ""
    if suspect.task.is_target:
        evidence += f", mostly its thread {suspect.task.comm} (tid {suspect.task.tid})"
        advice = "run fewer threads or workers, or allow the job more cores"
    strength = MEASURED if case.scene.has_probes else LIKELY
    return Share("cpu_contention", excess_ns, strength, [evidence], suspect, advice)
