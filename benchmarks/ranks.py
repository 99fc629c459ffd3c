"""Diagnoses generated recordings of many ranks. Run: python benchmarks/ranks.py"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tailcause.lab.generated import NEIGHBOUR, Delay, GeneratedJob, save
from tailcause.model.states import State
from tailcause.sources import procfs

SIZES = ((104, 10_000), (1024, 1000), (1024, 10_000))


def resident_bytes(pid: int) -> int:
    """Of a process and its workers together."""
    children = procfs.read(f"/proc/{pid}/task/{pid}/children").split()
    own_kb = procfs.number(procfs.read(f"/proc/{pid}/status"), "VmHWM:") or 0
    return own_kb * 1024 + sum(resident_bytes(int(child)) for child in children)


def measure(ranks: int, steps: int) -> float:
    planted = ranks // 3
    episode_ms = np.where(np.arange(steps) // (steps // 20) == 12, 30.0, 0)
    delay = Delay(State.RUNNABLE, lambda rank: episode_ms * (rank == planted))
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        save(GeneratedJob(ranks, steps, 8, [delay]).nodes(), Path(folder))
        started, peak_bytes = time.monotonic(), 0
        command = [sys.executable, "-m", "tailcause", "diagnose", "--json", folder]
        with subprocess.Popen(command, stdout=output) as process:
            while process.poll() is None:
                peak_bytes = max(peak_bytes, resident_bytes(process.pid))
                time.sleep(0.05)
        took_s = time.monotonic() - started
        output.seek(0)
        named = [
            (s["rank"], s["cause"], s["culprit"]["pid"]) for s in json.load(output)["stragglers"]
        ]
    if named != [(planted, "cpu_contention", NEIGHBOUR)]:
        sys.exit(f"The straggler is rank {planted}, and the diagnosis said {named}.")
    print(
        f"{ranks:5} ranks, {steps:6} steps: {took_s:5.1f} s, {peak_bytes / 1e6:5.0f} MB", flush=True
    )
    return took_s


if __name__ == "__main__":
    *tenths_s, whole_s = (measure(*size) for size in SIZES)
    print(
        "The whole took", " and ".join(f"{whole_s / s:.1f}" for s in tenths_s), "times the tenths."
    )
