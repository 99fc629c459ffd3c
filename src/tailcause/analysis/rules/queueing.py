"""Requests waited behind others. That is the cause only if serving each did not get slower."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.analysis.side import Side
from tailcause.analysis.waits import Role, role
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import SECOND
from tailcause.model.verdicts import Basis, Fact

_SERVER = {
    Signal.REQUESTS_WAITING: "waiting",
    Signal.PREEMPTIONS: "preempted",
    Signal.KV_CACHE_USED: "kv_cache",
}


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    surge = _surge(c) if c.slow.overlaps or lost.of(State.QUEUED) else None
    serving = c.slow.tids if c.slow.overlaps else ()
    roles = {t.tid: role(c, t) for t in map(c.scope.task, lost.main_holders(State.HELPER)) if t}
    locks = [tid for tid in roles if roles[tid] in (Role.GIL_HOLDER, Role.LOCK_HOLDER)]
    queued = lost.of(State.QUEUED)
    behind = queued.plus(
        lost.held(State.RUNNABLE, *serving),
        lost.held(State.HELPER, *c.slow.tids),
        lost.of(State.RUNNING) if _was_for_other_requests(c) else Losses(),
    )
    own_cpu = lost.held(
        State.RUNNABLE,
        *(t for t in lost.by_holder(State.RUNNABLE) if c.scope.pids_of([t]) & c.slow.pids),
    ).without(behind)
    delegated = lost.held(State.HELPER, *(tid for tid in roles if roles[tid] == Role.DELEGATE))
    own_work = lost.of(State.RUNNING, State.TIMER, State.ASLEEP, State.THREAD, State.DEVICE)
    crowd, own_ns = behind.plus(own_cpu, delegated), own_work.without(behind).ns
    outside_ns = lost.without(crowd, own_work, lost.of(State.UNSEEN)).ns
    usual = c.reference.pieces
    slower_ns = T.SLOWER_SERVICE_SHARE * usual["dur_ns"][usual["state"] != State.QUEUED].sum()
    facts = [Fact("behind"), *_server_facts(c)]
    # The job's own work varies by itself, and any burst makes its threads compete.
    weighed_ns = T.OWN_CPU_WEIGHT * own_cpu.ns + delegated.without(behind).ns + own_ns
    is_alone = outside_ns + own_ns < max(slower_ns, crowd.ns / T.SURGE_OUTWEIGHS_TIMES)
    if is_alone and surge:
        basis = Basis.CONFIRMED if queued else Basis.MEASURED
        yield Claim("queueing", crowd, basis, [*facts, surge], order=Order.PILE_UP)
    elif weighed_ns + T.OUTSIDE_WEIGHT * outside_ns > slower_ns:
        yield Claim(None, behind, Basis.NONE, [], order=Order.PILE_UP)
    else:
        basis = Basis.INFERRED if c.slow.tids else Basis.MEASURED
        facts += [Fact("served_as_usual")] * bool(c.slow.tids)
        # Without probes, it is only a guess that the CPU's holder was another request.
        guessed = Losses() if c.scope.has_probes else lost.of(State.RUNNABLE)
        behind = behind.without(lost.held(State.HELPER, *locks), guessed)
        yield Claim("queueing", behind, basis, facts, order=Order.PILE_UP)


def _server_facts(c: Comparison) -> Iterator[Fact]:
    if (queue_ns := c.slow.spans["queue_ns"]).any():
        yield Fact(
            "queue_share", share=queue_ns.sum() / max(c.slow.sum_ns, 1), longest_ns=queue_ns.max()
        )
    for signal, key in _SERVER.items():
        levels = c.levels(signal, c.slow.window).values()
        yield from (Fact(key, level=level) for level, _ in levels if level)


def _was_for_other_requests(c: Comparison) -> bool:
    """A request that waits on an event loop also sees the loop's work for all the others."""

    def each_ns(side: Side) -> float:
        # A slice's time is spread evenly over it, so the spans' own edges would cut some off.
        window, threads = (
            side.window.padded(T.SLICE_NS, T.SLICE_NS),
            map(side.scope.timeline, side.tids),
        )
        ran_ns = sum(
            window.total(rows[rows["state"] == State.RUNNING], "dur_ns") for rows in threads
        )
        return ran_ns / max(window.count(side.nearby["end_ns"]), 1)

    slow = c.slow
    # Without probes, that spreading blurs a pool's requests into each other too.
    is_shared = len(slow.tids) == 1 or (len(slow.tids) > 1 and not c.scope.has_probes)
    has_company = slow.overlaps or slow.window.padded(0, 1).count(slow.nearby["end_ns"]) > len(
        slow.spans
    )
    return (
        is_shared
        and has_company
        and each_ns(slow) < (1 + T.CACHE_STRETCH_SHARE) * each_ns(c.reference)
    )


def _surge(c: Comparison) -> Fact | None:
    """Says so if requests both came faster and overlapped more than usual."""
    slow, usual = c.slow, c.reference
    starts_ns = np.sort(usual.nearby["start_ns"])
    if slow.in_flight < T.SURGE_TIMES * usual.in_flight or len(starts_ns) < 2:
        return None
    at = np.searchsorted(starts_ns, usual.spans["start_ns"]).clip(0, len(starts_ns) - 2)
    usual_rate = SECOND / max(float(np.diff(starts_ns)[at].mean()), 1)
    # Over the stretches in which requests were slow: between bursts the rate falls back.
    window = slow.window.padded(T.ARRIVAL_SLACK_NS, T.ARRIVAL_SLACK_NS)
    count, expected = window.count(np.sort(slow.nearby["start_ns"])), usual_rate * window.length_s
    if count < max(T.SURGE_TIMES * expected, expected + T.SURGE_SIGMAS * np.sqrt(expected)):
        return None
    rates = {"rate": count / window.length_s, "usual_rate": usual_rate}
    return Fact("surge", in_flight=slow.in_flight, usual_in_flight=usual.in_flight, **rates)
