"""Has every node summarised, and joins the summaries into one answer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tailcause._api import node
from tailcause._api.node import Inquiry, Order, Summary
from tailcause._api.workers import Map
from tailcause.diagnosis.ranks.job import Job
from tailcause.diagnosis.ranks.lane import Lane
from tailcause.model import units
from tailcause.model.findings import Cause, Findings
from tailcause.model.notes import Rank
from tailcause.model.picture import Picture
from tailcause.model.ranks import RankGrid

Report = Callable[[str], None]
_MAX_RANK_PICTURES, _MAX_ALIKE = 4, 4


@dataclass
class Analysis:
    findings: Findings
    pictures: list[Picture] = field(default_factory=list)
    grid: RankGrid | None = None


def summarise(orders: Sequence[Order], run: Map, report: Report) -> list[Summary]:
    summaries = []
    report(f"Diagnosing {units.counted(len(orders), 'recording')}...")
    for summary in run(node.summarise, orders):
        summaries.append(summary)
        report(f"Diagnosed {len(summaries)} of {len(orders)} recordings...")
    return summaries


def join(orders: Sequence[Order], summaries: list[Summary], run: Map) -> Analysis:
    parts = [found for summary in summaries for found in summary.findings]
    result = Analysis(Findings(spans=0), [p for summary in summaries for p in summary.pictures])
    jobs: dict[tuple[str, int], dict[int, list[tuple[Lane, Order]]]] = defaultdict(dict)
    for order, summary in zip(orders, summaries, strict=True):
        for lane in summary.lanes:
            ranks = jobs[lane.rank.job, lane.rank.size]
            ranks.setdefault(lane.rank.rank, []).append((lane, order))
    parts += [_compare(ranks, size, run, result) for (_, size), ranks in jobs.items()]
    result.findings = replace(merged(parts), unobserved=_unobserved(orders, summaries, parts))
    return result


def merged(parts: Sequence[Findings]) -> Findings:
    stragglers = (one for part in parts for one in part.stragglers)
    remarks = _few_of_each([text for part in parts for text in part.remarks], "Rank ")
    return Findings(
        spans=sum(part.spans for part in parts),
        incidents=tuple(sorted((i for p in parts for i in p.incidents), key=lambda i: i.start)),
        stragglers=tuple(sorted(stragglers, key=lambda one: -one.excess_ms)),
        unobserved=tuple(dict.fromkeys(text for part in parts for text in part.unobserved)),
        simulated=any(part.simulated for part in parts),
        remarks=tuple(remarks),
    )


def _compare(
    ranks: dict[int, list[tuple[Lane, Order]]], size: int, run: Map, result: Analysis
) -> Findings:
    # By the wall clock, which is good enough to tell one launch from the next.
    by_age = [
        sorted(ranks[rank], key=lambda pair: int(pair[0].edges_ns[-1]) + pair[0].wall_offset_ns)
        for rank in sorted(ranks)
    ]
    earlier = [lane for pairs in by_age for lane, _ in pairs[:-1]]
    orders: dict[Rank, Order] = {pairs[-1][0].rank: pairs[-1][1] for pairs in by_age}
    job = Job([pairs[-1][0] for pairs in by_age])
    stragglers, remarks = job.stragglers(_answers(job, orders, run))
    if earlier:
        twice = units.ranks(lane.rank.rank for lane in earlier)
        remarks.append(f"Of several recordings of {twice}, only the latest were compared.")
    if result.grid is None or job.grid.late_ms.size > result.grid.late_ms.size:
        result.grid = job.grid
    named = [one.rank for one in stragglers][:_MAX_RANK_PICTURES] or [min(ranks)]
    drawn = [(o, rank) for rank, o in orders.items() if rank.rank in named and o.wants_pictures]
    result.pictures += [picture for found in run(node.draw, drawn) for picture in found]
    missing = set(range(size)) - ranks.keys()
    text = f"ranks: no steps were recorded of {units.ranks(missing)}, where the cause may lie"
    return Findings(
        spans=0,
        incidents=(*job.incidents(), *(one for lane in earlier for one in lane.incidents)),
        stragglers=tuple(stragglers),
        unobserved=(text,) * bool(missing),
        remarks=(*job.remarks, *remarks),
    )


def _answers(job: Job, orders: dict[Rank, Order], run: Map) -> dict[int, Cause]:
    inquiries: dict[int, Inquiry] = {}
    rows = defaultdict(list)
    for row, question in job.questions().items():
        source = orders[question.rank].source
        usual = orders[question.usual_rank].source if question.usual_rank else None
        inquiries.setdefault(id(source), Inquiry(source, [])).questions.append((question, usual))
        rows[id(source)].append(row)
    found = zip(rows.values(), run(node.inquire, list(inquiries.values())), strict=True)
    return {row: c for asked, causes in found for row, c in zip(asked, causes, strict=True)}


def _unobserved(
    orders: Sequence[Order], summaries: list[Summary], parts: list[Findings]
) -> tuple[str, ...]:
    """Each once, with its hosts unless it holds for all."""
    hosts: dict[str, dict[str, None]] = {text: {} for part in parts for text in part.unobserved}
    for order, summary in zip(orders, summaries, strict=True):
        texts = [text for found in summary.findings for text in found.unobserved]
        for text in texts + [f"recording: {summary.problem}"] * bool(summary.problem):
            hosts.setdefault(text, {})[order.source.host] = None
    everywhere = len({order.source.host for order in orders})
    lines = [
        f"{text} (on {units.some(list(where))})" if 0 < len(where) < everywhere else text
        for text, where in hosts.items()
    ]
    return tuple(_few_of_each(lines, "CPU speed", "lost events") if len(orders) > 1 else lines)


def _few_of_each(texts: list[str], *starts: str) -> list[str]:
    """A thousand ranks may each say the same with other numbers."""
    texts = list(dict.fromkeys(texts))
    for start in starts:
        if more := [text for text in texts if text.startswith(start)][_MAX_ALIKE:]:
            dropped = set(more[1:])
            texts = [
                f"{text} ({len(dropped)} more like it)" if text == more[0] and dropped else text
                for text in texts
                if text not in dropped
            ]
    return texts
