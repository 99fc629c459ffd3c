"""Each job's last few seconds, for the live view."""

import numpy as np

from tailcause.agent import tenants
from tailcause.diagnosis import ledger, threads
from tailcause.diagnosis.timeline import Timelines
from tailcause.model.tables import MS, State, groups
from tailcause.model.telemetry import Telemetry
from tailcause.model.updates import Status

_MAX_SPANS = 500


def of(recent: Telemetry, jobs: list[str]) -> list[Status]:
    timelines, found = Timelines(recent), []
    for job in jobs:
        view = tenants.view(recent, job)
        for name, rows in groups(view["spans"]["name"]).items():
            spans = view["spans"][rows]
            dur_ms = (spans["end_ns"] - spans["start_ns"]) / MS
            spans = spans[-_MAX_SPANS:]
            tids = threads.resolve(spans, view, timelines)[0]
            by_state = ledger.by_state(ledger.pieces(timelines, spans, tids, np.ones(len(spans))))
            shares = dict(zip(State, (by_state / max(by_state.sum(), 1)).tolist(), strict=True))
            median_ms, p99_ms = np.quantile(dur_ms, [0.5, 0.99]).tolist()
            found.append(
                Status(job, view.label("span", name), len(rows), median_ms, p99_ms, shares)
            )
    return found
