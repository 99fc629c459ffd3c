"""Finds the thread behind each span."""

import numpy as np

from tailcause.diagnosis.overlay import cut
from tailcause.diagnosis.timeline import ON_CPU, Timelines
from tailcause.diagnosis.window import Window
from tailcause.model.notes import Task
from tailcause.model.tables import MS, Floats, Ints, State, Table, groups
from tailcause.model.telemetry import Telemetry

_MAX_ENDS = 2000
_SLACK_NS, _LINE_DELAY_NS = MS // 10, 2 * MS
_RARELY = 0.02  # the chance of a miss, from rounding or a slice that mixes states
_WORST_FIT = -0.4
_CLEAR_LEAD = 0.03


def resolve(spans: Table, telemetry: Telemetry, timelines: Timelines) -> tuple[Ints, str]:
    """Each span's thread as the recorder sees it, or 0, and a remark if any was inferred."""
    tasks = [task for task in telemetry.all(Task) if task.is_target]
    tasks = [task for task in tasks if task.tid in timelines.tids or telemetry.detail]
    tids = np.zeros(len(spans), np.int64)
    remark = ""
    exact = {(task.pid, task.inner_tid): task.tid for task in tasks if task.inner_tid}
    for key, rows in groups(spans["pid"].astype(np.int64) << 32 | spans["tid"]).items():
        pid, tid = key >> 32, key & 0xFFFFFFFF
        if (pid, tid) in exact:
            tids[rows] = exact[pid, tid]
            continue
        # A log written in a container has that container's pids.
        processes = {task.pid for task in tasks if task.pid == pid} or {
            task.pid for task in tasks if not pid or task.inner_tid == pid
        }
        candidates = {task.tid: task for task in tasks if task.pid in processes}
        named = [t for t in candidates if candidates[t].inner_tid == tid] or [tid]
        if tid and len(named) == 1 and named[0] in candidates:
            tids[rows] = named[0]
        elif spans["tokens"][rows].any() and (best := _engine(spans[rows], tasks, timelines)):
            tids[rows] = best.tid
            remark = f"the engine's thread is taken to be {best.comm} (tid {best.tid}), the busiest"
        else:
            tids[rows], remark = _infer(spans[rows], list(candidates.values()), timelines)
    return tids, remark


def _infer(spans: Table, candidates: list[Task], timelines: Timelines) -> tuple[Ints | int, str]:
    # A printed line reaches us a little after its step ended, so a looser match is tried too.
    for slack_ns in (max(_SLACK_NS, _rounding_ns(spans["end_ns"])), _LINE_DELAY_NS):
        if best := _best_fit(spans["end_ns"], candidates, timelines, slack_ns):
            fit = f"{best.comm} (tid {best.tid}) fits their ends best"
            return best.tid, f"the spans name no thread; {fit}"
        if (pool := _pool(spans, [task.tid for task in candidates], timelines, slack_ns)).any():
            return pool, "the spans name no thread; each has the one that ran at both its ends"
    return 0, ""


def _engine(spans: Table, tasks: list[Task], timelines: Timelines) -> Task | None:
    """One thread batches all requests, often in another process than the one that reports them."""
    window = Window(spans["start_ns"], spans["end_ns"])

    def busy_ns(task: Task) -> tuple[float, float]:
        rows = timelines[task.tid]
        on_gpu, on_cpu = (rows[rows["state"] == state] for state in (State.GPU, State.RUNNING))
        return window.total(on_gpu, "dur_ns"), window.total(on_cpu, "dur_ns")

    return max(set(tasks), key=busy_ns, default=None)


def _pool(spans: Table, tids: list[int], timelines: Timelines, slack_ns: int) -> Ints:
    """Each span's thread where several take turns, or zeros if that does not fit either."""
    found, fits = np.zeros(len(spans), np.int64), np.zeros(len(spans), np.int64)
    for tid in tids:
        at_start, at_end = (
            _on_cpu_share(timelines[tid], spans[edge], slack_ns) for edge in ("start_ns", "end_ns")
        )
        is_fit = np.minimum(at_start, at_end) > 0.3
        found[is_fit] = tid
        fits += is_fit
    return np.where((fits == 1) & (np.mean(fits == 1) >= 0.7), found, 0)


def _best_fit(
    end_ns: Ints, candidates: list[Task], timelines: Timelines, slack_ns: int
) -> Task | None:
    """Whoever ends a span is on a CPU at that instant. A thread that always is proves little."""
    end_ns = end_ns[:: len(end_ns) // _MAX_ENDS + 1]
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
