"""Where some spans' time went, for the page's tables and flame graphs."""

from dataclasses import dataclass, field

from tailcause.model.states import State


@dataclass(frozen=True)
class StateTimes:
    """The time of some slow spans by state, and that of as many comparable normal ones."""

    spans: int
    slow_ms: dict[State, float]
    normal_ms: dict[State, float]
    tids: tuple[int, ...] = ()  # the threads that lost most
    slow_stacks_ms: dict[tuple[str, ...], float] = field(default_factory=dict)
    normal_stacks_ms: dict[tuple[str, ...], float] = field(default_factory=dict)
