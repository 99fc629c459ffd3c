"""All that one diagnosis concludes, as data."""

from dataclasses import dataclass, field

from tailcause.model.budgets import Budget
from tailcause.model.hangs import Hang, Sighting, Trend
from tailcause.model.profiles import Load, Single, SpanProfile
from tailcause.model.ranks import RankGrid
from tailcause.model.verdicts import Ending, Fact, JobId, LateRank, Slowdown


@dataclass
class Result:
    """`unobserved` pairs each blind spot with its host, or with None if it is no one host's."""

    spans: int = 0
    intervals: int = 0  # between two scrapes, in which the server did some work
    slowdowns: list[Slowdown] = field(default_factory=list)
    small_slowdowns: int = 0  # not worth attention, and so left out of `slowdowns`
    profiles: list[SpanProfile] = field(default_factory=list)
    budgets: list[Budget] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)  # one for each server
    singles: list[Single] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    hangs: list[Hang] = field(default_factory=list)
    trends: list[Trend] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)  # for the hangs, which span nodes
    late_ranks: list[LateRank] = field(default_factory=list)
    remarks: list[Fact] = field(default_factory=list)
    unobserved: list[tuple[Fact, str | None]] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    jobs: list[JobId] = field(default_factory=list)  # those that had spans enough to judge
    problems: list[Fact] = field(default_factory=list)  # why the others had not
    is_simulated: bool = False
    grid: RankGrid | None = None

    def add(self, other: "Result") -> None:
        self.spans += other.spans
        self.intervals += other.intervals
        self.slowdowns += other.slowdowns
        self.profiles += other.profiles
        self.budgets += other.budgets
        self.loads += other.loads
        self.singles += other.singles
        self.endings += other.endings
        self.hangs += other.hangs
        self.trends += other.trends
        self.sightings += other.sightings
        self.late_ranks += other.late_ranks
        self.remarks += other.remarks
        self.unobserved += other.unobserved
        self.hosts |= other.hosts
        self.jobs += other.jobs
        self.problems += other.problems
        self.is_simulated |= other.is_simulated
        self.grid = self.grid or other.grid
