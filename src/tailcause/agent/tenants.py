"""Tells a host's jobs apart, so that each has its own baselines."""

from dataclasses import replace

import numpy as np

from tailcause.model.notes import Task
from tailcause.model.telemetry import Telemetry


def job_of(task: Task) -> str:
    """Processes of one name and owner are one job, however briefly each lives."""
    where = task.owner or (task.cgroup if task.cgroup != "/" else None)
    return f"{task.process_comm} in {where}" if where else task.process_comm


def view(telemetry: Telemetry, job: str) -> Telemetry:
    """The host as one job sees it: its own spans, and every other target as a neighbour."""
    tasks = [task for task in telemetry.all(Task) if task.pid in telemetry.target_pids]
    pids = {task.pid for task in tasks if job_of(task) == job}
    family = set(pids)
    while children := {task.pid for task in tasks if task.parent_pid in family} - family:
        family |= children
    spans, calls = telemetry["spans"], telemetry["gpu_calls"]
    own = {
        "spans": spans[np.isin(spans["pid"], list(pids))],
        "gpu_calls": calls[np.isin(calls["tid"], [task.tid for task in tasks if task.pid in pids])],
    }
    notes = [
        replace(note, is_target=note.pid in family) if isinstance(note, Task) else note
        for note in telemetry.notes
    ]
    return Telemetry(telemetry.tables | own, notes)
