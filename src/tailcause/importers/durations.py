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

ADD_UNIT = "add --unit s, ms, us or ns"
_MAX_NS = 366 * 86400 * SECOND
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ\u00b5\u03bc "
_FIGURES = "0123456789.,+-' \u00a0\u202f"
# As a clock, Python's timedelta or Go writes them: 04:54, "1 day, 0:00:40" and 1m7s.
_COMPOUND = re.compile(
    r"(?:(\d{1,3}) days?,? )?(?:(\d{1,4})(?::|h ?))??(\d{1,4})(?::|m(?:in)? ?)(\d\d?(?:\.\d+)?) ?s?"
)


def amounts(sheet: Sheet, name: str) -> tuple[Floats, Column | None]:
    """Each cell's number, or NaN. Also its own unit, if cells or a column beside them have any."""
    beside = f"{name.removesuffix('_value')}_unit"
    column, units = cells.typed(sheet[name]), sheet[beside] if beside in sheet.columns else None
    if not cells.is_number(column):
        column = cells.text(column)
        if pc.any(pc.match_substring_regex(column, r"\d(:|m ?|min ?)\d")).as_py():
            column = pa.array(cells.mapped(column, _in_seconds, object), pa.string())
        has_unit = cells.mask(pc.not_equal(figures := pc.utf8_rtrim(column, _LETTERS), column))
        if (has_unit := has_unit & ~cells.are_missing(figures)).any():
            units = pc.if_else(has_unit, pc.utf8_ltrim(column, _FIGURES), "")
            column = pc.if_else(has_unit, figures, column)
    return cells.numbers(sheet, name, column).clip(-1e30, 1e30), units  # short of overflow


def _in_seconds(cell: str) -> str:
    if not (found := _COMPOUND.fullmatch(cell)):
        return cell
    days, hours, minutes, seconds = map(float, found.groups("0"))
    return f"{((days * 24 + hours) * 60 + minutes) * 60 + seconds:.9f}s"


def read_ns(sheet: Sheet, name: str, unit: str | None) -> tuple[Floats, str]:
    """NaN where missing, and the unit in words. A cell's own unit comes before its column's."""
    values, units = amounts(sheet, name)

    def worth_ns(word: str) -> float:
        return UNITS_NS.get(UNIT_WORDS.get(word.lower() or unit or "", ""), np.nan)

    if units is None and unit is None and not np.isnan(values).all():
        raise InputError(f"{sheet.path}: the column {name} has no unit; {ADD_UNIT}.")
    is_given = ~np.isnan(values)
    values *= worth_ns("") if units is None else cells.mapped(units, worth_ns, float)
    problem = "which has no known unit of time; write s, ms, us or ns after the number"
    sheet.refuse(is_given & np.isnan(values), name, problem)
    sheet.refuse(values < 0, name, "but a duration cannot be negative; correct or delete the row")
    problem = f"which would be more than a year; correct or delete the row, or {ADD_UNIT}"
    sheet.refuse(values > _MAX_NS, name, problem)
    return values, (unit or "no unit") if units is None else "each value's own unit"
