"""Reads what `nvidia-smi --query-gpu` or `nvidia-smi dmon` printed."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tailcause.model.errors import InputError
from tailcause.model.signals import THROTTLE_REASONS, Signal
from tailcause.model.tables import SECOND, Floats, Ints
from tailcause.model.units import counted
from tailcause.sources.files import dmon
from tailcause.sources.files import sheet as sheets
from tailcause.sources.files.latency import drop_incomplete
from tailcause.sources.files.sheet import Sheet
from tailcause.sources.files.values import Hints, numbers, unix_ns

# Each signal's headings, best first, and what one of their units is worth.
_SIGNALS = {
    Signal.GPU_POWER: ("power_draw power_draw_instant power_draw_average pwr", 1),
    Signal.GPU_POWER_LIMIT: ("enforced_power_limit power_limit", 1),
    Signal.GPU_SM_CLOCK: ("clocks_current_sm clocks_sm clocks_current_graphics clocks_gr pclk", 1),
    Signal.GPU_MEMORY_CLOCK: ("clocks_current_memory clocks_mem mclk", 1),
    Signal.GPU_UTIL: ("utilization_gpu sm", 1),
    Signal.GPU_MEMORY_UTIL: ("utilization_memory mem", 1),
    Signal.GPU_MEMORY_USED: ("memory_used fb", 2**20),
    Signal.GPU_TEMPERATURE: ("temperature_gpu gtemp temp", 1),
    Signal.PCIE_GENERATION: ("pcie_link_gen_gpucurrent pcie_link_gen_current", 1),
    Signal.PCIE_WIDTH: ("pcie_link_width_current", 1),
    Signal.PCIE_RX: ("rxpci", 1e6),
    Signal.PCIE_TX: ("txpci", 1e6),
}
_REASON_BITS = {
    "gpu_idle": 0x1,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "pviol": 0x4,
    "tviol": 0x20,
}
_OVERVIEW = {
    Signal.GPU_POWER: "W",
    Signal.GPU_SM_CLOCK: "MHz",
    Signal.GPU_UTIL: "% busy",
    Signal.GPU_TEMPERATURE: "C",
}
_IDS = ("uuid", "gpu_uuid", "index", "gpu", "pci_bus_id", "gpu_bus_id", "serial")
_UNIT = re.compile(r"\s*(W|MHz|MiB|%|C)$")
_MAX_GPUS = 256


@dataclass(frozen=True)
class GpuLog:
    """Values are by row, NaN where missing. `no_times` says why `wall_ns` is None."""

    path: Path
    gpus: dict[str, Ints]
    values: dict[Signal, Floats]
    wall_ns: Ints | None
    no_times: str
    remarks: list[str]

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
            + ", ".join([*self._ranges(rows), self._reasons(rows)])
            + "."
            for gpu, rows in self.gpus.items()
        ]

    def _ranges(self, rows: Ints) -> list[str]:
        found = []
        for signal, unit in _OVERVIEW.items():
            values = self.values.get(signal, np.full(rows.max() + 1, np.nan))[rows]
            if len(seen := values[np.isfinite(values)]):
                edges = dict.fromkeys(f"{edge:g}" for edge in (seen.min(), seen.max()))
                found.append(f"{' to '.join(edges)} {unit}".replace(" %", "%"))
            elif signal == Signal.GPU_UTIL and signal in self.values:
                found.append("utilisation not reported")
        return found

    def _reasons(self, rows: Ints) -> str:
        logged = self.values.get(Signal.GPU_REASONS, np.full(rows.max() + 1, np.nan))[rows]
        if not len(masks := logged[np.isfinite(logged)].astype(np.int64)):
            return "throttle reasons not logged"
        found = [
            f"throttled for {reason} in {(masks & bits > 0).mean():.0%} of them"
            for reason, bits in THROTTLE_REASONS.items()
            if (masks & bits).any()
        ]
        return ", ".join(found) or "no throttle reason" + " (idle is none)" * bool(
            (masks & 1).any()
        )


def _plain(name: str) -> str:
    name = re.sub(r"_(w|mhz|mi_?b|us|c)$", "", name)
    return re.sub(r"^clocks_(throttle|event)_reasons_", "", name)


def _is_header(names: list[str]) -> bool:
    known = {name for headings, _ in _SIGNALS.values() for name in headings.split()}
    return not {"active", *known, *_REASON_BITS}.isdisjoint(map(_plain, names))


def read(path: Path, hints: Hints) -> GpuLog:
    data = sheets.read_bytes(path)
    sheet = dmon.read(path, data, hints) or sheets.parse(path, data, _is_header)
    if not _is_header(list(sheet.columns)):
        raise InputError(
            f"{path} has no nvidia-smi headings; log with --query-gpu=timestamp,index,"
            "utilization.gpu,clocks.sm,clocks_throttle_reasons.active --format=csv."
        )
    sheet.columns = {_plain(name): cells for name, cells in reversed(sheet.columns.items())}
    # A number that was cut short still reads as one.
    if sheet.last_line_is_open and len(sheet.lines) > 1 and _last_cell_is_odd(sheet):
        sheet.drop_last_line()
    drop_incomplete(sheet, ["timestamp"] * ("timestamp" in sheet.columns))
    for name, cells in sheet.columns.items():
        sheet.columns[name] = ["" if cell[:1] == "[" else _UNIT.sub("", cell) for cell in cells]
    values = {}
    for signal, (headings, unit) in _SIGNALS.items():
        found = [_readings(sheet, name) for name in headings.split() if name in sheet.columns]
        if found:
            values[signal] = next((v for v in found if np.isfinite(v).any()), found[0]) * unit
    if (reasons := _reasons(sheet)) is not None:
        values[Signal.GPU_REASONS] = reasons
    gpus = _gpus(sheet)
    return GpuLog(path, gpus, values, *_times(sheet, gpus, hints), sheet.remarks)


def _readings(sheet: Sheet, name: str) -> Floats:
    values = numbers(sheet, name)
    if len(absurd := np.flatnonzero(np.abs(values) > 1e18)):
        cell = sheet.columns[name][absurd[0]][:40]
        raise sheet.error(
            int(absurd[0]), f"{name} is {cell!r}, which no GPU reports; remove the line."
        )
    return values


def _last_cell_is_odd(sheet: Sheet) -> bool:
    """Whether the file's very last cell is shorter than any other in its column."""
    *others, last = next(iter(sheet.columns.values()))
    return len(last) < min(map(len, others))


def _reasons(sheet: Sheet) -> Floats | None:
    if "active" in sheet.columns:
        masks = []
        for row, cell in enumerate(sheet.columns["active"]):
            if not re.fullmatch(r"(0x)?[0-9a-f]{1,16}|n/a|", cell.lower()):
                raise sheet.error(row, f"the throttle reasons are {cell[:40]!r}; make them hex.")
            base = 16 if re.search("[a-fx]", cell.lower()) else 10
            masks.append(int(cell, base) & 0xFFFF if cell.lower() not in ("", "n/a") else np.nan)
        return np.array(masks, float)
    mask, is_seen = np.zeros(len(sheet.lines), np.int64), np.zeros(len(sheet.lines), bool)
    for name in _REASON_BITS.keys() & sheet.columns.keys():
        cells = [cell.lower() for cell in sheet.columns[name]]
        is_seen |= [cell not in ("", "-", "n/a") for cell in cells]
        is_set = [cell == "active" or bool(re.fullmatch(r"[1-9]\d*", cell)) for cell in cells]
        mask |= np.array(is_set) * _REASON_BITS[name]
    return np.where(is_seen, mask, np.nan) if is_seen.any() else None


def _gpus(sheet: Sheet) -> dict[str, Ints]:
    column = next((name for name in _IDS if any(sheet.columns.get(name, ()))), None)
    cells = sheet.columns[column] if column else ["0"] * len(sheet.lines)
    ids, positions = np.unique(cells, return_inverse=True)
    if len(ids) > _MAX_GPUS:
        raise InputError(f"{sheet.path} names {len(ids):,} GPUs; give one host's log at a time.")
    names = [text if text.startswith(("GPU-", "MIG-")) else f"GPU {text}" for text in ids.tolist()]
    return {name: np.flatnonzero(positions == number) for number, name in enumerate(names)}


def _times(sheet: Sheet, gpus: dict[str, Ints], hints: Hints) -> tuple[Ints | None, str]:
    problem = "it has no timestamps"
    if "timestamp" in sheet.columns:
        wall_ns = unix_ns(sheet, "timestamp", hints)
        if np.ptp(wall_ns) or len(wall_ns) == len(gpus):
            _check_one_gpu(sheet, wall_ns)
            return wall_ns, ""
        problem = f"its {len(wall_ns):,} rows have one and the same timestamp"
    if hints.start_ns is None or hints.gpu_interval_s is None:
        return None, f"{problem}; give --start-time and --gpu-interval, or log them next time"
    wall_ns = np.zeros(len(sheet.lines), np.int64)
    for rows in gpus.values():
        wall_ns[rows] = hints.start_ns + np.arange(len(rows)) * int(hints.gpu_interval_s * SECOND)
    return wall_ns, ""


def _check_one_gpu(sheet: Sheet, wall_ns: Ints) -> None:
    """Rows that come in bursts are several GPUs', which must not be read as one's."""
    gaps_ns = np.diff(np.sort(wall_ns))
    is_unnamed = sheet.columns.keys().isdisjoint(_IDS) and len(gaps_ns) > 4
    if is_unnamed and np.quantile(gaps_ns, 0.4) < np.quantile(gaps_ns, 0.9) / 5:
        raise InputError(
            f"{sheet.path} seems to mix several GPUs; add `index` to --query-gpu, or use -i."
        )
