"""Confidence is the share of right verdicts that the lab measured for a kind of evidence.

The embedded mode reads this: standard library only.
"""

from enum import Enum
from typing import NamedTuple


class Basis(str, Enum):
    """How far the evidence for a claim goes."""

    CONFIRMED = "confirmed"  # the ledger shows it, and a second source or a culprit agrees
    MEASURED = "measured"  # the ledger shows it
    INFERRED = "inferred"  # it fits, but so would something that cannot be seen
    CORRELATED = "correlated"  # it rose with the latency
    NONE = "none"


class EvidenceKind(NamedTuple):
    """Verdicts of one kind share a confidence."""

    basis: Basis
    has_probes: bool = False
    is_dominant: bool = False  # the cause explains most of the time lost

    @property
    def confidence(self) -> float:
        """By Laplace's rule, so that a kind with few verdicts stays near one half."""
        right, count = COUNTS.get(self, (0, 0))
        return 0 if self.basis == Basis.NONE else round((right + 1) / (count + 2), 2)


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
