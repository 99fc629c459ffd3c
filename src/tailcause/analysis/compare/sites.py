"""Where some losses were spent. What the samples do not single out is left empty."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tailcause.analysis.compare import kernels
from tailcause.analysis.compare.contrast import Contrast
from tailcause.analysis.compare.growth import Growth
from tailcause.analysis.compare.losses import Losses
from tailcause.analysis.compare.samples import Focus, Seen, View
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.limits import MAX_MAIN_THREADS, MAX_SAMPLED_SPANS
from tailcause.model import thresholds as T
from tailcause.model.rows import sums
from tailcause.model.sites import PAGE_FAULT, Doing, Place, SiteState, Stack
from tailcause.model.states import OWN_DOING, State
from tailcause.model.tables import Activity, Call, GpuFunction

IN_KERNEL = (Doing.KERNEL_CODE, Doing.PAGE_FAULT)
# Which line these befall is chance.
_BEFALLS: dict[State, SiteState] = {
    State.RUNNABLE: "runnable",
    State.THROTTLED: "runnable",
    State.STOLEN: "runnable",
    State.SOFTIRQ_NET: "kernel",
    State.SOFTIRQ_OTHER: "kernel",
    State.STOPPED: "stopped",
}
_WAITS: dict[State, SiteState] = {
    State.DISK: "disk",
    State.NETWORK: "network",
    State.TIMER: "sleep",
    State.GPU: "gpu",
}
_BY_DOING: dict[Doing, SiteState] = {
    Doing.ON_PIPE: "pipe",
    Doing.ON_SOCKET: "network",
    Doing.ON_ACCEPTED: "network",
    Doing.ON_FILE_LOCK: "lock",
}
_BY_CALL: dict[int, SiteState] = {Call.FUTEX: "lock", Call.GIL: "lock", Call.CHILD: "child"}
_CUDA_CALLS: dict[int, str] = {
    GpuFunction.STREAM_WAIT: "cudaStreamSynchronize",
    GpuFunction.DEVICE_WAIT: "cudaDeviceSynchronize",
    GpuFunction.EVENT_WAIT: "cudaEventSynchronize",
    GpuFunction.COPY: "cudaMemcpy",
    GpuFunction.INIT: "cuInit",
    GpuFunction.COPY_IN: "cudaMemcpyAsync",
    GpuFunction.COPY_OUT: "cudaMemcpyAsync",
    GpuFunction.ASYNC_COPY: "cudaMemcpyAsync",
    GpuFunction.CALLBACK: "cudaLaunchHostFunc",
}


def locate(c: Contrast, losses: Losses, *, is_own_work: bool = False) -> Place | None:
    """The site of the largest state. For `is_own_work`, a wait for the job's other threads is
    followed to what they did."""
    by_state = {state: losses.of(state).ns for state in State}
    if is_own_work:
        by_state[State.QUEUED] = by_state[State.THREAD] = 0
    state = max(by_state, key=by_state.__getitem__)
    tids = tuple(losses.by_holder(state)) if state in (State.HELPER, State.RUNNABLE) else ()
    if not by_state[state] or state in (State.QUEUED, State.UNSEEN, State.HOST):
        return None
    if is_own_work and state == State.RUNNABLE:
        return of(c, Focus((state,), View.HOLDER, tids))
    if state in _BEFALLS:
        return Place(state=_BEFALLS[state])
    if state != State.HELPER:
        return of(c, Focus((state,)))
    if not is_own_work:
        return of(c, Focus((state,), View.WAITER, tids))
    # A runtime's monitor, such as Go's, sleeps in a loop and wakes the threads that do the work.
    if (place := in_helpers(c, tids)).state == "sleep" and by_state[State.RUNNING]:
        sleeps = c.samples(Focus((state,), tids=tids, state=State.TIMER))
        if sleeps.leader(lambda one: one.doing == Doing.SLEEPING_AGAIN):
            return of(c, Focus((State.RUNNING,)))
    return place


def in_helpers(c: Contrast, tids: tuple[int, ...]) -> Place:
    """What they did while the spans waited."""
    focuses = [Focus((State.HELPER,), tids=tids, state=state) for state in OWN_DOING]
    return of(c, max(focuses, key=lambda focus: c.sampled(focus)[0].ns - c.sampled(focus)[1].ns))


def loading(side: SpanSet) -> Focus:
    """What ran while a batch was awaited: in the workers, if there are any. It needs no probes."""
    pids = np.unique(side.scope.job_activities(Activity.STACK, side.window)["pid"]).tolist()
    tasks = filter(None, map(side.scope.task, pids))
    workers = tuple(task.pid for task in tasks if task.parent_pid in side.pids)  # no feeders
    view = View.THREAD if workers else View.WAITER
    return Focus(tuple(State), view, workers[:MAX_MAIN_THREADS], activity=Activity.LOADING)


def in_loader(c: Contrast) -> Place | None:
    return Place(stack=found) if (found := stack(c.stacks(loading(c.slow)))) else None


def of(c: Contrast, focus: Focus) -> Place:
    if c.slow.series.job.is_traced:
        return kernels.traced(c, focus.main_state)
    if focus.main_state == State.GPU and c.slow.is_gpu_timed:
        return Place(state="gpu")  # where the host was meanwhile says nothing of the GPU's work
    seen = c.samples(focus)
    place = _on_cpu(seen) if focus.is_running else _waiting(c, focus, focus.main_state, seen)
    is_followed = focus.state is not None or not focus.is_running
    if focus.view is View.SPENDER and is_followed and _is_native(c, focus):
        focus = focus._replace(view=View.WAITER, state=None)
    return replace(place, stack=stack(c.stacks(focus)))


def _is_native(c: Contrast, focus: Focus) -> bool:
    """Whether a library's own threads spent that time, on behalf of the spans' thread."""
    tids = np.unique(c.sampled(focus)[0].rows["tid"]).tolist()
    has_stacks = any(len(c.scope.activities(tid, Activity.STACK)) for tid in tids)
    return not has_stacks and c.scope.pids_of(tids) <= c.slow.pids


def kernel_work(one: Seen) -> str:
    return PAGE_FAULT if one.doing == Doing.PAGE_FAULT else one.call


def _on_cpu(seen: Growth[Seen]) -> Place:
    if seen.leader(lambda one: one.doing in IN_KERNEL) and (
        (kernel := seen.where(lambda one: one.doing in IN_KERNEL)).ns >= 0.5 * seen.ns
    ):
        call = kernel.leader(kernel_work)
        thing = _object(kernel.where(lambda one: one.call == call))
        return Place(state="kernel", call=call, object=thing)
    library = seen.leader(lambda one: one.library)
    symbol = seen.leader(lambda one: one.library == library and one.function)
    return Place(state="cpu", library=library, symbol=symbol or None)


def _waiting(c: Contrast, focus: Focus, state: State, seen: Growth[Seen]) -> Place:
    rows = c.sampled(focus)[0].rows
    is_followed = (rows["hops"] > 0) & (focus.view is View.WAITER)
    by_call = sums(np.where(is_followed, rows["first_call"], rows["resource"]), rows["dur_ns"])
    # A glance at /proc may have caught the thread between its spans.
    kind = max(by_call, key=by_call.__getitem__, default=0) * c.scope.has_probes
    if state == State.GPU:
        # What was moved there from a wait in disguise was in no call that we saw.
        return Place(state="gpu", call=_CUDA_CALLS.get(kind) if _is_in_call(c) else None)
    if state not in (State.DISK, State.MEMORY) and kind in (Call.FUTEX, Call.GIL):
        return Place(state=_WAITS.get(state, "lock"), call="futex")
    if state == State.NETWORK and c.slow.is_event_loop:  # its clients wake it too
        seen = seen.where(lambda one: one.object and one.doing != Doing.ON_ACCEPTED)
    call = seen.leader(lambda one: one.call)
    function = seen.leader(lambda one: one.function)
    doing = seen.leader(lambda one: _BY_DOING.get(one.doing))
    if state == State.MEMORY:
        found: SiteState | None = "disk" if _object(seen) else "kernel"
    else:
        found = _WAITS.get(state) or doing or _BY_CALL.get(kind)
    return Place(state=found, call=call or function, object=_object(seen), function=function)


def _is_in_call(c: Contrast) -> bool:
    slow, usual = (side.ns for side in c.sampled(Focus((State.GPU,))))
    return slow - usual > T.NOISE_SHARE * c.slow.sum_ns


def _object(seen: Growth[Seen]) -> str | None:
    """Of many files, the deepest folder that holds most."""

    def folders(one: Seen) -> Iterator[str]:
        path = one.object
        while path := path.rpartition("/")[0]:
            yield f"{path}/*"

    if found := seen.leader(lambda one: one.object):
        return found
    grown = seen.by(folders)
    return max((x for x in grown if grown[x] >= 0.5 * seen.ns), key=len, default=None)


@lru_cache(MAX_SAMPLED_SPANS)
def _tails(one: Stack | None) -> list[tuple[str, ...]]:
    """Each of its functions, with the frames that called it."""
    functions = [frame.rpartition(":")[0] for frame in one.frames] if one else []
    return [(name, *one.frames[at + 1 :]) for at, name in enumerate(functions) if one and name]


def stack(stacks: Growth[Stack | None]) -> Stack | None:
    """The deepest that holds most of the growth. A function's lines count together."""
    grown = stacks.by(_tails)
    known_ns = stacks.where(bool).ns
    least_ns = max(0.5 * known_ns, T.NOTABLE_SHARE * stacks.ns)
    best = max((tail for tail, ns in grown.items() if ns >= least_ns), key=len, default=())
    members = {one: x.ns for one, x in stacks.slow.items() if one and best in _tails(one)}
    # One line of the user's may be reached from many places, none of which stands out.
    lone = stacks.by(lambda one: [one.frames[one.own]] if one else [])
    frame = max(lone, key=lone.__getitem__, default=None)
    example = max(members, key=members.__getitem__, default=None)
    cut = len(example.frames) - len(best) if example else 0
    if frame and lone[frame] >= least_ns and (example is None or cut > example.own):
        return Stack((frame,))
    if example is None:
        return None
    lines = stacks.by(lambda one: [one.frames[-len(best)]] if one and one in members else [])
    first = max(lines, key=lines.__getitem__, default=example.frames[cut])
    return replace(example, frames=(first, *best[1:]), own=max(example.own - cut, 0))
