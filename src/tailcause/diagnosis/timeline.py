"""One thread's time from start to end, and the parts of it that fall in given intervals."""

import numpy as np

from tailcause.model.tables import (
    FIRST_COLLECTIVE,
    LEDGER,
    MS,
    Call,
    Ints,
    State,
    Table,
    convert,
    groups,
)
from tailcause.model.telemetry import Telemetry

ON_CPU = (State.RUNNING, State.SOFTIRQ_NET, State.SOFTIRQ_OTHER, State.STOLEN)
_DELAYS = (State.RUNNABLE, State.THROTTLED, State.STOLEN, State.STOPPED)
_RETURN_NS = MS // 4  # a wait that ends this soon after getting the CPU back was already over
_GIL_INTERVAL_NS = 6 * MS


def cut(rows: Table, start_ns: Ints, end_ns: Ints) -> tuple[Ints, Table]:
    """The part of `rows` inside each interval, and the number of the interval it belongs to."""
    first = np.searchsorted(rows["end_ns"], start_ns, "right")
    counts = np.maximum(np.searchsorted(rows["start_ns"], end_ns, "left") - first, 0)
    interval = np.repeat(np.arange(len(first)), counts)
    parts = rows[np.arange(len(interval)) + (first - (np.cumsum(counts) - counts))[interval]]
    whole_ns = parts["end_ns"] - parts["start_ns"]
    parts["start_ns"] = np.maximum(parts["start_ns"], start_ns[interval])
    parts["end_ns"] = np.minimum(parts["end_ns"], end_ns[interval])
    inside = np.maximum(parts["end_ns"] - parts["start_ns"], 0) / whole_ns
    parts["dur_ns"] = np.rint(parts["dur_ns"] * inside)
    return interval, parts


class Timelines:
    """Each thread's rows in time order, built when first asked for."""

    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._rows = {
            name: groups(telemetry[name]["tid"]) for name in ("ledger", "unfinished", "gpu_calls")
        }
        self.tids = self._rows["ledger"].keys() | self._rows["unfinished"].keys()
        self._end_ns = int(telemetry["clock"]["t_ns"].max(initial=0))
        self._built: dict[int, Table] = {}

    def __getitem__(self, tid: int) -> Table:
        if tid not in self._built:
            rows = self._of("ledger", tid)
            rows = _in_order(_with_unfinished(rows, self._of("unfinished", tid), self._end_ns))
            _join_timed_waits(rows)
            self._built[tid] = _with_gpu_waits(rows, self._of("gpu_calls", tid))
        return self._built[tid]

    def _of(self, table_name: str, tid: int) -> Table:
        return self._telemetry[table_name][self._rows[table_name].get(tid, np.zeros(0, int))]


def _in_order(rows: Table) -> Table:
    rows = rows[(rows["end_ns"] > rows["start_ns"]) & (rows["state"] < State.UNSEEN)]
    return rows[np.argsort(rows["start_ns"], kind="stable")]


def _with_unfinished(rows: Table, snapshots: Table, end_ns: int) -> Table:
    """Adds the last snapshot's time, unless the probes sent it later."""
    ongoing = snapshots[snapshots["start_ns"] == snapshots["end_ns"]][-1:]
    sent_to_ns = rows["end_ns"].max(initial=0)
    if not len(ongoing) or ongoing["start_ns"][0] < sent_to_ns:
        return rows
    is_last = (snapshots["end_ns"] == ongoing["start_ns"][0]) & (snapshots["dur_ns"] > 0)
    mixed = snapshots[is_last & (snapshots["start_ns"] >= sent_to_ns)]
    mixed = mixed[np.unique(mixed["state"], return_index=True)[1]]
    ongoing["end_ns"], ongoing["dur_ns"] = end_ns, end_ns - ongoing["start_ns"]
    return np.concatenate([rows, mixed, ongoing])


def _join_timed_waits(rows: Table) -> None:
    """A thread waits for the GIL in short timeouts. They are one wait, for whoever ends it."""
    on_futex = rows["what"] == Call.FUTEX
    handovers = np.flatnonzero(on_futex & (rows["state"] == State.THREAD))
    is_timeout = on_futex & (rows["state"] == State.TIMER) & (rows["dur_ns"] < _GIL_INTERVAL_NS)
    timeouts = np.flatnonzero(is_timeout[: handovers[-1] if len(handovers) else 0])
    if not len(timeouts):
        return
    handover = handovers[np.searchsorted(handovers, timeouts)]
    ran_ns = np.cumsum(rows["dur_ns"] * (rows["state"] == State.RUNNING))
    slice_before = np.searchsorted(rows["start_ns"], rows["start_ns"][handover]) - 1
    waited_ns = rows["start_ns"][handover] - rows["start_ns"][timeouts]
    is_one_wait = ran_ns[slice_before] - ran_ns[timeouts] < 0.03 * waited_ns
    rows["state"][timeouts[is_one_wait]] = State.THREAD
    rows["who"][timeouts[is_one_wait]] = rows["who"][handover[is_one_wait]]


def _with_gpu_waits(rows: Table, calls: Table) -> Table:
    """Time in a CUDA wait is GPU wait, whether the thread spins, sleeps or loses its CPU."""
    waits = calls[(calls["function"] < FIRST_COLLECTIVE) & (calls["end_ns"] > calls["start_ns"])]
    if not len(waits) or not len(rows):
        return rows
    waits = waits[np.argsort(waits["start_ns"])]
    # The exception is a delay right before the return: the GPU finished at some time during it.
    is_long = rows["dur_ns"] == rows["end_ns"] - rows["start_ns"]
    delays = rows[is_long & np.isin(rows["state"], _DELAYS)]
    if len(delays):
        is_first = np.r_[True, delays["start_ns"][1:] - delays["end_ns"][:-1] > _RETURN_NS // 2]
        began_ns = np.maximum.accumulate(np.where(is_first, delays["start_ns"], 0))
        last = np.searchsorted(delays["end_ns"], waits["end_ns"], "right") - 1
        is_late = (last >= 0) & (waits["end_ns"] - delays["end_ns"][last] < _RETURN_NS)
        waits["end_ns"][is_late] = np.maximum(began_ns[last], waits["start_ns"])[is_late]
    gaps = np.r_[0, waits["end_ns"]], np.r_[waits["start_ns"], rows["end_ns"][-1]]
    dur_ns = waits["end_ns"] - waits["start_ns"]
    inside = convert(waits, LEDGER, dur_ns=dur_ns, state=State.GPU, what=waits["function"])
    return _in_order(np.concatenate([cut(rows, *gaps)[1], inside]))
