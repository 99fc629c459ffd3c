"""An update as one line, for a log."""

import json
from datetime import datetime

from tailcause.model.tables import MS, SECOND
from tailcause.model.units import counted, duration, long_duration
from tailcause.model.updates import Update
from tailcause.report.page import plain
from tailcause.report.summary import are_serial, shown_name
from tailcause.report.terminal import KINDS, intervals_of


def as_json(update: Update) -> str:
    return json.dumps(update.to_dict(), allow_nan=False)


def headline(update: Update) -> str:
    incident, cause = update.incident, update.incident.causes[0].cause
    subject = f"{update.job}: {shown_name(incident.name)}"
    failed = f"had {counted(count, 'request')} fail" if (count := incident.failed_spans) else ""
    if update.is_down:
        return f"{update.job} is down, and no longer watched"
    if incident.method == "restart" and update.state == "closed":
        return (
            f"{subject} may still be slower since its restart, but that latency is now treated as "
            "normal"
        )
    kind = "lost a process" if incident.method == "exit" else KINDS.get(incident.method)
    if what := " and ".join(filter(None, (kind, failed))):
        what = f"is {what}" if incident.method == "restart" else what
        return f"{subject} {what}{'' if cause == 'unknown' else f', because of {cause}'}"
    scraped = f", in {text}," if (text := intervals_of(incident)) else ""
    if not are_serial([incident]):
        length = long_duration((incident.end - incident.start) * SECOND)
        hit = text or counted(incident.slow_spans, incident._noun)
        return f"{subject} was slow for {length} ({hit}), because of {cause}"
    return f"{subject}{scraped} lost {duration(incident.excess_ms * MS)} to {cause}"


def as_text(update: Update) -> str:
    incident, cause = update.incident, update.incident.causes[0]
    is_first = update.state == "open" and not update.is_worse
    unix = incident.start if is_first else incident.end
    when = datetime.fromtimestamp(unix).astimezone().isoformat(timespec="seconds")
    state = "worse" if update.is_worse else update.state
    return plain(
        f"{when} {state} {incident.id} {headline(update)} ({'; '.join(cause.evidence)}). "
        f"Try: {cause.advice}"
    )
