"""Where a median span's time goes, and how long it would take without each part."""

import heapq

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.profiles import places
from tailcause.analysis.profiles.stretch import LOADER, PARTS, Stretch
from tailcause.model.profiles import Share
from tailcause.model.states import State
from tailcause.model.tables import Floats, groups, sums

_NEEDED = ("cpu", "gpu", "unknown")  # no span is left without these


def shares(stretch: Stretch, p50_ns: float) -> tuple[Share, ...]:
    """Largest first."""
    found = []
    for part, ns in sorted(stretch.typical_ns(p50_ns).items(), key=lambda item: -item[1]):
        if ns >= T.MIN_PART_SHARE * p50_ns:
            times = _times_without(stretch, part)
            without_ns = None if times is None else times * p50_ns
            found.append(Share(part, ns, places.of(part, stretch), without_ns))
        elif ns >= T.MIN_TYPICAL_SHARE * p50_ns:
            found.append(Share(part, ns))
    return tuple(found)


def _times_without(stretch: Stretch, part: str) -> float | None:
    """The median of the spans replayed without that part, over their own."""
    # The other ranks would still be waited for.
    if part in _NEEDED or stretch.series.job.id.rank is not None or _may_overlap_gpu(stretch, part):
        return None
    gone_ns = stretch.by_part_ns[:, PARTS.index(part)]
    if part == "cpu_contention":
        if (share := _held_by_others(stretch)) < T.MOST_SHARE:
            return None  # what more CPUs would give its own threads cannot be replayed
        gone_ns = gone_ns * share
    if part != "queueing":
        if (saved_ns := _shorter_queue_ns(stretch, gone_ns)) is None:
            return None
        gone_ns = gone_ns + saved_ns
    return float(np.median(stretch.dur_ns - gone_ns) / max(np.median(stretch.dur_ns), 1))


def _held_by_others(stretch: Stretch) -> float:
    """The share of the waits for a CPU that would end with the neighbours gone."""
    waits, scope = stretch.side.in_state(State.RUNNABLE), stretch.side.scope
    held_ns = sums(waits["who"], waits["dur_ns"])
    own_ns = sum(ns for tid, ns in held_ns.items() if scope.pids_of([tid]) & scope.own_pids)
    return 1 - own_ns / max(sum(held_ns.values()), 1)


def _may_overlap_gpu(stretch: Stretch, part: str) -> bool:
    """Time that passes while the GPU works is not gained. Only of a wait for a batch that comes
    right after a wait for the GPU do we know that the GPU was idle."""
    if stretch.side.is_gpu_timed:
        return part != LOADER
    waits, scope = stretch.side.in_state(State.GPU), stretch.side.scope
    if not (len(waits) or scope.gpus):
        return False
    is_synchronous = len(np.unique(waits["span"])) >= T.REGULAR_SHARE * len(stretch.series)
    if part != LOADER or stretch.loading is None or not is_synchronous:
        return True
    start_ns, end_ns = stretch.loading.intervals()
    ended_ns, begun_ns = np.sort(waits["end_ns"]), np.sort(waits["start_ns"])
    before_ns = start_ns - ended_ns[(np.searchsorted(ended_ns, start_ns, "right") - 1).clip(0)]
    after_ns = begun_ns[np.searchsorted(begun_ns, end_ns).clip(max=len(waits) - 1)] - end_ns
    return bool(np.median(before_ns) >= np.median(after_ns))


def _shorter_queue_ns(stretch: Stretch, gone_ns: Floats) -> Floats | None:
    """What quicker service saves each request in the queue. None where a queue in order of
    arrival, served by these threads, does not give the waits that were measured."""
    spans, usual_ns = stretch.series.spans, np.median(stretch.dur_ns)
    taken_ns, queue_ns = spans["start_ns"] + spans["queue_ns"], spans["queue_ns"]
    shared_ns = sum(
        (spans["end_ns"][rows][:-1] - taken_ns[rows][1:]).clip(0).sum()
        for rows in groups(stretch.series.tids).values()
    )
    if shared_ns > T.SHARED_THREAD_SHARE * stretch.dur_ns.sum():
        return None
    if np.median(queue_ns) < T.MIN_PART_SHARE * usual_ns:
        return np.zeros(len(spans))
    served_ns, threads = stretch.dur_ns - queue_ns, max(len(stretch.side.tids), 1)
    as_is_ns, quicker_ns = (
        _queue_ns(spans["start_ns"], each_ns, threads)
        for each_ns in (served_ns, served_ns - gone_ns)
    )
    is_faithful = abs(np.median(as_is_ns + served_ns) - usual_ns) < T.REPLAY_SHARE * usual_ns
    return np.minimum(as_is_ns - quicker_ns, queue_ns) if is_faithful else None


def _queue_ns(arrived_ns: Floats, served_ns: Floats, threads: int) -> Floats:
    arrived_ns = arrived_ns - arrived_ns.min()
    free_ns, waits_ns = [0.0] * threads, np.zeros(len(arrived_ns))
    for row in np.argsort(arrived_ns).tolist():
        waits_ns[row] = max(free_ns[0] - arrived_ns[row], 0)
        heapq.heapreplace(free_ns, arrived_ns[row] + waits_ns[row] + served_ns[row])
    return waits_ns
