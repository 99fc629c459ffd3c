"""What a server would run out of first, by how busy each of its parts was."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tailcause.analysis.breakdown.span_sources import around
from tailcause.analysis.compare import sites
from tailcause.analysis.compare.growth import Amount, Growth
from tailcause.analysis.compare.scope import Scope
from tailcause.analysis.limits import MAX_MAIN_THREADS, MAX_THREADS
from tailcause.analysis.window import Window, time_until_ns
from tailcause.model import thresholds as T
from tailcause.model.notes import Task
from tailcause.model.rows import is_in, lengths_ns, split, sums
from tailcause.model.sites import STACK, Place, Stack
from tailcause.model.states import ON_CPU, State
from tailcause.model.tables import MS, Activity, Call, Table
from tailcause.model.verdicts import Fact

_WORKING = (*ON_CPU, State.GC, State.IMPORT)
_AWAITING = re.compile(r"\w+ \((tasks|locks|queues|selectors|runners|streams|_asyncio)\.py")
_BLOCKED = (State.DISK, State.GPU, State.TIMER)  # outside its poll, these hold up a whole loop


@dataclass(frozen=True)
class Bottleneck:
    """`what` names it, and `tids` are the threads whose work fills it."""

    what: Fact
    utilisation: float
    tids: tuple[int, ...]
    is_cpus: bool = False
    workers: int = 0  # where more of them would widen it
    cpus_times: float = 0  # how often their work fits into the CPUs that they are allowed


def of(scope: Scope, window: Window, requests: Table) -> Bottleneck | None:
    """`requests` are all the server's, in the order of their ends."""
    requests = window.touching(around(requests, window.start_ns, window.end_ns))
    tasks = filter(None, map(scope.task, scope.threads(scope.own_pids)[:MAX_THREADS]))
    ran = {task: _share(scope.timeline(task.tid), window, *_WORKING) for task in tasks}
    if not (len(requests) and any(ran.values())):
        return None
    found = [
        cpus := _cpus(scope, ran),
        *_workers(scope, window, requests, ran),
        *_lone(requests, ran),
        *_gil(scope, window, requests, ran),
    ]
    # A thread on a CPU of its own fills both, and more threads would not help.
    most = max(found, key=lambda one: one.utilisation * (1 + T.NOISE_SHARE * one.is_cpus))
    return replace(most, cpus_times=1 / cpus.utilisation)


def _share(rows: Table, window: Window, *states: State) -> float:
    return window.total(rows.compress(is_in(rows["state"], states)), "dur_ns") / window.length_ns


def _cpus(scope: Scope, ran: dict[Task, float]) -> Bottleneck:
    tids = tuple(task.tid for task in sorted(ran, key=lambda task: -ran[task])[:MAX_MAIN_THREADS])
    allowed = max(int(scope.samples(tid)["cpus"].max(initial=0)) for tid in tids)
    used = scope.time_in(State.RUNNING, tids)
    by_cpu = sums(used["what"], used["dur_ns"]).values()
    # Workers may each be bound to a CPU of their own.
    count = max(allowed or scope.host_cpus, sum(ns > T.MINOR_SHARE * max(by_cpu) for ns in by_cpu))
    return Bottleneck(Fact("its_cpus", count=count), sum(ran.values()) / count, tids, is_cpus=True)


def _workers(
    scope: Scope, window: Window, requests: Table, ran: dict[Task, float]
) -> Iterator[Bottleneck]:
    """The main threads of the processes that serve: event loops, or one request at a time."""
    by_pid, shares = split(requests, "pid"), {}
    for task in (task for task in ran if task.tid == task.pid and task.pid in by_pid):
        own, rows = by_pid[task.pid], scope.timeline(task.tid)
        taken_ns = np.minimum(own["start_ns"] + own["queue_ns"], own["end_ns"])
        serving = Window(taken_ns, own["end_ns"])
        in_turn = (own["end_ns"] - taken_ns).sum() < (1 + T.NOISE_SHARE) * serving.length_ns
        is_here = np.mean(own["tid"] == task.inner_tid) > 0.5
        shares[task.tid] = ran[task]
        if is_here and in_turn and own["queue_ns"].sum() > T.NOISE_SHARE * lengths_ns(own).sum():
            busy_ns = window.overlap_ns(*serving.intervals()).sum()
            shares[task.tid] = max(ran[task], busy_ns / window.length_ns)
        elif is_here:
            shares[task.tid] += _share(rows.compress(rows["what"] != Call.POLL), window, *_BLOCKED)
    if shares:
        what = Fact("its_workers" if len(shares) > 1 else "its_main_thread", count=len(shares))
        used = float(np.mean(list(shares.values())))
        yield Bottleneck(what, used, tuple(shares), workers=len(shares))


def _gil(
    scope: Scope, window: Window, requests: Table, ran: dict[Task, float]
) -> Iterator[Bottleneck]:
    """Threads that take turns wait for about the share of their work that the process is busy."""
    pids = set(requests["pid"].tolist())
    own = [task for task in ran if task.pid in pids]
    rows = (x.compress(x["what"] == Call.GIL) for x in map(scope.timeline, (t.tid for t in own)))
    waited = sum(_share(x, window, State.THREAD, State.ASLEEP) for x in rows) / max(len(pids), 1)
    if waited > T.NOTABLE_SHARE * (busy := sum(ran[task] for task in own) / max(len(pids), 1)) ** 2:
        tids = tuple(task.tid for task in sorted(own, key=lambda x: -ran[x])[:MAX_MAIN_THREADS])
        yield Bottleneck(Fact("its_gil", count=len(pids)), busy, tids, workers=len(pids))


def _lone(requests: Table, ran: dict[Task, float]) -> Iterator[Bottleneck]:
    """A thread that does nearly all the work of its kind, such as a model's or an engine's."""
    kinds, serving = defaultdict[tuple[str, str], list[Task]](list), set(requests["pid"].tolist())
    for task in (task for task in ran if task.tid != task.pid or task.pid not in serving):
        kinds[task.process_comm, task.comm].append(task)
    for tasks in kinds.values():
        task = max(tasks, key=ran.__getitem__)
        if ran[task] > (1 - T.MINOR_SHARE) * sum(ran[one] for one in tasks):
            yield Bottleneck(Fact("its_thread", thread=task), ran[task], (task.tid,))


def busiest(scope: Scope, window: Window, tids: tuple[int, ...]) -> tuple[Place | None, float]:
    """Where those threads ran most, and the share of their running that it has."""
    counts = Counter[Stack | None]()
    for tid in tids:
        rows, timeline = window.touching(scope.activities(tid, Activity.STACK)), scope.timeline(tid)
        # An idle loop's stack is what its requests await.
        is_idle = (timeline["what"] == Call.POLL) | (timeline["what"] == Call.FUTEX)
        busy = timeline.compress(is_in(timeline["state"], _WORKING) | ~is_idle)
        edges_ns = time_until_ns(busy, np.array([rows["end_ns"] - MS, rows["end_ns"]]))
        for number, share in sums(rows["value"], np.diff(edges_ns, axis=0)[0] / MS).items():
            label = scope.labels.get((STACK, number))
            one = Stack.of(label) if label and label.text else None
            if not (one and _AWAITING.match(one.frames[0])):  # short waits share a slice
                counts.update({one: share})
    stack = sites.stack(Growth({one: Amount(n, n) for one, n in counts.items()}, {}))
    # Where the server was started says nothing.
    if stack is None or (frame := stack.frames[stack.own]).startswith("<module>"):
        return None, 0
    share = sum(n for one, n in counts.items() if one and frame in one.frames) / counts.total()
    return Place(state="cpu", stack=stack, is_public=scope.has_sites), share
