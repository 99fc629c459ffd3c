"""Where a training job's whole time went, as data."""

import re
from dataclasses import dataclass

from tailcause.model.kinds import Interval
from tailcause.model.sites import Place
from tailcause.model.tables import Activity
from tailcause.model.verdicts import Fact, JobId, Part

# By the words of a span's name, a function or a line of a log.
PHASES = {
    "checkpoint": re.compile(r"checkpoint|ckpt|(?<![a-z])sav(e|ing)", re.IGNORECASE),
    "evaluation": re.compile(r"(?<![a-z])(eval|val(id|(?![a-z]))|estimate_loss)", re.IGNORECASE),
}
ANNOUNCED = {"evaluation": Activity.EVALUATING, "checkpoint": Activity.SAVING}


def phase_in(text: str) -> str | None:
    return next((name for name, words in PHASES.items() if words.search(text)), None)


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
