"""Explains single spans: the slowest, the one in progress at some time, or the one with an id."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown import open_spans, sizes
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.same_work import TWIN_END_NS
from tailcause.analysis.breakdown.series import Series, span_keys
from tailcause.analysis.compare.contrast import Contrast
from tailcause.analysis.queries import incidents
from tailcause.model import thresholds as T
from tailcause.model.profiles import Single
from tailcause.model.rows import by_end, is_in, lengths_ns, split
from tailcause.model.tables import ID_BYTES, SECOND, Ints, Table
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part, Slowdown


@dataclass(frozen=True)
class Wanted:
    """`at` is a short stretch of Unix time, as a printed time is cut off."""

    slowest: int = 0
    at: tuple[float, float] | None = None
    id: str | None = None
    step: int | None = None


def explain(
    job: Job,
    every: list[Series],
    rare: dict[str, Table],
    routine: Ints,
    wanted: Wanted,
    since_ns: int,
    until_ns: int,
) -> Iterator[Single]:
    """`rare` are the names with too few spans for a baseline. The spans whose keys are in
    `routine` are long by plan, and so not among the slowest."""
    if wanted == Wanted():
        return
    every = [series for series in every if not series.spans["count"].any()]
    rare = {name: spans for name, spans in rare.items() if not spans["count"].any()}
    rare |= _unended(job, [*(series.spans for series in every), *rare.values()])
    lists = (*(series.spans for series in every), *rare.values())

    def shown_ns(spans: Table) -> Table:
        """The durations, with 0 for those outside the period."""
        dur_ns = lengths_ns(spans)
        dur_ns[(spans["end_ns"] < since_ns) | (spans["start_ns"] > until_ns)] = 0
        if len(routine):
            dur_ns[is_in(span_keys(spans["start_ns"], spans["end_ns"]), routine)] = 0
        return dur_ns

    most = (_longest_ns(shown_ns(spans), wanted.slowest) for spans in lists)
    longest = np.sort(np.concatenate([[0], *most]))
    least_ns, with_id = longest[-wanted.slowest :][0], _with_id(job, wanted.id)

    def slowest_of(spans: Table) -> list[int]:
        rows = np.flatnonzero(shown_ns(spans) >= max(least_ns, 1) if wanted.slowest else [])
        order = np.argsort(-lengths_ns(spans[rows]), kind="stable")
        return list(rows[order[: wanted.slowest]].tolist())

    for series in every:
        spans = series.spans
        at, named = (
            _at(job, spans, wanted.at),
            _among(spans, with_id) + _numbered(spans, wanted.step),
        )
        if rows := sorted({*slowest_of(spans), *at, *named}):
            detection = incidents.detected(series)
            for row in rows:
                found = replace(incidents.alone(series, detection, row), slow_spans=1)
                yield Single(found, _id(job, spans[row]), row in at, row in named)
    for name, spans in rare.items():
        at, named = (
            _at(job, spans, wanted.at),
            _among(spans, with_id) + _numbered(spans, wanted.step),
        )
        if chosen := {*slowest_of(spans), *at, *named}:
            series = Series.of(job, name, spans)
            for row in chosen:
                found = _with_no_baseline(series, row, every)
                yield Single(found, _id(job, spans[row]), row in at, row in named)


def _unended(job: Job, known: list[Table]) -> dict[str, Table]:
    """Requests of a route that has never answered are in no series."""
    still = open_spans.still_open(job.outline)
    names = [spans["name"][0] for spans in known if len(spans)]
    new = split(still.compress(~is_in(still["name"], names)), "name")
    return {job.outline.label("span", name): by_end(spans) for name, spans in new.items()}


def _longest_ns(dur_ns: Table, count: int) -> Table:
    first = max(len(dur_ns) - count, 0)
    if 0 < first < len(dur_ns):
        dur_ns.partition(first)
    return dur_ns[first:].copy()


def _with_no_baseline(series: Series, row: int, others: list[Series]) -> Slowdown:
    """A rare route's request is set against the commonest route's."""
    own, fact = series[row : row + 1], Fact("too_rare", count=len(series))
    usual_ns = np.median(lengths_ns(series.spans), axis=0, keepdims=True)
    if len(series) > 1 and not own.is_requests and own.dur_ns[0] < T.RISE_TIMES * usual_ns[0]:
        return verdict.slowdown(own, "ledger", (), usual_ns, 0)
    common = max((one for one in others if one.is_requests), key=len, default=None)
    if common and own.is_requests and own.tids.any():
        at = np.searchsorted(common.spans["end_ns"], own.spans["end_ns"]).clip(max=len(common) - 1)
        like = common[incidents.detected(common).reference(at)]
        c = Contrast(own, like, np.median(like.dur_ns, axis=0, keepdims=True))
        if c.lost_ns > c.expected_ns[0]:
            found, stand_in = verdict.judge(c), Fact("set_against", name=common.name)
            first = replace(found.parts[0], facts=(*found.parts[0].facts, fact, stand_in))
            return replace(found, parts=(first, *found.parts[1:]), slow_spans=1)
    part = Part("unknown", None, EvidenceKind(Basis.NONE), (fact,), advice=Fact("try_longer"))
    return verdict.slowdown(own, "ledger", [part], usual_ns, 0)


def _at(job: Job, spans: Table, period: tuple[float, float] | None) -> list[int]:
    """The longest that was in progress."""
    if period is None:
        return []
    first_ns, last_ns = job.clock.monotonic_ns((np.array(period) * SECOND).astype(np.int64))
    rows = np.flatnonzero((spans["start_ns"] < last_ns) & (spans["end_ns"] > first_ns))
    return list(rows[np.argsort(-lengths_ns(spans[rows]))[:1]].tolist())


def _numbered(spans: Table, step: int | None) -> list[int]:
    """After a restart, a number may have come twice."""
    if step is None:
        return []
    last = spans["step"] - 1
    is_it = (last >= max(step, 0)) & (last - sizes.counts_of(spans) < step)
    return list(np.flatnonzero(is_it)[-T.MIN_SAMPLES :].tolist())


def _with_id(job: Job, id: str | None) -> Table:
    spans, ids = job.outline["spans"], job.outline["ids"]
    ids = ids[ids["id"] == id.encode(errors="replace")[:ID_BYTES]] if id else ids[:0]
    rows = (row for one in ids[: T.MIN_SPANS] for row in _nearest(spans, one))
    return np.asarray(spans[list(rows)])


def _among(spans: Table, wanted: Table) -> list[int]:
    """A stream's two parts each keep one of its edges."""
    rows = []
    for one in wanted:
        same_start, same_end = (spans[edge] == one[edge] for edge in ("start_ns", "end_ns"))
        is_it = same_start | same_end if one["first_token_ns"] else same_start & same_end
        rows += np.flatnonzero(is_it & (spans["name"] == one["name"]))[:1].tolist()
    return rows


def _nearest(rows: Table, like: Table) -> list[int]:
    """Its id may have come from another source that saw the same request."""
    near = np.flatnonzero(np.abs(rows["end_ns"] - like["end_ns"]) < TWIN_END_NS)
    off_ns = sum(np.abs(rows[edge][near] - like[edge]) for edge in ("start_ns", "end_ns"))
    return list(near[np.argsort(off_ns)[:1]].tolist())


def _id(job: Job, span: Table) -> str | None:
    ids, spans = job.outline["ids"], job.outline["spans"]
    if not len(ids):
        return None
    wholes = spans[_among(spans, span[None])]
    if span["tokens"] and not len(wholes):  # the rest of a stream
        wholes = spans[(spans["end_ns"] == span["end_ns"]) & (spans["name"] == span["name"])]
    for whole in wholes[:1]:
        for row in _nearest(ids, whole):
            if spans[_nearest(spans, ids[row])]["start_ns"].tolist() == [whole["start_ns"]]:
                return str(ids["id"][row].decode(errors="replace"))
    return None
