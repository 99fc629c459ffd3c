"""Draws a lab run from a seed: which faults hit which workload, when, how long and how hard."""

import itertools
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field

from tailcause.lab.faults import FAULTS
from tailcause.lab.trials import Trial

_CPU = ["cpu_hog", "stress_ng", "quota"]
_NETWORK = ["flood", "udp_flood", "bridged_flood", "incoming_flood", "iperf3", "slow_peer"]
_STORAGE = ["disk_reader", "disk_writer", "buffered_writer", "fio", "memory_hog"]
_CODE = ["more_work", "more_sleep"]
_GPU = ["gpu_heat", "gpu_power", "gpu_tenant", "pcie_hog", "pcie_narrow", "longer_kernel"]

SIMULATED = "simulated_gpu"
# The faults that can reach each workload.
WORKLOADS = {
    "loop": [*_CPU, *_NETWORK, *_STORAGE, *_CODE, "slow_mount", "checkpoint"],
    "server": [*_CPU, *_NETWORK, *_STORAGE, *_CODE],
    "training": [*_CPU, *_NETWORK, *_STORAGE, *_CODE, "checkpoint"],
    "all_reduce": [*_CPU, *_NETWORK, *_CODE],
    SIMULATED: [*_GPU, "cpu_hog"],
}
# Each pair can slow a loop by similar amounts, so that neither hides the other.
_PAIRED = ["cpu_hog", "quota", "bridged_flood", "disk_reader", "slow_peer", "more_sleep"]
_SAME_WAIT = {"bridged_flood", "slow_peer"}
_TRIALS_PER_RECORDING = 20
_SHORTEST_S, _LONGEST_S = 0.2, 10


@dataclass
class Session:
    """One workload, recorded once. A session with no fault in its trials is a control."""

    workload: str
    trials: list[Trial] = field(default_factory=list)

    @property
    def is_control(self) -> bool:
        return not any(trial.faults for trial in self.trials)


def _bystanders(workload: str) -> list[str]:
    return ["other_core_hog", "other_gpu_tenant" if workload == SIMULATED else "other_link_flood"]


def _trial(chance: random.Random, workload: str, fault: str, has_bystander: bool) -> Trial:
    length_s = math.exp(chance.uniform(math.log(_SHORTEST_S), math.log(_LONGEST_S)))
    return Trial(
        [fault],
        length_s=round(length_s, 2),
        strength=round(chance.random(), 2),
        bystanders=[chance.choice(_bystanders(workload))] * has_bystander,
        in_bursts=fault == "checkpoint" or (length_s > 1 and chance.random() < 0.25),
        quiet_s=round(chance.uniform(2.2, 3), 2),
    )


def draw(
    seed: int, per_cause: int, pairs: int, control_s: float, workloads: list[str], causes: list[str]
) -> list[Session]:
    chance = random.Random(seed)
    options: dict[tuple[str | None, bool], list[tuple[str, str]]] = defaultdict(list)
    for workload in workloads:
        for fault in WORKLOADS[workload]:
            if not causes or FAULTS[fault].cause in causes:
                options[FAULTS[fault].cause, workload == SIMULATED].append((workload, fault))
    trials: dict[str, list[Trial]] = defaultdict(list)
    for combinations in options.values():
        chance.shuffle(combinations)
        beside = chance.sample(range(per_cause), per_cause // 2)
        for number, (workload, fault) in zip(range(per_cause), itertools.cycle(combinations)):
            trials[workload].append(_trial(chance, workload, fault, number in beside))
    twos = [list(two) for two in itertools.combinations(_PAIRED, 2) if set(two) != _SAME_WAIT]
    chance.shuffle(twos)
    for two in itertools.islice(itertools.cycle(twos), pairs if "loop" in workloads else 0):
        trials["loop"].append(
            Trial(
                two, round(chance.uniform(1, 3), 2), round(chance.uniform(0.3, 0.7), 2), quiet_s=2.5
            )
        )

    sessions = []
    for workload, drawn in trials.items():
        chance.shuffle(drawn)
        count = math.ceil(len(drawn) / _TRIALS_PER_RECORDING)
        sessions += [Session(workload, drawn[first::count]) for first in range(count)]
    if "loop" in workloads and per_cause and (not causes or "application" in causes):
        # A warm-up: the recording starts slow, with no baseline before it.
        sessions.append(Session("loop", [Trial(["more_work"], 3, 0.5, quiet_s=0), Trial([], 4)]))
    for workload in workloads if control_s else ():
        half_s = control_s / len(workloads) / 2
        loud = itertools.islice(itertools.cycle(_bystanders(workload)), math.ceil(half_s / 8))
        bystanders = [Trial([], 6, chance.random(), [name]) for name in loud]
        sessions.append(Session(workload, [Trial([], half_s), *bystanders]))
    return sessions
