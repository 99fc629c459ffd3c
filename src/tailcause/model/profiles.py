"""What the analysis concludes about all spans of a name, about one span, and about two runs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tailcause.model.kinds import Interval, Outcome, SourceName
from tailcause.model.sites import Place
from tailcause.model.state_times import StateTimes
from tailcause.model.tables import Floats, Ints, Phase
from tailcause.model.verdicts import Fact, JobId, Part, Slowdown

QUANTILES = (0.5, 0.9, 0.99, 1)  # of Percentiles


class Percentiles(NamedTuple):
    p50_ns: float
    p90_ns: float
    p99_ns: float
    max_ns: float


class Histogram(NamedTuple):
    edges_ns: Ints
    counts: Ints

    @staticmethod
    def of(dur_ns: Floats, known: Percentiles, bins: int = 60) -> "Histogram":
        """For a chart. The quickest spans share its first bin."""
        least_ns = max(dur_ns.min(), known.p50_ns / 10, 1)
        edges_ns = np.geomspace(least_ns, max(known.max_ns, 2 * least_ns), bins + 1)
        counts = np.histogram(dur_ns, np.r_[-np.inf, edges_ns[1:-1], np.inf])[0]
        return Histogram(edges_ns.astype(np.int64), counts)


class Prediction(NamedTuple):
    ns: float
    range_ns: Interval

    def is_gain(self, now_ns: float) -> bool:
        """An interval that holds today's figure says nothing."""
        return max(self.ns, self.range_ns[1]) < now_ns


@dataclass(frozen=True)
class Share:
    """Some of a median span's time, or of the change in it. `part` may be a cause's name."""

    part: str
    ns: float
    place: Place | None = None
    p50_without_ns: float | None = None
    without_range_ns: Interval | None = None
    if_alone: Prediction | None = None  # of a rank, if it had to wait no longer for the others
    advice: Fact | None = None


@dataclass(frozen=True)
class PhaseShare:
    """Of a median step. `cause` is the part that kept the GPU idle longest."""

    phase: Phase
    ns: float
    idle_ns: float | None
    cause: str | None


@dataclass(frozen=True)
class TailPart:
    """Its excess is that of one of the slowest spans, on average."""

    part: Part
    p99_without_ns: float | None = None
    without_range_ns: Interval | None = None


@dataclass(frozen=True)
class Load:
    """Of a whole server. `what` names its bottleneck."""

    per_s: float
    utilisation: float | None = None
    capacity_per_s: float | None = None
    what: Fact | None = None
    place: Place | None = None
    is_main_part: bool = True  # of a request's time


@dataclass(frozen=True)
class TokenGaps:
    """Of `answers`, so many had a stall. All but the usual gap need each one's longest."""

    usual_ns: float
    answers: int
    longest_ns: float | None = None
    stalled: int | None = None
    stall_ns: float | None = None


@dataclass(frozen=True)
class SpanProfile:
    job: JobId
    host: str
    name: str
    source: SourceName
    count: int
    failed: int
    percentiles: Percentiles | None = None
    histogram: Histogram | None = None
    typical: tuple[Share, ...] = ()
    tail: tuple[TailPart, ...] = ()
    gpu_time: tuple[Share, ...] = ()
    phases: tuple[PhaseShare, ...] = ()
    load: Load | None = None
    token_gaps: TokenGaps | None = None
    states: StateTimes | None = None  # of usual spans, where the page is to be drawn
    noun: str = "span"


@dataclass(frozen=True)
class Single:
    """One span. It has no parts if it was not slow."""

    slowdown: Slowdown
    id: str | None
    has_the_time: bool = False  # that was asked for
    has_the_id: bool = False

    @property
    def is_asked_for(self) -> bool:
        """And not only as one of the slowest."""
        return self.has_the_time or self.has_the_id


@dataclass(frozen=True)
class Difference:
    """The changes are 95% intervals of the relative change."""

    before: SpanProfile
    after: SpanProfile
    outcome: Outcome
    p50_change: Interval | None
    p99_change: Interval | None
    failed_change: Interval | None  # of the share that failed, and not relative
    parts: tuple[Share, ...] = ()
    are_tails: bool = False  # the parts are of the slowest spans, as the median stayed
