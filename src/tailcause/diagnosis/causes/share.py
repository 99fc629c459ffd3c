"""What a cause's rule returns."""

from dataclasses import dataclass, field

from tailcause.diagnosis.case import Suspect
from tailcause.model.findings import CauseName
from tailcause.model.tables import MS

# How far the evidence goes.
MEASURED = 0.98  # the ledger shows it, and a second source or a culprit agrees
LIKELY = 0.9  # the ledger shows it
PLAUSIBLE = 0.65  # it fits, but so would something that we cannot see


# Any process may hold a CPU for a moment. It is named only for a real part in the incident.
MIN_BLAME_NS, MIN_BLAME_SHARE = 50 * MS, 0.15


@dataclass(frozen=True)
class Share:
    cause: CauseName
    excess_ns: float
    strength: float
    evidence: list[str] = field(default_factory=list)
    suspect: Suspect | None = None
    advice: str = ""
    gpu_uuid: str | None = None
    is_crowding: bool = False  # spans that overlap got in each other's way
    is_own_cpu_time: bool = False  # the job's threads ran for longer


def unknown(excess_ns: float, *evidence: str, advice: str = "") -> Share:
    return Share("unknown", excess_ns, 0, list(evidence), advice=advice)
