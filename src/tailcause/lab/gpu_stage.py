"""One of the loops of `programs.cuda_loops`, running on a real GPU or on simulated ones."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailcause.lab import gpu_truth, programs
from tailcause.lab.rig import Process, Rig, Unavailable
from tailcause.lab.simgpu import SimulatedGpus, session
from tailcause.lab.stage import Stage

_START_S, _STOP_S, _WARM_UP_STEPS = 120, 60, 20
OUTPUT = "output.txt"
WITH_RANKS = ("ddp", "fsdp", "deepspeed")


@dataclass(frozen=True)
class Loop:
    """Faults strike only `late_rank`."""

    name: str
    ranks: int = 1
    late_rank: int = 0

    def __str__(self) -> str:
        return self.name if self.ranks == 1 else f"{self.name}{self.ranks}"


@dataclass(frozen=True)
class Device:
    """With a `python`, that one's PyTorch runs on simulated GPUs. Without, ours on a real one."""

    python: Path | None = None
    logs_events: bool = False  # the truth is the loop's own CUDA events, as on a real GPU

    @property
    def is_simulated(self) -> bool:
        return self.python is not None


class GpuStage(Stage):
    """With `run`, the loop is started by `tailcause run` with those options.
    Its log and its output go straight to `folder`, so that they outlast a failure."""

    def __init__(
        self, rig: Rig, loop: Loop, device: Device, folder: Path, run: list[str] | None = None
    ) -> None:
        self.loop, self.folder, self._device, self._run = loop, folder.absolute(), device, run
        self._python = str(device.python or sys.executable)
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(rig, "gpu")

    def _start(self, **options: Any) -> Process:
        rig = self.rig
        (rig.folder / "programs").symlink_to(Path(programs.__file__).parent)
        if self._device.python:
            gpus = SimulatedGpus(rig.folder, rig.scratch, self.loop.ranks, self._device.python)
            self._parts["GPU"] = gpus
            rig.environment |= session.environment(gpus, self._device.python, self.folder)
        # The shell tells its pid, which is the root of the job.
        ranks = [self._rank(rank) for rank in range(self.loop.ranks)]
        script = ranks[0] if len(ranks) == 1 else " & ".join([*ranks, "wait"])
        output = shlex.quote(str(self.folder / OUTPUT))
        script = f"echo $$; cd {shlex.quote(str(rig.folder))}; exec >>{output} 2>&1; {script}"
        command = ["sh", "-c", script]
        if self._run is not None:
            run = [sys.executable, "-m", "tailcause", "run", *self._run, "--"]
            command = run + rig.bounded(command)
        job = rig.start(command, name=f"the {self.loop} loop")
        rig.cleanup.callback(self._keep_errors, job)
        assert job.popen.stdout
        if not (line := job.popen.stdout.readline()):
            raise Unavailable(f"{job.name} did not start: {job.last_error()}")
        self.pid = int(line)
        return job

    def _rank(self, rank: int) -> str:
        """The late rank has GPU 0 and the lab's knobs, so every fault finds it there."""
        rig, loop = self.rig, self.loop
        variables = {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1, "NCCL_SOCKET_IFNAME": "lo"}
        variables["LAB_KNOBS"] = rig.scratch if rank == loop.late_rank else rig.folder
        if self._device.logs_events:
            variables["LAB_EVENT_LOG"] = gpu_truth.path(self.folder, 0)
        if loop.name in WITH_RANKS:
            variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": loop.ranks}
            variables["LAB_STORE"] = f"file://{rig.scratch}/store"
        if self._device.is_simulated:
            gpus = (gpu_truth.gpu_of(x, loop.late_rank, loop.ranks) for x in range(loop.ranks))
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        else:  # or a trainer would use them all
            variables["CUDA_VISIBLE_DEVICES"] = _first_gpu()
        command = [self._python, "-m", "programs.cuda_loops", loop.name]
        cpus = [rig.job_cpu] if loop.ranks == 1 else rig.allowed_cpus
        bounded = shlex.join(rig.bounded(command, cpus=cpus, groups=self.groups))
        # As under torchrun, a rank has its variables from its first program on.
        settings = " ".join(f"{name}={shlex.quote(str(x))}" for name, x in variables.items())
        return f"{settings} exec {bounded}"

    def _keep_errors(self, job: Process) -> None:
        with open(self.folder / OUTPUT, "ab") as output:
            output.write(job.errors.read_bytes())

    def neighbour(self, load: str, name: str) -> Process:
        """Another PyTorch process on the same GPU, paused until it gets SIGCONT."""
        command = ["env", "-C", str(self.rig.folder), self._python, "-m", "programs.gpu_jobs"]
        command += [name or "neighbour", "neighbour", json.dumps({"load": load})]
        cpus = self.rig.allowed_cpus[1:-1] or [self.rig.other_cpu]
        return self.rig.start(command, name="the neighbour", cpus=cpus).await_pause()

    def check(self) -> None:
        if self.job.popen.poll() is not None:
            lines = (self.folder / OUTPUT).read_text(errors="replace").strip().splitlines()
            raise Unavailable(f"{self.job.name} died: {(lines or [self.job.last_error()])[-1]}")

    def await_steps(self) -> None:
        deadline, log = time.monotonic() + _START_S, gpu_truth.path(self.folder, 0)
        while not log.exists() or log.read_text().count("\n0,") < _WARM_UP_STEPS:
            self.check()
            if time.monotonic() > deadline:
                raise Unavailable(f"{self.job.name} took no steps in {_START_S} s")
            time.sleep(0.1)

    def stop(self) -> None:
        self.check()
        os.kill(self.job.pid, signal.SIGTERM)  # `run` passes it on, and saves
        try:
            self.job.popen.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            raise Unavailable(f"{self.job.name} did not stop: {self.job.last_error()}") from None


def _first_gpu() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
