"""The page's clock: the time zone that it was made in, or seconds where the log has no dates."""

from collections.abc import Sequence
from datetime import datetime

from tailcause.model.findings import Findings, Incident
from tailcause.model.units import RELATIVE_BELOW_S
from tailcause.report.charts import Charts
from tailcause.report.terminal import when


class Times:
    """Charts count from `origin_s`, the midnight before the start."""

    def __init__(self, findings: Findings, jobs: Sequence[Charts]) -> None:
        known_s = [t_s for one in findings.incidents for t_s in (one.start, one.end)]
        known_s += [one.since for one in findings.hangs] + [one.time for one in findings.endings]
        known_s += [float(drawn.edges_s[at]) for drawn in jobs for at in (0, -1)]
        dated_s = [t_s for t_s in known_s if t_s >= RELATIVE_BELOW_S]
        self.is_relative = not dated_s
        self.origin_s, self.period = 0.0, "times are seconds from the start" if known_s else ""
        if dated_s:
            self._first = datetime.fromtimestamp(min(dated_s)).astimezone()
            last = datetime.fromtimestamp(max(dated_s), self._first.tzinfo)
            self.origin_s = self._first.replace(hour=0, minute=0, second=0).timestamp() // 1
            end = f"{last:%H:%M:%S}" if last.date() == self._first.date() else f"{last:%F %T}"
            self.period = f"spans from {self._first:%F %T} to {end} {last:%Z}"

    def of(self, incident: Incident) -> str:
        """A log with no times has only rows."""
        return incident._rows or self.at(incident.start)

    def at(self, unix_s: float) -> str:
        if unix_s < RELATIVE_BELOW_S:
            return when(unix_s)
        moment = datetime.fromtimestamp(unix_s, self._first.tzinfo)
        day = "" if moment.date() == self._first.date() else f"{moment:%b %d} "
        return day + f"{moment:%T.%f}"[:-5]
