"""Puts a contrast to every rule in the registry, and gathers the answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import NamedTuple

from tailcause.analysis import allocator
from tailcause.analysis.allocator import Grant
from tailcause.analysis.breakdown import sizes
from tailcause.analysis.breakdown.series import Series, span_keys
from tailcause.analysis.compare import (
    Claim,
    Contrast,
    Losses,
    Order,
    core_speed,
    gpu_waits,
    in_line,
    kernels,
    load,
    sites,
    state_times,
    unknown,
)
from tailcause.analysis.compare.losses import Wait, losses
from tailcause.model import thresholds as T
from tailcause.model.causes import CAUSES, CauseName
from tailcause.model.rows import lengths_ns
from tailcause.model.servers import are_intervals
from tailcause.model.sites import STACK, Place
from tailcause.model.states import State
from tailcause.model.tables import Floats, Mask
from tailcause.model.verdicts import Basis, Fact, Part, Slowdown

_RULES = [
    import_module(f"tailcause.analysis.rules.{name}")
    for name in dict.fromkeys(name for entry in CAUSES.values() for name in entry.rules)
]
_OWN_WORK = ("application", "input_pipeline", "larger_input", "cold_start")
_UNCLEAR = (State.UNSEEN, State.ASLEEP, State.THREAD)  # any cause may hide in these


class Explanation(NamedTuple):
    parts: list[Part]  # worst first
    ruled_out: tuple[CauseName, ...]
    slow_core_ns: float  # of the latency lost, and in no part


def grants(c: Contrast, lost: Losses) -> list[Grant]:
    return allocator.granted(lost, (claim for rule in _RULES for claim in rule.claims(c, lost)))


def explain(c: Contrast, *, is_incident: bool = False) -> Explanation:
    """A slower core comes and goes all day, so it counts in an incident only if it dominates."""
    lost, series, parts = losses(c), c.slow.series, []
    # What it added to the spans may have been taken off them, but it also made others wait.
    known = Losses({Wait(State.RUNNING): core_speed.added_ns(c)})
    claim = unknown(known, Fact("slow_core"), order=Order.SLOW_CORE, advice=Fact("try_whole_cores"))
    held_up_ns = partial(load.held_up_ns, c)
    core, *counted = allocator.with_backlog([Grant(claim), *grants(c, lost)], held_up_ns)
    queued_shares = c.grown_share("is_queued", 1)
    queued_shares[State.QUEUED] = 0
    counted = [allocator.with_standstill(grant, queued_shares) for grant in counted]
    counted.append(Grant(replace(claim, losses=Losses()), core.backlog_ns))
    apart_ns = sum(grant.ns for grant in counted if grant.claim.order == Order.SLOW_CORE)
    if is_incident and apart_ns < T.DOMINANT_SHARE * lost.ns:
        counted = [grant for grant in counted if grant.claim.order != Order.SLOW_CORE]
    else:
        apart_ns = 0
    lost_ns = lost.ns - apart_ns
    doubts = [Fact("events_lost")] if c.scope.lost_events(c.slow.window) else []
    if series.thread_fact and series.is_guessed:
        doubts.append(series.thread_fact)
    for own in allocator.by_cause(counted, lost_ns):
        part = allocator.part(own, lost_ns, has_probes=c.scope.has_probes, doubts=doubts)
        taken_ns = sum(grant.ns for grant in own if _is_interference(c, grant.claim))
        is_listed = sum(grant.ns for grant in own) >= T.NOISE_SHARE * lost_ns
        place = _place(c, lost, own[0].claim) if is_listed else None
        part = replace(part, place=place, interference_ns=taken_ns)
        if is_incident and part.cause in _OWN_WORK and _lacks_stack(c, place):
            facts = (*part.facts, Fact("stacks_not_taken"))
            part = replace(part, facts=facts, advice=Fact("try_all_detail"))
        parts.append(replace(part, culprit=None) if series.is_guessed else part)
    ruled_out = () if doubts or not c.slow.tids else _ruled_out(c, lost, parts)
    return Explanation(parts, ruled_out, apart_ns)


def _lacks_stack(c: Contrast, place: Place | None) -> bool:
    """Whether it might have had one with all detail."""
    if place is None or place.stack or c.slow.detail_share > T.DOMINANT_SHARE:
        return False
    return any(kind == STACK for kind, _ in c.scope.labels)


def _place(c: Contrast, lost: Losses, claim: Claim) -> Place | None:
    """A queue is no one place: what its requests wait behind is all the others."""
    if claim.cause == "queueing" or not c.slow.tids:
        return claim.place
    # What a cause brought on in other states is not where it struck.
    own = CAUSES[claim.cause].states
    struck = claim.losses.of(*own) or lost.of(*own) or claim.losses
    place = claim.place or sites.locate(c, struck, is_own_work=claim.cause in _OWN_WORK)
    if place and claim.cause in ("application", "unknown"):
        place = kernels.captured(c, place, struck.ns)
    return place and replace(place, is_public=c.scope.has_sites)


def _is_interference(c: Contrast, claim: Claim) -> bool:
    """Whether the job would be better off on another node."""
    if not CAUSES[claim.cause].is_interference or claim.basis not in (
        Basis.CONFIRMED,
        Basis.MEASURED,
    ):
        return False
    if claim.is_node_at_fault is not None or claim.suspect is None:
        return bool(claim.is_node_at_fault)
    # The kernel may be working for the job, and the rest of its pod would move with it.
    task, owners = claim.suspect.task, {x.owner for x in map(c.scope.task, c.slow.pids) if x}
    is_own = task.pid in c.scope.own_pids or (task.owner is not None and task.owner in owners)
    return not (is_own or task.is_kernel)


def _ruled_out(c: Contrast, lost: Losses, parts: list[Part]) -> tuple[CauseName, ...]:
    unclear = (*_UNCLEAR, State.RUNNING) if gpu_waits.may_spin(c) else _UNCLEAR
    return tuple(
        name
        for name, entry in CAUSES.items()
        if entry.states
        and c.observed.issuperset(entry.needs)
        and lost.of(*entry.states, *unclear).ns < T.NOISE_SHARE * c.lost_ns
        and all(part.cause != name for part in parts)
    )


def slowdown(
    slow: Series,
    method: str,
    parts: Sequence[Part],
    expected_ns: Floats,
    lost_ns: float,
    is_slow: Mask | slice = slice(None),
) -> Slowdown:
    start_ns, job, steps = int(slow.spans["start_ns"].min()), slow.job, sizes.steps_of(slow.spans)
    each = 1 if steps is None else steps
    return Slowdown(
        job=job.id,
        host=job.outline.host,
        name=slow.name,
        method=method,
        start_ns=start_ns,
        end_ns=int(slow.spans["end_ns"].max()),
        start_unix=job.clock.unix_seconds(start_ns),
        parts=tuple(parts),
        slow_spans=int(sizes.counts_of(slow.spans)[is_slow].sum()),
        excess_ns=lost_ns,
        normal_ns=float((expected_ns / each).mean()),
        worst_ns=float((lengths_ns(slow.spans) / each).max()),
        span_keys=span_keys(slow.spans["start_ns"], slow.spans["end_ns"]),
        slow_intervals=len(slow.spans[is_slow]) if are_intervals(slow.spans) else None,
    )


def judge(c: Contrast, method: str | None = None, is_slow: Mask | slice = slice(None)) -> Slowdown:
    """By default, the method says what the first cause rests on."""
    (first, *others), ruled_out, core_ns = explain(c, is_incident=True)
    if core_ns > T.MINOR_SHARE * c.lost_ns:
        first = replace(first, facts=(*first.facts, Fact("slow_core_apart", ns=core_ns)))
    more = [load.preemption(c), c.slow.series.thread_fact, load.blocker(c) or load.newcomers(c)]
    if first.ns_of("pile_up") and (line := in_line.longest(c.scope, c.slow.spans)):
        more += line.facts if line.ns > T.LEADER_SHARE * first.ns_of("pile_up") else []
    first = replace(first, facts=(*first.facts, *(x for x in more if x and x not in first.facts)))
    if not method and c.slow.series.job.is_traced:
        method = "trace"
    elif not method and (not c.slow.tids or c.slow.series.is_guessed):
        method = {"larger_input": "sizes", "queueing": "queue_times"}.get(first.cause)
    times = c.expected_ns, c.lost_ns - core_ns, is_slow
    found = slowdown(c.slow.series, method or "ledger", [first, *others], *times)
    states = state_times.of_contrast(c) if c.slow.tids else None
    return replace(found, ruled_out=ruled_out, states=states)
