"""Whether a loss was this node's doing, so that the job would be better off on another."""

from tailcause.analysis.claims import Claim
from tailcause.analysis.comparison import Comparison
from tailcause.model.causes import CAUSES
from tailcause.model.notes import Task
from tailcause.model.signals import HARDWARE_REASONS
from tailcause.model.verdicts import Basis

_FAULTY_LINK = {"pcie_lanes", "pcie_generation", "pcie_replays"}


def is_interference(c: Comparison, claim: Claim) -> bool:
    """It takes a culprit from outside the job, or the node's own hardware."""
    if claim.cause is None or not CAUSES[claim.cause].is_interference:
        return False
    if claim.basis not in (Basis.CONFIRMED, Basis.MEASURED):
        return False
    facts = {fact.key: fact.values for fact in claim.facts}
    if "mount_wait" in facts:  # its server is slow for every node, also behind a local daemon
        return False
    if claim.suspect:
        return _is_neighbour(c, claim.suspect.task)
    if "clock_fell" in facts:
        return facts["clock_fell"]["reason"] in HARDWARE_REASONS
    return claim.cause == "cpu_steal" or not _FAULTY_LINK.isdisjoint(facts)


def _is_neighbour(c: Comparison, task: Task) -> bool:
    """The kernel may be working for the job, and the rest of its pod would move with it."""
    if task.is_kernel or task.pid in c.scope.own_pids:
        return False
    owners = {own.owner for own in map(c.scope.task, c.slow.pids) if own}
    return task.owner is None or task.owner not in owners
