"""What a report draws of one host: small, whatever the length of the recording."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tailcause.model.findings import CauseName
from tailcause.model.tables import Floats, State

Values: TypeAlias = NDArray[np.float32]  # one for each bin, NaN where nothing was measured

STATE_TEXT = {
    State.RUNNING: "running",
    State.SOFTIRQ_NET: "interrupted by packet processing",
    State.SOFTIRQ_OTHER: "interrupted by other softirqs",
    State.STOLEN: "stolen by the hypervisor",
    State.RUNNABLE: "waiting for a CPU",
    State.THROTTLED: "stopped by the CPU quota",
    State.DISK: "waiting for disk",
    State.MEMORY: "reclaiming memory",
    State.NETWORK: "waiting for the network",
    State.THREAD: "waiting for another thread",
    State.TIMER: "asleep on a timer",
    State.DEVICE: "waiting for a device",
    State.STOPPED: "stopped or frozen",
    State.ASLEEP: "asleep, reason not seen",
    State.GPU: "waiting for the GPU",
    State.GC: "collecting garbage",
    State.IMPORT: "importing modules",
    State.QUEUED: "queued",
    State.UNSEEN: "not recorded",
}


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
class Ledger:
    """The time of some slow spans by state, and that of as many comparable normal ones."""

    spans: int
    slow_ms: dict[State, float]
    normal_ms: dict[State, float]
    tids: tuple[int, ...] = ()  # the threads that lost most

    @staticmethod
    def total(parts: Sequence["Ledger"]) -> "Ledger":
        slow_ms: Counter[State] = Counter()
        normal_ms: Counter[State] = Counter()
        for part in parts:
            slow_ms.update(part.slow_ms)
            normal_ms.update(part.normal_ms)
        return Ledger(sum(part.spans for part in parts), dict(slow_ms), dict(normal_ms))


@dataclass(frozen=True)
class Picture:
    """All series share the bins between `edges_s` (Unix seconds), which are finer near incidents.

    `windows_s` and `ledgers` are keyed by incident id. A window is on the axis of `edges_s`, which
    differs from the incident's own times after a step of the wall clock.
    """

    host: str
    edges_s: Floats
    latencies: tuple[Envelope, ...] = ()  # titled by the spans' name, costliest first
    signals: tuple[Envelope, ...] = ()
    threads: tuple[ThreadStates, ...] = ()
    windows_s: dict[str, tuple[float, float]] = field(default_factory=dict)
    ledgers: dict[str, Ledger] = field(default_factory=dict)
