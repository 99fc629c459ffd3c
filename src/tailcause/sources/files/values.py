"""Turns a sheet's cells into numbers and times. What is ambiguous is an error, not a guess."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from pathlib import Path

import numpy as np
from dateutil import parser, tz

from tailcause.model.errors import InputError
from tailcause.model.tables import MS, SECOND, Floats, Ints
from tailcause.sources.files.sheet import Sheet

UNITS_NS = {"ns": 1, "us": 1000, "ms": MS, "s": SECOND}
MISSING = {"", "-", "--", "na", "n/a", "[n/a]", "#n/a", "nan", "null", "none", "[not supported]"}

MISSING |= {"inf", "+inf", "-inf", "infinity", "-infinity"}
_UNIX_SECONDS = (6e8, 8e9)  # 1989 to 2223: narrow enough to tell s from ms, us and ns
_GROUPING = re.compile("[ '\u00a0\u202f\u2019]")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[T ]+(\d\d?):(\d\d:\d\d.*)")


@dataclass(frozen=True)
class Hints:
    """What the user said about their files."""

    columns: Mapping[str, str] = field(default_factory=dict)
    unit: str | None = None
    timezone: str | None = None
    start_time: str | None = None
    gpu_interval_s: float | None = None
    work: str | None = None

    def __post_init__(self) -> None:
        if self.unit not in (None, *UNITS_NS):
            raise InputError(f"The unit {self.unit!r} is not known; use s, ms, us or ns.")
        if self.zone is None:
            raise InputError(
                f"The time zone {self.timezone!r} is not known; try UTC or Europe/Paris."
            )
        if self.gpu_interval_s is not None and not 0 < self.gpu_interval_s <= 3600:
            raise InputError(f"--gpu-interval is {self.gpu_interval_s:g}; give up to 3600 seconds.")
        self.start_ns  # noqa: B018 - raises if it is no time

    @property
    def start_ns(self) -> int | None:
        if self.start_time is None:
            return None
        sheet = Sheet(Path(), {"time": [str(self.start_time).strip()]}, [1])
        try:
            return int(unix_ns(sheet, "time", self)[0])
        except InputError:
            raise InputError(
                f"--start-time is {self.start_time!r}; give Unix seconds, or a date such as "
                "2026-01-31T14:02:11Z."
            ) from None

    @property
    def zone(self) -> tzinfo | None:
        if self.timezone is None:
            return tz.tzlocal()
        return tz.gettz(f"UTC{self.timezone}" if self.timezone[:1] in "+-" else self.timezone)


def numbers(sheet: Sheet, column: str) -> Floats:
    """NaN where a cell is missing."""
    cells = sheet.columns[column]
    try:
        values = np.array(cells, float)
    except ValueError:
        values = np.empty(len(cells))
        for row, text in enumerate(_plain_numbers(sheet, column)):
            try:
                values[row] = np.nan if text.lower() in MISSING else float(text)
            except ValueError:
                raise sheet.error(
                    row, f"{column} is {cells[row][:40]!r}; make it a number."
                ) from None
    return np.where(np.isfinite(values), values, np.nan)


def _plain_numbers(sheet: Sheet, column: str) -> list[str]:
    cells = [
        cell if cell.lower() in MISSING else _GROUPING.sub("", cell).replace("\u2212", "-")
        for cell in sheet.columns[column]
    ]
    with_comma = [row for row, cell in enumerate(cells) if "," in cell]
    if not with_comma:
        return cells
    if not all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cells[row]) for row in with_comma):
        return [cell.replace(".", "").replace(",", ".") if "," in cell else cell for cell in cells]
    if any("." in cell or cell.count(",") > 1 for cell in cells):
        return [cell.replace(",", "") for cell in cells]
    # Three digits after every comma. Semicolons or tabs go with decimal commas, and so does a
    # column in which no value is without one.
    if not sheet.comma_is_delimiter and len(with_comma) == sum(
        cell.lower() not in MISSING for cell in cells
    ):
        return [cell.replace(",", ".") for cell in cells]
    value = cells[with_comma[0]]
    raise sheet.error(
        with_comma[0],
        f"the comma in {value} may mark decimals or thousands; "
        "use a decimal point and no grouping.",
    )


def is_unix(sheet: Sheet, column: str) -> bool:
    """Whether it holds dates or Unix times, and not times from some other origin."""
    if ":" in sheet.columns[column][0]:
        return True
    typical = float(np.median(numbers(sheet, column)))
    return any(
        _UNIX_SECONDS[0] < typical * n / SECOND < _UNIX_SECONDS[1] for n in UNITS_NS.values()
    )


def unix_ns(sheet: Sheet, column: str, hints: Hints) -> Ints:
    """Times from Unix s, ms, us or ns, or from dates. No cell may be missing."""
    cells = sheet.columns[column]
    if ":" in cells[0]:
        zone = hints.zone
        return np.array([_date_ns(sheet, row, column, zone) for row in range(len(cells))], np.int64)
    values = numbers(sheet, column)
    typical = float(np.median(values))
    fitting = (
        n for n in UNITS_NS.values() if _UNIX_SECONDS[0] < typical * n / SECOND < _UNIX_SECONDS[1]
    )
    unit_ns = next(fitting, SECOND)
    seconds = values * (unit_ns / SECOND)
    outside = np.flatnonzero(~((seconds > _UNIX_SECONDS[0]) & (seconds < _UNIX_SECONDS[1])))
    if len(outside):
        problem = f"{column} is {cells[outside[0]][:40]!r}, which is not a Unix time"
        raise sheet.error(
            int(outside[0]),
            f"{problem}; log time.time() or an ISO 8601 date, or give --start-time.",
        )
    whole = np.floor(values)
    return np.asarray(
        whole.astype(np.int64) * unit_ns + np.rint((values - whole) * unit_ns).astype(np.int64)
    )


def _date_ns(sheet: Sheet, row: int, column: str, zone: tzinfo | None) -> int:
    text = sheet.columns[column][row]
    try:
        moment = _parse_date(text)
    except (ValueError, OverflowError):
        problem = (
            f"{column} is {text[:40]!r}; write it as ISO 8601, such as 2026-01-31T14:02:11.4Z."
        )
        raise sheet.error(row, problem) from None
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
    return int(moment.replace(microsecond=0).timestamp()) * SECOND + moment.microsecond * 1000


def _parse_date(text: str) -> datetime:
    match = _YEAR_FIRST.fullmatch(text)
    if match is None or not 1989 <= int(match[1]) < 2223:
        raise ValueError(text)
    rest = re.sub(r"\s*(UTC|GMT)$", "Z", match[5]).replace(" ", "")
    return parser.isoparse(f"{match[1]}-{match[2]:0>2}-{match[3]:0>2}T{match[4]:0>2}:{rest}")
