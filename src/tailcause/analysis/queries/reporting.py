"""Which incidents are reported. The others count only in the tail."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tailcause.analysis.breakdown.span_sources import REQUESTS
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.profiles import SpanProfile
from tailcause.model.tables import SECOND, SpanSource, Table
from tailcause.model.verdicts import Basis, Part, Slowdown

_ALWAYS = ("event", "hang", "baseline", "failures")
SLOW_CORE_SPELL_NS = 5 * SECOND  # shorter ones come all day on a shared VM


def floor_ns(profiles: Sequence[SpanProfile], usual_floor_ns: float) -> float:
    """A log of a few quick requests may hold less time in all than the usual floor."""
    if not profiles or any(one.source != "log" for one in profiles):
        return usual_floor_ns
    total_ns = sum(one.count * one.percentiles.p50_ns for one in profiles if one.percentiles)
    return min(usual_floor_ns, max(0.5 * total_ns, T.MIN_EXCESS_NS))


def is_slow_core(found: Slowdown) -> bool:
    return found.parts[0].facts[0].key == "slow_core"


def is_large(found: Slowdown, min_loss_ns: float) -> bool:
    if found.method in _ALWAYS or not min_loss_ns:
        return True
    if is_slow_core(found) and found.end_ns - found.start_ns < SLOW_CORE_SPELL_NS:
        return False
    first, least_ns = found.parts[0], min_loss_ns * _times(found.parts[0])
    # A queue magnifies any passing delay, so it counts for nothing below the usual floor.
    return found.excess_ns >= max(least_ns, min(least_ns + first.ns_of("pile_up"), min_loss_ns))


def _times(first: Part) -> float:
    """What comes by chance to any healthy job must cost more."""
    if first.cause == "queueing":
        return 2
    if first.kind.basis not in (Basis.CONFIRMED, Basis.MEASURED) or first.cause == "larger_input":
        return 1
    if first.culprit:
        return T.NOTABLE_SHARE
    is_wait = first.place and first.place.state in ("sleep", "disk", "network", "gpu")
    return 1 if first.cause == "application" and not is_wait else T.LEADER_SHARE


def told_once(found: list[Slowdown], named: dict[str, Table]) -> list[Slowdown]:
    """What an engine's steps lost, their requests lost too. So it is with marks inside either."""
    by_source = defaultdict(list)
    for one in found:
        by_source[named[one.name]["source"][0] if one.name in named else None].append(one)
    served = [one for source in REQUESTS for one in by_source[source]]
    steps, marks = by_source[SpanSource.STEP_HOOK], by_source[SpanSource.MARKED]
    echoes = {id(one) for one in _echoes(steps, served) + _echoes(marks, steps + served)}
    return [one for one in found if id(one) not in echoes]


def _echoes(parts: list[Slowdown], wholes: list[Slowdown]) -> list[Slowdown]:
    """Those that overlap one of `wholes` with the same cause."""
    periods_ns = defaultdict(list)
    for one in wholes:
        periods_ns[one.parts[0].cause].append((one.start_ns, one.end_ns))
    windows = {cause: Window(*np.array(edges).T) for cause, edges in periods_ns.items()}
    return [
        one
        for one in parts
        if (window := windows.get(one.parts[0].cause))
        and window.overlap_ns(np.array([one.start_ns]), np.array([one.end_ns]))[0] > 0
    ]
