"""Latency histograms, laid out here so that a page's size does not depend on its spans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tailcause.model import thresholds as T
from tailcause.model.findings import Findings, Profile, SlowSpan
from tailcause.model.profiles import Difference, SpanProfile
from tailcause.model.result import Result
from tailcause.model.units import duration
from tailcause.report import profiles
from tailcause.report.findings import slow_span
from tailcause.report.html import flames, ledgers
from tailcause.report.html.flames import Flames

_MAX_PROFILES, _MAX_SINGLES, _TICKS = 6, 100, 5
_MAX_RANKS, _MAX_FLAMES = 16, 20


@dataclass(frozen=True)
class Chart:
    """Places and sizes are percentages of the chart. Both axes are logarithmic."""

    bars: list[tuple[float, float, float, str]]  # left, width, height and title
    levels: list[tuple[float, str]]
    ticks: list[tuple[float, str]]
    marks: list[tuple[float, int, str]]  # a single span's place, number and title


@dataclass(frozen=True)
class Card:
    profile: Profile
    chart: Chart | None
    flames: Flames | None


@dataclass(frozen=True)
class SpanCard:
    span: SlowSpan
    rows: list[ledgers.Row]
    flames: Flames | None


def shown(findings: Findings, result: Result) -> list[tuple[Card, list[Card]]]:
    """For each name, the profile that stands for it, and every rank's with the stragglers first."""
    data = dict(zip(map(id, findings.profiles), result.profiles, strict=False))
    late = [one.rank for one in findings.stragglers]

    def card(profile: Profile) -> Card:
        if (own := data.get(id(profile))) is None:
            return Card(profile, None, None)
        marks = [
            (one.slowdown.worst_ns, number)
            for number, one in enumerate(result.singles[:_MAX_SINGLES], 1)
            if (one.slowdown.job, one.slowdown.name) == (own.job, own.name)
        ]
        stacks = flames.of_spans(own.states, "A usual span") if own.states else None
        return Card(profile, _chart(own, [own], marks), stacks)

    def ranks_like(first: Profile) -> list[Card]:
        same = [x for x in findings.profiles if x.name == first.name and x.rank is not None]
        same.sort(key=lambda one: (one.rank not in late, not one.typical, one.rank))
        return list(map(card, same[:_MAX_RANKS])) if first.rank is not None and same[1:] else []

    firsts = profiles.costliest(findings.profiles)[:_MAX_PROFILES]
    return [(card(first), ranks_like(first)) for first in firsts]


def singles(result: Result) -> list[SpanCard]:
    found = []
    for number, one in enumerate(result.singles[:_MAX_SINGLES]):
        times = one.slowdown.states
        stacks = flames.of_spans(times, "This span") if times and number < _MAX_FLAMES else None
        found.append(SpanCard(slow_span(one), ledgers.rows(times) if times else [], stacks))
    return found


def side_by_side(found: Difference) -> list[Chart | None]:
    both = found.before, found.after
    return [_chart(one, both, []) for one in both]


def _chart(
    profile: SpanProfile, on_axis: Sequence[SpanProfile], marks: list[tuple[float, int]]
) -> Chart | None:
    if profile.histogram is None or profile.percentiles is None or profile.count < T.MIN_SPANS:
        return None
    every = np.concatenate([one.histogram.edges_ns for one in on_axis if one.histogram])
    low, high = np.log([every.min(), every.max()])

    def x(ns: float) -> float:
        return round(float(np.clip(100 * (np.log(max(ns, 1)) - low) / (high - low), 0, 100)), 2)

    (edges_ns, counts), usual = profile.histogram, profile.percentiles
    heights = (100 * np.log1p(counts) / np.log1p(counts.max())).round(1).tolist()
    bars = [
        (x(a), round(x(b) - x(a), 2), height, f"{count:,} from {duration(a)} to {duration(b)}")
        for a, b, count, height in zip(edges_ns, edges_ns[1:], counts, heights, strict=False)
        if count
    ]
    return Chart(
        bars,
        [(x(usual.p50_ns), "median"), (x(usual.p99_ns), "p99")],
        [(x(ns), duration(ns)) for ns in np.exp(np.linspace(low, high, _TICKS))],
        [(x(ns), number, duration(ns)) for ns, number in reversed(marks)],
    )
