"""Runs one session on each program. It leaves folders like those of `lab run`."""

import random
import time
from collections.abc import Callable
from pathlib import Path

from tailcause.lab import plan, runner
from tailcause.lab.plan import Session
from tailcause.lab.real import install
from tailcause.lab.real.catalog import PROGRAMS, Program
from tailcause.lab.real.stage import RealStage
from tailcause.lab.rig import open_rig
from tailcause.lab.stage import stop_recorder

_START_AND_STOP_S, _BASELINE_S = 600, 4


def run(
    folder: Path,
    names: list[str],
    seed: int,
    trials: int,
    say: Callable[[str], None],
    control_s: float = 0,
    load_times: float = 1,
) -> None:
    for number, name in enumerate(names, 1):
        chance = random.Random(f"{seed} {name}")  # so that the choice of programs changes no draw
        sessions = {name: plan.one_program(chance, name, PROGRAMS[name].faults, trials)}
        for control in plan.controls(chance, [name], control_s / len(names)):
            sessions[f"{name}-control"] = control
        with runner.skipping(folder, name, say):
            program = PROGRAMS[name].with_load(load_times)
            home = install.environment(name, program, say)
            say(f"[{number}/{len(names)}] {name}: {trials} trials.")
            for title, session in sessions.items():
                if session.trials:
                    _run_session(session, program, home, folder / title, say)


def _run_session(
    session: Session, program: Program, home: Path, folder: Path, say: Callable[[str], None]
) -> None:
    with open_rig(2 * runner.length_s(session) + _START_AND_STOP_S) as rig:
        stage = RealStage(rig, session.workload, program, home, rig.scratch / runner.WITH_EBPF)
        flags = {runner.ALL_DETAIL: "--all-detail", runner.WITHOUT_EBPF: "--no-ebpf"}
        others = [stage.record(rig.scratch / name, flag) for name, flag in flags.items()]
        time.sleep(_BASELINE_S)
        start = time.time()
        labels = runner.run_trials(stage, session, say)
        labels["counted"] = start, time.time()
        stage.stop()
        for recorder in others:
            stop_recorder(recorder)
        stage.job.end()
        runner.save(rig, folder, [runner.WITH_EBPF, *flags], labels)
