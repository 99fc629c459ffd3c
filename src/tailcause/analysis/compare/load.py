"""A server as a resource: how often requests came, what each took, and whom a delay held up."""

import numpy as np

from tailcause.analysis.breakdown import span_sources
from tailcause.analysis.compare.contrast import Contrast
from tailcause.analysis.compare.losses import Losses
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.compare.usage import SLICE_NS
from tailcause.analysis.limits import MAX_THREADS
from tailcause.analysis.window import Window, time_until_ns
from tailcause.model import thresholds as T
from tailcause.model.rows import is_in, lengths_ns, split, sums
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import BIN_NS, SECOND, Activity, Table
from tailcause.model.verdicts import Fact


def held_up_ns(c: Contrast, backlog: Losses, delay: Losses) -> float:
    """The most of a backlog that some delay explains. No request waited longer for it than it had
    held the server, from when that backlog formed until the request ended."""
    rows, spans = c.slow.rows, c.slow.sample.spans
    held = rows.compress(is_in(rows["state"], {wait.state for wait in delay}))
    if held["dur_ns"].sum() < delay.ns:  # a counter showed it, and not the rows' own states
        held = rows.compress(rows["state"] != State.QUEUED)
    formed_ns = c.slow.window.intervals()[0]
    formed_ns = formed_ns[np.searchsorted(formed_ns, spans["start_ns"], "right") - 1]
    # Time in which several requests were held counts once.
    before_ns, after_ns = time_until_ns(held, np.array([formed_ns, spans["end_ns"]]), 1)
    ahead_ns = (after_ns - before_ns) * min(delay.ns / max(held["dur_ns"].sum(), 1), 1)
    waits = rows.compress(is_in(rows["state"], {wait.state for wait in backlog}))
    waited_ns = np.bincount(waits["span"], waits["dur_ns"], len(spans))
    waited_ns = waited_ns * backlog.ns / max(waited_ns.sum(), 1)
    return float(np.minimum(waited_ns, ahead_ns * c.slow.sample_weights).sum())


def queued_behind_ns(side: SpanSet, state: State) -> float:
    """How much of its spans' queues their threads' time in that state explains. Between two
    requests it is in no span's rows, but holds up all that come until the backlog is gone."""
    spans, queued = side.sample.spans, side.in_state(State.QUEUED)
    if not len(queued) or not len(held := side.scope.time_in(state, side.tids)):
        return 0
    formed_ns = Window.of(_beside(side)).intervals()[0]
    formed_ns = formed_ns[(np.searchsorted(formed_ns, spans["start_ns"], "right") - 1).clip(0)]
    edges_ns = np.array([formed_ns, spans["start_ns"] + spans["queue_ns"]])
    ahead_ns = np.diff(time_until_ns(held, edges_ns, 1), axis=0)[0] * side.sample_weights
    waited_ns = np.bincount(queued["span"], queued["dur_ns"], len(spans))
    return float(np.minimum(waited_ns, ahead_ns).sum())


def _nearby(side: SpanSet) -> Table:
    """The requests of about that time, whole and of any name, where they are known as such."""
    if not side.series.is_requests:
        return side.nearby
    return span_sources.around(side.series.job.requests, side.window.start_ns, side.window.end_ns)


def _beside(side: SpanSet) -> Table:
    """Those that were in flight beside its spans."""
    return found if len(found := side.window.touching(_nearby(side))) else side.spans


def has_company(side: SpanSet) -> bool:
    # A step may begin at the very instant at which the one before it ends.
    ended = side.window.padded(-1, 1).count(side.nearby["end_ns"])
    return bool(side.tids) and (side.overlaps or side.series.is_requests or ended > len(side.spans))


def shares_threads(side: SpanSet) -> bool:
    """Whether requests overlap on a thread, and so each may see its work for the others."""
    spans = _beside(side)
    busy_ns = sum(Window.of(own).length_ns for own in split(spans, "tid").values())
    return bool(lengths_ns(spans).sum() > (1 + T.NOISE_SHARE) * busy_ns)


def cpu_each_ns(side: SpanSet) -> float:
    """The whole job's, as a request's work may be done in any of its threads and processes."""
    # A slice's time is spread evenly over it, so the spans' own edges would cut some off.
    window = Window.of(_beside(side)).padded(SLICE_NS, SLICE_NS)
    timelines = map(side.scope.timeline, side.scope.threads(side.scope.own_pids)[:MAX_THREADS])
    ran_ns = sum(window.total(x.compress(x["state"] == State.RUNNING), "dur_ns") for x in timelines)
    return ran_ns / max(window.shares(_nearby(side)).sum(), 1)


def surge(c: Contrast) -> Fact | None:
    """Says so if requests, of this name or of all, both came faster and overlapped more."""
    slow, usual = c.sides
    found = _surge(slow.spans, slow.nearby, usual.spans, usual.nearby)
    if found or not slow.series.is_requests:
        return found
    return _surge(_beside(slow), _nearby(slow), _beside(usual), _nearby(usual))


def _surge(slow: Table, came: Table, usual: Table, usually_came: Table) -> Fact | None:
    """Takes each side's requests, and all that came at about its time."""
    in_flight, usual_in_flight = (
        lengths_ns(spans).sum() / Window.of(spans).length_ns for spans in (slow, usual)
    )
    starts_ns = np.sort(usually_came["start_ns"])
    if in_flight < T.RISE_TIMES * usual_in_flight or len(starts_ns) < 2:
        return None
    at = np.searchsorted(starts_ns, usual["start_ns"]).clip(0, len(starts_ns) - 2)
    usual_rate = SECOND / max(float(np.diff(starts_ns)[at].mean()), 1)
    # Over the stretches in which requests were slow: between bursts the rate falls back.
    window = Window.of(slow).padded(BIN_NS, BIN_NS)
    count, expected = window.count(np.sort(came["start_ns"])), usual_rate * window.length_s
    # A busy server is overloaded by a small rise, which then must be all the surer.
    sigmas = T.CHANCE_SIGMAS if count >= T.RISE_TIMES * expected else T.MIN_REPEATS
    if count < expected + max(T.NOTABLE_SHARE * expected, sigmas * np.sqrt(expected)):
        return None
    # And over the whole incident, as within it they are slowest where chance brought them together.
    first_ns, last_ns = slow["start_ns"].min(), slow["start_ns"].max()
    in_all = ((came["start_ns"] >= first_ns) & (came["start_ns"] <= last_ns)).sum()
    return Fact(
        "surge",
        rate=max(count / window.length_s, _rate_while_growing(slow, came)),
        usual_rate=usual_rate,
        overall_times=in_all * SECOND / max(last_ns - first_ns, 1) / usual_rate,
        in_flight=in_flight,
        usual_in_flight=usual_in_flight,
    )


def _rate_while_growing(slow: Table, came: Table) -> float:
    """Until the longest wait began. After that the queue drains, at the usual rate of arrivals."""
    first_ns, peak_ns = slow["start_ns"].min(), slow["start_ns"][lengths_ns(slow).argmax()]
    count = ((came["start_ns"] > first_ns) & (came["start_ns"] <= peak_ns)).sum()
    return float(count * SECOND / max(peak_ns - first_ns, BIN_NS)) if count >= T.MIN_SPANS else 0


def blocker(c: Contrast) -> Fact | None:
    """Says so if requests of another route kept the thread to themselves while these waited."""
    if not c.slow.series.is_requests:
        return None
    near, window = _beside(c.slow), c.slow.window
    others = near.compress(
        (near["name"] != c.slow.spans["name"][0])
        & is_in(near["tid"], np.unique(c.slow.spans["tid"]))
    )
    others = others.compress(others["source"] == c.slow.spans["source"][0])
    taken_ns, events_ns = others["start_ns"] + others["queue_ns"], np.sort(near["end_ns"])
    first, last = np.searchsorted(events_ns, [taken_ns + BIN_NS, others["end_ns"] - BIN_NS])
    held_ns = sums(others["name"], window.overlap_ns(taken_ns, others["end_ns"]) * (last <= first))
    name = max(held_ns, key=held_ns.__getitem__, default=None)
    if name is None or held_ns[name] < T.LEADER_SHARE * window.length_ns:
        return None
    return Fact("other_route", name=c.scope.label("span", name), by_ns=held_ns[name])


def newcomers(c: Contrast) -> Fact | None:
    """Says so if several long requests of a route that is normally idle ran all the while."""
    if not c.slow.series.is_requests:
        return None
    near, window = _beside(c.slow), c.slow.window
    is_lasting = window.overlap_ns(near["start_ns"], near["end_ns"]) > 0.5 * window.length_ns
    is_new = ~is_in(near["name"], np.unique(_beside(c.reference)["name"]))
    counts = np.bincount(near["name"][is_lasting & is_new], minlength=1)
    if counts.max() <= 1:
        return None
    return Fact("newcomers", count=counts.max(), name=c.scope.label("span", int(counts.argmax())))


def preemption(c: Contrast) -> Fact | None:
    """Says so if, by its own word, the server ran out of KV cache more than it does when calm."""
    slow, usual = (
        side.scope.job_activities(Activity.PREEMPTING, side.window)["value"].sum()
        / side.window.length_s
        for side in c.sides
    )
    for rate, usual_rate in [(slow, usual), *c.levels(Signal.PREEMPTIONS, c.slow.window).values()]:
        if rate > T.RISE_TIMES * (usual_rate or 0):
            return Fact("preempted", level=rate)
    return None
