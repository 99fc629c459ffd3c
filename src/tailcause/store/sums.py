"""What is left of each table in calm time: totals for each half second."""

from collections.abc import Callable

import numpy as np

from tailcause.model.states import State
from tailcause.model.tables import BIN_NS, MS, Activity, Ints, Mask, Table, lengths_ns

_STEP_NS = 500 * MS
_DETAIL = (
    Activity.STACK,
    Activity.GPU_BUSY,
    Activity.LAUNCHING,
    Activity.AWAITING_GPU,
    Activity.AWAITING_WORKERS,
)
_FAST_SAMPLES = 10  # in a step: only the probes' signals have more, and all of those are levels


def summed(name: str, rows: Table, calm: Table) -> Table:
    """`calm` are intervals in order. A row that reaches out of them stays as it is."""
    return _WAYS[name](rows, calm) if name in _WAYS and len(calm) else rows


def _is_inside(start_ns: Ints, end_ns: Ints, calm: Table) -> Mask:
    at = np.searchsorted(calm["start_ns"], start_ns, "right") - 1
    return np.asarray((at >= 0) & (end_ns <= calm["end_ns"][at]))


def _differs(*columns: Table) -> Mask:
    """From the row before."""
    found: Mask = np.arange(len(columns[0])) == 0
    for column in columns:
        found[1:] |= column[1:] != column[:-1]
    return found


def _ledger(rows: Table, calm: Table) -> Table:
    rows = rows.take(np.argsort(rows["tid"], kind="stable"))
    start_ns, end_ns, dur_ns, state = (rows[x] for x in ("start_ns", "end_ns", "dur_ns", "state"))
    opens = _differs(rows["tid"], start_ns, end_ns)
    is_fine = ~_is_inside(start_ns, end_ns, calm) | (end_ns - start_ns >= _STEP_NS)
    is_fine = np.logical_or.reduceat(is_fine | (state == State.STOPPED), np.flatnonzero(opens))
    is_fine = is_fine[np.cumsum(opens) - 1]
    is_apart = is_fine | (start_ns != np.roll(end_ns, 1))
    begins = _differs(rows["tid"], start_ns // _STEP_NS, is_fine) | (opens & is_apart)
    firsts, slices = np.flatnonzero(begins), np.cumsum(begins) - 1
    order = np.argsort(slices << 8 | state, kind="stable")
    is_new = _differs(slices[order], state[order]) | is_fine[order]
    starts, sorted_ns = np.flatnonzero(is_new), dur_ns[order]
    # The longest row of each state gives the `what`.
    longest = np.maximum.reduceat(sorted_ns.clip(0, _STEP_NS) * len(rows) + order, starts)
    longest %= len(rows)
    found = rows.take(longest)
    found["dur_ns"] = np.add.reduceat(sorted_ns, starts)
    found["start_ns"] = start_ns[firsts][slices[longest]]
    found["end_ns"] = np.maximum.reduceat(end_ns, firsts)[slices[longest]]
    who = rows["who"][order]
    found["who"][np.minimum.reduceat(who, starts) != np.maximum.reduceat(who, starts)] = 0
    # On a CPU, `who` is the core's pace, and the mean is wanted.
    paces = who.astype(float)
    paced, timed_ns = (np.add.reduceat(sorted_ns * x, starts) for x in (paces, paces > 0))
    is_paced = (found["state"] == State.RUNNING) & (timed_ns > 0)
    found["who"][is_paced] = np.rint(paced[is_paced] / timed_ns[is_paced])
    return found


def _usage(rows: Table, calm: Table) -> Table:
    keys = ("kind", "resource", "pid", "peer", "on_cpu")
    rows = rows.take(np.lexsort([rows[key] for key in ("start_ns", *keys[::-1])]))
    start_ns, end_ns = rows["start_ns"], rows["end_ns"]
    # The probes' counts add up. A GPU's use does not.
    is_fine = ~_is_inside(start_ns, end_ns, calm) | (lengths_ns(rows) != BIN_NS)
    stretch = np.searchsorted(calm["start_ns"], start_ns, "right")
    begins = _differs(*(rows[key] for key in keys), start_ns // _STEP_NS, stretch, is_fine)
    found = rows.take(firsts := np.flatnonzero(begins | is_fine))
    for column in ("end_ns", "peak"):
        found[column] = np.maximum.reduceat(rows[column], firsts)
    for column in ("amount", "count"):
        found[column] = np.add.reduceat(rows[column], firsts)
    return found


def _signals(rows: Table, calm: Table) -> Table:
    rows = rows.take(np.lexsort((rows["t_ns"], rows["series"])))
    series, t_ns = rows["series"], rows["t_ns"]
    step = np.cumsum(_differs(series, t_ns // _STEP_NS))
    is_fine = ~_is_inside(t_ns - BIN_NS, t_ns, calm) | (np.bincount(step)[step] <= _FAST_SAMPLES)
    firsts = np.flatnonzero(_differs(step, is_fine) | is_fine)
    counts = np.diff(firsts, append=len(rows))
    found = rows.take(firsts + counts - 1)
    found["value"] = np.add.reduceat(rows["value"], firsts, dtype=float) / counts
    return found


def _samples(rows: Table, calm: Table) -> Table:
    return rows.compress(~_is_inside(rows["start_ns"], rows["end_ns"], calm))


def _activities(rows: Table, calm: Table) -> Table:
    is_calm = _is_inside(rows["start_ns"], rows["end_ns"], calm)
    return rows.compress(~is_calm | ~np.isin(rows["kind"], _DETAIL))


_WAYS: dict[str, Callable[[Table, Table], Table]] = {
    "ledger": _ledger,
    "usage": _usage,
    "signals": _signals,
    "samples": _samples,
    "activities": _activities,
}
