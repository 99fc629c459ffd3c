"""The job was ready to run, and did not get its CPU, or got a slower one."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tailcause.analysis.compare import (
    Claim,
    Contrast,
    Losses,
    Order,
    Usage,
    core_speed,
    gpu_waits,
    kin,
    load,
    unknown,
)
from tailcause.analysis.compare.contrast import COUNTER_LAG_NS
from tailcause.analysis.compare.usage import SLICE_NS
from tailcause.analysis.limits import MAX_THREADS
from tailcause.analysis.window import MAX_SAMPLE_AGE_NS
from tailcause.model import thresholds as T
from tailcause.model.rows import is_in, joined
from tailcause.model.signals import Signal
from tailcause.model.sites import Place
from tailcause.model.states import READY, State
from tailcause.model.tables import HIDDEN_ID, SECOND, Table, Use
from tailcause.model.verdicts import Basis, Fact, Suspect

_WAITS = (State.TIMER, State.NETWORK, State.THREAD, State.DEVICE, State.ASLEEP)


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    for rule in (_contention, _quota, _steal, _slow_core):
        yield from rule(c, lost)


def _contention(c: Contrast, lost: Losses) -> Iterator[Claim]:
    queued, by_cpu = lost.of(State.RUNNABLE), c.excess_by(State.RUNNABLE, "resource", "cpu")
    least_ns = T.MINOR_SHARE * sum(by_cpu.values())
    cpus = sorted(cpu for cpu, ns in by_cpu.items() if ns >= least_ns) or sorted(c.scope.cpus)
    # A queue can blow up any passer-by's moment on the CPU.
    is_slight = queued.ns - lost.held(State.RUNNABLE, *c.slow.tids).ns < T.MIN_BLAME_NS
    affinity, widen = _affinity(c) if queued else ([], None)
    for who, holders in c.suspects(lost.by_holder(State.RUNNABLE)):
        held, facts = lost.held(State.RUNNABLE, *holders), [Fact("cpu_held", cpus=cpus, who=who)]
        basis, advice = Basis.MEASURED if who.task.is_kernel else Basis.CONFIRMED, widen
        if not (widen or who.task.is_kernel or is_slight):
            advice = _away(c, who)
        if who.task.is_target and not c.scope.has_probes:  # a loader with more to do looks the same
            yield unknown(held, Fact("own_processes", who=who), order=Order.DIRECT)
            continue
        if who.task.is_target:
            facts.append(Fact("own_thread", thread=who.task))
            basis, advice = Basis.MEASURED, widen or Fact("try_fewer_threads")
        if widen or who.task.is_target:
            facts += affinity
        suspect = None if is_slight else who
        yield Claim("cpu_contention", held, basis, facts, suspect=suspect, advice=advice)
    if c.scope.has_probes:
        yield unknown(lost.held(State.RUNNABLE, 0), Fact("idle_cpu"))
    for state, key in ((State.RUNNABLE, "cpu_wait"), (State.SOFTIRQ_OTHER, "softirqs")):
        yield Claim("cpu_contention", lost.of(state), Basis.INFERRED, [Fact(key)], Order.FALLBACK)


def _away(c: Contrast, who: Suspect) -> Fact:
    """Off every CPU that the job ran on, or it would be in the way again."""
    if kin.is_of_ranks(job := c.slow.series.job, who.task):
        return Fact("try_cpus_for_ranks")
    if kin.has_same_owner(job, who.task):
        return Fact("try_cpus_for_both", who=who)
    cpus = sorted(cpu for cpu, share in c.scope.cpus.items() if share > T.NOISE_SHARE)
    if not (free := sorted(set(range(c.scope.host_cpus)) - c.scope.cpus.keys())):
        return Fact("try_stopping", who=who)
    is_one = who.processes == 1 and who.task.pid < HIDDEN_ID
    return Fact("try_moving" if is_one else "try_moving_all", who=who, cpus=cpus, free=free)


def _affinity(c: Contrast) -> tuple[list[Fact], Fact | None]:
    """How many CPUs the spans' threads were allowed, and advice if that had become fewer."""
    samples = [joined([side.scope.samples(tid) for tid in (0, *side.tids)]) for side in c.sides]
    allowed, usual = (
        int(np.bincount(side.window.touching(rows)["cpus"], minlength=1).argmax())
        for side, rows in zip(c.sides, samples, strict=True)
    )
    if 0 < allowed < usual:
        rows = samples[0].take(np.argsort(samples[0]["end_ns"]))
        changed = _changed(c, rows["end_ns"], rows["cpus"], allowed) if c.is_one_job else []
        fell = Fact("affinity_fell", allowed=allowed, usual=usual)
        return [fell, *changed], Fact("try_affinity", allowed=allowed)
    if 0 < allowed < c.scope.host_cpus:
        return [Fact("affinity", allowed=allowed, cpus=c.scope.host_cpus)], None
    return [], None


def _quota(c: Contrast, lost: Losses) -> Iterator[Claim]:
    stopped, queued, behind_ns = lost.of(State.THROTTLED), lost.of(State.QUEUED), 0.0
    if queued:
        slow_ns, usual_ns = (load.queued_behind_ns(side, State.THROTTLED) for side in c.sides)
        behind_ns = slow_ns - usual_ns
    if not (stopped or behind_ns > 0):
        return
    cgroup, counted_s = c.highest_rise(Signal.THROTTLED)
    facts, basis, advice = [Fact("throttled")], Basis.MEASURED, None
    if counted_s * SECOND * c.slow.in_flight > T.NOTABLE_SHARE * stopped.ns:
        facts.append(Fact("cpu_stat", cgroup=cgroup, counted_ns=counted_s * SECOND))
        facts += (limit := list(_limit(c, cgroup)))
        basis, advice = Basis.CONFIRMED, _higher_limit(cgroup, limit)
    elif levels := c.levels(Signal.THROTTLED, c.slow.window.padded(0, COUNTER_LAG_NS)):
        # A limit that always throttles shows no rise.
        usual = max(levels, key=lambda name: levels[name][0] or 0)
        advice = _higher_limit(usual, list(_limit(c, usual))) if levels[usual][0] else None
    place = Place(state="runnable", object=cgroup or None)
    claim = Claim("cpu_throttling", stopped, basis, facts, advice=advice, place=place)
    yield claim
    if behind_ns > T.NOTABLE_SHARE * queued.ns:
        facts = [Fact("behind_quota"), *facts[1:]]
        yield replace(claim, losses=queued, facts=facts, order=Order.LARGE_INPUT, most_ns=behind_ns)


def _higher_limit(cgroup: str, limit: list[Fact]) -> Fact:
    """A quota never stops a job that has a core of it for each busy thread."""
    known = {name: value for fact in limit for name, value in fact.values.items()}
    if not (cores := known.get("cores")):
        return Fact("try_quota", cgroup=cgroup)
    threads = known.get("threads", 1)
    raising = Fact("try_cores", cgroup=cgroup, cores=cores, more=max(threads, int(cores) + 1))
    if 1 <= cores < threads:
        return Fact("try_cores_or_threads", raising=raising, fewer=int(cores), threads=threads)
    return raising


def _limit(c: Contrast, cgroup: str) -> Iterator[Fact]:
    samples, window = c.scope.series(Signal.CPU_QUOTA).get(cgroup), c.slow.window
    if samples is None or not window.padded(0, SECOND).mean(samples):
        return
    during = samples[samples["t_ns"] <= window.end_ns + MAX_SAMPLE_AGE_NS]
    cores = float(during["value"][during["t_ns"] >= window.start_ns][0])
    yield Fact("cpu_limit", cores=cores)
    each = (c.slow.time_of([tid]) for tid in c.scope.threads(c.scope.own_pids)[:MAX_THREADS])
    if (busy := sum(ns[[State.RUNNING, *READY]].sum() > 0.5 * ns.sum() for ns in each)) > 1:
        yield Fact("busy_threads", threads=busy)
    # A cgroup with no limit has no such samples.
    counted_ns = c.scope.series(Signal.THROTTLED).get(cgroup, samples)["t_ns"]
    unlimited_ns = counted_ns[counted_ns < during["t_ns"][0] - COUNTER_LAG_NS][-1:]
    t_ns, values = np.r_[unlimited_ns, during["t_ns"]], np.r_[0 * unlimited_ns, during["value"]]
    yield from _changed(c, t_ns, values, cores)


def _changed(c: Contrast, t_ns: Table, values: Table, value: float) -> list[Fact]:
    """By the first reading of the run of that value that the slow spans fall in."""
    inside = np.flatnonzero((values == value) & (t_ns >= c.slow.window.start_ns))[:1]
    others = np.flatnonzero(values[: inside[0]] != value) if len(inside) else inside
    if not len(others):
        return []
    clock = c.slow.series.job.clock
    after, by = (clock.unix_seconds(int(t_ns[others[-1] + step])) for step in (0, 1))
    return [Fact("changed", after=after, by=by)]


def _steal(c: Contrast, lost: Losses) -> Iterator[Claim]:
    stolen, waits = lost.of(State.STOLEN), lost.of(*_WAITS).plus(lost.held(State.RUNNABLE, 0))
    if not (stolen or waits):
        return
    counted_ns = _stolen_ns(c, Use.PROC_STEAL, COUNTER_LAG_NS)
    if counted_ns >= T.NOTABLE_SHARE * stolen.ns:
        facts = [Fact("stolen"), Fact("proc_steal", counted_ns=counted_ns)]
        yield Claim("cpu_steal", stolen, Basis.CONFIRMED, facts, is_node_at_fault=True)
    yield Claim("cpu_steal", stolen, Basis.INFERRED, [Fact("stolen")])
    # A stolen CPU also delays timers and wake-ups, where the ledger shows only a longer wait.
    stolen_ns = _stolen_ns(c, Use.STEAL, SLICE_NS) if c.scope.has_probes else counted_ns
    if (spare_ns := stolen_ns - stolen.ns) >= 0.5 * waits.ns:
        facts = [Fact("woken_late", stolen_ns=stolen_ns)]
        yield Claim("cpu_steal", waits, Basis.INFERRED, facts, Order.COINCIDENT, most_ns=spare_ns)


def _stolen_ns(c: Contrast, kind: Use, lag_ns: int) -> float:
    """A wait hangs on one CPU at a time, so each counts by how much the job used it."""

    def weighted(rows: Table) -> Table:
        cpus, at = np.unique(rows["resource"], return_inverse=True)
        shares = c.scope.cpus | c.reference.scope.cpus
        return np.asarray(rows["amount"] * np.array([shares[cpu] for cpu in cpus.tolist()])[at])

    return Usage.of(c, kind, lag_ns, lag_ns).extra(weighted)


def _slow_core(c: Contrast, lost: Losses) -> Iterator[Claim]:
    """As with a busy hyperthread. A wait for a GPU that spins is no quicker on any core."""
    work = lost.of(State.RUNNING) if c.slow.series.slowed_ns is None else Losses()
    in_helpers = c.grown_share("thread_state", State.RUNNING)[State.HELPER]
    work = work.plus(lost.of(State.HELPER).times(in_helpers))
    if work.ns < T.NOISE_SHARE * c.lost_ns or gpu_waits.may_spin(c):
        return
    if (times := core_speed.times(c) or 1) > 1 + T.MINOR_SHARE:
        rows = c.slow.rows[is_in(c.slow.rows["state"], {wait.state for wait in work})]
        ran_ns = rows["dur_ns"] @ (rows["thread_state"] == State.RUNNING)
        found = unknown(
            work, Fact("slow_core"), order=Order.SLOW_CORE, advice=Fact("try_whole_cores")
        )
        yield replace(found, most_ns=ran_ns * (1 - 1 / times))
