"""The job waited for another thread, and nothing held that one up."""

from dataclasses import replace

import numpy as np

from tailcause.diagnosis.case import OWN_DOING, Case, Suspect, growth_by
from tailcause.diagnosis.causes import first_use
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, PLAUSIBLE, Share, unknown
from tailcause.model.notes import Task
from tailcause.model.tables import Call, State, Table
from tailcause.model.units import duration


def explain(case: Case) -> list[Share]:
    excess_ns = case.helpers_excess_ns
    slow, normal = (found[found["hops"] > 0] for found in case.pieces(*OWN_DOING))
    helper = case.suspect(growth_by("tid", slow, normal))
    waited = f"{duration(excess_ns)} waiting for"
    if helper is None:
        return [unknown(excess_ns, f"{waited} several other threads")]
    task = helper.task
    if task.comm in first_use.COMPILERS:
        return [first_use.compiling(excess_ns, task.comm)]
    if task.pid not in case.telemetry.target_pids:
        return [Share("peer", excess_ns, LIKELY, [f"{waited} {helper}"], helper)]
    if task.pid in case.span_pids:
        share = _sibling(case, helper, slow[slow["tid"] == task.tid], waited)
        ran = np.average(slow["state"] == State.RUNNING, weights=slow["dur_ns"] + 1e-9) > 0.5
        return [replace(share, is_crowding=task.tid in case.span_tids, is_own_cpu_time=bool(ran))]
    if task.started_ns > case.slow.start_ns:
        return [
            Share(
                "application", excess_ns, LIKELY, [f"{waited} {helper}, which it had just started"]
            )
        ]
    if task.parent_pid in case.span_pids:
        evidence = (
            f"{waited} the job's worker {task.process_comm} (pid {task.pid}), which nothing held up"
        )
        return [Share("input_pipeline", excess_ns, LIKELY, [evidence])]
    return [Share("peer", excess_ns, LIKELY, [f"{waited} {helper}"], helper)]


def on_our_cpu(case: Case, holders: dict[int, float]) -> list[Share]:
    """Takes from `holders` the job's own loaders, as one with more to do also keeps the trainer
    from a core that they share. A loader is a child that the trainer hands work to."""

    def is_loader(task: Task) -> bool:
        if task.parent_pid not in case.span_pids or task.started_ns > case.normal.start_ns:
            return False
        rows = case.scene.timelines[task.tid]
        waits = rows[(rows["state"] == State.THREAD) & (case.normal.shares(rows) > 0)]
        wakers = filter(None, map(case.task, np.unique(waits["who"]).tolist()))
        ours = [waker.tid for waker in wakers if waker.pid in case.span_pids]
        return bool(np.isin(waits["who"], ours).sum() >= len(case.normal_spans) / 20)

    loaders = list(filter(is_loader, filter(None, map(case.task, holders))))
    excess_ns = sum(holders.pop(task.tid, 0) for task in loaders)
    return [
        Share(
            "input_pipeline",
            excess_ns,
            LIKELY,
            [f"{duration(excess_ns)} waiting for a CPU that the job's workers needed for longer"],
        )
    ]


def _sibling(case: Case, helper: Suspect, pieces: Table, waited: str) -> Share:
    """A lock, a queue and a task handed to a pool are all one futex to the kernel."""
    excess_ns = case.helpers_excess_ns
    thread = f"the job's thread {helper.task.comm} (tid {helper.task.tid})"
    if np.average(pieces["first_call"] == Call.GIL, weights=pieces["dur_ns"] + 1e-9) > 0.5:
        return Share(
            "lock_contention", excess_ns, MEASURED, [f"{waited} the GIL, held by {thread}"]
        )
    stack = case.grown_stack(excess_ns) or ""
    where = [f"Python was in {stack}"] if stack else []
    if "get (queue.py" in stack:
        return Share(
            "input_pipeline", excess_ns, LIKELY, [f"{waited} {thread} to fill a queue", *where]
        )
    usual = case.normal_pieces
    is_delegate = (
        usual["dur_ns"][(usual["tid"] == helper.task.tid) & (usual["hops"] > 0)].sum()
        > 0.1 * usual["dur_ns"].sum()
    )
    on_lock = np.isin(pieces["first_call"], (Call.FUTEX, Call.GIL)).mean() > 0.5
    if is_delegate or not on_lock or "(threading.py" in stack.partition(" < ")[0]:
        return Share(
            "application", excess_ns, LIKELY, [f"{waited} {thread}, which had more to do", *where]
        )
    return Share(
        "lock_contention",
        excess_ns,
        LIKELY if stack else (LIKELY + PLAUSIBLE) / 2,
        [f"{waited} a lock held by {thread}", *where],
    )
