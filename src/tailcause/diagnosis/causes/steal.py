"""The hypervisor took the CPU."""

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, PLAUSIBLE, Share
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, SECOND, State
from tailcause.model.units import duration


def explain(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.STOLEN)
    evidence = [f"{duration(excess_ns)} taken by the hypervisor"]
    counted_ns = _stolen_ns(case, Signal.PROC_STEAL)
    if counted_ns < excess_ns / 2:
        return [Share("cpu_steal", excess_ns, PLAUSIBLE, evidence)]
    evidence.append(f"/proc/stat counts {duration(counted_ns)} of extra steal")
    return [Share("cpu_steal", excess_ns, MEASURED, evidence)]


def behind(case: Case, excess_ns: float, waiting: str) -> Share | None:
    """A stolen CPU also delays timers and wake-ups, where the ledger shows only a longer wait."""
    stolen_ns = _stolen_ns(case, Signal.STEAL if case.scene.has_probes else Signal.PROC_STEAL)
    # The signal is the host's sum, and the wait hung on one or two CPUs.
    stolen_ns /= max(case.telemetry.origin.cpus / 2, 1)
    if stolen_ns - case.excess_ns(State.STOLEN) < 0.6 * excess_ns:
        return None
    evidence = f"{duration(excess_ns)} {waiting} while the hypervisor took {duration(stolen_ns)}"
    return Share("cpu_steal", excess_ns, (LIKELY + PLAUSIBLE) / 2, [evidence])


def _stolen_ns(case: Case, signal: Signal) -> float:
    # Steal is counted once the CPU is back, and /proc/stat is read only now and then.
    lag_ns = 20 * MS if signal == Signal.STEAL else 250 * MS
    window = case.slow.padded(lag_ns, lag_ns)
    return max(case.rise(signal, window).get("", 0), 0) * window.length_s * SECOND
