"""Turns dates and Unix times into Unix nanoseconds, and durations into nanoseconds."""

import re
import warnings
from datetime import datetime, timedelta, tzinfo
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from tailcause.importers import cells
from tailcause.importers.roles import UNIT_WORDS, UNITS_NS
from tailcause.importers.sheet import Column, Sheet
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Floats, Ints

_UNIX_SECONDS = (6e8, 8e9)  # 1989 to 2223: narrow enough to tell s from ms, us and ns
_ZONED, _NAIVE = pa.timestamp("ns", "UTC"), pa.timestamp("ns")
_WEB_LOG = "%d/%b/%Y:%H:%M:%S %z"
_ZONE_STEP_NS = 900 * SECOND  # a zone's offset changes only on a quarter of an hour
_EPOCH, _OTHER_DAY = datetime(1970, 1, 1), datetime(1972, 3, 3)
_SAMPLE_CELLS, _MAX_DATE_CHARS = 1000, 80
_MAX_DURATION_NS = 366 * 86400 * SECOND
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ\u00b5\u03bc "
_FIGURES = "0123456789.,+-' \u00a0\u202f"
_CELL_UNITS_NS = {word: UNITS_NS[unit] for word, unit in UNIT_WORDS.items()} | {"min": 60 * SECOND}


def are_dates(sheet: Sheet, name: str) -> bool:
    return bool(re.search(r":|\dT\d", sheet.cell(name, 0)))


def is_unix(sheet: Sheet, name: str) -> bool:
    """Whether it holds dates or Unix times, and not times from some other origin."""
    return are_dates(sheet, name) or _unit_ns(sheet, name) is not None


def _unit_ns(sheet: Sheet, name: str) -> int | None:
    values = cells.numbers(sheet, name)
    typical = float(np.sort(some := values[:: len(values) // _SAMPLE_CELLS + 1])[len(some) // 2])
    low, high = _UNIX_SECONDS
    return next((n for n in UNITS_NS.values() if low < typical * n / SECOND < high), None)


def unix_ns(sheet: Sheet, name: str, zone: tzinfo | None) -> Ints:
    """No cell may be missing. `zone` is for dates that have none."""
    if are_dates(sheet, name):
        found = _dates_ns(sheet, name, zone)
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
    whole = values.astype(np.int64)
    return np.asarray(whole * unit_ns + np.rint((values - whole) * unit_ns).astype(np.int64))


def within_seconds(t_ns: Ints) -> Ints:
    """Where a tool cuts its times to whole seconds, each second's rows are spread over it."""
    if not len(t_ns) or (t_ns[:_SAMPLE_CELLS] % SECOND).any() or (t_ns % SECOND).any():
        return t_ns
    order = np.argsort(t_ns, kind="stable")
    firsts = np.flatnonzero(np.diff(t_ns[order], prepend=-1))
    counts = np.diff(firsts, append=len(t_ns))
    places, found = np.arange(len(t_ns)) - np.repeat(firsts, counts), t_ns.copy()
    found[order] += (2 * places + 1) * (SECOND // 2) // np.repeat(counts, counts)
    return found


def _dates_ns(sheet: Sheet, name: str, zone: tzinfo | None) -> Ints:
    if (found := _by_arrow(sheet[name], zone)) is not None:
        return found
    texts, places = cells.distinct(sheet[name])
    if re.match(r"\d\d/[A-Za-z]{3}/\d{4}:", texts[0].as_py()):
        texts = pc.replace_substring_regex(texts, r"^(\S+)$", r"\1 +0000")
        seconds = pc.strptime(texts, _WEB_LOG, "s", error_is_null=True)
        if seconds.null_count:
            _refuse(sheet, name, int(cells.mask(seconds.is_null())[places].argmax()))
        found = cells.array(seconds.cast(pa.int64())).clip(0, 9 * SECOND) * SECOND
        return (found if " " in sheet.cell(name, 0) else _localised(found, zone))[places]
    # nvidia-smi and JMeter write slashes, and Python's logging a decimal comma.
    plain = pc.replace_substring(pc.replace_substring(texts, "/", "-"), ",", ".")
    if (found := _by_arrow(plain, zone)) is None:
        plain = pc.replace_substring_regex(plain, " ?(UTC|GMT)$", "Z")
        found = _by_arrow(pc.replace_substring_regex(plain, r" ([-+][\d:]+)Z?$", r"\1"), zone)
    return (_spelled_ns(sheet, name, texts, places, zone) if found is None else found)[places]


def _by_arrow(column: Column, zone: tzinfo | None) -> Ints | None:
    """ISO 8601, if all cells have a zone or none has."""
    is_naive = pa.types.is_timestamp(column.type) and column.type.tz is None
    if not is_naive and (found := cells.cast(column, _ZONED)) is not None:
        return cells.array(found.cast(pa.int64()))
    if (found := cells.cast(column, _NAIVE)) is not None:
        return _localised(cells.array(found.cast(pa.int64())), zone)
    return None


def _localised(local_ns: Ints, zone: tzinfo | None) -> Ints:
    steps = pc.dictionary_encode(local_ns.clip(0) // _ZONE_STEP_NS)
    moments = (
        _EPOCH + timedelta(0, n * _ZONE_STEP_NS // SECOND) for n in steps.dictionary.tolist()
    )
    offsets = (one.replace(tzinfo=zone).utcoffset() or timedelta() for one in moments)
    offsets_ns = np.array([int(one.total_seconds()) * SECOND for one in offsets], np.int64)
    return np.asarray(local_ns - offsets_ns[cells.array(steps.indices)])


def _spelled_ns(sheet: Sheet, name: str, texts: Column, places: Ints, zone: tzinfo | None) -> Ints:
    """Any other spelling. A day past the 12th tells which of two numbers is the day."""
    first, second = (
        cells.array(pc.struct_field(pairs, at).cast(pa.int64()).fill_null(0))
        for pairs in [pc.extract_regex(texts, r"^(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.]\d{4}")]
        for at in "ab"
    )
    is_day_first, is_month_first = first.max() > 12, second.max() > 12
    if is_day_first == is_month_first and (first != second).any():
        _refuse(sheet, name, int((first != second)[places].argmax()), "day and month are unclear")
    found = np.empty(len(texts), np.int64)
    for at, text in enumerate(texts.to_pylist()):
        try:
            moment = _parsed(text, is_day_first and first[at] > 0)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=zone)
            whole_s = int(moment.replace(microsecond=0).timestamp())
            found[at] = whole_s * SECOND + moment.microsecond * 1000
        except (ValueError, ArithmeticError, OSError, parser.UnknownTimezoneWarning):
            _refuse(sheet, name, int(np.argmax(places == at)))
    return found


def _parsed(text: str, is_day_first: bool) -> datetime:
    if len(text) > _MAX_DATE_CHARS or not re.search(r"(?<![\d.,+])\d{4}(?![\d])|\d{8}T", text):
        raise ValueError(text)
    # dateutil takes UTC+2 as POSIX does, for two hours behind.
    text = re.sub(r"(UTC|GMT)(?=[-+])", "", re.sub(r"^(\d{4})\.(\d+)\.", r"\1-\2-", text))
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        found = parser.parse(text, default=_EPOCH, dayfirst=is_day_first)
        is_whole = found.year > _EPOCH.year and (
            1 not in (found.month, found.day)
            or found == parser.parse(text, default=_OTHER_DAY, dayfirst=is_day_first)
        )
    if not is_whole:
        raise ValueError(text)
    return found


def _refuse(sheet: Sheet, name: str, row: int, why: str = "") -> NoReturn:
    raise sheet.error(
        row,
        f"{name} is {sheet.cell(name, row)!r}{why and ', whose '}{why}; write it as ISO 8601, "
        "such as 2026-01-31T14:02:11.4Z.",
    ) from None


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
