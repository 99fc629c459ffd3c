"""`tailcause.diagnose`: reads the inputs and hands them to the diagnosis."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from tailcause.diagnosis import pipeline
from tailcause.diagnosis.series import Method
from tailcause.importers import latency as latency_files
from tailcause.importers.latency import LatencyLog
from tailcause.importers.values import Hints
from tailcause.model.clock import Clock
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings
from tailcause.model.notes import Label, Note, Unobserved
from tailcause.model.tables import SECOND, Table
from tailcause.model.telemetry import Telemetry
from tailcause.recording import reader

PathLike = str | os.PathLike[str]


def diagnose(
    *recordings: PathLike,
    latency: PathLike | Iterable[PathLike] = (),
    method: Method = "auto",
    slo_ms: float = 0,
    columns: Mapping[str, str] | None = None,
    unit: str | None = None,
    timezone: str | None = None,
) -> Findings:
    """Finds the slow spans in recordings and latency logs, and says why they were slow.

    The arguments are those of `tailcause diagnose`. Bad input raises `InputError`.
    """
    if method not in ("auto", "correlation"):
        raise InputError(f"The method {method!r} is not known; use auto or correlation.")
    hints = Hints(columns or {}, unit, timezone)
    paths = [latency] if isinstance(latency, str | os.PathLike) else latency
    logs = [latency_files.read(Path(path), hints) for path in paths]
    if not recordings and not logs:
        raise InputError("There is nothing to diagnose; give a recording or --latency FILE.")
    runs = _runs(recordings)
    hosts = list(runs.values())
    for log in logs if hosts else ():
        _check_overlap(log, hosts)
    nothing = Telemetry({}, [Unobserved("host", "no recording was given, so causes are unknown")])
    found, problems = [], []
    for path, host in zip(runs or [""], hosts or [nothing], strict=True):
        try:
            found.append(pipeline.diagnose(_with_logs(host, logs), method, slo_ms))
        except InputError as error:
            problems.append(error)
            found.append(Findings(spans=0, unobserved=(f"{path}: {error}",)))
    if len(problems) == len(found):
        raise problems[0]
    return replace(
        found[0],
        spans=sum(part.spans for part in found),
        incidents=tuple(
            sorted((i for part in found for i in part.incidents), key=lambda i: i.start)
        ),
        unobserved=tuple(dict.fromkeys(text for part in found for text in part.unobserved)),
        simulated=any(part.simulated for part in found),
    )


def _runs(recordings: Iterable[PathLike]) -> dict[str, Telemetry]:
    """The parts of one rolling recording are joined again, under the first one's path."""
    parts: dict[str, dict[str, Telemetry]] = {}
    for path in (os.fspath(recording) for recording in recordings):
        part = reader.read(Path(path))
        parts.setdefault(part.origin.run or path, {})[path] = part
    return {
        next(iter(run)): Telemetry.join(
            sorted(run.values(), key=lambda part: part["clock"]["t_ns"][0])
        )
        for run in parts.values()
    }


def _covered(log: LatencyLog, host: Telemetry) -> Table:
    spans, t_ns = log.on(Clock(host["clock"])), host["clock"]["t_ns"]
    if not len(t_ns):
        return spans
    return np.asarray(spans[(spans["start_ns"] >= t_ns[0]) & (spans["end_ns"] <= t_ns[-1])])


def _check_overlap(log: LatencyLog, hosts: list[Telemetry]) -> None:
    def period(wall_ns: Table) -> str:
        edges = (
            datetime.fromtimestamp(t / SECOND, timezone.utc) for t in (wall_ns.min(), wall_ns.max())
        )
        return " to ".join(f"{edge:%Y-%m-%d %H:%M:%S}" for edge in edges) + " UTC"

    if not any(len(_covered(log, host)) for host in hosts):
        recorded_ns = np.concatenate([host["clock"]["wall_ns"] for host in hosts])
        raise InputError(
            f"{log.path} ({period(log.spans['end_ns'])}) does not overlap the recording "
            f"({period(recorded_ns)}); use the log of the same run, or give its --timezone."
        )


def _with_logs(host: Telemetry, logs: list[LatencyLog]) -> Telemetry:
    """Logs' spans join the recorded ones. A name in both is taken from the logs alone."""
    numbers = {label.text: label.id for label in host.labels.values() if label.kind == "span"}
    replaced = [numbers[name] for log in logs for name in log.names if name in numbers]
    parts = [host["spans"][~np.isin(host["spans"]["name"], replaced)]]
    notes: list[Note] = []
    for log in logs:
        for name in log.names:
            numbers.setdefault(name, len(numbers))
        spans = _covered(log, host)
        spans["name"] = np.array([numbers[name] for name in log.names])[spans["name"]]
        parts.append(spans)
        remarks = list(log.remarks)
        if len(spans) < len(log.spans):
            remarks.append(
                f"{len(log.spans) - len(spans):,} of its spans lie outside the recording"
            )
        notes.append(Unobserved(str(log.path), "; ".join(remarks)))
    notes += [Label("span", number, name) for name, number in numbers.items()]
    return Telemetry(host.tables | {"spans": np.concatenate(parts)}, host.notes + notes)
