"""How far another run may be from a replay, by how much this one varied."""

from collections.abc import Sequence

import numpy as np

from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.detect import failures
from tailcause.analysis.limits import BLOCK_SPANS, BOOTSTRAP_DRAWS, MAX_SAMPLED_SPANS
from tailcause.analysis.replay.excerpt import Excerpt
from tailcause.model import thresholds as T
from tailcause.model.kinds import Interval
from tailcause.model.states import State
from tailcause.model.tables import Floats, Table


def interval(replays_ns: Sequence[Floats], quantile: float) -> Interval:
    """That holds the figure of each replay, and of other runs like it."""
    edges_ns = [_of_another_run(dur_ns, quantile) for dur_ns in replays_ns]
    return float(np.min(edges_ns)), float(np.max(edges_ns))


def _of_another_run(dur_ns: Floats, quantile: float) -> list[float]:
    """Neighbouring spans are alike, so whole tenths of the run are drawn again. Only half as many
    are, as this run and the next each have an error of their own."""
    own_ns = float(np.quantile(dur_ns, quantile))
    dur_ns = dur_ns[len(dur_ns) > 1 :]  # the first may be cold, which no run is twice
    blocks = min(failures.BLOCKS, len(dur_ns))
    order = np.argsort(dur_ns)
    firsts = np.arange(0, len(order), len(order) // MAX_SAMPLED_SPANS + 1)
    block = order * blocks // len(order)
    below = np.add.reduceat(block == np.arange(blocks)[:, None], firsts, 1, float).cumsum(axis=1)
    draws = np.random.default_rng(0).multinomial(
        max(blocks // 2, 1), np.full(blocks, 1 / blocks), BOOTSTRAP_DRAWS // 2
    )
    at = [np.searchsorted(total, quantile * total[-1]) for total in map(below.T.dot, draws)]
    edges_ns = np.quantile(dur_ns[order[firsts[at]]], failures.INTERVAL_QUANTILES)
    return [*edges_ns.tolist(), own_ns]


def core_times(excerpt: Excerpt, whole: Series) -> Interval:
    """How much longer the excerpt's work would take on the fastest core that the run had, and on
    a slow one. A shared core changes its speed by itself, and with the job's pauses."""
    rows, marked_ns = excerpt.rows, excerpt.spans["pace_ns"]
    if np.count_nonzero(marked_ns) >= T.MIN_SPANS:
        here_ns, every_ns = marked_ns, np.asarray(whole.spans["pace_ns"][-BLOCK_SPANS:])
    else:
        here_ns = every_ns = rows["holder"][rows["state"] == State.RUNNING]
    if min(np.count_nonzero(here_ns), np.count_nonzero(every_ns)) < T.MIN_SPANS:
        return 1, 1
    levels = _levels(every_ns) / np.median(here_ns[here_ns > 0])
    times = np.array([levels.min(), np.quantile(levels, 1 - T.NOISE_SHARE)]) ** T.RISE_TIMES
    fast, slow = times.clip(1 / T.MAX_SLOW_CORE_TIMES, T.MAX_SLOW_CORE_TIMES).tolist()
    return min(fast, 1), max(slow, 1)


def _levels(pace_ns: Table) -> Floats:
    """An interrupt can hit any one timing of the yardstick, so each is a median of a few."""
    few = np.lib.stride_tricks.sliding_window_view(pace_ns[pace_ns > 0], T.MIN_REPEATS)
    return np.asarray(np.median(few, axis=1))
