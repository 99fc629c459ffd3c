"""Runs of failed requests, and standstills in which requests came and none was answered.

Each takes the place of the slowdowns of its time, and has their cause.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tailcause.analysis.breakdown import open_spans
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.compare import in_line
from tailcause.analysis.compare.scope import Scope
from tailcause.analysis.detect import failures
from tailcause.analysis.detect.level import MERGE_GAP_NS
from tailcause.analysis.limits import READ_BLOCK_NS
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.causes import CAUSES, CauseName
from tailcause.model.rows import is_in, joined, lengths_ns
from tailcause.model.sites import (
    AWAITED_LOCK,
    FRAME_SEPARATOR,
    IDLE_FRAME,
    READING,
    STACK,
    Place,
    Stack,
)
from tailcause.model.states import State
from tailcause.model.store import EARLIEST_NS
from tailcause.model.tables import Activity, Call, Failure, Table
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part, Slowdown

_KINDS = {
    Failure.ERROR: "errors",
    Failure.ABANDONED: "abandoned",
    Failure.DIED: "died",
    Failure.UNANSWERED: "unanswered",
    Failure.REFUSED: "refused",
}


def merged(
    job: Job, slowdowns: list[Slowdown], crashes: list[Slowdown], told_ns: Mapping[str, int]
) -> list[Slowdown]:
    """Failures that began by the time in `told_ns` have been told."""
    spans = failures.judged(job)
    outages = [*(_hang(job, rows) for rows in failures.standstills(job, spans))]
    outages += [one for one in crashes if one.start_ns > told_ns.get(one.name, EARLIEST_NS)]
    for rows, among in failures.runs(spans):
        after_ns = told_ns.get(_name(job, rows), EARLIEST_NS)
        if len(new := rows.compress(rows["start_ns"] > after_ns)) >= T.MIN_REPEATS:
            outages.append(_run(job, new, round(among * len(new) / len(rows))))
    found: list[Slowdown] = []
    for outage in outages:
        if same := next((one for one in found if _is_during(outage, one)), None):
            found[found.index(same)] = _with_other(same, outage)
        else:
            found.append(outage)
    for at, outage in enumerate(found):
        during = [one for one in slowdowns if one.method != "event" and _is_during(one, outage)]
        if outage.method == "exit":  # which explains nothing that came before it
            during = [x for x in during if x.start_ns > outage.start_ns - MERGE_GAP_NS]
        if outage.method == "failures":  # a slowdown does not explain what failed at once
            during = [x for x in during if outage.worst_ns > T.LARGE_RISE_TIMES * x.normal_ns]
        slowdowns = [one for one in slowdowns if all(one is not x for x in during)]
        found[at] = _with_slowdowns(outage, during)
    return [_with_blockers(job, one) for one in slowdowns] + found


def _with_blockers(job: Job, slow: Slowdown) -> Slowdown:
    """A standstill that all its requests outlived is no outage, but its stacks tell as much."""
    is_unknown = slow.parts and slow.parts[0].cause == "unknown"
    if not (job.has_ledger and is_unknown and slow.worst_ns > failures.HANG_NS):
        return slow
    spans = job.users_requests
    rows = spans.compress((spans["end_ns"] >= slow.start_ns) & (spans["start_ns"] <= slow.end_ns))
    if (window := failures.silence(rows)) is None:
        return slow
    if not (blockers := _blockers(_scope_at_start(job, window), rows, window)):
        return slow
    (stack, cause), (lead, *others) = blockers[0], slow.parts
    facts = Fact("no_replies", ns=window.length_ns), Fact("blocked_in", stack=_brief(stack))
    place, kind = Place(stack=stack), EvidenceKind(Basis.INFERRED, True, True)
    advice = Fact("try_deadline", frame=place.frame)
    same_ns = sum(one.excess_ns or 0 for one in others if one.cause == cause)
    part = Part(cause, (lead.excess_ns or 0) + same_ns, kind, facts, advice=advice, place=place)
    return replace(slow, parts=(part, *(one for one in others if one.cause != cause)))


def _scope_at_start(job: Job, window: Window) -> Scope:
    return Scope(job, window.start_ns, min(window.end_ns, window.start_ns + READ_BLOCK_NS))


def _is_during(one: Slowdown, outage: Slowdown) -> bool:
    """For most of the time of either."""
    slack_ns = MERGE_GAP_NS if "exit" in (one.method, outage.method) else 0
    overlap_ns = min(one.end_ns, outage.end_ns) - max(one.start_ns, outage.start_ns) + slack_ns
    return overlap_ns >= 0.5 * min(x.end_ns - x.start_ns for x in (one, outage))


def _name(job: Job, rows: Table) -> str:
    return job.outline.label("span", int(np.bincount(rows["name"]).argmax()))


def _outage(job: Job, rows: Table, method: str, part: Part) -> Slowdown:
    start_ns, end_ns = int(rows["start_ns"].min()), int(rows["end_ns"].max())
    times = start_ns, end_ns, job.clock.unix_seconds(start_ns)
    found = Slowdown(job.id, job.outline.host, _name(job, rows), method, *times, (part,))
    return replace(found, failed_spans=len(rows))


def _kinds(rows: Table) -> Iterator[Fact]:
    for kind, count in Counter(rows["failure"].tolist()).most_common():
        took_ns = np.median(lengths_ns(rows.compress(rows["failure"] == kind)))
        yield Fact(_KINDS.get(kind, "errors"), count=count, took_ns=took_ns)


def _run(job: Job, rows: Table, among: int) -> Slowdown:
    facts = [Fact("failed", count=len(rows), of=among)]
    is_recorded = job.has_ledger and rows["source"][0] > 0
    facts += _kinds(rows) if is_recorded else ()
    has_left = np.mean(rows["failure"] == Failure.ABANDONED) > 0.5
    advice = Fact("try_timeouts" if has_left else "try_its_errors" if is_recorded else "try_errors")
    if np.mean(rows["failure"] == Failure.REFUSED) > 0.5:
        advice = Fact("try_reopening")
    part = Part("unknown", None, EvidenceKind(Basis.NONE), tuple(facts), advice=advice)
    return replace(
        _outage(job, rows, "failures", part), worst_ns=float(np.median(lengths_ns(rows)))
    )


def _hang(job: Job, rows: Table) -> Slowdown:
    window, holders = Window.of(rows), _holders(job, rows)
    facts = [Fact("no_replies", ns=window.end_ns - window.start_ns), *_kinds(rows)]
    facts += filter(None, [holders])
    part = Part("unknown", None, EvidenceKind(Basis.NONE), (), advice=Fact("try_stacks"))
    scope = _scope_at_start(job, window)
    if job.has_ledger and (blockers := _blockers(scope, rows, window)):
        stack, cause = blockers[0]
        facts += [Fact("blocked_in", stack=_brief(one)) for one, _ in blockers[: T.MIN_SAMPLES]]
        place = Place(state="lock" if cause == "lock_contention" else None, stack=stack)
        good = job.users_requests.compress(job.users_requests["failed"] == 0)
        is_over = (good["end_ns"] > rows["start_ns"].max()).any()
        advice = Fact("try_deadline" if is_over else "try_unblocking", frame=place.frame)
        if (line := in_line.longest(scope, rows)) and line.frame in stack.frames:
            facts.append(Fact("stuck_in_line", what=line.what, frame=line.frame))
            who = holders.values["name"] if holders else line.holder or Fact("its_holder")
            place, advice = replace(place, object=line.what), Fact("try_giving_back", who=who)
        elif holders and holders.values["count"] > 1 and cause == "application":
            advice = Fact("try_fewer", name=holders.values["name"], frame=place.frame)
        kind = EvidenceKind(
            Basis.INFERRED if cause == "application" else Basis.MEASURED, True, True
        )
        part = Part(cause, None, kind, (), advice=advice, place=place)
    return _outage(job, rows, "hang", replace(part, facts=tuple(facts)))


def _holders(job: Job, rows: Table) -> Fact | None:
    """Requests of another route that were taken up before the others got stuck, and stayed."""
    victims = rows.compress(rows["name"] == np.bincount(rows["name"]).argmax())
    since_ns = np.quantile(victims["start_ns"], T.CLOSE_SHARE)
    until_ns = max(np.median(victims["start_ns"]), since_ns + MERGE_GAP_NS)
    spans = joined([job.users_requests, open_spans.still_open(job.outline)])
    is_holder = (spans["start_ns"] + spans["queue_ns"] < since_ns) & (spans["end_ns"] >= until_ns)
    is_holder &= (spans["name"] != victims["name"][0]) & (spans["source"] == victims["source"][0])
    if not len(holders := spans.compress(is_holder)):
        return None
    count = int(np.bincount(holders["name"]).max())
    return Fact("in_flight_all_along", count=count, name=_name(job, holders))


def _brief(stack: Stack) -> str:
    """The innermost frame, the user's own, and its caller."""
    return FRAME_SEPARATOR.join(dict.fromkeys((stack.frames[0], *stack.frames[stack.own :][:2])))


def _blockers(scope: Scope, rows: Table, window: Window) -> list[tuple[Stack, CauseName]]:
    """Where the server's threads stood, those of its requests first. An idle one blocks nothing."""
    samples = scope.job_activities(Activity.STACK, window)
    found: dict[str, tuple[tuple[bool, int], Stack, CauseName]] = {}
    threads = filter(None, map(scope.task, scope.threads(scope.own_pids)))
    tids = {(task.pid, task.inner_tid): task.tid for task in threads}
    counts = Counter(samples[["pid", "tid", "value"]].tolist())
    by_thread = Counter(key[:2] for key in counts.elements())
    for (pid, tid, number), count in counts.most_common():
        label = scope.labels.get((STACK, number))
        if not (label and label.text) or count < T.NOTABLE_SHARE * by_thread[pid, tid]:
            continue
        stack = Stack.of(label)
        if IDLE_FRAME.search(FRAME_SEPARATOR.join(stack.innermost)):
            continue
        timeline = window.touching(scope.timeline(tids.get((pid, tid), tid)))
        rank = bool(((rows["pid"] == pid) & (rows["tid"] == tid)).any()), count
        known = found.setdefault(stack.frames[stack.own], (rank, stack, _cause(stack, timeline)))
        found[stack.frames[stack.own]] = max(known[0], rank), *known[1:]
    return [one[1:] for one in sorted(found.values(), key=lambda one: one[0], reverse=True)]


def _cause(stack: Stack, timeline: Table) -> CauseName:
    if any(map(READING.match, stack.innermost)):
        return "peer"
    is_asleep = is_in(timeline["state"], (State.ASLEEP, State.THREAD))
    locked_ns = timeline["dur_ns"] @ (is_asleep & (timeline["what"] == Call.FUTEX))
    is_locked = locked_ns > 0.5 * timeline["dur_ns"].sum()
    return (
        "lock_contention"
        if is_locked or any(map(AWAITED_LOCK.match, stack.innermost))
        else "application"
    )


def _with_other(first: Slowdown, other: Slowdown) -> Slowdown:
    """One outage that shows in two ways."""
    part, more = first.parts[0], other.parts[0]
    if other.method == "exit":
        is_told = sum(fact.key == "ended" for fact in part.facts) >= T.MIN_SAMPLES
        part = replace(part, facts=(*part.facts, *(() if is_told else more.facts)))
        if part.cause == "unknown":  # what has died has no stacks to take
            part = replace(part, advice=more.advice)
    is_earlier = other.start_ns < first.start_ns
    return replace(
        first,
        parts=(part,),
        start_ns=other.start_ns if is_earlier else first.start_ns,
        start_unix=other.start_unix if is_earlier else first.start_unix,
        end_ns=max(first.end_ns, other.end_ns),
        failed_spans=max(first.failed_spans or 0, other.failed_spans or 0) or None,
    )


def _with_slowdowns(outage: Slowdown, during: list[Slowdown]) -> Slowdown:
    if not during:
        return outage
    worst, own = max(during, key=lambda one: one.excess_ns), outage.parts[0]
    lead, *others = worst.parts
    # A stack says more of a hang than its states do, unless something outside holds the server.
    is_outside = CAUSES[lead.cause].is_interference or lead.cause in ("paused", "cpu_throttling")
    parts: tuple[Part, ...]
    if outage.method == "exit" or lead.cause == "unknown" or (own.place and not is_outside):
        parts = (own,) if own.cause == "unknown" else (replace(own, excess_ns=worst.excess_ns),)
    else:
        told = tuple(fact for fact in own.facts if fact.key != "blocked_in")
        parts = (replace(lead, facts=(*lead.facts, *told)), *others)
    first = min(outage, *during, key=lambda one: one.start_ns)
    return replace(
        worst,
        name=outage.name,
        method=outage.method,
        parts=parts,
        start_ns=first.start_ns,
        start_unix=first.start_unix,
        end_ns=max(one.end_ns for one in (outage, *during)),
        failed_spans=outage.failed_spans,
    )
