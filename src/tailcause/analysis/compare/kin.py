"""Processes that are outside a job's own view, and yet work with it. No advice may stop them."""

from tailcause.analysis.breakdown.job import Job
from tailcause.model.notes import Rank, Task
from tailcause.model.store import LATEST_NS


def is_of_ranks(job: Job, task: Task) -> bool:
    """Another rank, one of its workers, or their launcher."""
    if job.id.rank is None:
        return False
    seen = job.outline
    pids = {one.pid for one in seen.all(Rank)}
    launchers = {rank.parent_pid for pid in pids if (rank := seen.task(pid, LATEST_NS))}
    return task.pid in pids | launchers or task.parent_pid in pids


def has_same_owner(job: Job, task: Task) -> bool:
    """It is of the same pod, container or Slurm job."""
    own = (job.outline.task(pid, LATEST_NS) for pid in job.outline.target_pids)
    return task.owner is not None and any(one and one.owner == task.owner for one in own)
