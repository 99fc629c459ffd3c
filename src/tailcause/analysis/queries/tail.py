"""What the slowest spans lose against a median one, and the p99 without each cause.

A span in an incident shares that incident's causes. The others are compared with usual spans.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown.series import Series, span_keys
from tailcause.analysis.breakdown.sizes import SizeCurve
from tailcause.analysis.compare import Contrast
from tailcause.analysis.limits import BLOCK_SPANS, MAX_SAMPLED_SPANS, MAX_USUAL_SPANS, READ_BLOCK_NS
from tailcause.analysis.replay import device
from tailcause.analysis.replay.tails import Tails
from tailcause.model import thresholds as T
from tailcause.model.causes import CauseName
from tailcause.model.columns import blockwise, constant
from tailcause.model.profiles import QUANTILES, Percentiles, Prediction, TailPart
from tailcause.model.rows import convert, groups, is_in
from tailcause.model.tables import SPANS, Floats, Ints, Table
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part, Slowdown

_CALM, _SPIKE = -1, -2  # in place of an incident's number


def slowest(dur_ns: Floats) -> Ints:
    count = min(max(round((1 - QUANTILES[2]) * len(dur_ns)), T.MIN_REPEATS), len(dur_ns))
    return np.sort(np.argpartition(dur_ns, -count)[-count:])


def densest(spans: Table, rows: Ints) -> Ints:
    """All spans of the time that holds most of these rows, and is short enough to be read."""
    end_ns = spans["end_ns"]
    ends_ns = end_ns[rows]
    counts = np.searchsorted(ends_ns, ends_ns + READ_BLOCK_NS) - np.arange(len(rows))
    first_ns = min(ends_ns[counts.argmax()], end_ns[-1] - READ_BLOCK_NS)
    first, last = np.searchsorted(end_ns, [first_ns, first_ns + READ_BLOCK_NS + 1])
    return np.arange(max(first - T.MIN_SPANS, 0), min(last + T.MIN_SPANS, len(end_ns)))


def evenly(rows: Ints, most: int) -> Ints:
    return rows[:: len(rows) // most + 1]


class _Finding(NamedTuple):
    """What a part cost the tail: one of an incident, of the spikes in none, or of sizes."""

    where: int
    part: Part
    ns: float


class Tail:
    def __init__(self, series: Series, incidents: Sequence[Slowdown], usual: Percentiles) -> None:
        self._series, self._usual, self._dur_ns = series, usual, series.dur_ns
        self._parts = {number: one.parts for number, one in enumerate(incidents)}
        self._p50_ns = p50_ns = float(np.median(self._dur_ns))
        self._each = usual.p50_ns / p50_ns  # where a row stands for several steps
        rows, self._owner = slowest(self._dur_ns), _owners(series, incidents)
        self._count, self._rows = len(rows), rows[self._dur_ns[rows] > p50_ns]
        self._expected_ns, size = constant(p50_ns, len(series), float), series.spans["size"]
        if np.isfinite(size).all() and size.min() < size.max() and len(self._rows):
            some = slice(None, None, len(series) // MAX_SAMPLED_SPANS + 1)
            curve = SizeCurve(size[some], self._dur_ns[some], self._owner[some] == _CALM)
            more_ns = curve.expected_ns(size) - curve.expected_ns(np.median(size)[None])
            times = (size[self._rows] / max(np.median(size), T.TINY)).clip(1)
            # A few more bytes may mark another route, but are not why it takes long.
            if np.mean(more_ns[self._rows] > p50_ns * times * np.sqrt(times)) > 0.5:
                self._series = replace(series, spans=convert(series.spans, SPANS, size=np.nan))
            else:
                self._expected_ns = self._expected_ns + more_ns
        self._may_overlap_gpu = False

    def _for_size_ns(self, rows: Ints | slice) -> Floats:
        expected_ns = np.minimum(self._expected_ns[rows], self._dur_ns[rows])
        return np.asarray((expected_ns - self._p50_ns).clip(0))

    def parts(self, reads_ledger: bool) -> tuple[TailPart, ...]:
        """Worst first. With no look at the ledger, what no incident explains is unknown."""
        alike: dict[Hashable, list[_Finding]] = defaultdict(list)
        for one in self._findings(reads_ledger):
            alike[_identity(one.part)].append(one)
        found, total_ns = [], sum(map(_cost_ns, alike.values()))
        for same in sorted(_folded(list(alike.values())), key=_cost_ns, reverse=True):
            if (ns := _cost_ns(same)) > T.NOISE_SHARE * total_ns:
                lead = max(same, key=lambda one: one.ns).part
                part = replace(lead, excess_ns=ns * self._each / self._count)
                without = self._without(same) if reads_ledger else None
                found.append(TailPart(part, *without or ()))
        return tuple(found)

    def _findings(self, reads_ledger: bool) -> Iterator[_Finding]:
        rows, size_ns = self._rows, self._for_size_ns(self._rows)
        left_ns = self._dur_ns[rows] - self._p50_ns - size_ns
        if size_ns.any():
            size = self._series.spans["size"]
            fact = Fact("tail_sizes", size=size[rows].mean(), usual=np.median(size))
            yield _Finding(_CALM, _part("larger_input", Basis.MEASURED, fact), size_ns.sum())
        for where, members in groups(self._owner[rows]).items():
            ns = float(left_ns[members].sum())
            if where == _CALM and ns < T.MINOR_SHARE * (left_ns.sum() + size_ns.sum()):
                self._parts[_SPIKE] = (_part("unknown", Basis.NONE, Fact("small_parts", ns=ns)),)
            elif where == _CALM:
                self._parts[_SPIKE] = self._outside_incidents(rows[members], reads_ledger)
            parts = self._parts[where := _SPIKE if where == _CALM else where]
            # Correlation cannot split an incident, so its best guess stands for all of it.
            amounts = [one.excess_ns or float(one is parts[0]) for one in parts]
            for one, amount in zip(parts, amounts, strict=True):
                yield _Finding(where, one, ns * amount / sum(amounts))

    def _outside_incidents(self, rows: Ints, reads_ledger: bool) -> tuple[Part, ...]:
        series = self._series
        if not (reads_ledger and series.has_parts):
            fact = Fact("tail_unread" if series.tids.any() else "only_durations")
            return (_part("unknown", Basis.NONE, fact, Fact("try_run_again")),)
        block = densest(series.spans, rows)
        is_calm, spans = self._owner[block] == _CALM, series.spans[block]
        usual = np.setdiff1d(block[is_calm & series.job.has_detail(spans)], self._rows)
        slow = np.intersect1d(block[~series.job.lacks_waits(spans)], rows)
        sides = [series[evenly(x, MAX_USUAL_SPANS // 2)] for x in (slow, usual)]
        if len(usual) and len(slow) and (c := Contrast(sides[0], sides[1])).lost_ns > 0:
            self._may_overlap_gpu = series.job.is_traced or not device.is_idle_in_rows(c.slow)
            return tuple(verdict.explain(c).parts)
        return (_part("unknown", Basis.NONE, Fact("tail_unread")),)

    @cached_property
    def _replayed(self) -> tuple[Tails, Ints] | None:
        """With the spans that it knows: a stretch with many of the slowest, and a fair sample."""
        series = self._series
        block = densest(series.spans, self._rows)
        block = block[~series.job.lacks_waits(series.spans[block])]
        if len(block) > MAX_SAMPLED_SPANS:
            at = np.flatnonzero(is_in(block, self._rows))
            counts = np.searchsorted(at, at + MAX_SAMPLED_SPANS // 2) - np.arange(len(at))
            middle = at[counts.argmax()] + MAX_SAMPLED_SPANS // 2 // 2 if len(at) else 0
            block = block[max(middle - MAX_SAMPLED_SPANS // 2, 0) :][: MAX_SAMPLED_SPANS - 1]
        counted = np.arange(min(len(series), BLOCK_SPANS))
        if len(series) > BLOCK_SPANS:  # at random, as spikes may come with any period
            counted = np.random.default_rng(0).integers(len(series), size=BLOCK_SPANS)
        known = np.union1d(counted, block)
        is_calm = self._owner[known] == _CALM
        if min(len(block), is_calm.sum()) < T.MIN_SPANS:
            return None
        rows = np.searchsorted(known, block)
        return Tails(series[known], rows, is_calm, is_in(known, counted)), known

    def _without(self, same: list[_Finding]) -> Prediction | None:
        cause = same[0].part.cause
        # The other ranks would still be waited for, and a short delay may hide behind the GPU.
        is_unsure = self._series.job.id.rank is not None or cause == "unknown"
        is_unsure |= self._may_overlap_gpu and any(one.where == _SPIKE for one in same)
        if is_unsure or not all(x.part.excess_ns for x in same) or not self._replayed:
            return None
        tails, known = self._replayed
        gone, others = {_origin(one.part) for one in same}, np.full(len(self._parts) + 1, np.nan)
        for where, parts in self._parts.items():
            if where != _SPIKE and any(_origin(x) in gone and x.excess_ns for x in parts):
                others[where] = _others_share(parts, gone)
        size_ns = self._for_size_ns(known) * any(one.where == _CALM for one in same)
        who = {one.part.culprit.process_comm for one in same if one.part.culprit}
        if not (found := tails.without(cause, who, others[self._owner[known]], size_ns)):
            return None
        ns, low_ns, high_ns = (x * self._each for x in (found.ns, *found.range_ns))
        found = Prediction(ns, (low_ns, high_ns))
        return found if found.is_gain(self._usual.p99_ns) else None


def _part(cause: CauseName, basis: Basis, fact: Fact, advice: Fact | None = None) -> Part:
    return Part(cause, 1, EvidenceKind(basis, True), (fact,), advice=advice)


def _cost_ns(same: list[_Finding]) -> float:
    return sum(one.ns for one in same)


def _folded(alike: list[list[_Finding]]) -> list[list[_Finding]]:
    """A cause's small parts, and those with too few samples for a site, join its largest."""
    total_ns, kept = sum(map(_cost_ns, alike)), list[list[_Finding]]()
    for same in sorted(alike, key=_cost_ns, reverse=True):
        part = same[0].part
        is_vague = not (part.culprit or (part.place and (part.place.object or part.place.frame)))
        larger = next((other for other in kept if other[0].part.cause == part.cause), None)
        if larger and (is_vague or _cost_ns(same) < T.NOISE_SHARE * total_ns):
            larger += same
        else:
            kept.append(same)
    return kept


def _identity(part: Part) -> Hashable:
    site = part.place and (part.place.object, part.place.frame)
    who = part.culprit and part.culprit.process_comm
    return part.cause if part.cause == "unknown" else (part.cause, who, site)


def _origin(part: Part) -> Hashable:
    """Where a collection or a neighbour strikes is chance, so one change ends it everywhere."""
    if part.cause == "application":
        return _identity(part)
    return part.cause, part.culprit and part.culprit.process_comm


def _others_share(parts: tuple[Part, ...], gone: set[Hashable]) -> float:
    """A queue is replayed. A little that is unexplained comes with any cause, and goes with it."""
    lost_ns = sum(x.excess_ns or 0 for x in parts if x.cause != "queueing" or _origin(x) in gone)
    own_ns = sum(part.excess_ns or 0 for part in parts if _origin(part) in gone)
    unknown_ns = sum(part.excess_ns or 0 for part in parts if part.cause == "unknown")
    return 1 - (own_ns + (unknown_ns if unknown_ns < T.MINOR_SHARE * lost_ns else 0)) / lost_ns


def _owners(series: Series, incidents: Sequence[Slowdown]) -> Table:
    """For each span, the number of its incident."""
    if not incidents:
        return constant(_CALM, len(series), np.int8)
    known = np.concatenate([one.span_keys for one in incidents])
    counts, order = [len(one.span_keys) for one in incidents], np.argsort(known)
    known, numbers = known[order], np.repeat(np.arange(len(counts)), counts)[order]

    numbers = numbers.astype(np.min_scalar_type(-len(counts)))

    def owners(start_ns: Ints, end_ns: Ints) -> Table:
        keys = span_keys(start_ns, end_ns)
        at = np.searchsorted(known, keys).clip(max=len(known) - 1)
        return np.where(known[at] == keys, numbers[at], _CALM)

    return blockwise(owners, series.spans["start_ns"], series.spans["end_ns"])
