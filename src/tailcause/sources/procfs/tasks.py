"""Writes down who a thread is."""

import time
from dataclasses import replace

from tailcause.model.notes import Task
from tailcause.sources import procfs
from tailcause.sources.procfs import cgroups, owners


def with_cgroup(task: Task, paths: list[str]) -> Task:
    path = owners.most_telling(paths)
    owner = owners.owner(path) if path else None
    return replace(task, cgroup=path, owner=owner, uid=_uid(task) if task.is_target else None)


def _uid(task: Task) -> int | None:
    """A process that has already gone is taken to have been its parent's user's."""
    statuses = (procfs.read(f"/proc/{pid}/status") for pid in (task.pid, task.parent_pid))
    return procfs.number(next(filter(None, statuses), ""), "Uid:")


def describe(pid: int, tid: int, now_ns: int, *, is_target: bool) -> Task | None:
    process, thread = procfs.stat(pid), procfs.stat(pid, tid)
    if process is None or thread is None:
        return None
    task = Task(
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
    )
    return with_cgroup(task, list(cgroups.memberships(pid).values()))
