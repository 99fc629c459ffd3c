"""Reads the aligned columns of `nvidia-smi dmon` into a table."""

import re
from datetime import datetime, timedelta
from pathlib import Path

from tailcause.model.tables import SECOND
from tailcause.sources.files import sheet as sheets
from tailcause.sources.files.sheet import Sheet
from tailcause.sources.files.values import Hints

_HEADER = re.compile(r"(?im)^[ \t]*#[ \t]*((?:date[ \t,]+)?(?:time[ \t,]+)?gpu[ \t,].*)$")


def _cells(line: str) -> list[str]:
    return line.replace(",", " ").split()


def read(path: Path, data: bytes, hints: Hints) -> Sheet | None:
    """None if this is some other kind of file."""
    text = "" if data.startswith(sheets.PARQUET) else sheets.decode(data)
    if (header := _HEADER.search(text[:20_000])) is None:
        return None
    names, lines = _cells(header[1].lower()), text.split("\n")
    sheet, rows = Sheet(path, {}, []), []
    skipped = text.count("\n", 0, header.end()) + 1
    for number, line in enumerate(lines[skipped:], skipped + 1):
        cells = _cells(line)
        if not cells or cells[0].startswith("#"):
            continue
        sheet.lines.append(number)
        rows.append(cells)
        # Its columns are right-aligned, so a whole line is as long as the one before.
        is_short = len(cells) < len(names) or len(line.rstrip()) < len(lines[number - 2].rstrip())
        if number == len(lines) and is_short:
            sheet.remarks.append(f"line {sheet.lines.pop()} is cut off and was left out")
            rows.pop()
        elif len(cells) != len(names):
            raise sheet.error(
                -1, f"there are {len(cells)} values under {len(names)} headings; fix it."
            )
    sheet.columns = {name: [row[at] for row in rows] for at, name in enumerate(names)}
    if "time" in names and (dates := _dates(sheet, hints)) is not None:
        times = sheet.columns["time"]
        sheet.columns["timestamp"] = [f"{d} {t}" for d, t in zip(dates, times, strict=True)]
    return sheet


def _dates(sheet: Sheet, hints: Hints) -> list[str] | None:
    if "date" in sheet.columns:
        return [f"{text[:4]}-{text[4:6]}-{text[6:]}" for text in sheet.columns["date"]]
    if hints.start_ns is None:
        return None
    day, dates, before = datetime.fromtimestamp(hints.start_ns / SECOND, hints.zone).date(), [], ""
    for time in sheet.columns["time"]:
        day += timedelta(days=time < "12" <= before)  # past midnight
        dates.append(day.isoformat())
        before = time
    return dates
