"""A cgroup's CPU quota ran out."""

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, Share
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, SECOND, State
from tailcause.model.units import duration


def explain(case: Case) -> list[Share]:
    return [stopped(case, case.excess_ns(State.THROTTLED))]


def stopped(case: Case, excess_ns: float) -> Share:
    evidence = [f"{duration(excess_ns)} stopped by a CPU quota"]
    cgroup, counted_ns = counted(case)
    if counted_ns < excess_ns / 4:
        return Share("cpu_throttling", excess_ns, LIKELY, evidence)
    cores = case.slow.padded(0, SECOND).mean(case.telemetry.series(Signal.CPU_QUOTA).get(cgroup))
    limit = f" (limit {cores:.2g} cores)" if cores else ""
    evidence.append(f"cpu.stat of {cgroup}{limit} counts {duration(counted_ns)} throttled")
    return Share("cpu_throttling", excess_ns, MEASURED, evidence)


def counted(case: Case) -> tuple[str, float]:
    """The cgroup whose own counter rose most, and by how many nanoseconds."""
    window = case.slow.padded(150 * MS, 250 * MS)
    rises = case.rise(Signal.THROTTLED, window) or {"": 0}
    cgroup = max(rises, key=rises.__getitem__)
    return cgroup, max(rises[cgroup], 0) * window.length_s * SECOND
