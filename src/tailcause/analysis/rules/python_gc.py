"""Python's garbage collector ran."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis.compare import Claim, Contrast, Losses
from tailcause.model.rows import lengths_ns
from tailcause.model.states import State
from tailcause.model.tables import Activity
from tailcause.model.verdicts import Basis, Fact


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    if not (collecting := lost.of(State.GC)):
        return
    pids, facts, advice = c.pids(c.slow, State.GC), [Fact("collecting")], None
    pauses = np.concatenate([c.scope.process_activities(pid, Activity.GC) for pid in pids])
    if len(pauses := c.slow.window.touching(pauses)):
        longest = pauses[lengths_ns(pauses).argmax()]
        worst = {"longest_ns": lengths_ns(longest), "generation": longest["value"]}
        facts.append(Fact("pauses", count=len(pauses), **worst))
        # Only a full collection visits what start-up left.
        is_full = lengths_ns(pauses) @ (pauses["value"] == 2) > 0.5 * lengths_ns(pauses).sum()
        advice = Fact("try_freezing", **worst) if is_full else Fact("try_threshold")
    yield Claim("python_gc", collecting, Basis.CONFIRMED, facts, advice=advice)
