"""What is usual for spans of one name and size.

It comes from the calmest blocks of spans, so an incident can fill most of a recording without
raising it.
"""

import numpy as np

from tailcause.analysis.breakdown.sizes import (
    FAR_FENCE_POWER,
    FEW_GROUPS,
    MANY_GROUPS,
    OUTLIER_QUANTILE,
    SizeCurve,
    most_usual,
    pieces_of,
    rough_ratio,
)
from tailcause.model import thresholds as T
from tailcause.model.columns import blockwise, constant, is_constant
from tailcause.model.rows import is_sorted
from tailcause.model.tables import MS, Floats, Ints, Mask, Table

_TOLERATED_AT_LOG_MS = (1.5, 4)  # from 30 ms to 10 s, the share that is put up with falls
_ALARM_SIGMAS = 7  # a cumulative sum of calm spans stays below this for hours


class Baseline:
    """What is normal for some spans, and how much more is an alarm."""

    def __init__(self, spans: Table, dur_ns: Floats) -> None:
        log_ms = np.log10(np.median(dur_ns) / MS)
        floor = float(np.interp(log_ms, _TOLERATED_AT_LOG_MS, (T.NOTABLE_SHARE, T.NOISE_SHARE)))
        self._most_size = most_usual(spans["size"], FAR_FENCE_POWER)
        known = spans["size"][spans["size"] <= self._most_size]
        self._usual_size = float(np.quantile(known, 0.5, method="lower")) if len(known) else 0
        del known  # it may be as long as the log
        size = self._sizes(spans)
        self._has_pieces = (pieces := pieces_of(spans)) is not None
        size = size if pieces is None else constant(np.nan, len(size))
        each_ns = dur_ns if pieces is None else dur_ns / pieces
        self.is_calm = _calm(rough_ratio(size, each_ns), spans["start_ns"], floor / 2)
        self._curve = SizeCurve(size, each_ns, self.is_calm)
        expected_ns = self.expected_ns(spans)
        self.usual_ns = float(
            expected_ns[0] if is_constant(expected_ns) else np.median(expected_ns)
        )
        calm = blockwise(self.slowdown, dur_ns, expected_ns)[self.is_calm]
        tail = float(np.quantile(calm, OUTLIER_QUANTILE, overwrite_input=True))
        sigma = float(np.minimum(calm, tail, out=calm).std())
        self.tolerance = max(floor, (1 - T.NOTABLE_SHARE) * sigma)  # put up with for ever
        self.alarm = max(_ALARM_SIGMAS * sigma, 2 * max(tail, floor))

    def _sizes(self, spans: Table) -> Floats:
        """Far more work than usual is no excuse for being slow, but a cause of it."""
        is_huge = (size := spans["size"]) > self._most_size
        return np.where(is_huge, self._usual_size, size) if is_huge.any() else size

    def expected_ns(self, spans: Table) -> Floats:
        if self._has_pieces and (pieces := pieces_of(spans)) is not None:
            each_ns = self._curve.expected_ns(constant(np.nan, len(pieces)))
            if is_constant(pieces):
                return constant(each_ns[0] * pieces[0], len(pieces))
            return each_ns * pieces
        return self._curve.expected_ns(self._sizes(spans))

    def slowdown(self, dur_ns: Floats, expected_ns: Floats) -> Floats:
        # A tiny message may take ten times as long without anyone noticing.
        return (dur_ns - expected_ns) / np.maximum(expected_ns, self.usual_ns)

    def is_slow(self, dur_ns: Floats, expected_ns: Floats) -> Mask:
        return blockwise(lambda *x: self.slowdown(*x) > self.tolerance, dur_ns, expected_ns)

    def is_stalled(self, dur_ns: Floats, expected_ns: Floats) -> Mask:
        """Far beyond any chance queue."""
        return blockwise(lambda *x: self.slowdown(*x) > 2 * self.alarm, dur_ns, expected_ns)


def _calm(ratio: Floats, start_ns: Ints, margin: float) -> Mask:
    width = int(np.clip(len(ratio) // FEW_GROUPS, 1, MANY_GROUPS))
    firsts = np.arange(len(ratio) // width) * width  # the last block takes what is left over
    counts = np.diff(firsts, append=len(ratio))
    means = np.add.reduceat(ratio, firsts) / counts
    off = np.repeat(means, counts)
    spreads = np.sqrt(
        np.add.reduceat(np.square(np.subtract(ratio, off, off), off), firsts) / counts
    )
    level = float(np.quantile(means, T.NOTABLE_SHARE))
    # A surge of requests may be most of the spans, and yet leave much of the time calm.
    if T.RISE_TIMES * (by_time := _level_by_time(means, firsts, start_ns)) < level:
        level = by_time
    noise = float(np.median(spreads[means <= level])) / np.sqrt(width)
    if width < T.MIN_SAMPLES + 1:
        steps = float(np.quantile(np.abs(np.diff(means)), T.NOTABLE_SHARE))
        noise = max(noise, steps * 2)
    return np.repeat(means <= level * (1 + margin) + T.CHANCE_SIGMAS * noise, counts)


def _level_by_time(means: Floats, firsts: Ints, start_ns: Ints) -> float:
    start_ns = start_ns if is_sorted(start_ns) else np.sort(start_ns)
    blocks_ns = np.diff(start_ns[np.r_[0, firsts[1:] - 1, -1]]).astype(float)
    blocks_ns = np.minimum(blocks_ns, T.MIN_REPEATS * np.median(blocks_ns))  # or mostly idle
    order = np.argsort(means)
    totals_ns = np.cumsum(blocks_ns[order])
    at = int(np.searchsorted(totals_ns, T.NOTABLE_SHARE * totals_ns[-1]))
    return float(means[order[min(at + 1, len(order) - 1)]])
