"""What a slower core explains, as when another guest uses the sibling hyperthread.

The probes, `span()` and the hooks time a fixed piece of work beside the job. How closely the job
follows that yardstick differs from job to job, so it is fitted to the spans.
"""

from dataclasses import replace

import numpy as np

from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.breakdown.sizes import SizeCurve
from tailcause.analysis.compare.contrast import Contrast
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.window import time_until_ns
from tailcause.model import thresholds as T
from tailcause.model.columns import blockwise
from tailcause.model.states import State
from tailcause.model.tables import Floats, Table, distinct, float_lengths_ns, is_in

_MOST_SENSITIVITY = 2.5  # code may slow down by this many times as much as the yardstick


def allowed_for(series: Series) -> Series:
    """So that it neither hides an incident nor makes one. Only time on the CPU can follow the core,
    and beside a GPU that may be a wait that spins, unless hooks timed the GPU."""
    if not series.tids.any() or series.is_guessed:
        return series
    usual = SpanSet.unweighted(series.representative())
    if usual.scope.gpus and not series.is_hooked:
        return series
    rows = usual.rows.compress(
        (usual.sample.dur_ns <= np.median(series.dur_ns, overwrite_input=True))[usual.rows["span"]]
    )
    cpu_ns = rows["dur_ns"] @ (rows["thread_state"] == State.RUNNING)
    pace_ns = series.spans["pace_ns"]
    if not (pace_ns.any() or series.is_hooked) and usual.scope.has_probes:
        pace_ns = _probed_pace_ns(series)
    cpu_share = cpu_ns / max(rows["dur_ns"].sum(), 1)
    return replace(series, slowed_ns=_slowed_ns(series.spans, pace_ns, cpu_share))


def _probed_pace_ns(series: Series) -> Floats:
    """For spans that bring no yardstick, that of their threads meanwhile."""
    found, tids = np.zeros(len(series), np.float32), tuple(distinct(series.tids))
    for at in series.blocks():
        edges_ns = np.array([series.spans[edge][at] for edge in ("start_ns", "end_ns")])
        rows = series.job.read(edges_ns.min(), edges_ns.max(), ["ledger"], tids).telemetry["ledger"]
        is_timed = (rows["state"] == State.RUNNING) & (rows["who"] > 0)
        rows = rows.compress(is_timed & is_in(rows["tid"], tids))
        ran_ns = np.diff(time_until_ns(rows, edges_ns), axis=0)[0]
        rows["dur_ns"] *= _bounded(rows["who"]).astype(int)
        found[at] = np.diff(time_until_ns(rows, edges_ns), axis=0)[0] / ran_ns.clip(1)
    return found


def _slowed_ns(spans: Table, pace_ns: Table, cpu_share: float) -> Floats | None:
    """None where the core's speed was not measured."""
    if np.count_nonzero(pace_ns) < T.MIN_SPANS:
        return None
    level = pace_ns.astype(np.float32)
    # Each is the median of three.
    level[1:-1] = level[1:-1].clip(*np.sort([level[:-2], level[2:]], axis=0))
    level /= max(float(np.quantile(level[pace_ns > 0], T.NOISE_SHARE)), 1)
    band = (np.log(level.clip(1)) / np.log1p(T.CLOSE_SHARE)).astype(np.uint8)
    bands = np.flatnonzero(np.bincount(band) > T.MIN_SAMPLES)
    if len(bands) < 2:
        return None
    dur_ns, is_fast = float_lengths_ns(spans), band == bands[0]
    curve = SizeCurve(spans["size"], np.maximum(dur_ns, 1, out=dur_ns), np.zeros(len(spans), bool))
    ratio = blockwise(lambda ns, size: ns / curve.expected_ns(size), dur_ns, spans["size"])
    fast = min(np.quantile(ratio[is_fast], T.LEADER_SHARE, overwrite_input=True), 1)
    levels = np.array([np.median(level[band == one]) for one in bands])
    seen = np.array([np.median(ratio[band == one], overwrite_input=True) for one in bands]) - fast
    # Bounded, as the job may also have had a fault whenever the core was slow.
    most = np.minimum(_MOST_SENSITIVITY * (levels / levels[0] - 1), T.MAX_SLOW_CORE_TIMES - 1)
    more = np.maximum.accumulate(seen.clip(0, most * cpu_share * fast))

    def added_ns(dur_ns: Floats, ratio: Floats, level: Floats) -> Floats:
        share = (ratio - fast).clip(0, np.interp(level, levels, more)) / ratio.clip(T.TINY)
        return np.asarray(dur_ns * share, np.float32)

    return blockwise(added_ns, dur_ns, ratio, level)


def on_fast_core_ns(spans: Table) -> Floats:
    """The durations, for a quick look that cannot wait for the ledger."""
    found = _slowed_ns(spans, spans["pace_ns"], 1)
    return np.asarray((float_lengths_ns(spans) - (0 if found is None else found)).clip(1))


def times(c: Contrast) -> float | None:
    """How much longer the core may have taken for the same work, if its speed was measured."""
    paces_ns = []
    for side in c.sides:
        timed = side.rows.compress(
            (side.rows["state"] == State.RUNNING) & (side.rows["holder"] > 0)
        )
        marked = side.spans["pace_ns"]
        paces_ns.append([_typical(timed["holder"], timed["dur_ns"]), _typical(marked, marked > 0)])
    if not (
        ratios := [slow / usual for slow, usual in zip(*paces_ns, strict=True) if slow * usual]
    ):
        return None
    # A job's own code may follow that yardstick more than in proportion.
    return float(np.clip(np.mean(ratios) ** 2, 1, T.MAX_SLOW_CORE_TIMES))


def _typical(pace_ns: Table, weights: Table) -> float:
    is_timed = weights > 0
    return (
        float(np.average(_bounded(pace_ns[is_timed]), None, weights[is_timed]))
        if is_timed.any()
        else 0
    )


def _bounded(pace_ns: Table) -> Table:
    """An interrupt can hit any one measurement."""
    usual_ns = np.quantile(pace_ns, T.NOTABLE_SHARE) if len(pace_ns) else 0
    return np.asarray(np.minimum(pace_ns, T.MAX_SLOW_CORE_TIMES * usual_ns))
