"""Turns dates and Unix times into Unix nanoseconds. Arrow parses them, or else dateutil."""

import re
import warnings
from datetime import datetime, timedelta, tzinfo
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from tailcause.importers import cells
from tailcause.importers.sheet import Column, Sheet
from tailcause.importers.values import Hints
from tailcause.model.columns import blockwise
from tailcause.model.tables import MS, SECOND, Ints

_UNIX_SECONDS = (6e8, 8e9)  # 1989 to 2223: narrow enough to tell s from ms, us and ns
_UNIX_UNITS_NS = (1, 1000, MS, SECOND)
_ZONE_STEP_S = 900  # a zone's offset changes only on a quarter of an hour
_EPOCH, _SAMPLE_CELLS, _MAX_DATE_CHARS = datetime(1970, 1, 1), 1000, 80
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


def are_dates(sheet: Sheet, name: str) -> bool:
    return bool(re.search(r":|\dT\d", sheet.cell(name, 0)))


def is_unix(sheet: Sheet, name: str) -> bool:
    """Whether it holds dates or Unix times, and not times from some other origin."""
    return are_dates(sheet, name) or _unit_ns(sheet, name) is not None


def _unit_ns(sheet: Sheet, name: str) -> int | None:
    values = cells.numbers(sheet, name)
    typical = float(np.sort(some := values[:: len(values) // _SAMPLE_CELLS + 1])[len(some) // 2])
    low, high = _UNIX_SECONDS
    return next((n for n in _UNIX_UNITS_NS if low < typical * n / SECOND < high), None)


def unix_ns(sheet: Sheet, name: str, hints: Hints) -> Ints:
    """No cell may be missing."""
    if are_dates(sheet, name):
        found = _dates_ns(sheet, name, hints)
        is_wrong = (found < _UNIX_SECONDS[0] * SECOND) | (found > _UNIX_SECONDS[1] * SECOND)
        return _refuse(sheet, name, int(is_wrong.argmax())) if is_wrong.any() else found
    values, unit_ns = cells.numbers(sheet, name), _unit_ns(sheet, name) or SECOND
    low, high = (edge * SECOND / unit_ns for edge in _UNIX_SECONDS)
    if not low < values.min() <= values.max() < high:
        row = int(np.argmin((values > low) & (values < high)))
        raise sheet.error(
            row,
            f"{name} is {sheet.cell(name, row)!r}, which is not a Unix time; log time.time() or "
            "an ISO 8601 date, or give --start-time if it counts seconds from another origin.",
        )
    if pa.types.is_integer(sheet[name].type):
        return np.asarray(cells.array(sheet[name]).astype(np.int64) * unit_ns)
    return blockwise(
        lambda x: x.astype(np.int64) * unit_ns + np.rint(np.modf(x)[0] * unit_ns).astype(np.int64),
        values,
    )


def are_whole_seconds(t_ns: Ints) -> bool:
    return bool(
        len(t_ns) and not (t_ns[:_SAMPLE_CELLS] % SECOND).any() and not np.any(t_ns % SECOND)
    )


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


def _dates_ns(sheet: Sheet, name: str, hints: Hints) -> Ints:
    if (found := _by_arrow(sheet[name], hints.zone)) is not None:
        return found
    texts, places = cells.distinct(sheet[name])
    if re.match(r"\d\d/[A-Za-z]{3}/\d{4}:", first := texts[0].as_py()):  # a web server's
        form = "%d/%b/%Y:%H:%M:%S %z" if " " in first else "%d/%b/%Y:%H:%M:%S"
        texts = pc.strptime(texts, form, "s", error_is_null=True)
        if texts.null_count or (found := _by_arrow(texts, hints.zone)) is None:
            _refuse(sheet, name, int(cells.mask(texts.is_null())[places].argmax()))
        return np.asarray(found[places])
    for pattern, replacement in _RESPELLINGS.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    found = _by_arrow(texts, hints.zone)
    return (_by_dateutil(sheet, name, texts, places, hints) if found is None else found)[places]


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


def _by_dateutil(sheet: Sheet, name: str, texts: Column, places: Ints, hints: Hints) -> Ints:
    """Any other spelling. A day past the 12th tells which of two numbers is the day."""
    pairs = pc.extract_regex(texts, _DAY_AND_MONTH)
    a, b = (cells.array(pc.struct_field(pairs, x).cast(pa.int64()).fill_null(0)) for x in "ab")
    is_day_first = hints.date_order == "dmy" if hints.date_order else a.max() > 12
    if not hints.date_order and is_day_first == (b.max() > 12) and (a != b).any():
        fix = "its day and month are unclear; give --date-order dmy or mdy, or write it as ISO 8601"
        _refuse(sheet, name, int((a != b)[places].argmax()), fix)
    if (is_wrong := (b if is_day_first else a) > 12).any():
        _refuse(sheet, name, int(is_wrong[places].argmax()), "that is no month; see --date-order")
    found = np.empty(len(texts), np.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        for at, text in enumerate(texts.to_pylist()):
            try:
                # dateutil fills in a missing year, and takes UTC+2 for two hours behind.
                if len(text) > _MAX_DATE_CHARS or not _WHOLE_DATE.match(text):
                    raise ValueError(text)
                text = re.sub(r"(UTC|GMT)(?=[-+])", "", text)
                moment = parser.parse(text, default=_EPOCH, dayfirst=is_day_first and a[at] > 0)
                moment = moment if moment.tzinfo else moment.replace(tzinfo=hints.zone)
                whole_s = int(moment.replace(microsecond=0).timestamp())
                found[at] = whole_s * SECOND + moment.microsecond * 1000
            except (ValueError, ArithmeticError, OSError, parser.UnknownTimezoneWarning):
                _refuse(sheet, name, int(np.argmax(places == at)))
    return found


def _refuse(
    sheet: Sheet, name: str, row: int, fix: str = "write it as ISO 8601, as in 2026-01-31T14:02:11Z"
) -> NoReturn:
    raise sheet.error(row, f"{name} is {sheet.cell(name, row)!r}: {fix}.") from None
