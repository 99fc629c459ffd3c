"""Finds the time in which nothing was slow, so that a long recording need not keep its detail.

It errs towards keeping: the diagnosis can explain only what is left.
"""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import by_name
from tailcause.analysis.compare.core_speed import on_fast_core_ns
from tailcause.analysis.detect.detector import (
    MIN_REFERENCE_SPANS,
    detect,
)
from tailcause.analysis.window import Window
from tailcause.model.tables import (
    MS,
    SECOND,
    SUMMED,
    Ints,
    SpanSource,
    Table,
    float_lengths_ns,
    lengths_ns,
    table,
)
from tailcause.model.telemetry import Telemetry
from tailcause.model.verdicts import JobId

_KEPT_EVERY_NS, _KEPT_FOR_NS = 17 * SECOND, SECOND  # a prime cannot fall in step with a timer
_KEPT_SPANS = 2  # at least, so that they can be told from a single slow one
_KEPT_SLOWEST = 20, 300  # at least and at most
_KEPT_AROUND_NS = 3 * SECOND  # an incident's aftermath, and then normal spans to compare with
_KEPT_AROUND_TIMES = 6  # of a small incident's loss
_MIN_CALM_NS = 100 * MS  # less saves nothing
_Intervals = tuple[Ints, Ints]


def stretches(seen: Telemetry) -> Table:
    """Of some minutes of one job, from their clock, any one GPU call, and the spans that began in
    them, with the first calls of the next minutes."""
    spans, (first_ns, last_ns) = seen["spans"], seen["clock"]["t_ns"][[0, -1]]
    # Steps that are inferred from CUDA calls need the whole ledger.
    is_inferred = len(seen["gpu_calls"]) and np.all(spans["source"] == SpanSource.SOCKET)
    if not len(spans) or is_inferred:
        return np.zeros(0, SUMMED)
    sighted = seen["open_spans"]
    open_ns = sighted["start_ns"][sighted["end_ns"] > last_ns - _KEPT_AROUND_NS]
    # A start-up lies before its first span.
    warm_ns = spans["end_ns"][spans["is_first"] > 0].max(initial=first_ns + _KEPT_AROUND_NS)
    # Only some sources show their open spans, so a silence at the end may be a hang.
    heard_ns = spans["end_ns"][spans["end_ns"] <= last_ns].max(initial=first_ns)
    ending_ns = open_ns.min(initial=heard_ns - _KEPT_AROUND_NS)
    kept = [(np.array([first_ns, ending_ns]), np.array([warm_ns, last_ns]))]
    for named in by_name(Job(seen, JobId())).values():
        kept += _worth_keeping(named)
    start_ns, end_ns = Window(*map(np.concatenate, zip(*kept, strict=True))).intervals()
    calm = table(SUMMED, len(start_ns) - 1, start_ns=end_ns[:-1], end_ns=start_ns[1:])
    return calm.compress((lengths_ns(calm) >= _MIN_CALM_NS) & (calm["start_ns"] >= first_ns))


def _worth_keeping(spans: Table) -> Iterator[_Intervals]:
    start_ns, end_ns = spans["start_ns"], spans["end_ns"]
    if len(spans) < MIN_REFERENCE_SPANS:
        yield start_ns, end_ns
        return
    # Runs of spans at fixed times, whatever they took, stand for the normal ones.
    ticks_ns = np.arange(end_ns[0], end_ns[-1], _KEPT_EVERY_NS)
    firsts, lasts = np.searchsorted(end_ns, [ticks_ns, ticks_ns + _KEPT_FOR_NS])
    for first, last in zip(firsts, np.maximum(lasts, firsts + _KEPT_SPANS), strict=True):
        yield start_ns[first:last], end_ns[first:last]
    dur_ns = float_lengths_ns(spans)
    count = np.clip(round(len(spans) / 100), *_KEPT_SLOWEST)
    tail = np.argpartition(dur_ns, -count)[-count:]
    yield start_ns[tail], end_ns[tail]
    own_ns = on_fast_core_ns(spans)
    found = detect(spans, own_ns)
    for rows in found.incidents:
        lost_ns = (own_ns[rows] - found.expected_ns[rows]).sum()
        around_ns = int(min(_KEPT_AROUND_TIMES * lost_ns, _KEPT_AROUND_NS))
        yield start_ns[rows] - around_ns, end_ns[rows] + around_ns
    # What we put down to a slower core, the diagnosis may not, and then it needs a sample.
    for rows in detect(spans, dur_ns.clip(1)).incidents:
        rows = rows[end_ns[rows] <= end_ns[rows[0]] + _KEPT_FOR_NS]
        yield start_ns[rows], end_ns[rows]
