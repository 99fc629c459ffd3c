"""Finds the recordings, and lays the user's files over one."""

from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

import numpy as np

from tailcause.diagnosis import steps
from tailcause.model.clock import Clock
from tailcause.model.errors import InputError
from tailcause.model.notes import Label, Note, Series, Unobserved
from tailcause.model.tables import SECOND, SIGNALS, Ints, Table, table
from tailcause.model.telemetry import Telemetry
from tailcause.sources.files.gpu_log import GpuLog
from tailcause.sources.files.latency import LatencyLog
from tailcause.store import lean, reader

_FIRST_SERIES = 1 << 22  # clear of a recording's own


@dataclass(frozen=True)
class Node:
    """What one collector wrote, in one part or several, and the files to lay over it."""

    parts: tuple[Path, ...]
    host: str = ""
    logs: tuple[LatencyLog, ...] = ()
    gpu_logs: tuple[GpuLog, ...] = ()

    def load(self, *, may_be_lean: bool = False) -> Telemetry:
        if may_be_lean and not (self.logs or self.gpu_logs) and (found := lean.read(self.parts)):
            return found
        parts = sorted(map(reader.read, self.parts), key=lambda part: part["clock"]["t_ns"][0])
        if parts:
            host = parts[0] if len(parts) == 1 else Telemetry.join(parts)
        else:
            host = Telemetry({}, [Unobserved("host", "no recording was given")])
        host = _with_gpu_logs(_with_logs(host, self.logs), self.gpu_logs)
        return host if len(host["spans"]) else Telemetry.join([host, steps.infer(host)])


def nodes(paths: list[Path]) -> tuple[list[Node], list[str]]:
    """Also says which recordings in a folder of them cannot be read."""
    runs: dict[str, Node] = {}
    problems = []
    for given in paths:
        found = reader.find(given)
        for path in found:
            try:
                origin = reader.origin(path)
            except InputError as error:
                if len(found) == 1:
                    raise
                problems.append(f"recording: {error}")
                continue
            known = runs.get(key := origin.run or str(path), Node((), origin.host))
            runs[key] = replace(known, parts=tuple(dict.fromkeys((*known.parts, path.resolve()))))
    if problems and not runs:
        raise InputError(problems[0].removeprefix("recording: "))
    return list(runs.values()), problems


def check_overlap(path: Path, wall_ns: Ints, others: list[tuple[int, int]], what: str) -> None:
    def period(first_ns: int, last_ns: int) -> str:
        edges = (datetime.fromtimestamp(t / SECOND, timezone.utc) for t in (first_ns, last_ns))
        return " to ".join(f"{edge:%Y-%m-%d %H:%M:%S}" for edge in edges) + " UTC"

    first_ns, last_ns = int(wall_ns.min()), int(wall_ns.max())
    if not any(start_ns <= last_ns and first_ns <= end_ns for start_ns, end_ns in others):
        theirs = period(min(edges[0] for edges in others), max(edges[1] for edges in others))
        raise InputError(
            f"{path} ({period(first_ns, last_ns)}) does not overlap {what} ({theirs}); "
            "use the log of the same run, or give its --timezone."
        )


def _with_logs(host: Telemetry, logs: tuple[LatencyLog, ...]) -> Telemetry:
    """Logs' spans join the recorded ones. A name in both is taken from the logs alone."""
    if not logs:
        return host
    numbers = {label.text: label.id for label in host.labels.values() if label.kind == "span"}
    replaced = [numbers[name] for log in logs for name in log.names if name in numbers]
    parts: list[Table] = [host["spans"][~np.isin(host["spans"]["name"], replaced)]]
    notes: list[Note] = []
    for log in logs:
        for name in log.names:
            numbers.setdefault(name, max(numbers.values(), default=-1) + 1)
        spans = log.during(host["clock"])
        spans["name"] = np.array([numbers[name] for name in log.names])[spans["name"]]
        parts.append(spans)
        remarks = list(log.remarks)
        if outside := len(log.spans) - len(spans):
            remarks.append(f"{outside:,} of its spans lie outside the recording")
        notes.append(Unobserved(str(log.path), "; ".join(remarks)))
    notes += [Label("span", number, name) for name, number in numbers.items()]
    return Telemetry(host.tables | {"spans": np.concatenate(parts)}, host.notes + notes)


def _with_gpu_logs(host: Telemetry, logs: tuple[GpuLog, ...]) -> Telemetry:
    if not logs:
        return host
    clock, parts = Clock(host["clock"]), [host]
    for log in logs:
        for (signal, gpu), (wall_ns, values) in log.series().items():
            number = _FIRST_SERIES + len(parts)
            t_ns = clock.monotonic_ns(wall_ns)
            rows = table(SIGNALS, len(t_ns), t_ns=t_ns, series=number, value=values)
            parts.append(Telemetry({"signals": rows}, [Series(number, signal.value, gpu)]))
    gpus = {gpu for log in logs for gpu in log.gpus}
    # The ledger's CUDA waits can only have been for the one GPU that is known.
    if len(gpus) == 1 and len(host["gpu_calls"]) and ("gpu", 0) not in host.labels:
        parts.append(Telemetry({}, [Label("gpu", 0, gpus.pop())]))
    return Telemetry.join(parts)
