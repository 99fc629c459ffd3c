"""What a report draws of one host: small, whatever the length of the recording."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tailcause.model.causes import CauseName
from tailcause.model.states import State
from tailcause.model.tables import Floats
from tailcause.model.verdicts import StateTimes

Values: TypeAlias = NDArray[np.float32]  # one for each bin, NaN where nothing was measured


@dataclass(frozen=True)
class Envelope:
    """The least and the most in each bin, so that no spike or dip is averaged away."""

    title: str
    unit: str
    low: Values
    high: Values
    causes: tuple[CauseName, ...] = ()  # those that it is evidence for


@dataclass(frozen=True)
class ThreadStates:
    """The share of each bin that a thread spent in each state."""

    tid: int
    comm: str
    shares: dict[State, Values]


@dataclass(frozen=True)
class Charts:
    """All series share the bins between `edges_s` (Unix seconds), which are finer near incidents.

    `windows_s` and `ledgers` are keyed by incident id. A window is on the axis of `edges_s`, which
    differs from the incident's own times after a step of the wall clock.
    """

    host: str
    edges_s: Floats
    latencies: tuple[Envelope, ...] = ()  # titled by the spans' name, costliest first
    failures: tuple[Envelope, ...] = ()  # one, if any span failed
    memories: tuple[Envelope, ...] = ()
    signals: tuple[Envelope, ...] = ()
    threads: tuple[ThreadStates, ...] = ()
    windows_s: dict[str, tuple[float, float]] = field(default_factory=dict)
    ledgers: dict[str, StateTimes] = field(default_factory=dict)
