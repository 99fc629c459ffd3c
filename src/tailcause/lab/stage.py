"""A running workload, with everything that faults need to reach it."""

import ctypes
import importlib.util
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tailcause.collect.procfs.cgroups import Cgroup
from tailcause.lab import network
from tailcause.lab.programs.common import USUAL_REQUESTS_PER_S, open_knobs
from tailcause.lab.programs.work import DATASET_BYTES
from tailcause.lab.rig import Process, Rig, Unavailable
from tailcause.lab.simgpu import SimulatedGpus

_T = TypeVar("_T")
_MNT_DETACH = 2


class Stage:
    """What cannot be set up is remembered, and only the faults that need it are unavailable."""

    def __init__(self, rig: Rig, workload: str, name: str = "", **options: Any) -> None:
        self.rig, self.workload = rig, workload
        self.knobs = open_knobs(str(rig.scratch))
        self.log = rig.scratch / "latency.csv"
        self._parts: dict[str, Any] = {}
        self._problems: dict[str, str] = {}
        self._name = name
        for controller in ("cpu", "memory"):
            self._try(controller, rig.cgroup, controller)
        self.groups = list(
            {self._parts[key].folder for key in ("cpu", "memory") if key in self._parts}
        )
        self.job = self._start(**options)

    @property
    def cpu_share(self) -> float:
        """About how much of its CPU the workload uses."""
        return 0.2 if self.workload in ("server", "gateway", "batcher", "all_reduce") else 0.8

    def _start(self, **options: Any) -> Process:
        starters: dict[str, Callable[..., Process]] = {
            "loop": self._loop,
            "server": partial(self._server, "jobs.server"),
            "gateway": partial(self._server, "gateway.server"),
            "batcher": partial(self._server, "batcher.server"),
            "training": self._training,
            "all_reduce": self._all_reduce,
            "simulated_gpu": self._simulated_gpu,
        }
        return starters[self.workload](**options)

    def _try(self, part: str, make: Callable[..., _T], *arguments: object) -> _T | None:
        try:
            self._parts[part] = made = make(*arguments)
        except Unavailable as error:
            self._problems[part] = str(error)
            return None
        return made

    def _need(self, part: str) -> Any:
        if part not in self._parts:
            raise Unavailable(self._problems.get(part, f"this workload has no {part}"))
        return self._parts[part]

    def cgroup(self, controller: str) -> Cgroup:
        group: Cgroup = self._need(controller)
        return group

    def process(self, part: str) -> Process:
        process: Process = self._need(part)
        return process

    @property
    def hosts(self) -> network.Hosts:
        hosts: network.Hosts = self._need("network")
        return hosts

    @property
    def gpus(self) -> SimulatedGpus:
        gpus: SimulatedGpus = self._need("GPU")
        return gpus

    @property
    def _place(self) -> dict[str, Any]:
        """Where the job runs."""
        hosts = self._parts.get("network")
        return {"cpus": [self.rig.job_cpu], "groups": self.groups, "network": hosts and hosts.job}

    def _start_job(self, function: str, **arguments: Any) -> Process:
        arguments["scratch"] = self.rig.scratch
        return self.rig.program(function, arguments, name=self._name, **self._place).await_ready()

    def _prepare(self) -> dict[str, Any]:
        """Makes the files and the network, and returns the arguments that lead to them."""
        write_datasets(self.rig.folder)
        if hosts := self._try("network", network.build, self.rig):
            for host in (hosts.peer, hosts.job):
                self.rig.program("loads.sink", {}, network=host).await_ready()
            arguments = {"scratch": self.rig.scratch}
            self._parts["peer"] = self.rig.program(
                "services.peer", arguments, network=hosts.peer
            ).await_ready()
        else:
            self._problems["peer"] = self._problems["network"]
        return {"folder": self.rig.folder, "peer": network.PEER if hosts else None}

    def _mount(self) -> Process:
        require("mfusepy")
        point = self.rig.scratch / "mount"
        point.mkdir()
        self.rig.cleanup.callback(ctypes.CDLL(None).umount2, bytes(point), _MNT_DETACH)
        if os.geteuid():
            raise Unavailable("mounting needs root")
        return self.rig.program(
            "services.mount", {"scratch": self.rig.scratch, "point": point}
        ).await_ready()

    def _loop(self, with_mount: bool = False, in_crowd: bool = False) -> Process:
        arguments = self._prepare()
        if with_mount and self._try("mount", self._mount) is not None:
            arguments["mounted_file"] = self.rig.scratch / "mount/data"
        return self._start_job(
            "jobs.loop", **arguments, crowd_cpu=self.rig.other_cpu if in_crowd else None
        )

    def _server(self, function: str) -> Process:
        self.rig.environment["OPENBLAS_NUM_THREADS"] = "1"
        job = self._start_job(function, **self._prepare())
        load = {"scratch": self.rig.scratch, "address": network.JOB, "seed": 1}
        load["per_s"] = USUAL_REQUESTS_PER_S
        self.rig.program("services.client", load, network=self.hosts.other).await_ready()
        return job

    def _training(self) -> Process:
        require("torch")
        return self._start_job("torch_jobs.training", **self._prepare())

    def _all_reduce(self) -> Process:
        require("torch")
        arguments = self._prepare()
        other_rank = arguments | {"scratch": self.rig.scratch, "rank": 1}
        self._parts["peer"] = self.rig.program(
            "torch_jobs.all_reduce", other_rank, network=self.hosts.peer
        )
        return self._start_job("torch_jobs.all_reduce", **arguments, rank=0)

    def _simulate(self, controls: dict[str, int] | None = None) -> None:
        self._parts["GPU"] = gpus = SimulatedGpus(self.rig.folder, self.rig.scratch)
        for name, value in (controls or {}).items():
            gpus.controls[name] = value
        self.rig.environment |= gpus.environment

    def _simulated_gpu(self, controls: dict[str, int] | None = None, **arguments: Any) -> Process:
        self._simulate(controls)
        return self._start_job("sim_jobs.job", **arguments)

    def record(self, path: Path, *options: str) -> Process:
        return start_recorder(self.rig, self.job.pid, path, *options)


def write_datasets(folder: Path) -> None:
    block = random.randbytes(1 << 20)
    for name in ("cached", "uncached"):
        with open(folder / name, "wb") as file:
            for _ in range(DATASET_BYTES >> 20):
                file.write(block)
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Unavailable(f"{module} is not installed; install the `lab` extra")


def start_recorder(rig: Rig, pid: int, path: Path, *options: str) -> Process:
    """Runs `tailcause record`, as a user would."""
    command = [sys.executable, "-m", "tailcause", "record", "--pid", str(pid), "-o", str(path)]
    recorder = rig.start([*command, *options], name="the recorder")
    deadline = time.monotonic() + 60
    while not any(path.glob("*.clock.*")):
        if recorder.popen.poll() is not None or time.monotonic() > deadline:
            raise Unavailable(f"the recorder did not start: {recorder.last_error()}")
        time.sleep(0.05)
    return recorder


def stop_recorder(recorder: Process) -> None:
    recorder.signal(signal.SIGTERM)
    status = recorder.popen.wait(60)
    # One whose job had ended may already have saved, and be on its way out.
    if status and not (status == -signal.SIGTERM and "Saved " in recorder.last_error()):
        raise Unavailable(f"the recorder failed with status {status}: {recorder.last_error()}")
