"""Which of a training log's columns counts the steps and which time them, by heading and value."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import numpy as np

from tailcause.importers import cells, dates, durations
from tailcause.importers.roles import UNIT_WORDS, split_unit
from tailcause.importers.sheet import Sheet, find
from tailcause.model.errors import InputError
from tailcause.model.tables import Floats

_OWN, _STEP = "(train(ing|er)?_|perf_|timing_|time_)?", "(step|it|iter|iteration|batch|update)"
_TOTALS = "(total_)?(elapsed|wall|run|train|training|cumulative)_?(time)?|time_elapsed|total_time"
# The headings of each role, best first and less a unit. `time` may be any of the three above it.
_HEADINGS = {
    "step": (
        rf"{_OWN}global_?(step|iter)|current_steps|num_updates",
        rf"{_OWN}(iter|iteration)(_train|_num)?",
        rf"{_OWN}step(_num|_number|_id|_idx)?",
        "batch_idx|batch|progress",
        rf"{_OWN}epoch(_train)?",
    ),
    "epoch": (rf"{_OWN}epoch(_train)?",),
    "end": ("timestamp|wall_?time|date_?time|asctime|created_at|end|end_time", "time|ts|date"),
    "data_time": (rf"{_OWN}data_?(load(ing|er)?_)?(time|t)|data|reader_cost|data_loading",),
    "duration": (
        rf"{_OWN}({_STEP}_?(time|duration|cost|t)|time_(per_)?{_STEP}|dt)",
        rf"{_OWN}(ms|s|secs?|seconds)_(per_)?{_STEP}",
    ),
    "rate": (rf"{_OWN}(global_)?{_STEP}(e?s)?_(per_)?(s|sec|second)|ups",),
    "elapsed": (rf"{_OWN}({_TOTALS}|time|t|relative_time|seconds|time_of_day|epoch_time)",),
    "interval": (),
    "time": ("time|took|seconds|elapsed|elapsed_time|duration|epoch_time|epoch_duration",),
}
STATED = ("duration", "interval", "rate", "elapsed")
TIMING = (*STATED, "time", "end")
_ASIDE = re.compile(r"of|begins|aside|rank|mode|split|phase|is_sample|follows|\w*loss\w*")


def is_wanted(name: str) -> bool:
    return bool(_ASIDE.fullmatch(name) or any(any(_named([name], role)) for role in _HEADINGS))


def may_fit(names: Collection[str], chosen: Mapping[str, str]) -> bool:
    """Whether the headings alone promise steps and their times."""
    found = {x for x in _HEADINGS if any(_named(names, x)) or find(names, [chosen.get(x) or "?"])}
    is_counted = "step" in found or not chosen.keys().isdisjoint(("elapsed", "rate"))
    return is_counted and not found.isdisjoint(TIMING)


def unit_of(name: str) -> str | None:
    """As in `step_time_ms`, or `sec_per_step`."""
    prefix = re.search(rf"(?:^|_)(ms|s|secs?|seconds)_(per_)?{_STEP}$", name)
    return UNIT_WORDS[prefix[1]] if prefix else split_unit(name)[1]


def assign(sheet: Sheet, chosen: Mapping[str, str]) -> dict[str, str]:
    """What the user chose comes first. An empty choice leaves its role with no column."""
    named = {
        role: find(sheet.columns, [x]) for role, x in chosen.items() if role in _HEADINGS and x
    }
    roles = {role: name for role, name in named.items() if name}
    settled = {*chosen, *((*STATED, "time") if roles.keys() & STATED else ())}
    for role in (role for role in _HEADINGS if role not in settled):
        # Beside epochs, a step's time is only a mean.
        if role in ("duration", "rate", "data_time") and "epoch" in roles.get("step", ""):
            continue
        free = [name for name in _named(sheet.columns, role) if name not in roles.values()]
        counts = {x: _count(sheet, x) for x in free}
        # The odd line of a text, or a closing summary, may have any word.
        most = _count(sheet, roles["step"]) if "step" in roles else max(counts.values(), default=0)
        for name in (x for x in free if counts[x] >= max(most / 5, min(len(sheet), 2), 1)):
            with suppress(InputError):
                if _fits(sheet.without(cells.are_missing(sheet[name])), role, name, roles):
                    roles[role] = name
                    break
    return roles


def _count(sheet: Sheet, name: str) -> int:
    return int(np.count_nonzero(~cells.are_missing(sheet[name])))


def _named(names: Collection[str], role: str) -> Iterator[str]:
    for pattern in map(re.compile, _HEADINGS[role]):
        yield from (x for x in names if pattern.fullmatch(x) or pattern.fullmatch(split_unit(x)[0]))


def _fits(sheet: Sheet, role: str, name: str, roles: dict[str, str]) -> bool:
    if role == "end":
        is_date = dates.are_dates(sheet, name)
        return (
            bool(re.search(r"\d{4}", sheet.cell(name, 0)))
            if is_date
            else dates.is_unix(sheet, name)
        )
    values, units = durations.amounts(sheet, name)
    if role == "step":
        is_size = name == "batch" and not any(re.search("loss|epoch", x) for x in sheet.columns)
        is_count = units is None and unit_of(name) is None and not (values % 1).any()
        rises, falls = _rises_and_falls(values)
        return is_count and not is_size and (rises > 2 * falls or len(sheet) == 1)
    if role == "elapsed" and not (name == "time" and "data_time" in roles):
        return is_running_total(values) or name == "time_of_day"
    return role != "elapsed"


def is_running_total(values: Floats) -> bool:
    """It falls only at a restart, and what only creeps up does not double."""
    rises, falls = _rises_and_falls(values)
    is_clear = rises > max(len(values) / 2, 10) or np.nanmax(values) > 2 * values[0]
    return bool(rises >= max(3, 6 * falls) and is_clear)


def _rises_and_falls(values: Floats) -> tuple[int, int]:
    changes = np.diff(values)
    return int(np.count_nonzero(changes > 0)), int(np.count_nonzero(changes < 0))
