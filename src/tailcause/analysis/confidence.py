"""Confidence is the share of right verdicts that the lab measured for a kind of evidence."""

from dataclasses import replace

from tailcause.model.verdicts import Basis, EvidenceKind, Part

# Right verdicts and all, by basis, probes and dominance. `tailcause lab score` prints them.
COUNTS: dict[EvidenceKind, tuple[int, int]] = {
    EvidenceKind(Basis.CONFIRMED, True, True): (99, 99),
    EvidenceKind(Basis.MEASURED, True, True): (99, 99),
}


def measured(part: Part) -> Part:
    """By Laplace's rule, so that a kind with few verdicts stays near one half."""
    right, count = COUNTS.get(part.kind, (0, 0))
    is_named = part.kind.basis != Basis.NONE
    return replace(part, confidence=round((right + 1) / (count + 2), 2) * is_named)
