"""Decides which ranks stand out. Arrays have a row for each rank and a column for each step."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.model.tables import MS, Floats, Mask
from tailcause.model.verdicts import Fact


@dataclass(frozen=True)
class Late:
    row: int
    excess_ns: float
    steps: Mask
    is_steady: bool
    is_node: bool  # the other ranks on its host were late too
    fact: Fact


def median(values: Floats, axis: int) -> Floats:
    """The lower one, so that half of the ranks can be late, and NaN where none was seen."""
    return quantile(values, axis, T.MOST_SHARE)


def quantile(values: Floats, axis: int, share: float) -> Floats:
    seen = np.isfinite(values).sum(axis=axis, keepdims=True)
    at = (np.maximum(seen - 1, 0) * share).astype(np.int64)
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
    late_ns: Floats,
    own_ns: Floats,
    step_ns: float,
    hosts: Sequence[str | None],
    harm_ns: Floats,
    least_steps: int,
) -> tuple[list[Late], list[Fact]]:
    """The late ranks, worst first, and remarks.

    A spike counts up to `harm_ns`, and a rank's spikes must add up to `least_steps` steps.
    """
    counts = np.isfinite(late_ns).sum(axis=1)
    if (counts >= T.MIN_COMPARED_STEPS).sum() < 2:
        return [], [Fact("too_few_steps", least=T.MIN_COMPARED_STEPS)]
    level_ns = np.nan_to_num(median(late_ns, 1))
    spike_ns = late_ns - level_ns[:, None]
    sigma_ns = _sigma(spike_ns)
    least_ns = max(T.STEADY_SHARE * step_ns, T.LEAST_LATE_NS)
    is_steady = (counts >= T.MIN_COMPARED_STEPS) & (
        level_ns > np.maximum(least_ns, T.STEADY_SIGMAS * sigma_ns / np.sqrt(counts + T.TINY))
    )
    # Among many ranks some are always at the edge of the usual spread.
    if len(level_ns) >= T.MANY_RANKS:
        is_steady &= level_ns > T.EDGE_TIMES * np.quantile(np.abs(level_ns), T.EDGE_QUANTILE)
    if len(level_ns) == 2:  # two that take turns each seem late in half of the steps
        totals_ns = np.nansum(late_ns, axis=1, dtype=float)
        is_steady &= totals_ns > T.LEAD_TIMES * totals_ns[::-1]
        spike_ns = np.where(is_steady[:, None], spike_ns, late_ns)
    # A long step, such as a warm-up, has a wide spread too.
    scale_ns = np.fmax(median(own_ns, 0), step_ns)
    is_spike = spike_ns > np.maximum(
        T.RANK_SPIKE_SHARE * scale_ns, max(T.RANK_SPIKE_SIGMAS * sigma_ns, T.LEAST_LATE_NS)
    )
    spike_ns = np.minimum(spike_ns, np.maximum(harm_ns, 0))
    spiked_ns = np.where(is_spike, spike_ns, 0).sum(axis=1, dtype=float)
    least_total_ns = min(T.LEAST_TOTAL_NS, least_steps * step_ns)
    named = _leaders(np.where(is_steady, 0, spiked_ns), is_spike, least_total_ns, hosts)
    # Where every rank is often somewhat late, a few larger delays are only the tail of that.
    notable_ns = np.where(spike_ns > T.RANK_SPIKE_SHARE * scale_ns, spike_ns, 0).sum(
        axis=1, dtype=float
    )
    usual_ns = np.quantile(np.delete(notable_ns, named), T.OTHERS_QUANTILE)
    named = [
        r
        for r in named
        if is_spike[r].sum() >= T.HABIT_EPISODES or spiked_ns[r] > T.LEAD_TIMES * usual_ns
    ]
    late_hosts = Counter(hosts[row] for row in (*named, *np.flatnonzero(is_steady)))
    sizes = Counter(hosts)
    found = []
    for row in (*named, *np.flatnonzero(is_steady).tolist()):
        steps = (
            late_ns[row] > T.LATE_STEP_SHARE * level_ns[row] if is_steady[row] else is_spike[row]
        )
        excess_ns = late_ns[row, steps].sum(dtype=float) if is_steady[row] else spiked_ns[row]
        is_node = len(sizes) > 1 and late_hosts[hosts[row]] >= max(
            T.NODE_SHARE * sizes[hosts[row]], 2
        )
        fact = Fact("late", ns=excess_ns / steps.sum(), steps=steps.sum(), of=int(counts[row]))
        found.append(Late(row, float(excess_ns), steps, bool(is_steady[row]), is_node, fact))
    found.sort(key=lambda late: -late.excess_ns)
    return found, _moving(np.delete(late_ns, [late.row for late in found], axis=0), step_ns)


def _sigma(spike_ns: Floats) -> float:
    def spread(values: Floats) -> float:
        # The median rank's own zeros would hide it, in a small group above all.
        seen = values[np.isfinite(values)]
        at = T.SPREAD_QUANTILE + T.OWN_ZEROS_SHARE / len(spike_ns)
        return float(np.quantile(seen, at) * T.SPREAD_TIMES) if len(seen) else 0

    sample = np.abs(spike_ns[:, :: spike_ns.size // T.SIGMA_CELLS + 1])
    # A rank that is late in half of the steps must not set the bar for itself.
    quiet = np.argsort(np.nan_to_num(sample).max(axis=0), kind="stable")[: sample.shape[1] // 2]
    return min(spread(sample), T.QUIET_SPREAD_TIMES * spread(sample[:, quiet]))


def _leaders(
    lost_ns: Floats, is_spike: Mask, least_ns: float, hosts: Sequence[str | None]
) -> list[int]:
    """The ranks that lost far more than all the rest, unless the delay merely moved among them."""
    order = np.argsort(-lost_ns, kind="stable").tolist()
    least_ns = max(least_ns, T.LEAD_FLOOR_SHARE * lost_ns[order[0]], 1)
    named: list[int] = []
    for count, row in enumerate(order[: len(order) // 2], 1):
        if lost_ns[row] < least_ns:
            break
        is_gap = lost_ns[row] >= T.LEAD_TIMES * lost_ns[order[count]]
        if is_gap and _occasions(order[:count], is_spike, hosts) <= T.MOST_OCCASIONS:
            named = order[:count]
    return named


def _occasions(rows: list[int], is_spike: Mask, hosts: Sequence[str | None]) -> int:
    """Ranks that were late together count once, and one that is late again and again not at all."""
    sizes, late = Counter(hosts), Counter(hosts[row] for row in rows)
    nodes = {host for host in late if host and late[host] >= max(T.NODE_SHARE * sizes[host], 2)}
    seen: list[Mask] = []
    for steps in (is_spike[row] for row in rows if hosts[row] not in nodes):
        episodes = int((steps[1:] & ~steps[:-1]).sum() + steps[0])
        is_known = any((steps & other).sum() > (steps | other).sum() / 2 for other in seen)
        if episodes < T.HABIT_EPISODES and not is_known and len(seen) <= T.MOST_OCCASIONS:
            seen.append(steps)
    return len(nodes) + len(seen)


def _moving(late_ns: Floats, step_ns: float) -> list[Fact]:
    """What the unnamed ranks cost, if that is much."""
    if len(late_ns) < 2:
        return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a step that none of them has
        worst_ns = np.nan_to_num(np.nanmax(late_ns, axis=0))
    is_late = worst_ns > max(T.RANK_SPIKE_SHARE * step_ns, T.LEAST_LATE_NS)
    total_ns = float(worst_ns[is_late].sum(dtype=float))
    last = Counter(np.nan_to_num(late_ns[:, is_late]).argmax(axis=0).tolist())
    if total_ns < max(T.MOVING_SHARE * step_ns * len(worst_ns), T.MOVING_NS) or len(last) < 2:
        return []
    return [Fact("moving", ranks=len(last), steps=is_late.sum(), ns=total_ns)]


def by_design(work_ns: Floats, group_names: list[str]) -> list[Fact]:
    levels = {group: typical(work_ns[rows]) for group, rows in members(group_names).items()}
    usual_ns = median_low(levels.values())
    return [
        Fact("by_design", group=group, ns=level_ns, usual_ns=usual_ns)
        for group, level_ns in levels.items()
        if level_ns > T.BY_DESIGN_TIMES * usual_ns + MS
    ][: T.MAX_GROUP_REMARKS]


def typical(values_ns: Floats) -> float:
    seen = values_ns[np.isfinite(values_ns)]
    return float(np.median(seen)) if len(seen) else 0
