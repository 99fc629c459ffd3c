"""The totals and phrases that the terminal and the page share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tailcause.model.findings import Cause, Culprit, Findings, Incident, Straggler
from tailcause.model.servers import BETWEEN_TOKENS
from tailcause.model.tables import MS, SECOND
from tailcause.model.units import counted, duration, long_duration


@dataclass
class Cost:
    """What one cause, culprit and site cost. `incidents` are those it leads, worst first."""

    example: Cause
    excess_ms: float = 0
    incidents: list[Incident] = field(default_factory=list)
    is_measured: bool = False


def is_urgent(incident: Incident) -> bool:
    """A fault, a hang, a crash or a run of failures comes before any loss of time."""
    return incident.method in ("event", "hang", "failures", "exit")


def is_of_waiting_rank(incident: Incident) -> bool:
    return incident.rank is not None and incident.causes[0].cause == "peer"


def severity(incident: Incident) -> tuple[bool, bool, float, int]:
    """The worst sorts first, and a late rank before those that waited for it."""
    size = -incident.excess_ms, -(incident.failed_spans or 0)
    return not is_urgent(incident), is_of_waiting_rank(incident), *size


def worst_first(incidents: Sequence[Incident]) -> list[Incident]:
    return sorted(incidents, key=severity)


def costs(incidents: Sequence[Incident]) -> list[Cost]:
    """Worst first. A culprit that restarts under a new pid is still the same one."""
    found: dict[tuple[object, ...], Cost] = {}
    first_keys: dict[tuple[object, ...], tuple[object, ...]] = {}
    for incident in worst_first(incidents):
        for cause in incident.causes:
            leads = cause is incident.causes[0]
            if cause.excess_ms is None and not leads:
                continue
            who = cause.culprit and (cause.culprit.comm, cause.culprit.owner)
            # Compiling again needs another cure than a start-up.
            cure = cause.cause == "cold_start" and cause.advice
            is_kernels = cause.cause == "application" and cause.site and cause.site.state == "gpu"
            outage = leads and is_urgent(incident) and incident.method
            kind = (cause.cause, who, cure, cause.gpu_uuid, bool(is_kernels), outage)
            # With a culprit, it matters little where the job was hit.
            site = None if who or cause.cause == "unknown" else cause.site
            where = (site.object, site._frame) if site else (None, None)
            key: tuple[object, ...] = (kind, where)
            if where == (None, None):  # too few samples for a site: most likely one more of those
                key = first_keys.get(kind, key)
            first_keys.setdefault(kind, key)
            cost = found.setdefault(key, Cost(cause))
            # Correlation cannot split an incident, so its best guess stands for all of it.
            cost.excess_ms += incident.excess_ms if cause.excess_ms is None else cause.excess_ms
            cost.is_measured |= cause.excess_ms is not None
            if leads:
                cost.example = cost.example if cost.incidents else cause
                cost.incidents.append(incident)
    return sorted(
        found.values(), key=lambda cost: (not any(map(is_urgent, cost.incidents)), -cost.excess_ms)
    )


def are_serial(incidents: Sequence[Incident]) -> bool:
    """Requests that wait side by side lose more time, in sum, than passes."""
    return all(x.excess_ms <= 1000 * (x.end - x.start) + 1 or not x.slow_spans for x in incidents)


def toll(incidents: Sequence[Incident]) -> str:
    """The time lost, or else how long they lasted and how many they hit."""
    if are_serial(incidents):
        # Ranks wait for each other, so all of them lose the same time.
        by_rank: dict[int | None, float] = defaultdict(float)
        for one in incidents:
            by_rank[one.rank] += one.excess_ms
        lost_ms = by_rank.pop(None, 0) + max(by_rank.values(), default=0)
        return f"{duration(lost_ms * MS)} lost" if lost_ms else ""
    length_s = until_s = 0.0
    for one in sorted(incidents, key=lambda one: one.start):
        length_s += max(one.end - max(one.start, until_s), 0)
        until_s = max(until_s, one.end)
    nouns = {one.counted or one._noun for one in incidents}
    hit = counted(
        sum(x.slow_spans for x in incidents), "span" if nouns - {min(nouns)} else min(nouns)
    )
    return f"{hit} slow for {long_duration(length_s * SECOND)}"


def tally(findings: Findings) -> str:
    """One sentence on all the incidents."""
    nouns = {one._noun for one in findings.profiles}
    spans = counted(findings.spans, nouns.pop() if len(nouns) == 1 else "span")
    if findings.intervals:
        spans = f"{counted(findings.spans, 'request')} over " if findings.spans else ""
        spans += counted(findings.intervals, "scraped interval")
    small = ""
    if findings.small_incidents:
        small = f" --min-loss-ms hides {findings.small_incidents:,} more."
    if not findings.incidents:
        has_more = findings.stragglers or findings.hangs or findings.trends
        return f"No {'other ' if has_more else ''}incidents, in {spans}.{small}"
    parts = [counted(len(findings.incidents), "incident")]
    most = max(costs(findings.incidents), key=lambda cost: len(cost.incidents), default=None)
    count = len(most.incidents) if most else 0
    if most and count >= max(len(findings.incidents) / 2, 2) and most.example.cause != "unknown":
        amount = "all" if count == len(findings.incidents) else f"{count:,}"
        parts.append(f"{amount} from the same {_source(most.example)}")
    if failed := sum(incident.failed_spans or 0 for incident in findings.incidents):
        parts.append(f"{failed:,} failed")
    parts += filter(None, [toll(findings.incidents)])
    return f"{', '.join(parts)}, in {spans}.{small}"


def _source(cause: Cause) -> str:
    return f"process ({cause.culprit.comm})" if cause.culprit else "cause"


def shown_name(name: str) -> str:
    """That series has all of an answer's gaps together, and not each."""
    return name.replace(f" ({BETWEEN_TOKENS})", f" ({BETWEEN_TOKENS}, summed)")


def named(culprit: Culprit) -> str:
    return f"{culprit.comm} ({culprit.owner})" if culprit.owner else culprit.comm


def who_was_late(straggler: Straggler) -> str:
    if straggler.scope == "node":
        return f"Rank {straggler.rank}, like every rank on {straggler.host or 'its host'},"
    return f"Rank {straggler.rank}" + (f" on {straggler.host}" if straggler.host else "")
