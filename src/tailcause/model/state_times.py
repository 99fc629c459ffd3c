"""Where some spans' time went, for the page's tables and flame graphs."""

from dataclasses import dataclass, field

from tailcause.model.sites import Stack
from tailcause.model.states import State


@dataclass(frozen=True)
class Stacks:
    """Some time by its Python stack, with None for time that no sample stands for."""

    ms: dict[Stack | None, float] = field(default_factory=dict)
    samples: float = 0
    imports_ms: float = 0  # of the time with no sample


@dataclass(frozen=True)
class StateTimes:
    """The time of some spans by state, and that of as many comparable normal ones, if any."""

    spans: int
    slow_ms: dict[State, float]
    normal_ms: dict[State, float]
    tids: tuple[int, ...] = ()  # the threads that lost most
    slow_stacks: Stacks = field(default_factory=Stacks)
    normal_stacks: Stacks = field(default_factory=Stacks)
    loader_stacks: Stacks = field(default_factory=Stacks)  # a worker's, while a batch was awaited
