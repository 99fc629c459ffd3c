"""Requests waited behind others. That is the cause only if serving each did not get slower."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tailcause.analysis import demand, preemption
from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.analysis.waits import Role, role
from tailcause.model.signals import Signal
from tailcause.model.states import OWN_DOING, State
from tailcause.model.verdicts import Basis, Fact

_OWN = (State.RUNNING, State.TIMER, State.ASLEEP, State.THREAD, State.DEVICE)
_SERVER = {Signal.REQUESTS_WAITING: "waiting", Signal.KV_CACHE_USED: "kv_cache"}


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    if c.slow.is_gpu_timed:  # the steps of one loop do not queue
        return
    queued, serving = lost.of(State.QUEUED), c.slow.tids if c.slow.overlaps else ()
    cpu_ns, usual_cpu_ns = (
        map(demand.cpu_each_ns, (c.slow, c.reference)) if _has_company(c) else (0, 0)
    )
    cpu_times = cpu_ns / usual_cpu_ns if usual_cpu_ns else 1
    is_dearer = cpu_times > 1 + T.CACHE_STRETCH_SHARE
    dearer = [Fact("dearer", each_ns=cpu_ns, usual_ns=usual_cpu_ns)]
    own_cpu = lost.own(c, State.RUNNABLE)
    # A request that shares its thread also sees that thread's work for all the others.
    is_for_others = usual_cpu_ns and not is_dearer and _shares_threads(c)
    behind = queued.plus(
        lost.held(State.RUNNABLE, *serving),
        lost.held(State.HELPER, *c.slow.tids),
        lost.of(State.RUNNING) if is_for_others else Losses(),
    )
    roles = {t.tid: role(c, t) for t in map(c.scope.task, lost.main_holders(State.HELPER)) if t}
    delegated = lost.held(State.HELPER, *(t for t in roles if roles[t] == Role.DELEGATE))
    locks = lost.held(
        State.HELPER, *(t for t in roles if roles[t] in (Role.GIL_HOLDER, Role.LOCK_HOLDER))
    )
    crowd = behind.plus(own_cpu, delegated)
    if surge := demand.surge(c):
        # With more threads at work, each also waits for more of the others, and in longer chains.
        crowd = crowd.plus(lost.own(c, State.HELPER), lost.of(State.THREAD, State.RUNNING))
        if c.slow.series.is_requests and _shares_threads(c):
            crowd = crowd.plus(lost.of(State.TIMER))  # another's blocking sleep
    # The job's own work varies by itself, so what befalls it from outside counts for more.
    rest = lost.without(crowd, lost.of(State.UNSEEN))
    slower_ns = rest.of(*_OWN).ns + T.OUTSIDE_WEIGHT * rest.without(rest.of(*_OWN)).ns
    usual = c.reference.pieces
    usual_ns = max(usual["dur_ns"][usual["state"] != State.QUEUED].sum(), 1)
    # A little more time for a rare or quick route makes no queue among all the others' requests.
    usual_ns = max(usual_ns, demand.others_served_ns(c))
    facts = [Fact("behind"), *_server_facts(c)]
    advice = Fact("try_kv_cache") if preemption.fact(c) else None
    claim = partial(Claim, "queueing", order=Order.PILE_UP, advice=advice)
    if advice:  # a preempted request waits for room, and is then computed again
        again = crowd.plus(lost.of(State.RUNNING, State.GPU, State.UNSEEN))
        yield claim(again, Basis.MEASURED, facts, order=Order.COINCIDENT)
    if crowd and surge:
        arrivals, work = _shares(c, surge.values["overall_times"], cpu_times, slower_ns / usual_ns)
        basis = Basis.CONFIRMED if queued else Basis.MEASURED
        yield claim(crowd, basis, [*facts, surge], most_ns=crowd.ns * arrivals)
        yield Claim(
            "application",
            crowd,
            Basis.MEASURED,
            dearer,
            order=Order.PILE_UP,
            most_ns=crowd.ns * work,
        )
        yield Claim(None, crowd, Basis.NONE, [], order=Order.PILE_UP)
    elif is_dearer and c.slow.series.is_requests:
        yield Claim(None, behind.without(own_cpu), Basis.NONE, [], order=Order.PILE_UP)
        for_work = own_cpu.plus(lost.of(State.THREAD))
        yield Claim("application", for_work, Basis.MEASURED, dearer, order=Order.SPECIFIC)
    else:
        jostled_ns = T.OWN_CPU_WEIGHT * own_cpu.without(behind).ns + delegated.without(behind).ns
        behind = behind.plus(own_cpu) if c.slow.series.is_requests else behind
        if usual_cpu_ns and not is_dearer and slower_ns > T.SLOWER_SERVICE_SHARE * usual_ns:
            behind = behind.plus(_computing(c, delegated.without(behind)))
        if slower_ns + jostled_ns > T.SLOWER_SERVICE_SHARE * usual_ns:
            yield Claim(None, behind, Basis.NONE, [], order=Order.PILE_UP)
            return
        # Without probes, it is only a guess that the CPU's holder was another request.
        guessed = Losses() if c.scope.has_probes else lost.of(State.RUNNABLE)
        facts += [Fact("served_as_usual")] * bool(c.slow.tids)
        basis = Basis.INFERRED if c.slow.tids else Basis.MEASURED
        yield claim(behind.without(locks, guessed), basis, facts)


def _computing(c: Comparison, waits: Losses) -> Losses:
    """The part of the waits for other threads in which those ran, and did not sleep."""
    grown = c.growth_in(waits.main_holders(State.HELPER))
    share = grown[State.RUNNING] / max(grown[list(OWN_DOING)].sum(), 1)
    return Losses({loss: ns * share for loss, ns in waits.items()})


def _shares(
    c: Comparison, rate_times: float, cpu_times: float, slower_share: float
) -> tuple[float, float]:
    """A queue follows the load, which is the rate of requests times the time to serve one. Gives
    the shares of its rise that more arrivals and more work for each account for."""
    # On an event loop, every request in flight sees the same delay.
    slower_share /= c.slow.in_flight if c.slow.is_event_loop else 1
    times = np.array([rate_times, cpu_times, 1 + slower_share])
    rises = np.log(np.maximum(times, 1))
    rises[1:] *= times[1:] >= 1 + T.SLOWER_SERVICE_SHARE
    return (rises[0] / rises.sum(), rises[1] / rises.sum()) if rises[1:].any() else (1, 0)


def _server_facts(c: Comparison) -> Iterator[Fact]:
    if (queue_ns := c.slow.spans["queue_ns"]).any():
        yield Fact(
            "queue_share", share=queue_ns.sum() / max(c.slow.sum_ns, 1), longest_ns=queue_ns.max()
        )
    for signal, key in _SERVER.items():
        levels = c.levels(signal, c.slow.window).values()
        yield from (Fact(key, level=level) for level, _ in levels if level)


def _has_company(c: Comparison) -> bool:
    slow = c.slow
    # A step may begin at the very instant at which the one before it ends.
    ended = slow.window.padded(-1, 1).count(slow.nearby["end_ns"])
    return bool(slow.tids) and (slow.overlaps or slow.series.is_requests or ended > len(slow.spans))


def _shares_threads(c: Comparison) -> bool:
    """Without probes, a slice's spreading blurs a pool's requests into each other too."""
    return len(c.slow.tids) == 1 or not c.scope.has_probes or c.slow.series.is_requests
