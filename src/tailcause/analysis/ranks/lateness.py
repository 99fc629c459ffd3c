"""Decides which ranks stand out."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from tailcause.analysis.limits import MAX_SAMPLED_CELLS
from tailcause.analysis.ranks import grid
from tailcause.model import thresholds as T
from tailcause.model.ranks import Grid
from tailcause.model.tables import BIN_NS, MS, Floats, Mask
from tailcause.model.verdicts import Fact

_LEAST_LATE_NS = MS / 2  # a collective's own jitter
_STEADY_SIGMAS = 5.6  # 4.5 standard errors of a median
_EDGE_TIMES = 5.9  # among many, some are always at the edge
_RANK_SPIKE_SIGMAS = 5  # chance gives this once in millions
_SPREAD_QUANTILE, _OWN_ZEROS_SHARE, _SPREAD_TIMES = 0.6, 0.3, 1.1  # these give one sigma
_QUIET_SPREAD_TIMES = 2.5  # of the quiet steps' spread: a late rank must not set its own bar
_MOVING_SHARE = 0.02  # of the run: less is not worth a remark


@dataclass(frozen=True)
class Late:
    row: int
    excess_ns: float
    steps: Mask
    is_steady: bool
    is_node: bool  # the other ranks on its host were late too
    fact: Fact


def subtract_usual(own_ns: list[Floats], groups: Sequence[object]) -> None:
    """Leaves how much longer each rank worked than the usual rank of its group."""
    for rows in members(groups).values():
        usual_ns = grid.step_medians([own_ns[row] for row in rows])
        for row in rows:
            own_ns[row] -= usual_ns


def members(keys: Sequence[object]) -> dict[object, list[int]]:
    found: dict[object, list[int]] = {}
    for row, key in enumerate(keys):
        found.setdefault(key, []).append(row)
    return found


def judge(
    late_ns: Grid,
    usual_ns: Floats,
    step_ns: float,
    hosts: Sequence[str | None],
    harm_ns: Floats,
    least_steps: int,
) -> tuple[list[Late], list[Fact]]:
    """The late ranks, worst first, and remarks.

    `usual_ns` is a usual rank's work in each step. A spike counts up to `harm_ns`, which is for
    each step or for each cell, and a rank's spikes must add up to `least_steps` steps.
    """
    counts = np.concatenate([np.isfinite(some).sum(axis=1) for _, some in grid.blocks(late_ns)])
    if (counts >= T.MIN_SAMPLES).sum() < 2:
        return [], [Fact("too_few_steps", least=T.MIN_SAMPLES)]
    level_ns = grid.levels(late_ns)
    sigma_ns = _sigma(grid.sample(late_ns, MAX_SAMPLED_CELLS) - level_ns[:, None])
    least_ns = max(T.NOISE_SHARE * step_ns, _LEAST_LATE_NS)
    is_steady = (counts >= T.MIN_SAMPLES) & (
        level_ns > np.maximum(least_ns, _STEADY_SIGMAS * sigma_ns / np.sqrt(counts + T.TINY))
    )
    # Among many ranks some are always at the edge of the usual spread.
    if len(level_ns) >= T.MIN_SPANS:
        is_steady &= level_ns > _EDGE_TIMES * np.quantile(np.abs(level_ns), T.LEADER_SHARE)
    base_ns = level_ns
    if len(level_ns) == 2:  # two that take turns each seem late in half of the steps
        totals_ns = np.nansum(late_ns, axis=1, dtype=float)
        is_steady &= totals_ns > T.LARGE_RISE_TIMES * totals_ns[::-1]
        base_ns = level_ns * is_steady
    # A long step, such as a warm-up, has a wide spread too.
    notable_ns = T.MINOR_SHARE * np.fmax(usual_ns, step_ns)
    bar_ns = np.maximum(notable_ns, max(_RANK_SPIKE_SIGMAS * sigma_ns, _LEAST_LATE_NS))

    def spikes(row: int) -> Mask:
        return np.asarray(late_ns[row] - base_ns[row] > bar_ns)

    spiked_ns, delayed_ns = np.zeros((2, len(late_ns)))
    for rows, some_ns in grid.blocks(late_ns):
        spike_ns = some_ns - base_ns[rows, None]
        cost_ns = np.minimum(
            spike_ns, np.maximum(harm_ns[rows] if harm_ns.ndim > 1 else harm_ns, 0)
        )
        spiked_ns[rows] = np.where(spike_ns > bar_ns, cost_ns, 0).sum(axis=1, dtype=float)
        delayed_ns[rows] = np.where(cost_ns > notable_ns, cost_ns, 0).sum(axis=1, dtype=float)
    least_total_ns = min(T.MIN_LOSS_MS * MS, least_steps * step_ns)
    named = _leaders(np.where(is_steady, 0, spiked_ns), spikes, least_total_ns, hosts)
    # Where every rank is often somewhat late, a few larger delays are only the tail of that.
    often_ns = np.quantile(np.delete(delayed_ns, named), T.DOMINANT_SHARE)
    named = [
        r
        for r in named
        if spikes(r).sum() >= T.MIN_REPEATS or spiked_ns[r] > T.LARGE_RISE_TIMES * often_ns
    ]
    late_hosts = Counter(hosts[row] for row in (*named, *np.flatnonzero(is_steady)))
    sizes = Counter(hosts)
    found = []
    for row in (*named, *np.flatnonzero(is_steady).tolist()):
        steps = late_ns[row] > T.NOTABLE_SHARE * level_ns[row] if is_steady[row] else spikes(row)
        excess_ns = late_ns[row][steps].sum(dtype=float) if is_steady[row] else spiked_ns[row]
        is_node = len(sizes) > 1 and late_hosts[hosts[row]] >= max(
            T.DOMINANT_SHARE * sizes[hosts[row]], 2
        )
        fact = Fact("late", ns=excess_ns / steps.sum(), steps=steps.sum(), of=int(counts[row]))
        found.append(Late(row, float(excess_ns), steps, bool(is_steady[row]), is_node, fact))
    found.sort(key=lambda late: -late.excess_ns)
    others = np.delete(np.arange(len(late_ns)), [late.row for late in found])
    return found, _moving([late_ns[row] for row in others], step_ns)


def _sigma(spike_ns: Floats) -> float:
    def spread(values: Floats) -> float:
        # The median rank's own zeros would hide it, in a small group above all.
        seen = values[np.isfinite(values)]
        at = _SPREAD_QUANTILE + _OWN_ZEROS_SHARE / len(spike_ns)
        return float(np.quantile(seen, at) * _SPREAD_TIMES) if len(seen) else 0

    sample = np.abs(spike_ns)
    # A rank that is late in half of the steps must not set the bar for itself.
    quiet = np.argsort(np.nan_to_num(sample).max(axis=0), kind="stable")[: sample.shape[1] // 2]
    return min(spread(sample), _QUIET_SPREAD_TIMES * spread(sample[:, quiet]))


def _leaders(
    lost_ns: Floats, spikes: Callable[[int], Mask], least_ns: float, hosts: Sequence[str | None]
) -> list[int]:
    """The ranks that lost far more than all the rest, unless the delay merely moved among them."""
    order = np.argsort(-lost_ns, kind="stable").tolist()
    least_ns = max(least_ns, T.MINOR_SHARE * lost_ns[order[0]], 1)
    named: list[int] = []
    for count, row in enumerate(order[: len(order) // 2], 1):
        if lost_ns[row] < least_ns:
            break
        is_gap = lost_ns[row] >= T.LARGE_RISE_TIMES * lost_ns[order[count]]
        if is_gap and _occasions(order[:count], spikes, hosts) <= T.MIN_SAMPLES:
            named = order[:count]
    return named


def _occasions(rows: list[int], spikes: Callable[[int], Mask], hosts: Sequence[str | None]) -> int:
    """Ranks that were late together count once, and one that is late again and again not at all."""
    sizes, late = Counter(hosts), Counter(hosts[row] for row in rows)
    nodes = {host for host in late if host and late[host] >= max(T.DOMINANT_SHARE * sizes[host], 2)}
    seen: list[Mask] = []
    for steps in (spikes(row) for row in rows if hosts[row] not in nodes):
        episodes = int((steps[1:] & ~steps[:-1]).sum() + steps[0])
        is_known = any((steps & other).sum() > (steps | other).sum() / 2 for other in seen)
        if episodes < T.MIN_REPEATS and not is_known and len(seen) <= T.MIN_SAMPLES:
            seen.append(steps)
    return len(nodes) + len(seen)


def _moving(late_ns: Grid, step_ns: float) -> list[Fact]:
    """What the unnamed ranks cost, if that is much."""
    if len(late_ns) < 2:
        return []
    worst_ns, last_row = np.zeros(len(late_ns[0])), np.zeros(len(late_ns[0]), int)
    for rows, some_ns in grid.blocks(late_ns):
        most_ns = (some_ns := np.nan_to_num(some_ns)).max(axis=0)
        last_row = np.where(most_ns > worst_ns, some_ns.argmax(axis=0) + rows.start, last_row)
        worst_ns = np.maximum(worst_ns, most_ns)
    is_late = worst_ns > max(T.MINOR_SHARE * step_ns, _LEAST_LATE_NS)
    total_ns = float(worst_ns[is_late].sum(dtype=float))
    last = np.unique(last_row[is_late])
    if total_ns < max(_MOVING_SHARE * step_ns * len(worst_ns), BIN_NS) or len(last) < 2:
        return []
    return [Fact("moving", ranks=len(last), steps=is_late.sum(), ns=total_ns)]


def by_design(work_ns: Grid, group_names: list[str]) -> list[Fact]:
    if len(groups := members(group_names)) < 2:
        return []
    levels = {
        group: typical(grid.sample([work_ns[row] for row in rows], MAX_SAMPLED_CELLS))
        for group, rows in groups.items()
    }
    usual_ns = median_low(levels.values())
    return [
        Fact("by_design", group=group, ns=level_ns, usual_ns=usual_ns)
        for group, level_ns in levels.items()
        if level_ns > (1 + T.CLOSE_SHARE) * usual_ns + MS
    ][: T.MIN_SAMPLES]


def typical(values_ns: Floats) -> float:
    seen = values_ns[np.isfinite(values_ns)]
    return float(np.median(seen)) if len(seen) else 0
