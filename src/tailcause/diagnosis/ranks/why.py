"""Asks a late rank's own telemetry why it was late."""

from dataclasses import dataclass

import numpy as np

from tailcause.diagnosis import pace
from tailcause.diagnosis.attribute import attribute
from tailcause.diagnosis.case import Case
from tailcause.diagnosis.detect import against
from tailcause.diagnosis.graft import Graft, later
from tailcause.diagnosis.ranks.lane import Steps
from tailcause.diagnosis.scene import Scene
from tailcause.model.findings import Cause
from tailcause.model.notes import Rank
from tailcause.model.tables import Ints, Mask, Table
from tailcause.model.telemetry import Telemetry


@dataclass(frozen=True)
class Question:
    """The masks are over the rank's steps. No slow step means the time after the last."""

    rank: Rank
    is_slow: Mask
    is_calm: Mask
    excess_ns: float
    usual_rank: Rank | None = None  # to compare with, if it was late all along


def answer(question: Question, view: Telemetry, usual_view: Telemetry | None) -> Cause:
    steps = Steps(view, question.rank)
    slow = steps.spans[question.is_slow], steps.tids[question.is_slow]
    if not len(slow[0]):
        slow = steps.after()
    if usual_view is None or question.usual_rank is None:
        is_calm = question.is_calm if question.is_calm.any() else ~question.is_slow
        calm = steps.spans[is_calm], steps.tids[is_calm]
        return _first_cause(steps.scene, calm, slow, question.excess_ns)
    usual, graft = Steps(usual_view, question.usual_rank), Graft(view, usual_view)
    return _first_cause(
        Scene(graft.telemetry),
        (usual.spans, graft.ids(usual.tids)),
        (later(slow[0], graft.delay_ns), slow[1]),
        question.excess_ns,
    )


def _first_cause(
    scene: Scene, calm: tuple[Table, Ints], slow: tuple[Table, Ints], excess_ns: float
) -> Cause:
    spans, tids = (np.concatenate(both) for both in zip(calm, slow, strict=True))
    detection = against(spans, len(calm[0]), pace.slowed_ns(spans, tids, scene))
    # Every rank's step is as long as the slowest's, so the loss is not in the durations.
    case = Case(scene, spans, tids, detection, detection.incidents[0], excess_ns)
    return attribute(case)[0][0]
