"""Has every node analysed, and then compares the ranks of each job across them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tailcause.analysis import node as one_node
from tailcause.analysis.node import Node
from tailcause.analysis.queries import endings, reporting
from tailcause.analysis.queries.budget.ranks import without_planned_lateness
from tailcause.analysis.ranks import hung, launches, questions
from tailcause.analysis.ranks.stragglers import Ranks
from tailcause.analysis.ranks.summary import RankSummary
from tailcause.analysis.replay import collectives
from tailcause.model.result import Result
from tailcause.model.tables import MS
from tailcause.model.verdicts import Fact

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # results come in order


def analyse(nodes: Sequence[Node], run: Map) -> Result:
    result = Result()
    placed = []
    for node, (found, summaries) in zip(nodes, run(one_node.analyse, nodes), strict=True):
        result.add(found)
        result.unobserved += [(Fact("unread", why=f), node.source.host) for f in found.problems]
        placed += [(node.source.host, summary.rank, summary) for summary in summaries]
    for summaries in sorted(launches.grouped(placed), key=len, reverse=True):
        size, jobs = summaries[0].rank.size, {one.job for one in summaries}
        result.add(_compare(summaries, size, nodes, run))
        without_planned_lateness(result, jobs)
        result.profiles = collectives.together(result.profiles, jobs, size)
    if nodes:
        hung.add_to(result, nodes[0].options.period)
    result.endings = endings.with_first_rank(result.endings)
    least_ns, found_count = (
        (nodes[0].options.min_loss_ms or 0) * MS if nodes else 0,
        len(result.slowdowns),
    )
    result.slowdowns = [one for one in result.slowdowns if reporting.is_large(one, least_ns)]
    result.small_slowdowns = found_count - len(result.slowdowns)
    return result


def _compare(summaries: list[RankSummary], size: int, nodes: Sequence[Node], run: Map) -> Result:
    # By the wall clock, which is good enough to tell one launch from the next.
    summaries = sorted(summaries, key=lambda one: one.last_wall_ns)
    latest = {one.rank.rank: one for one in summaries}
    earlier = [one for one in summaries if one is not latest[one.rank.rank]]
    ranks = Ranks([latest[rank] for rank in sorted(latest)])
    asked = defaultdict(list)
    for question in ranks.questions():
        asked[question.job.node].append(question)
    batches = [
        (
            batch,
            {job.node: nodes[job.node].source for q in batch for job in (q.job, q.usual) if job},
        )
        for batch in asked.values()
    ]
    answers = {row: part for found in run(questions.answer, batches) for row, part in found.items()}
    result = ranks.result(answers)
    result.slowdowns += [slowdown for one in earlier for slowdown in one.slowdowns]
    if earlier:
        result.remarks.append(Fact("relaunched", ranks=[one.rank.rank for one in earlier]))
    if missing := set(range(size)) - latest.keys():
        result.unobserved.append((Fact("ranks_missing", ranks=missing), None))
    return result
