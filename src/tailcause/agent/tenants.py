"""Tells a host's jobs apart, so that each has its own baselines."""

from tailcause.model.notes import Task
from tailcause.model.telemetry import Telemetry


def job_of(task: Task) -> str:
    """Processes of one name, owner and user are one job, however briefly each lives."""
    where = task.owner or (task.cgroup if task.cgroup != "/" else None)
    job = f"{task.process_comm} in {where}" if where else task.process_comm
    # A process picks its own name, and may pick its cgroup's, but not its user.
    return f"{job} (uid {task.uid})" if task.uid else job


def view(telemetry: Telemetry, job: str) -> Telemetry:
    """The host as one job sees it: its own spans, and every other target as a neighbour."""
    tasks = [task for task in telemetry.all(Task) if task.pid in telemetry.target_pids]
    pids = {task.pid for task in tasks if job_of(task) == job}
    family = set(pids)
    while children := {task.pid for task in tasks if task.parent_pid in family} - family:
        family |= children
    return telemetry.seen_by(pids, family)
