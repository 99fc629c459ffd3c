"""In a job that stopped making steps, finds the ranks that never entered the collective."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from tailcause.diagnosis.ranks.lane import Lane, Tail
from tailcause.model.tables import SECOND

_MIN_HANG_NS, _MIN_HANG_STEPS = 2 * SECOND, 5


def absent(lanes: list[Lane], last_steps: list[int]) -> tuple[int, dict[int, str]]:
    """How long the job hung, or 0, and the evidence against each absent rank, by row."""
    step_ns = max(np.median(np.diff(lane.edges_ns[-200:])) for lane in lanes)
    least_ns = max(_MIN_HANG_STEPS * step_ns, _MIN_HANG_NS)
    tails = dict(enumerate(lane.tail for lane in lanes))
    hung = [
        tail
        for tail in tails.values()
        if tail.stalled_ns > least_ns
        and (tail.collectives or (tail.is_in_step and not tail.own_share > 0.5))
    ]
    if len(hung) < len(lanes) / 2:
        return 0, {}
    # A recording that ends early says nothing about where its rank went next.
    tails = {row: t for row, t in tails.items() if t.length_ns > least_ns or not t.is_cut_off}
    usual_stack = Counter(tail.stack for tail in hung).most_common(1)[0][0]
    usual_step = sorted(last_steps)[len(last_steps) // 2]
    collectives = sorted(tail.collectives for tail in hung)[len(hung) // 2]
    signs: dict[str, Callable[[int, Tail], bool]] = {
        "it exited": lambda _, tail: tail.length_ns <= least_ns,
        "it did not finish the step before": lambda row, _: last_steps[row] < usual_step,
        "it entered fewer collectives than they did": lambda _, t: t.collectives < collectives,
        "it did not begin the step": lambda _, tail: not (tail.is_in_step or tail.collectives),
        "it was busy, asleep or stopped while they waited": lambda _, tail: tail.own_share > 0.5,
        "it waited in other code than they did": lambda _, t: t.stack not in ("", usual_stack),
    }
    length_ns = int(np.median([tail.stalled_ns for tail in hung]))
    for text, sign in signs.items():
        rows = [row for row, tail in tails.items() if sign(row, tail)]
        # Of two ranks in different code, either may be the odd one.
        most = (len(tails) - ("other code" in text)) // 2
        if 0 < len(rows) <= most:
            return length_ns, dict.fromkeys(rows, text)
    return length_ns, {}
