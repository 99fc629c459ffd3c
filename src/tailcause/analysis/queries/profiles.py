"""One profile for each of a job's series: its counts and percentiles, a usual span and the tail."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series, source_name
from tailcause.analysis.breakdown.sizes import counts_of
from tailcause.analysis.compare import state_times
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.limits import MAX_PROFILED_NAMES, MAX_PROFILED_RANKS, MAX_REPEATED_STEPS
from tailcause.analysis.queries.tail import Tail
from tailcause.analysis.queries.usual import Usual
from tailcause.model import thresholds as T
from tailcause.model.columns import as_slice
from tailcause.model.profiles import QUANTILES, Histogram, Percentiles, SpanProfile
from tailcause.model.rows import float_lengths_ns, total_ns
from tailcause.model.state_times import StateTimes
from tailcause.model.tables import Floats, Table
from tailcause.model.verdicts import Slowdown


def costliest(job: Job, named: dict[str, Table]) -> list[str]:
    """The names whose ledger is read. Ranks do the same work, so the first few stand for all."""
    if (job.id.rank or 0) >= MAX_PROFILED_RANKS and not job.is_traced:
        return []
    return sorted(named, key=lambda name: -total_ns(named[name]))[:MAX_PROFILED_NAMES]


def figures(job: Job, name: str, spans: Table) -> SpanProfile:
    """All that needs only the spans."""
    counts, distribution = counts_of(spans), distribution_of(durations_ns(spans))
    totals = int(counts.sum()), int(counts[spans["failed"] > 0].sum())
    return SpanProfile(
        job.id, job.outline.host, name, source_name(job, spans), *totals, *distribution
    )


def distribution_of(dur_ns: Floats) -> tuple[Percentiles | None, Histogram | None]:
    if not len(dur_ns):
        return None, None
    found = Percentiles(*np.quantile(dur_ns, QUANTILES).tolist())
    return found, Histogram.of(dur_ns, found)


def durations_ns(spans: Table) -> Floats:
    """Of each that succeeded. A scraped interval's mean is no one's duration."""
    is_good, counts = (spans["failed"] == 0) & (spans["count"] == 0), counts_of(spans)
    dur_ns = float_lengths_ns(spans)
    if counts.max(initial=1) == 1:
        return np.asarray(dur_ns[as_slice(is_good)])
    times = np.ceil(counts * min(MAX_REPEATED_STEPS / counts.sum(), 1)).astype(np.int64)
    return np.repeat(dur_ns / counts, times * is_good)


def of(series: Series, incidents: Sequence[Slowdown], *, reads_ledger: bool) -> SpanProfile:
    series = replace(series, slowed_ns=None)  # a profile is of the time as it was
    profile = figures(series.job, series.name, series.spans)
    good = series[series.spans["failed"] == 0] if profile.failed else series
    percentiles = profile.percentiles
    if percentiles is None or (len(good) < T.MIN_SPANS and not series.job.is_traced):
        return profile
    # A line of output may stand for several steps, and then only their sum was seen.
    steps = counts_of(good.spans)
    if (
        steps.min() < steps.max()
        and (is_like := steps == steps[len(steps) // 2]).sum() > T.MIN_SPANS
    ):
        good = good[is_like]
    profile = replace(profile, tail=Tail(good, incidents, percentiles).parts(reads_ledger))
    if not (reads_ledger and good.has_parts):
        return profile
    usual = Usual(good, percentiles.p50_ns)
    parts, states = usual.shares(), _states(usual.series) if series.is_drawn else None
    return replace(
        profile, typical=parts, phases=usual.phases(), gpu_time=usual.gpu_time(), states=states
    )


def _states(usual: Series) -> StateTimes | None:
    """Without the slow ones among them."""
    calm = usual[usual.dur_ns <= (1 + T.NOTABLE_SHARE) * np.median(usual.dur_ns)]
    return state_times.of_spans(SpanSet.unweighted(calm)) if calm.tids.any() else None
