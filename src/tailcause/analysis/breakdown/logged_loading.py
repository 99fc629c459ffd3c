"""The part of a logged step that its `data_time` gives to the loader."""

import numpy as np

from tailcause.analysis.breakdown.job import Job
from tailcause.model.rows import convert, joined
from tailcause.model.states import State
from tailcause.model.tables import ACTIVITIES, Activity, Table


def marks(job: Job) -> Table:
    """One for each such step, with its start. A recording's own marks name their thread."""
    if len(job.outline["clock"]):
        return np.zeros(0, ACTIVITIES)
    rows = job.outline["activities"]
    return rows.compress((rows["kind"] == Activity.LOADING) & (rows["tid"] == 0))


def split(rows: Table, loading: Table) -> Table:
    """Of steps that are one row each. The rest of a step stays unseen."""
    order = np.argsort(loading["start_ns"], kind="stable")
    at = np.searchsorted(loading["start_ns"], rows["start_ns"], sorter=order)
    own = loading[order[at.clip(max=len(order) - 1)]]
    until_ns = np.where(own["start_ns"] == rows["start_ns"], own["end_ns"], rows["start_ns"])
    until_ns = np.minimum(until_ns, rows["end_ns"])
    states = {"state": State.HOST, "thread_state": State.HOST, "activity": Activity.LOADING}
    waits = convert(rows, rows.dtype, end_ns=until_ns, **states)
    parts = joined([waits, convert(rows, rows.dtype, start_ns=until_ns)])
    parts["dur_ns"] = parts["end_ns"] - parts["start_ns"]
    return parts.compress(parts["dur_ns"] > 0)
