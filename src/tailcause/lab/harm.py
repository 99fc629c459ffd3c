"""Whether a fault hurt, from the workload's own latency log and nothing else.

The rule: the spans that overlap the fault took at least 30% and at least 100 ms longer, in sum,
than as many unfaulted spans of their sizes from the few seconds on either side.
"""

from pathlib import Path

import numpy as np

from tailcause.importers import latency
from tailcause.importers.values import Hints
from tailcause.lab.trials import Trial
from tailcause.model.tables import MS, SECOND, Mask, Table

MIN_SLOWDOWN, MIN_LOST_MS = 0.3, 100
_NEARBY_S, _AFTERMATH_S = 3, 0.5


def read_log(path: Path) -> Table:
    return latency.read(path, Hints()).spans


def lost_ms(spans: Table, trial: Trial, trials: list[Trial]) -> tuple[float, bool]:
    """The time lost, and whether that counts as harm."""

    def during(start: float, end: float) -> Mask:
        return np.asarray((spans["end_ns"] >= start * SECOND) & (spans["start_ns"] <= end * SECOND))

    dur_ms, size = (spans["end_ns"] - spans["start_ns"]) / MS, np.nan_to_num(spans["size"])
    is_hit = during(trial.start, trial.end)
    is_usual = during(trial.start - _NEARBY_S, trial.end + _NEARBY_S)
    for other in trials:
        if other.faults:
            is_usual &= ~during(other.start, other.end + _AFTERMATH_S)
    if not is_usual.any():
        return 0, False
    degree = int(np.ptp(size[is_usual]) > 0)
    line = np.polyfit(size[is_usual], dur_ms[is_usual], 1) if degree else [dur_ms[is_usual].mean()]
    expected_ms = float(np.polyval(line, size[is_hit]).sum())
    lost = float(dur_ms[is_hit].sum()) - expected_ms
    return lost, lost >= max(MIN_SLOWDOWN * expected_ms, MIN_LOST_MS)
