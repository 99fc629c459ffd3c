"""What timing steps by the GPU costs a job, on the simulated GPU.

On the host: a tiny loop runs under `run`, with the events on and off in turns of 20 steps.
On the device: the lab's loops run alone and under `run` in turn, and the device logs its idle time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import median

from tailcause.lab import gpu_cost, runner
from tailcause.lab.gpu_stage import Device, Loop
from tailcause.lab.simgpu import SimulatedGpus, pytorch

TINY_LOOP = """
import statistics, sys, time, torch
torch.set_num_threads(1)
torch.autograd.set_multithreading_enabled(False)
model, x = torch.nn.Linear(4, 4, device="cuda"), torch.ones(1, 4)
optimizer = torch.optim.SGD(model.parameters())
threads = sys.modules["_tailcause_run.instrument.frameworks.training.phases"]._threads
took_us, is_on, last_ns = {False: [], True: []}, True, 0
for step, batch in enumerate(torch.utils.data.DataLoader(range(10_000), collate_fn=lambda _: x)):
    model(batch.to("cuda", non_blocking=True)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 > 2:
        took_us[is_on].append((time.thread_time_ns() - last_ns) / 1000)
    if step % 20 == 19:
        threads.phases.timeline.is_on = is_on = not is_on
    last_ns = time.thread_time_ns()
print(*map(statistics.median, took_us.values()))
"""


def host_us(python):
    """A step's CPU time, without the events and with them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        gpus = SimulatedGpus(folder, folder, 1, python)
        run = [sys.executable, "-m", "tailcause", "run", "-o", folder / "rec", "--"]
        done = subprocess.run(
            [*run, python, "-c", TINY_LOOP],
            env=os.environ | gpus.environment,
            capture_output=True,
            check=True,
            timeout=120,
        )
    return map(float, done.stdout.split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of each run, up to 30")
    parser.add_argument("--loops", nargs="*", default=["every1", "every50"])
    args = parser.parse_args()
    python = pytorch.python(print)
    print(f"A simulated GPU; {runner.hardware()}\n")
    print("| CPU time a step, us | Without events | Events add |\n|---|---|---|")
    for number in range(1, args.rounds + 1):
        without_us, with_us = host_us(python)
        print(f"| Round {number} | {without_us:.0f} | {with_us - without_us:.0f} |")
    print("\n| A step | | Median of the runs | Range |\n|---|---|---|---|")
    for name in args.loops:
        with tempfile.TemporaryDirectory() as folder:
            found = gpu_cost.of_recording(
                Path(folder), Loop(name), Device(python), args.rounds, args.seconds
            )
        figures = ("step_ms", "idle_ms", "syncs", "events_recorded", "events_created")
        for figure, how in product(figures, ("alone", "run")):
            each = found[how][figure]
            print(f"| {name} {figure} | {how} | {median(each):.3f} |", end=" ")
            print(f"{min(each):.3f} to {max(each):.3f} |")


if __name__ == "__main__":
    main()
