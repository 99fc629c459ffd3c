"""The job spun, or slept and tried again. That is a wait, for whatever was late."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tailcause.analysis.compare import Claim, Contrast, Focus, Losses, Order, sites, unknown
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.limits import MAX_THREADS
from tailcause.model import thresholds as T
from tailcause.model.notes import Task
from tailcause.model.rows import is_in
from tailcause.model.sites import Doing, Place
from tailcause.model.states import State
from tailcause.model.tables import Call
from tailcause.model.verdicts import Basis, Fact, Suspect

_OPENMP = re.compile(r"lib[gi]?omp")
_RUNNING, _YIELDING, _SLEEPING = (Focus((x,)) for x in (State.RUNNING, State.RUNNABLE, State.TIMER))


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    least_ns = T.NOISE_SHARE * c.lost_ns
    if (ready := lost.of(State.RUNNING).plus(lost.own(c, State.RUNNABLE))).ns >= least_ns:
        yield from _spinning(c, lost, ready)
    if (sleeps := lost.of(State.TIMER)).ns >= least_ns:
        yield from _retrying(c, sleeps)


def _spinning(c: Contrast, lost: Losses, ready: Losses) -> Iterator[Claim]:
    def spun_ns(focus: Focus) -> float:
        if not c.scope.has_spin_samples:  # as in most jobs, and samples are dear to sort out
            return 0
        return c.samples(focus).of_those(lambda one: one.doing == Doing.SPINNING)

    in_loop_ns = c.stacks(_RUNNING).of_those(lambda one: one and one.is_spinning)
    ticks_ns = max(spun_ns(_RUNNING), in_loop_ns)
    if ticks_ns + spun_ns(_YIELDING) < T.NOTABLE_SHARE * ready.ns:  # most ticks fall on its test
        return
    spins = c.samples(_RUNNING).where(lambda one: one.doing == Doing.SPINNING)
    library = spins.leader(lambda one: one.library)
    place = Place(
        state="spin",
        call=spins.leader(lambda one: one.call),
        library=library,
        symbol=spins.leader(lambda one: one.library == library and one.function) or None,
        stack=sites.stack(c.stacks(_RUNNING)),
    )
    facts = [Fact("spinning")]
    if task := _late(c, ready.ns):
        losses = lost.of(State.RUNNING).plus(lost.held(State.RUNNABLE, task.tid))
        yield _for(c, task, losses, facts, place)
    elif _OPENMP.match(library or ""):
        yield from _for_own_pool(c, lost.of(State.RUNNING), place)
    elif c.scope.gpus:  # as CUDA's waits do, which another rule may explain
        yield replace(unknown(lost.of(State.RUNNING), *facts, order=Order.UNPLACED), place=place)
    else:
        yield _for_unseen(lost.of(State.RUNNING), facts, place)


def _for_own_pool(c: Contrast, losses: Losses, place: Place) -> Iterator[Claim]:
    """OpenMP's threads spin until the last of them is done, which may have had no CPU."""
    others = [tid for tid in c.scope.threads(c.slow.pids) if tid not in c.slow.tids]
    facts, advice = [Fact("openmp_wait")], Fact("try_spare_cpu")
    claim = Claim("cpu_contention", losses, Basis.MEASURED, facts, Order.SPECIFIC, place=place)
    yield replace(claim, advice=advice, most_ns=c.growth_in(others)[State.RUNNABLE])
    yield replace(
        unknown(losses, Fact("openmp_unseen"), order=Order.UNPLACED, advice=advice), place=place
    )


def _retrying(c: Contrast, sleeps: Losses) -> Iterator[Claim]:
    seen, rows = c.samples(_SLEEPING), c.sampled(_SLEEPING)[0].rows
    again = seen.where(lambda one: one.doing in (Doing.RETRYING, Doing.SLEEPING_AGAIN))
    is_loops_timer = c.slow.overlaps and (rows["resource"] == Call.POLL).mean() > 0.5
    if again.ns < 0.5 * sleeps.ns or is_loops_timer or not _sleeps_more_often(c):
        return
    # Failures are looked for only once the job is seen to be slow, so few stand for all.
    failed = again.where(lambda one: one.doing == Doing.RETRYING)
    place, facts = sites.of(c, _SLEEPING), [Fact("retrying")]
    if is_named := sum(x.samples for x in failed.slow.values()) >= T.MIN_SAMPLES:
        most = max(failed.slow, key=lambda one: failed.slow[one].ns)
        place = replace(place, call=most.call, object=most.object or None)
    if task := _late(c, sleeps.ns):
        yield _for(c, task, sleeps, facts, place)
    elif is_named:
        yield _for_unseen(sleeps, facts, place)
    else:  # it may as well be pacing itself
        yield Claim("application", sleeps, Basis.MEASURED, facts, Order.UNPLACED, place=place)


def _sleeps_more_often(c: Contrast) -> bool:
    """One long sleep may come right after another too. Slices of short ones are many as well."""
    slow, usual = (
        len(side.in_state(State.TIMER)) / len(side.sampled) for side in (c.slow, c.reference)
    )
    return slow > usual + T.RISE_TIMES  # one more is a pause, and not a loop


def _for(c: Contrast, task: Task, losses: Losses, facts: list[Fact], place: Place) -> Claim:
    who = Suspect(task, losses.ns, 1)
    claim = Claim("peer", losses, Basis.MEASURED, facts, Order.SPECIFIC, place=place)
    if task.pid in c.slow.pids:
        return replace(claim, cause="application", facts=[*facts, Fact("busy_thread", thread=task)])
    advice = Fact("try_partner", who=who)
    return replace(claim, facts=[*facts, Fact("busy_partner", who=who)], suspect=who, advice=advice)


def _for_unseen(losses: Losses, facts: list[Fact], place: Place) -> Claim:
    facts, advice = [*facts, Fact("awaited_unseen")], Fact("try_awaited")
    return Claim("peer", losses, Basis.INFERRED, facts, Order.UNPLACED, advice=advice, place=place)


def _late(c: Contrast, waited_ns: float) -> Task | None:
    """The one other thread of the job that worked through the wait. A thread that is always busy
    is a bystander, unless it usually spins too: then it is the other side."""
    others = [tid for tid in c.scope.threads(c.scope.own_pids) if tid not in c.slow.tids]
    found = []
    for tid in others[:MAX_THREADS]:
        busy, spun = _shares(c.slow, [tid])
        usual_busy, usual_spun = _shares(c.reference, c.counterparts([tid]))
        has_more_to_do = busy > usual_busy + T.NOTABLE_SHARE
        spins_less = usual_spun >= T.NOISE_SHARE and spun < 0.5 * usual_spun
        if busy * c.slow.sum_ns >= 0.5 * waited_ns and (has_more_to_do or spins_less):
            found.append(tid)
    return c.scope.task(found[0]) if len(found) == 1 else None


def _shares(side: SpanSet, tids: list[int]) -> tuple[float, float]:
    """Of the spans' time, how much those threads were at work, and how much of that they spun."""
    by_state = side.time_of(tids)
    busy_ns = by_state[[State.RUNNING, State.GC, State.IMPORT, State.DISK, State.NETWORK]].sum()
    rows = np.concatenate([side.scope.samples(tid) for tid in (0, *tids)])
    rows = side.window.touching(rows[is_in(rows["state"], (State.RUNNING, State.RUNNABLE))])
    spun = (rows["doing"] == Doing.SPINNING).sum() / max(len(rows), 1)
    return float(busy_ns / max(by_state.sum(), 1)), float(spun)
