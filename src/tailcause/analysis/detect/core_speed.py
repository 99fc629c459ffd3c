"""How much of each span a slower core explains, so that it hides no incident and makes none.

`span()` and the hooks time a fixed piece of work beside the job. How closely the job follows that
yardstick differs from job to job, so it is fitted to the spans.
"""

import numpy as np

from tailcause.analysis.breakdown.sizes import SizeCurve
from tailcause.model import thresholds as T
from tailcause.model.columns import blockwise
from tailcause.model.tables import Floats, Table, float_lengths_ns

_MOST_SENSITIVITY = 2.5  # code may slow down by this many times as much as the yardstick


def slowed_ns(spans: Table, cpu_share: float = 1) -> Floats | None:
    """None where the core's speed was not measured. Takes a usual span's share on the CPU."""
    if np.count_nonzero(spans["pace_ns"]) < T.MIN_SPANS:
        return None
    level = spans["pace_ns"].astype(np.float32)
    # An interrupt can hit any one measurement, so each is the median of three.
    level[1:-1] = level[1:-1].clip(*np.sort([level[:-2], level[2:]], axis=0))
    level /= max(np.quantile(level[spans["pace_ns"] > 0], T.NOISE_SHARE), 1)
    band = (np.log(level.clip(1)) / np.log1p(T.CLOSE_SHARE)).astype(np.uint8)
    bands = np.flatnonzero(np.bincount(band) > T.MIN_SAMPLES)
    if len(bands) < 2:
        return None
    dur_ns, is_fast = float_lengths_ns(spans), band == bands[0]
    curve = SizeCurve(spans["size"], dur_ns.clip(1), np.zeros(len(spans), bool))
    ratio = blockwise(lambda ns, size: ns / curve.expected_ns(size), dur_ns, spans["size"])
    fast = min(np.quantile(ratio[is_fast], T.LEADER_SHARE), 1)
    levels = np.array([np.median(level[band == one]) for one in bands])
    seen = np.array([np.median(ratio[band == one]) for one in bands]) - fast
    # Bounded, as the job may also have had a fault whenever the core was slow.
    most = np.minimum(_MOST_SENSITIVITY * (levels / levels[0] - 1), T.MAX_SLOW_CORE_TIMES - 1)
    more = np.maximum.accumulate(seen.clip(0, most * cpu_share * fast))

    def added_ns(dur_ns: Floats, ratio: Floats, level: Floats) -> Floats:
        share = (ratio - fast).clip(0, np.interp(level, levels, more)) / ratio.clip(T.TINY)
        return np.asarray(dur_ns * share, np.float32)

    return blockwise(added_ns, dur_ns, ratio, level)


def on_fast_core_ns(spans: Table) -> Floats:
    """The durations, for a quick look that cannot wait for the ledger."""
    found = slowed_ns(spans)
    return np.asarray((float_lengths_ns(spans) - (0 if found is None else found)).clip(1))
