"""Where a training job's whole time went, as data."""

from dataclasses import dataclass

from tailcause.model.kinds import Interval
from tailcause.model.sites import Place
from tailcause.model.verdicts import Fact, JobId, Part


class Tip(Fact):
    """A fact or a piece of advice that quotes the job's settings. `report.tips` has its words."""


@dataclass(frozen=True)
class Item:
    """A line of a budget. `verdict` is what the rules say of a part that is also a cause."""

    part: str
    ns: float
    count: int | None = None
    place: Place | None = None
    facts: tuple[Fact, ...] = ()
    advice: Fact | None = None
    saving_ns: Interval | None = None
    verdict: Part | None = None


@dataclass(frozen=True)
class Budget:
    """The items add up to `wall_ns`."""

    job: JobId
    host: str
    name: str
    wall_ns: float
    items: tuple[Item, ...]
    steps: int
    last_step: int | None
    samples: int | None
    is_gpu_timed: bool
