"""Turns a column of durations into nanoseconds."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.roles import UNIT_WORDS, UNITS_NS
from tailcause.importers.sheet import Column, Sheet
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Floats

_MAX_NS = 366 * 86400 * SECOND
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ\u00b5\u03bc "
_FIGURES = "0123456789.,+-' \u00a0\u202f"
_WORTH_NS = {word: UNITS_NS[unit] for word, unit in UNIT_WORDS.items()}
# As a clock, Python's timedelta or Go writes them: 04:54, "1 day, 0:00:40" and 1m7s.
_COMPOUND = re.compile(
    r"(?:(\d{1,3}) days?,? )?(?:(\d{1,4})(?::|h ?))??(\d{1,4})(?::|m(?:in)? ?)(\d\d?(?:\.\d+)?) ?s?"
)


def amounts(sheet: Sheet, name: str) -> tuple[Floats, Column | None]:
    """Each cell's number, or NaN, and its own unit if any cell has one."""
    column, units = cells.typed(sheet[name]), None
    if cells.is_text(column):
        column = cells.text(column)
        if pc.any(pc.match_substring_regex(column, r"\d(:|m ?|min ?)\d")).as_py():
            column = pa.array(cells.mapped(column, _in_seconds))
        has_unit = cells.mask(pc.not_equal(figures := pc.utf8_rtrim(column, _LETTERS), column))
        if (has_unit := has_unit & ~cells.are_missing(figures)).any():
            units = pc.if_else(has_unit, pc.utf8_ltrim(column, _FIGURES), "")
            column = pc.if_else(has_unit, figures, column)
    return cells.numbers(sheet, name, column).clip(-1e30, 1e30), units  # short of overflow


def _in_seconds(cell: str) -> str:
    if not (found := _COMPOUND.fullmatch(cell)):
        return cell[:40]
    days, hours, minutes, seconds = map(float, found.groups("0"))
    return f"{((days * 24 + hours) * 60 + minutes) * 60 + seconds:.9f}s"


def read_ns(sheet: Sheet, name: str, unit: str | None) -> tuple[Floats, str]:
    """NaN where missing, and the unit in words. A cell's own unit comes before its column's."""
    (values, units), each_ns = amounts(sheet, name), UNITS_NS.get(unit or "", np.nan)
    if (beside := f"{name.removesuffix('_value')}_unit") in sheet.columns and unit is None:
        units = sheet[beside]
    if units is not None:
        known = {"": each_ns, **_WORTH_NS}
        dur_ns = values * cells.mapped(units, lambda word: known.get(word.lower(), np.nan))
        if (is_bare := np.isnan(dur_ns) & ~np.isnan(values)).any():
            raise sheet.error(
                row := int(is_bare.argmax()),
                f"{name} is {sheet.cell(name, row)!r}, which has no unit that is known; write s, "
                "ms, us or ns after it.",
            )
    elif unit is None and not np.isnan(values).all():
        raise InputError(
            f"{sheet.path}: the column {name} has no unit; give it with --unit s, ms, us or ns."
        )
    else:
        dur_ns = values * each_ns
    if (is_wrong := (dur_ns < 0) | (dur_ns > _MAX_NS)).any():
        cell = sheet.cell(name, row := int(is_wrong.argmax()))
        cell += f" {unit}" if units is None else ""
        raise sheet.error(row, f"{name} is {cell}; fix the row, or give --unit.")
    return dur_ns, (unit or "no unit") if units is None else "each cell's unit"
