"""Finds the recordings, and lays the user's files over one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tailcause.analysis.breakdown import same_work
from tailcause.importers.log import LatencyLog
from tailcause.model import units
from tailcause.model.clock import Clock
from tailcause.model.columns import compact
from tailcause.model.errors import InputError
from tailcause.model.notes import LOGGED, TRACED, Label, Note, Series, Unobserved
from tailcause.model.rows import convert, joined, table
from tailcause.model.sites import KERNEL
from tailcause.model.store import Store
from tailcause.model.tables import (
    IDS,
    SECOND,
    SIGNALS,
    SPANS,
    TABLES,
    Ints,
    Mask,
    SpanSource,
    Table,
)
from tailcause.model.telemetry import Telemetry
from tailcause.store import format, reader
from tailcause.store.folder import open_recording
from tailcause.store.overlay import Overlay

if TYPE_CHECKING:
    from tailcause.importers.gpu_log import GpuLog

_FIRST_SERIES = 1 << 22  # clear of a recording's own


@dataclass(frozen=True)
class Recording:
    """What one collector wrote, in one part or several, and the files to lay over it."""

    parts: tuple[Path, ...]
    host: str = ""
    logs: tuple[LatencyLog, ...] = ()
    gpu_logs: tuple["GpuLog", ...] = ()
    taken_ns: tuple[tuple[int, int], ...] = ()  # wall times at which the logs go to another

    def open(self) -> Store:
        nothing = Telemetry({}, [Unobserved("host", "no recording was given")])
        store = open_recording(self.parts) if self.parts else nothing
        if not (self.logs or self.gpu_logs):
            return store
        host = store.read(["gpu_calls"] if self.gpu_logs else ())
        files = [_from_logs(host, self.logs, self.taken_ns), *_from_gpu_logs(host, self.gpu_logs)]
        return Overlay(store, Telemetry.join(files))


def is_recorded(path: Path) -> bool:
    """Also if it cannot be seen or is damaged, as reading a recording says so best."""
    if not os.access(path, os.R_OK):
        return not os.path.isfile(path)
    marks = (format.MANIFEST, format.file_name(0, "clock"))
    return path.is_dir() and any(
        one.suffix == ".rec" or any(os.path.exists(one / mark) for mark in marks)
        for one in reader.find(path)
    )


def recordings(paths: list[Path]) -> tuple[list[Recording], list[InputError]]:
    """Also says which recordings in a folder of them cannot be read."""
    runs: dict[str, Recording] = {}
    unread = []
    for given in paths:
        for path in (found := reader.find(given)):
            try:
                origin = reader.origin(path)
            except InputError as error:
                if len(found) == 1:
                    raise
                unread.append(error)
                continue
            known = runs.get(key := origin.run or str(path), Recording((), origin.host))
            runs[key] = replace(known, parts=tuple(dict.fromkeys((*known.parts, path.resolve()))))
    if unread and not runs:
        raise unread[0]
    return list(runs.values()), unread


def with_files(
    found: list[Recording], logs: list[LatencyLog], gpu_logs: list["GpuLog"]
) -> list[Recording]:
    """Refuses files that cannot be lined up with each other and with the recordings."""
    if not logs and not (found and gpu_logs):
        return found
    for log in logs if found or gpu_logs else ():
        if log.is_relative:
            raise InputError(
                f"{log.path} has no dates, so it cannot be aligned; give its start time with "
                "--start-time."
            )
    sampled = [(gpus.path, gpus.require_times()) for gpus in gpu_logs]
    if len(hosts := sorted({one.host for one in found})) > 1:
        raise InputError(
            f"The recordings are from {units.some(hosts)}, but a log can match only one host; "
            "give the log with just that host's recording."
        )
    others = TABLES.keys() - {"clock"}
    clocks = [[reader.read(part, others)["clock"]["wall_ns"] for part in x.parts] for x in found]
    recorded = [(int(wall_ns.min()), int(wall_ns.max())) for one in clocks for wall_ns in one]
    periods = [(int(min(map(np.min, one))), int(max(map(np.max, one)))) for one in clocks]
    logged = [(int(log.spans["start_ns"].min()), int(log.spans["end_ns"].max())) for log in logs]
    for path, wall_ns in [(log.path, log.spans["end_ns"]) for log in logs if recorded] + sampled:
        what = "the recording" if recorded else "the latency log"
        _check_overlap(path, wall_ns, recorded or logged, what)
    return [
        Recording(one.parts, one.host, (*logs,), (*gpu_logs,), (*periods[:place],))
        for place, one in enumerate(found or [Recording(())])
    ]


def of_traces(samples: list[LatencyLog], gpu_logs: list["GpuLog"]) -> list[Recording]:
    """Each profiler's trace is a source of its own."""
    traces = (one for one in samples if one.kernels is not None)
    return [source for one in traces for source in with_files([], [one], gpu_logs)]


def _check_overlap(path: Path, wall_ns: Ints, others: list[tuple[int, int]], what: str) -> None:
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


def _is_taken(spans: Table, clock: Table, taken_ns: tuple[tuple[int, int], ...]) -> Mask:
    is_taken = np.zeros(len(spans), bool)
    for period in taken_ns:
        first_ns, last_ns = Clock(clock).monotonic_ns(np.array(period))
        is_taken |= (spans["start_ns"] >= first_ns) & (spans["end_ns"] <= last_ns)
    return is_taken


def _without_namesakes(recorded: Table, logged: Table, names: set[int]) -> tuple[Table, Table]:
    """A row takes the place of the same mark of its name, and has failed if either says so."""
    if not names:
        return recorded, logged
    is_kept, failed = np.ones(len(recorded), bool), np.array(logged["failed"])
    for name in names:
        rows = np.flatnonzero(logged["name"] == name)
        marks = np.flatnonzero(
            (recorded["name"] == name) & (recorded["source"] == SpanSource.MARKED)
        )
        ours, theirs = same_work.of_one_job(np.asarray(logged[rows]), np.asarray(recorded[marks]))
        rows, marks = rows[ours], marks[theirs]
        failed[rows] = np.where(failed[rows], failed[rows], recorded["failed"][marks])
        is_kept[marks] = False
    return recorded.compress(is_kept), convert(logged, SPANS, failed=failed)


def _from_logs(
    host: Telemetry, logs: tuple[LatencyLog, ...], taken_ns: tuple[tuple[int, int], ...]
) -> Telemetry:
    """Logs' spans join the recorded ones."""
    numbers = {label.text: label.id for label in host.labels.values() if label.kind == "span"}
    shared = [numbers[name] for log in logs for name in log.names if name in numbers]
    recorded = host["spans"]
    # Requests are matched later, under any name. Steps of a log's name are the log's alone.
    is_shared = np.isin(recorded["name"], shared) & ~np.isin(recorded["source"], same_work.REQUESTS)
    is_mark = (recorded["source"] == SpanSource.MARKED) & same_work.are_single(recorded, host)
    parts: list[Table] = [recorded[~is_shared | is_mark]]
    notes: list[Note] = []
    for log in logs:
        for name in log.names:
            numbers.setdefault(name, max(numbers.values(), default=-1) + 1)
        spans = log.during(host["clock"])
        remarks = list(log.losses)
        if outside := len(log.spans) - len(spans):
            remarks.append(f"{outside:,} of its spans lie outside the recording")
        if (is_taken := _is_taken(spans, host["clock"], taken_ns)).any():
            remarks.append(
                f"{is_taken.sum():,} of its spans were matched to an earlier recording on the "
                "command line"
            )
            twins = [rows for _, rows in same_work.pairs(spans[is_taken], parts[0], host)]
            parts[0] = parts[0][~np.isin(np.arange(len(parts[0])), np.concatenate([[], *twins]))]
            spans = spans.compress(~is_taken)
        renumbered = np.array([numbers[name] for name in log.names], np.uint32)
        named = renumbered[0] if len(renumbered) == 1 else renumbered[spans["name"]]
        spans = convert(compact(spans), SPANS, name=named)
        parts[0], spans = _without_namesakes(parts[0], spans, set(shared) & {*renumbered.tolist()})
        parts.append(spans)
        notes.append(Unobserved(str(log.path), "; ".join(remarks)))
    notes += [Label("span", number, name) for name, number in numbers.items()]
    notes += [Label(LOGGED, numbers[name], name, log.tool) for log in logs for name in log.names]
    ids = np.concatenate([table(IDS, 0), *(log.ids_during(host["clock"]) for log in logs)])
    tables = {"spans": joined(parts), "ids": ids}
    if not len(host["clock"]):  # a recording says better where the time went
        tables["activities"] = np.concatenate(
            [log.activities() for log in logs] or [host["activities"]]
        )
    for log in logs:
        if log.kernels is not None and len(logs) == 1 and not len(host["clock"]):
            tables["kernels"] = log.kernels
            notes += [Label(KERNEL, n, text) for n, text in enumerate(log.kernel_names) if n]
            rank = "" if log.rank is None else str(log.rank)
            notes += [Label(TRACED, numbers[name], name, rank) for name in log.names]
    return Telemetry(tables, notes)


def _from_gpu_logs(host: Telemetry, logs: tuple["GpuLog", ...]) -> Iterator[Telemetry]:
    clock, series = Clock(host["clock"]), [item for log in logs for item in log.series().items()]
    for number, ((signal, gpu), (wall_ns, values)) in enumerate(series, _FIRST_SERIES):
        rows = table(
            SIGNALS, len(values), t_ns=clock.monotonic_ns(wall_ns), series=number, value=values
        )
        yield Telemetry({"signals": rows}, [Series(number, signal.value, gpu)])
    gpus = {gpu for log in logs for gpu in log.gpus}
    # The ledger's CUDA waits can only have been for the one GPU that is known.
    if len(gpus) == 1 and len(host["gpu_calls"]) and ("gpu", 0) not in host.labels:
        yield Telemetry({}, [Label("gpu", 0, gpus.pop())])
