"""One trial: faults switched on for a while, perhaps in bursts and beside bystanders."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from tailcause.lab.faults import FAULTS, Armed
from tailcause.lab.stage import Stage

_BURST_S, _PAUSE_S = 0.3, 0.3
_LINGER_S = 1.1  # a real co-tenant does not vanish the instant it goes idle


@dataclass
class Trial:
    faults: list[str]
    length_s: float
    strength: float = 1
    second_strength: float | None = None  # of the second fault, if it differs
    bystanders: list[str] = field(default_factory=list)
    in_bursts: bool = False
    quiet_s: float = 2  # before the onset

    # Filled in by `inject`. Times are Unix seconds.
    start: float = 0
    end: float = 0
    culprits: list[int | None] = field(default_factory=list)
    innocents: list[int] = field(default_factory=list)


def inject(stage: Stage, trial: Trial, name: str = "") -> None:
    with ExitStack() as cleanup:

        def arm(fault: str) -> Armed:
            strength = trial.second_strength if fault in trial.faults[1:] else None
            armed = FAULTS[fault].arm(stage, trial.strength if strength is None else strength, name)
            cleanup.callback(armed.end)
            return armed

        onset = time.monotonic() + trial.quiet_s
        faults, bystanders = (
            [arm(fault) for fault in trial.faults],
            [arm(b) for b in trial.bystanders],
        )
        trial.culprits = [armed.culprit for armed in faults]
        trial.innocents = [armed.culprit for armed in bystanders if armed.culprit]
        time.sleep(max(onset - time.monotonic(), 0))
        trial.start = time.time()
        # Bystanders start and stop with the fault, which is the hardest case for correlation.
        end = time.monotonic() + trial.length_s
        while (left_s := end - time.monotonic()) > 0:
            for armed in faults + bystanders:
                armed.switch(True)
            time.sleep(min(left_s, _BURST_S) if trial.in_bursts else left_s)
            for armed in faults + bystanders:
                armed.switch(False)
            trial.end = time.time()
            if trial.in_bursts:
                time.sleep(_PAUSE_S)
        if stage.workload.endswith("gpu"):
            time.sleep(_LINGER_S)
