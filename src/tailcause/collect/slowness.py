"""A rough guess at which processes are slow right now, for the evidence that is dear to take."""

import numpy as np

from tailcause.collect import procfs
from tailcause.model.tables import MS, SECOND, lengths_ns, pairs
from tailcause.model.telemetry import Telemetry

_SLOW_TIMES, _LEAST_LOST_NS, _FOR_NS = 1.5, 200 * MS, 2 * SECOND
_LEARNING_SHARE = 0.05  # of each rise: a lasting slowdown takes about a minute to become usual
_MAX_SERIES = 4096


class Slowness:
    def __init__(self) -> None:
        self._usual_ns: dict[tuple[int, int], float] = {}
        self._until_ns: dict[int, int] = {}
        self._tids: dict[int, set[int]] = {}

    def pids(self, now_ns: int) -> set[int]:
        return {pid for pid, until_ns in self._until_ns.items() if now_ns < until_ns}

    def may_be_slow(self, pid: int, tid: int) -> bool:
        """Whether it ran slow spans, or is in a process whose slow spans name no thread."""
        tids = self._tids.get(pid)
        return bool(tids and (0 in tids or procfs.inner_id(pid, tid) in tids))

    def see(self, chunk: Telemetry, now_ns: int) -> None:
        self._until_ns = {pid: self._until_ns[pid] for pid in self.pids(now_ns)}
        self._tids = {pid: self._tids[pid] for pid in self._until_ns}
        if len(self._usual_ns) > _MAX_SERIES:
            self._usual_ns.clear()
        for name in ("spans", "open_spans"):
            spans = chunk[name]
            for key, rows in pairs(spans["pid"], spans["name"]).items():
                took_ns, usual_ns = lengths_ns(spans)[rows], self._usual_ns.get(key, np.inf)
                if took_ns.sum() - _SLOW_TIMES * usual_ns * len(rows) > _LEAST_LOST_NS:
                    self._until_ns[key[0]] = now_ns + _FOR_NS
                    self._tids[key[0]] = set(spans["tid"][rows].tolist())
                if name == "spans":
                    mean_ns = float(took_ns.mean())
                    share = _LEARNING_SHARE if mean_ns > usual_ns else 0.5
                    self._usual_ns[key] = (
                        self._usual_ns.get(key, mean_ns) * (1 - share) + mean_ns * share
                    )
