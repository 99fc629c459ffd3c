"""The locks, semaphores and pools that requests were in line for, as the hooks named them."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from tailcause.analysis.compare.scope import Scope
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.rows import lengths_ns, sums
from tailcause.model.sites import FRAME_SEPARATOR, STACK, Place, Stack
from tailcause.model.tables import Activity, Table
from tailcause.model.verdicts import Fact


class Line(NamedTuple):
    """`frame` is where they waited, and `holder` the code that had it meanwhile."""

    what: str
    frame: str
    holder: str
    ns: float

    @property
    def is_held_elsewhere(self) -> bool:
        """By other code than that which waits for it."""
        return bool(self.holder) and self.holder.split(" (")[0] != self.frame.split(" (")[0]

    @property
    def limit(self) -> int | None:
        """A hook ends its description with it."""
        last = self.what.rpartition(" ")[2]
        return int(last) if last.isdecimal() else None

    @property
    def place(self) -> Place:
        frame = self.holder if self.is_held_elsewhere else self.frame
        return Place(
            state="lock", object=self.what, stack=Stack((frame,)) if frame.endswith(")") else None
        )

    @property
    def facts(self) -> list[Fact]:
        found = [Fact("in_line", by_ns=self.ns, what=self.what, frame=self.frame)]
        if self.is_held_elsewhere:
            found.append(Fact("held_in", frame=self.holder))
        return found


def longest(scope: Scope, spans: Table) -> Line | None:
    """Of the waits that lie within these spans. It has a holder if one held it for most of them."""
    rows = scope.job_activities(Activity.WAITING, Window.of(spans))
    order = np.argsort(spans["start_ns"])
    at = np.searchsorted(spans["start_ns"][order], rows["start_ns"], "right") - 1
    ended_ns = np.maximum.accumulate(spans["end_ns"][order])[at]
    rows = rows.compress((at >= 0) & (ended_ns >= rows["end_ns"]))
    found = defaultdict[tuple[str, str], Counter[str]](Counter)
    for number, ns in sums(rows["value"], lengths_ns(rows)).items():
        if (label := scope.labels.get((STACK, number))) and label.text:
            what, frame, holder, *_ = *label.text.split(FRAME_SEPARATOR), "", ""
            found[what, frame].update({holder: ns})
    lines = []
    for (what, frame), held in found.items():
        ((holder, ns),) = held.most_common(1)
        lines.append(
            Line(what, frame, holder if ns > T.DOMINANT_SHARE * held.total() else "", held.total())
        )
    return max(lines, key=lambda line: line.ns, default=None)
