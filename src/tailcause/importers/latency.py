"""Reads a latency log: one row for each step or request."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailcause.importers import cells, opening, raw, refusals, spans, steps, text_rows
from tailcause.importers import sheet as sheets
from tailcause.importers.layout import HOME_MADE, Layout, Opened
from tailcause.importers.log import LatencyLog
from tailcause.importers.roles import ROLES, TIMES, has_times
from tailcause.importers.sheet import Sheet, Skip, check_chosen
from tailcause.importers.statuses import Statuses
from tailcause.importers.values import Hints
from tailcause.model import routes
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, SPANS, Outcome, Table

# vLLM's request statistics are on a monotonic clock, so only their differences mean anything.
_SINCE_QUEUED = {
    "duration_s": "last_token_ts",
    "queue_s": "scheduled_ts",
    "first_token_s": "first_token_ts",
}
_MAX_NUMBERED = 16  # routes that differ only in a number, such as models; more are ids
_MAX_SPELLINGS = 10_000
_Columns = dict[str, NDArray[Any]]


def read(path: Path, hints: Hints) -> LatencyLog:
    if not isinstance(opened := opening.open_file(raw.File(path), hints), Opened):
        raise InputError(f"{path} is a trace of ranks, and no latency log; give it to `diagnose`.")
    return gather(opened.layout, opened.sheets, hints)


def gather(layout: Layout, blocks: Iterable[Sheet], hints: Hints) -> LatencyLog:
    """Only the spans' columns are kept of each block."""
    if layout.has_steps:
        return steps.gather(layout, blocks, hints)
    if layout.is_whole:
        wanted = [*layout.headings, *hints.columns.values()]
        blocks = [sheets.joined(blocks, lambda name: bool(sheets.find([name], wanted)))]
    found = _Gathered(layout, hints)
    for sheet in blocks:
        found.add(_with_durations(layout.prepare(sheet, hints) if len(sheet) else sheet))
    return found.log()


def _with_durations(sheet: Sheet) -> Sheet:
    for name, later in _SINCE_QUEUED.items():
        is_given = {name, name.removesuffix("_s")} & sheet.columns.keys() & {name, "duration"}
        if {"queued_ts", later} <= sheet.columns.keys() and not is_given:
            seconds = cells.numbers(sheet, later) - cells.numbers(sheet, "queued_ts")
            sheet = sheet.with_columns(**{name: seconds})
    return sheet


class _Gathered:
    def __init__(self, layout: Layout, hints: Hints) -> None:
        self._layout, self._hints = layout, hints
        self._roles: dict[str, str] = {}
        self._names: dict[str, int] = {}
        self._parts: list[_Columns] = []
        self._skipped: list[Skip] = []
        self._first: spans.SheetSpans | None = None  # that had any spans
        self._last = Sheet(Path(), {}, np.zeros(0, np.int64))
        self._headings: dict[str, None] = {}
        self._undated: list[str] = []
        self._statuses = Statuses()

    def add(self, sheet: Sheet) -> None:
        self._headings |= dict.fromkeys(sheet.columns)
        roles = self._layout.assign(self._headings, self._hints.columns)
        if self._first:  # the times stay those of the first block
            roles = {x: roles[x] for x in roles if x not in TIMES}
            roles |= {x: self._roles[x] for x in TIMES if x in self._roles}
        elif len(sheet):
            roles = self._with_two_times(sheet, roles)
        if len(sheet) and (has_times(roles) or "duration" in roles):
            self._roles = roles
            read = partial(
                spans.read,
                layout=self._layout,
                roles=roles,
                hints=self._hints,
                statuses=self._statuses,
            )
            sheet = (part := sheets.whole_or_cut(sheet, read)).sheet
            if len(sheet):
                self._take(part)
        else:
            sheet = sheet.without(np.ones(len(sheet), bool), spans.NO_TIME, is_loss=True)
        self._skipped += sheet.skipped
        self._last = replace(sheet, columns={}, lines=sheet.lines[:0])

    def _take(self, part: spans.SheetSpans) -> None:
        if self._first is None:
            self._first = replace(part, sheet=self._last, columns={})
            self._undated = [] if "start_ns" in part.columns else _date_columns(part.sheet)
        elif part.is_relative != self._first.is_relative:
            raise part.sheet.error(0, "its times change their origin near here; give one part.")
        numbers = [self._names.setdefault(name, len(self._names)) for name in part.names]
        part.columns["name"] = np.array(numbers, np.uint32)[part.columns["name"]]
        self._parts.append(part.columns)

    def _with_two_times(self, sheet: Sheet, roles: dict[str, str]) -> dict[str, str]:
        """Two suffice. A duration is exact, but only if its unit is known."""
        chosen = self._hints.columns.keys() & TIMES
        if not roles.keys() >= {*TIMES}:
            return roles
        if len(chosen) == 2:
            return {
                role: name for role, name in roles.items() if role in chosen or role not in TIMES
            }
        if self._layout is not HOME_MADE:
            return roles
        is_known = chosen == {"duration"} or self._layout.unit_of(roles["duration"], self._hints)
        is_usable = is_known or (
            roles["duration"] == "duration" and self._are_seconds(sheet, roles)
        )
        return {x: name for x, name in roles.items() if x != ("end" if is_usable else "duration")}

    def _are_seconds(self, sheet: Sheet, roles: dict[str, str]) -> bool:
        """Whether a bare `duration` agrees with the edges, or they cannot tell."""
        edges = {role: roles[role] for role in ("start", "end")}
        try:
            found = spans.read(sheet, HOME_MADE, edges, self._hints, self._statuses)
        except InputError:
            return True
        if not len(found.sheet):
            return True
        took_s = (found.columns["end_ns"] - found.columns["start_ns"]) / SECOND
        try:
            off_s = np.abs(took_s - cells.numbers(found.sheet, "duration"))
        except InputError:
            return False
        is_coarse = not (took_s % 1).any()
        return bool(np.mean(off_s <= took_s / 2 + is_coarse) > 0.5)

    def log(self) -> LatencyLog:
        sheet, layout, hints, roles = self._last, self._layout, self._hints, self._roles
        check_chosen(sheet.path, self._headings, hints.columns, ROLES)
        if self._first is None:
            raise self._no_rows()
        count, is_dated = sum(len(one["name"]) for one in self._parts), "start_ns" in self._parts[0]
        rows, extra = _joined(self._parts, count)
        if not is_dated:
            if extra["dur_ns"].sum(dtype=float) > 1e18:
                raise InputError(
                    f"{sheet.path} adds up to decades; check its unit, or give --unit."
                )
            rows["end_ns"] = np.cumsum(extra["dur_ns"])
            rows["start_ns"] = rows["end_ns"] - extra["dur_ns"]
        is_relative = self._first.is_relative or not is_dated
        if is_relative:
            origin_ns = (hints.start_ns or 0) - int(rows["start_ns"].min())
            rows["start_ns"] += origin_ns
            rows["end_ns"] += origin_ns
        default = layout.name or sheet.path.name.partition(".")[0] or "span"
        names = _renamed(rows, [name or default for name in self._names], "path" in roles)
        losses = sheets.losses(self._skipped, sheet.place)
        losses += [
            f"its rows were taken in order; if {name} has their times, give --column start={name} "
            f"or end={name}"
            for name in self._undated[:1]
        ]
        doubt = "" if "success" in roles else self._statuses.doubt()
        doubts = [f"In {sheet.path}, {doubt}"] if doubt else []
        given = tuple(x for x in ("start", "end") if x in roles)
        return LatencyLog(
            sheet.path,
            rows,
            names,
            (given[:1] if "duration" in roles else given) or ("start",),
            losses,
            is_relative and hints.start_time is None,
            extra.get("id"),
            remarks=(self._summary(rows, is_dated), *sheet.remarks, *doubts),
            place="" if is_dated else "row",
            tool="" if layout is HOME_MADE else layout.title,
        )

    def _no_rows(self) -> InputError:
        path = self._last.path
        if self._headings and not self._roles and self._layout is HOME_MADE and self._skipped:
            return refusals.no_columns(path, self._headings)
        return refusals.no_rows(path, self._layout.title, self._skipped)

    def _summary(self, rows: Table, is_dated: bool) -> str:
        assert self._first
        unit, fields = self._first.unit, rows.dtype.names or ()
        unread = {"rank", "step", "group", "kind", "host"}
        columns = [
            (role if role == name else f"{role}={name}")
            + (f" in {unit}" if role == "duration" else "")
            for role, name in self._roles.items()
            if role not in unread
        ]
        took = [self._layout.title, ", ".join(columns)]
        if not is_dated:
            took.append("no dates, so by position")
        counts = np.bincount(rows["failed"] if "failed" in fields else [], minlength=len(Outcome))
        more = f", {counts[Outcome.FAILED]:,} failed"
        if counts[Outcome.CUT_SHORT]:
            more += f", {counts[Outcome.CUT_SHORT]:,} cut short"
        return sheets.summary(self._last.path, took, len(rows), more, self._skipped)


def _date_columns(sheet: Sheet) -> list[str]:
    def has_dates(name: str) -> bool:
        text = sheet.cell(name, 0)
        return bool(re.search(r"\d:\d\d:\d\d|^1\d{9}(\d{3})*(\.\d+)?$", text))

    return [
        x for x in sheet.columns if re.search("time|date|_at|ts|when|start|end", x) and has_dates(x)
    ]


def _joined(parts: list[_Columns], count: int) -> tuple[Table, _Columns]:
    """Each part is let go as soon as it is copied."""
    keys = dict.fromkeys(("start_ns", "end_ns", *(key for one in parts for key in one)))
    fields = [(x, SPANS[x]) for x in keys if x in (SPANS.names or ())]
    fields.sort(key=lambda field: -field[1].itemsize)
    rows, at = np.zeros(count, np.dtype(fields, align=True)), 0
    extra = defaultdict(list)
    parts.reverse()
    while parts:
        part = parts.pop()
        own = rows[at : (at := at + len(part["name"]))]
        for key in keys:
            if key in (SPANS.names or ()):
                own[key] = part.get(key, np.nan if key == "size" else 0)
            else:
                extra[key].append(part.get(key, np.zeros(len(own), "S1" if key == "id" else int)))
    return rows, {key: np.concatenate(pieces) for key, pieces in extra.items()}


def _renamed(rows: Table, names: list[str], are_routes: bool) -> list[str]:
    """Makes each name one number. A rare spelling joins the usual one, and rare routes join."""
    if are_routes:
        shapes = list(map(routes.without_numbers, names))
        alike = Counter(shapes)
        merged = (
            x if alike[x] > _MAX_NUMBERED else name for name, x in zip(names, shapes, strict=True)
        )
        names = _numbered(rows, list(merged))
    is_rare = np.bincount(rows["name"], minlength=len(names)) < routes.MIN_REQUESTS
    usual = {_folded(name): name for name, rare in zip(names, is_rare, strict=True) if not rare}
    if is_rare.sum() < _MAX_SPELLINGS:
        for at in np.flatnonzero(is_rare):
            if same := usual.get(_folded(names[at])):
                names[at], is_rare[at] = same, False
    if are_routes and is_rare.sum() > 1:
        other = "request" if is_rare.all() else routes.RARE
        names = [other if rare else name for name, rare in zip(names, is_rare, strict=True)]
    return _numbered(rows, names)


def _numbered(rows: Table, names: list[str]) -> list[str]:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    if len(numbers) < len(names):
        rows["name"] = np.array([numbers[name] for name in names], np.uint32)[rows["name"]]
    return list(numbers)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", text_rows.plain(name)).casefold().rstrip(".")
