"""Time that passes while the GPU works is not gained."""

import numpy as np

from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.replay.excerpt import Excerpt
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.rows import is_in
from tailcause.model.states import State
from tailcause.model.tables import KERNEL_PHASES, Activity, Mask


def is_idle_in_rows(spans: SpanSet) -> bool:
    """Whether every row that is not the GPU's is time in which no GPU of the job's worked."""
    if spans.is_gpu_timed or spans.series.job.is_traced:
        return True
    return not (spans.scope.gpus or (spans.rows["state"] == State.GPU).any())


def is_idle_while_loading(spans: SpanSet) -> bool:
    """With no events of its own, we know that only where the wait for a batch comes right after
    a wait for the GPU."""
    waits, loading = spans.in_state(State.GPU), spans.activities(Activity.LOADING)
    if not len(loading) or len(np.unique(waits["span"])) < T.DOMINANT_SHARE * len(spans.sample):
        return False
    start_ns, end_ns = Window.of(loading).intervals()
    ended_ns, begun_ns = np.sort(waits["end_ns"]), np.sort(waits["start_ns"])
    before_ns = start_ns - ended_ns[(np.searchsorted(ended_ns, start_ns, "right") - 1).clip(0)]
    after_ns = begun_ns[np.searchsorted(begun_ns, end_ns).clip(max=len(waits) - 1)] - end_ns
    return bool(np.median(before_ns) < np.median(after_ns))


def may_hide(excerpt: Excerpt) -> Mask:
    """The rows in which the GPU waited for launches. A host that gains a lead makes those while
    the GPU still works on the step before, unless it waits for the GPU in between."""
    rows = excerpt.rows
    is_idle = ~is_in(rows["state"], (State.GPU, State.UNSEEN))
    return np.asarray(is_idle & is_in(rows["phase"], KERNEL_PHASES))
