"""Incidents: each slow stretch of one series, against the calm around it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown import sizes, table, wall_clock
from tailcause.analysis.breakdown.series import Series, span_keys
from tailcause.analysis.compare import Contrast, correlation, startup
from tailcause.analysis.compare.contrast import expected
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.detect.detector import Detection, detect
from tailcause.analysis.detect.level import MERGE_GAP_NS
from tailcause.analysis.detect.surges import backlog
from tailcause.analysis.queries.reporting import SLOW_CORE_SPELL_NS, is_passing, is_slow_core
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.columns import chosen
from tailcause.model.rows import convert, lengths_ns
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, SPANS, Ints
from tailcause.model.verdicts import Fact, Slowdown

_MIN_PHASE_NS = 400 * MS  # longer than a burst of one of two mixed causes
_MAX_STARTUP_NS = 1200 * SECOND  # a first call after this long has no start-up before it


def by_correlation(series: Series) -> list[Slowdown]:
    found = detect(series.spans, series.on_fast_core_ns, series.company, is_trigger=True)
    return [_correlated(series, found, rows, is_asked_for=True) for rows in found.incidents]


def by_contrast(series: Series, after_ns: int) -> list[Slowdown]:
    """Spans that began by `after_ns` need no explaining."""
    is_cold = series.spans["is_first"] > 0
    if not is_cold.any() or (~is_cold).sum() < T.MIN_SPANS:
        warm, found = series, _among(series, detected(series), after_ns)
    else:  # cold calls are reported against warm ones, but each kind has its own baseline
        cold, warm = series[is_cold], series[~is_cold]
        detection = detected(warm)
        found = [*_cold_starts(cold, warm, detection, after_ns), *_among(warm, detection, after_ns)]
        if len(cold) >= T.MIN_SPANS:
            found += _among(replace(cold, name=f"{series.name} (cold)"), detected(cold), after_ns)
    found = [one for one in found if not is_passing(one, is_of_requests=series.is_requests)]
    spells = _slow_core_spells(warm, found)
    return found + [one for one in spells if not is_passing(one, is_of_requests=series.is_requests)]


def detected(series: Series) -> Detection:
    """Its normal spans are those that a contrast can use."""
    found = detect(
        series.spans, series.on_fast_core_ns, series.company, min_loss_ns=series.min_loss_ns
    )
    is_usable = chosen(series.job.has_detail(series.spans), found.normal)
    if is_usable.all() or not is_usable.any():
        return found
    return replace(found, normal=found.normal[is_usable])


def alone(series: Series, detection: Detection, row: int) -> Slowdown:
    """One span against its like. It has no parts if it is within their spread."""
    rows, expected_ns = np.array([row]), detection.expected_ns[row : row + 1]
    if not detection.is_slow[row]:
        return verdict.slowdown(series[rows], "ledger", (), expected_ns, 0)
    found = _explained(series, detection, rows, 0)[0]
    if all(part.cause != "queueing" for part in found.parts):
        return found
    for around in (rows for rows in detection.incidents if row in rows and len(rows) > 1):
        for incident in _explained(series, detection, around, T.MIN_SAMPLES):
            if incident.start_ns <= found.start_ns and found.end_ns <= incident.end_ns:
                return _with_queue_of(incident, found)
    return found


def _with_queue_of(incident: Slowdown, one: Slowdown) -> Slowdown:
    """One span cannot show what formed its queue, so that is shared out as its incident's was."""
    lead, parts = incident.parts[0], {part.cause: part for part in one.parts}
    if not ((behind_ns := lead.ns_of("pile_up")) and (queue := parts.pop("queueing", None))):
        return one
    left_ns = sum(part.excess_ns or 0 for part in incident.parts if part.cause == "queueing")
    queue_ns = queue.excess_ns or 0
    ns = queue_ns * behind_ns / (left_ns + sum(part.ns_of("pile_up") for part in incident.parts))
    own = parts.get(lead.cause, replace(lead, excess_ns=0, facts=()))
    facts = (Fact("behind_delay", ns=ns), *own.facts)
    parts[lead.cause] = replace(lead, excess_ns=ns + (own.excess_ns or 0), facts=facts)
    if queue_ns - ns >= MS:
        facts = (Fact("behind", ns=queue_ns - ns), *queue.facts[1:])
        parts["queueing"] = replace(queue, excess_ns=queue_ns - ns, facts=facts)
    return replace(one, parts=tuple(sorted(parts.values(), key=lambda x: -(x.excess_ns or 0))))


def _among(series: Series, detection: Detection, after_ns: int) -> list[Slowdown]:
    """A verdict may leave out what a slower core added, and `after_ns` what was told before."""
    found, least_ns = [], 0.5 * detection.least_ns
    for rows in detection.incidents:
        rest = rows[series.spans["start_ns"][rows] > after_ns]
        if _lost_ns(series, detection, rest) > least_ns:
            parts = _explained(series, detection, rest, T.MIN_SAMPLES)
            # A server that shares its time has also worked for those that have not yet ended.
            is_last = rest[-1] >= len(series) - T.MIN_SPANS and detection.serial_share > 0
            found += [replace(x, is_tentative=is_last) for x in parts if x.excess_ns > least_ns]
    return _with_backlog(series, found)


def _slow_core_spells(series: Series, known: list[Slowdown]) -> Iterator[Slowdown]:
    """A slower core is taken off all spans, so a long spell on one is looked for apart."""
    if series.slowed_ns is None or series.slowed_ns.sum() < T.NOISE_SHARE * SLOW_CORE_SPELL_NS:
        return
    detection = detected(raw := replace(series, slowed_ns=None))
    edges_ns = np.array([(0, 1), *((one.start_ns, one.end_ns) for one in known)]).T
    told = Window(*edges_ns).padded(MERGE_GAP_NS, MERGE_GAP_NS)
    for rows in (x for x in detection.incidents if raw[x].dur_ns.sum() >= SLOW_CORE_SPELL_NS):
        is_told = told.shares(raw[rows].spans) > 0
        for spell in np.split(rows, np.flatnonzero(np.diff(is_told)) + 1):
            own = raw[spell]
            if own.dur_ns.sum() >= SLOW_CORE_SPELL_NS and not told.shares(own.spans).any():
                (found,) = _explained(raw, detection, spell, 0)
                if is_slow_core(found):
                    yield found


def _lost_ns(series: Series, detection: Detection, rows: Ints) -> float:
    own = series[rows]
    return float((own.on_fast_core_ns - detection.expected_ns[rows]) @ sizes.requests_of(own.spans))


def _explained(series: Series, detection: Detection, rows: Ints, splits: int) -> list[Slowdown]:
    """One incident, or several where the first cause changed on the way."""
    slow = series[rows]
    if not (slow.has_parts or len(series.large)):
        return [_correlated(series, detection, rows, is_asked_for=False)]
    c = Contrast(slow, series[detection.reference(rows)], detection.expected_ns[rows])
    turns = (_after_pause(c), _turning_point(c)) if splits and c.slow.tids else ()
    for turn in dict.fromkeys(filter(None, turns)):
        sides = np.split(rows, [turn])
        if all(_lost_ns(series, detection, side) >= T.MIN_EXCESS_NS for side in sides):
            found = [one for s in sides for one in _explained(series, detection, s, splits - 1)]
            if _are_distinct(found):
                return found
    whole = verdict.judge(c, None, detection.is_slow[rows])
    if whole.parts[0].cause == "unknown" and not (slow.tids.any() or series.job.is_traced):
        return [_correlated(series, detection, rows, is_asked_for=False)]
    return [whole]


def _correlated(series: Series, found: Detection, rows: Ints, *, is_asked_for: bool) -> Slowdown:
    """Unasked, it is only for spans with no thread at all, as beside a GPU log."""
    parts = correlation.correlate(series, found, rows, is_host_wide=is_asked_for)
    parts = parts if is_asked_for else [replace(part, score=None) for part in parts]
    size = found.expected_ns[rows], _lost_ns(series, found, rows), found.is_slow[rows]
    return verdict.slowdown(series[rows], "correlation", parts, *size)


def _turning_point(c: Contrast) -> int | None:
    """The number of the first span after a turn, if each side lost its time in another way."""
    end_ns, expected_ns = c.slow.sample.spans["end_ns"], c.expected_ns[c.slow.sampled]
    if len(end_ns) < 2 * T.MIN_REPEATS:
        return None
    grown = table.by_span(c.slow.rows, c.slow.rows["state"], (len(end_ns), len(State)))
    grown -= table.by_state(c.reference.rows) * expected_ns[:, None] / expected_ns.sum()
    grown[:, State.QUEUED] = 0  # any slowdown makes a queue
    before = np.cumsum(grown, axis=0)
    whole, before = before[-1], before[:-1]
    after, count = whole - before, np.arange(1, len(end_ns))
    gain = before.max(axis=1) + after.max(axis=1) - whole.max()
    # Two causes at once also trade the lead, but by less.
    smaller = np.minimum(*(np.maximum(side, 0).sum(axis=1) for side in (before, after)))
    is_turn = (
        (gain > np.maximum(T.NOTABLE_SHARE * smaller, T.MIN_EXCESS_NS))
        & (np.minimum(count, len(end_ns) - count) >= T.MIN_REPEATS)
        & (np.minimum(end_ns[:-1] - end_ns[0], end_ns[-1] - end_ns[1:]) >= _MIN_PHASE_NS)
    )
    return int(c.slow.sampled[np.argmax(gain * is_turn) + 1]) if is_turn.any() else None


def _after_pause(c: Contrast) -> int | None:
    """The number of the first span after the longest calm. A queue hides how time was lost."""
    spans, before_ns = c.slow.spans, np.cumsum(c.slow.series.on_fast_core_ns - c.expected_ns)
    begun_ns = np.minimum.accumulate(spans["start_ns"][::-1])[::-1]
    is_enough = np.minimum(before_ns, before_ns[-1] - before_ns)[:-1] >= T.MIN_EXCESS_NS
    pauses_ns = (begun_ns[1:] - spans["end_ns"][:-1]) * is_enough
    return int(pauses_ns.argmax()) + 1 if pauses_ns.max(initial=0) >= _MIN_PHASE_NS else None


def _are_distinct(found: list[Slowdown]) -> bool:
    """A backlog that an earlier trouble left behind is still that trouble's doing."""
    is_backlog = any(
        later.parts[0].cause == "queueing"
        and earlier.end_ns - later.start_ns > T.LARGE_RISE_TIMES * later.normal_ns
        for earlier, later in pairwise(found)
    )
    causes = {one.parts[0].cause for one in found} - {"unknown"}
    culprits = {task.process_comm for one in found if (task := one.parts[0].culprit)}
    return not is_backlog and max(len(causes), len(culprits)) > 1


def _cold_starts(
    cold: Series, warm: Series, detection: Detection, after_ns: int
) -> Iterator[Slowdown]:
    """Each first call with the start-up before it. A lone process's is news only if that call was
    slow too."""
    for row in np.flatnonzero((cold.spans["end_ns"] > after_ns) & (cold.tids > 0)):
        slow = call = replace(cold[row : row + 1], slowed_ns=None)
        at = np.searchsorted(warm.spans["end_ns"], call.spans["end_ns"]).clip(max=len(warm) - 1)
        like = warm[detection.reference(at)]
        usual_ns, begun_ns = expected(call, like), int(call.spans["start_ns"][0])
        least_ns = max(usual_ns[0], detection.least_ns)
        if (task := cold.job.outline.task(int(call.tids[0]), begun_ns)) is None:
            continue
        # The first evaluation, an hour into training, has no start-up before it.
        follows_start = begun_ns - task.started_ns < _MAX_STARTUP_NS
        follows_start &= begun_ns <= cold.job.first_starts_ns.get(task.pid, begun_ns)
        if not (len(cold) > 1 and follows_start) and call.dur_ns[0] - usual_ns[0] <= least_ns:
            continue
        if follows_start and (before := wall_clock.startup(call)):
            both = {"spans": np.r_[before.spans, call.spans], "tids": np.r_[before.tids, call.tids]}
            slow, usual_ns = replace(call, **both), np.r_[0, usual_ns]
        lost_ns = sum(startup.phases(SpanSet.unweighted(slow), usual_ns.sum()).values())
        if lost_ns >= least_ns:
            found = verdict.judge(Contrast(slow, like, usual_ns, lost_ns))
            keys = span_keys(call.spans["start_ns"], call.spans["end_ns"])
            found = replace(found, span_keys=keys, slow_spans=1, ruled_out=())
            yield replace(found, worst_ns=found.end_ns - found.start_ns, normal_ns=usual_ns.sum())


def _with_backlog(series: Series, found: list[Slowdown]) -> list[Slowdown]:
    """A queue that keeps growing is compared with the time that it took to serve its requests."""
    if (rows := backlog(series.spans)) is None:
        return found
    slow = series[rows].without_threads()
    taken_ns = slow.spans["start_ns"] + slow.spans["queue_ns"]
    served = convert(slow.spans, SPANS, start_ns=taken_ns, queue_ns=0)
    c = Contrast(slow, replace(slow, spans=served), lengths_ns(served).astype(float))
    before = [one for one in found if one.end_ns < c.slow.window.start_ns]
    during = [one for one in found if one.end_ns >= c.slow.window.start_ns]
    # The ledger may know why the server fell behind.
    if sum(one.excess_ns for one in during if one.method == "ledger") > 0.5 * c.lost_ns:
        return found
    return [*before, verdict.judge(c, "queue_times")]
