"""Writes down who a thread is."""

import time
from dataclasses import replace

from tailcause.collect import cgroups, owners, procfs
from tailcause.model.notes import Task


def with_cgroup(task: Task, paths: list[str]) -> Task:
    path = owners.most_telling(paths)
    return replace(task, cgroup=path, owner=owners.owner(path) if path else None)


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
