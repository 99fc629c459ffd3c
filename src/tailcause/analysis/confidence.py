"""Confidence is the share of right verdicts that the lab measured for a kind of evidence."""

from dataclasses import replace

from tailcause.model.verdicts import Basis, EvidenceKind, Part

# Right verdicts and all, by basis, probes and dominance. `tailcause lab score` prints them.
# These are of the real faults of seed 1301.
COUNTS: dict[EvidenceKind, tuple[int, int]] = {
    EvidenceKind(Basis.CONFIRMED, False, False): (13, 13),
    EvidenceKind(Basis.CONFIRMED, False, True): (84, 85),
    EvidenceKind(Basis.CONFIRMED, True, False): (23, 24),
    EvidenceKind(Basis.CONFIRMED, True, True): (150, 150),
    EvidenceKind(Basis.CORRELATED, False, False): (67, 184),
    EvidenceKind(Basis.MEASURED, False, False): (7, 7),
    EvidenceKind(Basis.MEASURED, False, True): (28, 28),
    EvidenceKind(Basis.MEASURED, True, False): (3, 3),
    EvidenceKind(Basis.MEASURED, True, True): (53, 53),
}


def measured(part: Part) -> Part:
    """By Laplace's rule, so that a kind with few verdicts stays near one half."""
    right, count = COUNTS.get(part.kind, (0, 0))
    is_named = part.kind.basis != Basis.NONE
    return replace(part, confidence=round((right + 1) / (count + 2), 2) * is_named)
