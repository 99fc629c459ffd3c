"""Reads a latency log: one row for each step or request."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tailcause.importers import sheet as sheets
from tailcause.importers.sheet import Sheet
from tailcause.importers.values import MISSING, UNITS_NS, Hints, numbers, unix_ns
from tailcause.model.clock import Clock
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, SPANS, Floats, Ints, Table, table

# The usual headings for each role. Times may add a unit, as in `latency_ms`.
_HEADINGS = {
    "start": ("start", "start_time", "started_at", "begin", "arrival_time"),
    "end": ("end", "end_time", "ended_at", "finish_time", "timestamp", "time", "ts"),
    "duration": ("duration", "latency", "elapsed", "step_time", "response_time"),
    "name": ("name",),
    "pid": ("pid",),
    "tid": ("tid",),
    "size": ("size", "input_toks", "input_tokens", "prompt_tokens"),
    "tokens": ("tokens", "output_toks", "output_tokens", "completion_tokens"),
    "queue": ("queue", "queued", "queue_time", "time_in_queue"),
    "first_token": ("first_token", "ttft", "time_to_first_token"),
}
_TIMES = ("start", "end", "duration")
# vLLM's request statistics are on a monotonic clock, so only their differences mean anything.
_SINCE_QUEUED = {
    "duration": "last_token_ts",
    "queue_s": "scheduled_ts",
    "first_token_s": "first_token_ts",
}
_UNIT_WORDS = {"sec": "s", "secs": "s", "seconds": "s", "msec": "ms", "millis": "ms"}
_MAX_DURATION_NS = 366 * 86400 * SECOND


@dataclass(frozen=True)
class LatencyLog:
    """Spans on the wall clock, in the file's order. `name` indexes `names`."""

    path: Path
    spans: Table
    names: list[str]
    given: tuple[str, ...]  # which of start and end were read from a clock
    remarks: list[str]

    def on(self, clock: Clock) -> Table:
        """The spans in monotonic time. A given duration holds even if the wall clock stepped."""
        spans = self.spans.copy()
        dur_ns = spans["end_ns"] - spans["start_ns"]
        for edge in self.given:
            spans[f"{edge}_ns"] = clock.monotonic_ns(spans[f"{edge}_ns"])
        if "start" not in self.given:
            spans["start_ns"] = spans["end_ns"] - dur_ns
        if "end" not in self.given:
            spans["end_ns"] = spans["start_ns"] + dur_ns
        return spans[spans["end_ns"] >= spans["start_ns"]]


def read(path: Path, hints: Hints) -> LatencyLog:
    if unknown := set(hints.columns) - set(_HEADINGS):
        raise InputError(f"{min(unknown)!r} is no column role; use one of {', '.join(_HEADINGS)}.")
    sheet = sheets.read(
        path, lambda names: "queued_ts" in names or _has_times(_roles(names, hints))
    )
    _derive_durations(sheet)
    roles = _roles(list(sheet.columns), hints)
    for role, name in hints.columns.items():
        if role not in roles:
            raise InputError(f"{path} has no column {name!r}; it has {', '.join(sheet.columns)}.")
    if not _has_times(roles):
        raise InputError(
            f"{path} needs the columns start,end or start,duration or timestamp,latency_ms, "
            "and has "
            f"{', '.join(sheet.columns)[:200]}; name them with --column, "
            "as in --column duration=took_ms."
        )
    try:
        return _log(sheet, roles, hints)
    except InputError:
        if not sheet.last_line_is_open or len(sheet.lines) < 2:
            raise
        sheet.drop_last_line()
        return _log(sheet, roles, hints)


def _derive_durations(sheet: Sheet) -> None:
    for name, later in _SINCE_QUEUED.items():
        if {"queued_ts", later} <= sheet.columns.keys():
            seconds = numbers(sheet, later) - numbers(sheet, "queued_ts")
            sheet.columns.setdefault(name, list(map(str, seconds.tolist())))


def _split_unit(name: str) -> tuple[str, str | None]:
    stem, _, last = name.rpartition("_")
    unit = _UNIT_WORDS.get(last, last)
    return (stem, unit) if stem and unit in UNITS_NS else (name, None)


def _roles(names: list[str], hints: Hints) -> dict[str, str]:
    chosen = {role: sheets.heading(name) for role, name in hints.columns.items()}
    roles = {role: name for role, name in chosen.items() if name in names}
    for role in _HEADINGS.keys() - chosen.keys():
        free = [name for name in names if name not in chosen.values()]
        stems = {
            _split_unit(name)[0] if role in (*_TIMES, "queue", "first_token") else name: name
            for name in reversed(free)
        }
        if found := next((stems[stem] for stem in _HEADINGS[role] if stem in stems), None):
            roles[role] = found
    if all(role in roles for role in _TIMES):
        # Two suffice. A duration is exact, but only if its unit is known.
        is_usable = "duration" in chosen or _duration_unit(roles["duration"], hints)
        del roles["end" if is_usable else "duration"]
    return roles


def _has_times(roles: dict[str, str]) -> bool:
    return sum(role in roles for role in _TIMES) >= 2


def _duration_unit(name: str, hints: Hints) -> str | None:
    return _split_unit(name)[1] or hints.unit or ("s" if name == "duration" else None)


def _log(sheet: Sheet, roles: dict[str, str], hints: Hints) -> LatencyLog:
    times = [sheet.columns[roles[role]] for role in _TIMES if role in roles]
    whole = [
        row
        for row, cells in enumerate(zip(*times, strict=True))
        if MISSING.isdisjoint(map(str.lower, cells))
    ]
    if len(whole) < len(sheet.lines):
        first = min(set(range(len(sheet.lines))) - set(whole))
        count = len(sheet.lines) - len(whole)
        sheet.remarks.append(
            f"rows with no time were left out ({count}, first on line {sheet.lines[first]})"
        )
        sheet.keep(whole)
    if not whole:
        raise InputError(
            f"{sheet.path} has no rows with times; give a log with one row for each span."
        )
    edges = {role: unix_ns(sheet, roles[role], hints) for role in ("start", "end") if role in roles}
    given = tuple(edges)
    if "duration" in roles:
        dur_ns = np.rint(np.nan_to_num(_durations_ns(sheet, roles["duration"], hints))).astype(
            np.int64
        )
        edges = (
            {"start": edges["start"], "end": edges["start"] + dur_ns}
            if "start" in edges
            else {"start": edges["end"] - dur_ns, "end": edges["end"]}
        )
    elif len(backwards := np.flatnonzero(edges["end"] < edges["start"])) > max(
        len(whole) // 100, 0
    ):
        raise sheet.error(
            int(backwards[0]), "the span ends before it starts; check the two columns."
        )
    labels = sheet.columns[roles["name"]] if "name" in roles else [""] * len(whole)
    names = {name: number for number, name in enumerate(dict.fromkeys(labels))}
    spans = table(
        SPANS,
        len(whole),
        start_ns=edges["start"],
        end_ns=edges["end"],
        name=[names[label] for label in labels],
        size=numbers(sheet, roles["size"]) if "size" in roles else np.nan,
        **{role: _ids(sheet, roles[role]) for role in ("pid", "tid", "tokens") if role in roles},
    )
    for role in ("queue", "first_token"):
        if role in roles:
            part_ns = np.nan_to_num(_durations_ns(sheet, roles[role], hints))
            spans[f"{role}_ns"] = np.minimum(part_ns, spans["end_ns"] - spans["start_ns"])
    default_name = sheet.path.name.partition(".")[0] or "span"
    return LatencyLog(
        sheet.path, spans, [name or default_name for name in names], given, sheet.remarks
    )


def _durations_ns(sheet: Sheet, column: str, hints: Hints) -> Floats:
    unit = _duration_unit(column, hints)
    if unit is None:
        raise InputError(f"{sheet.path}: the column {column} has no unit; give it with --unit.")
    dur_ns = numbers(sheet, column) * UNITS_NS[unit]
    if len(wrong := np.flatnonzero((dur_ns < 0) | (dur_ns > _MAX_DURATION_NS))):
        value = sheet.columns[column][wrong[0]]
        raise sheet.error(
            int(wrong[0]), f"{column} is {value} {unit}; fix the row, or give --unit."
        )
    return dur_ns


def _ids(sheet: Sheet, column: str) -> Ints:
    """`threading.get_ident()` is an address, not a thread id, and counts as not given."""
    values = numbers(sheet, column)
    if len(odd := np.flatnonzero(values % 1 > 0)):
        raise sheet.error(
            int(odd[0]), f"{column} is {sheet.columns[column][odd[0]]}; make it a whole number."
        )
    return np.where((values > 0) & (values < 2**22 + 1), values, 0).astype(np.int64)
