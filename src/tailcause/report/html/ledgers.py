"""Ledgers as the rows of a table: a slow span beside a normal one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tailcause.model.findings import Incident
from tailcause.model.states import State
from tailcause.model.verdicts import StateTimes
from tailcause.report.phrases import STATE_TEXT

_MIN_SHARE, _MAX_NAMES = 0.01, 3


@dataclass(frozen=True)
class Row:
    """Times are means for one span."""

    text: str
    normal_ms: float
    slow_ms: float


def rows(ledger: StateTimes) -> list[Row]:
    """What grew most comes first."""
    spans = max(ledger.spans, 1)
    found = [
        Row(text, ledger.normal_ms.get(state, 0) / spans, ledger.slow_ms.get(state, 0) / spans)
        for state, text in STATE_TEXT.items()
    ]
    least_ms = _MIN_SHARE * sum(row.slow_ms for row in found)
    large = [row for row in found if max(row.slow_ms, row.normal_ms) > least_ms]
    small = [row for row in found if row not in large]
    rest = Row("all else", sum(row.normal_ms for row in small), sum(row.slow_ms for row in small))
    large.sort(key=lambda row: row.normal_ms - row.slow_ms)
    return [*large, rest] if max(rest.slow_ms, rest.normal_ms) > least_ms / 10 else large


def overall(
    incidents: Sequence[Incident], ledgers: Mapping[str, StateTimes]
) -> dict[str, list[Row]]:
    """One table for each of the first names: a mean over different kinds of span means nothing."""
    by_name: dict[str, list[StateTimes]] = {}
    for incident in incidents:
        if incident.id in ledgers:
            by_name.setdefault(incident.name, []).append(ledgers[incident.id])
    return {name: rows(_total(by_name[name])) for name in list(by_name)[:_MAX_NAMES]}


def _total(parts: Sequence[StateTimes]) -> StateTimes:
    slow_ms: Counter[State] = Counter()
    normal_ms: Counter[State] = Counter()
    for part in parts:
        slow_ms.update(part.slow_ms)
        normal_ms.update(part.normal_ms)
    return StateTimes(sum(part.spans for part in parts), dict(slow_ms), dict(normal_ms))
