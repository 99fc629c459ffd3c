"""One job's charts: its latencies, its threads' states and its host's signals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tailcause.analysis.breakdown import open_spans
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.overlays import cut
from tailcause.analysis.breakdown.series import by_name
from tailcause.analysis.compare.scope import Scope
from tailcause.model.columns import blockwise
from tailcause.model.servers import are_intervals
from tailcause.model.states import State
from tailcause.model.store import TIMELINES
from tailcause.model.tables import BIN_NS, MS, SECOND, Ints, Table
from tailcause.model.verdicts import Slowdown
from tailcause.report.charts import Charts, Envelope, ThreadStates, Values
from tailcause.report.charts.envelope import extremes
from tailcause.report.charts.signals import in_order, memories, signals
from tailcause.report.findings import incident_id

_BINS = 1500
_CLOSE_UP_BINS = [150] * 10 + [50] * 20 + [12] * 170  # for the costliest incidents in turn
_MARGIN_NS = SECOND  # the least that a close-up shows on each side
_MAX_NAMES, _MAX_SIGNALS, _MAX_THREADS = 8, 24, 6
_READ_NS = 120 * SECOND  # at a time
_TABLES = (*TIMELINES, "usage", "signals")


def draw(job: Job, slowdowns: Sequence[Slowdown]) -> Charts:
    worst = {incident_id(one): one for one in sorted(slowdowns, key=lambda one: -one.excess_ns)}
    windows_ns = {key: (one.start_ns, one.end_ns) for key, one in worst.items()}
    ledgers = {key: one.states for key, one in worst.items() if one.states}
    series = {name: spans for name, spans in by_name(job).items() if len(spans)}
    edges_ns = _edges(list(series.values()), list(windows_ns.values()))
    first_ns, last_ns = edges_ns[[0, -1]].tolist()
    offset_s = job.clock.unix_seconds(first_ns) - first_ns / SECOND
    blamed = {part.cause for one in slowdowns for part in one.parts}
    tids = list(dict.fromkeys(tid for ledger in ledgers.values() for tid in ledger.tids))
    evidence, shares = _recorded(job, tids[: 2 * _MAX_THREADS], edges_ns)
    evidence.sort(key=lambda one: blamed.isdisjoint(one.causes))
    return Charts(
        host=job.outline.host,
        edges_s=edges_ns / SECOND + offset_s,
        latencies=_latencies(series, slowdowns, edges_ns),
        failures=_failures(job, list(series.values()), edges_ns),
        memories=tuple(memories(job, edges_ns)),
        signals=tuple(evidence[:_MAX_SIGNALS]),
        threads=tuple(_thread(job, *one, last_ns) for one in shares[:_MAX_THREADS]),
        windows_s={
            key: (start_ns / SECOND + offset_s, end_ns / SECOND + offset_s)
            for key, (start_ns, end_ns) in windows_ns.items()
        },
        ledgers=ledgers,
    )


def _edges(series: list[Table], windows_ns: list[tuple[int, int]]) -> Ints:
    periods_ns = [(spans["start_ns"].min(), spans["end_ns"].max()) for spans in series]
    times_ns = [int(t_ns) for period in periods_ns + windows_ns for t_ns in period]
    first_ns = min(times_ns, default=0)
    last_ns = max([*times_ns, first_ns + BIN_NS])

    def grid(start_ns: int, end_ns: int, bins: int) -> Ints:
        # Steps that divide each other leave no slivers where two grids meet.
        step_ns = BIN_NS << int(np.ceil(np.log2(max((end_ns - start_ns) / bins / BIN_NS, 1))))
        steps = np.arange((start_ns - first_ns) // step_ns, -((first_ns - end_ns) // step_ns) + 1)
        return (first_ns + steps * step_ns).clip(first_ns, last_ns)

    grids = [grid(first_ns, last_ns, _BINS)]
    for (start_ns, end_ns), bins in zip(windows_ns, _CLOSE_UP_BINS, strict=False):
        margin_ns = max((end_ns - start_ns) // 2, _MARGIN_NS)
        grids.append(grid(start_ns - margin_ns, end_ns + margin_ns, bins))
    return np.unique(np.concatenate(grids))


def _latencies(
    series: Mapping[str, Table], slowdowns: Sequence[Slowdown], edges_ns: Ints
) -> tuple[Envelope, ...]:
    lost_ms: Counter[str] = Counter()
    for one in slowdowns:
        lost_ms[one.name.removesuffix(" (cold)")] += round(one.excess_ns / MS)
    found = []
    for name in sorted(series, key=lambda name: (-lost_ms[name], -len(series[name])))[:_MAX_NAMES]:
        start_ns, end_ns = series[name]["start_ns"], series[name]["end_ns"]
        dur_ms, unit = blockwise(lambda a, b: (b - a) / MS, start_ns, end_ns), "ms"
        if are_intervals(series[name]):  # a mean stands for the time since the scrape before
            start_ns, unit = end_ns - SECOND, "ms, mean per interval"
        found.append(Envelope(name, unit, *extremes(edges_ns, start_ns, end_ns, dur_ms)))
    return tuple(found)


def _failures(job: Job, series: list[Table], edges_ns: Ints) -> tuple[Envelope, ...]:
    """By when they began, as one that is never answered has no end of its own."""
    failed_ns = [spans["start_ns"][spans["failed"] > 0] for spans in series]
    if not sum(map(len, failed_ns)):
        return ()
    # The last requests into a hang are too young to count as failed, and that is no recovery.
    if len(stuck := open_spans.overdue(job.outline)) and stuck["failed"].any():
        open_ns = open_spans.silent(job.outline)["start_ns"]
        failed_ns.append(open_ns[open_ns > stuck["start_ns"][stuck["failed"] > 0].max()])
    step_ns = max(SECOND, int(edges_ns[-1] - edges_ns[0]) // _BINS)
    start_ns = np.arange(edges_ns[0], edges_ns[-1] + 1, step_ns)
    counts = np.histogram(np.concatenate(failed_ns), np.r_[start_ns, start_ns[-1] + step_ns])[0]
    per_s = extremes(edges_ns, start_ns, start_ns + step_ns, counts * (SECOND / step_ns))
    return (Envelope("Failed or unanswered", "a second", *per_s),)


def _recorded(
    job: Job, tids: list[int], edges_ns: Ints
) -> tuple[list[Envelope], list[tuple[int, Values]]]:
    """The signals, and each thread's share of each bin by state."""
    bins, found = len(edges_ns) - 1, dict[str, Envelope]()
    shares = {tid: np.zeros((len(State), bins), np.float32) for tid in tids}
    firsts = np.unique((edges_ns[:-1] - edges_ns[0]) // _READ_NS, return_index=True)[1]
    for first, last in () if job.has_only_spans else pairwise([*firsts, bins]):
        some_ns = edges_ns[first : last + 1]
        scope = Scope(job, int(some_ns[0]), int(some_ns[-1]), is_host_wide=True, tables=_TABLES)
        for one in signals(scope, some_ns):
            if one.title not in found:
                low, high = np.full((2, bins), np.nan, np.float32)
                found[one.title] = replace(one, low=low, high=high)
            found[one.title].low[first:last], found[one.title].high[first:last] = one.low, one.high
        for tid in tids:
            at, parts = cut(scope.timeline(tid), some_ns[:-1], some_ns[1:])
            cells = at * len(State) + parts["state"], parts["dur_ns"], (last - first) * len(State)
            sums_ns = np.bincount(*cells).reshape(last - first, -1).T
            shares[tid][:, first:last] = (sums_ns / np.diff(some_ns)).clip(0, 1)
    return in_order(found.values()), [(tid, own) for tid, own in shares.items() if own.any()]


def _thread(job: Job, tid: int, shares: Values, last_ns: int) -> ThreadStates:
    shares[State.UNSEEN] = (1 - shares.sum(axis=0)).clip(0)
    task = job.outline.task(tid, last_ns)
    seen = {state: shares[state] for state in State if shares[state].max() >= 0.02}
    return ThreadStates(tid, task.comm if task else "thread", seen)
