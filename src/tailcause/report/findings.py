"""The analysis's result as the public findings, which are in milliseconds and in words."""

import hashlib
from collections import Counter
from dataclasses import replace
from math import floor
from signal import SIGINT, SIGKILL, SIGTERM

from tailcause.model import budgets, hangs, profiles, units, verdicts
from tailcause.model.causes import CAUSES
from tailcause.model.confidence import SIMULATED_ONLY
from tailcause.model.findings import (
    Budget,
    BudgetPart,
    Cause,
    Change,
    Culprit,
    Ending,
    Figures,
    Findings,
    Hang,
    Incident,
    Load,
    PartChange,
    Profile,
    RankGroup,
    SlowSpan,
    StepPhase,
    Straggler,
    TailCause,
    TokenGaps,
    Trend,
    TypicalPart,
)
from tailcause.model.kinds import Interval
from tailcause.model.notes import Task
from tailcause.model.profiles import Difference, PhaseShare, Share, Single, SpanProfile
from tailcause.model.result import Result
from tailcause.model.servers import counted_in
from tailcause.model.tables import HIDDEN_ID, MS, SECOND, Phase
from tailcause.model.verdicts import Fact, LateRank, Part, Slowdown
from tailcause.model.waits import place_of
from tailcause.report import sites
from tailcause.report.phrases import how_it_ended, say

# A thousand ranks may each say these with other numbers.
_REPEATED, _MAX_ALIKE = ("crowded", "cpu_speed", "lost_events"), 4
_BEYOND_SITE = (  # these say more
    "try_unblocking", "try_deadline", "try_fewer", "try_rollback", "try_its_wait",
    "try_same_collectives", "try_keeping_less",
)  # fmt: skip


def findings(result: Result) -> Findings:
    late_ranks = sorted(result.late_ranks, key=lambda one: -one.excess_ns)
    return Findings(
        spans=result.spans,
        incidents=tuple(map(_incident, sorted(result.slowdowns, key=lambda one: one.start_unix))),
        stragglers=tuple(map(_straggler, late_ranks)),
        unobserved=_lines(result.unobserved, result),
        simulated=result.is_simulated,
        remarks=_lines([(fact, None) for fact in result.remarks], result),
        intervals=result.intervals or None,
        profiles=tuple(map(_profile, result.profiles)),
        slowest=tuple(map(slow_span, result.singles)),
        small_incidents=result.small_slowdowns,
        endings=tuple(map(_ending, sorted(result.endings, key=lambda one: one.unix))),
        hangs=tuple(map(hang, sorted(result.hangs, key=lambda one: one.since_unix))),
        trends=tuple(map(_trend, result.trends)),
        budgets=tuple(map(_budget, result.budgets)),
    )


def _budget(found: budgets.Budget) -> Budget:
    return Budget(
        name=found.name,
        host=found.host,
        rank=found.job.rank,
        wall_s=round(found.wall_ns / SECOND, 3),
        steps=found.steps,
        last_step=found.last_step,
        samples_per_s=found.samples and round(found.samples * SECOND / found.wall_ns, 3),
        parts=tuple(_budget_part(item) for item in found.items if item.ns >= MS / 2),
        _is_gpu_timed=found.is_gpu_timed,
    )


def _budget_part(item: budgets.Item) -> BudgetPart:
    cause, saving_ms = item.verdict and _cause(item.verdict), _range_ms(item.saving_ns)
    return BudgetPart(
        part=item.part,
        seconds=round(float(item.ns) / SECOND, 3),
        count=item.count,
        site=sites.public(item.place),
        advice=say(item.advice) if item.advice else cause.advice if cause else None,
        saving_range_s=saving_ms and (round(saving_ms[0] / 1000, 3), round(saving_ms[1] / 1000, 3)),
        culprit=cause.culprit if cause else None,
        evidence=tuple(map(say, item.facts)),
    )


def hang(found: hangs.Hang) -> Hang:
    return Hang(
        name=found.name,
        since=round(found.since_unix, 6),
        seconds=None if found.length_ns is None else round(found.length_ns / SECOND, 3),
        recovered=found.has_recovered,
        ranks_at_fault=tuple(found.ranks_at_fault),
        groups=tuple(
            RankGroup(ranks=one.ranks, step=one.step, site=sites.public(place_of(one.waits)))
            for one in found.groups
        ),
        evidence=tuple(map(say, found.part.facts)),
        advice=say(found.part.advice) if found.part.advice else "",
        _has_remark=found.remark is not None,
    )


def _trend(found: hangs.Trend) -> Trend:
    cause, unit = _cause(found.part), MS if found.of == "duration" else 1
    return Trend(
        name=found.name,
        host=found.host,
        rank=found.job.rank,
        of=found.of,
        start=round(found.start_unix, 6),
        end=round(found.end_unix, 6),
        first=round(found.first / unit, 3) if unit > 1 else round(found.first),
        last=round(found.last / unit, 3) if unit > 1 else round(found.last),
        limit_in_s=None if found.limit_in_ns is None else round(found.limit_in_ns / SECOND, 1),
        **{x: getattr(cause, x) for x in ("cause", "confidence", "culprit", "site", "advice")},
        evidence=tuple(map(say, found.part.facts)) if found.of != "duration" else cause.evidence,
    )


def _ms(ns: float | None) -> float | None:
    return None if ns is None else round(float(ns) / MS, 3)


def _range_ms(found: Interval | None) -> Interval | None:
    return found and (round(float(found[0]) / MS, 3), round(float(found[1]) / MS, 3))


def _typical(share: Share) -> TypicalPart:
    return TypicalPart(
        part=share.part,
        ms=round(float(share.ns) / MS, 3),
        p50_without_ms=_ms(share.p50_without_ns),
        without_range_ms=_range_ms(share.without_range_ns),
        site=sites.public(share.place),
        advice=say(share.advice) if share.advice else sites.usual_advice(share),
    )


def _phase(share: PhaseShare) -> StepPhase:
    return StepPhase(
        phase=share.phase.name.lower(),
        ms=round(float(share.ns) / MS, 3),
        gpu_idle_ms=_ms(share.idle_ns),
        cause=share.cause,
    )


def _profile(found: SpanProfile) -> Profile:
    # A copy that was not seen is left out, as the GPU may have been receiving it.
    idle_ns = [x.idle_ns for x in found.phases if x.idle_ns is not None or x.phase != Phase.COPY]
    p50_ms, p90_ms, p99_ms, max_ms = map(_ms, found.percentiles or [None] * 4)
    return Profile(
        name=found.name,
        host=found.host,
        rank=found.job.rank,
        source=found.source,
        count=found.count,
        failed=found.failed,
        p50_ms=p50_ms,
        p90_ms=p90_ms,
        p99_ms=p99_ms,
        max_ms=max_ms,
        typical=tuple(map(_typical, found.typical)),
        gpu_time=tuple(map(_typical, found.gpu_time)) or None,
        phases=tuple(map(_phase, found.phases)) or None,
        gpu_idle_ms=_ms(sum(filter(None, idle_ns))) if idle_ns and None not in idle_ns else None,
        load=_load(found.load) if found.load else None,
        token_gaps=_token_gaps(found.token_gaps) if found.token_gaps else None,
        _noun=counted_in(found.name) if found.source == "metrics" else found.noun,
        tail=tuple(
            TailCause(
                **vars(replace(_cause(one.part), excess_ms=_ms(one.part.excess_ns))),
                p99_without_ms=_ms(one.p99_without_ns),
                without_range_ms=_range_ms(one.without_range_ns),
            )
            for one in found.tail
        ),
    )


def _load(found: profiles.Load) -> Load:
    return Load(
        per_s=round(found.per_s, 3),
        utilisation=found.utilisation and round(found.utilisation, 3),
        capacity_per_s=found.capacity_per_s and round(found.capacity_per_s, 3),
        bottleneck=say(found.what) if found.what else None,
        site=sites.public(found.place),
        _is_main_part=found.is_main_part,
    )


def _token_gaps(found: profiles.TokenGaps) -> TokenGaps:
    return TokenGaps(
        usual_ms=round(found.usual_ns / MS, 3),
        longest_ms=_ms(found.longest_ns),
        answers=found.answers,
        stalled=found.stalled,
        stall_ms=_ms(found.stall_ns),
    )


def _ending(found: verdicts.Ending) -> Ending:
    one = found.exit
    is_plain = one.signal in (SIGINT, SIGTERM) and not (found.replacement or found.died_spans)
    is_unseen = one.signal is None and one.status is None
    return Ending(
        pid=one.pid if one.pid < HIDDEN_ID else None,
        comm=found.task.process_comm,
        rank=found.rank,
        time=round(found.unix, 6),
        status=one.status,
        signal=one.signal,
        out_of_memory=found.is_out_of_memory
        or (None if is_unseen or one.signal == SIGKILL else False),
        replaced_by=found.replacement.pid if found.replacement else None,
        no_worker_s=None if found.without_ns is None else round(found.without_ns / SECOND, 3),
        failed_spans=found.died_spans,
        _text=how_it_ended(found)
        if found.is_out_of_memory or (found.is_main and not is_plain)
        else "",
    )


def slow_span(single: Single) -> SlowSpan:
    found = _incident(single.slowdown)
    return SlowSpan(
        name=found.name,
        id=single.id,
        host=found.host,
        rank=found.rank,
        start=found.start,
        end=found.end,
        normal_ms=found.normal_ms,
        causes=found.causes,
        first_step=found.first_step,
        last_step=found.last_step,
    )


def change(found: Difference) -> Change:
    def figures(side: SpanProfile) -> Figures:
        p50_ms, _, p99_ms, _ = map(_ms, side.percentiles or [None] * 4)
        return Figures(count=side.count, failed=side.failed, p50_ms=p50_ms, p99_ms=p99_ms)

    p50, p99 = (
        x and (round(x[0], 4), round(x[1], 4)) for x in (found.p50_change, found.p99_change)
    )
    return Change(
        name=found.after.name,
        verdict=found.outcome,
        before=figures(found.before),
        after=figures(found.after),
        p50_change=p50,
        p99_change=p99,
        failed_change=found.failed_change,
        parts=tuple(
            PartChange(part=x.part, change_ms=round(x.ns / MS, 3), site=sites.public(x.place))
            for x in found.parts
        ),
        parts_of="tail" if found.are_tails else "median",
    )


def incident_id(found: Slowdown) -> str:
    identity = f"{found.host} {found.name} {found.start_ns}".encode(errors="replace")
    return hashlib.blake2s(identity, digest_size=5).hexdigest()


def _incident(found: Slowdown) -> Incident:
    return Incident(
        id=incident_id(found),
        name=found.name,
        host=found.host,
        start=round(found.start_unix, 6),
        end=round(found.start_unix + (found.end_ns - found.start_ns) / SECOND, 6),
        slow_spans=found.slow_spans,
        excess_ms=round(float(found.excess_ns) / MS, 1),
        normal_ms=round(float(found.normal_ns) / MS, 3),
        worst_ms=round(float(found.worst_ns) / MS, 3),
        method=found.method,
        ruled_out=found.ruled_out,
        causes=tuple(map(_cause, found.parts)),
        rank=found.job.rank,
        slow_intervals=found.slow_intervals,
        failed_spans=found.failed_spans,
        first_step=found.steps and found.steps[0],
        last_step=found.steps and found.steps[1],
        _noun=found.noun,
        _is_tentative=found.is_tentative,
        counted=None if found.slow_intervals is None else counted_in(found.name),
    )


def _cause(part: Part) -> Cause:
    evidence = list(map(say, part.facts))
    if where := part.place and sites.sentence(part.place):
        evidence.insert(1, f"where: {where}")
    if part.cause in SIMULATED_ONLY:
        evidence.append("tailcause's check for this cause has been tested on a simulated GPU only")
    # For the job's own work, nothing that a rule can say beats the place.
    advice = sites.advice(part) if _wants_site(part) else None
    return Cause(
        cause=part.cause,
        # Rounded down, so that the parts never add up to more than the whole.
        excess_ms=None if part.excess_ns is None else floor((part.excess_ns + 1) / MS * 10) / 10,
        confidence=float(part.confidence),
        culprit=_culprit(part.culprit) if part.culprit else None,
        evidence=tuple(dict.fromkeys(evidence)),
        advice=advice or (say(part.advice) if part.advice else CAUSES[part.cause].advice),
        gpu_uuid=part.gpu_uuid,
        site=sites.public(part.place),
        _interference_ms=part.interference_ns / MS,
    )


def _wants_site(part: Part) -> bool:
    is_own_work = part.cause == "application"
    return not part.advice or (is_own_work and part.advice.key not in _BEYOND_SITE)


def _culprit(task: Task) -> Culprit:
    pid = task.pid if task.pid < HIDDEN_ID else None
    return Culprit(pid=pid, comm=task.process_comm, cgroup=task.cgroup, owner=task.owner)


def _straggler(late: LateRank) -> Straggler:
    cause = _cause(late.part)
    return Straggler(
        rank=late.rank,
        excess_ms=round(float(late.excess_ns) / MS, 1),
        cause=cause.cause,
        confidence=cause.confidence,
        culprit=cause.culprit,
        host=late.host,
        scope=late.scope,
        evidence=cause.evidence,
        advice=cause.advice,
        site=cause.site,
    )


def _lines(facts: list[tuple[Fact, str | None]], result: Result) -> tuple[str, ...]:
    """Each once, with its hosts unless it holds for all."""
    hosts: dict[tuple[str, str], dict[str, None]] = {}
    for fact, host in facts:
        hosts.setdefault((fact.key, say(fact)), {}).update({} if host is None else {host: None})
    totals, seen, lines = Counter(key for key, _ in hosts), Counter[str](), []
    for (key, text), where in hosts.items():
        seen[key] += key in _REPEATED and len(result.jobs) > 1
        text += f" (on {units.some(list(where))})" if 0 < len(where) < len(result.hosts) else ""
        if seen[key] == _MAX_ALIKE < totals[key]:
            text += f" ({totals[key] - _MAX_ALIKE} more like it)"
        lines += [text] * (seen[key] <= _MAX_ALIKE)
    return tuple(lines)
