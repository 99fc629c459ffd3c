"""Which of a GPU log's columns holds which signal, and what values each can have."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.roles import GPU_ROLES
from tailcause.importers.sheet import Sheet, find
from tailcause.model.signals import Signal
from tailcause.model.tables import Floats


class Kind(NamedTuple):
    """`worth` is that of one `unit`, in the signal's own."""

    role: str
    unit: str
    most: float
    worth: float = 1


SIGNALS = {
    Signal.GPU_POWER: Kind("gpu_power", "W", 10_000),
    Signal.GPU_POWER_LIMIT: Kind("gpu_power_limit", "W", 10_000),
    Signal.GPU_SM_CLOCK: Kind("gpu_clock", "MHz", 10_000),
    Signal.GPU_MEMORY_CLOCK: Kind("gpu_memory_clock", "MHz", 50_000),
    Signal.GPU_UTIL: Kind("gpu_util", "%", 100),
    Signal.GPU_MEMORY_UTIL: Kind("gpu_memory_util", "%", 100),
    Signal.GPU_MEMORY_USED: Kind("gpu_memory", "MiB", 4e6, 2**20),
    Signal.GPU_TEMPERATURE: Kind("gpu_temperature", "C", 150),
    Signal.PCIE_GENERATION: Kind("pcie_generation", "", 16),
    Signal.PCIE_WIDTH: Kind("pcie_width", "", 64),
    Signal.PCIE_RX: Kind("pcie_rx", "MB/s", 1e7, 1e6),
    Signal.PCIE_TX: Kind("pcie_tx", "MB/s", 1e7, 1e6),
}
_REASON_BITS = {
    "gpu_idle": 0x1,
    "hw_slowdown": 0x8,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    **dict.fromkeys(("sw_power_cap", "pviol"), 0x4),
    **dict.fromkeys(("sw_thermal_slowdown", "tviol"), 0x20),
}
# Best first. A signal's may end in its unit.
_HEADINGS = {
    "gpu_time": "timestamp time ts date_time unix_time epoch time_s timestamp_s timestamp_ms "
    "timestamp_utc time_utc",
    "gpu_index": "uuid gpu_uuid index gpu gpu_index gpu_id gpu_idx pci_bus_id gpu_bus_id serial "
    "idx device",
    "gpu_throttle": "active throttle throttle_reasons throttle_reason throttle_mask reasons",
    "each_reason": " ".join(_REASON_BITS),
    "gpu_power": "power_draw power_draw_instant power_draw_average pwr power gpu_power power_usage",
    "gpu_power_limit": "enforced_power_limit power_limit",
    "gpu_clock": "clocks_current_sm clocks_sm clocks_current_graphics clocks_gr pclk sm_clock "
    "sm_clk clock_sm sm_mhz gpu_clock graphics_clock clock_mhz",
    "gpu_memory_clock": "clocks_current_memory clocks_mem mclk mem_clock memory_clock mem_mhz",
    "gpu_util": "utilization_gpu sm util gpu_util util_gpu utilization gpu_utilization sm_util "
    "gpu_pct gpu_usage gpu_load",
    "gpu_memory_util": "utilization_memory mem mem_util util_mem memory_util",
    "gpu_memory": "memory_used fb mem_used_mib mem_used_mb memory_used_mb mem_mib mem_mb "
    "memory_mib",
    "gpu_temperature": "temperature_gpu gtemp temp temperature gpu_temp gpu_temperature temp_gpu",
    "pcie_generation": "pcie_link_gen_gpucurrent pcie_link_gen_current",
    "pcie_width": "pcie_link_width_current",
    "pcie_rx": "rxpci",
    "pcie_tx": "txpci",
}
_ENDINGS = {"%": "pct percent perc", "W": "w watts", "C": "c celsius", "MHz": "mhz", "MiB": "mib"}
_CELL_UNITS = {"W": "power.draw", "MHz": "clocks.sm", "MiB": "memory.used", "%": "utilization.gpu"}


def _spelled(name: str) -> str:
    return re.sub(r"^clocks(throttle|event)reasons", "", name.replace("_", ""))


def assign(names: Collection[str], chosen: Mapping[str, str]) -> dict[str, list[str]]:
    """The columns of each role, best first."""
    named = {role: find(names, [name]) for role, name in chosen.items() if name}
    free = {_spelled(name): name for name in reversed(list(names)) if name not in named.values()}
    endings, found = {x.role: _ENDINGS.get(x.unit, "").split() for x in SIGNALS.values()}, {}
    for role, headings in _HEADINGS.items():
        wanted = (
            _spelled(x) + end for x in headings.split() for end in ["", *endings.get(role, ())]
        )
        is_chosen = role in chosen or (role == "each_reason" and "gpu_throttle" in chosen)
        if columns := list(filter(None, [named.get(role)] if is_chosen else map(free.get, wanted))):
            found[role] = columns
    return found


def are_known(names: Collection[str], chosen: Mapping[str, str], least: int) -> bool:
    found = assign(names, chosen)
    return len(found) >= least and not found.keys() <= {"gpu_time", "gpu_index"}


def readings(sheet: Sheet, name: str, kind: Kind) -> Floats:
    if not cells.is_number(column := cells.typed(sheet[name])):
        texts, places = cells.distinct(column)
        column = pc.replace_substring_regex(texts, rf"(?i)^\[.*|\s*°?{kind.unit}$", "").take(places)
    values = cells.numbers(sheet, name, column)
    problem = f"which no GPU reports in {kind.unit or 'that column'}; delete the row"
    if kind.role in GPU_ROLES:
        problem += f", or if this is the wrong column, add --column {kind.role}=NAME"
    sheet.refuse((values > kind.most) | (values < (-60 if kind.unit == "C" else 0)), name, problem)
    return values * kind.worth


def reasons(sheet: Sheet, columns: dict[str, list[str]]) -> Floats | None:
    """NVML's mask, from its own column or from one for each reason."""
    for name in columns.get("gpu_throttle", ())[:1]:
        masks = cells.mapped(sheet[name], _mask, float)
        problem = "which is not a mask such as 0x20; to ignore it, add --column gpu_throttle="
        sheet.refuse(masks < 0, name, problem)
        return masks
    bits = {_spelled(name): bit for name, bit in _REASON_BITS.items()}
    mask, is_seen = np.zeros(len(sheet), np.int64), np.zeros(len(sheet), bool)
    for name in columns.get("each_reason", ()):
        is_seen |= ~cells.are_missing(sheet[name])
        mask |= cells.matches(sheet[name], r"(active|[1-9]\d*)$") * bits[_spelled(name)]
    return np.where(is_seen, mask, np.nan) if is_seen.any() else None


def _mask(cell: str) -> float:
    """Negative if it is none."""
    if re.fullmatch(r"(0x)?[0-9a-f]{1,16}", cell := cell.lower()):
        return int(cell, 16 if re.search("[a-fx]|^0", cell) else 10) & 0xFFFF
    return np.nan if re.match(rf"\[|{cells.MISSING}", cell) else -1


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
