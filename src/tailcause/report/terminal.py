"""Findings as text for a person."""

import unicodedata
from datetime import datetime
from typing import TextIO

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from tailcause.model.findings import Cause, Findings, Incident
from tailcause.model.tables import MS
from tailcause.model.units import counted, duration

_MAX_INCIDENTS = 10


def plain(text: str) -> str:
    """Spells out control characters, so that a name cannot drive the terminal."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char
        for char in text
    )


class Page:
    """Prints indented lines. They wrap in a terminal and stay whole in a pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, highlight=False)

    def line(self, *parts: str | tuple[str, str], indent: int = 0) -> None:
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        text = Text.assemble(*((plain(words), style) for words, style in styled))
        if self._console.is_terminal:
            self._console.print(Padding(text, (0, 0, 0, indent), expand=False))
        else:
            self._console.print(Text(" " * indent) + text, soft_wrap=True)


def show(findings: Findings, stream: TextIO) -> None:
    page = Page(stream)
    if findings.simulated:
        page.line(("The GPU in this recording is simulated.", "bold yellow"))
    worst = sorted(
        findings.incidents, key=lambda incident: (incident.method != "event", -incident.excess_ms)
    )
    lost = duration(sum(incident.excess_ms for incident in worst) * MS)
    summary = f"{counted(len(worst), 'incident')}, {lost} lost" if worst else "No incidents"
    page.line((f"{summary}, in {counted(findings.spans, 'span')}.", "bold"))
    for incident in worst[:_MAX_INCIDENTS]:
        page.line()
        show_incident(page, incident)
    if rest := worst[_MAX_INCIDENTS:]:
        page.line()
        page.line(f"{counted(len(rest), 'smaller incident')} not shown; --json lists all.")
    if findings.unobserved:
        page.line()
    for text in findings.unobserved:
        page.line((f"not observed: {text}", "dim"))


def show_incident(page: Page, incident: Incident) -> None:
    when = datetime.fromtimestamp(incident.start).strftime("%H:%M:%S.%f")[:-5]
    numbers = (
        f"{counted(incident.slow_spans, 'slow span')}, up to {duration(incident.worst_ms * MS)} "
        f"(normally {duration(incident.normal_ms * MS)}), {duration(incident.excess_ms * MS)} lost"
    )
    page.line(f"{when}  ", (incident.name, "bold"), f"  {numbers}" if incident.slow_spans else "")
    for cause in incident.causes:
        _show_cause(page, incident, cause)
    if incident.ruled_out:
        page.line((f"ruled out: {', '.join(incident.ruled_out)}", "dim"), indent=3)
    page.line(("try: ", "bold"), incident.causes[0].advice, indent=3)


def _show_cause(page: Page, incident: Incident, cause: Cause) -> None:
    share = None if cause.excess_ms is None else cause.excess_ms / max(incident.excess_ms, 1e-9)
    if share is not None and share < 0.05 and cause is not incident.causes[0]:
        return
    basis = ", by correlation only" if incident.method == "correlation" else ""
    confidence = "" if cause.cause == "unknown" else f"  (confidence {cause.confidence:.2f}{basis})"
    gpu = f" on {cause.gpu_uuid}" if cause.gpu_uuid else ""
    amount = "    " if share is None else f"{share:4.0%}"
    page.line(f"{amount}  ", (cause.cause, "bold red"), gpu, (confidence, "dim"), indent=2)
    for line in cause.evidence:
        page.line(line, indent=8)
