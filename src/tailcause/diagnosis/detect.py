"""Finds the slow stretches among spans of one name.

The baseline comes from the calmest blocks of spans, so an incident can fill most of a recording
without raising it. One cumulative sum then catches both a single stall and a sustained slowdown.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tailcause.model.tables import MS, SECOND, Floats, Ints, Mask, Table, groups

MIN_SPANS = 8
MIN_EXCESS_NS = 40 * MS  # less than this is the ordinary jitter of a shared host

_MAX_BLOCK = 32
_CALM_QUANTILE = 0.25
_MAX_CLASSES, _MIN_CLASS = 32, 12
_MERGE_GAP_NS = SECOND
_MIN_DENSITY = 0.05  # of lost time across a gap, for small blips to add up to an incident
_GUARD_NS = 1200 * MS  # slow sensors still show an incident this long after it


@dataclass(frozen=True)
class Detection:
    """Arrays have one entry for each span, and `incidents` hold span numbers."""

    dur_ns: Floats  # less what a slower core added
    expected_ns: Floats
    size_class: Ints
    is_normal: Mask
    is_slow: Mask
    incidents: list[Ints]
    slowed_ns: Floats | None

    @cached_property
    def normal_rows(self) -> Ints:
        return np.flatnonzero(self.is_normal)


def detect(spans: Table, slowed_ns: Floats | None = None) -> Detection:
    """Takes at least MIN_SPANS spans, in the order in which they ended."""
    dur_ns = (spans["end_ns"] - spans["start_ns"]).astype(float)
    dur_ns = np.maximum(dur_ns if slowed_ns is None else dur_ns - slowed_ns, 1)
    size_class = _size_classes(spans["size"])
    # Short spans feel every cache miss and clock change; over seconds those average out.
    floor = float(np.interp(np.log10(np.median(dur_ns) / MS), [1.5, 4], [0.25, 0.05]))
    is_calm = _calm(rough_ratio(spans["size"], dur_ns), spans["start_ns"], floor / 2)
    expected_ns = _expected(spans["size"], dur_ns, size_class, is_calm)
    excess_ns = dur_ns - expected_ns
    # A tiny message may take ten times as long without anyone noticing.
    slowdown = excess_ns / np.maximum(expected_ns, np.median(expected_ns))
    tolerance, alarm = _thresholds(slowdown[is_calm], floor)
    stretches = _stretches(np.minimum(slowdown - tolerance, 1.2 * alarm), alarm)
    incidents = _group(stretches, spans, excess_ns)

    is_normal = is_calm.copy()
    for stretch in stretches:
        is_normal[stretch] = False
    is_clear = is_normal.copy()
    for incident in incidents:
        edges_ns = spans["start_ns"][incident].min(), spans["end_ns"][incident[-1]]
        first, last = np.searchsorted(
            spans["end_ns"], np.add(edges_ns, (-_GUARD_NS // 2, _GUARD_NS))
        )
        is_clear[first:last] = False
    if is_clear.sum() >= min(100, max(is_normal.sum() / 3, 1)):
        is_normal = is_clear
    return Detection(
        dur_ns, expected_ns, size_class, is_normal, slowdown > tolerance, incidents, slowed_ns
    )


def against(spans: Table, normal_count: int, slowed_ns: Floats | None) -> Detection:
    """Takes the first spans for the normal ones, and all the rest for one incident."""
    dur_ns = (spans["end_ns"] - spans["start_ns"]).astype(float)
    dur_ns = np.maximum(dur_ns if slowed_ns is None else dur_ns - slowed_ns, 1)
    classes, is_normal = _size_classes(spans["size"]), np.arange(len(spans)) < normal_count
    expected_ns = _expected(spans["size"], dur_ns, classes, is_normal)
    slow = [np.flatnonzero(~is_normal)]
    return Detection(dur_ns, expected_ns, classes, is_normal, ~is_normal, slow, slowed_ns)


def rough_ratio(size: Floats, dur_ns: Floats) -> Floats:
    """Each duration over the usual one for its size, before it is known which spans are calm."""
    return dur_ns / _expected(size, dur_ns, _size_classes(size), np.zeros(len(size), bool))


def _size_classes(size: Floats) -> Ints:
    """Class 0 has the spans with no size."""
    classes = np.zeros(len(size), np.int64)
    known = np.isfinite(size)
    edges = np.unique(size[known])
    count = min(_MAX_CLASSES, max(int(known.sum()) // _MIN_CLASS, 1))
    if len(edges) > max(count, min(_MAX_CLASSES, int(known.sum()) // 3)):
        edges = np.unique(np.quantile(size[known], np.arange(count) / count))
    classes[known] = np.searchsorted(edges, size[known], "right")
    return classes


def _expected(size: Floats, dur_ns: Floats, classes: Ints, use: Mask) -> Floats:
    """The usual duration for each span's size: a line through its class and the next."""
    expected_ns = np.empty(len(size))
    sizes, typical_ns = [], []
    for number, rows in groups(classes).items():
        usable = rows[use[rows]]
        if len(usable) < 3:
            typical = float(np.quantile(dur_ns[rows], 0.35))
        else:
            typical = float(np.minimum(dur_ns[usable], np.quantile(dur_ns[usable], 0.98)).mean())
        expected_ns[rows] = typical
        if number:
            sizes.append(float(size[usable if len(usable) else rows].mean()))
            typical_ns.append(typical)
    known = classes > 0
    if len(sizes) > 1:
        slope = max((typical_ns[-1] - typical_ns[0]) / (sizes[-1] - sizes[0]), 0)
        beyond = np.maximum(size[known] - sizes[-1], 0)
        expected_ns[known] = np.interp(size[known], sizes, typical_ns) + slope * beyond
    return expected_ns


def _calm(ratio: Floats, start_ns: Ints, margin: float) -> Mask:
    width = int(np.clip(len(ratio) // 12, 1, _MAX_BLOCK))
    block = np.minimum(np.arange(len(ratio)) // width, len(ratio) // width - 1)
    counts = np.bincount(block)
    means = np.bincount(block, ratio) / counts
    spreads = np.sqrt(np.bincount(block, (ratio - means[block]) ** 2) / counts)
    level = float(np.quantile(means, _CALM_QUANTILE))
    # A surge of requests may be most of the spans, and yet leave much of the time calm.
    if 1.5 * (by_time := _level_by_time(means, block, start_ns)) < level:
        level = by_time
    # A block of one or two spans shows no spread of its own, but its neighbours do.
    noise = max(
        float(np.median(spreads[means <= level])) / np.sqrt(width),
        float(np.quantile(np.abs(np.diff(means)), 0.3)) * (1.5 if width < 4 else 0),
    )
    return np.asarray((means <= level * (1 + margin) + 3.5 * noise)[block])


def _level_by_time(means: Floats, block: Ints, start_ns: Ints) -> float:
    gaps_ns = np.diff(np.sort(start_ns), prepend=start_ns.min())
    lengths_ns = np.bincount(block, gaps_ns)
    order = np.argsort(means)
    totals_ns = np.cumsum(np.minimum(lengths_ns, 5 * np.median(lengths_ns))[order])
    at = int(np.searchsorted(totals_ns, _CALM_QUANTILE * totals_ns[-1]))
    return float(means[order[min(at + 1, len(order) - 1)]])


def _thresholds(calm_slowdown: Floats, floor: float) -> tuple[float, float]:
    """The slowdown that is put up with for ever, and the sum beyond it that raises an alarm."""
    tail = float(np.quantile(calm_slowdown, 0.98))
    sigma = float(np.minimum(calm_slowdown, tail).std())
    tolerance = max(floor, 0.75 * sigma)
    return tolerance, max(7 * sigma, 2 * tail, 2 * floor)


def _stretches(score: Floats, alarm: float) -> list[Ints]:
    """Each run of the cumulative sum that reaches the alarm, up to its peak."""
    found = []
    total = peak = 0.0
    first = last = 0
    for index, value in enumerate([*score.tolist(), -np.inf]):
        if total <= 0:
            if value <= 0:
                continue
            first, total, peak = index, 0.0, 0.0
        total += value
        if total > peak:
            peak, last = total, index
        elif total <= max(peak - 1.2 * alarm, 0):
            if peak >= alarm:
                found.append(np.arange(first, last + 1))
            total = 0.0
    return found


def _group(stretches: list[Ints], spans: Table, excess_ns: Floats) -> list[Ints]:
    def merge(parts: list[Ints], density: float) -> list[Ints]:
        merged: list[list[Ints]] = []
        lost_ns = 0.0
        for part in parts:
            part_ns = float(excess_ns[part].sum())
            gap_ns = np.inf
            if merged:
                gap_ns = spans["start_ns"][part[0]] - spans["end_ns"][merged[-1][-1][-1]]
            if gap_ns > _MERGE_GAP_NS or min(lost_ns, part_ns) < density * gap_ns:
                merged.append([])
                lost_ns = 0.0
            merged[-1].append(part)
            lost_ns += part_ns
        return [np.concatenate(group) for group in merged]

    dense = merge(stretches, _MIN_DENSITY)
    return merge([rows for rows in dense if excess_ns[rows].sum() >= MIN_EXCESS_NS], 0)
