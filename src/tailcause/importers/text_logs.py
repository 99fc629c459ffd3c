"""Says which layout a program's output has, by a sample of its lines."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from tailcause.importers import (
    cells,
    dates,
    durations,
    fields,
    meanings,
    refusals,
    tables,
    text_rows,
)
from tailcause.importers.known import bars
from tailcause.importers.known.training import ANY_LINES
from tailcause.importers.layout import Layout, Opened
from tailcause.importers.raw import File
from tailcause.importers.sheet import NO_TIME, OTHER_TEXT, Sheet, find
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND

_COUNTS = r"step|iter|batch|epoch|updates|\d ?/ *\d"
_MIN_LINES, _MAX_NAMES = 3, 1000


def _by_time_of_day(sheet: Sheet) -> Sheet:
    """Syslog's dates have no year."""
    if "date" in sheet.columns or "time_of_day" not in sheet.columns:
        return sheet
    sheet = sheet.without(cells.are_missing(sheet["time_of_day"]), NO_TIME, is_loss=True)
    t_ns = dates.over_midnights(durations.read_ns(sheet, "time_of_day", "s")[0].astype(np.int64))
    remark = "Its dates are incomplete, so times count from its first row; --start-time sets that."
    return sheet.with_columns(time_of_day_s=t_ns / SECOND).with_remarks(remark)


_NAMED = Layout(
    "lines of text",
    {"end": "date time_of_day_s"},
    name=None,
    cuts_seconds=True,
    prepare=_by_time_of_day,
    needs="time_of_day",
)


def known(file: File, layouts: Iterable[Layout], text: str) -> Opened | None:
    text = text_rows.plain(text)
    for one in (x for x in layouts if x.lines and text_rows.has(text, x.lines[0])):
        # Another program may print only the lines that a known one prints beside its steps.
        if not (one.has_steps and cells.are_missing(_sample(file, one, text)["step"]).all()):
            is_lost = not one.has_other_text
            rows = text_rows.sheets(file.path, file.blocks(), one.lines, are_others_lost=is_lost)
            return Opened(one, rows)
    return None


def _sample(file: File, layout: Layout, text: str) -> Sheet:
    return next(text_rows.sheets(file.path, [text], layout.lines, are_others_lost=False))


def with_steps(file: File, text: str, hints: Hints) -> Opened | None:
    """Lines that count steps and have times, or progress bars if those tell of more."""
    if refusals.BENCHMARK in text:  # its bar counts requests as they end
        return None
    sheet = next(fields.sheets(file.path, [text], _COUNTS))
    roles = meanings.assign(sheet, hints.columns)
    sheet = sheet.without(cells.are_missing(sheet[roles.get("step", "")]))
    timed = (~cells.are_missing(sheet[roles[x]]) for x in roles.keys() & meanings.TIMING)
    count = max(map(np.count_nonzero, timed), default=0)
    updates = len(bars.LAYOUT.prepare(_sample(file, bars.LAYOUT, text)))
    says_more = "data_time" in roles or hints.columns.keys() & meanings.STATED
    if count >= max(_MIN_LINES, updates) or (count > 1 and says_more):
        return Opened(ANY_LINES, fields.sheets(file.path, file.blocks(), _COUNTS))
    return known(file, [bars.LAYOUT], text) if updates >= _MIN_LINES else None


def as_named(file: File, text: str, hints: Hints) -> Opened | None:
    """The lines with the duration that the user named."""
    if not (chosen := hints.columns.get("duration")):
        return None
    if not (name := find(next(fields.sheets(file.path, [text], "")).columns, [chosen])):
        return None
    sheets = fields.sheets(file.path, file.blocks(), re.escape(name.partition("_")[0]))
    return Opened(_NAMED, (x.without(cells.are_missing(x[name]), OTHER_TEXT) for x in sheets))


def refusal(file: File, text: str) -> InputError:
    sheet = next(fields.sheets(file.path, [text], ""))
    often = {
        name: column
        for name in islice(sheet.columns, _MAX_NAMES)
        if len(sheet) - (column := sheet[name]).null_count >= _MIN_LINES
    }
    if options := tables.options_for_times(replace(sheet, columns=often)):
        return InputError(
            f"{file.path} is not in a known format. If one of its numbers times the steps or "
            f"requests, add {options}. Otherwise {refusals.RUN}."
        )
    if {"date", "time_of_day"}.isdisjoint(often) and any("loss" in x for x in often):
        return refusals.only_losses(file.path)
    return InputError(
        f"{file.path} has no step or request times in a known format; use a CSV file with a header "
        f"such as start,duration_ms, or {refusals.RUN}."
    )
