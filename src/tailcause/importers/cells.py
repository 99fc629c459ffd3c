"""Turns a column's cells into text and numbers. What is ambiguous is an error, not a guess."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailcause.importers.sheet import Column, Sheet
from tailcause.model.tables import Floats, Ints, Mask

MISSING = {"", "-", "--", "na", "n/a", "[n/a]", "#n/a", "nan", "null", "none", "[not supported]"}
MISSING |= {"inf", "+inf", "-inf", "infinity", "-infinity"}
_MISSING_BYTES = 18  # the longest of those, with spaces around it
_GROUPING = "[ '\u00a0\u202f\u2019]"
_THOUSANDS = r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_TRIAL_CELLS = 64


def array(column: Column) -> NDArray[Any]:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def mask(column: Column) -> Mask:
    return array(column.fill_null(False)).astype(bool, copy=False)


def is_text(column: Column) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_number(column: Column) -> bool:
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def trimmed(column: Column) -> Column:
    """A quote after a space is left in its cell by Arrow."""
    return pc.utf8_trim(column, ' \t\n"\u00a0')


def text(column: Column) -> Column:
    """Empty where a cell has no value."""
    try:
        column = column.cast(pa.string())
    except pa.ArrowException:  # lists, or bytes that are no text
        column = pa.array([None if one is None else ascii(one) for one in column.to_pylist()])
    return trimmed(column.cast(pa.string()).fill_null(""))


def distinct(column: Column) -> tuple[Column, Ints]:
    """Each different cell as text, in order of appearance, and each row's place among them."""
    column = column if is_text(column) or is_number(column) else text(column)
    coded = pc.dictionary_encode(column, null_encoding="encode")
    coded = coded.combine_chunks() if isinstance(coded, pa.ChunkedArray) else coded
    return text(coded.dictionary), array(coded.indices)


def mapped(column: Column, function: Callable[[str], Any]) -> NDArray[Any]:
    """For a column with few different cells."""
    texts, places = distinct(column)
    return np.array(list(map(function, texts.to_pylist())))[places]


def cast(column: Column, kind: Any) -> Column | None:
    """None if any cell is of another kind. Arrow takes long to say so of a whole column."""
    try:
        column[:_TRIAL_CELLS].cast(kind)
        return column.cast(kind)
    except pa.ArrowException:
        return None


def typed(column: Column) -> Column:
    """As numbers, if all its cells are plain ones."""
    found = (cast(column, kind) for kind in (pa.int64(), pa.float64()) if is_text(column))
    return next((one for one in found if one is not None), column)


def are_missing(column: Column) -> Mask:
    if is_number(column):
        return np.asarray(~np.isfinite(array(column)))
    found = mask(column.is_null())
    if pa.types.is_timestamp(column.type) or column.null_count == len(column):
        return found
    column = column if is_text(column) else text(column)
    rows = np.flatnonzero(mask(pc.less_equal(pc.binary_length(column), _MISSING_BYTES)))
    words = pc.ascii_lower(trimmed(column.take(rows) if len(rows) < len(column) else column))
    found = found.copy()
    found[rows] |= mask(pc.is_in(words, pa.array(sorted(MISSING))))
    return found


def numbers(sheet: Sheet, name: str, column: Column | None = None) -> Floats:
    """NaN where a cell is missing. `column` stands in for the sheet's, less its units."""
    column = sheet[name] if column is None else column
    if is_number(column) or pa.types.is_null(column.type):
        found = column.cast(pa.float64(), safe=False)
    elif not is_text(column) or (found := cast(column, pa.float64())) is None:
        column = pc.if_else(are_missing(column := text(column)), None, column)
        if (found := cast(column, pa.float64())) is None:
            found = _as_typed(sheet, name, _plain_numbers(sheet, name, column))
    values = array(found)
    return values if np.isfinite(values).all() else np.where(np.isfinite(values), values, np.nan)


def _as_typed(sheet: Sheet, name: str, column: Column) -> Column:
    """Python takes digits of any script, and finds the cell that is no number."""
    if (found := cast(column, pa.float64())) is not None:
        return found
    texts, places = distinct(column)
    values = np.empty(len(texts))
    for at, cell in enumerate(texts.to_pylist()):
        try:
            values[at] = float(unicodedata.normalize("NFKC", cell) or "nan")
        except ValueError:
            row = int(np.argmax(places == at))
            problem = f"{name} is {sheet.cell(name, row)!r}; make it a number."
            raise sheet.error(row, problem) from None
    return pa.array(values[places])


def _plain_numbers(sheet: Sheet, name: str, column: Column) -> Column:
    column = pc.replace_substring(pc.replace_substring_regex(column, _GROUPING, ""), "\u2212", "-")
    has_comma = mask(pc.match_substring(column, ","))
    if not has_comma.any():
        return column
    if not mask(pc.match_substring_regex(column, _THOUSANDS))[has_comma].all():
        decimal = pc.replace_substring(pc.replace_substring(column, ".", ""), ",", ".")
        return pc.if_else(has_comma, decimal, column)
    if mask(pc.match_substring_regex(column, r"\.|,.*,")).any():
        return pc.replace_substring(column, ",", "")
    # Three digits after every comma. Semicolons or tabs go with decimal commas, and so does a
    # column in which no value is without one.
    if not sheet.comma_is_delimiter and has_comma.sum() == len(column) - column.null_count:
        return pc.replace_substring(column, ",", ".")
    row = int(has_comma.argmax())
    raise sheet.error(
        row,
        f"the comma in {sheet.cell(name, row)} may mark decimals or thousands; "
        "use a decimal point and no grouping.",
    )


def padded_bytes(column: Column, most_bytes: int) -> NDArray[np.bytes_]:
    column = pc.binary_slice(text(column).cast(pa.binary()), 0, most_bytes)
    width = max(pc.max(pc.binary_length(column)).as_py() or 0, 1)
    column = pc.ascii_rpad(column.cast(pa.string(), safe=False), width, "\0")
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return np.frombuffer(column.buffers()[2], f"S{width}", len(column))
