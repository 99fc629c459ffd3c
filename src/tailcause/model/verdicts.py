"""What the analysis concludes, as data. `report` puts it into words."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tailcause.model.causes import CauseName
from tailcause.model.confidence import Basis as Basis
from tailcause.model.confidence import EvidenceKind as EvidenceKind
from tailcause.model.notes import Exit, Task
from tailcause.model.sites import Place
from tailcause.model.state_times import StateTimes as StateTimes
from tailcause.model.tables import Ints


@dataclass(init=False)
class Fact:
    """`key` names a phrase, and `values` fill it in."""

    key: str
    values: dict[str, Any]

    def __init__(self, key: str, /, **values: Any) -> None:
        self.key, self.values = key, values


@dataclass(frozen=True)
class Suspect:
    """The busiest of `processes` of one name, which together account for `amount`."""

    task: Task
    amount: float
    processes: int


@dataclass(frozen=True)
class Part:
    """One cause's share. `excess_ns` is None where only correlation or an event supports it."""

    cause: CauseName
    excess_ns: float | None
    kind: EvidenceKind
    facts: tuple[Fact, ...]
    culprit: Task | None = None
    advice: Fact | None = None
    gpu_uuid: str | None = None
    score: float | None = None  # the published method's own, in place of a measured share
    place: Place | None = None
    interference_ns: float = 0  # what of it a neighbour or the node's hardware took

    @property
    def confidence(self) -> float:
        return self.kind.confidence if self.score is None else self.score

    def ns_of(self, key: str) -> float:
        """The time that its facts of that kind give."""
        return float(sum(fact.values["ns"] for fact in self.facts if fact.key == key))


@dataclass(frozen=True)
class JobId:
    """The processes whose spans count, and those that work for them. None means all."""

    node: int = 0
    pids: frozenset[int] | None = None
    family: frozenset[int] = frozenset()
    rank: int | None = None


@dataclass(frozen=True)
class Slowdown:
    """An incident. Its times are monotonic, and `parts` come worst first."""

    job: JobId
    host: str
    name: str
    method: str
    start_ns: int
    end_ns: int
    start_unix: float
    parts: tuple[Part, ...]
    slow_spans: int = 0
    excess_ns: float = 0
    normal_ns: float = 0
    worst_ns: float = 0
    ruled_out: tuple[CauseName, ...] = ()
    states: StateTimes | None = None
    slow_intervals: int | None = None  # of a scraped series, whose durations are means
    failed_spans: int | None = None  # of an outage
    steps: tuple[int, int] | None = None  # the job's own numbers for the first and the last
    noun: str = "span"  # or "step" or "request", where it is known which they are
    is_tentative: bool = False  # requests that were still in flight may yet explain it
    span_keys: Ints = field(default_factory=lambda: np.zeros(0, np.int64), compare=False)


@dataclass(frozen=True)
class Ending:
    """A process that `is_main` had spans, or began the job. The rest is of one that served."""

    task: Task
    exit: Exit
    rank: int | None
    unix: float
    is_main: bool
    is_worker: bool = False
    died_spans: int = 0
    replacement: Task | None = None
    without_ns: int | None = None  # until another process answered; None if none ever did
    awaits_ns: int = 0  # for how long none had, when the job was last seen
    is_out_of_memory: bool = False
    is_first_rank: bool = False  # to fail, of several


@dataclass(frozen=True)
class LateRank:
    rank: int
    host: str | None
    excess_ns: float
    part: Part
    scope: Literal["rank", "node"] = "rank"
    states: StateTimes | None = None  # of its late steps
