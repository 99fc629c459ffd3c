"""How much of each span is owed to a slower core and not to more work.

The probes, or else `span()`, time a fixed piece of work beside the job. How strongly the job's
own code follows that yardstick differs from job to job, so it is fitted to the spans.
"""

import numpy as np

from tailcause.diagnosis.detect import rough_ratio
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.timeline import Timelines
from tailcause.model.tables import Floats, Ints, State, Table, convert, groups

_LEVELS = np.array([1.1, 1.2, 1.3, 1.45, 1.6, 1.8, 2.1])  # of the yardstick over its fast value
_MIN_SAMPLES = 5
_MAX_STRETCH, _MAX_SENSITIVITY = 2.3, 2.5


def slowed_ns(spans: Table, tids: Ints, scene: Scene) -> Floats | None:
    """None where the core's speed was not measured."""
    run_ns, queued_ns, pace = measures = np.zeros((3, len(spans)))
    for rows, timelines in scene.timelines_for(spans, tids):
        measures[:, rows] = _measure(spans.take(rows), tids[rows], timelines)
    yardsticks = [_level(times) for times in (pace, _steady(spans["pace_ns"])) if times.any()]
    if not yardsticks or np.count_nonzero(run_ns) < 2 * _MIN_SAMPLES:
        return None
    level = np.prod(yardsticks, axis=0) ** (1 / len(yardsticks))
    ratio = rough_ratio(spans["size"], np.maximum(run_ns, 1))
    stretch, fast_ratio = _fit(level, ratio, run_ns > 0)
    # No span is corrected to below what it would take on a fast core.
    share = 1 - 1 / np.clip(ratio / fast_ratio, 1, stretch)
    # The job's other threads on this core slow down with it.
    cpu_ns = run_ns + np.minimum(queued_ns, run_ns * np.median(queued_ns / np.maximum(run_ns, 1)))
    return np.asarray(cpu_ns * share)


def _measure(spans: Table, tids: Ints, timelines: Timelines) -> list[Floats]:
    """Each span's time on a CPU and in its queue, and the yardstick meanwhile."""
    spans = convert(spans, spans.dtype, start_ns=spans["start_ns"] + spans["queue_ns"])
    run_ns, queued_ns, pace = (np.zeros(len(spans)) for _ in range(3))
    for tid, members in groups(tids).items():
        rows = timelines[tid]
        running = rows.compress(rows["state"] == State.RUNNING)
        timed = running.compress(running["who"] > 0)
        run_ns[members] = _within(spans[members], running)
        queued_ns[members] = _within(spans[members], rows.compress(rows["state"] == State.RUNNABLE))
        pace[members] = _within(spans[members], timed, _steady(timed["who"]))
        pace[members] /= np.maximum(_within(spans[members], timed), 1)
    return [run_ns, queued_ns, pace]


def _level(times_ns: Floats) -> Floats:
    return np.asarray(np.maximum(times_ns / np.quantile(times_ns[times_ns > 0], 0.05), 1))


def _steady(samples: Table) -> Floats:
    """An interrupt can hit any one measurement."""
    values = samples.astype(float)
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


def _fit(level: Floats, cpu_ratio: Floats, use: Table) -> tuple[Floats, float]:
    """The most that each span's level stretches the job's CPU time, and the unstretched ratio."""
    by_level = groups(np.searchsorted(_LEVELS, level[use])).values()
    bands = [rows for rows in by_level if len(rows) >= _MIN_SAMPLES]
    if len(bands) < 2:
        return np.ones(len(level)), 1
    levels = np.array([np.median(level[use][rows]) for rows in bands])
    fast_ratio = float(np.quantile(cpu_ratio[use][bands[0]], 0.4))
    ratios = np.array([np.quantile(cpu_ratio[use][rows], 0.85) for rows in bands]) / fast_ratio
    # Bounded, in case the job also did more work whenever the core was slow.
    limit = np.minimum(1 + _MAX_SENSITIVITY * (levels / levels[0] - 1), _MAX_STRETCH)
    return np.interp(level, levels, np.maximum.accumulate(np.clip(ratios, 1, limit))), fast_ratio
