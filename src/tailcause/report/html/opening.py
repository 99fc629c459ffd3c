"""The first screen: what is urgent, then the whole run, then the worst incident."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from signal import SIGINT, SIGTERM

from tailcause.model.findings import Ending, Findings, Incident
from tailcause.model.units import counted
from tailcause.report import decay, lead, profiles, summary, terminal
from tailcause.report.html.times import Times
from tailcause.report.html.words import blame, capital, ms, summed

_MAX_ENDINGS = 4


@dataclass(frozen=True)
class Point:
    """The first one's headline is the page's."""

    headline: str
    lines: Sequence[str] = ()
    evidence: Sequence[str] = ()
    advice: Sequence[str] = ()
    budget: Sequence[lead.Line] = ()
    link: tuple[str, str] | None = None  # an element's id, and the words for it
    note: str = ""  # on the evidence
    is_urgent: bool = False


def points(findings: Findings, times: Times) -> list[Point]:
    """There is always one."""
    hangs = decay.worst_hangs(findings)
    numbered = list(enumerate(summary.worst_first(findings.incidents), 1))
    numbered = [(number, one) for number, one in numbered if not decay.is_of_hang(one, hangs)]
    # The worst of each kind: an outage is not told by the hang that came after it.
    kinds = {one.method: (n, one) for n, one in reversed(numbered) if summary.is_urgent(one)}
    urgent = [_urgent(*pair, times) for pair in sorted(kinds.values())]
    found = [*_stops(findings, times), *urgent, *_straggler(findings), *_whole_run(findings)]
    slow = (x for x in numbered if not (summary.is_urgent(x[1]) or _is_of_rank(x[1], findings)))
    if worst := next(slow, None):
        found.append(_slowdown(*worst, times, is_alone=len(numbered) == 1))
    if replaced := _endings(findings, times, have_failed=False):
        found.append(Point("Some of the job's processes ended.", replaced))
    if found:
        return list(_with_advice_once(found))
    if findings.remarks:
        return [Point("No single rank or time period stands out.")]
    return [
        Point(f"No {'period' if findings.intervals else 'group of spans'} was slower than usual.")
    ]


def _with_advice_once(found: list[Point]) -> Iterator[Point]:
    given: set[str] = set()
    for point in found:
        yield replace(point, advice=[text for text in point.advice if text not in given])
        given.update(point.advice)


def _stops(findings: Findings, times: Times) -> Iterator[Point]:
    """The worst hang, and the processes that died. After a hang, they were killed for it."""
    lines = _endings(findings, times, have_failed=True)
    is_out_of_memory = any(one.out_of_memory for one in findings.endings)
    for hang in decay.worst_hangs(findings)[:1]:
        own = [f"It made no progress from {times.at(hang.since)}."]
        if not (hang.recovered or is_out_of_memory):
            own, lines = own + lines, []
        headline, advice = decay.hang_headline(hang), list(filter(None, [hang.advice]))
        yield Point(headline, [" ".join(own)], hang.evidence, advice, is_urgent=True)
    if is_out_of_memory:
        yield Point("The job ran out of memory.", lines, is_urgent=True)
    elif lines:
        yield Point("A process of the job failed.", lines, is_urgent=True)


def _endings(findings: Findings, times: Times, *, have_failed: bool) -> list[str]:
    """A worker that a server replaces by plan has not failed."""
    told = {text for one in findings.incidents for cause in one.causes for text in cause.evidence}
    endings = [
        one
        for one in sorted(findings.endings, key=lambda one: not one.out_of_memory)
        if one._text and one._text not in told
        if have_failed == bool(one.out_of_memory or (one.status != 0 and not _was_asked(one)))
    ]
    lines = [f"At {times.at(one.time)}, {one._text}." for one in endings[:_MAX_ENDINGS]]
    if more := len(endings[_MAX_ENDINGS:]):
        lines.append(f"{counted(more, 'more process exit')} not shown; --json lists all.")
    return lines


def _was_asked(ending: Ending) -> bool:
    """Or no one saw how it ended, and another took over."""
    is_gentle = ending.status is None and ending.signal in (None, SIGINT, SIGTERM)
    return is_gentle and ending.replaced_by is not None


def _straggler(findings: Findings) -> Iterator[Point]:
    hangs = decay.worst_hangs(findings)
    if late := [one for one in findings.stragglers if not decay.is_of_hang(one, hangs)]:
        worst, *others = late
        why = "" if worst.cause == "unknown" else f", because of {blame(worst)}"
        yield Point(
            f"{summary.who_was_late(worst)} made the others wait {ms(worst.excess_ms)}{why}.",
            [
                f"{counted(len(others), 'other rank')} also ran late."
                if others
                else "No other rank stands out."
            ],
            worst.evidence,
            list(filter(None, [worst.advice])),
            link=("ranks", "See the ranks"),
        )


def _is_of_rank(incident: Incident, findings: Findings) -> bool:
    """Whether a straggler's point has told of it: its own trouble, or another's wait for it."""
    cause = incident.causes[0].cause
    return incident.rank is not None and any(
        cause == "peer" or (one.rank, one.cause) == (incident.rank, cause)
        for one in findings.stragglers[:1]
    )


def _whole_run(findings: Findings) -> Iterator[Point]:
    budget, steady = lead.budget_of(findings), profiles.steady_loss(findings)
    if served := lead.server_lines(findings):
        yield Point(served[0], served[1:])
    if budget:
        lines = [profiles.headline(*steady)] if steady else []
        parts = lead.budget_lines(budget)
        yield Point(lead.budget_headline(budget), lines, advice=lead.changes(budget), budget=parts)
    for trend, more in decay.leading_trends(findings.trends):
        lines = [f"{more:,} more like it; --json lists all."] if more else []
        yield Point(decay.trend_headline(trend), lines, trend.evidence, [trend.advice])
    if steady and not budget:
        evidence = list(filter(None, [profiles.part_words(steady[1])]))
        yield Point(profiles.headline(*steady), evidence=evidence)


def _urgent(number: int, incident: Incident, times: Times) -> Point:
    cause = incident.causes[0]
    where = "" if incident.rank is None else f" at rank {incident.rank}"
    where += f" on {incident.host}" if incident.host else ""
    why = "" if cause.cause == "unknown" else f", because of {blame(cause)}"
    headline = {
        "exit": f"A process of the server crashed{where}.",
        "failures": f"{incident.failed_spans or 0:,} requests in a row failed{where}{why}.",
        "event": f"{capital(blame(cause))} was reported{where}.",
    }.get(incident.method, f"The {'server' if incident.failed_spans else 'job'} hung{where}{why}.")
    return _of_incident(headline, number, incident, times)


def _slowdown(number: int, incident: Incident, times: Times, *, is_alone: bool) -> Point:
    cause = incident.causes[0]
    which = "the one incident" if is_alone else "the worst slowdown"
    if cause.cause == "unknown":
        headline = f"The evidence does not explain {which}."
    elif cause.excess_ms is None:
        headline = f"{capital(blame(cause))} may explain {which}, based on correlation only."
    elif (share := cause.excess_ms / max(incident.excess_ms, 0.1)) < 0.8:
        headline = f"{capital(blame(cause))} caused {share:.0%} of {which}."
    else:
        headline = f"{capital(blame(cause))} caused {which}."
    return _of_incident(headline, number, incident, times)


def _of_incident(headline: str, number: int, incident: Incident, times: Times) -> Point:
    cause, name = incident.causes[0], summary.shown_name(incident.name)
    steps = "" if incident._rows else terminal.steps_of(incident)
    where = filter(None, (name, steps, f"at {times.of(incident)}"))
    return Point(
        headline,
        [": ".join(filter(None, (", ".join(where), terminal.size_of(incident)))) + "."],
        cause.evidence,
        list(filter(None, [cause.advice])),
        note=summed(incident),
        link=(f"incident-{number}", f"Open incident {number}"),
        is_urgent=summary.is_urgent(incident),
    )
