"""`tailcause lab stand-in`: any command, with simulated GPUs and a PyTorch that runs on them."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from tailcause.lab.simgpu import SimulatedGpus, pytorch
from tailcause.model.errors import as_input_error


def environment(gpus: SimulatedGpus, python: Path, log: Path | None) -> dict[str, str]:
    added = gpus.environment | {"PATH": f"{python.parent}:{os.environ.get('PATH', os.defpath)}"}
    if log:
        added["TAILCAUSE_SIMULATED_LOG"] = str(log.absolute() / "device")
    if len(gpus.controls) >= max(len(os.sched_getaffinity(0)), 2):  # no CPU for each to spin on
        added["TAILCAUSE_SIMULATED_SLEEP"] = "1"
    return added


def run(command: list[str], count: int, log: Path | None, say: Callable[[str], None]) -> int:
    """Returns the command's exit status."""
    python = pytorch.python(say)
    with tempfile.TemporaryDirectory(prefix="tailcause-lab-") as folder:
        gpus = SimulatedGpus(Path(folder), Path(folder), count, python)
        with as_input_error(f"Cannot run {command[0]}", "check the command"):
            job = subprocess.Popen(command, env=os.environ | environment(gpus, python, log))
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda *_: job.terminate())
        status = job.wait()
    return status if status >= 0 else 128 - status
