"""The job's GPU memory was so full that its allocator had to free its cache."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.analysis.window import Window
from tailcause.model.states import State
from tailcause.model.tables import Activity
from tailcause.model.verdicts import Basis, Fact


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    if not len(flushes := c.slow.activities(Activity.FLUSHING)):
        return
    count, usual = flushes["value"].sum(), c.reference.activities(Activity.FLUSHING)["value"].sum()
    if count / len(c.slow.spans) <= T.MORE_TIMES * usual / len(c.reference.spans):
        return
    # What the slow steps with no flush lost too has another cause.
    is_hit = Window.of(flushes).shares(c.slow.spans) > 0
    excess_ns = c.slow.series.dur_ns - c.expected_ns
    anyway_ns = 0 if is_hit.all() else np.median(excess_ns[~is_hit])
    yield Claim(
        "application",
        lost.of(State.RUNNING, State.GPU, State.DEVICE, State.ASLEEP, State.HELPER),
        Basis.MEASURED,
        [Fact("cache_flushed", count=int(count))],
        order=Order.COINCIDENT,
        most_ns=float((excess_ns[is_hit] - anyway_ns).clip(0).sum()),
        advice=Fact("try_less_gpu_memory"),
    )
