"""Which of a GPU log's columns holds which signal, and what values each can have."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.sheet import Sheet, find
from tailcause.model.signals import Signal
from tailcause.model.tables import Floats


class Kind(NamedTuple):
    """`headings` are best first, and may end in the unit. `worth` is that of one of it."""

    role: str
    headings: str
    unit: str
    most: float
    worth: float = 1


SIGNALS = {
    Signal.GPU_POWER: Kind(
        "gpu_power",
        "power_draw power_draw_instant power_draw_average pwr power gpu_power power_usage",
        "W",
        10_000,
    ),
    Signal.GPU_POWER_LIMIT: Kind(
        "gpu_power_limit", "enforced_power_limit power_limit", "W", 10_000
    ),
    Signal.GPU_SM_CLOCK: Kind(
        "gpu_clock",
        "clocks_current_sm clocks_sm clocks_current_graphics clocks_gr pclk sm_clock sm_clk "
        "clock_sm sm_mhz gpu_clock graphics_clock clock_mhz",
        "MHz",
        10_000,
    ),
    Signal.GPU_MEMORY_CLOCK: Kind(
        "gpu_memory_clock",
        "clocks_current_memory clocks_mem mclk mem_clock memory_clock mem_mhz",
        "MHz",
        50_000,
    ),
    Signal.GPU_UTIL: Kind(
        "gpu_util",
        "utilization_gpu sm util gpu_util util_gpu utilization gpu_utilization sm_util gpu_pct",
        "%",
        100,
    ),
    Signal.GPU_MEMORY_UTIL: Kind(
        "gpu_memory_util", "utilization_memory mem mem_util util_mem memory_util", "%", 100
    ),
    Signal.GPU_MEMORY_USED: Kind(
        "gpu_memory",
        "memory_used fb mem_used_mib mem_used_mb memory_used_mb mem_mib mem_mb memory_mib",
        "MiB",
        4e6,
        2**20,
    ),
    Signal.GPU_TEMPERATURE: Kind(
        "gpu_temperature",
        "temperature_gpu gtemp temp temperature gpu_temp gpu_temperature temp_gpu",
        "C",
        150,
    ),
    Signal.PCIE_GENERATION: Kind("", "pcie_link_gen_gpucurrent pcie_link_gen_current", "", 16),
    Signal.PCIE_WIDTH: Kind("", "pcie_link_width_current", "", 64),
    Signal.PCIE_RX: Kind("", "rxpci", "MB/s", 1e7, 1e6),
    Signal.PCIE_TX: Kind("", "txpci", "MB/s", 1e7, 1e6),
}
_OTHERS = {
    "gpu_time": "timestamp time ts datetime date_time unix_time epoch time_s timestamp_s "
    "timestamp_ms timestamp_utc time_utc",
    "gpu_index": "uuid gpu_uuid index gpu gpu_index gpu_id gpu_idx pci_bus_id gpu_bus_id serial "
    "idx device",
    "gpu_throttle": "active throttle throttle_reasons throttle_reason throttle_mask reasons",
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
_ENDINGS = {"%": ("pct", "percent", "perc"), "W": ("w", "watts"), "C": ("c", "celsius")}
_CELL_UNITS = {"W": "power.draw", "MHz": "clocks.sm", "MiB": "memory.used", "%": "utilization.gpu"}


def plain(name: str) -> str:
    return re.sub(r"^clocks_?(throttle|event)_?reasons_", "", name)


def assign(names: Collection[str], chosen: Mapping[str, str]) -> dict[Signal | str, list[str]]:
    """The columns of each signal or other role, best first."""
    taken = {find(names, [plain(name), name]) for name in chosen.values() if name}
    free = [name for name in names if name not in taken]
    wanted: dict[Signal | str, tuple[str, list[str]]] = {
        x: (x, _OTHERS[x].split()) for x in _OTHERS
    }
    for signal, kind in SIGNALS.items():
        endings = ("", *_ENDINGS.get(kind.unit, [kind.unit]))
        wanted[signal] = kind.role, [f"{x} {end}" for x in kind.headings.split() for end in endings]
    wanted["reasons"] = "gpu_throttle", [] if "gpu_throttle" in chosen else list(_REASON_BITS)
    spelled, found = {name.replace("_", ""): name for name in reversed(free)}, {}
    for key, (role, headings) in wanted.items():
        if role in chosen and key != "reasons":
            own = [find(names, [plain(chosen[role]), chosen[role]])]
        else:
            own = [spelled.get(re.sub("[ _]", "", name.lower())) for name in headings]
        if columns := list(filter(None, own)):
            found[key] = columns
    return found


def are_known(names: Collection[str], chosen: Mapping[str, str], least: int) -> bool:
    found = assign(list(map(plain, names)), chosen)
    return len(found) >= least and not found.keys() <= {"gpu_time", "gpu_index"}


def readings(sheet: Sheet, name: str, kind: Kind) -> Floats:
    column = sheet[name]
    if cells.is_text(column := cells.typed(column)):
        texts, places = cells.distinct(column)
        texts = pc.replace_substring_regex(texts, rf"(?i)^\[.*|\s*°?{kind.unit}$", "")
        if (column := cells.cast(pc.if_else(cells.are_missing(texts), None, texts), "f8")) is None:
            column = texts
        column = column.take(places)
    values = cells.numbers(sheet, name, column)
    if (is_wrong := (values > kind.most) | (values < (-60 if kind.unit == "C" else 0))).any():
        row = int(is_wrong.argmax())
        fix = f"if it holds something else, name the right column with --column {kind.role}=NAME"
        fix = f"{fix}, or else remove the line" if kind.role else "remove the line"
        raise sheet.error(
            row,
            f"{name} is {sheet.cell(name, row)!r}, which no GPU reports in {kind.unit or 'it'}; "
            f"{fix}.",
        )
    return values * kind.worth


def reasons(sheet: Sheet, columns: dict[Signal | str, list[str]]) -> Floats | None:
    for name in columns.get("gpu_throttle", ())[:1]:
        texts, places = cells.distinct(sheet[name])
        masks = np.full(len(texts), np.nan)
        for at, cell in enumerate(text.lower() for text in texts.to_pylist()):
            if re.fullmatch(r"(0x)?[0-9a-f]{1,16}", cell):
                is_hex = re.search("[a-fx]|^0", cell)
                masks[at] = int(cell, 16 if is_hex else 10) & 0xFFFF
            elif cell not in cells.MISSING and not cell.startswith("["):
                raise sheet.error(
                    int(np.argmax(places == at)),
                    f"the throttle reasons in {name} are {cell[:40]!r}; make them hex, or leave "
                    "them out with --column gpu_throttle=.",
                )
        return np.asarray(masks[places])
    mask, is_seen = np.zeros(len(sheet), np.int64), np.zeros(len(sheet), bool)
    for name in columns.get("reasons", ()):
        is_seen |= ~cells.are_missing(sheet[name])
        is_set = cells.mapped(sheet[name], lambda x: bool(re.fullmatch(r"(?i)active|[1-9]\d*", x)))
        mask |= is_set * _REASON_BITS[find(_REASON_BITS, [name]) or name]
    return np.where(is_seen, mask, np.nan) if is_seen.any() else None


def likely_header(row: list[str]) -> str | None:
    """For a row of `--format=csv,noheader`, if the units in its cells tell."""
    found: list[str] = []
    for place, cell in enumerate((cell.strip() for cell in row), 1):
        name = _CELL_UNITS.get(cell.rpartition(" ")[2])
        if re.match(r"\d{4}/\d\d/\d\d ", cell):
            name = "timestamp"
        elif cell.startswith("0x"):
            name = "clocks_throttle_reasons.active"
        elif cell.isdecimal() and len(cell) < 4:
            name = "temperature.gpu" if int(cell) > 15 else "index"
        found.append(name if name and name not in found else f"column{place}")
    return ",".join(found) if set(found) & set(_CELL_UNITS.values()) else None
