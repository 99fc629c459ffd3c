"""A hang is also an incident, and a rank at fault a straggler."""

from collections.abc import Sequence
from dataclasses import replace
from signal import SIGABRT, SIGBUS, SIGKILL, SIGSEGV

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.ranks import standstills
from tailcause.model.clock import Period
from tailcause.model.coverage import Topic
from tailcause.model.hangs import Hang, Sighting
from tailcause.model.notes import Exit, Position
from tailcause.model.result import Result
from tailcause.model.tables import SECOND
from tailcause.model.verdicts import Fact, JobId, LateRank, Slowdown

_SUPERSEDED = ("never_ended", "hung", "hung_on", "moving")
_DEADLY = (SIGKILL, SIGSEGV, SIGABRT, SIGBUS)


def sightings(host: Job, jobs: Sequence[JobId], pids: frozenset[int] | None) -> list[Sighting]:
    """Of those processes, or of all."""
    seen = host.store.read(())
    notes = [one for one in seen.all(Position) if pids is None or one.pid in pids]
    if notes and len(host.users_requests) and not any(one.is_training for one in notes):
        return []
    notes.sort(key=lambda one: one.t_ns)
    if not notes or not len(seen["clock"]):
        return []
    last_ns, wall_ns = seen["clock"][["t_ns", "wall_ns"]][-1].tolist()
    offset_ns, leaders = wall_ns - last_ns, {one.pid for one in notes}
    tasks = {pid: seen.task(pid, last_ns) for pid in seen.target_pids}
    leaders |= {pid for pid, task in tasks.items() if task and task.parent_pid not in tasks}
    failed = (x for x in seen.all(Exit) if (x.signal or x.status) and x.pid in leaders)
    failed_unix = tuple((one.t_ns + offset_ns) / SECOND for one in failed)
    owners = {pid: job for job in jobs for pid in job.pids or ()}
    heard_ns = max(last_ns, *(one.t_ns for one in notes)) + offset_ns
    is_cut_off = Topic.RECORDING in seen.unobserved
    return [
        Sighting(
            one,
            seen.host,
            offset_ns,
            heard_ns / SECOND,
            owners.get(one.pid) or replace(host.id, rank=one.rank),
            is_cut_off,
            failed_unix,
        )
        for one in notes
    ]


def add_to(result: Result, period: Period) -> None:
    since, until = period
    for hang, ranks in standstills.hangs(result.sightings):
        end_unix = hang.since_unix + (hang.length_ns or 0) / SECOND
        if end_unix >= (since or 0) and hang.since_unix <= (until or end_unix):
            _add(result, hang, ranks, end_unix)


def _add(result: Result, hang: Hang, ranks: list[Sighting], end_unix: float) -> None:
    def is_during(one: Slowdown) -> bool:
        length_s = (one.end_ns - one.start_ns) / SECOND
        overlap_s = min(one.start_unix + length_s, end_unix) - max(one.start_unix, hang.since_unix)
        is_own = one.job in jobs or one.job.pids is None
        return is_own and one.method != "event" and overlap_s > 0.5 * length_s

    jobs = {one.job for one in ranks}
    during = [one for one in result.slowdowns if is_during(one)]
    if not hang.has_recovered:
        result.unobserved = [one for one in result.unobserved if not _lacks_spans(one[0])]
        by_spans = [one for one in result.hangs if one.remark]
        if any(one.ranks_at_fault for one in by_spans) and not hang.ranks_at_fault:
            return  # the job marks collectives of its own
        absent = {rank for one in by_spans for rank in one.ranks_at_fault}
        result.hangs = [one for one in result.hangs if not one.remark]
        result.remarks = [one for one in result.remarks if one.key not in _SUPERSEDED]
        absent |= set(hang.ranks_at_fault)
        result.late_ranks = [one for one in result.late_ranks if one.rank not in absent]
        result.slowdowns = [one for one in result.slowdowns if not is_during(one)]
        # The step that never ended is all of their tail.
        result.profiles = [replace(x, tail=()) if x.job in jobs else x for x in result.profiles]
    same = (x.parts[0] for x in during if x.job == ranks[0].job)
    culprit = next((x.culprit for x in same if x.cause == hang.part.cause), None)
    deaths = (x for x in result.endings if not x.is_main and x.exit.signal in _DEADLY)
    near = [Fact("ended", ending=x) for x in deaths if abs(hang.since_unix - x.unix) < 2]
    part = replace(hang.part, culprit=culprit, facts=(*hang.part.facts, *near[:1]))
    result.hangs.append(hang := replace(hang, part=part))
    result.singles = [
        replace(one, slowdown=_in_hang(one.slowdown, hang, result))
        if is_during(one.slowdown) and not (hang.has_recovered and one.slowdown.parts)
        else one
        for one in result.singles
    ]
    if hang.has_recovered and during:  # the ledger has said more of it
        return
    first, length_ns = ranks[0], hang.length_ns or 0
    start_ns = int(hang.since_unix * SECOND) - first.unix_offset_ns
    times = start_ns, start_ns + int(length_ns), hang.since_unix
    job = replace(first.job, rank=first.position.rank)
    found = Slowdown(job, first.host, hang.name, "hang", *times, (hang.part,))
    result.slowdowns.append(replace(found, excess_ns=length_ns, worst_ns=length_ns))
    hosts, known = {x.position.rank: x.host for x in ranks}, {x.rank for x in result.late_ranks}
    result.late_ranks += [
        LateRank(rank, hosts[rank], length_ns, hang.part)
        for rank in hang.ranks_at_fault
        if rank not in known
    ]


def _in_hang(span: Slowdown, hang: Hang, result: Result) -> Slowdown:
    """A step that hung is explained by the hang, whichever rank it is of."""
    like = (x.percentiles for x in result.profiles if (x.job, x.name) == (span.job, span.name))
    normal_ns = min([span.normal_ns, *(one.p50_ns for one in like if one)])
    excess_ns = span.end_ns - span.start_ns - normal_ns
    part = replace(hang.part, excess_ns=min(hang.length_ns or excess_ns, excess_ns))
    return replace(span, parts=(part,), normal_ns=normal_ns, excess_ns=excess_ns)


def _lacks_spans(fact: Fact) -> bool:
    """The hang is why."""
    return fact.key in ("unread", "few_steps") and fact.values["why"].key in ("no_spans", "too_few")
