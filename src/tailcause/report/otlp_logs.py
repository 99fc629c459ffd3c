"""An update as an OTLP log record, in the protocol's JSON form."""

import json
from typing import Any

from tailcause.model.tables import SECOND
from tailcause.model.updates import Update
from tailcause.report.lines import as_text

_WARNING = 13


def _attributes(values: dict[str, str | float | None]) -> list[dict[str, Any]]:
    return [
        {"key": key, "value": {"stringValue" if isinstance(value, str) else "doubleValue": value}}
        for key, value in values.items()
        if value is not None
    ]


def as_otlp(update: Update) -> str:
    incident, cause = update.incident, update.incident.causes[0]
    fields: dict[str, str | float | None] = {
        "id": incident.id,
        "state": update.state,
        "job": update.job,
        "name": incident.name,
        "excess_ms": incident.excess_ms,
        "cause": cause.cause,
        "confidence": cause.confidence,
        "culprit": cause.culprit.comm if cause.culprit else None,
    }
    record = {
        "timeUnixNano": str(int(incident.start * SECOND)),
        "severityNumber": _WARNING,
        "body": {"stringValue": as_text(update)},
        "attributes": _attributes({f"tailcause.{key}": value for key, value in fields.items()}),
    }
    resource = {
        "attributes": _attributes({"service.name": "tailcause", "host.name": incident.host})
    }
    return json.dumps(
        {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": [record]}]}]}
    )
