"""How much work an inferred step had."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailcause.analysis.breakdown.cuda_steps.period import CALL_NOISE_NS
from tailcause.analysis.breakdown.sizes import FAR_FENCE_POWER, OUTLIER_QUANTILE, most_usual
from tailcause.model import thresholds as T
from tailcause.model.tables import Floats, GpuFunction, Ints, Mask, Table

_FLOOR_STEPS = 17  # most of so many steps only decode


def copied_bytes(calls: Table, begun_ns: Ints) -> Floats | None:
    """What the process sent to the GPU before each step's last call began, if that varies."""
    copies = calls[calls["function"] == GpuFunction.COPY_IN]
    step = np.searchsorted(begun_ns, copies["start_ns"])
    found = np.bincount(step, copies["bytes"], len(begun_ns) + 1)[1:-1].astype(float)
    low, high = np.quantile(found, [1 - OUTLIER_QUANTILE, OUTLIER_QUANTILE])
    return found if high > T.RISE_TIMES * low else None


def have_grown(size: Floats) -> Mask:
    """Against the last few too, as behind a stall requests pile up and every batch is large."""
    before = sliding_window_view(np.pad(size, (T.MIN_SAMPLES, 0))[:-1], T.MIN_SAMPLES)
    return np.asarray(size > T.RISE_TIMES * before.max(axis=1).clip(np.median(size)))


def lined_up(size: Floats, dur_ns: Floats) -> Floats:
    """An engine that schedules ahead sends a batch while it still awaits the one before."""

    def fit(guess: Floats) -> float:
        return float((guess - guess.mean()) @ np.log(dur_ns.clip(1)))

    return max(size, np.r_[size[0], size[:-1]], key=fit)


def against_neighbours(waited_ns: Floats) -> Floats:
    """Each step's wait over that of the quicker steps around it. A slower GPU raises both."""
    padded = np.pad(waited_ns, _FLOOR_STEPS // 2, "edge")
    floor_ns = np.quantile(sliding_window_view(padded, _FLOOR_STEPS), T.NOTABLE_SHARE, axis=1)
    return np.asarray((waited_ns + CALL_NOISE_NS) / (floor_ns + CALL_NOISE_NS))


def as_sizes(times: Floats) -> Floats:
    """Negative for a step that is so long that it would be blamed on a size that nobody saw."""
    return np.where(times > most_usual(times, FAR_FENCE_POWER), -1, times)
