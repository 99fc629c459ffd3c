"""Finds where one trouble gave way to another, with no calm in between."""

from itertools import pairwise

import numpy as np

from tailcause.diagnosis.case import OWN_DOING, Case
from tailcause.diagnosis.detect import MIN_EXCESS_NS
from tailcause.model.findings import Incident
from tailcause.model.tables import MS, Floats, Ints, State, Table

_MIN_SPANS, _MIN_PHASE_NS = 5, 400 * MS
_MIN_GAIN = 0.3  # of the smaller side: two causes at once also trade the lead now and then
_HELPERS = len(State)


def turning_point(case: Case) -> int | None:
    """The number of the first span after the turn, if each side lost its time in another way."""
    spans, expected_ns = case.spans[:: case.stride], case.expected_ns[:: case.stride]
    if len(spans) < 2 * _MIN_SPANS:
        return None
    slow, normal = case.slow_pieces, case.normal_pieces
    usual = _by_span(normal, np.zeros(len(normal), np.int64), 1) / expected_ns.sum()
    grown = _by_span(slow, slow["span"].astype(np.int64), len(spans)) - usual * expected_ns[:, None]
    grown[:, State.QUEUED] = 0  # any slowdown makes a queue
    before = np.cumsum(grown, axis=0)
    whole, before = before[-1], before[:-1]
    after = whole - before
    gain = before.max(axis=1) + after.max(axis=1) - whole.max()
    smaller = np.minimum(*(np.maximum(side, 0).sum(axis=1) for side in (before, after)))
    end_ns, count = spans["end_ns"], np.arange(1, len(spans))
    is_turn = (
        (gain > np.maximum(_MIN_GAIN * smaller, MIN_EXCESS_NS))
        & (np.minimum(count, len(spans) - count) >= _MIN_SPANS)
        & (np.minimum(end_ns[:-1] - end_ns[0], end_ns[-1] - end_ns[1:]) >= _MIN_PHASE_NS)
    )
    return (int(np.argmax(gain * is_turn)) + 1) * case.stride if is_turn.any() else None


def _by_span(pieces: Table, span: Ints, count: int) -> Floats:
    is_helping = (pieces["hops"] > 0) & np.isin(pieces["state"], OWN_DOING)
    kind, width = np.where(is_helping, _HELPERS, pieces["state"]), _HELPERS + 1
    sums = np.bincount(span * width + kind, pieces["dur_ns"], count * width)
    return np.asarray(sums, float).reshape(count, width)


def are_distinct(found: list[Incident]) -> bool:
    """A backlog that an earlier trouble left behind is still that trouble's doing."""
    is_backlog = any(
        later.causes[0].cause == "queueing"
        and earlier.end - later.start > 3 * later.normal_ms / 1000
        for earlier, later in pairwise(found)
    )
    return not is_backlog and len({one.causes[0].cause for one in found} - {"unknown"}) > 1
