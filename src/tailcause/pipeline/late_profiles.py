"""Of a large job only the first ranks' ledgers are read. A straggler's is read once it is known."""

from collections.abc import Sequence
from dataclasses import replace

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series, by_name
from tailcause.analysis.engine import Map
from tailcause.analysis.limits import MAX_PROFILED_RANKS
from tailcause.analysis.node import Node
from tailcause.analysis.queries import profiles
from tailcause.model.profiles import SpanProfile
from tailcause.model.result import Result


def add_to(result: Result, nodes: Sequence[Node], run: Map) -> None:
    worst = sorted(result.late_ranks, key=lambda one: -one.excess_ns)[:MAX_PROFILED_RANKS]
    ranks = {one.rank for one in worst if one.rank >= MAX_PROFILED_RANKS}
    bare = {at: x for at, x in enumerate(result.profiles) if x.job.rank in ranks and not x.typical}
    found = run(_with_parts, [(nodes[one.job.node], one) for one in bare.values()]) if bare else ()
    for at, profile in zip(bare, found, strict=True):
        result.profiles[at] = profile


def _with_parts(asked: tuple[Node, SpanProfile]) -> SpanProfile:
    node, profile = asked
    job = Job(node.source.open(), profile.job).during(node.options.period)
    if (spans := by_name(job).get(profile.name)) is None:
        return profile
    series = replace(Series.of(job, profile.name, spans), is_drawn=node.options.has_charts)
    found = profiles.of(series, (), reads_ledger=True)
    return replace(profile, typical=found.typical, phases=found.phases, states=found.states)
