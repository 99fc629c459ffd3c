"""What timing steps by the GPU costs a job, on the simulated GPU.

On the host: a tiny loop runs with CPU tensors and with CUDA tensors, alone and under `run`. The
four share one CPU at the same time, so its changing speed is the same for all, and each counts its
own CPU time. `run` adds the hooks to both loops, and the events only to the one with CUDA tensors.
On the device: the lab's loops run alone and under `run` in turn, and the device logs its idle time.
"""

import argparse
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

from tailcause.lab import gpu_cost, runner
from tailcause.lab.gpu_stage import Device, Loop
from tailcause.lab.rig import open_rig
from tailcause.lab.simgpu import SimulatedGpus, pytorch

TINY_LOOP = """
import sys, time, torch
torch.set_num_threads(1)
torch.autograd.set_multithreading_enabled(False)
model, x = torch.nn.Linear(4, 4, device=sys.argv[1]), torch.ones(1, 4)
optimizer, due = torch.optim.SGD(model.parameters()), 0
for step, batch in enumerate(torch.utils.data.DataLoader(range(10**9), collate_fn=lambda _: x)):
    model(batch.to(sys.argv[1], non_blocking=True)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 99:
        print(time.monotonic(), time.process_time(), step, flush=True)
"""


def host_us(python, seconds):
    """Each loop's CPU time a step."""
    with open_rig(seconds + 240) as rig:
        rig.environment |= SimulatedGpus(rig.folder, rig.scratch, 1, python).environment
        jobs = {}
        for device, how in product(("cpu", "cuda"), ("alone", "run")):
            command = rig.bounded([str(python), "-c", TINY_LOOP, device], cpus=[rig.job_cpu])
            if how == "run":
                run = ["run", "-o", str(rig.scratch / device), "--"]
                command = [sys.executable, "-m", "tailcause", *run, *command]
            jobs[device, how] = rig.start(command).await_ready()
        time.sleep(2)
        start = time.monotonic()
        time.sleep(seconds)
        found = {}
        for key, job in jobs.items():
            rows = [
                list(map(float, x.split())) for x in job.popen.stdout.read1(1 << 20).splitlines()
            ]
            first, *_, last = (row for row in rows if row[0] > start)
            found[key] = (last[1] - first[1]) / (last[2] - first[2]) * 1e6
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of each run, up to 30")
    parser.add_argument("--loops", nargs="*", default=["every1", "every50"])
    args = parser.parse_args()
    python = pytorch.python(print)
    print(f"A simulated GPU; {runner.hardware()}\n")
    print("| CPU time a step, us | Alone | Hooks add | Events add |\n|---|---|---|---|")
    for number in range(1, args.rounds + 1):
        us = host_us(python, args.seconds)
        hooks, both = (us[x, "run"] - us[x, "alone"] for x in ("cpu", "cuda"))
        print(f"| Round {number} | {us['cuda', 'alone']:.0f} | {hooks:.1f} | {both - hooks:.1f} |")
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
