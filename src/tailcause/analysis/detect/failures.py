"""Failed requests: how their share changed, their runs, and standstills."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from tailcause.analysis.breakdown import open_spans
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import is_logged
from tailcause.analysis.breakdown.sizes import QUARTILES
from tailcause.analysis.detect.level import MERGE_GAP_NS
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.kinds import Interval
from tailcause.model.profiles import SpanProfile
from tailcause.model.rows import convert, groups, is_in, is_sorted, joined, lengths_ns, split
from tailcause.model.store import EARLIEST_NS, LATEST_NS
from tailcause.model.tables import (
    SECOND,
    SPANS,
    Failure,
    Floats,
    Ints,
    Mask,
    Outcome,
    SpanSource,
    Table,
)

BLOCKS = 10  # few, so that each outlasts a burst
INTERVAL_QUANTILES = (0.025, 0.975)
_USUAL_FAILURE_SHARES = (0.01, T.NOTABLE_SHARE)  # some always fail; more is never usual
_MAX_FAILURE_GAP_SPANS = 10  # failures that are farther apart are not one run
_NO_REQUESTS = (SpanSource.LINE, SpanSource.STEP_HOOK, SpanSource.METRICS)
HANG_NS = 2 * SECOND
_NEVER_NS = 30 * SECOND  # until then, while others are answered, a request is only slow
_FAILURE_ODDS = 100  # against a false run in a whole log, or in the 40 s that `watch` sees


def apart(job: Job, named: dict[str, Table]) -> tuple[dict[str, Table], dict[str, Table]]:
    """The spans to judge, and the others. A recording can say why a failure was slow."""
    good, failed = dict(named), {}
    for name, spans in named.items():
        if spans["failed"].any() and is_logged(job, spans):
            is_failed = spans["failed"] > 0
            good[name], failed[name] = spans.compress(~is_failed), spans.compress(is_failed)
    return good, failed


def counted(profile: SpanProfile, failed: dict[str, Table]) -> SpanProfile:
    more = len(failed.get(profile.name, ()))
    return replace(profile, count=profile.count + more, failed=profile.failed + more)


def no_tally() -> Floats:
    return np.zeros((2, BLOCKS))


def tally(spans: Table) -> Floats:
    """How many failed, and of how many, in each tenth. A load test's end is no one's failure."""
    outcomes = spans["failed"][(spans["failed"] != Outcome.CUT_SHORT) & (spans["count"] == 0)]
    blocks = np.array_split(outcomes, BLOCKS)
    return np.array([[np.count_nonzero(x) for x in blocks], [len(x) for x in blocks]], float)


def change(before: Floats, after: Floats) -> Interval | None:
    """Newcombe's interval for the difference of two shares, from their tallies."""
    if not (before[1].any() and after[1].any()):
        return None
    # Where the first run's failures came in bursts, a burst more is no surprise.
    (old, old_low, old_high), (new, new_low, new_high) = (
        _share(*(one.sum(axis=1) / _burst_size(before)).tolist()) for one in (before, after)
    )
    return (
        new - old - float(np.hypot(new - new_low, old_high - old)),
        new - old + float(np.hypot(new_high - new, old - old_low)),
    )


def _burst_size(tally: Floats) -> float:
    """How much more the tenths differ than independent failures would make them."""
    failed, counts = tally[:, tally[1] > 0]
    share = failed.sum() / counts.sum()
    if not 0 < share < 1 or len(counts) < BLOCKS:
        return 1
    spread = ((failed - share * counts) ** 2 / counts).sum() / (BLOCKS - 1)
    return max(float(spread / (share * (1 - share))), 1)


def _share(failed: float, count: float) -> tuple[float, float, float]:
    """With Wilson's interval, which also holds where none failed."""
    z, share = NormalDist().inv_cdf(INTERVAL_QUANTILES[1]), failed / count
    middle = (failed + z**2 / 2) / (count + z**2)
    reach = z * np.sqrt(failed * (1 - share) + (z / 2) ** 2) / (count + z**2)
    return share, middle - reach, middle + reach


def judged(job: Job) -> Table:
    """All that users asked for, whatever its name, as an outage hits every route. In order of
    their starts, with those that are still unanswered. Empty if none has failed."""
    seen = job.outline
    spans, overdue = seen["spans"], open_spans.overdue(seen)
    if not (spans["failed"].any() or len(seen["open_spans"])):
        return np.asarray(spans[:0])
    spans = joined([spans, overdue.compress(overdue["failed"] > 0)]) if len(overdue) else spans
    is_judged = (spans["failed"] != Outcome.CUT_SHORT) & ~is_in(spans["source"], _NO_REQUESTS)
    spans = spans.compress(is_judged & ~is_in(spans["name"], job.check_names))
    return (
        spans
        if is_sorted(spans["start_ns"])
        else spans.take(np.argsort(spans["start_ns"], kind="stable"))
    )


def runs(spans: Table, *, is_trigger: bool = False) -> Iterator[tuple[Table, int]]:
    """Each run's failed requests, and among how many they were."""
    if np.count_nonzero(spans["failed"]) >= T.MIN_REPEATS:
        is_late = (spans["failure"] == Failure.UNANSWERED) & (lengths_ns(spans) < _NEVER_NS)
        chances = len(spans) * (1 if is_trigger else _FAILURE_ODDS)
        for places in _clusters((spans["failed"] > 0) & ~is_late, chances):
            yield np.asarray(spans[places]), int(np.ptp(places)) + 1


def standstills(job: Job, spans: Table) -> Iterator[Table]:
    """The requests of each time in which some came and none was answered: by the whole server, or
    else on one route."""
    spans = spans.compress(is_in(spans["source"], (SpanSource.REQUEST_HOOK, SpanSource.SOCKET)))
    if not len(spans):
        return
    spans = np.asarray(joined([spans, _last_seen(job, spans)]))
    found = [rows for own in (spans, *split(spans, "name").values()) for rows in _unanswered(own)]
    if not found:
        return
    # One stray reply does not end it, while earlier requests still wait.
    lost = spans.compress(
        is_in(spans["start_ns"], joined(found)["start_ns"]) & (spans["failed"] > 0)
    )
    starts_ns = Window.of(lost).padded(0, MERGE_GAP_NS).intervals()[0]
    for at in groups(np.searchsorted(starts_ns, lost["start_ns"], "right")).values():
        yield lost.take(at)


def silence(spans: Table) -> Window | None:
    """The longest time in which requests came and none was answered, if it would be a hang."""
    if len(spans) < T.MIN_SAMPLES:
        return None
    replies_ns = np.sort(np.r_[spans["start_ns"].min(), spans["end_ns"]])
    at = int(np.diff(replies_ns).argmax())
    first_ns, last_ns = replies_ns[at : at + 2]
    came_ns = spans["start_ns"][(spans["start_ns"] < last_ns) & (spans["end_ns"] > first_ns)]
    if len(came_ns) < T.MIN_SAMPLES:
        return None
    first_ns = max(first_ns, came_ns.min())
    if last_ns - first_ns < HANG_NS:
        return None
    return Window(np.array([first_ns]), np.array([last_ns]))


def _last_seen(job: Job, spans: Table) -> Table:
    """A request that blocks its loop is the last that a hook hears of. If its route is new, only
    the silence after it tells that it is stuck."""
    good = spans["end_ns"][spans["failed"] == 0]
    still = open_spans.silent(job.outline)
    if len(good) < T.MIN_SPANS or not len(
        still := still.compress(~is_in(still["start_ns"], spans["start_ns"]))
    ):
        return np.asarray(spans[:0])
    quiet_ns = T.MIN_SPANS * np.ptp(good) / len(good)
    is_last = (np.abs(still["start_ns"] - good.max()) < quiet_ns) & (
        lengths_ns(still) > 2 * quiet_ns
    )
    is_last &= (still["source"] == SpanSource.REQUEST_HOOK) & (
        still["start_ns"] >= spans["start_ns"].max()
    )
    return convert(
        still.compress(is_last), SPANS, failed=Outcome.FAILED, failure=Failure.UNANSWERED
    )


def _unanswered(spans: Table) -> Iterator[Table]:
    is_good = spans["failed"] == 0
    is_answered = is_in(spans["failure"], (Failure.ERROR, Failure.REFUSED))
    has_flowed = (spans["first_token_ns"] > 0) | (spans["gap_after_ns"] > 0)
    is_answered |= has_flowed & (spans["failure"] != Failure.UNANSWERED)
    lost = spans.compress(~is_good & ~is_answered)
    if not len(lost):
        return
    replies_ns = np.sort(spans["end_ns"][is_good])
    usual_ns = np.quantile(lengths_ns(spans)[is_good], 1 - T.CLOSE_SHARE) if is_good.any() else 0
    edges_ns = np.r_[EARLIEST_NS, replies_ns, LATEST_NS]
    # By the gap between two replies in which each spent the middle of its wait.
    middles_ns = (lost["start_ns"] + lost["end_ns"]) // 2
    for gap, at in groups(np.searchsorted(replies_ns, middles_ns)).items():
        rows = lost.take(at)
        first_ns = max(rows["start_ns"].min(), edges_ns[gap])
        length_ns = min(rows["end_ns"].max(), edges_ns[gap + 1]) - first_ns
        is_sure = len(rows) >= T.MIN_SAMPLES or (rows["failure"] != Failure.ABANDONED).any()
        # Clients that leave sooner than a usual reply comes have not waited for a stuck server.
        has_waited = np.median(lengths_ns(rows)) > 2 * usual_ns
        if is_sure and has_waited and length_ns > max(HANG_NS, T.LARGE_RISE_TIMES * usual_ns):
            yield rows


def _clusters(is_failed: Mask, chances: float) -> Iterator[Ints]:
    """Those that chance would hardly give at the log's calmer rate."""
    if len(places := np.flatnonzero(is_failed)) < T.MIN_REPEATS:
        return
    rates = [block.mean() for block in np.array_split(is_failed, T.MIN_REPEATS)]
    calm = max(np.quantile(rates, QUARTILES[0]), is_failed.mean() * QUARTILES[0])
    usual = float(np.clip(calm, *_USUAL_FAILURE_SHARES))
    reach = min(_MAX_FAILURE_GAP_SPANS, 1 / usual / 2)
    firsts = np.flatnonzero(np.diff(places, prepend=-np.inf) > reach)
    counts = np.diff(firsts, append=len(places))
    totals = places[firsts + counts - 1] - places[firsts] + 1
    shares = counts / totals
    surprise = counts * np.log(shares / usual)
    surprise += (totals - counts) * np.log(np.maximum(1 - shares, T.TINY) / (1 - usual))
    is_run = (counts >= T.MIN_REPEATS) & (surprise > np.log(chances))
    found: list[list[int]] = []
    for first, count in zip(firsts[is_run].tolist(), counts[is_run].tolist(), strict=True):
        if found and places[first] - places[found[-1][1] - 1] <= _MAX_FAILURE_GAP_SPANS**2:
            failures = first - found[-1][1] + 2  # with the two at the ends
            if failures / (places[first] - places[found[-1][1] - 1]) > 2 * usual:
                found[-1][1] = first + count
                continue
        found.append([first, first + count])
    yield from (places[first:end] for first, end in found)
