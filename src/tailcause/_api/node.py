"""The work for one node. It needs no other node's, and its result is small."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from tailcause.diagnosis import pipeline, steady, stuck
from tailcause.diagnosis.ranks import lane, why
from tailcause.diagnosis.ranks.lane import Lane
from tailcause.diagnosis.series import Method
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.findings import Cause, Findings
from tailcause.model.notes import Rank
from tailcause.model.picture import Picture
from tailcause.model.telemetry import Telemetry


class Source(Protocol):
    @property
    def host(self) -> str: ...

    def load(self, *, may_be_lean: bool = False) -> Telemetry: ...


@dataclass(frozen=True)
class Order:
    source: Source
    method: Method = "auto"
    slo_ms: float = 0
    baseline: Source | None = None
    wants_pictures: bool = False


@dataclass
class Summary:
    findings: list[Findings] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    wall_ns: tuple[int, int] | None = None
    problem: str = ""


def summarise(order: Order) -> Summary:
    summary = Summary()
    try:
        telemetry = order.source.load(may_be_lean=not (order.baseline or order.wants_pictures))
        if len(wall_ns := telemetry["clock"]["wall_ns"]):
            summary.wall_ns = int(wall_ns.min()), int(wall_ns.max())
        views = lane.views(telemetry)
        for rank, view in views.items():
            _add_rank(summary, view, rank, order)
        ranked = {note.pid for note in telemetry.all(Rank) if views and note.size > 1}
        if not views:
            _add_rest(summary, telemetry, order)
        elif others := set(np.unique(telemetry["spans"]["pid"]).tolist()) - ranked:
            _add_rest(summary, telemetry.seen_by(others, telemetry.target_pids), order)
        if order.baseline:
            summary.findings.append(_against_baseline(telemetry, order.baseline.load()))
    except InputError as error:
        summary.problem = str(error)
    return summary


def _add_rank(summary: Summary, view: Telemetry, rank: Rank, order: Order) -> None:
    try:
        found = pipeline.diagnose(view, order.method, order.slo_ms)
    except InputError as error:  # a rank with few steps may be the one that hung
        found = Findings(spans=len(view["spans"]), unobserved=(f"spans: {error}",))
    incidents = tuple(replace(incident, rank=rank.rank) for incident in found.incidents)
    if own := lane.lane(view, rank, incidents):
        summary.lanes.append(own)
        incidents = ()
    remarks = tuple(f"Rank {rank.rank}: {text}" for text in steady.crowded(view))
    summary.findings.append(replace(found, incidents=incidents, remarks=remarks))


def _add_rest(summary: Summary, telemetry: Telemetry, order: Order) -> None:
    if order.wants_pictures:
        found, picture = pipeline.illustrate(telemetry, order.method, order.slo_ms)
        summary.pictures.append(picture)
    else:
        found = pipeline.diagnose(telemetry, order.method, order.slo_ms)
    remarks = steady.crowded(telemetry)
    if len(overdue := stuck.overdue(telemetry)):
        name = telemetry.label("span", int(overdue["name"][0]))
        age = units.duration(int(overdue["end_ns"][0] - overdue["start_ns"][0]))
        remarks.append(f"A span named {name} had not ended after {age}, when it was last seen.")
    summary.findings.append(replace(found, remarks=(*found.remarks, *remarks)))


def _against_baseline(telemetry: Telemetry, baseline: Telemetry) -> Findings:
    sources = telemetry.origin.ledger_source, baseline.origin.ledger_source
    if sources[0] != sources[1]:
        remark = (
            f"The baseline was not compared: its ledger is from {sources[1]} and this run's from "
            f"{sources[0]}. Record both in the same way."
        )
        return Findings(spans=0, remarks=(remark,))
    incidents, remarks = steady.against_baseline(telemetry, baseline)
    return Findings(spans=0, incidents=tuple(incidents), remarks=tuple(remarks))


@dataclass(frozen=True)
class Inquiry:
    """Questions for the late ranks of one node, each with the node of its usual rank."""

    source: Source
    questions: list[tuple[why.Question, Source | None]]


def inquire(inquiry: Inquiry) -> list[Cause]:
    loaded: dict[int, dict[Rank, Telemetry]] = {}

    def view(source: Source, rank: Rank) -> Telemetry:
        if id(source) not in loaded:
            loaded[id(source)] = lane.views(source.load())
        return loaded[id(source)][rank]

    return [
        why.answer(
            question,
            view(inquiry.source, question.rank),
            view(other, question.usual_rank) if other and question.usual_rank else None,
        )
        for question, other in inquiry.questions
    ]


def draw(job: tuple[Order, Rank]) -> list[Picture]:
    order, rank = job
    view = lane.views(order.source.load())[rank]
    try:
        return [pipeline.illustrate(view, order.method, order.slo_ms)[1]]
    except InputError:
        return []
