"""Turns dates and Unix times into Unix nanoseconds. Arrow parses them, or else dateutil."""

import re
import warnings
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from tailcause.importers import cells
from tailcause.importers.sheet import Column, Sheet
from tailcause.importers.values import Hints
from tailcause.model.columns import blockwise
from tailcause.model.tables import MS, SECOND, Ints

DAY_NS = 86400 * SECOND
_EARLIEST_S, _LATEST_S = 6e8, 8e9  # 1989 to 2223: narrow enough to tell s from ms, us and ns
_ZONE_STEP_S = 900  # a zone's offset changes only on a quarter of an hour
_EPOCH, _SAMPLE_CELLS, _BLOCK_CELLS, _MAX_DATE_CHARS = datetime(1970, 1, 1), 1000, 50_000, 80
# To ISO 8601, from what nvidia-smi, Gin, Python's logging and Go write.
_RESPELLINGS = {
    r"^(\d{4})[/.](\d\d)[/.](\d\d)(?: -)?": r"\1-\2-\3",
    r"(:\d\d),(\d)": r"\1.\2",
    r" ?(?:UTC|GMT)? ?([-+]\d\d:?\d\d)(?: UTC)?$": r"\1",
    r" ?(?:UTC|GMT)$": "Z",
}
_DAY_AND_MONTH = r"^(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.]\d{4}"
_WHOLE_DATE = re.compile(
    r"\d{8}T|\d+[-/.]\d+[-/.]\d{4}|\d{4}[-/.]\d+[-/.]\d"
    r"|(?=.*[A-Za-z]{3})(?=.*(?<![\d:])\d\d?(?![\d:])).*(?<![\d.,+])\d{4}(?!\d)"  # a month's name
)
_NO_DATE = "which is not a complete date and time; write it as ISO 8601: 2026-01-31T14:02:11Z"
NO_UNIX_TIME = (
    "which is not a Unix time or a complete date; if it is a spreadsheet's day number, save it as "
    "a date, and if it is the time since the run began, add"
)


def are_dates(sheet: Sheet, name: str) -> bool:
    return bool(re.search(r":|\dT\d", sheet.cell(name)))


def is_unix(sheet: Sheet, name: str) -> bool:
    """Whether it holds dates or Unix times, and not times from some other origin."""
    return are_dates(sheet, name) or _unit_ns(sheet, name) is not None


def _unit_ns(sheet: Sheet, name: str) -> int | None:
    values = cells.numbers(sheet, name)
    usual_s = np.sort(some := values[:: len(values) // _SAMPLE_CELLS + 1])[len(some) // 2] / SECOND
    return next((n for n in (1, 1000, MS, SECOND) if _EARLIEST_S < usual_s * n < _LATEST_S), None)


def unix_ns(sheet: Sheet, name: str, hints: Hints) -> Ints:
    """No cell may be missing."""
    if are_dates(sheet, name):
        is_day_first = cache(partial(_is_day_first, sheet, name, hints.date_order))
        found = np.empty(len(sheet), np.int64)
        for at in range(0, len(sheet), _BLOCK_CELLS):  # so that one odd cell slows only its block
            rows = slice(at, at + _BLOCK_CELLS)
            found[rows] = _dates_ns(sheet[name][rows], hints.zone, is_day_first)
        sheet.refuse((found < _EARLIEST_S * SECOND) | (found > _LATEST_S * SECOND), name, _NO_DATE)
        return found
    values, unit_ns = cells.numbers(sheet, name), _unit_ns(sheet, name) or SECOND
    low, high = (edge * SECOND / unit_ns for edge in (_EARLIEST_S, _LATEST_S))
    sheet.refuse(~((values > low) & (values < high)), name, f"{NO_UNIX_TIME} --start-time")
    if pa.types.is_integer(sheet[name].type):
        return np.asarray(cells.array(sheet[name]).astype(np.int64, copy=False) * unit_ns)
    return blockwise(
        lambda x: x.astype(np.int64) * unit_ns + np.rint(np.modf(x)[0] * unit_ns).astype(np.int64),
        values,
    )


def over_midnights(of_day_ns: Ints) -> Ints:
    """Times of day, counted on from the day before the first."""
    return of_day_ns + (1 + np.cumsum(np.diff(of_day_ns, prepend=0) < -DAY_NS / 2)) * DAY_NS


def are_whole_seconds(t_ns: Ints) -> bool:
    return len(t_ns) > 0 and not (np.any(t_ns[:_SAMPLE_CELLS] % SECOND) or np.any(t_ns % SECOND))


def within_seconds(t_ns: Ints) -> Ints:
    """Where a tool cuts its times to whole seconds, each second's rows are spread over it."""
    if not are_whole_seconds(t_ns):
        return t_ns
    order = np.argsort(t_ns, kind="stable")
    firsts = np.flatnonzero(np.diff(t_ns[order], prepend=-1))
    counts = np.diff(firsts, append=len(t_ns))
    places, found = np.arange(len(t_ns)) - np.repeat(firsts, counts), t_ns.copy()
    found[order] += (2 * places + 1) * (SECOND // 2) // np.repeat(counts, counts)
    return found


def _dates_ns(column: Column, zone: tzinfo | None, is_day_first: Callable[[], bool]) -> Ints:
    """0 where a cell is no date."""
    if not pa.types.is_dictionary(column.type) and (found := _by_arrow(column, zone)) is not None:
        return found
    texts, places = cells.distinct(column)
    if re.match(r"\d\d/[A-Za-z]{3}/\d{4}:", first := texts[0].as_py()):  # a web server's
        form = "%d/%b/%Y:%H:%M:%S %z" if " " in first else "%d/%b/%Y:%H:%M:%S"
        found = _by_arrow(pc.strptime(texts, form, "s", error_is_null=True).fill_null(0), zone)
    else:
        for pattern, replacement in _RESPELLINGS.items():
            texts = pc.replace_substring_regex(texts, pattern, replacement)
        found = _by_arrow(texts, zone)
    if found is None:
        with warnings.catch_warnings():
            warnings.simplefilter("error", parser.UnknownTimezoneWarning)
            found = np.array([_by_dateutil(x, zone, is_day_first) for x in texts.to_pylist()])
    return np.asarray(found[places])


def _by_arrow(column: Column, zone: tzinfo | None) -> Ints | None:
    """ISO 8601, if all cells have a zone or none has."""
    is_naive = pa.types.is_timestamp(column.type) and column.type.tz is None
    if not is_naive and (found := cells.cast(column, pa.timestamp("ns", "UTC"))) is not None:
        return cells.array(found.cast(pa.int64()))
    if (found := cells.cast(column, pa.timestamp("ns"))) is None:
        return None
    local_ns = cells.array(found.cast(pa.int64()))
    steps = pc.dictionary_encode(local_ns.clip(0) // (_ZONE_STEP_S * SECOND))
    moments = (_EPOCH + timedelta(0, n * _ZONE_STEP_S) for n in steps.dictionary.tolist())
    offsets = (one.replace(tzinfo=zone).utcoffset() or timedelta() for one in moments)
    offsets_ns = np.array([int(one.total_seconds()) * SECOND for one in offsets], np.int64)
    return np.asarray(local_ns - offsets_ns[cells.array(steps.indices)])


def _by_dateutil(text: str, zone: tzinfo | None, is_day_first: Callable[[], bool]) -> int:
    """Left to itself, it would fill in a missing year, and take UTC+2 for two hours behind."""
    if len(text) > _MAX_DATE_CHARS or not _WHOLE_DATE.match(text):
        return 0
    dayfirst = bool(re.match(_DAY_AND_MONTH, text)) and is_day_first()
    try:
        moment = parser.parse(
            re.sub(r"(UTC|GMT)(?=[-+])", "", text), default=_EPOCH, dayfirst=dayfirst
        )
        whole_s = moment.replace(microsecond=0, tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, ArithmeticError, OSError, parser.UnknownTimezoneWarning):
        return 0
    return int(whole_s) * SECOND + moment.microsecond * 1000 if 0 < whole_s < _LATEST_S else 0


def _is_day_first(sheet: Sheet, name: str, order: str | None) -> bool:
    """A day past the 12th, anywhere in the file, tells which of two numbers is the day."""
    pairs = pc.extract_regex(cells.text(sheet[name]), _DAY_AND_MONTH)
    a, b = (cells.array(pc.struct_field(pairs, x).cast(pa.int8()).fill_null(0)) for x in "ab")
    is_day_first = order == "dmy" if order else a.max() > 12
    if not order and is_day_first == (b.max() > 12):
        problem = "and either number could be the day; add --date-order dmy or mdy"
        sheet.refuse(a != b, name, f"{problem}, or write the dates as ISO 8601")
    problem = f"which does not fit --date-order {order}; use the other order, or correct the row"
    sheet.refuse((b if is_day_first else a) > 12, name, problem)
    return bool(is_day_first)
