"""Charts as the numbers that the page's script draws, within a budget for the whole file."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tailcause.model.findings import Incident
from tailcause.model.tables import Ints, Table
from tailcause.report.charts import Charts, Envelope
from tailcause.report.html.words import label
from tailcause.report.page import plain
from tailcause.report.phrases import STATE_TEXT

_MAX_VALUES = 420_000  # at most seven bytes each
_FAVOURED, _MIN_BINS, _MAX_MARKS = 3, 300, 5000


def data(
    worst: Sequence[Incident], listed: int, jobs: Sequence[Charts], origin_s: float
) -> dict[str, Any]:
    """The first `listed` incidents can be selected; the others are only marked."""
    worst = worst[:_MAX_MARKS]
    owners = {key: at for at, drawn in enumerate(jobs) for key in drawn.windows_s}
    homes = [owners[one.id] if one.id in owners else _home(one, jobs) for one in worst]
    # The hosts of the worst incidents come first, and get half of the budget.
    order = list(dict.fromkeys([at for at in homes if at is not None] + [*range(len(jobs))]))
    shown = []
    for place, at in enumerate(order):
        budget = _MAX_VALUES / 2 / len(order)
        budget += _MAX_VALUES / 2 / min(_FAVOURED, len(order)) if place < _FAVOURED else 0
        shown.append(_numbers(jobs[at], budget, origin_s))
    marks = []
    for number, (one, home) in enumerate(zip(worst, homes, strict=True), 1):
        drawn = None if home is None else jobs[home]
        window_s = (drawn and drawn.windows_s.get(one.id)) or (one.start, one.end)
        mark: dict[str, Any] = {
            "drawn": None if home is None else order.index(home),
            "name": plain(one.name.removesuffix(" (cold)")),
            "at": [round(t_s - origin_s, 3) for t_s in window_s],
        }
        if number <= listed:
            ledger = drawn and drawn.ledgers.get(one.id)
            causes = [
                c for c in one.causes if c.excess_ms is None or c.excess_ms > one.excess_ms / 7
            ]
            rank = "" if one.rank is None else f", rank {one.rank}"
            mark |= {
                "number": number,
                "text": plain(label(one) + rank),
                "causes": [cause.cause for cause in causes],
                "tids": ledger.tids if ledger else (),
            }
        marks.append(mark)
    return {"jobs": shown, "marks": marks}


def _home(incident: Incident, jobs: Sequence[Charts]) -> int | None:
    """The charts for an incident that was found outside any one host's diagnosis."""
    for at, drawn in enumerate(jobs):
        overlaps = drawn.edges_s[0] <= incident.end and incident.start <= drawn.edges_s[-1] + 1
        if drawn.host == incident.host and overlaps:
            return at
    return None


def _columns(drawn: Charts) -> int:
    states = sum(len(thread.shares) for thread in drawn.threads)
    envelopes = drawn.latencies, drawn.failures, drawn.memories, drawn.signals
    return 2 * (1 + sum(map(len, envelopes))) + states


def _numbers(drawn: Charts, budget: float, origin_s: float) -> dict[str, Any]:
    bins = len(drawn.edges_s) - 1
    is_cut = budget / _columns(drawn) < min(bins, _MIN_BINS)
    if is_cut:
        drawn = replace(drawn, latencies=drawn.latencies[:2], signals=drawn.signals[:2], threads=())
    firsts = np.arange(0, bins, math.ceil(bins * _columns(drawn) / budget))
    widths_s = np.diff(drawn.edges_s)

    def percent(shares: Table) -> Any:
        means = np.add.reduceat(shares * widths_s, firsts) / np.add.reduceat(widths_s, firsts)
        return np.rint(100 * means).astype(int).tolist()

    return {
        "host": plain(drawn.host),
        "is_cut": is_cut,
        "edges": np.round(drawn.edges_s[np.r_[firsts, bins]] - origin_s, 3).tolist(),
        "latencies": [_envelope(one, firsts) for one in drawn.latencies],
        "failures": [_envelope(one, firsts) for one in drawn.failures],
        "memories": [_envelope(one, firsts) for one in drawn.memories],
        "signals": [_envelope(one, firsts) for one in drawn.signals],
        "threads": [
            {
                "tid": thread.tid,
                "comm": plain(thread.comm),
                "lanes": [[STATE_TEXT[state], percent(s)] for state, s in thread.shares.items()],
            }
            for thread in drawn.threads
        ],
    }


def _envelope(envelope: Envelope, firsts: Ints) -> dict[str, Any]:
    return {
        "title": plain(envelope.title),
        "unit": envelope.unit,
        "causes": envelope.causes,
        "low": short(np.fmin.reduceat(envelope.low, firsts)),
        "high": short(np.fmax.reduceat(envelope.high, firsts)),
    }


def short(values: Table) -> list[float | None]:
    """Three significant digits, and None for what was not measured."""
    return [
        (round(v) if abs(v) >= 100 or v == 0 else float(f"{v:.3g}")) if math.isfinite(v) else None
        for v in np.round(values.astype(float), 4).tolist()
    ]
