"""Adds up some spans' rows by state and by Python stack, to be drawn."""

import numpy as np

from tailcause.analysis.compare import sites, startup
from tailcause.analysis.compare.contrast import Contrast
from tailcause.analysis.compare.samples import Focus, Sampled, View
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.model import thresholds as T
from tailcause.model.rows import sums
from tailcause.model.state_times import Stacks, StateTimes
from tailcause.model.states import State
from tailcause.model.tables import MS

_IN_A_THREAD = Focus(tuple(state for state in State if state != State.QUEUED), View.WAITER)


def of_contrast(c: Contrast) -> StateTimes:
    slow, usual = (sums(side.rows["tid"], side.rows["dur_ns"]) for side in c.sides)
    grown = c.grown(slow, usual)
    least_ns = T.MINOR_SHARE * sum(grown.values())
    tids = sorted((t for t in grown if t and grown[t] > least_ns), key=lambda tid: -grown[tid])
    stacks = [*map(_stacks, c.sides), _in_loader(c.slow)] if c.slow.series.is_drawn else []
    # A start-up is part of its first call, and no span of its own.
    spans = int(np.count_nonzero(~startup.is_start_up(c.slow.spans)))
    return StateTimes(spans, _by_state(c.slow), _by_state(c.reference), tuple(tids[:2]), *stacks)


def of_spans(side: SpanSet) -> StateTimes:
    stacks, in_loader = _stacks(side), _in_loader(side)
    return StateTimes(len(side.spans), _by_state(side), {}, (), stacks, loader_stacks=in_loader)


def _by_state(side: SpanSet) -> dict[State, float]:
    found = sums(side.rows["state"], side.rows["dur_ns"] / MS)
    return {State(state): ms for state, ms in found.items() if ms > 0}


def _stacks(side: SpanSet, focus: Focus = _IN_A_THREAD, threads: int = 1) -> Stacks:
    sampled = Sampled(side, focus)
    ms = {stack: amount.ns / MS / threads for stack, amount in sampled.stacks.items()}
    imports_ms = sampled.unsampled_imports_ns / MS / threads
    samples = sum(amount.samples for amount in sampled.stacks.values())
    return Stacks(ms, samples, min(imports_ms, ms.get(None, 0)))


def _in_loader(side: SpanSet) -> Stacks:
    focus = sites.loading(side)
    return _stacks(side, focus, len(focus.tids)) if focus.tids else Stacks()
