"""What the user says about their files. It loads no parser, as a recording needs none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from pathlib import Path

import numpy as np
import pyarrow as pa
from dateutil import tz

from tailcause.importers.roles import GPU_ROLES, ROLES, UNITS_NS
from tailcause.model.errors import InputError


@dataclass(frozen=True)
class Hints:
    """What the user said about their files."""

    columns: Mapping[str, str] = field(default_factory=dict)
    unit: str | None = None
    timezone: str | None = None
    start_time: str | None = None
    gpu_interval_s: float | None = None
    work: str | None = None
    date_order: str | None = None
    wants_ids: bool = True  # they take much memory, and only single spans need them

    def __post_init__(self) -> None:
        if unknown := self.columns.keys() - {*ROLES, *GPU_ROLES}:
            raise InputError(
                f"--column does not know {min(unknown)!r}; before the =, write one of "
                f"{', '.join(ROLES)}, or for a GPU log {', '.join(GPU_ROLES)}."
            )
        if self.unit not in (None, *UNITS_NS):
            raise InputError(f"--unit is {self.unit!r}; use s, ms, us or ns.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InputError(f"--date-order is {self.date_order!r}; use dmy (day first) or mdy.")
        if self.zone is None:
            raise InputError(f"--timezone is {self.timezone!r}; use one like UTC or Europe/Paris.")
        if self.gpu_interval_s is not None and not 0 < self.gpu_interval_s <= 3600:
            raise InputError(
                f"--gpu-interval is {self.gpu_interval_s:g}; use 0.001 to 3600 seconds."
            )
        self.start_ns  # noqa: B018 - raises if it is no time

    @property
    def start_ns(self) -> int | None:
        if self.start_time is None:
            return None
        from tailcause.importers.dates import unix_ns
        from tailcause.importers.sheet import Sheet

        cell = pa.array([str(self.start_time).strip().encode(errors="replace")], pa.string())
        sheet = Sheet(Path(), {"time": cell}, np.ones(1, np.int64))
        try:
            return int(unix_ns(sheet, "time", self)[0])
        except InputError:
            raise InputError(
                f"--start-time is {self.start_time!r}; use Unix seconds, or a date such as "
                "2026-01-31T14:02:11Z."
            ) from None

    @property
    def zone(self) -> tzinfo | None:
        if self.timezone is None:
            return tz.tzlocal()
        return tz.gettz(f"UTC{self.timezone}" if self.timezone[:1] in "+-" else self.timezone)
