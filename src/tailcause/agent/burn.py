"""Pages when a job spends its objective's error budget too fast, and says why it does.

A page needs a long window to burn, so that it matters, and a short one, so that it is not over.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from hashlib import blake2s

import numpy as np

from tailcause.agent.episodes import News
from tailcause.agent.following import continued
from tailcause.model.findings import Cause, Incident
from tailcause.model.objective import Objective
from tailcause.model.rows import lengths_ns
from tailcause.model.tables import SECOND, Table

WINDOWS_S = {"5m": 300, "30m": 1800, "1h": 3600, "6h": 21_600}
# With the burn rates that spend 2% and 5% of a month's budget in the long window.
_ALERTS = (("1h", "5m", 14.4), ("6h", "30m", 6))
_BIN_S, _LEAST_MISSES, _MOST_INCIDENTS = 10, 10, 200
_NO_INCIDENT = Cause(
    cause="unknown",
    excess_ms=None,
    confidence=0,
    evidence=("no incident explains it, so this may be how the job usually runs",),
    advice="run `tailcause diagnose` on a recording to see typical latency, the slowest 1% and "
    "the load",
)


class Burn:
    """One job's. Times are monotonic, unless their names say otherwise."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._bins: deque[list[float]] = deque()  # each one's number, requests and misses
        self._incidents: dict[str, Incident] = {}
        self._page: Incident | None = None
        self._deploy: Incident | None = None  # which slows all that follows it
        self._counted_ns = self._missed = 0
        self._name = ""

    @property
    def is_idle(self) -> bool:
        return not (self._bins or self._page)

    def add(self, now_ns: int, name: str, spans: Table) -> None:
        """A stream is judged by its first token."""
        took_ns = np.where(spans["first_token_ns"], spans["first_token_ns"], lengths_ns(spans))
        has_failed = spans["failed"] > 0
        misses = int(np.count_nonzero(has_failed | (took_ns > self._objective.limit_ns)))
        self._name = name if misses or not self._name else self._name
        self._count(now_ns, len(spans), misses)

    def stand_still(self, now_ns: int) -> None:
        """A stuck server reads no requests, so they are taken to come at their usual rate."""
        if self._bins and now_ns - self._counted_ns > SECOND:
            seen_s = min((self._bins[-1][0] - self._bins[0][0] + 1) * _BIN_S, WINDOWS_S["1h"])
            count = self._totals(now_ns, "1h")[0] / seen_s * (now_ns - self._counted_ns) / SECOND
            self._count(now_ns, count, count)

    def _count(self, now_ns: int, requests: float, misses: float) -> None:
        number, self._counted_ns = now_ns // SECOND // _BIN_S, now_ns
        if not self._bins or self._bins[-1][0] != number:
            self._bins.append([number, 0, 0])
        self._bins[-1][1] += requests
        self._bins[-1][2] += misses
        self._missed += round(misses)

    def _totals(self, now_ns: int, window: str) -> tuple[float, float]:
        first = (now_ns // SECOND - WINDOWS_S[window]) // _BIN_S
        inside = [one for one in self._bins if one[0] > first]
        return sum(one[1] for one in inside), sum(one[2] for one in inside)

    def rates(self, now_ns: int) -> dict[str, float]:
        """1 spends the budget just as fast as it may be. A handful of misses is no rate."""
        while self._bins and self._bins[0][0] * _BIN_S < now_ns / SECOND - WINDOWS_S["6h"]:
            self._bins.popleft()
        found, budget = {}, self._objective.budget
        for window in WINDOWS_S:
            requests, misses = self._totals(now_ns, window)
            least = _LEAST_MISSES / min(_ALERTS[-1][2] * budget, 1) if window[-1] == "h" else 1
            found[window] = misses / max(requests, least) / budget
        return found

    def hear(self, incident: Incident) -> None:
        if incident.method == "restart":
            self._deploy = incident
            return
        self._incidents[incident.id] = incident
        if len(self._incidents) > _MOST_INCIDENTS:
            del self._incidents[next(iter(self._incidents))]

    def news(self, now_ns: int, now_unix: float, host: str) -> Iterator[News]:
        rates, most = self.rates(now_ns), 0.5 / self._objective.budget  # a lax one must page too
        burning = [x for x in _ALERTS if min(rates[x[0]], rates[x[1]]) > min(x[2], most)]
        # It stays open until well below the level, so that it does not flap.
        has_cooled = rates["5m"] < min(_ALERTS[-1][2], most) / 2
        if burning and not (self._page or has_cooled):
            self._missed = round(self._totals(now_ns, burning[0][1])[1])
            self._page = self._told(now_ns, now_unix, host, burning[0][0])
            yield "open", self._page, False
        elif self._page and has_cooled:
            yield "closed", self._told(now_ns, now_unix, host, "5m"), False
            self._page = None
        elif self._page and self._page.causes[0].cause == "unknown":
            page = self._told(now_ns, now_unix, host, "5m")
            if page.causes[0].cause != "unknown":
                self._page = page
                yield "open", page, True

    def _told(self, now_ns: int, now_unix: float, host: str, window: str) -> Incident:
        start = self._page.start if self._page else now_unix
        if self._deploy and self._deploy.end < start - WINDOWS_S["1h"]:
            self._deploy = None
        recent = [x for x in self._incidents.values() if x.end > start - WINDOWS_S["5m"]]
        recent.sort(key=lambda one: (one.failed_spans or 0, one.excess_ms))
        why = reduce(continued, recent) if recent else None
        first, *others = why.causes if why else (_NO_INCIDENT,)
        if deploy := self._deploy and self._deploy.causes[0]:
            first = (
                replace(first, evidence=(*first.evidence, deploy.evidence[0])) if why else deploy
            )
        requests, misses = self._totals(now_ns, window)
        seen_s = now_ns // SECOND - self._bins[0][0] * _BIN_S if self._bins else WINDOWS_S[window]
        period = window if seen_s >= WINDOWS_S[window] else f"{max(round(seen_s / 60), 1)}m"
        said = (
            f"{misses / max(requests, 1):.1%} of requests missed the SLO {self._objective} in the "
            f"last {period}, a burn rate of {self.rates(now_ns)[window]:.3g}"
        )
        return Incident(
            id=self._page.id
            if self._page
            else blake2s(f"{host} {id(self)} {now_ns}".encode(), digest_size=5).hexdigest(),
            name=self._name,
            host=host,
            start=start,
            end=now_unix,
            slow_spans=self._missed,
            excess_ms=why.excess_ms if why else 0,
            normal_ms=why.normal_ms if why else 0,
            worst_ms=why.worst_ms if why else 0,
            method="slo",
            ruled_out=(),
            causes=(replace(first, evidence=(said, *first.evidence)), *others),
        )
