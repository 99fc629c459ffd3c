"""Two runs: the change in the median, the p99 and the failures, and the parts behind it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tailcause.analysis import failures, verdict
from tailcause.analysis import thresholds as T
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.job import Job
from tailcause.analysis.profiles import build, figures, places, tail, traced
from tailcause.analysis.profiles.stretch import Stretch, representative
from tailcause.analysis.series import Series, by_name
from tailcause.model.kinds import Interval, Outcome
from tailcause.model.profiles import Difference, Share, SpanProfile
from tailcause.model.tables import Floats, Table, joined, lengths_ns


@dataclass
class Pool:
    """A run's spans of one name. Of several jobs or ranks, the first has its parts examined."""

    job: Job
    spans: Table
    profile: SpanProfile
    durations_ns: list[Floats] = field(default_factory=list)
    tally: Floats = field(default_factory=failures.no_tally)
    measured: int = 0  # a line that stands for many steps is one measurement

    def series(self, rows: Table | slice = slice(None)) -> Series:
        return Series.of(self.job, self.profile.name, self.spans[rows])


def pools(jobs: Iterable[Job]) -> dict[str, Pool]:
    found: dict[str, Pool] = {}
    for job in jobs:
        for name, spans in build.with_wholes(job, by_name(job)).items():
            if len(spans):
                own = figures.of(job, name, spans)
                empty = replace(own, count=0, failed=0)
                good = spans.compress(spans["failed"] == 0)
                pool = found.setdefault(name, Pool(job, good, empty))
                count, failed = pool.profile.count + own.count, pool.profile.failed + own.failed
                pool.profile = replace(pool.profile, count=count, failed=failed)
                pool.durations_ns.append(figures.durations_ns(spans))
                pool.tally += failures.tally(spans)
                pool.measured += int((good["count"] == 0).sum())
    for pool in found.values():
        percentiles, histogram = figures.distribution(joined(pool.durations_ns))
        pool.profile = replace(pool.profile, percentiles=percentiles, histogram=histogram)
    return found


def between(before: Pool, after: Pool, *, reads_ledger: bool) -> Difference:
    p50, p99 = _intervals(before, after)
    failed, outcome = failures.change(before.tally, after.tally), _outcome(p50, p99)
    if failed and failed[0] > 0 and outcome != "slower":
        outcome = "inconclusive"  # the slowest may be the ones that now fail
    found = Difference(before.profile, after.profile, outcome, p50, p99, failed)
    if reads_ledger and after.job.is_traced:
        old, new = (traced.typical(pool.job, pool.spans) for pool in (before, after))
        return replace(found, parts=traced.shares(new.minus(old), old.ns))
    if p50 is None or not reads_ledger or min(len(before.spans), len(after.spans)) < T.MIN_SPANS:
        return found
    if not _direction(p50, T.MIN_SLOWDOWN_SHARE) and (sign := _direction(p99, T.TAIL_CHANGE_SHARE)):
        return replace(found, parts=_tail_parts(before, after, sign), are_tails=True)
    return replace(found, parts=_median_parts(before, after))


def _intervals(before: Pool, after: Pool) -> tuple[Interval | None, Interval | None]:
    """Neighbouring spans are alike, so what is drawn again is whole tenths of a run."""
    count = min(before.measured, after.measured)
    if count < T.MIN_MEDIAN_SPANS:
        return None, None
    chance = np.random.default_rng(0)
    old, new = (_resampled_ns(pool, chance) for pool in (before, after))
    ratios = np.log(new.clip(1) / old.clip(1))
    measured, edges = ratios[0], np.quantile(ratios, T.INTERVAL_QUANTILES, axis=0)
    edges = np.array([np.minimum(edges[0], measured), np.maximum(edges[1], measured)])
    p50, p99 = np.expm1(measured + T.FEW_BLOCKS_TIMES * (edges - measured)).T.tolist()
    return (p50[0], p50[1]), (p99[0], p99[1]) if count >= T.MIN_P99_SPANS else None


def _resampled_ns(pool: Pool, chance: np.random.Generator) -> Floats:
    """A median and a p99 for each draw. The first is the run itself."""
    dur_ns, wanted = joined(pool.durations_ns), T.PROFILE_QUANTILES[::2]
    # Ranks go through the same tenths together.
    tenths = np.arange(T.BLOCKS + 1, dtype=np.uint8)
    sizes = (np.diff(-(-len(x) * tenths.astype(int) // T.BLOCKS)) for x in pool.durations_ns)
    block = np.concatenate([tenths[:-1].repeat(counts) for counts in sizes])
    order = np.argsort(dur_ns)
    width = len(dur_ns) // T.MAX_RANK_BINS + 1
    firsts = np.arange(0, len(dur_ns), width)
    block, middles_ns = block[order], dur_ns[order.take(firsts + width // 2, mode="clip")]
    counts = np.array([np.bincount(block[at : at + width], minlength=T.BLOCKS) for at in firsts])
    del order
    draws = chance.multinomial(T.BLOCKS, np.full(T.BLOCKS, 1 / T.BLOCKS), T.DRAWS)
    below = counts.cumsum(axis=0).T.astype(float)
    totals = (draw @ below for draw in draws)
    bins = [np.searchsorted(total, np.multiply(wanted, total[-1])) for total in totals]
    return np.vstack([np.quantile(dur_ns, wanted), middles_ns.take(bins, mode="clip")])


def _direction(change: Interval | None, least: float) -> int:
    """1 or -1 if it surely moved, and probably by enough to matter."""
    if change is None or abs(sum(change) / 2) < least:
        return 0
    return (change[0] > 0) - (change[1] < 0)


def _outcome(p50: Interval | None, p99: Interval | None) -> Outcome:
    moves = _direction(p50, T.MIN_SLOWDOWN_SHARE), _direction(p99, T.TAIL_CHANGE_SHARE)
    if any(moves):
        return "slower" if 1 in moves else "faster"
    is_same = p50 and max(map(abs, p50)) < T.SAME_SHARE and max(p99 or [0]) < T.SAME_TAIL_SHARE
    return "same" if is_same else "inconclusive"


def _median_parts(before: Pool, after: Pool) -> tuple[Share, ...]:
    old, new = (Stretch(x.series(representative(x.job, x.spans))) for x in (before, after))
    medians_ns = [pool.profile.percentiles or (0,) for pool in (before, after)]
    old_ns, new_ns = (
        {part: ns * shown[0] / p50_ns for part, ns in stretch.typical_ns(p50_ns).items()}
        for stretch, pool, shown in zip((old, new), (before, after), medians_ns, strict=True)
        for p50_ns in [max(float(np.median(lengths_ns(pool.spans))), 1)]
    )
    if not (old_ns and new_ns):
        return ()
    least_ns, found = T.MIN_TYPICAL_SHARE * sum(old_ns.values()), []
    for part in sorted(old_ns, key=lambda part: -abs(new_ns[part] - old_ns[part])):
        if abs(ns := new_ns[part] - old_ns[part]) >= least_ns:
            is_large = abs(ns) >= T.MIN_SLOWDOWN_SHARE * sum(old_ns.values())
            place = places.of(part, *((new, old) if ns > 0 else (old, new))) if is_large else None
            found.append(Share(part, ns, place))
    return tuple(found)


def _tail_parts(before: Pool, after: Pool, sign: int) -> tuple[Share, ...]:
    """The one run's slowest spans against the other's."""

    def slowest(pool: Pool) -> Series:
        rows = tail.slowest(lengths_ns(pool.spans).astype(float))
        block = tail.densest(pool.spans, rows)
        series = replace(pool.series(block), slowed_ns=None)
        return series[tail.evenly(np.intersect1d(rows, block), T.MAX_SLOW_SPANS) - block[0]]

    slow, usual = (slowest(pool) for pool in (after, before)[::sign])
    expected_ns = np.full(len(slow), lengths_ns(usual.spans).mean())
    if not slow.tids.any() or (c := Comparison(slow, usual, expected_ns)).lost_ns <= 0:
        return ()
    return tuple(
        Share(part.cause, sign * (part.excess_ns or 0) / len(slow), part.place)
        for part in verdict.explain(c)[0]
    )
