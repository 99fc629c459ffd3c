"""What the user says about their files, and the units of durations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import tz

from tailcause.importers import cells
from tailcause.importers.dates import UNITS_NS, unix_ns
from tailcause.importers.roles import GPU_ROLES, ROLES, UNIT_WORDS
from tailcause.importers.sheet import Sheet, given
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Floats

_MAX_DURATION_NS = 366 * 86400 * SECOND
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ\u00b5\u03bc "
_FIGURES = "0123456789.,+-' \u00a0\u202f"
_CELL_UNITS_NS = {word: UNITS_NS[unit] for word, unit in UNIT_WORDS.items()} | {"min": 60 * SECOND}


@dataclass(frozen=True)
class Hints:
    """What the user said about their files."""

    columns: Mapping[str, str] = field(default_factory=dict)
    unit: str | None = None
    timezone: str | None = None
    start_time: str | None = None
    gpu_interval_s: float | None = None
    work: str | None = None
    wants_ids: bool = True  # they take much memory, and only single spans need them

    def __post_init__(self) -> None:
        if unknown := self.columns.keys() - {*ROLES, *GPU_ROLES}:
            raise InputError(
                f"{min(unknown)!r} is no column role; use one of {', '.join(ROLES)}, or for --gpu "
                f"{', '.join(GPU_ROLES)}."
            )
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
        cell = pa.array([str(self.start_time).strip().encode(errors="replace")], pa.string())
        sheet = Sheet(Path(), given([("time", cell)]), np.ones(1, np.int64))
        try:
            return int(unix_ns(sheet, "time", self.zone)[0])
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
