"""The job waited for another thread or process, and nothing held that one up."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tailcause.analysis.compare import (
    Claim,
    Contrast,
    Focus,
    Losses,
    Order,
    View,
    roles,
    sites,
    unknown,
)
from tailcause.analysis.compare.roles import Role
from tailcause.analysis.limits import MAX_THREADS
from tailcause.model import thresholds as T
from tailcause.model.causes import CauseName
from tailcause.model.notes import Task
from tailcause.model.sites import GIL, Place
from tailcause.model.states import State
from tailcause.model.tables import Activity, Call
from tailcause.model.verdicts import Basis, Fact, Suspect

_VERDICTS: dict[Role, tuple[CauseName, str]] = {
    Role.OUTSIDER: ("peer", "process_wait"),
    Role.NEW_CHILD: ("application", "child_wait"),
    Role.WORKER: ("input_pipeline", "worker_wait"),
    Role.LOCK_HOLDER: ("lock_contention", "lock_wait"),
    Role.PRODUCER: ("input_pipeline", "producer_wait"),
    Role.DELEGATE: ("application", "thread_wait"),
}


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    by_role, main = defaultdict[Role, list[Task]](list), lost.main_holders(c, State.HELPER)
    for task in lost.holders(c, State.HELPER):
        if task in main or roles.is_new_child(c, task):
            by_role[roles.role(c, task)].append(task)
    not_loaders = lost.held_by(State.HELPER, by_role[Role.GIL_HOLDER] + by_role[Role.OUTSIDER])
    yield from _in_loader(c, lost.during(Activity.LOADING).without(not_loaders))
    yield from _for_gil(c, lost, lost.held_by(State.HELPER, by_role.pop(Role.GIL_HOLDER)))
    for role, tasks in by_role.items():
        yield from _for_helpers(c, role, lost.held_by(State.HELPER, tasks))
    yield unknown(lost.of(State.HELPER), Fact("several_threads"))
    # A loader with more to do also keeps the trainer from a core that they share.
    loaders = [task for task in lost.main_holders(c, State.RUNNABLE) if roles.is_loader(c, task)]
    held = lost.held_by(State.RUNNABLE, loaders)
    yield Claim("input_pipeline", held, Basis.MEASURED, [Fact("worker_cpu")], Order.SPECIFIC)
    # The CPU that a stream of short-lived children takes is a cost of starting them.
    children = [task for task in lost.holders(c, State.RUNNABLE) if roles.is_new_child(c, task)]
    count = len({task.pid for task in children})
    if count >= max(T.MIN_SPANS, T.MINOR_SHARE * len(c.slow.spans)):
        facts, place = [Fact("children_cpu", count=count)], sites.of(c, Focus((State.RUNNING,)))
        held = lost.held_by(State.RUNNABLE, children)
        yield Claim("application", held, Basis.MEASURED, facts, Order.SPECIFIC, place=place)


def _in_loader(c: Contrast, loading: Losses) -> Iterator[Claim]:
    """A hook or a profiler saw when the step was fetching its batch."""
    work, facts = loading.of(State.RUNNING, State.TIMER, State.HELPER), [Fact("loading")]
    is_helpers = work.of(State.HELPER).ns >= T.MINOR_SHARE * work.ns
    if is_helpers and (who := c.suspect(work.by_holder(State.HELPER))):
        facts.append(Fact("loader", who=who))
    yield Claim("input_pipeline", work, Basis.CONFIRMED, facts, Order.SPECIFIC)
    fact = Fact("starved" if c.slow.series.job.is_traced else "loading")
    yield Claim("input_pipeline", loading.of(State.HOST), Basis.MEASURED, [fact])
    if waits := loading.of(State.ASLEEP, State.THREAD):
        facts, place = [Fact("loading"), Fact("loader_unseen")], sites.in_loader(c)
        yield Claim("input_pipeline", waits, Basis.INFERRED, facts, Order.COINCIDENT, place=place)


def _for_helpers(c: Contrast, role: Role, waits: Losses) -> Iterator[Claim]:
    waited_ns, totals_ns = waits.by_holder(State.HELPER), Counter[int]()
    named = {x: roles.child_of_spans(c, x) if role == Role.NEW_CHILD else x for x in waited_ns}
    for tid, ns in waited_ns.items():
        totals_ns.update({named[tid]: ns})
    for who, keys in c.suspects(totals_ns):
        tids, (cause, key) = tuple(x for x in named if named[x] in keys), _VERDICTS[role]
        claim = Claim(cause, waits.held(State.HELPER, *tids), Basis.MEASURED, [Fact(key, who=who)])
        claim = replace(claim, suspect=who if role == Role.OUTSIDER else None)
        is_their_work = role in (Role.WORKER, Role.PRODUCER, Role.DELEGATE)
        if is_their_work or claim.losses.ns < T.NOISE_SHARE * c.lost_ns:
            yield claim
            continue
        place, name = sites.of(c, Focus((State.HELPER,), View.WAITER, tids)), who.task.process_comm
        if role == Role.LOCK_HOLDER:
            held = sites.in_helpers(c, tids)
            claim = _with_holder(claim, who.task, held, "try_unlocked")
            if held.state == "cpu" and who.task.tid in roles.serving(c):
                claim = replace(claim, order=Order.BACKLOG)
        elif role == Role.NEW_CHILD:
            place = Place(state="child", call=place.call, object=name, stack=place.stack)
        elif place.state == "pipe" and not place.object:
            place = replace(place, object=name)
        yield replace(claim, place=place)


def _for_gil(c: Contrast, lost: Losses, waits: Losses) -> Iterator[Claim]:
    """Whoever passes the GIL on may have had it only for a moment, after the one that ran. A
    thread that finds it free as its timeout ends has no waker at all."""
    wakers = waits.by_holder(State.HELPER)
    unwoken = c.grown_share("resource", Call.GIL)[State.ASLEEP]
    if not (waits := waits.plus(lost.of(State.ASLEEP).times(unwoken))):
        return
    who = c.suspect(wakers)
    serving = roles.serving(c)
    threads = c.scope.threads([who.task.pid] if who else c.slow.pids)
    others = [tid for tid in threads if tid not in c.slow.tids and tid not in serving]
    ran_ns = {tid: c.growth_in([tid])[State.RUNNING] for tid in others[:MAX_THREADS]}
    busiest = max(ran_ns, key=ran_ns.__getitem__, default=0)
    if ran_ns.get(busiest, 0) >= 0.5 * waits.ns and (task := c.scope.task(busiest)):
        who = Suspect(task, waits.ns, 1)
        held = sites.of(c, Focus((State.HELPER, State.ASLEEP), View.THREAD, (busiest,)))
    elif who:
        held = sites.in_helpers(c, tuple(wakers))
    else:
        return
    # Any line needs it, so the one to change is the holder's.
    place = replace(held, state="lock", call="futex", object=GIL, function=None)
    order = Order.BACKLOG if who.task.tid in serving else Order.DIRECT
    claim = Claim("lock_contention", waits, Basis.CONFIRMED, [Fact("gil_wait", who=who)], order)
    yield _with_holder(replace(claim, place=place), who.task, held, "try_other_process")


def _with_holder(claim: Claim, holder: Task, held: Place, advice: str) -> Claim:
    if held.frame is None:
        return claim
    thread = (held.stack and held.stack.thread) or holder.comm
    facts = [*claim.facts, Fact("holder_ran", thread=thread, frame=held.frame)]
    return replace(claim, facts=facts, advice=Fact(advice, frame=held.frame))
