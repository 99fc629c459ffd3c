"""Which incidents are reported. The others count only in the tail."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tailcause.analysis.breakdown import sizes
from tailcause.analysis.breakdown.span_sources import REQUESTS
from tailcause.analysis.window import Window
from tailcause.model import routes
from tailcause.model import thresholds as T
from tailcause.model.tables import SECOND, SpanSource, Table
from tailcause.model.verdicts import Slowdown

_ALWAYS = ("event", "hang", "baseline", "failures", "exit")
SLOW_CORE_SPELL_NS = 5 * SECOND  # shorter ones come all day on a shared VM
_MILD_SPELL_NS = 60 * SECOND


def is_slow_core(found: Slowdown) -> bool:
    return found.parts[0].facts[0].key == "slow_core"


def is_passing(found: Slowdown, *, is_of_requests: bool) -> bool:
    """A queue magnifies each spell on a slower core, so a server's must last, or saturate it."""
    length_ns = found.end_ns - found.start_ns
    is_mild = found.excess_ns < T.LARGE_RISE_TIMES * found.normal_ns * found.slow_spans
    least_ns = _MILD_SPELL_NS if is_of_requests and is_mild else SLOW_CORE_SPELL_NS
    return is_slow_core(found) and length_ns < least_ns


def is_large(found: Slowdown, min_loss_ns: float) -> bool:
    return found.method in _ALWAYS or found.excess_ns >= min_loss_ns


def noun_of(name: str, named: dict[str, Table], steps_name: str | None) -> str:
    """What a report calls the spans of that name."""
    is_requests = len(named.get(name, ())) and named[name]["source"][0] in REQUESTS
    return "step" if name == steps_name else "request" if is_requests else "span"


def numbered(found: Slowdown, named: dict[str, Table], steps_name: str | None) -> Slowdown:
    """With the job's own step numbers. One that never ended comes after the last that did."""
    if (spans := named.get(found.name)) is None or not len(spans):
        return found
    noun = noun_of(found.name, named, steps_name)
    first, last = np.searchsorted(spans["end_ns"], [found.start_ns, found.end_ns], "right").tolist()
    own = np.asarray(spans[max(first - 1, 0) : max(last, first + 1)])
    numbers = np.where(
        own["step"], own["step"], np.r_[0, own["step"][:-1] + (own["step"][:-1] > 0)]
    )
    counts = sizes.counts_of(own)[first > 0 :]
    if not (len(numbers := numbers[first > 0 :]) and numbers[0] and numbers[-1]):
        return replace(found, noun=noun)
    return replace(found, noun=noun, steps=(int(numbers[0] - counts[0]), int(numbers[-1] - 1)))


def told_once(found: list[Slowdown], named: dict[str, Table]) -> list[Slowdown]:
    """What an engine's steps lost, their requests lost too. So it is with marks inside either."""
    by_source = defaultdict(list)
    for one in found:
        by_source[named[one.name]["source"][0] if one.name in named else None].append(one)
    served = [one for source in REQUESTS for one in by_source[source]]
    steps, marks = by_source[SpanSource.STEP_HOOK], by_source[SpanSource.MARKED]
    echoes = {id(one) for one in _echoes(steps, served) + _echoes(marks, steps + served)}
    # A health check that was slow along with the rest says nothing more.
    if users := [(x.start_ns, x.end_ns) for x in found if not routes.is_check(x.name)]:
        told, checks = Window(*np.array(users).T), (x for x in found if routes.is_check(x.name))
        echoes |= {
            id(x) for x in checks if told.overlap_ns(*np.array([[x.start_ns], [x.end_ns]]))[0]
        }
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
