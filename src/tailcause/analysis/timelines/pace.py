"""How much of each span is owed to a slower core and not to more work.

The probes, or else `span()`, time a fixed piece of work beside the job. How strongly the job's
own code follows that yardstick differs from job to job, so it is fitted to the spans.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.sizes import SizeCurve
from tailcause.analysis.timelines.build import Timelines
from tailcause.analysis.timelines.overlay import cut
from tailcause.analysis.window import Window
from tailcause.model.columns import blockwise, constant
from tailcause.model.states import State
from tailcause.model.tables import (
    KERNEL_PHASES,
    Activity,
    Floats,
    Ints,
    Phase,
    Table,
    convert,
    groups,
    is_in,
    lengths_ns,
)

_WORK_QUANTILES = T.FAST_WORK_QUANTILE, T.SLOW_WORK_QUANTILE
_EDGES = np.dtype([("start_ns", "i8"), ("end_ns", "i8")])
_MEASURES = ("run_ns", "queued_ns", "pace")


def measure(spans: Table, tids: Ints, read: Callable[[int, int], Timelines]) -> list[Floats]:
    """Three columns: each span's time on a CPU, in the run queue, and the yardstick meanwhile."""
    if not tids.any():
        return [constant(0.0, len(spans)) for _ in _MEASURES]
    found: list[Table] = [np.zeros(len(spans), np.float32) for _ in _MEASURES]
    for rows in runs(spans["end_ns"], T.PACE_RUN_NS):
        run = spans[rows]
        run = convert(run, _EDGES, start_ns=run["start_ns"] + run["queue_ns"])
        period_ns = np.array([[run["start_ns"].min()], [run["end_ns"].max()]])
        for tid, members in groups(tids[rows]).items():
            if tid:
                timelines = read(*period_ns.ravel().tolist())
                timeline = _setting_pace(cut(timelines[tid], *period_ns)[1], timelines.phases(tid))
                for column, own in zip(found, _measure(run.take(members), timeline), strict=True):
                    column[rows][members] = own
    return found


def runs(end_ns: Ints, length_ns: int) -> Iterator[slice]:
    """Cuts times that are in order into stretches of that length."""
    first = 0
    while first < len(end_ns):
        until_ns = end_ns[first] + length_ns - (end_ns[first] - end_ns[0]) % length_ns
        last = first + max(int(np.searchsorted(end_ns[first:], until_ns)), 1)
        yield slice(first, last)
        first = last


def slowed_ns(spans: Table, measures: list[Floats]) -> Floats | None:
    """None where the core's speed was not measured."""
    run_ns, queued_ns, pace = measures
    marked = _steady(spans["pace_ns"], np.float32) if spans["pace_ns"].any() else np.zeros(0)
    is_marked = marked.any()
    if not (is_marked or pace.any()) or np.count_nonzero(run_ns) < 2 * T.PACE_BAND_SPANS:
        return None
    level = _level(marked if is_marked else pace)
    if is_marked and pace.any():
        np.sqrt(np.multiply(level, _level(pace), level), level)
    curve = SizeCurve(spans["size"], np.maximum(run_ns, 1), constant(False, len(spans)))
    ratio = blockwise(
        lambda ns, size: (np.maximum(ns, 1) / curve.expected_ns(size)).astype(np.float32),
        run_ns,
        spans["size"],
    )
    levels, stretches, fast_ratio = _fit(level, ratio, run_ns > 0)
    waited = np.median(blockwise(lambda a, b: a / np.maximum(b, 1), queued_ns, run_ns))

    def added_ns(run_ns: Floats, queued_ns: Floats, level: Floats, ratio: Floats) -> Floats:
        # No span is corrected to below what it would take on a fast core.
        share = 1 - 1 / np.clip(ratio / fast_ratio, 1, np.interp(level, levels, stretches))
        # The job's other threads on this core slow down with it.
        return np.asarray((run_ns + np.minimum(queued_ns, run_ns * waited)) * share, np.float32)

    return blockwise(added_ns, run_ns, queued_ns, level, ratio)


def roughly_slowed_ns(spans: Table) -> Floats:
    """From the spans' own yardstick, for a look that cannot wait for the ledger."""
    level = _level(marked) if (marked := _steady(spans["pace_ns"])).any() else 1
    stretch = np.minimum(level, T.MAX_STRETCH_TIMES) ** T.USUAL_SENSITIVITY_POWER
    return np.asarray(lengths_ns(spans) * (1 - 1 / stretch))


def _setting_pace(rows: Table, phases: Table) -> Table:
    """Where the GPU is often behind, a slower core only launches kernels with less of a lead."""
    launches = phases.compress(is_in(phases["value"], KERNEL_PHASES))
    behind_ns = lengths_ns(launches) @ (launches["kind"] == Activity.GPU_BUSY)
    if behind_ns <= T.SEEN_WAIT_SHARE * lengths_ns(phases).sum():
        return rows
    return rows.compress((Window.of(launches).shares(rows) == 0) | (rows["state"] == State.GPU))


def _measure(spans: Table, rows: Table) -> list[Floats]:
    # A thread that calls CUDA but is not seen to wait may spin, which no core does any faster.
    waited_ns = rows["dur_ns"] @ (rows["state"] == State.GPU)
    if (rows["what"][rows["state"] == State.GPU] >= min(Phase)).any():
        waited_ns = 0  # the GPU's events show its waits
    rows = rows[:0] if 0 < waited_ns < T.SEEN_WAIT_SHARE * rows["dur_ns"].sum() else rows
    running, queued = (rows.compress(rows["state"] == s) for s in (State.RUNNING, State.RUNNABLE))
    timed = running.compress(running["who"] > 0)
    pace = _within(spans, timed, _steady(timed["who"])) / np.maximum(_within(spans, timed), 1)
    return [_within(spans, running), _within(spans, queued), pace]


def _level(times_ns: Floats) -> Floats:
    fast_ns = np.quantile(times_ns[times_ns > 0], T.FAST_PACE_QUANTILE, overwrite_input=True)
    return np.asarray(np.maximum(level := times_ns / float(fast_ns), 1, out=level))


def _steady(samples: Table, kind: type = float) -> Floats:
    """An interrupt can hit any one measurement."""
    values: Floats = samples.astype(kind)
    if len(values) > 2:
        low, high = np.minimum(values[:-2], values[2:]), np.maximum(values[:-2], values[2:])
        values[1:-1] = np.clip(values[1:-1], low, high)  # the median of each three
    return values


def _within(spans: Table, rows: Table, weights: Floats | float = 1) -> Floats:
    """The rows' weighted time inside each span. They must not overlap."""
    if not len(rows):
        return np.zeros(len(spans))
    amounts = rows["dur_ns"].astype(float) * weights
    totals, origin_ns = np.cumsum(amounts), rows["start_ns"][0]
    edges = np.column_stack([rows["start_ns"], rows["end_ns"]]).ravel() - origin_ns
    values = np.column_stack([totals - amounts, totals]).ravel()
    start, end = (
        np.interp(spans[edge] - origin_ns, edges, values) for edge in ("start_ns", "end_ns")
    )
    return np.asarray(end - start)


def _fit(level: Floats, cpu_ratio: Floats, use: Table) -> tuple[Floats, Floats, float]:
    """Some levels, the most that each stretches the job's CPU time, and the unstretched ratio."""
    edges = np.array(T.PACE_LEVEL_TIMES, level.dtype)
    band = blockwise(lambda some: np.asarray(np.searchsorted(edges, some), np.uint8), level)
    masks = (use & (band == number) for number in range(len(edges) + 1))
    bands = [
        (np.median(level[x]), *np.quantile(cpu_ratio[x], _WORK_QUANTILES, overwrite_input=True))
        for x in masks
        if np.count_nonzero(x) >= T.PACE_BAND_SPANS
    ]
    if len(bands) < 2:
        return np.ones(1), np.ones(1), 1
    levels, fast_ratios, ratios = np.array(bands, float).T
    # Bounded, in case the job also did more work whenever the core was slow.
    limit = np.minimum(1 + T.MAX_SENSITIVITY_TIMES * (levels / levels[0] - 1), T.MAX_STRETCH_TIMES)
    stretches = np.maximum.accumulate(np.clip(ratios / fast_ratios[0], 1, limit))
    return levels, stretches, float(fast_ratios[0])
