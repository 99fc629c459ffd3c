"""Matches two ranks' steps without trusting their clocks.

A collective ends on all ranks at once. So the same steps are long on all of them, which finds the
match, and the matched ends give the clocks' offset and drift.
"""

from dataclasses import dataclass

import numpy as np

from tailcause.analysis.limits import MAX_SAMPLED_SPANS
from tailcause.analysis.ranks.summary import MIN_STEPS, RankSummary
from tailcause.model import thresholds as T
from tailcause.model.tables import MS, SECOND, Floats, Ints
from tailcause.model.verdicts import Fact

_EDGE_STEPS = 20  # enough for a median
_NOTABLE_OFFSET_NS = 100 * MS  # NTP does far better
_MAX_DRIFT_SHARE = 1e-3  # twice what NTP may slew


@dataclass(frozen=True)
class Match:
    """The offset and the drift are of the wall clock."""

    steps: range | Ints
    offset_ns: float
    drift: float

    def numbers(self) -> Ints:
        """The reference's number for each edge."""
        steps = self.steps
        return np.arange(steps.start, steps.stop) if isinstance(steps, range) else steps


@dataclass(frozen=True)
class _Fit:
    shift: int
    offset_ns: float
    drift: float
    left_ns: Floats


def matches(ranks: list[RankSummary], reference: RankSummary) -> list[Match | None]:
    their_ns = _since_first_ns(reference)
    step_ns = float(np.median(np.diff(their_ns)))
    return [_match(one, reference, their_ns, step_ns) for one in ranks]


def _since_first_ns(rank: RankSummary) -> Floats:
    edges_ns = rank.times.edges_ns()
    return np.asarray(edges_ns - edges_ns[0], float)


def _match(
    rank: RankSummary, reference: RankSummary, their_ns: Floats, step_ns: float
) -> Match | None:
    own_ns = _since_first_ns(rank)
    apart_ns = rank.last_wall_ns - reference.last_wall_ns - int(own_ns[-1] - their_ns[-1])
    fit = _fit(own_ns, their_ns, 0) if rank.is_from_start and reference.is_from_start else None
    if fit is None or _misfit_ns(fit) > T.NOTABLE_SHARE * step_ns:
        by_clock = int(np.abs(their_ns - apart_ns).argmin() - np.abs(own_ns + apart_ns).argmin())
        shifts = dict.fromkeys([by_clock, 0, *_by_pattern(own_ns, their_ns)])
        stride = min(len(own_ns), len(their_ns)) // MAX_SAMPLED_SPANS * 2 + 1
        fits = filter(None, (_fit(own_ns, their_ns, shift, stride) for shift in shifts))
        fit = min(fits, key=_misfit_ns, default=None)
        fit = _fit(own_ns, their_ns, fit.shift) if fit and stride > 1 else fit
    if fit is None or _misfit_ns(fit) > T.NOTABLE_SHARE * step_ns:
        return None
    numbers: range | Ints = range(fit.shift, fit.shift + len(own_ns))
    ends = (fit.left_ns[:_EDGE_STEPS], fit.left_ns[-_EDGE_STEPS:])
    if max(abs(np.median(end)) for end in ends) > step_ns / 2:  # spans were lost on the way
        on_theirs_ns = (own_ns - fit.offset_ns) / (1 + fit.drift)
        numbers = np.rint(np.interp(on_theirs_ns, their_ns, np.arange(len(their_ns)))).astype(int)
    return Match(numbers, apart_ns + fit.offset_ns, fit.drift)


def remarks(matches: list[tuple[RankSummary, Match | None]], reference: RankSummary) -> list[Fact]:
    apart = [one.rank.rank for one, found in matches if not found]
    facts = [Fact("out_of_step", ranks=apart, reference=reference.rank.rank)] if apart else []
    others = [(one, found) for one, found in matches if found and one.host != reference.host]
    one, worst = max(others, key=lambda pair: abs(pair[1].offset_ns), default=(reference, None))
    if worst and abs(worst.offset_ns) > _NOTABLE_OFFSET_NS:
        hosts = {"host": one.host, "reference": reference.host}
        facts.append(Fact("clock", offset_s=worst.offset_ns / SECOND, drift=worst.drift, **hosts))
    return facts


def _misfit_ns(fit: _Fit) -> float:
    return float(np.median(np.abs(fit.left_ns)))


def _fit(own_ns: Floats, their_ns: Floats, shift: int, stride: int = 1) -> _Fit | None:
    own_ns, their_ns = own_ns[max(-shift, 0) :: stride], their_ns[max(shift, 0) :: stride]
    count = min(len(own_ns), len(their_ns))
    if count < MIN_STEPS:
        return None
    t_ns, ahead_ns = their_ns[:count], own_ns[:count] - their_ns[:count]
    lag = max(count // T.MIN_SPANS, 1)
    slopes = (ahead_ns[lag:] - ahead_ns[:-lag]) / np.maximum(t_ns[lag:] - t_ns[:-lag], 1)
    drift = float(np.clip(np.median(slopes), -_MAX_DRIFT_SHARE, _MAX_DRIFT_SHARE))
    offset_ns = float(np.median(ahead_ns - drift * t_ns))
    return _Fit(shift, offset_ns, drift, ahead_ns - drift * t_ns - offset_ns)


def _by_pattern(own_ns: Floats, their_ns: Floats) -> list[int]:
    """The shifts at which the steps' lengths agree best."""
    own, theirs = (_jitter(np.diff(edges_ns)) for edges_ns in (own_ns, their_ns))
    size = 1 << (len(own) + len(theirs)).bit_length()
    agreement = np.fft.irfft(np.fft.rfft(theirs, size) * np.fft.rfft(own, size).conj(), size)
    best = np.argsort(agreement)[-T.MIN_SPANS :].tolist()
    return [shift if shift < len(theirs) else shift - size for shift in best]


def _jitter(dur_ns: Floats) -> Floats:
    """From each step to the next, and bounded, so that one long incident does not decide."""
    change = np.diff(np.log(np.maximum(dur_ns, 1)), prepend=np.log(max(dur_ns[0], 1)))
    limit = T.LARGE_RISE_TIMES * np.median(np.abs(change)) or 1
    return np.asarray(np.clip(change, -limit, limit))
