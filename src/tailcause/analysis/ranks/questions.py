"""Asks a late rank's own telemetry why it was late."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tailcause.analysis import verdict
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.compare import state_times
from tailcause.analysis.compare.contrast import Contrast
from tailcause.analysis.ranks.summary import Steps, jobs
from tailcause.model.state_times import StateTimes
from tailcause.model.store import Source
from tailcause.model.tables import Mask
from tailcause.model.verdicts import JobId, Part


@dataclass(frozen=True)
class Question:
    """The masks are over the rank's steps. No slow step means the time after the last."""

    row: int
    job: JobId
    is_slow: Mask
    is_calm: Mask
    excess_ns: float
    usual: JobId | None = None  # the rank to compare with, if this one was late all along


class Answer(NamedTuple):
    part: Part
    states: StateTimes | None


def answer(batch: tuple[list[Question], Mapping[int, Source]]) -> dict[int, Answer]:
    """By row. The questions are for one node, and come with the sources that they need."""

    @cache
    def ranks_on(node: int) -> dict[JobId, Steps]:
        found = jobs(Job(batch[1][node].open(), JobId(node))).items()
        return {job.id: Steps(job, rank) for rank, job in found if job.id in wanted}

    wanted, answers = {job for q in batch[0] for job in (q.job, q.usual)}, {}
    for question in batch[0]:
        steps = ranks_on(question.job.node)[question.job]
        slow = steps.series[question.is_slow] if question.is_slow.any() else steps.after()
        reference = steps.series[question.is_calm if question.is_calm.any() else ~question.is_slow]
        if question.usual:
            reference = ranks_on(question.usual.node)[question.usual].series
        # Every rank's step is as long as the slowest's, so the loss is not in the durations.
        c = Contrast(slow, reference if len(reference) else slow, lost_ns=question.excess_ns)
        answers[question.row] = Answer(
            verdict.explain(c).parts[0], state_times.of_contrast(c) if c.slow.tids else None
        )
    return answers
