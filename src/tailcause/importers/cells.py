"""Turns a column's cells into text and numbers. What is ambiguous is an error, not a guess."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailcause.importers.sheet import Column, Sheet, as_text
from tailcause.model.tables import Floats, Ints, Mask

MISSING = r"(?:-{0,2}|#?n/?a|\[n/a\]|nan|null|none|\[not supported\]|[-+]?inf(?:inity)?)$"
_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_THOUSANDS = r"^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_NUMBERS, _DATES = (pa.int64(), pa.float64()), (pa.timestamp("ns", "UTC"), pa.timestamp("ns"))
_TRIAL_CELLS = 64


def array(column: Column) -> NDArray[Any]:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def mask(column: Column) -> Mask:
    return array(column.fill_null(False)).astype(bool, copy=False)


def is_text(column: Column) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_number(column: Column) -> bool:
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def text(column: Column) -> Column:
    """Empty where a cell has no value. Arrow leaves a quote after a space in its cell."""
    try:
        column = as_text(column)
    except pa.ArrowException:  # lists, or bytes that are no text
        column = pa.array([x if x is None else ascii(x) for x in column.to_pylist()], pa.string())
    return pc.utf8_trim(column.fill_null(""), ' \t\n"\u00a0')


def distinct(column: Column) -> tuple[Column, Ints]:
    """Each different cell as text, in order of appearance, and each row's place among them."""
    if pa.types.is_dictionary(column.type):
        column = _unchunked(column)
        used = pc.dictionary_encode(column.indices, null_encoding="encode")
        return text(column.dictionary.take(used.dictionary)), array(used.indices)
    column = column if is_text(column) or is_number(column) else text(column)
    coded = _unchunked(pc.dictionary_encode(column, null_encoding="encode"))
    return text(coded.dictionary), array(coded.indices)


def _unchunked(column: Column) -> Column:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def packed(column: Column) -> Column:
    """Text that often repeats is kept once."""
    if not is_text(column):
        return column
    coded = pc.dictionary_encode(_unchunked(column).cast(pa.string()))
    return coded if 2 * len(coded.dictionary) < len(column) else column


def mapped(column: Column, function: Callable[[str], Any], dtype: Any) -> NDArray[Any]:
    """For a column with few different cells."""
    texts, places = distinct(column)
    return np.array(list(map(function, texts.to_pylist())), dtype)[places]


def matches(column: Column, pattern: str) -> Mask:
    """Which cells begin so, in any case."""
    return mapped(column, re.compile(pattern, re.IGNORECASE).match, bool)


def cast(column: Column, kind: Any) -> Column | None:
    """None if any cell is of another kind. Arrow takes long to say so of a whole column."""
    try:
        column[:_TRIAL_CELLS].cast(kind)
        return column.cast(kind)
    except pa.ArrowException:
        return None


def typed(column: Column) -> Column:
    """As numbers, or as dates with times, if all its cells are plain ones or empty."""
    if not is_text(column) or not len(column):
        return column
    is_empty = pc.equal(column, "")
    filled = pc.if_else(is_empty, None, column) if pc.any(is_empty).as_py() else column
    found = (cast(filled, kind) for kind in (_DATES if ":" in str(column[0]) else _NUMBERS))
    return next((one for one in found if one is not None), column)


def are_missing(column: Column) -> Mask:
    if is_number(column):
        return np.asarray(~np.isfinite(array(column)))
    if pa.types.is_timestamp(column.type) or column.null_count == len(column):
        return mask(column.is_null())
    if pa.types.is_dictionary(column.type):
        return matches(column, MISSING)
    parts = getattr(column, "chunks", [column])  # one at a time, as a trimmed copy is large
    found = (pc.match_substring_regex(text(x), f"(?i)^{MISSING}") for x in parts)
    return mask(pa.chunked_array(found, pa.bool_()))


def numbers(sheet: Sheet, name: str, column: Column | None = None) -> Floats:
    """NaN where a cell is missing. `column` stands in for the sheet's, less its units."""
    if not is_number(column := typed(sheet[name] if column is None else column)):
        column = typed(pc.if_else(are_missing(column), None, text(column)))
    if not is_number(column):
        column = pc.replace_substring(pc.utf8_normalize(as_text(column), "NFKC"), "\u2212", "-")
        column = _with_points(
            sheet, name, pc.replace_substring_regex(column, "^[+]|[ '\u2019]", "")
        )
        is_wrong = mask(pc.invert(pc.match_substring_regex(column, _NUMBER)))
        sheet.refuse(is_wrong, name, "which is not a number; correct it or delete the row")
    values = array(column.cast(pa.float64(), safe=False))
    return values if np.isfinite(values).all() else np.where(np.isfinite(values), values, np.nan)


def _with_points(sheet: Sheet, name: str, column: Column) -> Column:
    """Without decimal commas, and without commas between thousands."""
    has_comma = mask(pc.match_substring(column, ","))
    if not mask(pc.match_substring_regex(column, _THOUSANDS))[has_comma].all():
        decimal = pc.replace_substring(pc.replace_substring(column, ".", ""), ",", ".")
        return pc.if_else(has_comma, decimal, column)
    if mask(pc.match_substring_regex(column, r"\.|,.*,")).any():
        return pc.replace_substring(column, ",", "")
    # Three digits after every comma. Semicolons or tabs go with decimal commas, and so does a
    # column in which no value is without one.
    if sheet.comma_is_delimiter or has_comma.sum() < len(column) - column.null_count:
        problem = (
            "and its comma could mark decimals or thousands; save the file with decimal points"
        )
        sheet.refuse(has_comma, name, f"{problem} and no thousands separators")
    return pc.replace_substring(column, ",", ".")


def whole_numbers(sheet: Sheet, name: str) -> Floats:
    values = numbers(sheet, name).clip(-(2**62), 2**62)
    sheet.refuse(np.floor(values) < values, name, "but must be a whole number; correct the row")
    return values


def padded_bytes(column: Column, most_bytes: int) -> NDArray[np.bytes_]:
    column = pc.binary_slice(text(column).cast(pa.binary()), 0, most_bytes)
    width = max(pc.max(pc.binary_length(column)).as_py() or 0, 1)
    column = _unchunked(pc.ascii_rpad(column.cast(pa.string(), safe=False), width, "\0"))
    return np.frombuffer(column.buffers()[2], f"S{width}", len(column))
