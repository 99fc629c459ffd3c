"""Finds an incident in a log whose times do not lead there."""

from dataclasses import replace

import numpy as np

from tailcause.importers.log import LatencyLog
from tailcause.model.findings import Incident
from tailcause.model.tables import SECOND

_ROUNDING_NS, _NEIGHBOURS = 2000, 3


def with_rows(incident: Incident, logs: list[LatencyLog]) -> Incident:
    """Says which steps they were, or which rows of a log with no dates."""
    log = logs[0] if len(logs) == 1 else None
    if log is None or not log.place or not incident.causes:
        return incident
    spans, edges_ns = log.spans, (incident.start * SECOND, incident.end * SECOND)
    if not log.is_relative and not log.has_steps:
        return incident
    # Such logs are in the order of time, and an incident's times are rounded.
    first = int(np.searchsorted(spans["end_ns"], int(edges_ns[0]) + _ROUNDING_NS))
    last = int(np.searchsorted(spans["start_ns"], int(edges_ns[1]) - _ROUNDING_NS)) - 1
    if incident.failed_spans and "failed" in (spans.dtype.names or ()):  # they may take no time
        first = int(np.searchsorted(spans["end_ns"], int(edges_ns[0]) - _ROUNDING_NS))
        last = int(np.searchsorted(spans["start_ns"], int(edges_ns[1]) + _ROUNDING_NS))
        rows = first + np.flatnonzero(spans["failed"][first:last])
        first, last = (int(rows[0]), int(rows[-1])) if len(rows) else (1, 0)
    elif log.has_steps:  # whole-second dates make neighbours overlap
        near = np.arange(max(first - _NEIGHBOURS, 0), min(last + _NEIGHBOURS + 1, len(spans)))
        if not len(near):
            return incident
        first, last = (
            int(near[np.abs(spans[edge][near] - t_ns).argmin()])
            for edge, t_ns in zip(("start_ns", "end_ns"), edges_ns, strict=True)
        )
    if first > last:
        return incident
    low, high, (cause, *others) = first + 1, last + 1, incident.causes
    if log.has_steps:
        low, high = spans["step"][first] - int(spans["size"][first]), spans["step"][last] - 1
    text = f"{log.place} {low}" if low == high else f"{log.place}s {low} to {high}"
    cause = replace(cause, evidence=(*cause.evidence, f"{text} in {log.path.name}"))
    return replace(incident, causes=(cause, *others), _rows=text if log.is_relative else "")
