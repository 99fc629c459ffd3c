"""The work for one node. It needs no other node's, and its result is small."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

import numpy as np

from tailcause.analysis.breakdown import no_spans, open_spans, span_sources
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series, by_name, were_profiled, with_whole_streams
from tailcause.analysis.compare import core_speed, gpu_faults
from tailcause.analysis.detect import failures, large_inputs
from tailcause.analysis.queries import (
    budget,
    endings,
    headroom,
    incidents,
    outages,
    profiles,
    reporting,
    restarts,
    singles,
    steady,
    token_gaps,
    trends,
)
from tailcause.analysis.queries.budget import plans
from tailcause.analysis.queries.singles import Wanted
from tailcause.analysis.ranks import hung, summary
from tailcause.analysis.ranks.summary import RankSummary
from tailcause.model import routes
from tailcause.model import thresholds as T
from tailcause.model.budgets import phase_in
from tailcause.model.clock import ALL_TIME, Period
from tailcause.model.coverage import Topic
from tailcause.model.errors import InputError
from tailcause.model.notes import DAMAGED, LOGGED, Loss, Rank, Task
from tailcause.model.profiles import SpanProfile
from tailcause.model.result import Result
from tailcause.model.rows import distinct, lengths_ns, total_ns
from tailcause.model.store import EARLIEST_NS, Source
from tailcause.model.tables import MS, Mask, Table, Work
from tailcause.model.verdicts import Fact, JobId, Slowdown

Method = Literal["auto", "correlation"]


@dataclass(frozen=True)
class Options:
    """The agent asks for one `tenant` at a time, and only for what is new since it last did."""

    method: Method = "auto"
    slo_ms: float = 0
    tenant: str | None = None
    explained_until_ns: Mapping[str, int] = field(default_factory=dict)  # by span name
    min_loss_ms: float | None = None
    wanted: Wanted = field(default_factory=Wanted)
    has_profiles: bool = True
    has_charts: bool = False
    has_load: bool = False  # even with no profiles
    is_restart: bool = False  # the baseline is of the processes that these replaced
    period: Period = ALL_TIME


@dataclass(frozen=True)
class Node:
    number: int
    source: Source
    options: Options
    baseline: Source | None = None

    def open(self) -> Job:
        return Job(self.source.open(), JobId(self.number))


def analyse(node: Node) -> tuple[Result, list[RankSummary]]:
    result, summaries = Result(hosts={node.source.host}), []
    try:
        host = node.open()
        ranks = {} if node.options.tenant else summary.jobs(host)
        for rank, job in ranks.items():
            found = _job(job, node.options)
            # A rank with few steps may be the one that hung.
            found.unobserved += [
                (Fact("few_steps", why=f), job.outline.host) for f in found.problems
            ]
            found.problems, found.jobs = [], [job.id]
            if own := summary.summarise(
                job.during(node.options.period), rank, tuple(found.slowdowns)
            ):
                summaries.append(own)
                found.slowdowns = []
            result.add(found)
        others = [_job(job, node.options) for job in _other_jobs(host, bool(ranks), node.options)]
        for found in [one for one in others if one.spans or one.jobs] or others[: not ranks]:
            # A GPU's fault is also that of whatever launched its job.
            told = [one.parts for one in result.slowdowns if one.method == "event"]
            found.slowdowns = [one for one in found.slowdowns if one.parts not in told]
            result.add(found)
        _add_whole_host(result, host, node.options)
        if node.baseline and node.options.is_restart:
            both = (
                x.tenants(node.options.tenant).values()
                for x in (host, Job(node.baseline.open(), JobId()))
            )
            result.slowdowns += [x for pair in product(*both) for x in restarts.slower(*pair)]
        for pair in _pairs(host, Job(node.baseline.open(), JobId())) if node.baseline else ():
            if not node.options.is_restart:
                result.add(steady.against_baseline(pair[0].during(node.options.period), pair[1]))
    except InputError as error:
        result.problems.append(Fact("text", text=str(error)))
    return result, summaries


def _add_whole_host(result: Result, host: Job, options: Options) -> None:
    """What needs no spans, or belongs to no one job's."""
    tenants = (
        [job.id.pids for job in host.tenants(options.tenant).values()] if options.tenant else [None]
    )
    result.sightings = [x for pids in tenants for x in hung.sightings(host, result.jobs, pids)]
    if options.tenant:
        return
    if options.period == ALL_TIME:
        result.trends += trends.of_memory(host, result.jobs)
    result.endings += endings.beyond(host, result.endings, options.period)
    result.is_simulated |= host.outline.is_simulated


def jobs(host: Job) -> list[Job]:
    """Its ranks, its tenants, or the host as one."""
    ranks = summary.jobs(host)
    return [*ranks.values(), *_other_jobs(host, bool(ranks), Options())]


def _other_jobs(host: Job, has_ranks: bool, options: Options) -> list[Job]:
    if options.tenant:
        return list(host.tenants(options.tenant).values())
    seen = host.outline
    ranked = {note.pid for note in seen.all(Rank) if has_ranks and note.size > 1}
    pids = set(distinct(seen["spans"]["pid"])) - ranked
    tenants = host.tenants().values() if seen.origin.has_many_jobs else ()
    jobs = [job for job in tenants if ranked.isdisjoint(job.id.pids or ())]
    if 0 in pids:  # a log gives the steps, so none need be inferred
        jobs = [job for job in jobs if not pids.isdisjoint(job.id.pids or ())]
    if not (jobs or has_ranks):
        return [host.with_traced_rank()]
    rest = pids - seen.target_pids if jobs else pids
    # A log's spans name no process, or name it as its container does.
    tasks = [task for task in seen.all(Task) if task.is_target]
    family = {task.pid for task in tasks if not jobs or not rest.isdisjoint((0, task.inner_tid))}
    return [*jobs, host.part(rest, family)] if rest else jobs


def _pairs(host: Job, baseline: Job) -> list[tuple[Job, Job]]:
    """Each tenant with its namesake in the baseline, if that has one."""
    theirs = baseline.tenants() if baseline.outline.origin.has_many_jobs else {}
    ours = host.tenants() if host.outline.origin.has_many_jobs else {}
    return [(job, theirs.get(name, baseline)) for name, job in ours.items()] or [(host, baseline)]


def _job(job: Job, options: Options) -> Result:
    seen, whole, shown = job.outline, by_name(job), job.during(options.period)
    since_ns, until_ns = job.period_ns(options.period)
    named, failed = failures.apart(job, whole)
    if shown is not job:
        failed = {
            name: x.compress(_are_during(x, since_ns, until_ns)) for name, x in failed.items()
        }
    result, blind = Result(*span_sources.totals(shown.outline)), list[Fact]()
    # Rare routes do different work, so none is a baseline for another.
    sparse = {name: x for name, x in named.items() if len(x) < T.MIN_SPANS or name == routes.RARE}
    deep, every = profiles.costliest(job, named), []
    steps_name, steps, planned = plans.steps_name(job, named), None, list[plans.Plan]()
    has_trends = not options.tenant and options.method == "auto" and shown is job
    for series in _all_series(job, named, options):
        name, judged = series.name, series
        if name == steps_name and options.method == "auto":
            steps, planned = series, plans.of(series)
            judged = plans.unplanned(series, planned)
        if grown := has_trends and name not in sparse and trends.of_steps(judged):
            result.trends.append(grown[0])
        found = grown[1] if grown else [] if name in sparse else _incidents(judged, options)
        told = token_gaps.with_stalls(
            series, found, options.explained_until_ns.get(name, EARLIEST_NS)
        )
        result.slowdowns += [one for one in told if one.worst_ns > options.slo_ms * MS]
        own = series if shown is job else series[_are_during(series.spans, since_ns, until_ns)]
        if options.has_profiles and len(own):
            profile = profiles.of(own, found, reads_ledger=name in deep)
            profile = replace(profile, token_gaps=token_gaps.of(own))
            result.profiles.append(failures.counted(profile, failed))
        if options.wanted != Wanted() and name not in sparse:
            every.append(series)
        result.remarks += [] if options.tenant else steady.crowding(series)
        result.remarks += steady.frequent_stalls(judged, found) if name == steps_name else []
        blind += _slow_core(series, found)
    if options.has_profiles:
        _add_other_profiles(result, job, shown, whole)
        result.profiles = [
            replace(x, noun=reporting.noun_of(x.name, whole, steps_name)) for x in result.profiles
        ]
    advise = None if steps is None else budget.incident_adviser(steps)
    if steps is not None and advise:
        result.slowdowns = list(map(advise, plans.without_startup(steps, result.slowdowns)))
        if options.has_profiles and deep:
            result.budgets += budget.during(
                steps, named, planned, result.slowdowns, since_ns, until_ns
            )
    rare = sparse | {f"{name} (failed)": spans for name, spans in failed.items()}
    routine = plans.routine(steps, named, planned, result.slowdowns)
    for one in singles.explain(job, every, rare, routine, options.wanted, since_ns, until_ns):
        advised = advise(one.slowdown) if advise else one.slowdown
        result.singles.append(replace(one, slowdown=reporting.numbered(advised, named, steps_name)))
    result.slowdowns = reporting.told_once(result.slowdowns, named)
    result.slowdowns += gpu_faults.events(job, result.slowdowns)
    ended = endings.of(job)
    result.endings = [x for x in ended if since_ns <= x.exit.t_ns <= until_ns]
    crashes = list(endings.incidents(job, ended))
    found = outages.merged(job, result.slowdowns, crashes, options.explained_until_ns)
    result.slowdowns = [
        reporting.numbered(x, named, steps_name)
        for x in found
        if x.end_ns >= since_ns and x.start_ns <= until_ns
    ]
    if (options.has_profiles or options.has_load) and (load := headroom.of(shown, found)):
        result.loads.append(load)
        result.profiles = [
            replace(one, load=load) if _is_of_users(one, whole, job) else one
            for one in result.profiles
        ]
    if not (result.slowdowns or _has_enough_spans(job, whole)):
        result.problems.append(_why_too_few(job))
        return result
    if job.id.rank is None and all(one.method != "hang" for one in result.slowdowns):
        result.remarks += _never_ended(job, shown)
    if names := [name for name in sparse if not (steps_name and phase_in(name))]:
        blind.append(Fact("sparse", least=T.MIN_SPANS, names=names))
    result.unobserved = [(fact, seen.host) for fact in (*_blind_spots(job), *blind)]
    result.jobs, result.is_simulated = [job.id], seen.is_simulated
    return result


def _all_series(job: Job, named: dict[str, Table], options: Options) -> Iterator[Series]:
    """One for each name with enough spans. In a profiler's trace, one span is enough."""
    large = large_inputs.by_name(named)
    for name, spans in named.items():
        if len(spans) >= (1 if job.is_traced else T.MIN_SPANS) and name != routes.RARE:
            series = replace(
                Series.of(job, name, spans),
                large=large[name],
                is_drawn=options.has_charts,
                min_loss_ns=options.min_loss_ms and options.min_loss_ms * MS,
            )
            yield core_speed.allowed_for(series)


def _slow_core(series: Series, found: list[Slowdown]) -> Iterator[Fact]:
    core_ns = sum(part.ns_of("slow_core") for one in found for part in one.parts)
    core_ns = core_ns if series.slowed_ns is None else series.slowed_ns.sum(dtype=float)
    if (share := core_ns / max(total_ns(series.spans), 1)) >= T.NOISE_SHARE:
        yield Fact("cpu_speed", name=series.name, ns=core_ns, share=share)


def _add_other_profiles(result: Result, job: Job, shown: Job, whole: dict[str, Table]) -> None:
    """Counts and percentiles alone, for the names that have no profile yet."""
    profiled = {profile.name for profile in result.profiles}
    for name, spans in with_whole_streams(shown, whole if shown is job else by_name(shown)).items():
        if len(spans) and name not in profiled:
            result.profiles.append(profiles.figures(job, name, spans))


def _has_enough_spans(job: Job, named: dict[str, Table]) -> bool:
    is_of_tool = any(label.kind == LOGGED and label.detail for label in job.outline.labels.values())
    return is_of_tool or job.is_traced or any(len(x) >= T.MIN_SPANS for x in named.values())


def _never_ended(job: Job, shown: Job) -> Iterator[Fact]:
    if len(overdue := open_spans.overdue(shown.outline)):
        name = job.outline.label("span", int(overdue["name"][0]))
        yield Fact("never_ended", name=name, ns=lengths_ns(overdue)[0])


def _are_during(spans: Table, since_ns: int, until_ns: int) -> Mask:
    return np.asarray((spans["end_ns"] >= since_ns) & (spans["start_ns"] <= until_ns))


def _is_of_users(profile: SpanProfile, named: dict[str, Table], job: Job) -> bool:
    """A whole stream is counted under a name that no series has."""
    spans = named.get(profile.name, job.requests)
    return spans["source"][0] in span_sources.REQUESTS and not routes.is_check(profile.name)


def _incidents(series: Series, options: Options) -> list[Slowdown]:
    if options.method == "correlation":
        return incidents.by_correlation(series)
    return incidents.by_contrast(series, options.explained_until_ns.get(series.name, EARLIEST_NS))


def _why_too_few(job: Job) -> Fact:
    seen = job.outline
    if any(loss.what == DAMAGED for loss in seen.all(Loss)):
        return Fact("damaged", text=seen.unobserved[Topic.RECORDING])
    if count := len(seen["spans"]):
        return Fact("too_few", count=count, least=T.MIN_SPANS)
    return Fact("no_spans", step=no_spans.next_step(seen))


def _blind_spots(job: Job) -> Iterator[Fact]:
    seen, lost = job.outline, Counter[str]()
    for topic, text in seen.unobserved.items():
        # Any job with ranks listens somewhere, and this one's spans were found all the same.
        # One with none has no collectives to miss.
        if topic != Topic.SOCKETS and (topic != Topic.COLLECTIVES or seen.all(Rank)):
            yield Fact("blind_spot", topic=topic, text=text)
    yield from no_spans.missed_steps(seen)
    if count := int(were_profiled(seen["spans"], job).sum()):
        yield Fact("captured", count=count)
    if job.is_traced and not (seen["kernels"]["kind"] == Work.KERNEL).any():
        yield Fact("no_kernels")
    for loss in seen.all(Loss):
        lost[loss.what] += loss.count
    yield from (Fact("lost_events", what=what, count=count) for what, count in lost.items())
