"""The findings in plain words."""

from tailcause.model.causes import CAUSES, CauseName
from tailcause.model.findings import Cause, Incident, Profile, Straggler
from tailcause.model.kinds import Interval
from tailcause.model.tables import MS, SECOND
from tailcause.model.units import counted, duration, long_duration
from tailcause.report import profiles
from tailcause.report.summary import are_serial, is_urgent, named

METHODS = {
    "ledger": "Measured from where the job's own threads spent their time.",
    "correlation": "By correlation only: this rose with the latency, but may not be the cause.",
    "trace": "From the profiler's trace.",
    "sizes": "From the sizes of the spans.",
    "queue_times": "From the queue times that the server reported.",
    "event": "A reported event, listed even if nothing was slow.",
    "baseline": "Measured against the baseline recording.",
    "failures": "From the requests that failed.",
    "exit": "A process of the server crashed.",
    "hang": "The job stopped making progress.",
}
_KINDS = {"hang": "hang", "exit": "crash", "event": "fault", "failures": "failures"}


def ms(value_ms: float) -> str:
    return duration(value_ms * MS) if abs(value_ms) >= 0.001 else "0 ms"


def seconds(value_s: float) -> str:
    return long_duration(value_s * SECOND)


def cause_text(name: CauseName) -> str:
    return CAUSES[name].title


def blame(cause: Cause | Straggler) -> str:
    if not cause.culprit:
        return cause_text(cause.cause)
    what = "late replies" if cause.cause == "peer" else cause_text(cause.cause)
    return f"{what} from {named(cause.culprit)}"


def interval(range_ms: Interval | None) -> str:
    return profiles.between(range_ms) if range_ms else "-"


def usual_parts(profile: Profile) -> str:
    parts = (f"{profiles.ms(one.ms)} {profiles.title(one.part)}" for one in profile.typical[:3])
    return ", ".join(parts) or profiles.figures(profile).replace("   ", " · ")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def share(cause: Cause, total_ms: float) -> str:
    return f"{(cause.excess_ms or 0) / max(total_ms, 0.1):.0%}"


def summed(incident: Incident) -> str:
    """A warning, where the evidence may give more time than passed."""
    if are_serial([incident]) or incident.causes[0].excess_ms is None:
        return ""
    noun = incident.counted or incident._noun
    return f"These times are summed over {noun}s that waited at the same time."


def label(incident: Incident) -> str:
    """Its cause, or failing that, what happened."""
    cause = incident.causes[0]
    is_unknown = cause.cause == "unknown" and is_urgent(incident)
    return f"{_KINDS[incident.method]}, cause unknown" if is_unknown else blame(cause)


def extent(incident: Incident) -> list[str]:
    """How long it lasted, and how many it hit."""
    length = seconds(incident.end - incident.start)
    if incident.failed_spans:
        return [length, f"{incident.failed_spans:,} failed"]
    if is_urgent(incident):
        kind = _KINDS[incident.method]
        return [length, kind] if incident.method == "hang" else [kind]
    return [length, counted(incident.slow_spans, incident.counted or incident._noun)]
