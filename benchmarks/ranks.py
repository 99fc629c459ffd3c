"""Diagnoses generated recordings of many ranks, in local processes and on a Dask cluster.

Run: python benchmarks/ranks.py [RANKSxSTEPS...]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import usage
from distributed import Client, LocalCluster

from tailcause.collect import procfs
from tailcause.model.states import State

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from generated import NEIGHBOUR, Delay, GeneratedJob, save

SIZES = ("1024x1000", "10240x1000", "1024x10000", "10240x10000")


def generate(ranks: int, steps: int, folder: Path) -> int:
    """Gives the straggler."""
    planted = ranks // 3
    episode_ms = np.where(np.arange(steps) // (steps // 20) == 12, 30.0, 0)
    delay = Delay(State.RUNNABLE, lambda rank: episode_ms * (rank == planted))
    save(GeneratedJob(ranks, steps, 8, [delay]).nodes(), folder)
    return planted


def diagnose(folder: Path, planted: int, *options: str) -> usage.Cost:
    cost = usage.of_tailcause("diagnose", "--json", folder, *options)
    found = json.loads(cost.output)["stragglers"]
    named = [(one["rank"], one["cause"], one["culprit"]["pid"]) for one in found]
    if named != [(planted, "cpu_contention", NEIGHBOUR)]:
        sys.exit(f"The straggler is rank {planted}, and the diagnosis said {named}.")
    return cost


def used() -> tuple[float, float]:
    """A worker's CPU seconds, and its peak megabytes."""
    peak_kb = procfs.number(procfs.read("/proc/self/status"), "VmHWM:") or 0
    return time.process_time(), peak_kb * 1024 / 1e6


def on_cluster(folder: Path, planted: int) -> str:
    """The scheduler is in this process, and the command that joins the results is in its own."""
    count, before_s = len(os.sched_getaffinity(0)), time.process_time()
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        cost = diagnose(folder, planted, "--cluster", cluster.scheduler_address)
        cpus_s, peaks_mb = zip(*client.run(used).values(), strict=True)
    return (
        f"the command {cost}; {count} workers {sum(cpus_s):.1f} s of CPU, {max(peaks_mb):.0f} MB "
        f"each at most; the scheduler {time.process_time() - before_s:.1f} s of CPU"
    )


def measure(size: str) -> None:
    ranks, steps = map(int, size.split("x"))
    with tempfile.TemporaryDirectory() as name:
        planted = generate(ranks, steps, folder := Path(name))
        print(f"{ranks:,} ranks, {steps:,} steps: {diagnose(folder, planted)}", flush=True)
        print(f"  with Dask: {on_cluster(folder, planted)}", flush=True)


if __name__ == "__main__":
    for one in sys.argv[1:] or SIZES:
        measure(one)
