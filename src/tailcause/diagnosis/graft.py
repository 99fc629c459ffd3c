"""Puts another run before this one, so that the rules can take it for the normal past."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tailcause.diagnosis.scene import gpus_of_job
from tailcause.model.notes import GpuFault, Label, Loss, Note, Series, Task
from tailcause.model.tables import SECOND, Activity, Ints, State, Table, Use
from tailcause.model.telemetry import Telemetry

_GAP_NS = 60 * SECOND
_APART = 1 << 23  # beyond any real thread or series id
_TIMES = ("start_ns", "end_ns", "t_ns")


def shifted(telemetry: Telemetry, by_ns: int) -> Telemetry:
    """The same on a monotonic clock that is that far ahead."""

    def moved(note: Note) -> Note:
        if isinstance(note, Task):
            return replace(note, t_ns=note.t_ns + by_ns, started_ns=note.started_ns + by_ns)
        if isinstance(note, Loss):
            return replace(note, start_ns=note.start_ns + by_ns, end_ns=note.end_ns + by_ns)
        return replace(note, t_ns=note.t_ns + by_ns) if isinstance(note, GpuFault) else note

    tables = {name: later(rows, by_ns) for name, rows in telemetry.tables.items()}
    return Telemetry(tables, [moved(note) for note in telemetry.notes])


def later(rows: Table, by_ns: int) -> Table:
    rows = rows.copy()
    for column in set(_TIMES) & set(rows.dtype.names or ()):
        rows[column] += by_ns
    return rows


class Graft:
    """`telemetry` has both runs. In it, this run is `delay_ns` later than it was."""

    def __init__(self, run: Telemetry, past: Telemetry) -> None:
        self.delay_ns = int(past["clock"]["t_ns"].max() + _GAP_NS - run["clock"]["t_ns"].min())
        self._twins = _twins(run, past)
        own_gpus, past_gpus = gpus_of_job(run), gpus_of_job(past)
        notes = self._past_notes(past, [run.label("gpu", gpu) for gpu in own_gpus[:1]], past_gpus)
        tables = self._past_tables(past, dict(zip(past_gpus, own_gpus, strict=False)))
        both = Telemetry.join([Telemetry(tables, notes), shifted(run, self.delay_ns)])
        # Stacks are compared within one thread, and the past ones are numbered differently.
        marks = both["activities"]
        self.telemetry = Telemetry(
            both.tables | {"activities": marks[marks["kind"] != Activity.STACK]}, both.notes
        )

    def ids(self, past_ids: Table) -> Ints:
        """A thread or process keeps its role: it gets the id of its twin in this run."""
        values, positions = np.unique(past_ids, return_inverse=True)
        return np.array([self._id(value) for value in values.tolist()], np.int64)[positions]

    def _id(self, tid: int) -> int:
        return self._twins[tid].tid if tid in self._twins else tid and tid + _APART

    def _past_notes(self, past: Telemetry, uuids: list[str], gpus: list[int]) -> list[Note]:
        notes: list[Note] = [n for n in past.all(Label) if n.kind in ("mount", "disk", "link")]
        notes += [
            replace(task, tid=self._id(task.tid), pid=self._id(task.pid))
            for task in past.all(Task)
            if task.tid not in self._twins
        ]
        others = {label.text for label in past.all(Label) if label.kind == "gpu"}
        twins = dict(zip((past.label("gpu", gpu) for gpu in gpus), uuids, strict=False))
        notes += [
            Series(series.id + _APART, series.signal, twins.get(series.resource, series.resource))
            for series in past.all(Series)
            if series.resource in twins or series.resource not in others
        ]
        return notes

    def _past_tables(self, past: Telemetry, gpus: dict[int, int]) -> dict[str, Table]:
        names = ("ledger", "usage", "signals", "activities", "gpu_calls")
        tables = {name: past[name].copy() for name in names}
        rows, usage, marks = tables["ledger"], tables["usage"], tables["activities"]
        rows["who"] = np.where(rows["state"] == State.RUNNING, rows["who"], self.ids(rows["who"]))
        inner = {t.inner_tid: self._twins.get(t.tid, t).inner_tid for t in past.all(Task)}
        marks["tid"] = [inner.get(tid, tid) for tid in marks["tid"].tolist()]
        for held, column in (
            (rows, "tid"),
            (tables["gpu_calls"], "tid"),
            (usage, "pid"),
            (usage, "peer"),
            (marks, "pid"),
        ):
            held[column] = self.ids(held[column])
        tables["signals"]["series"] += _APART
        is_gpu = usage["kind"] >= Use.GPU_MEMORY
        usage["resource"][is_gpu] = [gpus.get(n, -1) for n in usage["resource"][is_gpu].tolist()]
        return tables | {"usage": usage[~is_gpu | (usage["resource"] >= 0)]}


def _twins(run: Telemetry, past: Telemetry) -> dict[int, Task]:
    """Threads of the same names, paired in the order in which they started."""

    def by_role(telemetry: Telemetry) -> dict[tuple[str, str, bool, bool], list[Task]]:
        found = defaultdict(list)
        for tid, task in sorted({task.tid: task for task in telemetry.all(Task)}.items()):
            is_target = task.pid in telemetry.target_pids
            found[task.process_comm, task.comm, is_target, tid == task.pid].append(task)
        return found

    ours = by_role(run)
    return {
        old.tid: new
        for role, tasks in by_role(past).items()
        for old, new in zip(tasks, ours.get(role, ()), strict=False)
    }
