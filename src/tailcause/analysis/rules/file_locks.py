"""The job blocked on a file's lock, or slept between tries for it."""

from collections.abc import Iterator

from tailcause.analysis.compare import Claim, Contrast, Focus, Losses, Order, View, sites
from tailcause.analysis.compare.samples import Seen
from tailcause.model import thresholds as T
from tailcause.model.sites import Doing, Place
from tailcause.model.states import State
from tailcause.model.verdicts import Basis, Fact

_WAITS = (State.TIMER, State.THREAD, State.ASLEEP, State.HELPER)


def _is_on_lock(one: Seen) -> bool:
    return one.doing == Doing.ON_FILE_LOCK


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    waits = lost.of(*_WAITS)
    if waits.ns < T.NOISE_SHARE * c.lost_ns:
        return
    # A loader's worker may be the one that waits for it.
    for focus in (Focus(_WAITS, View.WAITER), Focus((State.HELPER,), state=State.TIMER)):
        locked = c.samples(focus).where(_is_on_lock)
        if locked.ns < T.NOISE_SHARE * waits.ns:
            continue
        place = Place(
            state="lock",
            call=locked.leader(lambda one: one.call),
            object=locked.leader(lambda one: one.object),
            stack=sites.stack(c.stacks(focus)),
        )
        # The job's other sleeps are not for the lock.
        retries = c.samples(focus._replace(states=focus.states[:1])).where(_is_on_lock)
        sleeps = waits.of(State.TIMER)
        waits = waits.plus(sleeps.times(min(retries.ns / max(sleeps.ns, 1), 1) or T.TINY))
        facts = [Fact("file_lock_wait")]
        if who := c.suspect(locked.by(lambda one: [one.who])):
            facts.append(Fact("lock_holder", who=who))
        yield Claim(
            "lock_contention",
            waits,
            Basis.CONFIRMED if who else Basis.MEASURED,
            facts,
            Order.SPECIFIC,
            most_ns=locked.ns,
            suspect=who if who and who.task.pid not in c.slow.pids else None,
            advice=Fact("try_own_lock", what=place.object or Fact("that_file")),
            place=place,
        )
        return
