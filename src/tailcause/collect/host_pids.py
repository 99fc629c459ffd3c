"""The GPU driver names processes by their pids on the host, which a container does not use."""

import os

from tailcause.collect import procfs
from tailcause.model.tables import HIDDEN_ID

HOST_PID_NAMESPACE = 0xEFFFFFFC
_MAX_REMEMBERED = 32_768


class HostPids:
    def __init__(self) -> None:
        self.are_ours = os.stat("/proc/self/ns/pid").st_ino == HOST_PID_NAMESPACE
        self._ours: dict[int, int] = {}

    @property
    def has_any(self) -> bool:
        return bool(self._ours)

    def add(self, host_pid: int, pid: int) -> None:
        """As the probes saw them."""
        self._ours.pop(host_pid, None)
        self._ours[host_pid] = pid
        if len(self._ours) > _MAX_REMEMBERED:
            del self._ours[next(iter(self._ours))]

    def ours(self, driver_pid: int) -> int:
        """Some drivers do give a container its own pids, and such a process has CUDA loaded."""
        if self.are_ours:
            return driver_pid
        if (pid := self._ours.get(driver_pid, HIDDEN_ID)) < HIDDEN_ID:
            return pid
        has_cuda = "/libcuda" in procfs.read(f"/proc/{driver_pid}/maps")
        return driver_pid if has_cuda else driver_pid | HIDDEN_ID
