"""Python's garbage collector ran."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis.claims import Claim
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.model.states import State
from tailcause.model.tables import Activity, lengths_ns
from tailcause.model.verdicts import Basis, Fact


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    if not (collecting := lost.of(State.GC)):
        return
    pids, facts = c.pids(c.slow, State.GC), [Fact("collecting")]
    pauses = np.concatenate([rows for pid in pids for rows in c.scope.activities(pid, Activity.GC)])
    if len(pauses := pauses[c.slow.window.shares(pauses) > 0]):
        longest = pauses[lengths_ns(pauses).argmax()]
        longest_ns = longest["end_ns"] - longest["start_ns"]
        facts.append(
            Fact("pauses", count=len(pauses), longest_ns=longest_ns, generation=longest["value"])
        )
    yield Claim("python_gc", collecting, Basis.CONFIRMED, facts)
