"""Reads what `nvidia-smi --query-gpu` or `nvidia-smi dmon` printed."""

from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import (
    cells,
    dates,
    delimited,
    dmon,
    gpu_columns,
    json_rows,
    json_text,
    raw,
    refusals,
    smi_table,
    text_rows,
)
from tailcause.importers import sheet as sheets
from tailcause.importers.gpu_columns import SIGNALS
from tailcause.importers.roles import GPU_ROLES
from tailcause.importers.sheet import Sheet, check_chosen
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.rows import groups
from tailcause.model.signals import THROTTLE_REASONS, Signal
from tailcause.model.tables import SECOND, Floats, Ints
from tailcause.model.units import counted, some

_OVERVIEW = {
    Signal.GPU_POWER: "W",
    Signal.GPU_SM_CLOCK: "MHz",
    Signal.GPU_UTIL: "% busy",
    Signal.GPU_TEMPERATURE: "C",
    Signal.GPU_MEMORY_USED: "MiB",
}
_MAX_GPUS, _MIN_IDLE_SAMPLES = 256, 3


@dataclass(frozen=True)
class GpuLog:
    """Values are by row, NaN where missing. `no_times` says why `wall_ns` is None."""

    path: Path
    gpus: dict[str, Ints]
    values: dict[Signal, Floats]
    wall_ns: Ints | None
    no_times: str
    losses: list[str]
    summary: str
    zone: tzinfo | None

    def require_times(self) -> Ints:
        if self.wall_ns is None:
            raise InputError(f"{self.path}: {self.no_times}.")
        return self.wall_ns

    def series(self) -> dict[tuple[Signal, str], tuple[Ints, Floats]]:
        wall_ns, found = self.require_times(), {}
        for gpu, rows in self.gpus.items():
            rows = rows[np.argsort(wall_ns[rows], kind="stable")]
            for signal, values in self.values.items():
                if len(seen := rows[np.isfinite(values[rows])]):
                    found[signal, gpu] = wall_ns[seen], values[seen]
        return found

    def period_ns(self) -> float:
        t_ns = np.unique(self.require_times()[next(iter(self.gpus.values()))])
        return float(np.median(np.diff(t_ns))) if len(t_ns) > 1 else 0

    def overview(self) -> list[str]:
        return [
            f"{gpu} in {self.path.name}: {counted(len(rows), 'sample')}; "
            + ", ".join([*self._ranges(rows), *self._idleness(rows), self._reasons(rows)])
            + "."
            for gpu, rows in self.gpus.items()
        ]

    def _ranges(self, rows: Ints) -> list[str]:
        found = []
        for signal, unit in _OVERVIEW.items():
            values = self.values.get(signal, np.full(rows.max() + 1, np.nan))[rows]
            if len(seen := values[np.isfinite(values)] / SIGNALS[signal].worth):
                edges = dict.fromkeys(f"{edge:g}" for edge in (seen.min(), seen.max()))
                found.append(f"{' to '.join(edges)} {unit}".replace(" %", "%"))
            elif signal == Signal.GPU_UTIL and signal in self.values:
                found.append("utilisation not reported")
        return found

    def _idleness(self, rows: Ints) -> list[str]:
        """A GPU that worked, and then did nothing until the log's end."""
        if self.wall_ns is None or Signal.GPU_UTIL not in self.values:
            return []
        busy = np.flatnonzero(self.values[Signal.GPU_UTIL][rows] != 0)
        if not len(busy) or len(rows) - busy[-1] <= _MIN_IDLE_SAMPLES:
            return []
        since = datetime.fromtimestamp(self.wall_ns[rows[busy[-1] + 1]] / SECOND, self.zone)
        return [f"idle from {since:%H:%M:%S} on"]

    def _reasons(self, rows: Ints) -> str:
        logged = self.values.get(Signal.GPU_REASONS, np.full(rows.max() + 1, np.nan))[rows]
        if not len(masks := logged[np.isfinite(logged)].astype(np.int64)):
            return "throttle reasons not logged"
        found = [
            f"throttled for {reason} in {(masks & bits > 0).mean():.0%} of them"
            for reason, bits in THROTTLE_REASONS.items()
            if (masks & bits).any()
        ]
        idle = " (idle is none)" if (masks & 1).any() else ""
        return ", ".join(found) or f"no throttle reason{idle}"


def read(file: raw.File, hints: Hints) -> GpuLog:
    path = file.path
    chosen = {role: sheets.heading(x) for role, x in hints.columns.items() if role in GPU_ROLES}
    title, sheet = _open(file, chosen, hints)
    check_chosen(path, sheet.columns, hints.columns, GPU_ROLES)
    # A number that was cut short still reads as one.
    if sheet.last_line_is_open and len(sheet) > 1 and _last_cell_is_odd(sheet):
        sheet = sheet.without_last_line()
    sheet = replace(sheet, columns={gpu_columns.plain(x): get for x, get in sheet.columns.items()})
    columns = gpu_columns.assign(sheet.columns, chosen)
    if columns.keys() <= {"gpu_time", "gpu_index"}:
        raise _no_headings(path, list(sheet.columns))
    time = next(iter(columns.get("gpu_time", ())), None)
    if time:
        sheet = sheet.without(cells.are_missing(sheet[time]), "with no time", is_loss=True)
    if not len(sheet):
        raise InputError(f"{path} has no rows with times; check that it is the whole file.")
    values, used = {}, [time] if time else []
    for signal in (signal for signal in SIGNALS if signal in columns):
        found = {x: gpu_columns.readings(sheet, x, SIGNALS[signal]) for x in columns[signal]}
        best = next((x for x in found if np.isfinite(found[x]).any()), columns[signal][0])
        values[signal] = found[best]
        used.append(f"{best} in {SIGNALS[signal].unit}" if SIGNALS[signal].unit else best)
    if (reasons := gpu_columns.reasons(sheet, columns)) is not None:
        values[Signal.GPU_REASONS] = reasons
        used += columns.get("gpu_throttle", [])[:1] or columns["reasons"]
    ids = next(
        (x for x in columns.get("gpu_index", ()) if not cells.are_missing(sheet[x]).all()), ""
    )
    gpus = _gpus(sheet, ids)
    wall_ns, no_times = _times(sheet, time, gpus, hints)
    if wall_ns is not None and not ids:
        _check_one_gpu(sheet, wall_ns)
    known = {name for names in columns.values() for name in names}
    took = [title, ", ".join([ids, *used] if ids else used)]
    took += [
        f"not {some(rest, 8)}" for rest in [[x for x in sheet.columns if x not in known]] if rest
    ]
    summary = sheets.summary(path, took, len(sheet), "", sheet.skipped)
    losses = sheets.losses(sheet.skipped, sheet.place)
    return GpuLog(path, gpus, values, wall_ns, no_times, losses, summary, hints.zone)


def _open(file: raw.File, chosen: dict[str, str], hints: Hints) -> tuple[str, Sheet]:
    if file.is_parquet:
        from tailcause.importers import parquet_rows

        return "a GPU table", sheets.joined(parquet_rows.sheets(file))
    if not (text := text_rows.plain(file.text())).strip():
        raise raw.empty(file.path)
    refusals.check_binary(file.path, file.start, text)
    if json_text.start_of(text) is not None:
        return "a GPU table", sheets.joined(json_rows.sheets(file.path, [text]))
    if (sheet := dmon.read(file.path, text, hints)) is not None:
        return "nvidia-smi dmon's output", sheet
    if (sheet := smi_table.read(file.path, text)) is not None:
        return "nvidia-smi's table", sheet
    for least in (2, 1):  # a title may be one known word
        if header := delimited.find_header(
            text, partial(gpu_columns.are_known, chosen=chosen, least=least)
        ):
            return "a GPU table", sheets.joined(delimited.sheets(file.path, [text], header))
    row = delimited.widest_line(text)
    if line := gpu_columns.likely_header(row):
        raise InputError(
            f"{file.path} has no header; add the fields of its --query-gpu as the first line. "
            f"Going by its cells, that is: {line}"
        )
    raise _no_headings(file.path, list(map(sheets.heading, row)))


def _no_headings(path: Path, names: list[str]) -> InputError:
    if len(names) < 2 or any(name[:1].isdigit() for name in names):
        return InputError(
            f"{path} has no nvidia-smi headings; add the fields of its --query-gpu, or dmon's "
            "`# gpu` line, as the first line, or log with --query-gpu=timestamp,index,"
            "utilization.gpu,clocks.sm,clocks_throttle_reasons.active --format=csv."
        )
    return InputError(
        f"{path} has no nvidia-smi headings, but {', '.join(names)[:200]}; name them with --column "
        f"ROLE=NAME, where the roles are {', '.join(GPU_ROLES)}."
    )


def _last_cell_is_odd(sheet: Sheet) -> bool:
    """Whether the file's very last cell is shorter than any other in its column."""
    lengths = cells.array(pc.binary_length(cells.text(sheet[list(sheet.columns)[-1]])))
    return bool(lengths[-1] < lengths[:-1].min())


def _gpus(sheet: Sheet, name: str) -> dict[str, Ints]:
    if not name:
        return {"GPU 0": np.arange(len(sheet))}
    texts, places = cells.distinct(sheet[name])
    if len(texts) > _MAX_GPUS:
        raise InputError(
            f"{sheet.path} names {len(texts):,} GPUs in {name}; give one host's log at a time, or "
            "the right column with --column gpu_index=NAME."
        )
    ids, merged = np.unique(
        [x.removesuffix(".0") if ":" not in x else x for x in texts.to_pylist()],
        return_inverse=True,
    )
    names = [text if text.startswith(("GPU", "MIG-")) else f"GPU {text}" for text in ids.tolist()]
    return {names[at]: rows for at, rows in groups(merged.astype(np.int16)[places]).items()}


def _times(
    sheet: Sheet, name: str | None, gpus: dict[str, Ints], hints: Hints
) -> tuple[Ints | None, str]:
    problem = "it has no timestamps"
    if name and (name == "timestamp" or "gpu_time" in hints.columns or _has_dates(sheet, name)):
        wall_ns = dates.unix_ns(sheet, name, hints)
        if np.ptp(wall_ns) or len(wall_ns) == len(gpus):
            return wall_ns, ""
        problem = f"its {len(wall_ns):,} rows have one and the same timestamp"
    if hints.start_ns is None or hints.gpu_interval_s is None:
        return None, (
            f"{problem}; give --start-time and --gpu-interval, name them with --column "
            "gpu_time=NAME, or log them next time"
        )
    wall_ns = np.zeros(len(sheet), np.int64)
    for rows in gpus.values():
        wall_ns[rows] = hints.start_ns + np.arange(len(rows)) * int(hints.gpu_interval_s * SECOND)
    return wall_ns, ""


def _has_dates(sheet: Sheet, name: str) -> bool:
    """A column that is only called `time` may as well count from the log's start."""
    first = sheet.without(np.arange(len(sheet)) > 0)
    try:
        return dates.is_unix(first, name) and len(first.cell(name, 0)) > len("14:02:11.")
    except InputError:
        return False


def _check_one_gpu(sheet: Sheet, wall_ns: Ints) -> None:
    """Rows that come in bursts are several GPUs', which must not be read as one's."""
    gaps_ns = np.diff(np.sort(wall_ns))
    if len(gaps_ns) > 4 and np.quantile(gaps_ns, 0.4) < np.quantile(gaps_ns, 0.9) / 5:
        raise InputError(
            f"{sheet.path} seems to mix several GPUs; name their column with --column "
            "gpu_index=NAME, or add `index` to --query-gpu, or use -i."
        )
