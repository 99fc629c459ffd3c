"""Rates from a GPU's PCIe byte counters, which have 32 bits on most drivers."""

from tailcause.model.signals import Signal
from tailcause.model.tables import SECOND

_WRAP_BYTES = 1 << 32
_LANE_BYTES_PER_S = 250e6  # of the first generation; each later one at most doubles it


class PcieCounters:
    def __init__(self) -> None:
        self._link_bytes_per_s = 0.0  # the most seen, as an idle link slows down
        self._is_wide = False
        self._last: dict[Signal, tuple[int, int, int]] = {}

    def note_link(self, generation: float | None, lanes: float | None) -> None:
        if generation and lanes:
            rate = _LANE_BYTES_PER_S * 2 ** (generation - 1) * lanes
            self._link_bytes_per_s = max(self._link_bytes_per_s, rate)

    def may_wrap(self, seconds: float) -> bool:
        """Whether a counter could go all the way round in that time."""
        return not (self._is_wide or 0 < self._link_bytes_per_s * seconds < _WRAP_BYTES)

    def rate(self, signal: Signal, total: int, asked_ns: int, now_ns: int) -> float | None:
        """Bytes a second since the last reading, if that can be known."""
        last, self._last[signal] = self._last.get(signal), (total, asked_ns, now_ns)
        self._is_wide |= total >= _WRAP_BYTES
        if last is None:
            return None
        last_total, last_asked_ns, last_ns = last
        if now_ns <= last_ns or self.may_wrap((now_ns - last_asked_ns) / SECOND):
            return None
        growth = total - last_total if self._is_wide else (total - last_total) % _WRAP_BYTES
        return growth * SECOND / (now_ns - last_ns) if growth >= 0 else None
