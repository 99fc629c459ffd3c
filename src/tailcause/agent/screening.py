"""A quick look at new spans, which only decides how soon the real diagnosis runs."""

from collections import deque

import numpy as np

from tailcause.model.tables import MS, Floats

_KEPT_SPANS, _KEPT_LOOKS = 500, 40
_TOLERANCE, _LEAST_NS, _TIMES_USUAL = 1.2, 25 * MS, 1.7


class Screen:
    """For one job's spans of one name."""

    def __init__(self) -> None:
        self.latest_ns = np.zeros(0)
        self._runs_ns: deque[float] = deque(maxlen=_KEPT_LOOKS)
        self._carried_ns, self.is_calm = 0.0, True
        self._fast_pace_ns = np.inf

    @property
    def usual_ns(self) -> float:
        return float(np.sort(self.latest_ns)[len(self.latest_ns) * 3 // 5])

    def is_suspect(self, dur_ns: Floats, pace_ns: Floats) -> bool:
        """Whether some run of spans lost more than such runs usually do."""
        # A slower core is no incident, and on a shared host it comes and goes all day.
        if (pace := float(np.sort(pace_ns)[len(pace_ns) // 2])) > 0:
            self._fast_pace_ns = min(self._fast_pace_ns * 1.002, pace)
            slower = np.minimum(pace_ns, np.roll(pace_ns, 1)) / self._fast_pace_ns
            dur_ns = dur_ns / slower.clip(1, 2) ** 0.7
        usual_ns = self.usual_ns if len(self.latest_ns) else float(dur_ns.max())
        self.latest_ns = np.concatenate([self.latest_ns, dur_ns])[-_KEPT_SPANS:]
        totals_ns = self._carried_ns + np.cumsum(dur_ns - _TOLERANCE * usual_ns)
        runs_ns = totals_ns - np.minimum(np.minimum.accumulate(totals_ns), 0)
        earlier_ns = sorted(self._runs_ns) or [0]
        bar_ns = max(_TIMES_USUAL * earlier_ns[len(earlier_ns) // 3], _LEAST_NS)
        self._runs_ns.append(worst_ns := float(runs_ns.max()))
        self._carried_ns = float(runs_ns[-1]) * (worst_ns < bar_ns)
        self.is_calm = worst_ns < bar_ns
        return not self.is_calm
