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
