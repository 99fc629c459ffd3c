"""One profile for each of a job's series."""

from collections.abc import Sequence
from dataclasses import replace

from tailcause.analysis import stuck
from tailcause.analysis import thresholds as T
from tailcause.analysis.job import Job
from tailcause.analysis.profiles import figures, phases, traced, typical
from tailcause.analysis.profiles.stretch import Stretch, representative
from tailcause.analysis.profiles.tail import Tail
from tailcause.analysis.series import Series
from tailcause.model.profiles import Share, SpanProfile
from tailcause.model.tables import Table, float_lengths_ns, joined, split, total_ns
from tailcause.model.verdicts import Slowdown


def costliest(job: Job, named: dict[str, Table]) -> list[str]:
    """The names whose ledger is read. Ranks do the same work, so the first few stand for all."""
    if (job.id.rank or 0) >= T.MAX_PROFILED_RANKS:
        return []
    return sorted(named, key=lambda name: -total_ns(named[name]))[: T.MAX_PROFILED_NAMES]


def with_wholes(job: Job, named: dict[str, Table]) -> dict[str, Table]:
    """Adds the streams, which are judged in two parts."""
    spans = job.outline["spans"]
    if not spans["first_token_ns"].any():
        return named
    if len(overdue := stuck.overdue(job.outline)):
        spans = joined([spans, overdue])
    wholes = {job.outline.label("span", n): rows for n, rows in split(spans, "name").items()}
    return {name: rows for name, rows in wholes.items() if name not in named} | named


def bare(job: Job, name: str, spans: Table) -> SpanProfile:
    """All that needs no baseline."""
    profile = figures.of(job, name, spans)
    return traced.filled(profile, job, spans) if job.is_traced else profile


def of(series: Series, incidents: Sequence[Slowdown], *, reads_ledger: bool) -> SpanProfile:
    profile = bare(series.job, series.name, series.spans)
    good = series[series.spans["failed"] == 0] if profile.failed else series
    if profile.percentiles is None or len(good) < T.MIN_SPANS or series.job.is_traced:
        return profile
    # A line of output may stand for several steps, and then only their sum was seen.
    steps = figures.steps_in(good.spans)
    if (
        steps.min() < steps.max()
        and (steps == (usual := steps[len(steps) // 2])).sum() > T.MIN_SPANS
    ):
        good = good[steps == usual]
    per_line = profile.percentiles if steps.max() == 1 else None
    per_line = per_line or figures.distribution(float_lengths_ns(good.spans))[0]
    assert per_line
    scale = profile.percentiles.p50_ns / max(per_line.p50_ns, 1)
    tail = Tail(good, incidents, per_line).parts(reads_ledger=reads_ledger)
    has_parts = good.tids.any() or good.spans["queue_ns"].any()
    shares: tuple[Share, ...] = ()
    if reads_ledger and has_parts:
        stretch = Stretch(good[representative(good.job, good.spans)])
        shares = typical.shares(stretch, per_line.p50_ns)
        profile = replace(profile, phases=phases.of(stretch, per_line.p50_ns))
    return replace(
        profile,
        typical=tuple(
            replace(
                x, ns=x.ns * scale, p50_without_ns=x.p50_without_ns and x.p50_without_ns * scale
            )
            for x in shares
        ),
        tail=tuple(
            replace(
                x,
                part=replace(x.part, excess_ns=(x.part.excess_ns or 0) * scale),
                p99_without_ns=x.p99_without_ns and x.p99_without_ns * scale,
            )
            for x in tail
        ),
    )
