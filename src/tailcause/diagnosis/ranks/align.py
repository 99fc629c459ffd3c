"""Matches two ranks' steps without trusting their clocks.

A collective ends on all ranks at once. So the same steps are long on all of them, which finds the
match, and the matched ends give the clocks' offset and drift.
"""

from dataclasses import dataclass

import numpy as np

from tailcause.diagnosis.ranks.lane import MIN_STEPS, Lane
from tailcause.model.tables import Floats, Ints

_MAX_DRIFT = 1e-3  # twice what NTP may slew
_MAX_MISFIT = 0.25  # of a step: beyond that the ranks do not wait for each other
_EDGE_STEPS = 20


@dataclass(frozen=True)
class Match:
    """`numbers` has the reference's number for each edge. The rest is of the wall clock."""

    numbers: Ints
    offset_ns: float
    drift: float


@dataclass(frozen=True)
class _Fit:
    shift: int
    offset_ns: float
    drift: float
    left_ns: Floats


def match(lane: Lane, reference: Lane) -> Match | None:
    own_ns, their_ns = ((one.edges_ns - one.edges_ns[0]).astype(float) for one in (lane, reference))
    step_ns = float(np.median(np.diff(their_ns)))
    apart_ns = int(
        lane.edges_ns[0] + lane.wall_offset_ns - reference.edges_ns[0] - reference.wall_offset_ns
    )
    fit = _fit(own_ns, their_ns, 0) if lane.is_from_start and reference.is_from_start else None
    if fit is None or _misfit_ns(fit) > _MAX_MISFIT * step_ns:
        by_clock = int(np.abs(their_ns - apart_ns).argmin() - np.abs(own_ns + apart_ns).argmin())
        shifts = dict.fromkeys([by_clock, 0, *_by_pattern(own_ns, their_ns)])
        fits = filter(None, (_fit(own_ns, their_ns, shift) for shift in shifts))
        fit = min(fits, key=_misfit_ns, default=None)
    if fit is None or _misfit_ns(fit) > _MAX_MISFIT * step_ns:
        return None
    numbers = np.arange(len(own_ns)) + fit.shift
    ends = (fit.left_ns[:_EDGE_STEPS], fit.left_ns[-_EDGE_STEPS:])
    if max(abs(np.median(end)) for end in ends) > step_ns / 2:  # spans were lost on the way
        on_theirs_ns = (own_ns - fit.offset_ns) / (1 + fit.drift)
        numbers = np.rint(np.interp(on_theirs_ns, their_ns, np.arange(len(their_ns)))).astype(int)
    return Match(numbers, apart_ns + fit.offset_ns, fit.drift)


def _misfit_ns(fit: _Fit) -> float:
    return float(np.median(np.abs(fit.left_ns)))


def _fit(own_ns: Floats, their_ns: Floats, shift: int) -> _Fit | None:
    own_ns, their_ns = own_ns[max(-shift, 0) :], their_ns[max(shift, 0) :]
    count = min(len(own_ns), len(their_ns))
    if count < MIN_STEPS:
        return None
    t_ns, ahead_ns = their_ns[:count], own_ns[:count] - their_ns[:count]
    lag = max(count // 8, 1)
    slopes = (ahead_ns[lag:] - ahead_ns[:-lag]) / np.maximum(t_ns[lag:] - t_ns[:-lag], 1)
    drift = float(np.clip(np.median(slopes), -_MAX_DRIFT, _MAX_DRIFT))
    offset_ns = float(np.median(ahead_ns - drift * t_ns))
    return _Fit(shift, offset_ns, drift, ahead_ns - drift * t_ns - offset_ns)


def _by_pattern(own_ns: Floats, their_ns: Floats) -> list[int]:
    """The shifts at which the steps' lengths agree best."""
    own, theirs = (_jitter(np.diff(edges_ns)) for edges_ns in (own_ns, their_ns))
    size = 1 << (len(own) + len(theirs)).bit_length()
    agreement = np.fft.irfft(np.fft.rfft(theirs, size) * np.fft.rfft(own, size).conj(), size)
    best = np.argsort(agreement)[-8:].tolist()
    return [shift if shift < len(theirs) else shift - size for shift in best]


def _jitter(dur_ns: Floats) -> Floats:
    """From each step to the next, and bounded, so that one long incident does not decide."""
    change = np.diff(np.log(np.maximum(dur_ns, 1)), prepend=np.log(max(dur_ns[0], 1)))
    limit = 3 * np.median(np.abs(change)) or 1
    return np.asarray(np.clip(change, -limit, limit))
