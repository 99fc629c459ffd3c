"""Keeps the set of watched processes: those given, their descendants, and cgroups' members."""

import os
from collections.abc import Sequence

from tailcause.collect import procfs
from tailcause.collect.procfs import cgroups
from tailcause.model.errors import InputError

_SEARCHES = 4


class Targets:
    def __init__(self, pids: Sequence[int] = (), cgroup_paths: Sequence[str] = ()) -> None:
        self.pids = {_process_of(pid) for pid in pids}
        self._folders = []
        for path in cgroup_paths:
            folder = cgroups.Hierarchy().folder(path)
            if folder is None:
                raise InputError(f"There is no cgroup {path}; see /proc/PID/cgroup for its path.")
            self._folders.append(folder)
        self._parents: dict[int, int] = {}
        self._searches_left = _SEARCHES

    @property
    def are_gone(self) -> bool:
        return not self.pids and not any(folder.exists() for folder in self._folders)

    def add(self, pid: int) -> None:
        self.pids.add(pid)
        self._parents.clear()
        self._searches_left = _SEARCHES

    @property
    def has_cgroups(self) -> bool:
        return bool(self._folders)

    def refresh(self, *, is_told_of_forks: bool = False) -> None:
        """Once the probes watch a process they report its children, which saves reading /proc."""
        self._searches_left -= 1
        if self._searches_left >= 0 or not is_told_of_forks:
            self._search()
        self.pids = {pid for pid in self.pids if procfs.is_alive(pid)} - {os.getpid()}

    def _search(self) -> None:
        present = set(procfs.numbered_entries("/proc"))
        self._parents = {pid: self._parents[pid] for pid in present & self._parents.keys()}
        new = {
            pid: stat.parent_pid
            for pid in present - self._parents.keys()
            if (stat := procfs.stat(pid))
        }
        self._parents |= new
        for folder in self._folders:
            self.pids |= cgroups.members(folder)
        while children := {pid for pid, parent in new.items() if parent in self.pids} - self.pids:
            self.pids |= children


def _process_of(pid: int) -> int:
    process = procfs.number(procfs.read(f"/proc/{pid}/status"), "Tgid:")
    if process is None or not procfs.is_alive(process):
        raise InputError(f"There is no running process {pid}; check the pid with `ps`.")
    return process
