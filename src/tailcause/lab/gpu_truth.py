"""What a GPU really did in each step, from the simulated device's log or a loop's own events."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tailcause.lab.programs.cuda_loops import Phase
from tailcause.model.tables import MS, SECOND

Floats = NDArray[np.float64]
_USUAL_SHARE = 1 / 3
_COUNTERS = ("syncs", "contexts", "events_created", "events_recorded", "events_in_capture")


def path(folder: Path, gpu: int) -> Path:
    return folder / f"device{gpu}.csv"


def gpu_of(rank: int, late_rank: int, ranks: int) -> int:
    return (rank - late_rank) % ranks


@dataclass(frozen=True)
class Steps:
    """A step lasts from one end on the device to the next. Times are monotonic seconds."""

    begun_s: Floats  # by the host, which may be far ahead
    end_s: Floats
    ms: Floats
    parts_ms: dict[str, Floats]  # only those that the log can tell
    device_ms: dict[str, Floats]  # busy and idle, which only the simulated device knows
    counters: dict[str, Floats]  # the same; totals up to each step

    @property
    def median_ms(self) -> float:
        return float(np.median(self.ms))

    def usual(self, values: Floats) -> float:
        """Its mean in the steps nearest to the median, so that the parts add up to one of them."""
        off_ms = abs(self.ms - self.median_ms)
        return float(values[off_ms <= np.quantile(off_ms, _USUAL_SHARE)].mean())

    def lost_ms(self, start_s: float, end_s: float) -> tuple[float, float]:
        """What the steps that were under way in that time lost, and how long they should take."""
        is_hit = (self.end_s >= start_s) & (self.begun_s <= end_s)
        expected_ms = self.median_ms * int(is_hit.sum())
        return float(self.ms[is_hit].sum()) - expected_ms, expected_ms


def read(file: Path) -> Steps:
    heading, *lines = file.read_text().split("\n")[:-1]  # the last may have been cut off
    rows = np.loadtxt(lines, np.float64, delimiter=",", ndmin=2)
    log = dict(zip(heading.split(","), rows.T, strict=True))
    ends = np.flatnonzero(log["phase"] == Phase.END)

    def each_step(between_marks_ns: Floats) -> Floats:
        return np.diff(np.concatenate([[0], np.cumsum(between_marks_ns)])[ends]) / MS

    # Copies and waits for collectives are taken out of whichever phase they fell in.
    apart = {x: np.diff(log[f"{x}_ns"]) for x in ("copy", "communication") if f"{x}_ns" in log}
    rest_ns = np.diff(log["device_ns"]) - sum(apart.values())
    parts = {
        phase.name.lower(): each_step(rest_ns * (log["phase"][:-1] == phase))
        for phase in (Phase.DATA, Phase.COPY, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
        if phase in log["phase"]
    }
    return Steps(
        np.minimum(log["host_ns"], log["device_ns"])[ends[:-1]] / SECOND,
        log["device_ns"][ends[1:]] / SECOND,
        each_step(np.diff(log["device_ns"])),
        parts | {name: parts.get(name, 0) + each_step(ns) for name, ns in apart.items()},
        {x: each_step(np.diff(log[f"{x}_ns"])) for x in ("busy", "idle") if f"{x}_ns" in log},
        {name: log[name][ends[1:]] for name in _COUNTERS if name in log},
    )
