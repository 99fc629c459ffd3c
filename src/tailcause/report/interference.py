"""How much of the last minutes this node's neighbours or hardware took from its jobs."""

import time
from typing import NamedTuple

from tailcause.model.findings import Incident

_RECENT_S, _MOST_INCIDENTS = 300, 10_000


class _Loss(NamedTuple):
    series: tuple[str, str]  # a job, and its spans' name
    start_s: float
    end_s: float
    shares: list[tuple[str | None, float]]  # of that time, each with its GPU


class Interference:
    def __init__(self) -> None:
        self._losses: dict[str, _Loss] = {}

    def note(self, job: str, incident: Incident) -> None:
        """As it stands now, open or closed."""
        length_s = incident.end - incident.start
        # Requests that overlap lose the same seconds.
        whole_ms = max(incident.excess_ms, length_s * 1000)
        causes = [cause for cause in incident.causes if cause._interference_ms > 0]
        shares = [(cause.gpu_uuid, cause._interference_ms / whole_ms) for cause in causes]
        self._losses.pop(incident.id, None)
        if shares:
            now_s = time.monotonic()
            self._losses[incident.id] = _Loss((job, incident.name), now_s - length_s, now_s, shares)
        if len(self._losses) > _MOST_INCIDENTS:
            del self._losses[next(iter(self._losses))]

    def level(self, gpu_uuid: str | None = None) -> float:
        """From 0 to 1, for the job that was hit hardest."""
        since_s, lost_s = time.monotonic() - _RECENT_S, dict[tuple[str, str], float]()
        for loss in self._losses.copy().values():
            share = sum(share for gpu, share in loss.shares if gpu_uuid in (None, gpu))
            recent_s = max(loss.end_s - max(loss.start_s, since_s), 0)
            lost_s[loss.series] = lost_s.get(loss.series, 0) + share * recent_s
        return min(max(lost_s.values(), default=0) / _RECENT_S, 1)
