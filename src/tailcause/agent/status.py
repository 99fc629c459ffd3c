"""Each job's last few seconds, for the live view."""

import numpy as np

from tailcause.analysis.job import Job
from tailcause.analysis.series import Series
from tailcause.analysis.side import Side
from tailcause.analysis.timelines.pieces import by_state
from tailcause.model.states import State
from tailcause.model.tables import MS, groups, lengths_ns
from tailcause.model.telemetry import Telemetry
from tailcause.model.updates import Status
from tailcause.model.verdicts import JobId

_MAX_SPANS = 500


def of(recent: Telemetry, jobs: list[str]) -> list[Status]:
    found = []
    for tenant, job in Job(recent, JobId()).tenants().items():
        spans = job.outline["spans"]
        for number, rows in groups(spans["name"]).items() if tenant in jobs else ():
            series = Series.of(job, job.outline.label("span", number), spans[rows[-_MAX_SPANS:]])
            spent_ns = by_state(Side.of((series, np.ones(len(series))))[0].pieces)
            shares = dict(zip(State, (spent_ns / max(spent_ns.sum(), 1)).tolist(), strict=True))
            median_ms, p99_ms = np.quantile(lengths_ns(spans[rows]) / MS, [0.5, 0.99]).tolist()
            found.append(Status(tenant, series.name, len(rows), median_ms, p99_ms, shares))
    return found
