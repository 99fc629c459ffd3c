"""A file's spans, whatever its layout."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tailcause.model.clock import Clock
from tailcause.model.columns import LONG_ROWS, Columns
from tailcause.model.errors import InputError
from tailcause.model.rows import convert, table
from tailcause.model.tables import ACTIVITIES, IDS, SPANS, Activity, Ints, Mask, Table

UNDATED = " It has no timestamps, so its rows are taken to follow each other."


@dataclass(frozen=True)
class LatencyLog:
    """Spans on the wall clock, in the file's order. `name` indexes `names`.

    To save memory, `spans` has only those columns of SPANS that the file gives.
    """

    path: Path
    spans: Table
    names: list[str]
    given: tuple[str, ...]  # which of start and end were read from a clock
    losses: list[str]
    is_relative: bool = False  # its times count from its own start
    ids: Table | None = None  # as bytes, one for each span
    kernels: Table | None = None  # of a profiler's trace; `what` indexes `kernel_names`
    kernel_names: tuple[str, ...] = ()
    rank: int | None = None
    remarks: tuple[str, ...] = ()  # the first says what was read
    place: str = ""  # what finds a span: its "step" or "epoch", or with no dates its "row"
    tool: str = ""  # the layout, unless the log is home-made
    loading_ns: Ints | None = None  # how long each span waited for its data
    announced: dict[Activity, Ints] = field(default_factory=dict)  # the spans that follow each

    @property
    def has_steps(self) -> bool:
        return self.place not in ("", "row")

    def during(self, clock_samples: Table) -> Table:
        """The spans inside a recording, if there is one, in its monotonic time."""
        is_inside, spans = self._placed(clock_samples)
        spans = spans if is_inside.all() else spans.compress(is_inside)
        is_sized = "size" in (spans.dtype.names or ())
        return convert(spans, SPANS, size=spans["size"] if is_sized else np.nan)

    def ids_during(self, clock_samples: Table) -> Table:
        if self.ids is None:
            return table(IDS, 0)
        is_inside, spans = self._placed(clock_samples)
        return np.asarray(convert(spans, IDS, id=self.ids)[is_inside & (self.ids != b"")])

    def activities(self) -> Table:
        """A step's wait for its data is its first part."""
        start_ns, end_ns = self.spans["start_ns"], self.spans["end_ns"]
        found = [
            table(ACTIVITIES, len(rows), kind=kind, start_ns=start_ns[rows], end_ns=end_ns[rows])
            for kind, rows in self.announced.items()
        ]
        if self.loading_ns is not None:
            edges = {"start_ns": start_ns, "end_ns": start_ns + self.loading_ns}
            found.append(table(ACTIVITIES, len(start_ns), kind=Activity.LOADING, **edges))
        return np.concatenate([table(ACTIVITIES, 0), *found])

    def _placed(self, clock_samples: Table) -> tuple[Mask, Table]:
        """A given duration holds even if the wall clock stepped."""
        spans, clock, t_ns = self.spans, Clock(clock_samples), clock_samples["t_ns"]
        if not len(t_ns):
            return spans["end_ns"] >= spans["start_ns"], spans
        spans, dur_ns = spans.copy(), spans["end_ns"] - spans["start_ns"]
        for edge in self.given:
            spans[f"{edge}_ns"] = clock.monotonic_ns(spans[f"{edge}_ns"])
        if "start" not in self.given:
            spans["start_ns"] = spans["end_ns"] - dur_ns
        if "end" not in self.given:
            spans["end_ns"] = spans["start_ns"] + dur_ns
        is_inside = spans["end_ns"] >= spans["start_ns"]
        return is_inside & (spans["start_ns"] >= t_ns[0]) & (spans["end_ns"] <= t_ns[-1]), spans


def spans_of(start_ns: Ints, end_ns: Ints, **more: Any) -> Table:
    columns = {"start_ns": start_ns, "end_ns": end_ns, **more}
    dtype = np.dtype([(name, SPANS[name]) for name in columns], align=True)
    return (Columns.table if len(end_ns) >= LONG_ROWS else table)(dtype, len(end_ns), **columns)


def check_total(path: Path, dur_ns: Table) -> None:
    if not dur_ns.sum(dtype=float, where=np.isfinite(dur_ns)) < 1e18:
        raise InputError(f"The durations in {path} add up to decades; add --unit ms, us or ns.")
