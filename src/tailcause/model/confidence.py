"""Confidence is the share of right verdicts that the lab measured for a kind of evidence.

The embedded mode reads this: standard library only.
"""

from enum import Enum
from typing import NamedTuple

from tailcause.model import thresholds as T

# Their rules have met no GPU but the lab's simulated one.
SIMULATED_ONLY = ("gpu_throttling", "gpu_contention", "pcie_pressure", "gpu_fault")
_CLEAR_NS = 400_000_000


class Basis(str, Enum):
    """How far the evidence for a claim goes."""

    CONFIRMED = "confirmed"  # the ledger shows it, and a second source or a culprit agrees
    MEASURED = "measured"  # the ledger shows it
    INFERRED = "inferred"  # it fits, but so would something that cannot be seen
    CORRELATED = "correlated"  # it rose with the latency
    NONE = "none"


def is_clear(cause_ns: float, lost_ns: float) -> bool:
    """It is far ahead of any other cause, and more than a healthy job loses now and then."""
    return bool(cause_ns >= max(T.DOMINANT_SHARE * lost_ns, _CLEAR_NS))


def share(right: int, count: int) -> float:
    """By Laplace's rule, so that a kind with few verdicts stays near one half."""
    return round((right + 1) / (count + 2), 2)


class EvidenceKind(NamedTuple):
    """Verdicts of one kind share a confidence."""

    basis: Basis
    has_probes: bool = False
    is_clear: bool = False

    @property
    def confidence(self) -> float:
        return 0 if self.basis == Basis.NONE else share(*COUNTS.get(self, (0, 0)))


# Right verdicts and all, by basis, probes and clearness, as `tailcause lab real` prints them.
# These are of its seed 3001, with every cause in a healthy run counted as wrong.
COUNTS: dict[EvidenceKind, tuple[int, int]] = {
    EvidenceKind(Basis.CONFIRMED, False, False): (7, 12),
    EvidenceKind(Basis.CONFIRMED, False, True): (32, 37),
    EvidenceKind(Basis.CONFIRMED, True, False): (17, 19),
    EvidenceKind(Basis.CONFIRMED, True, True): (74, 76),
    EvidenceKind(Basis.CORRELATED, False, False): (30, 93),
    EvidenceKind(Basis.INFERRED, False, False): (0, 4),
    EvidenceKind(Basis.INFERRED, False, True): (1, 2),
    EvidenceKind(Basis.INFERRED, True, False): (0, 2),
    EvidenceKind(Basis.INFERRED, True, True): (1, 2),
    EvidenceKind(Basis.MEASURED, False, False): (3, 6),
    EvidenceKind(Basis.MEASURED, False, True): (20, 21),
    EvidenceKind(Basis.MEASURED, True, False): (2, 3),
    EvidenceKind(Basis.MEASURED, True, True): (6, 7),
}
