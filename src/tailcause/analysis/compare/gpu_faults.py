"""Xid errors and lost GPUs."""

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.compare.scope import Scope
from tailcause.model.notes import GpuFault
from tailcause.model.signals import APPLICATION_XIDS
from tailcause.model.tables import SECOND
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part, Slowdown

_IN_USE_NS = 30 * SECOND  # a fault is the job's if it had that GPU this recently


def facts(fault: GpuFault) -> tuple[Fact, Fact | None]:
    """What happened, and any advice of its own."""
    fact = Fact("gpu_lost") if fault.xid is None else Fact("xid", xid=fault.xid)
    return fact, Fact("try_sanitizer") if fault.xid in APPLICATION_XIDS else None


def events(job: Job, known: list[Slowdown]) -> list[Slowdown]:
    """A fault that kills the job leaves no slow span behind, yet is the news."""
    parts = (part for one in known for part in one.parts if part.cause == "gpu_fault")
    told, found = {(part.gpu_uuid, part.facts[0].values.get("xid")) for part in parts}, []
    for fault in job.outline.all(GpuFault):
        scope = Scope(job, fault.t_ns - _IN_USE_NS, fault.t_ns)
        if (uuid := scope.gpus.get(fault.gpu)) and (uuid, fault.xid) not in told:
            told.add((uuid, fault.xid))
            (fact, advice), kind = facts(fault), EvidenceKind(Basis.CONFIRMED, True, True)
            part = Part("gpu_fault", None, kind, (fact,), None, advice, uuid)
            times = fault.t_ns, fault.t_ns, job.clock.unix_seconds(fault.t_ns)
            found.append(Slowdown(job.id, job.outline.host, "gpu", "event", *times, (part,)))
    return found
