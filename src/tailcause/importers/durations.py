"""A column of durations, in the unit of its cells or its heading."""

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.roles import UNIT_WORDS, UNITS_NS
from tailcause.importers.sheet import Sheet
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Floats

_MAX_DURATION_NS = 366 * 86400 * SECOND
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ\u00b5\u03bc "
_FIGURES = "0123456789.,+-' \u00a0\u202f"
_CELL_UNITS_NS = {word: UNITS_NS[unit] for word, unit in UNIT_WORDS.items()} | {"min": 60 * SECOND}


def durations_ns(sheet: Sheet, name: str, unit: str | None) -> tuple[Floats, str]:
    """NaN where missing, and the unit in words. A cell's own unit comes before its column's."""
    column, units = sheet[name], None
    if (beside := f"{name.removesuffix('_value')}_unit") in sheet.columns and unit is None:
        units = sheet[beside]
    elif cells.is_text(column := cells.typed(column)):
        column = cells.text(column)
        has_unit = cells.mask(pc.not_equal(figures := pc.utf8_rtrim(column, _LETTERS), column))
        if (has_unit := has_unit & ~cells.are_missing(figures)).any():
            units = pc.if_else(has_unit, pc.utf8_ltrim(column, _FIGURES), "")
            column = pc.if_else(has_unit, figures, column)
    values = cells.numbers(sheet, name, column).clip(-1e30, 1e30)  # short of overflow
    each_ns = UNITS_NS.get(unit or "", np.nan)
    if units is not None:
        known = {"": each_ns, **_CELL_UNITS_NS}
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
    if (is_wrong := (dur_ns < 0) | (dur_ns > _MAX_DURATION_NS)).any():
        cell = sheet.cell(name, row := int(is_wrong.argmax())) + (
            f" {unit}" if units is None else ""
        )
        raise sheet.error(row, f"{name} is {cell}; fix the row, or give --unit.")
    return dur_ns, (unit or "no unit") if units is None else "each cell's unit"
