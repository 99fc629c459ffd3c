"""Writes down who a thread is."""

import time
from collections.abc import Iterable

from tailcause.collect import procfs
from tailcause.collect.procfs import cgroups, owners
from tailcause.model.notes import Task

Place = tuple[str | None, str | None]  # a cgroup, and its owner


def place(paths: Iterable[str]) -> Place:
    path = owners.most_telling(paths)
    return path, owners.owner(path) if path else None


def uid(pid: int) -> int | None:
    return procfs.number(procfs.read(f"/proc/{pid}/status"), "Uid:")


def describe(pid: int, tid: int, now_ns: int, *, is_target: bool) -> Task | None:
    process, thread = procfs.stat(pid), procfs.stat(pid, tid)
    if process is None or thread is None:
        return None
    cgroup, owner = place(cgroups.memberships(pid).values())
    return Task(
        t_ns=now_ns,
        tid=tid,
        pid=pid,
        comm=thread.comm,
        process_comm=process.comm,
        inner_tid=procfs.inner_id(pid, tid),
        parent_pid=process.parent_pid,
        is_kernel=process.is_kernel,
        is_target=is_target,
        started_ns=process.since_boot_ns
        + time.monotonic_ns()
        - time.clock_gettime_ns(time.CLOCK_BOOTTIME),
        cgroup=cgroup,
        owner=owner,
        uid=uid(pid) if is_target else None,
    )
