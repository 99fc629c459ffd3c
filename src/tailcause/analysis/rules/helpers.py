"""The job waited for another thread, and nothing held that one up."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tailcause.analysis import holders, sites
from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order, unknown
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.analysis.sampled import Focus
from tailcause.analysis.waits import Role, child_of_spans, is_loader, is_new_child, role
from tailcause.model.causes import CauseName
from tailcause.model.states import State
from tailcause.model.tables import Activity, Call
from tailcause.model.verdicts import Basis, Fact, Suspect

_VERDICTS: dict[Role, tuple[CauseName, Basis, str]] = {
    Role.OUTSIDER: ("peer", Basis.MEASURED, "process_wait"),
    Role.NEW_CHILD: ("application", Basis.MEASURED, "child_wait"),
    Role.WORKER: ("input_pipeline", Basis.MEASURED, "worker_wait"),
    Role.LOCK_HOLDER: ("lock_contention", Basis.MEASURED, "lock_wait"),
    Role.PRODUCER: ("input_pipeline", Basis.MEASURED, "producer_wait"),
    Role.DELEGATE: ("application", Basis.MEASURED, "thread_wait"),
}


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    waited_ns, by_role = lost.by_holder(State.HELPER), defaultdict[Role, dict[int, float]](dict)
    main = lost.main_holders(State.HELPER)
    for task in filter(None, map(c.scope.task, waited_ns)):
        if task.tid in main or is_new_child(c, task):
            by_role[role(c, task)][task.tid] = waited_ns[task.tid]
    not_loaders = [
        tid for kind in (Role.GIL_HOLDER, Role.OUTSIDER) for tid in by_role.get(kind, ())
    ]
    yield from _in_loader(c, lost.without(lost.held(State.HELPER, *not_loaders)))
    yield from _for_gil(c, lost, by_role.pop(Role.GIL_HOLDER, {}))
    for kind, amounts in by_role.items():
        by_child = {
            tid: child_of_spans(c, tid) if kind == Role.NEW_CHILD else tid for tid in amounts
        }
        totals = Counter[int]()
        for tid, ns in amounts.items():
            totals.update({by_child[tid]: ns})
        for who, keys in c.suspects(totals):
            tids = [tid for tid in amounts if by_child[tid] in keys]
            yield _claim(c, kind, who, lost.held(State.HELPER, *tids))
    yield unknown(lost.of(State.HELPER), Fact("several_threads"))
    # A loader with more to do also keeps the trainer from a core that they share.
    tasks = filter(None, map(c.scope.task, lost.main_holders(State.RUNNABLE)))
    held = lost.held(State.RUNNABLE, *(task.tid for task in tasks if is_loader(c, task)))
    yield Claim("input_pipeline", held, Basis.MEASURED, [Fact("worker_cpu")], order=Order.SPECIFIC)
    yield from _starting(c, lost)


def _for_gil(c: Comparison, lost: Losses, wakers: dict[int, float]) -> Iterator[Claim]:
    waits, asleep = lost.held(State.HELPER, *wakers), c.slow.in_state(State.ASLEEP)
    if asleep["dur_ns"] @ (asleep["what"] == Call.GIL) > T.MOST_SHARE * asleep["dur_ns"].sum():
        waits = waits.plus(lost.of(State.ASLEEP))
    if waits and (claim := holders.for_gil(c, waits, c.suspect(wakers) if wakers else None)):
        yield claim


def _starting(c: Comparison, lost: Losses) -> Iterator[Claim]:
    """The CPU that a stream of short-lived children takes is a cost of starting them."""
    tasks = filter(None, map(c.scope.task, lost.by_holder(State.RUNNABLE)))
    children = [task for task in tasks if is_new_child(c, task)]
    count = len({task.pid for task in children})
    if count >= max(T.MIN_SPANS, T.MIN_EVIDENCE_SHARE * len(c.slow.spans)):
        held = lost.held(State.RUNNABLE, *(task.tid for task in children))
        facts, place = [Fact("children_cpu", count=count)], sites.of(c, Focus((State.RUNNING,)))
        yield Claim("application", held, Basis.MEASURED, facts, order=Order.SPECIFIC, place=place)


def _claim(c: Comparison, kind: Role, who: Suspect, waits: Losses) -> Claim:
    cause, basis, key = _VERDICTS[kind]
    claim = Claim(cause, waits, basis, [Fact(key, who=who)])
    claim = replace(claim, suspect=who if kind == Role.OUTSIDER else None)
    is_their_work = cause == "input_pipeline" or kind == Role.DELEGATE
    if is_their_work or waits.ns < T.MIN_PART_SHARE * c.lost_ns:
        return claim
    return holders.located(c, claim, kind, who)


def _in_loader(c: Comparison, lost: Losses) -> Iterator[Claim]:
    """A hook saw when the step was fetching its batch."""
    loading = lost.during(c, Activity.LOADING)
    work, facts = loading.of(State.RUNNING, State.TIMER, State.HELPER), [Fact("loading")]
    is_helpers = work.of(State.HELPER).ns >= T.MIN_EVIDENCE_SHARE * work.ns
    if is_helpers and (who := c.suspect(work.by_holder(State.HELPER))):
        facts.append(Fact("loader", who=who))
    yield Claim("input_pipeline", work, Basis.CONFIRMED, facts, order=Order.SPECIFIC)
    waits, facts = loading.of(State.ASLEEP, State.THREAD), [Fact("loading"), Fact("loader_unseen")]
    yield Claim("input_pipeline", waits, Basis.INFERRED, facts, order=Order.COINCIDENT)
