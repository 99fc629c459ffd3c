"""Injects faults into PyTorch loops on a GPU. Each session leaves a folder that can be scored."""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from tailcause.lab import runner
from tailcause.lab.gpu_stage import WITH_RANKS, Device, GpuStage, Loop
from tailcause.lab.rig import open_rig
from tailcause.lab.stage import start_recorder, stop_recorder
from tailcause.lab.trials import Trial, inject

LABELS = "gpu-labels.json"
LOOPS = ("every1", "every50", "accelerate", "graph", "trainer", "lightning", "ddp2", "ddp4")
OTHER_LOOPS = ("fsdp2", "deepspeed2")  # only on request. The number is of ranks
_FAULTS = ["slow_loader", "longer_kernel", "long_kernel", "gpu_tenant", "gpu_heat", "more_sleep"]
_HOST_STALLS = ("slow_loader", "more_sleep")
_FAR_AHEAD = ("every50", "graph", "lightning")  # they queue many steps, so no hog starves them
_STARVED_BY_A_HOG = ("every1", "accelerate", "trainer")  # ranks have no CPU of their own
_QUIET_S, _BASELINE_S, _SETTLE_S, _SPARE_S = 1.2, 3, 0.5, 180


def trial(fault: str, length_s: float = 1.5, strength: float = 0.9) -> Trial:
    # A long kernel comes once, as soon as the host can launch it.
    return Trial([fault], 0.5 if fault == "long_kernel" else length_s, strength, quiet_s=_QUIET_S)


def _draw(name: str, count: int, chance: random.Random) -> list[Trial]:
    """Each fault comes once before any comes twice."""
    kinds = [*_FAULTS, "cpu_hog" if name in _STARVED_BY_A_HOG else "gpu_power"]
    faults: list[str] = []
    while len(faults) < count:
        faults += chance.sample(kinds, len(kinds))
    trials = [trial(x, chance.uniform(1.2, 1.8), chance.uniform(0.85, 1)) for x in faults[:count]]
    for one in trials:
        if name in _FAR_AHEAD and one.faults[0] in _HOST_STALLS:  # it must first use up that lead
            one.length_s, one.strength = one.length_s + 1, 1
    return trials


def _loop(name: str, chance: random.Random) -> Loop:
    if name[:-1] not in WITH_RANKS:
        return Loop(name)
    return Loop(name[:-1], int(name[-1]), chance.randrange(int(name[-1])))


def run(
    folder: Path,
    device: Device,
    names: Sequence[str],
    seed: int,
    faults: int,
    control_s: float,
    say: Callable[[str], None],
) -> None:
    chance, sessions = random.Random(seed), []
    for number, name in enumerate(names):
        if count := len(range(number, faults, len(names))):
            sessions.append((name, _loop(name, chance), _draw(name, count, chance), 0.0))
    if control_s:
        each_s = control_s / len(names)
        sessions += [(f"healthy-{name}", _loop(name, chance), [], each_s) for name in names]
    for number, (title, loop, trials, healthy_s) in enumerate(sessions, 1):
        say(f"[{number}/{len(sessions)}] {title}: {len(trials)} faults.")
        with runner.skipping(folder, title, say):
            record(folder / title, loop, device, trials, healthy_s, also_without_ebpf=True)


def record(
    folder: Path,
    loop: Loop,
    device: Device,
    trials: list[Trial],
    healthy_s: float = 0,
    *,
    options: Sequence[str] = (),
    also_without_ebpf: bool = False,
) -> None:
    """Runs the loop under `run` with those options. A second recorder may read the same hooks."""
    with open_rig(healthy_s + 15 * len(trials) + _SPARE_S) as rig:
        run = ["-o", str(folder / runner.WITH_EBPF), *options]
        stage, second = GpuStage(rig, loop, device, folder, run), None
        if also_without_ebpf:
            second = start_recorder(rig, stage.pid, folder / runner.WITHOUT_EBPF, "--no-ebpf")
        stage.await_steps()
        start = time.time()
        time.sleep(healthy_s or _BASELINE_S - _QUIET_S)
        for one in trials:
            inject(stage, one)
            stage.check()
        time.sleep(_SETTLE_S)
        labels = {
            "loop": asdict(loop),
            "simulated": device.is_simulated,
            "hardware": runner.hardware(),
            "period": (start, time.time()),
            "unix_less_monotonic_s": time.time() - time.monotonic(),
            "trials": [asdict(one) for one in trials],
        }
        stage.stop()
        if second:
            stop_recorder(second)
    (folder / LABELS).write_text(json.dumps(labels))
