"""Sorts spans into series that each have a baseline of their own."""

import numpy as np

from tailcause.diagnosis import stuck
from tailcause.model.tables import SPANS, Activity, Call, State, Table, convert, groups
from tailcause.model.telemetry import Telemetry


def split(spans: Table, telemetry: Telemetry) -> dict[str, Table]:
    if len(overdue := stuck.overdue(telemetry)):
        spans = np.concatenate([spans, overdue])
        spans = spans[np.argsort(spans["end_ns"], kind="stable")]
    spans = spans.compress(~_were_frozen(spans, telemetry))
    series = {}
    for number, rows in groups(spans["name"]).items():
        name, named = telemetry.label("span", number), spans.take(rows)
        if np.mean(named["first_token_ns"] > 0) < 0.5:
            series[name] = named
            continue
        # The wait for the first token grows with the prompt, and the rest with the answer.
        named = named[named["first_token_ns"] > 0]
        first_ns = named["start_ns"] + named["first_token_ns"]
        waits = convert(
            named,
            SPANS,
            end_ns=first_ns,
            queue_ns=np.minimum(named["queue_ns"], named["first_token_ns"]),
        )
        series[f"{name} (first token)"] = waits[np.argsort(first_ns, kind="stable")]
        rest = convert(named, SPANS, start_ns=first_ns, queue_ns=0, size=named["tokens"])
        series[f"{name} (between tokens)"] = rest[named["tokens"] > 1]
    return series


def _were_frozen(spans: Table, telemetry: Telemetry) -> Table:
    """Platforms freeze idle containers on purpose, so a span left open meanwhile is no spike."""
    marks, rows = telemetry["activities"], telemetry["ledger"]
    frozen = rows[(rows["state"] == State.STOPPED) & (rows["what"] == Call.FREEZER)]
    t_ns = np.sort(
        np.r_[
            marks["end_ns"][marks["kind"] == Activity.FROZEN],
            (frozen["start_ns"] + frozen["end_ns"]) // 2,
        ]
    )
    return np.asarray(
        np.searchsorted(t_ns, spans["start_ns"]) < np.searchsorted(t_ns, spans["end_ns"])
    )
