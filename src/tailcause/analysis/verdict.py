"""Puts a comparison to every rule in the registry, and gathers the answer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

from tailcause.analysis import gpu_waits, kernels, preemption, sites
from tailcause.analysis import thresholds as T
from tailcause.analysis.allocator import allocate
from tailcause.analysis.claims import Claim
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.interference import is_interference
from tailcause.analysis.losses import Losses, losses
from tailcause.analysis.sampled import Focus, View
from tailcause.analysis.series import Series, requests, span_keys
from tailcause.analysis.side import Side
from tailcause.analysis.sizes import steps_of
from tailcause.model.causes import CAUSES, CauseName
from tailcause.model.servers import are_intervals
from tailcause.model.sites import Place
from tailcause.model.states import State
from tailcause.model.tables import MS, Floats, Mask, lengths_ns, sums
from tailcause.model.verdicts import Breakdown, Part, Slowdown

_RULES = [
    import_module(f"tailcause.analysis.rules.{name}")
    for name in dict.fromkeys(name for entry in CAUSES.values() for name in entry.rules)
]
_OWN_WORK = ("application", "input_pipeline", "larger_input", "cold_start")
_IN_A_THREAD = (State.HELPER, *(state for state in State if state != State.QUEUED))
_UNCLEAR = (State.UNSEEN, State.ASLEEP, State.THREAD)  # any cause may hide in these


def explain(c: Comparison) -> tuple[list[Part], tuple[CauseName, ...]]:
    """The parts, worst first, and what was ruled out."""
    lost, lost_events = losses(c), c.scope.lost_events(c.slow.window)
    claims = [claim for rule in _RULES for claim in rule.claims(c, lost)]
    parts = allocate(
        lost,
        claims,
        has_probes=c.scope.has_probes,
        lost_events=lost_events,
        locate=partial(_place, c, lost),
        is_interference=partial(is_interference, c),
    )
    return parts, () if lost_events or not c.slow.tids else _ruled_out(c, lost, parts)


def _place(c: Comparison, lost: Losses, claim: Claim) -> Place | None:
    """A queue is no one place: what its requests wait behind is all the others."""
    if claim.cause is None or claim.cause == "queueing":
        return None
    if not c.slow.tids:
        return claim.place
    is_own_work = claim.cause in _OWN_WORK
    # What a cause brought on in other states is not where it struck.
    own = CAUSES[claim.cause].states
    struck = claim.losses.of(*own) or lost.of(*own) or claim.losses
    place = claim.place or sites.locate(c, struck, is_own_work=is_own_work)
    if place and claim.cause in ("application", "unknown"):
        place = kernels.captured(c, place, struck.ns)
    return place and replace(place, is_public=c.scope.has_sites)


def _ruled_out(c: Comparison, lost: Losses, parts: list[Part]) -> tuple[CauseName, ...]:
    unclear = (*_UNCLEAR, State.RUNNING) if gpu_waits.may_spin(c) else _UNCLEAR
    return tuple(
        name
        for name, entry in CAUSES.items()
        if entry.states
        and c.observed.issuperset(entry.needs)
        and lost.of(*entry.states, *unclear).ns < T.MIN_PART_SHARE * c.lost_ns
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
    start_ns, job = int(slow.spans["start_ns"].min()), slow.job
    steps = steps_of(slow.spans)
    counts, each = (requests(slow.spans), 1) if steps is None else (steps, steps)
    return Slowdown(
        job=job.id,
        host=job.outline.host,
        name=slow.name,
        method=method,
        start_ns=start_ns,
        end_ns=int(slow.spans["end_ns"].max()),
        start_unix=job.clock.unix_seconds(start_ns),
        parts=tuple(parts),
        slow_spans=int(counts[is_slow].sum()),
        excess_ns=lost_ns,
        normal_ns=float((expected_ns / each).mean()),
        worst_ns=float((lengths_ns(slow.spans) / each).max()),
        span_keys=span_keys(slow.spans),
        slow_intervals=len(slow.spans[is_slow]) if are_intervals(slow.spans) else None,
    )


def judge(c: Comparison, method: str, is_slow: Mask | slice = slice(None)) -> Slowdown:
    (first, *others), ruled_out = explain(c)
    more = filter(None, (preemption.fact(c), c.slow.series.thread_fact))
    first = replace(first, facts=(*first.facts, *more))
    found = slowdown(c.slow.series, method, [first, *others], c.expected_ns, c.lost_ns, is_slow)
    return replace(found, ruled_out=ruled_out, breakdown=_breakdown(c) if c.slow.tids else None)


def _breakdown(c: Comparison) -> Breakdown:
    def by_state_ms(side: Side) -> dict[State, float]:
        found = sums(side.states, side.pieces["dur_ns"] / MS)
        return {State(state): ms for state, ms in found.items() if ms > 0}

    slow, usual = (sums(s.pieces["tid"], s.pieces["dur_ns"]) for s in (c.slow, c.reference))
    grown = c.grown(slow, usual)
    least_ns = T.MAIN_CPU_SHARE * sum(grown.values())
    tids = sorted((t for t in grown if t and grown[t] > least_ns), key=lambda tid: -grown[tid])
    slow_ms, normal_ms = by_state_ms(c.slow), by_state_ms(c.reference)
    stacks = c.stacks(Focus(_IN_A_THREAD, View.WAITER))
    flames: list[dict[tuple[str, ...], float]] = [defaultdict(float), defaultdict(float)]
    for flame, amounts in zip(flames, (stacks.slow, stacks.usual), strict=True):
        for stack, amount in amounts.items():
            flame[stack.frames if stack else ()] += amount.ns / MS
    return Breakdown(len(c.slow.spans), slow_ms, normal_ms, tuple(tids[:2]), *flames)
