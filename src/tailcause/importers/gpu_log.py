"""Reads what `nvidia-smi --query-gpu` or `nvidia-smi dmon` printed."""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import (
    cells,
    dates,
    delimited,
    gpu_columns,
    json_rows,
    json_text,
    parquet_rows,
    raw,
    refusals,
    smi_text,
    text_rows,
)
from tailcause.importers.gpu_columns import SIGNALS
from tailcause.importers.roles import GPU_ROLES
from tailcause.importers.sheet import NO_TIME, Sheet, heading, joined
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.rows import groups
from tailcause.model.signals import THROTTLE_REASONS, Signal
from tailcause.model.tables import SECOND, Floats, Ints
from tailcause.model.units import counted, long_duration, some

_OVERVIEW = {
    Signal.GPU_POWER: "W",
    Signal.GPU_SM_CLOCK: "MHz",
    Signal.GPU_UTIL: "% busy",
    Signal.GPU_TEMPERATURE: "C",
    Signal.GPU_MEMORY_USED: "MiB",
}
_MAX_GPUS, _MIN_IDLE_SAMPLES, _TITLE = 256, 3, "a table of GPU readings"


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
            f"{gpu} in {self.path.name}: {counted(len(rows), 'sample')}{self._length(rows)}; "
            + ", ".join([*self._ranges(rows), *self._idleness(rows), self._reasons(rows)])
            + "."
            for gpu, rows in self.gpus.items()
        ]

    def _length(self, rows: Ints) -> str:
        length_ns = 0 if self.wall_ns is None else int(np.ptp(self.wall_ns[rows]))
        return f" over {long_duration(length_ns)}" if length_ns else ""

    def _ranges(self, rows: Ints) -> list[str]:
        found = []
        for signal, unit in _OVERVIEW.items():
            values = self.values.get(signal, np.full(rows.max() + 1, np.nan))[rows]
            if len(seen := values[np.isfinite(values)] / SIGNALS[signal].worth):
                edges = dict.fromkeys(f"{edge:g}" for edge in (seen.min(), seen.max()))
                found.append(f"{' to '.join(edges)} {unit}".replace(" %", "%"))
                if signal == Signal.GPU_UTIL and len(edges) > 1:
                    found[-1] += f" (median {np.median(seen):g}%)"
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
            f"throttled for {reason} in {(masks & bits > 0).mean():.0%} of samples"
            for reason, bits in THROTTLE_REASONS.items()
            if (masks & bits).any()
        ]
        idle = " (apart from being idle)" if (masks & 1).any() else ""
        return ", ".join(found) or f"never throttled{idle}"


def read(file: raw.File, hints: Hints) -> GpuLog:
    chosen = {role: name for role, name in hints.columns.items() if role in GPU_ROLES}
    title, sheet = _open(file, chosen, hints)
    sheet.require(chosen)
    # A number that was cut short still reads as one.
    if sheet.last_line_is_open and len(sheet) > 1 and _last_cell_is_odd(sheet):
        sheet = sheet.without_last_line()
    if not gpu_columns.are_known(sheet.columns, chosen, least=1):
        raise _no_headings(file.path, list(sheet.columns))
    columns, values, used = gpu_columns.assign(sheet.columns, chosen), {}, {}
    if "gpu_time" in columns:
        used["gpu_time"] = columns["gpu_time"][0]
        sheet = sheet.without(cells.are_missing(sheet[used["gpu_time"]]), NO_TIME, is_loss=True)
    sheet.require_rows(title)
    for name in reversed(columns.get("gpu_index", ())):
        used |= {} if cells.are_missing(sheet[name]).all() else {"gpu_index": name}
    for signal, kind in SIGNALS.items():
        found = {x: gpu_columns.readings(sheet, x, kind) for x in columns.get(kind.role, ())}
        if best := max(found, key=lambda name: bool(np.isfinite(found[name]).any()), default=None):
            values[signal], used[kind.role] = found[best], best
    if (reasons := gpu_columns.reasons(sheet, columns)) is not None:
        values[Signal.GPU_REASONS] = reasons
        used["gpu_throttle"] = "+".join(
            columns.get("gpu_throttle", [])[:1] or columns["each_reason"]
        )
    gpus = _gpus(sheet, used.get("gpu_index"))
    wall_ns, no_times = _times(sheet, used.get("gpu_time"), gpus, hints)
    if wall_ns is not None and "gpu_index" not in used:
        _check_one_gpu(sheet, wall_ns)
    summary = sheet.summary(title, used)
    if rest := [name for name in sheet.columns if not any(name in x for x in columns.values())]:
        summary += f" Columns not used: {some(rest, 8)}."
    return GpuLog(file.path, gpus, values, wall_ns, no_times, sheet.losses(), summary, hints.zone)


def _open(file: raw.File, chosen: dict[str, str], hints: Hints) -> tuple[str, Sheet]:
    if file.start.startswith(parquet_rows.MARK):
        return _TITLE, joined(parquet_rows.sheets(file))
    refusals.check_text(file, text := text_rows.plain(file.text()))
    if json_text.start_of(text) is not None:
        return _TITLE, joined(json_rows.sheets(file.path, [text]))
    if (sheet := smi_text.dmon(file.path, text, hints)) is not None:
        return "the output of nvidia-smi dmon", sheet
    if "GPU-Util" in text and (sheet := smi_text.table(file.path, text)):
        return "the output of nvidia-smi", sheet
    for least in (2, 1):  # a title may be one known word
        is_header = partial(gpu_columns.are_known, chosen=chosen, least=least)
        if header := delimited.find_header(text, is_header):
            return _TITLE, joined(delimited.sheets(file.path, [text], header))
    if line := gpu_columns.likely_header(row := delimited.widest_line(text)):
        raise InputError(
            f"{file.path} has no header; add a first line with the fields that were given to "
            f"--query-gpu. Judging by the values, that line is: {line}"
        )
    raise _no_headings(file.path, list(map(heading, row)))


def _no_headings(path: Path, names: list[str]) -> InputError:
    if len(names) < 2 or any(name[:1].isdigit() for name in names):
        return InputError(
            f"{path} has no header that names its GPU readings; add a first line with the fields "
            "that were given to --query-gpu (for dmon, its `# gpu` line)."
        )
    return InputError(
        f"{path} has no known GPU columns, only {', '.join(names)[:200]}; say what each is with "
        f"--column ROLE=NAME, where ROLE is one of {', '.join(GPU_ROLES)}."
    )


def _last_cell_is_odd(sheet: Sheet) -> bool:
    """Whether the file's very last cell is shorter than any other in its column."""
    lengths = cells.array(pc.binary_length(cells.text(sheet[list(sheet.columns)[-1]])))
    return bool(lengths[-1] < lengths[:-1].min())


def _gpus(sheet: Sheet, name: str | None) -> dict[str, Ints]:
    if not name:
        return {"GPU 0": np.arange(len(sheet))}
    texts, places = cells.distinct(sheet[name])
    if len(texts) > _MAX_GPUS:
        raise InputError(
            f"{sheet.path} has {len(texts):,} different GPUs in {name}; use one host's log at a "
            "time, or name the right column with --column gpu_index=NAME."
        )
    plain = [x if ":" in x else x.removesuffix(".0") for x in texts.to_pylist()]
    ids, merged = np.unique(plain, return_inverse=True)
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
        problem = f"its {len(wall_ns):,} rows all have the same timestamp"
    if hints.start_ns is None or hints.gpu_interval_s is None:
        return None, (
            f"{problem}; add --start-time and --gpu-interval (the seconds between samples), or if "
            "a column has the times, --column gpu_time=NAME"
        )
    wall_ns = np.zeros(len(sheet), np.int64)
    for rows in gpus.values():
        wall_ns[rows] = hints.start_ns + np.arange(len(rows)) * int(hints.gpu_interval_s * SECOND)
    return wall_ns, ""


def _has_dates(sheet: Sheet, name: str) -> bool:
    """A column that is only called `time` may as well count from the log's start."""
    first = sheet.without(np.arange(len(sheet)) > 0)
    try:
        return dates.is_unix(first, name) and len(first.cell(name)) > len("14:02:11.")
    except InputError:
        return False


def _check_one_gpu(sheet: Sheet, wall_ns: Ints) -> None:
    """Rows that come in bursts are several GPUs', which must not be read as one's."""
    gaps_ns = np.diff(np.sort(wall_ns))
    if len(gaps_ns) > 4 and np.quantile(gaps_ns, 0.4) < np.quantile(gaps_ns, 0.9) / 5:
        raise InputError(
            f"{sheet.path} seems to mix the rows of several GPUs; name the column that tells them "
            "apart with --column gpu_index=NAME, or add `index` to nvidia-smi's --query-gpu."
        )
