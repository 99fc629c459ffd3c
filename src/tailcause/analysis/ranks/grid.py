"""A value for each rank and step. Many ranks' fit in memory only once, so it is read in parts."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis.limits import BLOCK_CELLS
from tailcause.model import thresholds as T
from tailcause.model.ranks import Grid
from tailcause.model.tables import Floats, Ints


def blocks(grid: Grid, width: int = 0) -> Iterator[tuple[slice, Floats]]:
    """Some ranks at a time, and fewer if each will give `width` values."""
    count = BLOCK_CELLS // max(len(grid[0]), width, 1) + 1
    for first in range(0, len(grid), count):
        yield slice(first, first + count), np.asarray(grid[first : first + count])


def columns(grid: Grid, steps: slice) -> Floats:
    return np.array([row[steps] for row in grid])


def sample(grid: Grid, most_cells: int) -> Floats:
    """All ranks, in evenly spaced steps."""
    return columns(grid, slice(None, None, len(grid) * len(grid[0]) // most_cells + 1))


def quantile(values: Floats, axis: int, share: float) -> Floats:
    seen = np.isfinite(values).sum(axis=axis, keepdims=True)
    at = (np.maximum(seen - 1, 0) * share).astype(np.int64)
    return np.take_along_axis(np.sort(values, axis=axis), at, axis).squeeze(axis)


def step_medians(grid: Grid) -> Floats:
    """The lower one, so that half of the ranks can be late, and NaN where none was seen."""
    count = BLOCK_CELLS // len(grid) + T.MIN_SPANS
    parts = (columns(grid, slice(at, at + count)) for at in range(0, len(grid[0]), count))
    return np.concatenate([quantile(part, 0, 0.5) for part in parts])


def levels(grid: Grid) -> Floats:
    """Each rank's median, or 0."""
    medians = [quantile(block, 1, 0.5) for _, block in blocks(grid)]
    return np.nan_to_num(np.concatenate(medians))


def worst(late_ns: Grid, level_ns: Floats, periods: list[range]) -> dict[range, tuple[int, float]]:
    """For each run of steps, the rank that was latest in it beyond its own level, and how late."""
    periods = list(set(periods))
    edges: Ints = np.array([(one.start, max(one.stop, one.start)) for one in periods], int)
    rows, most_ns = np.zeros(len(periods), int), np.full(len(periods), -np.inf)
    for some, block in blocks(late_ns, len(periods)) if periods else ():
        totals_ns = np.zeros((len(block), block.shape[1] + 1))
        np.cumsum(np.nan_to_num(block - level_ns[some, None]), 1, float, totals_ns[:, 1:])
        sums_ns = totals_ns[:, edges[:, 1]] - totals_ns[:, edges[:, 0]]
        rows = np.where(sums_ns.max(axis=0) > most_ns, sums_ns.argmax(axis=0) + some.start, rows)
        most_ns = np.maximum(most_ns, sums_ns.max(axis=0))
    return dict(zip(periods, zip(rows.tolist(), most_ns.tolist(), strict=True), strict=True))
