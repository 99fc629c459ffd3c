"""Requests waited behind others. That is the cause only as far as no delay explains it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tailcause.analysis.breakdown.span_sources import around
from tailcause.analysis.compare import (
    Claim,
    Contrast,
    Focus,
    Losses,
    Order,
    bottleneck,
    core_speed,
    in_line,
    load,
    sites,
    unknown,
)
from tailcause.analysis.compare.roles import Role, role
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.signals import Signal
from tailcause.model.sites import FRAME_SEPARATOR, READING, Place
from tailcause.model.states import State
from tailcause.model.tables import Call
from tailcause.model.verdicts import Basis, Fact

_SERVER = {Signal.REQUESTS_WAITING: "waiting", Signal.KV_CACHE_USED: "kv_cache"}


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    if c.slow.is_gpu_timed:  # the steps of one loop do not queue
        return
    behind, has_company = lost.of(State.QUEUED), load.has_company(c.slow)
    advice = Fact("try_kv_cache") if load.preemption(c) else None
    if not (behind or has_company or advice):
        return
    surge, cpu_times, line = load.surge(c), 1.0, in_line.longest(c.scope, c.slow.spans)
    line = line if line and line.ns > T.NOTABLE_SHARE * c.lost_ns else None
    if has_company:
        each_ns, usual_ns = map(load.cpu_each_ns, c.sides)
        expected_ns = usual_ns * core_speed.times_taken_off(c)
        # A pool works harder for each request as its line grows.
        if expected_ns and not line and each_ns > (1 + T.MINOR_SHARE) * expected_ns:
            cpu_times = each_ns / expected_ns
        behind = behind.plus(_behind_others(c, lost, cpu_times, is_surge=surge is not None))
        if cpu_times > 1:
            dearer = [Fact("dearer", each_ns=each_ns, usual_ns=usual_ns)]
            basis = Basis.MEASURED if cpu_times > T.RISE_TIMES else Basis.INFERRED
            yield Claim("application", _among_own(c, lost), basis, dearer, Order.SPECIFIC)
    facts = [Fact("behind"), *_server_facts(c, behind)]
    claim = partial(Claim, "queueing", advice=advice)
    if not advice and behind.ns > T.NOTABLE_SHARE * c.lost_ns and c.slow.tids:
        full, how, place = _saturated(c, line)
        claim = partial(claim, advice=how, place=place)
        facts += full
    if advice:  # a preempted request waits for room, and is then computed again
        again = lost.of(State.RUNNING, State.GPU, State.UNSEEN)
        yield claim(again, Basis.MEASURED, facts, Order.COINCIDENT)
    if surge:
        facts.append(surge)
        share = _share_of_arrivals(c, lost.ns - behind.ns, surge.values["overall_times"], cpu_times)
        basis = Basis.CONFIRMED if lost.of(State.QUEUED) else Basis.MEASURED
        yield claim(behind, basis, facts, Order.SURGE, most_ns=behind.ns * share)
    elif not c.scope.has_probes:  # it is only a guess that the CPU's holder was another request
        yield unknown(behind.of(State.RUNNABLE), Fact("cpu_wait"), order=Order.BACKLOG)
    if c.slow.overlaps:  # a thread's usual work for others is not in its growth
        yield unknown(lost.of(State.THREAD), Fact("other_thread"), order=Order.LAST_BACKLOG)
    yield claim(behind, Basis.INFERRED if c.slow.tids else Basis.MEASURED, facts, Order.BACKLOG)


def _saturated(
    c: Contrast, line: in_line.Line | None
) -> tuple[list[Fact], Fact | None, Place | None]:
    """What they were behind, what to do about it, and where it spent its time."""
    window, company = c.slow.window, c.slow.series.company
    found = bottleneck.of(c.scope, window, company)
    facts, per_s = line.facts if line else [], window.count(company["end_ns"]) / window.length_s
    if found and found.utilisation > (1 - T.NOISE_SHARE if line else T.DOMINANT_SHARE):
        used = min(found.utilisation, 1)
        facts.append(Fact("saturated", what=found.what, share=used, rate=per_s / used))
        place, share = bottleneck.busiest(c.scope, window, found.tids)
        more = Fact("more_cpus" if found.is_cpus else "more_processes")
        if count := found.workers:
            most = max(round(count * found.cpus_times), count + 1)
            more = Fact("more_workers", count=count, more=min(_enough(c, count), most))
        if place and share > T.LEADER_SHARE:
            facts.append(Fact("spent_in", share=share, frame=place.frame))
            return facts, Fact("try_less_work", frame=place.frame, more=more), place
        return facts, more, place
    if line:
        facts.append(Fact("line_rate", rate=per_s))
        if not line.limit:
            return facts, Fact("try_limit", what=line.what), line.place
        higher = Fact("try_higher_limit", what=line.what, more=_enough(c, line.limit))
        return facts, higher, line.place
    return facts, Fact("try_finding_limit") if found else None, None


def _enough(c: Contrast, count: int) -> int:
    """How many would serve these arrivals with a queue only by rare chance, where `count` were
    full. Requests that come at random keep a number busy that varies by its square root."""
    spans, company = c.slow.spans, c.slow.series.company
    window = Window(spans["start_ns"], np.minimum(spans["end_ns"], spans["start_ns"].max()))
    near = around(company, window.start_ns, window.end_ns)
    came, left = (window.count(np.sort(near[edge])) for edge in ("start_ns", "end_ns"))
    busy = count * max(came / max(left, 1), 1)
    return int(np.ceil(busy + T.CHANCE_SIGMAS * np.sqrt(busy)))


def _among_own(c: Contrast, lost: Losses) -> Losses:
    """The waits for a CPU that went to other requests."""
    if c.slow.series.is_requests:
        return lost.own(c, State.RUNNABLE)
    return lost.held(State.RUNNABLE, *c.slow.tids) if c.slow.overlaps else Losses()


def _behind_others(c: Contrast, lost: Losses, cpu_times: float, *, is_surge: bool) -> Losses:
    """The time that a thread, a CPU or an engine spent on others' usual work. What each request
    took more of the job's CPU is left to the other rules."""
    helpers = lost.main_holders(c, State.HELPER)
    engines = lost.held_by(State.HELPER, [x for x in helpers if role(c, x) == Role.DELEGATE])
    computing = c.grown_share("thread_state", State.RUNNING)[State.HELPER]
    is_shared = load.shares_threads(c.slow) or not c.scope.has_probes  # whose slices blur them
    work, waits = _among_own(c, lost), Losses()
    if is_shared:
        work = work.plus(lost.of(State.RUNNING))
    if is_surge:
        # With more threads at work, each also waits for more of the others, and in longer chains.
        chains = engines.plus(lost.own(c, State.HELPER))
        chains = chains if _usually_sleeps(c, State.HELPER) else chains.times(computing)
        work, waits = work.plus(chains, lost.own(c, State.RUNNABLE)), lost.of(State.THREAD)
        if is_shared and _usually_sleeps(c, State.TIMER):
            waits = waits.plus(lost.of(State.TIMER))
        if c.slow.is_event_loop:  # its idle wait may as well be for a pool's slot as for a reply
            idle = c.grown_share("resource", Call.POLL)[State.NETWORK]
            waits = waits.plus(lost.of(State.NETWORK).times(idle * (1 - _share_reading(c))))
    elif c.slow.overlaps or c.slow.series.is_requests:
        work = work.plus(engines.times(computing))
    for state in {wait.state for wait in work}:
        dearer_ns = c.slow.in_state(state)["dur_ns"].sum() * (1 - 1 / cpu_times)
        waits = waits.plus(work.of(state).times(1 - dearer_ns / work.of(state).ns))
    return waits


def _share_reading(c: Contrast) -> float:
    """Of an event loop's longer waits, how much its tasks spent on reading a reply."""
    stacks = c.stacks(Focus((State.NETWORK,))).where(bool)
    reading = stacks.where(lambda one: one and any(map(READING.match, one.innermost)))
    return min(reading.ns / max(stacks.ns, 1), 1)


def _usually_sleeps(c: Contrast, state: State) -> bool:
    """Then a sleep in that state may be part of another request's usual work."""
    usual = c.reference.rows
    is_sleep = (usual["state"] == state) & (usual["thread_state"] == State.TIMER)
    return bool(usual["dur_ns"] @ is_sleep > T.NOISE_SHARE * usual["dur_ns"].sum())


def _share_of_arrivals(c: Contrast, slower_ns: float, rate_times: float, cpu_times: float) -> float:
    """A queue follows the load, which is the rate of requests times the time to serve one. This is
    how much of the load's rise came from the rate."""
    usual = c.reference.rows
    usual_ns = max(usual["dur_ns"] @ (usual["state"] != State.QUEUED), 1)
    # On an event loop, every request in flight sees the same delay.
    slower_share = slower_ns / usual_ns / (c.slow.in_flight if c.slow.is_event_loop else 1)
    rate, service = np.log([max(rate_times, 1), max(1 + slower_share, cpu_times)])
    return float(rate / (rate + service)) if service > T.MINOR_SHARE else 1


def _server_facts(c: Contrast, behind: Losses) -> Iterator[Fact]:
    if behind.of(State.QUEUED).ns > 0.5 * behind.ns:
        queue_ns = c.slow.spans["queue_ns"]
        share = queue_ns.sum() / max(c.slow.sum_ns, 1)
        yield Fact("queue_share", share=share, longest_ns=queue_ns.max())
    if behind.of(State.NETWORK).ns > 0.5 * behind.ns:
        stack = sites.stack(c.stacks(Focus((State.NETWORK,))))
        yield from [Fact("stack", stack=FRAME_SEPARATOR.join(stack.innermost))] if stack else []
    for signal, key in _SERVER.items():
        levels = c.levels(signal, c.slow.window).values()
        yield from (Fact(key, level=level) for level, _ in levels if level)
