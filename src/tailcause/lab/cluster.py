"""A gloo job with each rank in a network namespace of its own, and faults that hit one rank."""

import os
from dataclasses import replace
from pathlib import Path

from tailcause.collect import procfs
from tailcause.collect.procfs import cgroups
from tailcause.lab import network
from tailcause.lab.faults import Armed, between, limit, pausable, turning, weighted_cpu_hog
from tailcause.lab.programs.common import Knob, open_knobs
from tailcause.lab.programs.work import BLOCK_BYTES
from tailcause.lab.rig import Process, Rig, Unavailable
from tailcause.lab.stage import require, write_datasets
from tailcause.model.causes import CauseName

RANKS = 4


class Cluster:
    def __init__(self, rig: Rig) -> None:
        require("torch")
        self.rig = rig
        write_datasets(rig.folder)
        # The last host has no rank, and is where floods go.
        *self.networks, outside = network.star(rig, RANKS + 1)
        rig.program("loads.sink", {}, network=outside).await_ready()
        self.scratches = [rig.scratch / f"rank{rank}" for rank in range(RANKS)]
        self._disk_groups = [self._disk_group(rank) for rank in range(RANKS)]
        self.jobs = [self._start(rank) for rank in range(RANKS)]
        for job in self.jobs:
            job.await_ready()

    def _disk_group(self, rank: int) -> cgroups.Cgroup:
        mount = cgroups.Hierarchy().mount("blkio")
        return self.rig.cgroup("blkio" if mount and mount.type == "cgroup" else "io", f"rank{rank}")

    def _start(self, rank: int) -> Process:
        self.scratches[rank].mkdir()
        self.rig.environment |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS)}
        arguments = {"folder": self.rig.folder, "scratch": self.scratches[rank]}
        job = self.rig.program(
            "rank_job.train",
            arguments | {"first_address": network.star_address(0)},
            cpus=self.rig.allowed_cpus,
            groups=[self._disk_groups[rank].folder],
            network=self.networks[rank],
        )
        del self.rig.environment["RANK"]
        return job

    def cpu(self, rank: int, strength: float) -> Armed:
        """For the while, the victim and the hog have one CPU to themselves, like a node."""
        every, victims = set(self.rig.allowed_cpus), {self.rig.job_cpu}
        if every == victims:
            raise Unavailable("there is only one CPU")
        hog = weighted_cpu_hog(self.rig, 0.5 + strength, "")

        def switch(is_on: bool) -> None:
            for number, job in enumerate(self.jobs):
                apart = victims if number == rank else every - victims
                _pin(job.pid, apart if is_on else every)
            hog.switch(is_on)

        return replace(hog, switch=switch)

    def disk(self, rank: int, strength: float) -> Armed:
        """The ranks share one disk here, so the victim's is slowed by a limit on its cgroup."""
        group, device = self._disk_groups[rank], _whole_disk(self.rig.folder)
        bytes_per_s = int(BLOCK_BYTES * between(24, 10, strength))
        file, key, no_limit = "blkio.throttle.read_bps_device", f"{device} ", "0"
        if group.is_v2:
            file, key, no_limit = "io.max", f"{device} rbps=", "max"
        return limit(group.folder / file, f"{key}{bytes_per_s}", f"{key}{no_limit}")

    def link(self, rank: int, strength: float) -> Armed:
        load = {"address": network.star_address(RANKS), "streams": 2 + int(strength * 2.99)}
        flood = self.rig.program("loads.network", load, network=self.networks[rank])
        return pausable(flood.await_pause())

    def gc(self, rank: int, strength: float) -> Armed:
        knobs = open_knobs(str(self.scratches[rank]))
        return Armed(turning(knobs, Knob.GC_SHARE, between(0.3, 1, strength)))


# Each is a method of Cluster.
FAULTS: dict[str, CauseName] = {
    "cpu": "cpu_contention",
    "disk": "io_pressure",
    "link": "network_contention",
    "gc": "python_gc",
}


def _pin(pid: int, cpus: set[int]) -> None:
    for tid in procfs.threads(pid):
        os.sched_setaffinity(tid, cpus)


def _whole_disk(path: Path) -> str:
    number = path.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if not device.exists():
        raise Unavailable(f"{path} is not on a block device")
    disk = device.parent if (device / "partition").exists() else device
    return (disk / "dev").read_text().strip()
