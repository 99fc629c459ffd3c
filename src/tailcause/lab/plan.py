"""Draws a lab run from a seed: which faults hit which workload, when, how long and how hard."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tailcause.lab.faults import FAULTS, SIMULATED
from tailcause.lab.trials import Trial

Kind = tuple[str, bool]  # a cause, and whether it is simulated

# A job that mostly waits needs little CPU. So that in a pair both faults bite, those on the CPU
# are drawn strong and the waits mild.
_PAIRED = {
    "cpu_hog": (0.4, 0.8),
    "quota": (0.9, 1),
    "bridged_flood": (0, 0.24),
    "disk_reader": (0.3, 0.7),
    "slow_peer": (0, 0.3),
    "more_sleep": (0.2, 0.4),
}
_SAME_WAIT = {"bridged_flood", "slow_peer"}
_TRIALS_PER_RECORDING = 20
_SHORTEST_S, _LONGEST_S = 0.2, 10
_REAL_LENGTHS_S = 1, 4  # a model server answers only a few requests a second
_ONE_OFFS = ("compile", "new_instance", "huge_request", "recompile")
_ONE_OFF_S = 0.8  # these faults set their own length


@dataclass
class Session:
    """One workload, recorded once. A session with no fault in its trials is a control."""

    workload: str
    trials: list[Trial] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)  # of the workload's program

    @property
    def is_control(self) -> bool:
        return not any(trial.faults for trial in self.trials)


def _bystanders(workload: str) -> list[str]:
    return ["other_core_hog", "other_gpu_tenant" if workload == SIMULATED else "other_link_flood"]


def _trial(
    chance: random.Random,
    workload: str,
    fault: str,
    has_bystander: bool,
    lengths_s: tuple[float, float] = (_SHORTEST_S, _LONGEST_S),
) -> Trial:
    length_s = math.exp(chance.uniform(*map(math.log, lengths_s)))
    length_s = min(length_s, _ONE_OFF_S) if fault in _ONE_OFFS else length_s
    strength, bystander = round(chance.random(), 2), chance.choice(_bystanders(workload))
    return Trial(
        [fault],
        length_s=round(length_s, 2),
        strength=strength,
        bystanders=[bystander] if has_bystander else [],
        in_bursts=fault == "checkpoint" or (length_s > 1 and chance.random() < 0.25),
        quiet_s=round(chance.uniform(1.9, 2.5), 2),
    )


def _sessions(chance: random.Random, trials: dict[str, list[Trial]]) -> list[Session]:
    sessions = []
    for workload, drawn in trials.items():
        chance.shuffle(drawn)
        count = math.ceil(len(drawn) / _TRIALS_PER_RECORDING)
        sessions += [Session(workload, drawn[first::count]) for first in range(count)]
    return sessions


def kind(workload: str, fault: str) -> Kind:
    return str(FAULTS[fault].cause), workload == SIMULATED


def options(workloads: list[str], causes: list[str]) -> dict[Kind, list[tuple[str, str]]]:
    """The workloads and faults that can produce each kind of trial."""
    found = defaultdict(list)
    for workload in workloads:
        for name, fault in FAULTS.items():
            if workload in fault.workloads and (not causes or fault.cause in causes):
                found[kind(workload, name)].append((workload, name))
    return found


def singles(
    chance: random.Random, choices: dict[Kind, list[tuple[str, str]]], counts: dict[Kind, int]
) -> list[Session]:
    """Half of the trials have a bystander."""
    trials = defaultdict(list)
    for key, count in counts.items():
        beside = chance.sample(range(count), (count + chance.randrange(2)) // 2)
        combinations = itertools.cycle(chance.sample(choices[key], len(choices[key])))
        for number, (workload, fault) in enumerate(itertools.islice(combinations, count)):
            trials[workload].append(_trial(chance, workload, fault, number in beside))
    return _sessions(chance, trials)


def one_program(chance: random.Random, name: str, faults: Sequence[str], count: int) -> Session:
    """Each cause in turn, and each of its faults in turn. Half of the trials have a bystander."""
    by_cause = defaultdict(list)
    for fault in chance.sample(faults, len(faults)):
        by_cause[FAULTS[fault].cause].append(fault)
    turns = itertools.cycle([itertools.cycle(own) for own in by_cause.values()])
    beside = chance.sample(range(count), (count + chance.randrange(2)) // 2)
    trials = [
        _trial(chance, name, next(next(turns)), number in beside, _REAL_LENGTHS_S)
        for number in range(count)
    ]
    chance.shuffle(trials)
    return Session(name, trials)


def pairs(chance: random.Random, count: int) -> list[Session]:
    twos = [list(two) for two in itertools.combinations(_PAIRED, 2) if set(two) != _SAME_WAIT]
    trials = []
    for two in itertools.islice(itertools.cycle(chance.sample(twos, len(twos))), count):
        first, second = (round(chance.uniform(*_PAIRED[fault]), 2) for fault in two)
        trials.append(Trial(two, round(chance.uniform(1, 3), 2), first, second, quiet_s=2.5))
    return _sessions(chance, {"loop": trials})


def among_jobs(sessions: list[Session], traces: Sequence[Path]) -> list[Session]:
    """Deals the simulated GPU's trials among its jobs. Each gets a share of a control's time."""
    jobs = [{"style": "trace", "trace": str(path.resolve())} for path in traces]
    jobs += [{"style": style} for style in ("vllm", "jax", "pytorch", "polling")]
    simulated = [one for one in sessions if one.workload == SIMULATED]
    trials = [trial for one in simulated if not one.is_control for trial in one.trials]
    quiet = [trial for one in simulated if one.is_control for trial in one.trials]
    found = [one for one in sessions if one.workload != SIMULATED]
    for number, job in enumerate(jobs):
        shares = [replace(trial, length_s=trial.length_s / len(jobs)) for trial in quiet[:1]]
        for own in (trials[number :: len(jobs)], shares + quiet[1 + number :: len(jobs)]):
            if own:
                found.append(Session(SIMULATED, own, job))
    return found


def warm_up() -> Session:
    """The recording starts slow, with no baseline before it."""
    return Session("loop", [Trial(["more_work"], 3, 0.5, quiet_s=0), Trial([], 4)])


def controls(chance: random.Random, workloads: list[str], length_s: float) -> list[Session]:
    """Half of the time is quiet, and in the other half bystanders come and go."""
    half_s = length_s / len(workloads) / 2
    sessions = []
    for workload in workloads if length_s else ():
        loud = itertools.islice(itertools.cycle(_bystanders(workload)), math.ceil(half_s / 8))
        bystanders = [Trial([], 6, chance.random(), bystanders=[name]) for name in loud]
        sessions.append(Session(workload, [Trial([], half_s), *bystanders]))
    return sessions
