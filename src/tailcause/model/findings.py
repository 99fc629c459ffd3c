"""What a diagnosis returns. The field names are those of `diagnose --json`."""

from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal

from tailcause.model.causes import CauseName
from tailcause.model.kinds import Interval, Outcome, SourceName
from tailcause.model.sites import SiteState

_ONLY_IF_SET = (
    "gpu_uuid",
    "slow_intervals",
    "counted",
    "intervals",
    "gpu_time",
    "failed_spans",
    "phases",
    "token_gaps",
)


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """A process. `pid` is None when it is outside the recorder's PID namespace."""

    pid: int | None
    comm: str
    cgroup: str | None = None
    owner: str | None = None


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where a cause's time was spent. What is not known is None. `stack` is innermost first."""

    state: SiteState | None = None
    call: str | None = None
    object: str | None = None
    stack: tuple[str, ...] | None = None
    _frame: str | None = field(default=None, repr=False, compare=False)  # the user's own


@dataclass(frozen=True, kw_only=True)
class Cause:
    """One share of an incident. `excess_ms` is None when only correlation supports it."""

    cause: CauseName
    excess_ms: float | None
    confidence: float
    culprit: Culprit | None = None
    evidence: tuple[str, ...] = ()
    advice: str = ""
    gpu_uuid: str | None = None
    site: Site | None = None
    _interference_ms: float = field(default=0, repr=False, compare=False)  # this node's doing


@dataclass(frozen=True, kw_only=True)
class Incident:
    """A stretch of slow spans of one name. Times are Unix seconds; causes come worst first.

    From scraped metrics, the durations are intervals' means, and `slow_spans` is how many of
    `counted` the `slow_intervals` held.
    """

    id: str
    name: str
    host: str
    start: float
    end: float
    slow_spans: int
    excess_ms: float
    normal_ms: float
    worst_ms: float
    method: str
    ruled_out: tuple[CauseName, ...]
    causes: tuple[Cause, ...]
    rank: int | None = None
    slow_intervals: int | None = None
    counted: Literal["request", "token"] | None = None
    failed_spans: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    _rows: str = field(default="", repr=False, compare=False)  # as "rows 61 to 68", if undated
    _noun: str = field(default="span", repr=False, compare=False)
    _is_tentative: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Straggler:
    """A rank that made the others wait. With `scope` "node", its whole host was slow."""

    rank: int
    excess_ms: float
    cause: CauseName
    confidence: float = 0
    culprit: Culprit | None = None
    host: str | None = None
    scope: Literal["rank", "node"] = "rank"
    evidence: tuple[str, ...] = ()
    advice: str = ""
    site: Site | None = None


@dataclass(frozen=True, kw_only=True)
class TypicalPart:
    """Some of a median span's time. `part` is cpu, gpu, disk, network, sleep or a cause."""

    part: str
    ms: float
    p50_without_ms: float | None = None
    without_range_ms: Interval | None = None
    site: Site | None = None
    advice: str | None = None


@dataclass(frozen=True, kw_only=True)
class StepPhase:
    """Some of a median step, on the GPU's clock. `cause` is the part of `typical` that kept the GPU
    idle longest in it."""

    phase: str
    ms: float
    gpu_idle_ms: float | None
    cause: str | None = None


@dataclass(frozen=True, kw_only=True)
class TailCause(Cause):
    """`excess_ms` is what one of the slowest spans loses to it, on average."""

    p99_without_ms: float | None = None
    without_range_ms: Interval | None = None


@dataclass(frozen=True, kw_only=True)
class Load:
    """A whole server's, with all its routes. At `capacity_per_s` the bottleneck would be full."""

    per_s: float
    utilisation: float | None
    capacity_per_s: float | None
    bottleneck: str | None
    site: Site | None
    _is_main_part: bool = field(default=True, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class TokenGaps:
    """`stalled` of the answers had a far longer gap than usual, and `stall_ms` is their median."""

    usual_ms: float
    longest_ms: float | None
    answers: int
    stalled: int | None
    stall_ms: float | None


@dataclass(frozen=True, kw_only=True)
class Ending:
    """A process that failed, or a worker that was replaced. What was not seen is None."""

    pid: int | None
    comm: str
    rank: int | None
    time: float
    status: int | None
    signal: int | None
    out_of_memory: bool | None
    replaced_by: int | None
    no_worker_s: float | None
    failed_spans: int
    _text: str = field(default="", repr=False, compare=False)  # empty if it is not worth a line


@dataclass(frozen=True, kw_only=True)
class RankGroup:
    """Ranks that stand in one place. `site` is where their wait ends."""

    ranks: tuple[int, ...]
    step: int | None
    site: Site | None


@dataclass(frozen=True, kw_only=True)
class Hang:
    """A time in which no process of a job made progress. The odd group comes first."""

    name: str
    since: float
    seconds: float | None
    recovered: bool
    ranks_at_fault: tuple[int, ...]
    groups: tuple[RankGroup, ...]
    evidence: tuple[str, ...]
    advice: str
    _has_remark: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Trend:
    """`first` and `last` are in milliseconds or bytes. `limit_in_s` counts from `end`."""

    name: str
    host: str
    rank: int | None
    of: Literal["duration", "memory", "gpu_memory"]
    start: float
    end: float
    first: float
    last: float
    limit_in_s: float | None
    cause: CauseName
    confidence: float
    culprit: Culprit | None
    site: Site | None
    evidence: tuple[str, ...]
    advice: str


@dataclass(frozen=True, kw_only=True)
class Profile:
    """All spans of one name. The percentiles leave out those that failed."""

    name: str
    host: str
    rank: int | None
    source: SourceName
    count: int
    failed: int
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    typical: tuple[TypicalPart, ...] = ()
    tail: tuple[TailCause, ...] = ()
    gpu_time: tuple[TypicalPart, ...] | None = None  # of a mean step in a profiler's trace
    phases: tuple[StepPhase, ...] | None = None  # where the GPU's events timed the steps
    gpu_idle_ms: float | None = None
    load: Load | None = None
    token_gaps: TokenGaps | None = None
    _noun: str = field(default="span", repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class SlowSpan:
    """One span, against others of its size. It has no causes if it was not slow."""

    name: str
    id: str | None
    host: str
    rank: int | None
    start: float
    end: float
    normal_ms: float
    causes: tuple[Cause, ...]
    first_step: int | None = None
    last_step: int | None = None


@dataclass(frozen=True, kw_only=True)
class BudgetPart:
    """`saving_range_s` is what the run would gain by the advice, where that could be replayed."""

    part: str
    seconds: float
    count: int | None = None
    site: Site | None = None
    advice: str | None = None
    saving_range_s: Interval | None = None
    culprit: Culprit | None = None
    evidence: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A training job's whole wall-clock time. Its parts add up to `wall_s`, largest first."""

    name: str
    host: str
    rank: int | None
    wall_s: float
    steps: int
    last_step: int | None
    samples_per_s: float | None
    parts: tuple[BudgetPart, ...]
    _is_gpu_timed: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Findings:
    schema: int = field(default=1, init=False)
    spans: int
    incidents: tuple[Incident, ...] = ()
    stragglers: tuple[Straggler, ...] = ()
    unobserved: tuple[str, ...] = ()
    simulated: bool = False
    remarks: tuple[str, ...] = ()
    intervals: int | None = None
    profiles: tuple[Profile, ...] = ()
    slowest: tuple[SlowSpan, ...] = ()
    small_incidents: int = 0
    endings: tuple[Ending, ...] = ()
    hangs: tuple[Hang, ...] = ()
    trends: tuple[Trend, ...] = ()
    budgets: tuple[Budget, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The findings as `diagnose --json` prints them."""
        return _json_object(self)


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One run's spans of one name."""

    count: int
    failed: int
    p50_ms: float | None
    p99_ms: float | None


@dataclass(frozen=True, kw_only=True)
class PartChange:
    part: str
    change_ms: float
    site: Site | None = None


@dataclass(frozen=True, kw_only=True)
class Change:
    """The changes are 95% intervals of the relative change, or None with too few spans."""

    name: str
    verdict: Outcome
    before: Figures
    after: Figures
    p50_change: Interval | None
    p99_change: Interval | None
    failed_change: Interval | None = None  # the share that failed after, less that before
    parts: tuple[PartChange, ...] = ()
    parts_of: Literal["median", "tail"] = "median"


@dataclass(frozen=True, kw_only=True)
class NeverEnded:
    """A run's longest overdue span of one name. A hang far outlasted all of it that ended."""

    side: str  # before or after
    name: str
    seconds: float
    is_hang: bool


@dataclass(frozen=True, kw_only=True)
class Comparison:
    schema: int = field(default=1, init=False)
    changes: tuple[Change, ...]
    failed_change: Interval | None = None  # among the spans of all names, also of one run alone
    incomplete: tuple[str, ...] = ()  # why some of a run's spans may be missing
    never_ended: tuple[NeverEnded, ...] = ()
    unobserved: tuple[str, ...] = ()
    simulated: bool = False
    remarks: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The comparison as `compare --json` prints it."""
        return _json_object(self)


@cache
def _public(kind: type) -> list[str]:
    return [one.name for one in fields(kind) if not one.name.startswith("_")]


def _json_object(found: Any) -> dict[str, Any]:
    """`asdict` copies every value, which for thousands of incidents takes seconds."""
    values = ((name, getattr(found, name)) for name in _public(found.__class__))
    return {name: as_json(x) for name, x in values if x is not None or name not in _ONLY_IF_SET}


def as_json(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(as_json, value))
    return _json_object(value) if hasattr(value, "__dataclass_fields__") else value
