"""Decides which ranks stand out. Arrays have a row for each rank and a column for each step."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tailcause.model import units
from tailcause.model.tables import MS, Floats, Mask

_MIN_STEPS = 3
_STEADY_SHARE, _STEADY_ERRORS = 0.05, 4.5  # of a step; standard errors
_SPIKE_SHARE, _SPIKE_SIGMAS = 0.15, 5
_LEAST_NS, _LEAST_TOTAL_NS = MS / 2, 200 * MS
_LEAD, _MOST_PLACES = 3, 3  # named ranks lost this many times what any other did
_MOVING_SHARE = 0.02


@dataclass(frozen=True)
class Late:
    row: int
    excess_ns: float
    steps: Mask
    is_steady: bool
    scope: Literal["rank", "node"]
    evidence: str


def median(values: Floats, axis: int) -> Floats:
    """The lower one, so that half of the ranks can be late, and NaN where none was seen."""
    seen = np.isfinite(values).sum(axis=axis, keepdims=True)
    at = np.maximum(seen - 1, 0) // 2
    return np.take_along_axis(np.sort(values, axis=axis), at, axis).squeeze(axis)


def behind(own_ns: Floats, groups: Sequence[object]) -> Floats:
    """How much longer each rank worked than the usual rank of its group."""
    late_ns = np.empty_like(own_ns)
    for rows in members(groups).values():
        late_ns[rows] = own_ns[rows] - median(own_ns[rows], 0)
    return late_ns


def members(keys: Sequence[object]) -> dict[object, list[int]]:
    found: dict[object, list[int]] = {}
    for row, key in enumerate(keys):
        found.setdefault(key, []).append(row)
    return found


def judge(
    late_ns: Floats, step_ns: float, hosts: Sequence[str | None], harm_ns: Floats | None = None
) -> tuple[list[Late], list[str]]:
    """The late ranks, worst first, and remarks. `harm_ns` is how much each step was slowed."""
    counts = np.isfinite(late_ns).sum(axis=1)
    if (counts >= _MIN_STEPS).sum() < 2:
        return [], [f"No rank is named: that needs {_MIN_STEPS} steps of two or more ranks."]
    level_ns = np.nan_to_num(median(late_ns, 1))
    spike_ns = late_ns - level_ns[:, None]
    sigma_ns = _sigma(spike_ns)
    least_ns = max(_STEADY_SHARE * step_ns, _LEAST_NS)
    is_steady = (counts >= _MIN_STEPS) & (
        level_ns > np.maximum(least_ns, _STEADY_ERRORS * 1.25 * sigma_ns / np.sqrt(counts + 1e-9))
    )
    # Among many ranks some are always at the edge of the usual spread.
    if len(level_ns) >= 8:
        is_steady &= level_ns > 4 * 1.48 * np.quantile(np.abs(level_ns), 0.4)
    is_spike = spike_ns > max(_SPIKE_SIGMAS * sigma_ns, _SPIKE_SHARE * step_ns, _LEAST_NS)
    if harm_ns is not None:
        spike_ns = np.minimum(spike_ns, np.maximum(harm_ns, 0))
    spiked_ns = np.where(is_spike, spike_ns, 0).sum(axis=1, dtype=float)
    named = _leaders(np.where(is_steady, 0, spiked_ns), step_ns, hosts)
    late_hosts = Counter(hosts[row] for row in (*named, *np.flatnonzero(is_steady)))
    sizes = Counter(hosts)
    found = []
    for row in (*named, *np.flatnonzero(is_steady).tolist()):
        steps = np.isfinite(late_ns[row]) if is_steady[row] else is_spike[row]
        excess_ns = spiked_ns[row] + is_steady[row] * level_ns[row] * counts[row]
        is_node = len(sizes) > 1 and late_hosts[hosts[row]] >= max(0.75 * sizes[hosts[row]], 2)
        evidence = (
            f"{units.duration(excess_ns / steps.sum())} later than its group, on average, "
            f"in {steps.sum():,} of {units.counted(int(counts[row]), 'step')}"
        )
        scope: Literal["rank", "node"] = "node" if is_node else "rank"
        found.append(Late(row, float(excess_ns), steps, bool(is_steady[row]), scope, evidence))
    found.sort(key=lambda late: -late.excess_ns)
    return found, _moving(np.delete(late_ns, [late.row for late in found], axis=0), step_ns)


def _sigma(spike_ns: Floats) -> float:
    # The median rank's own zeros would hide the spread, in a small group above all.
    sample = np.abs(spike_ns[:, :: spike_ns.size // 1_000_000 + 1])
    sample = sample[np.isfinite(sample)]
    return float(np.quantile(sample, 0.6 + 0.3 / len(spike_ns)) * 1.1) if len(sample) else 0


def _leaders(lost_ns: Floats, step_ns: float, hosts: Sequence[str | None]) -> list[int]:
    """The few ranks, or nodes of ranks, that lost far more than all the rest."""
    order = np.argsort(-lost_ns, kind="stable").tolist()
    least_ns = max(min(_LEAST_TOTAL_NS, 10 * step_ns), 0.1 * lost_ns[order[0]], 1)
    places: set[object] = set()
    named: list[int] = []
    for count, row in enumerate(order[: len(order) // 2], 1):
        places.add(hosts[row] if len(set(hosts)) > 1 else row)
        if lost_ns[row] < least_ns or len(places) > _MOST_PLACES:
            break
        if lost_ns[row] >= _LEAD * lost_ns[order[count]]:
            named = order[:count]
    return named


def _moving(late_ns: Floats, step_ns: float) -> list[str]:
    """What the unnamed ranks cost, if that is much."""
    if len(late_ns) < 2:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a step that none of them has
        worst_ns = np.nan_to_num(np.nanmax(late_ns, axis=0))
    is_late = worst_ns > max(_SPIKE_SHARE * step_ns, _LEAST_NS)
    total_ns = float(worst_ns[is_late].sum(dtype=float))
    last = Counter(np.nan_to_num(late_ns[:, is_late]).argmax(axis=0).tolist())
    if total_ns < max(_MOVING_SHARE * step_ns * len(worst_ns), 10 * MS) or len(last) < 2:
        return []
    return [
        f"A delay moves among the ranks, so none is blamed for it: {len(last):,} of them were the "
        f"last in {is_late.sum():,} steps, at a cost of {units.duration(total_ns)}. "
        "Look for uneven batches, or garbage collection that is not synchronised."
    ]
