"""Reads the aligned columns of `nvidia-smi dmon` into a sheet."""

import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.sheet import Column, Sheet, given
from tailcause.importers.values import Hints
from tailcause.model.tables import SECOND

_HEADER = re.compile(r"(?i)#[ \t]*((?:date[ \t,]+)?(?:time[ \t,]+)?gpu[ \t,]+[a-z]+\b.*)")
_HEADINGS = {"pwr", "gtemp", "temp", "sm", "mem", "fb", "mclk", "pclk", "pviol", "rxpci"}


def read(path: Path, text: str, hints: Hints) -> Sheet | None:
    """None if this is some other kind of file. A log that was cut begins above its header."""
    headers = ((one, _cells(one[1])) for one in _HEADER.finditer(text))
    header, names = next((x for x in headers if _HEADINGS.intersection(x[1])), (None, []))
    if header is None:
        return None
    lines = pc.split_pattern(pa.array([text.replace(",", " ")], pa.large_string()), "\n").values
    stripped = pc.ascii_trim_whitespace(lines)
    comments = pc.unique(stripped.filter(is_comment := cells.mask(pc.starts_with(stripped, "#"))))
    for one in filter(None, map(_HEADER.match, comments.to_pylist())):
        if _HEADINGS.intersection(other := _cells(one[1])) and other != names:
            line = text.count("\n", 0, max(text.replace(",", " ").find(one[0]), 0)) + 1
            whole = Sheet(path, {}, np.array([line]))
            raise whole.error(0, "the headings change here; give each part as a file of its own.")
    rows, numbers = pc.ascii_split_whitespace(stripped), np.arange(1, len(lines) + 1)
    lengths = cells.array(pc.binary_length(pc.ascii_rtrim_whitespace(lines)))
    columns = {"row": rows, "length": lengths, "width": pc.list_value_length(rows)}
    sheet = Sheet(path, given(columns.items()), numbers, last_line_is_open=True)
    sheet = sheet.without(is_comment | (lengths == 0) | cells.mask(pc.starts_with(stripped, "`")))
    is_odd = cells.array(sheet["width"]) != len(names)
    if len(sheet) and sheet.last_line_is_open:
        # Its columns are right-aligned, so a whole line is as long as the one before.
        *_, before, last = 0, *cells.array(sheet["length"])[-2:]
        if is_odd[-1] or last < before:
            sheet, is_odd = sheet.without_last_line(), is_odd[:-1]
    # Above the header there may also be a title, or the end of a row.
    is_above = sheet.lines <= text.count("\n", 0, header.start())
    is_above &= is_odd & (np.cumsum(~is_odd) == 0)
    sheet, is_odd = sheet.without(is_above, "above the table"), is_odd[~is_above]
    if is_odd.any():
        count = sheet.cell("width", row := int(is_odd.argmax()))
        raise sheet.error(row, f"there are {count} values under {len(names)} headings; fix it.")
    found = {x: pc.list_element(sheet["row"], at).cast(pa.string()) for at, x in enumerate(names)}
    if (times := found.pop("time", None)) is not None:
        days = found.pop("date", None)
        if (days := _days(days, times, hints)) is not None:
            found["timestamp"] = pc.binary_join_element_wise(days, times, " ")
    return Sheet(path, given(found.items()), sheet.lines, sheet.skipped)


def _cells(line: str) -> list[str]:
    return line.lower().replace(",", " ").split()


def _days(dates: Column | None, times: Column, hints: Hints) -> Column | None:
    if dates is not None:
        texts, places = cells.distinct(dates)
        return pc.replace_substring_regex(texts, r"^(\d{4})(\d\d)", r"\1-\2-").take(places)
    if hints.start_ns is None:
        return None
    first = np.datetime64(datetime.fromtimestamp(hints.start_ns / SECOND, hints.zone).date())
    is_morning = cells.mask(pc.less(times, "12"))
    midnights = np.cumsum(is_morning & ~np.r_[True, is_morning[:-1]][: len(times)])
    return pa.array(first + midnights).cast(pa.string())
