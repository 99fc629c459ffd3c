"""Findings as text for a person."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import TextIO

from tailcause.model.findings import (
    Budget,
    Cause,
    Findings,
    Incident,
    Profile,
    SlowSpan,
    Straggler,
    TypicalPart,
)
from tailcause.model.tables import MS, SECOND
from tailcause.model.units import RELATIVE_BELOW_S, counted, duration, long_duration
from tailcause.report import decay, lead, profiles
from tailcause.report.page import Page
from tailcause.report.summary import (
    Cost,
    are_serial,
    costs,
    is_urgent,
    named,
    severity,
    shown_name,
    tally,
    toll,
    who_was_late,
    worst_first,
)

# On one screen, no further incident or profile is begun past these lines.
_INCIDENTS_UNTIL, _PROFILES_UNTIL = 18, 26
_FEW, _MANY = 4, 100
_OUTAGES = {"failures": ": failed requests", "hang": ": a hang", "exit": ": a crash"}
KINDS = {
    "hang": "hung",
    "baseline": "compared with the baseline",
    "exit": "crashed",
    "restart": "slower since its restart",
    "slo": "is missing its SLO",
}


def show(findings: Findings, stream: TextIO, *, shows_all: bool = False) -> None:
    """What costs most comes first."""
    page, most = Page(stream), _MANY if shows_all else _FEW
    if findings.simulated:
        page.line(("The GPU in this recording is simulated.", "bold yellow"))
    for span in findings.slowest:
        _show_span(page, span)
    page.lines = 0
    hangs, budget = decay.worst_hangs(findings), lead.budget_of(findings)
    for number, text in enumerate(served := lead.server_lines(findings)):
        page.line((text, "" if number else "bold"))
    if served:
        page.line()
    for hang in hangs[:most]:
        page.line(f"{when(hang.since)}  ", (decay.hang_headline(hang), "bold"))
        show_advice(page, hang.evidence, hang.advice)
    stragglers = [one for one in findings.stragglers if not decay.is_of_hang(one, hangs)]
    for straggler in stragglers[:most]:
        _show_straggler(page, straggler)
    if rest := stragglers[most:]:
        page.line(f"{counted(len(rest), 'smaller straggler')} not shown; --json lists all.")
    for remark in findings.remarks:
        page.line(remark)
    told = {text for one in findings.incidents for text in one.causes[0].evidence}
    endings = [one for one in findings.endings if one._text and one._text not in told]
    for one in endings[:most]:
        page.line(f"{when(one.time)}  {one._text}")
    if rest_count := len(endings[most:]):
        page.line(
            (f"{counted(rest_count, 'more process exit')} not shown; --json lists all.", "dim")
        )
    if stragglers or findings.remarks or endings or hangs:
        page.line()
    if budget:
        _show_budget(page, budget, profiles.steady_loss(findings))
    for trend, more_count in decay.leading_trends(findings.trends):
        more_like = f"  ({more_count:,} more like it; --json lists all)" if more_count else ""
        page.line((decay.trend_headline(trend), "bold"), (more_like, "dim"))
        show_advice(page, trend.evidence, trend.advice)
    if findings.trends:
        page.line()
    ordered = profiles.costliest(findings.profiles)
    if budget and not shows_all:  # which has the other names
        ordered = [one for one in ordered if one.name == budget.name or one.source != "framework"]
    if steady := profiles.steady_loss(findings):
        if not budget:
            page.line((profiles.headline(*steady), "bold"))
        ordered.sort(key=lambda one: one is not steady[0])
    if leads := ordered and not budget and (steady or not findings.incidents):
        _show_profiles(page, ordered, shows_all, with_advice=True)
        page.line()
    others = tuple(one for one in findings.incidents if not decay.is_of_hang(one, hangs))
    if findings.spans or findings.intervals or others:
        page.line((tally(replace(findings, incidents=others)), "bold"))
    _show_groups(page, others, shows_all)
    if ordered and not leads:
        page.line()
        _show_profiles(page, ordered, shows_all)
    if findings.unobserved:
        page.line()
    for text in findings.unobserved[: None if shows_all else 2 * _FEW]:
        page.line((f"not observed: {text}", "dim"))
    if not shows_all and (more := findings.unobserved[2 * _FEW :]):
        page.line((f"and {len(more)} more; --all lists them.", "dim"))


def _show_budget(page: Page, budget: Budget, steady: tuple[Profile, TypicalPart] | None) -> None:
    page.line((lead.budget_headline(budget), "bold"))
    for line in lead.budget_lines(budget):
        amount = f"{line.share:4.0%} {long_duration(line.seconds * SECOND):>8}  "
        page.line(amount, line.title, (line.details and f": {line.details}", "dim"), indent=2)
    if steady:
        page.line(profiles.headline(*steady))
    for number, change in enumerate(lead.changes(budget)):
        page.line(("then: " if number else "Change first: ", "bold"), change)
    page.line()


def _show_profiles(
    page: Page, ordered: Sequence[Profile], shows_all: bool, *, with_advice: bool = False
) -> None:
    shown, has_hosts = ordered[: _MANY if shows_all else _FEW], len({x.host for x in ordered}) > 1
    until = min(page.lines + 2 * _FEW, _PROFILES_UNTIL)
    first = next((one for one in shown if one.typical or one.tail), None)
    for profile in shown:
        is_brief = not shows_all and profile is not first and page.lines > until
        profiles.show(
            page,
            profile,
            with_host=has_hosts,
            is_brief=is_brief,
            shows_all=shows_all,
            with_advice=with_advice,
        )
    if rest := len(ordered) - len(shown):
        flag = "--json" if shows_all else "--all"
        page.line((f"{counted(rest, 'more span name')} not shown; {flag} lists all.", "dim"))


def _show_span(page: Page, span: SlowSpan) -> None:
    each = "" if span.first_step == span.last_step else " a step"
    normal = f"normally {duration(span.normal_ms * MS)}{each}"
    took = f"{duration((span.end - span.start) * SECOND)} ({normal})"
    details = (span.id, steps_of(span), None if span.rank is None else f"rank {span.rank}", took)
    page.line(
        f"{when(span.start)}  ", (shown_name(span.name), "bold"), *(f"  {d}" for d in details if d)
    )
    total_ms = sum(cause.excess_ms or 0 for cause in span.causes)
    for cause in span.causes:
        _show_cause(page, cause, total_ms, is_first=cause is span.causes[0])
    if span.causes:
        page.line(("try: ", "bold"), span.causes[0].advice, indent=3)
    else:
        page.line("That is within the normal range for its size.", indent=8)
    page.line()


def _show_straggler(page: Page, straggler: Straggler) -> None:
    waited = f"made the others wait {duration(straggler.excess_ms * MS)}"
    is_known = straggler.cause != "unknown"
    page.line(
        (f"{who_was_late(straggler)} {waited}: ", "bold"),
        (straggler.cause if is_known else "cause unknown", "bold red"),
        f" from {named(straggler.culprit)}" if straggler.culprit else "",
        (f"  (confidence {straggler.confidence:.2f})" if is_known else "", "dim"),
    )
    show_advice(page, straggler.evidence, straggler.advice)


def show_advice(page: Page, evidence: Sequence[str], advice: str) -> None:
    for line in evidence:
        page.line(line, indent=8)
    if advice:
        page.line(("try: ", "bold"), advice, indent=3)


def _show_groups(page: Page, incidents: Sequence[Incident], shows_all: bool) -> None:
    """In order of time. The worst of each cause, culprit and site stands for its repeats."""
    every = [cost for cost in costs(incidents) if cost.incidents]
    groups, has_many_hosts = (
        every[: _MANY if shows_all else _FEW],
        len({x.host for x in incidents}) > 1,
    )
    for cost in groups if len(incidents) > len(groups) > 1 or groups[2:] else ():
        cause, where = cost.example, profiles.where(cost.example.site)
        share = f"{cost.excess_ms / max(sum(one.excess_ms for one in every), 1):.0%}"
        kind = _OUTAGES.get(cost.incidents[0].method, "")
        amount = duration(cost.excess_ms * MS) if are_serial(incidents) else share
        page.line(
            f"{amount if cost.excess_ms else '':>9}  ",
            (cause.cause, "bold red"),
            f" from {named(cause.culprit)}" if cause.culprit else f"{where and ': '}{where}",
            (f"  ({counted(len(cost.incidents), 'incident')}{kind})", "dim"),
        )
    chosen = (
        [[one] for one in worst_first(incidents)[:_MANY]] if shows_all else _fitting(page, every)
    )
    for worst, *repeats in sorted(chosen, key=lambda same: same[0].start):
        page.line()
        show_incident(page, worst, with_host=has_many_hosts)
        if repeats:
            page.line(_repeats(repeats, has_many_hosts), indent=3)
    if hidden := len(incidents) - sum(map(len, chosen)):
        flag = "--json" if shows_all else "--all"
        page.line((f"{counted(hidden, 'more incident')} not shown; {flag} lists all.", "dim"))


def _fitting(page: Page, groups: list[Cost]) -> list[list[Incident]]:
    """Those with the worst incidents. The most urgent and the largest are always among them."""
    ordered = sorted((cost.incidents for cost in groups), key=lambda same: severity(same[0]))
    chosen, lines = list[list[Incident]](), page.lines
    for same in ordered[:_FEW]:
        if not chosen or lines <= _INCIDENTS_UNTIL:
            chosen.append(same)
            lines += _FEW + sum(1 + len(cause.evidence) for cause in same[0].causes)
    largest = min(ordered, key=lambda same: severity(same[0])[1:], default=None)
    return [*chosen, largest] if largest and largest not in chosen else chosen


def _repeats(repeats: list[Incident], with_hosts: bool) -> str:
    edges = (pick(repeats, key=lambda one: one.start) for pick in (min, max))
    first, last = (one._rows or when(one.start) for one in edges)
    parts = [f"and {len(repeats):,} more like it"]
    parts += filter(None, [toll(repeats)])
    parts.append(f"from {first} to {last}" if repeats[1:] else f"at {last}")
    if with_hosts:
        hosts = {one.host for one in repeats}
        parts.append(f"on {len(hosts)} hosts" if len(hosts) > 1 else f"on {hosts.pop()}")
    return ", ".join(parts)


def when(unix_s: float) -> str:
    if unix_s < RELATIVE_BELOW_S:
        return f"{unix_s:+.1f} s"
    return datetime.fromtimestamp(unix_s).strftime("%H:%M:%S.%f")[:-5]


def size_of(incident: Incident) -> str:
    if incident.failed_spans:
        until = "" if incident._rows else f", until {when(incident.end)}"
        return f"{incident.failed_spans:,} failed{until}"
    if incident.method == "restart":
        return counted(incident.slow_spans, "request")
    if not incident.slow_spans:
        return f"{duration(incident.excess_ms * MS)} lost" if incident.excess_ms else ""
    worst = f"{duration(incident.worst_ms * MS)} (normally {duration(incident.normal_ms * MS)})"
    lost = f", {toll([incident])}" if are_serial([incident]) else ""
    length = long_duration((incident.end - incident.start) * SECOND)
    if scraped := intervals_of(incident):
        return f"for {length}, {scraped}, a mean of up to {worst}{lost}"
    if incident.slow_spans == 1:
        return f"1 {incident._noun} took {worst}{lost}"
    return f"for {length}, {counted(incident.slow_spans, incident._noun)} took up to {worst}{lost}"


def steps_of(found: Incident | SlowSpan) -> str:
    if found.first_step is None or found.last_step is None:
        return ""
    if found.first_step == found.last_step:
        return f"step {found.first_step:,}"
    return f"steps {found.first_step:,} to {found.last_step:,}"


def intervals_of(incident: Incident) -> str:
    """Empty, unless it was found in scraped metrics."""
    if incident.slow_intervals is None:
        return ""
    held = counted(incident.slow_spans, incident.counted or "request")
    return f"{counted(incident.slow_intervals, 'slow interval')} with {held}"


def show_incident(page: Page, incident: Incident, *, with_host: bool = False) -> None:
    details = (
        incident.host if with_host else "",
        "" if incident.rank is None else f"rank {incident.rank}",
        "" if incident._rows else steps_of(incident),
        KINDS.get(incident.method, ""),
        size_of(incident),
    )
    page.line(
        f"{incident._rows or when(incident.start)}  ",
        (shown_name(incident.name), "bold"),
        *(f"  {d}" for d in details if d),
    )
    if not are_serial([incident]) and incident.causes[0].excess_ms:
        page.line(
            (f"times below are summed over those {incident.counted or incident._noun}s", "dim"),
            indent=3,
        )
    for cause in incident.causes:
        _show_cause(
            page,
            cause,
            incident.excess_ms,
            is_first=cause is incident.causes[0],
            is_seen=is_urgent(incident),
        )
    if incident.ruled_out:
        page.line((f"ruled out: {', '.join(incident.ruled_out)}", "dim"), indent=3)
    if incident.causes and incident.causes[0].advice:
        page.line(("try: ", "bold"), incident.causes[0].advice, indent=3)


def _show_cause(
    page: Page, cause: Cause, total_ms: float, *, is_first: bool, is_seen: bool = False
) -> None:
    share = None if cause.excess_ms is None else cause.excess_ms / max(total_ms, 1e-9)
    if share is not None and share < 0.05 and not is_first:
        return
    basis = ", by correlation only" if cause.excess_ms is None and not is_seen else ""
    confidence = "" if cause.cause == "unknown" else f"  (confidence {cause.confidence:.2f}{basis})"
    gpu = f" on {cause.gpu_uuid}" if cause.gpu_uuid else ""
    amount = "    " if share is None else f"{share:4.0%}"
    page.line(f"{amount}  ", (cause.cause, "bold red"), gpu, (confidence, "dim"), indent=2)
    for line in cause.evidence:
        page.line(line, indent=8)
