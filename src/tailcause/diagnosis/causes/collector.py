"""Python's garbage collector ran."""

import numpy as np

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes.share import MEASURED, Share
from tailcause.model.tables import Activity, State
from tailcause.model.units import counted, duration


def explain(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.GC)
    if not excess_ns:
        return []
    pauses = case.telemetry["activities"]
    pauses = pauses[(pauses["kind"] == Activity.GC) & np.isin(pauses["pid"], case.pids(State.GC))]
    pauses = pauses[case.slow.shares(pauses) > 0]
    evidence = [f"{duration(excess_ns)} in garbage collection"]
    if len(pauses):
        dur_ns = pauses["end_ns"] - pauses["start_ns"]
        longest = f"{duration(dur_ns.max())} in generation {pauses['value'][dur_ns.argmax()]}"
        evidence.append(f"{counted(len(pauses), 'pause')}, the longest {longest}")
    return [Share("python_gc", excess_ns, MEASURED, evidence)]
