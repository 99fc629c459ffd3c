"""Holds each verdict's confidence against how often such verdicts were right."""

from typing import NamedTuple

from tailcause.lab.score import Results
from tailcause.model import confidence
from tailcause.model.verdicts import Basis, EvidenceKind

_METHODS = ("default", "no_ebpf", "paper")  # the others see the same trials again
_UNJUDGED = ("unknown", "cpu_steal")  # a healthy run on a shared host has real steal


class Judged(NamedTuple):
    workload: str
    kind: EvidenceKind
    is_right: bool


def judged(results: Results) -> list[Judged]:
    """With two faults, the first two causes count. In a healthy run, every cause is wrong."""
    found = [
        Judged(outcome.workload, kind, cause in outcome.truth)
        for outcome in results.outcomes
        if outcome.hurt and not outcome.is_simulated
        for method in _METHODS
        if (verdict := outcome.verdicts.get(method))
        for cause, kind in zip(verdict.causes[: len(outcome.truth)], verdict.kinds, strict=False)
        if cause != "unknown"
    ]
    return found + [
        Judged(workload, part.kind, False)
        for workload, method, part in results.alarms
        if method in _METHODS and part.cause not in _UNJUDGED
    ]


def as_stated(every: list[Judged]) -> list[tuple[float, bool]]:
    return [(one.kind.confidence, one.is_right) for one in _of_rules(every)]


def set_aside(every: list[Judged]) -> list[tuple[float, bool]]:
    """Each with the confidence that the other workloads alone would give it."""
    found = []
    for one in _of_rules(every):
        like = [x.is_right for x in every if x.kind == one.kind and x.workload != one.workload]
        found.append((confidence.share(sum(like), len(like)), one.is_right))
    return found


def _of_rules(every: list[Judged]) -> list[Judged]:
    """The published method states a score of its own."""
    return [one for one in every if one.kind.basis != Basis.CORRELATED]
