"""The job's own code ran or slept for longer. What is left after that points at no cause."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis.compare import (
    Claim,
    Contrast,
    Focus,
    Losses,
    Order,
    core_speed,
    step_phase,
    unknown,
)
from tailcause.analysis.compare.sites import IN_KERNEL, kernel_work
from tailcause.model import thresholds as T
from tailcause.model.states import State
from tailcause.model.tables import Call, Level, SpanSource
from tailcause.model.verdicts import Basis, Fact

_UNEXPLAINED = {State.THREAD: "other_thread", State.DEVICE: "device_wait", State.ASLEEP: "asleep"}


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    running, usual_ns = lost.of(State.RUNNING), c.reference.in_state(State.RUNNING)["dur_ns"].sum()
    # Neighbours stretch the same code through the caches, and through the core.
    has_risen = running.ns > usual_ns * (T.RISE_TIMES - 1)
    if running.ns > usual_ns or (has_risen and core_speed.times(c)):
        yield _claim(c, running, "own_code", Basis.MEASURED)
    else:
        yield _claim(c, running, "slightly_more", Basis.INFERRED)
    yield _claim(c, lost.of(State.TIMER), "own_sleep", Basis.MEASURED)
    for state, key in _UNEXPLAINED.items():
        yield unknown(lost.of(state), Fact(key))
    unseen = lost.of(State.UNSEEN)
    if c.slow.series.job.is_unwritten(c.slow.window.end_ns):
        yield unknown(unseen, Fact("not_written"), advice=Fact("try_later"))
    if any(side.series.job.lacks(Level.WAITS, side.sample.spans).any() for side in c.sides):
        yield unknown(unseen, Fact("not_kept"), advice=Fact("try_all_detail"))
    yield unknown(unseen, Fact("uncovered"))


def _claim(c: Contrast, losses: Losses, key: str, basis: Basis) -> Claim:
    spans = c.slow.spans
    is_unsized = spans["source"][0] == SpanSource.MARKED and np.isnan(spans["size"]).all()
    facts, advice = [Fact(key), *step_phase.facts(c)], Fact("try_size") if is_unsized else None
    if losses.of(State.RUNNING).ns >= T.NOISE_SHARE * c.lost_ns:
        facts += _in_kernel(c, losses.ns)
    # A timer that a task awaits leaves the loop free.
    if c.slow.is_event_loop and (
        losses.of(State.RUNNING) or c.grown_share("resource", Call.POLL)[State.TIMER] < 0.5
    ):
        facts.append(Fact("event_loop"))
    return Claim("application", losses, basis, facts, Order.FALLBACK, advice=advice)


def _in_kernel(c: Contrast, lost_ns: float) -> list[Fact]:
    seen = c.samples(Focus((State.RUNNING,)))
    grown = seen.by(lambda one: filter(None, [one.doing in IN_KERNEL and kernel_work(one)]))
    shares = {work: min(ns / max(seen.ns, 1), 1) for work, ns in grown.items()}
    return [
        Fact("in_kernel", work=work, by_ns=shares[work] * lost_ns)
        for work in sorted(shares, key=lambda work: -shares[work])
        if shares[work] >= T.MINOR_SHARE
    ]
