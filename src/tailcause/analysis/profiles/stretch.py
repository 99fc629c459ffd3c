"""A run of consecutive spans that is like the whole, with each one's time split into parts."""

from functools import cached_property

import numpy as np

from tailcause.analysis import gpu_phases
from tailcause.analysis import thresholds as T
from tailcause.analysis.job import Job
from tailcause.analysis.series import Series, detailed
from tailcause.analysis.side import Side
from tailcause.analysis.window import Window
from tailcause.model.states import OWN_DOING, State
from tailcause.model.tables import (
    Activity,
    Call,
    Floats,
    Ints,
    Mask,
    SpanSource,
    Table,
    is_in,
    lengths_ns,
)

LOADER = "input_pipeline"
_BY_STATE = {
    State.RUNNING: "cpu",
    State.IMPORT: "cold_start",
    State.GC: "python_gc",
    State.GPU: "gpu",
    State.DISK: "disk",
    State.NETWORK: "network",
    State.SOFTIRQ_NET: "network",
    State.TIMER: "sleep",
    State.RUNNABLE: "cpu_contention",
    State.SOFTIRQ_OTHER: "cpu_contention",
    State.THROTTLED: "cpu_throttling",
    State.STOLEN: "cpu_steal",
    State.MEMORY: "memory_pressure",
    State.STOPPED: "paused",
    State.QUEUED: "queueing",
}
PARTS = [*dict.fromkeys(_BY_STATE.values()), LOADER, "lock_contention", "peer", "unknown"]
_NUMBERS = np.array([PARTS.index(_BY_STATE.get(state, "unknown")) for state in State])


def representative(job: Job, spans: Table) -> Ints | slice:
    """The one whose median is nearest to that of all."""
    is_kept, p50_ns = detailed(job, spans), np.median(lengths_ns(spans), overwrite_input=True)
    if is_kept.all() or is_kept.sum() < T.MIN_SPANS:
        return _nearest(spans, p50_ns)
    return np.flatnonzero(is_kept)[_nearest(spans.compress(is_kept), p50_ns)]


def _nearest(spans: Table, p50_ns: float) -> slice:
    dur_ns, end_ns = lengths_ns(spans), spans["end_ns"]
    by_time = int((end_ns[-1] - end_ns[0]) // T.MAX_BLOCK_NS)
    count = min(max(len(spans) // T.STRETCH_SPANS, by_time), len(spans) // T.MIN_SPANS)
    if count < 2:
        return slice(None)
    width = len(spans) // count
    medians_ns = np.median(dur_ns[: width * count].reshape(count, width), 1, overwrite_input=True)
    first = int(np.abs(medians_ns - p50_ns).argmin()) * width
    return slice(first, first + width)


class Stretch:
    def __init__(self, series: Series) -> None:
        (self.side,) = Side.of((series, np.ones(len(series))))
        self.series = series[self.side.sampled]
        self.dur_ns = lengths_ns(self.series.spans).astype(float)
        if self.side.is_gpu_timed:
            is_usual = self.middle(float(np.median(self.dur_ns)))
            gpu_phases.settle_launches(self.side, is_usual.astype(float))

    @cached_property
    def loading(self) -> Window | None:
        rows = self.side.activities(Activity.LOADING)
        return Window.of(rows) if len(rows) else None

    @cached_property
    def labels(self) -> Ints:
        """For each piece, the number of its part, were it not for a loader's hook."""
        side, pieces = self.side, self.side.pieces
        found = _NUMBERS[pieces["state"]]
        is_their_doing = (pieces["hops"] > 0) & is_in(pieces["state"], OWN_DOING)
        is_for_gil = np.where(pieces["hops"] > 0, pieces["first_call"], pieces["what"]) == Call.GIL
        found[is_for_gil & (is_their_doing | (pieces["state"] == State.ASLEEP))] = PARTS.index(
            "lock_contention"
        )
        tasks = list(filter(None, map(side.scope.task, np.unique(pieces["tid"]).tolist())))
        outside = [task.tid for task in tasks if task.pid not in side.scope.own_pids]
        found[is_their_doing & is_in(pieces["tid"], outside)] = PARTS.index("peer")
        # With no hook to say so, an older child that a step waits for is taken for its loader.
        if not (side.series.is_requests or side.spans["source"][0] == SpanSource.STEP_HOOK):
            children = (t for t in tasks if t.parent_pid in side.pids and t.pid not in side.pids)
            workers = [t.tid for t in children if t.started_ns < side.window.start_ns]
            found[is_in(pieces["tid"], workers) & (self.loading is None)] = PARTS.index(LOADER)
        return np.asarray(found)

    @cached_property
    def by_part_ns(self) -> Floats:
        """A row for each span, and a column for each of PARTS."""
        pieces, size = self.side.pieces, len(self.series) * len(PARTS)
        loading = np.zeros(len(pieces)) if self.loading is None else self.loading.shares(pieces)
        if self.side.is_gpu_timed:  # a batch that comes while the GPU is busy holds nothing up
            loading *= pieces["state"] != State.GPU
        row = pieces["span"].astype(int) * len(PARTS)
        found = np.bincount(row + self.labels, pieces["dur_ns"] * (1 - loading), size)
        found += np.bincount(row + PARTS.index(LOADER), pieces["dur_ns"] * loading, size)
        found = found.reshape(-1, len(PARTS))
        return np.asarray(found * (self.dur_ns / np.maximum(found.sum(axis=1), 1))[:, None])

    def middle(self, p50_ns: float) -> Mask:
        off_ns = np.abs(self.dur_ns - p50_ns)
        return np.asarray(off_ns <= np.quantile(off_ns, T.MIDDLE_SHARE))

    def typical_ns(self, p50_ns: float) -> dict[str, float]:
        """Empty if only the durations are known."""
        found = self.by_part_ns[self.middle(p50_ns)].sum(axis=0)
        if found[:-1].sum() < T.MIN_PART_SHARE * found.sum() or not found.any():
            return {}
        return dict(zip(PARTS, (found * p50_ns / found.sum()).tolist(), strict=True))
