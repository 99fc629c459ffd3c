"""What tailcause costs a GPU job, by the job's own log of device times."""

import signal
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tailcause.lab import gpu_truth
from tailcause.lab.gpu_stage import Device, GpuStage, Loop
from tailcause.lab.rig import Unavailable, open_rig

Json = dict[str, Any]
NVML_CALLS = "nvml-calls.csv"
_LIFE_S, _SETTLE_S, _BLOCK_S, _PAIRS = 180, 1, 0.5, 8


def of_recording(folder: Path, loop: Loop, device: Device, rounds: int, each_s: float) -> Json:
    """The loop runs alone and under `run` in turn. Each figure has one mean a step for each run."""
    found: dict[str, dict[str, list[float]]] = {x: defaultdict(list) for x in ("alone", "run")}
    for number in range(rounds):
        for how in sorted(found, reverse=number % 2 == 1):
            place = folder / f"{loop}-{how}-{number}"
            with open_rig(_LIFE_S + each_s) as rig:
                run = ["-o", str(rig.scratch / "rec")] if how == "run" else None
                stage = GpuStage(rig, loop, device, place, run)
                stage.await_steps()
                time.sleep(_SETTLE_S + each_s)  # the uprobes take a moment
                until_s = time.monotonic()
                stage.stop()
            steps = gpu_truth.read(gpu_truth.path(place, 0))
            is_in = (steps.end_s > until_s - each_s) & (steps.end_s < until_s)
            each = {"step_ms": steps.ms} | {f"{k}_ms": x for k, x in steps.device_ms.items()}
            each |= {name: np.diff(x, prepend=x[0]) for name, x in steps.counters.items()}
            for name, values in each.items():
                found[how][name].append(float(values[is_in].mean()))
    alone_ms, run_ms = (float(np.median(one["step_ms"])) for one in found.values())
    return {"slowdown": run_ms / alone_ms - 1} | found


def of_nvml(folder: Path, device: Device) -> Json:
    """Blocks with polling and without take turns. Then every call is timed, on the busy GPU."""
    starts_s = []
    with open_rig(_LIFE_S) as rig:
        stage = GpuStage(rig, Loop("every1"), device, folder)
        poller = rig.program("nvml_cost.poll", {}).await_pause()
        stage.await_steps()
        for number in (signal.SIGCONT, signal.SIGSTOP) * _PAIRS:
            poller.signal(number)
            starts_s.append(time.monotonic())
            time.sleep(_BLOCK_S)
        poller.end()  # it may have been stopped inside the driver
        timer = rig.program("nvml_cost.time_calls", {"path": folder.absolute() / NVML_CALLS})
        if timer.popen.wait():
            raise Unavailable(f"NVML's calls could not be timed: {timer.last_error()}")
        stage.stop()
    steps = gpu_truth.read(gpu_truth.path(folder, 0))
    after_s = steps.end_s - np.array(starts_s)[:, None]
    is_in = (after_s > steps.ms / 1000) & (after_s < _BLOCK_S)
    if not is_in.any(axis=1).all():
        raise Unavailable("the job stopped taking steps")
    means = is_in @ steps.ms / is_in.sum(axis=1)
    slowdown = means[::2] / means[1::2] - 1
    margin = 2 * float(slowdown.std(ddof=1) / np.sqrt(_PAIRS))
    polling = {"mean": float(slowdown.mean()), "margin_95": margin, "pairs": _PAIRS}
    return {"nvml_polling_slowdown": polling, "nvml_calls": _calls(folder / NVML_CALLS)}


def _calls(path: Path) -> list[Json]:
    times_ms = defaultdict(list)
    for name, outcome, ms in (line.split(",") for line in path.read_text().splitlines()):
        if outcome != "begun":
            times_ms[name, outcome].append(float(ms))
    return [
        {"name": name, "outcome": outcome, "count": len(ms)}
        | {"median_ms": float(np.median(ms)), "max_ms": max(ms)}
        for (name, outcome), ms in sorted(times_ms.items())
    ]
