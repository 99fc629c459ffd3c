"""The live view in a terminal: latency and ledger for each job, and recent incidents."""

import threading
from datetime import datetime
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tailcause.model.servers import counted_in
from tailcause.model.tables import MS
from tailcause.model.units import counted, duration
from tailcause.model.updates import Status, Update
from tailcause.report.page import plain
from tailcause.report.summary import shown_name, toll

_MAX_INCIDENTS, _MAX_ROWS = 6, 12
_STOP_S = 2
_STATE_WORDS = {
    "RUNNABLE": "waiting for CPU",
    "SOFTIRQ_NET": "packet processing",
    "SOFTIRQ_OTHER": "interrupts",
    "THREAD": "another thread",
    "TIMER": "sleeping",
    "GPU": "GPU",
    "GC": "garbage collection",
}


def _cells(*texts: str) -> list[Text]:
    return [Text(plain(text)) for text in texts]


def _ledger(status: Status) -> str:
    largest = sorted(status.shares.items(), key=lambda item: -item[1])[:3]
    return ", ".join(
        f"{share:.0%} {_STATE_WORDS.get(state.name, state.name.lower())}"
        for state, share in largest
        if share >= 0.02
    )


def _figures(status: Status) -> tuple[str, str, str]:
    usual = duration(status.median_ms * MS)
    if not status.intervals:
        return f"{status.spans:,}", usual, duration(status.p99_ms * MS)
    held = counted(status.spans, counted_in(status.name))
    return f"{held} in {counted(status.intervals, 'interval')}", f"mean {usual}", ""


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self._incidents: dict[str, Update] = {}
        self._statuses: list[Status] = []
        self._live = Live(console=Console(file=stream), auto_refresh=False)

    def publish(self, update: Update) -> None:
        known = self._incidents | {update.incident.id: update}  # another thread may be drawing
        self._incidents = dict(list(known.items())[-_MAX_INCIDENTS:])
        self.show(self._statuses)

    def show(self, statuses: list[Status]) -> None:
        self._statuses = statuses
        self._live.start()
        self._live.update(Group(self._jobs(), Text(), self._recent()), refresh=True)

    def close(self) -> None:
        """It gives up on a terminal that has stopped taking output."""
        stopping = threading.Thread(target=self._live.stop, daemon=True)
        stopping.start()
        stopping.join(_STOP_S)

    def _jobs(self) -> Table | Text:
        if not self._statuses:
            return Text(
                "No spans in the last 5 s. If the job is busy, mark its steps or requests with "
                "tailcause.span()."
            )
        table = Table("Job", "Span", "In 5 s", "Median", "p99", "Where the time goes", box=None)
        for s in sorted(self._statuses, key=lambda s: (s.job, s.name))[:_MAX_ROWS]:
            table.add_row(*_cells(s.job, shown_name(s.name), *_figures(s), _ledger(s)))
        if more := self._statuses[_MAX_ROWS:]:
            table.add_row(f"and {len(more)} more")
        return table

    def _recent(self) -> Table | Text:
        if not self._incidents:
            return Text("No incidents so far.")
        table = Table("Incident", "State", "Job", "Toll", "Cause", box=None)
        for update in reversed(self._incidents.values()):
            incident, cause = update.incident, update.incident.causes[0]
            table.add_row(
                *_cells(
                    f"{datetime.fromtimestamp(incident.start):%H:%M:%S}",
                    update.state,
                    update.job,
                    f"{count:,} failed" if (count := incident.failed_spans) else toll([incident]),
                    f"{cause.cause}: {'; '.join(cause.evidence[:3])}",
                ),
                style="bold red" if update.state == "open" else None,
            )
        return table
