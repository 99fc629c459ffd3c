"""Time that the ledger places, but that points at no cause."""

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes import steal
from tailcause.diagnosis.causes.share import Share, unknown
from tailcause.model.tables import State
from tailcause.model.units import duration

_WAITS = {
    State.THREAD: "waiting for a thread whose own time was not recorded",
    State.DEVICE: "waiting for a device or a kernel thread",
    State.ASLEEP: "asleep for a reason that was not observed",
}


def explain(case: Case) -> list[Share]:
    shares = []
    for state, text in _WAITS.items():
        excess_ns = case.excess_ns(state)
        stack = case.grown_stack(excess_ns) if excess_ns > case.total_ns / 2 else None
        where = [f"Python was in {stack}"] if stack else []
        shares.append(
            steal.behind(case, excess_ns, text)
            or unknown(excess_ns, f"{duration(excess_ns)} {text}", *where)
        )
    stopped_ns, unseen_ns = case.excess_ns(State.STOPPED), case.excess_ns(State.UNSEEN)
    stopped = f"{duration(stopped_ns)} stopped by a signal, a debugger or the cgroup freezer"
    return [
        *shares,
        unknown(stopped_ns, stopped, advice="find out who paused the job"),
        unknown(unseen_ns, f"{duration(unseen_ns)} that the recording does not cover"),
    ]
