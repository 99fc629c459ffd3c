"""Finds the thread behind each span."""

import numpy as np

from tailcause.diagnosis.timeline import ON_CPU, Timelines, cut
from tailcause.model.notes import Task
from tailcause.model.tables import MS, Floats, Ints, Table, groups
from tailcause.model.telemetry import Telemetry

_MAX_ENDS = 2000
_SLACK_NS = MS // 10
_RARELY = 0.02  # the chance of a miss, from rounding or a slice that mixes states
_WORST_FIT = -0.4
_CLEAR_LEAD = 0.03


def resolve(spans: Table, telemetry: Telemetry, timelines: Timelines) -> tuple[Ints, str]:
    """Each span's thread as the recorder sees it, or 0, and a remark if any was inferred."""
    tasks = [task for task in telemetry.all(Task) if task.is_target and task.tid in timelines.tids]
    tids = np.zeros(len(spans), np.int64)
    remark = ""
    for key, rows in groups(spans["pid"].astype(np.int64) << 32 | spans["tid"]).items():
        pid, tid = key >> 32, key & 0xFFFFFFFF
        # A log written in a container has that container's pids.
        processes = {task.pid for task in tasks if task.pid == pid} or {
            task.pid for task in tasks if not pid or task.inner_tid == pid
        }
        candidates = {task.tid: task for task in tasks if task.pid in processes}
        named = [t for t in candidates if candidates[t].inner_tid == tid] or [tid]
        if tid and len(named) == 1 and named[0] in candidates:
            tids[rows] = named[0]
        elif best := _best_fit(spans["end_ns"][rows], list(candidates.values()), timelines):
            tids[rows] = best.tid
            remark = f"the spans name no thread; {best.comm} (tid {best.tid}) fits their ends best"
    return tids, remark


def _best_fit(end_ns: Ints, candidates: list[Task], timelines: Timelines) -> Task | None:
    """Whoever ends a span is on a CPU at that instant. A thread that always is proves little."""
    end_ns = end_ns[:: len(end_ns) // _MAX_ENDS + 1]
    slack_ns = max(_SLACK_NS, _rounding_ns(end_ns))
    any_ns = np.linspace(end_ns[0], end_ns[-1], 1999).astype(np.int64)
    fits = {}
    for task in candidates:
        rows = timelines[task.tid]
        usual = _on_cpu_share(rows, any_ns, slack_ns).mean()
        at_ends = _on_cpu_share(rows, end_ns, slack_ns)
        if np.mean(at_ends > 0) >= 0.7:
            fits[task] = float(np.log((at_ends + _RARELY) / (usual + _RARELY)).mean())
    best = max(fits.values(), default=-np.inf)
    tied = [task for task, fit in fits.items() if fit >= max(best - _CLEAR_LEAD, _WORST_FIT)]
    if len(tied) > 1:
        tied = [task for task in tied if task.tid == task.pid]
    return tied[0] if len(tied) == 1 else None


def _rounding_ns(end_ns: Ints) -> int:
    """Logs often round to milliseconds, which shows in the gaps between their times."""
    off_ns = (np.diff(end_ns) + MS // 2) % MS - MS // 2
    return MS if len(off_ns) and np.median(np.abs(off_ns)) < MS // 100 else 0


def _on_cpu_share(rows: Table, t_ns: Ints, slack_ns: int) -> Floats:
    """The highest share of CPU time among the slices near each time."""
    interval, parts = cut(rows, t_ns - slack_ns, t_ns + slack_ns)
    shares = np.zeros(len(t_ns))
    share = parts["dur_ns"] / np.maximum(parts["end_ns"] - parts["start_ns"], 1)
    np.maximum.at(shares, interval, share * np.isin(parts["state"], ON_CPU))
    return shares
