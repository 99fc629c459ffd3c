"""The one way to findings. Every command, the Python function and the lab take it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from tailcause.analysis import engine
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.engine import Map
from tailcause.analysis.node import Node, Options
from tailcause.analysis.ranks import from_dumps, from_files
from tailcause.model import routes
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings
from tailcause.model.profiles import Single
from tailcause.model.ranks import Dump, RankTable
from tailcause.model.result import Result
from tailcause.model.store import Source
from tailcause.model.verdicts import JobId, Slowdown
from tailcause.pipeline import late_profiles
from tailcause.report.charts import Charts
from tailcause.report.charts.draw import draw
from tailcause.report.findings import findings
from tailcause.report.phrases import say

_DEFAULTS = Options()
_MAX_RANK_CHARTS = 4


@dataclass(frozen=True)
class Diagnosis:
    findings: Findings
    result: Result  # the same as data
    charts: list[Charts]


def explain(
    sources: Sequence[Source],
    options: Options = _DEFAULTS,
    *,
    baselines: Sequence[Source] = (),
    rank_tables: Sequence[RankTable] = (),
    dumps: Sequence[Dump] = (),
    wants_charts: bool = False,
    run: Map = map,
) -> Diagnosis:
    """Each source is one node's. It is compared with the baseline of its host, or else another."""
    options = replace(options, has_charts=wants_charts)
    by_host, spare = {one.host: one for one in baselines}, cycle(baselines)
    nodes = [
        Node(number, source, options, by_host.get(source.host, next(spare, None)))
        for number, source in enumerate(sources)
    ]
    result = engine.analyse(nodes, run)
    late_profiles.add_to(result, nodes, run)
    if rank_tables:
        found, named = from_files.compare(rank_tables), {one.rank for one in result.late_ranks}
        found.late_ranks = [one for one in found.late_ranks if one.rank not in named]
        result.add(found)
        result.problems = found.problems
    if dumps:
        result.add(from_dumps.diagnose(dumps))
    has_news = result.hangs or any(x.is_out_of_memory or x.is_first_rank for x in result.endings)
    if result.problems and (rank_tables or not (result.jobs or has_news)):
        raise InputError(say(result.problems[0]))
    result.singles = _chosen(result.singles, options.wanted.slowest)
    drawn = defaultdict[int, dict[JobId, list[Slowdown]]](dict)
    for job in _worth_drawing(result) if wants_charts else ():
        drawn[job.node][job] = [one for one in result.slowdowns if one.job == job]
    charts = run(_draw, [(sources[node], jobs) for node, jobs in drawn.items()])
    return Diagnosis(findings(result), result, [one for found in charts for one in found])


def _chosen(singles: list[Single], slowest: int) -> list[Single]:
    """Each job gave its own slowest. Those that were asked for by time or id come first."""
    singles = sorted(singles, key=lambda one: -one.slowdown.worst_ns)
    asked = [one for one in singles if one.is_asked_for]
    if any(one.has_the_time and not routes.is_check(one.slowdown.name) for one in asked):
        asked = [one for one in asked if one.has_the_id or not routes.is_check(one.slowdown.name)]
    return asked + [one for one in singles[:slowest] if not one.is_asked_for]


def _worth_drawing(result: Result) -> list[JobId]:
    late = sorted(result.late_ranks, key=lambda one: -one.excess_ns)[:_MAX_RANK_CHARTS]
    first = min((job.rank for job in result.jobs if job.rank is not None), default=0)
    ranks = {one.rank for one in late} or {first}
    return [job for job in result.jobs if job.rank is None or job.rank in ranks]


def _draw(node: tuple[Source, dict[JobId, list[Slowdown]]]) -> list[Charts]:
    store = node[0].open()
    return [draw(Job(store, job), slowdowns) for job, slowdowns in node[1].items()]
