"""Failed requests: how their share changed, and a log's runs of them, which are no baseline."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import is_logged
from tailcause.analysis.breakdown.sizes import QUARTILES
from tailcause.model import thresholds as T
from tailcause.model.kinds import Interval
from tailcause.model.notes import LOGGED
from tailcause.model.profiles import SpanProfile
from tailcause.model.tables import Floats, Ints, Mask, Outcome, Table
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part, Slowdown

BLOCKS = 10  # few, so that each outlasts a burst
INTERVAL_QUANTILES = (0.025, 0.975)
_USUAL_FAILURE_SHARES = (0.01, T.NOTABLE_SHARE)  # some always fail; more is never usual
_MAX_FAILURE_GAP_SPANS = 10  # failures that are farther apart are not one run
_FAILURE_ODDS = 100  # against a false run in a whole log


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


def runs(job: Job) -> Iterator[Slowdown]:
    """Among all names together, as an outage hits every route."""
    seen = job.outline
    spans, logged = seen["spans"], [number for kind, number in seen.labels if kind == LOGGED]
    if not logged or np.count_nonzero(spans["failed"]) < T.MIN_REPEATS:
        return
    rows = np.flatnonzero(np.isin(spans["name"], logged) & (spans["failed"] != Outcome.CUT_SHORT))
    rows = rows[np.argsort(spans["start_ns"][rows], kind="stable")]
    for places in _clusters(spans["failed"][rows] > 0):
        own = spans[rows[places]]
        fact = Fact("failed", count=len(own), of=int(np.ptp(places)) + 1)
        part = Part("unknown", None, EvidenceKind(Basis.NONE), (fact,), advice=Fact("try_errors"))
        name = seen.label("span", int(np.bincount(own["name"]).argmax()))
        start_ns, end_ns = int(own["start_ns"].min()), int(own["end_ns"].max())
        times = start_ns, end_ns, job.clock.unix_seconds(start_ns)
        yield Slowdown(job.id, seen.host, name, "failures", *times, (part,), failed_spans=len(own))


def _clusters(is_failed: Mask) -> Iterator[Ints]:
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
    is_run = (counts >= T.MIN_REPEATS) & (surprise > np.log(len(is_failed) * _FAILURE_ODDS))
    found: list[list[int]] = []
    for first, count in zip(firsts[is_run].tolist(), counts[is_run].tolist(), strict=True):
        if found and places[first] - places[found[-1][1] - 1] <= _MAX_FAILURE_GAP_SPANS**2:
            failures = first - found[-1][1] + 2  # with the two at the ends
            if failures / (places[first] - places[found[-1][1] - 1]) > 2 * usual:
                found[-1][1] = first + count
                continue
        found.append([first, first + count])
    yield from (places[first:end] for first, end in found)
