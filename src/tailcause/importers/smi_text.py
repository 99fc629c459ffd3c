"""Reads what nvidia-smi prints for people: its default table, and the columns of `dmon`."""

import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailcause.importers import cells, text_rows
from tailcause.importers.sheet import Column, Sheet, of_arrow
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND

_TABLE_PART = re.compile(
    r"(?m)(?P<timestamp>[A-Z][a-z]{2} [A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d \d{4})"
    r"|^ *\| +(?P<index>\d{1,3}) [^|\n]*\|[^|\n]*\|[^|\n]*\| *\n+"
    r" *\| *\S+ +(?P<temperature_gpu>\S+) +\S+ +"
    r"(?P<power_draw>[^\s|]+) */ +(?P<power_limit>[^\s|]+)"
    r" *\| *(?:(?P<memory_used>\d+)MiB)?[^|\n]*\| +(?P<utilization_gpu>\d+%|N/A)"
)
_DMON_HEADER = re.compile(
    r"(?i)#[ \t]*((?:date[ \t]+)?(?:time[ \t]+)?gpu"
    r"(?=.*\b(?:pwr|g?temp|sm|mem|fb|[mp]clk|pviol|rxpci)\b)[ \t]+[a-z].{0,2000})"
)


def table(path: Path, text: str) -> Sheet | None:
    """None if this is some other kind of file. Each table has its date above it."""
    rows, lines, date, line, counted_to = [], [], None, 1, 0
    for found in _TABLE_PART.finditer(text := text.replace("ERR!", "N/A")):
        line, counted_to = line + text.count("\n", counted_to, found.start()), found.start()
        date = found["timestamp"] or date
        if found["index"]:
            rows.append(found.groupdict() | {"timestamp": date})
            lines.append(line)
    if not rows:
        return None
    found = pa.Table.from_pylist(rows)
    return of_arrow(path, found if date else found.drop_columns("timestamp"), np.array(lines))


def dmon(path: Path, text: str, hints: Hints) -> Sheet | None:
    """None if this is some other kind of file. A log that was cut begins above its header."""
    text = text.replace(",", " ")
    if not (headers := {tuple(one.lower().split()) for one in _DMON_HEADER.findall(text)}):
        return None
    names, *others = headers
    if others:
        raise InputError(
            f"{path} holds runs of nvidia-smi dmon with different columns; put each run in a "
            "file of its own."
        )
    row = r"\s+".join(rf"(?P<c{n}>\S+)" for n in range(len(names)))
    blocks = [text := re.sub(r"(?m)^[ \t]*#.*", "", text)]
    (sheet,) = text_rows.sheets(path, blocks, [rf"^\s*(?=\d){row}\s*$"], are_others_lost=True)
    # Its columns are right-aligned, so a whole line is as long as the one before.
    *_, before, last = "", *(line.rstrip() for line in text.rsplit("\n", 2)[-2:])
    if len(last) < len(before) and text.count("\n") + 1 in sheet.lines[-1:]:
        sheet = sheet.without_last_line()
    found = {name: sheet[f"c{n}"] for n, name in enumerate(names)}
    times, dates = found.pop("time", None), found.pop("date", None)
    if times is not None and (days := _days(dates, times, hints)) is not None:
        found["timestamp"] = pc.binary_join_element_wise(days, times, " ")
    return replace(sheet, columns=found)


def _days(dates: Column | None, times: Column, hints: Hints) -> Column | None:
    if dates is not None:
        return pc.replace_substring_regex(dates, r"^(\d{4})(\d\d)", r"\1-\2-")
    if hints.start_ns is None:
        return None
    first = np.datetime64(datetime.fromtimestamp(hints.start_ns / SECOND, hints.zone).date())
    is_morning = cells.mask(pc.less(times, "12"))
    midnights = np.cumsum(is_morning & ~np.r_[True, is_morning[:-1]][: len(times)])
    return pa.array(first + midnights).cast(pa.string())
