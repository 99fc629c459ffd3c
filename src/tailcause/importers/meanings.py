"""Which of a training log's columns counts the steps and which time them, by heading and value."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import numpy as np

from tailcause.importers import cells, dates, durations
from tailcause.importers.counters import Counter
from tailcause.importers.refusals import RUN
from tailcause.importers.roles import UNIT_WORDS, UNITS_NS, split_unit
from tailcause.importers.sheet import Sheet, find
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Floats

_OWN, _STEP = "(train(ing|er)?_|perf_|timing_|time_)?", "(step|it|iter|iteration|batch|update)"
_TOTALS = "(total_)?(elapsed|wall|run|train|training|cumulative)_?(time)?|time_elapsed|total_time"
# The headings of each role, best first and less a unit. `time` may be any of the three above it.
_HEADINGS = {
    "step": (
        rf"{_OWN}global_?(step|iter)|current_steps|num_updates",
        rf"{_OWN}(iter|iterations?)(_train|_num)?",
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
_MAX_BARE_S = 100  # a step with no unit that is longer may as well be in ms
_IN_SECONDS = ("runtime", "wall")  # as Weights & Biases and fairseq write them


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
        return bool(re.search(r"(?i)\d{4}|\de", sheet.cell(name))) and dates.is_unix(sheet, name)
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


def settled(
    sheet: Sheet, roles: dict[str, str], hints: Hints, unit: str | None
) -> tuple[str, str, str | None]:
    """What times the steps: a role of STATED or "end", its column, and its unit. The dates must be
    Unix nanoseconds by now. What stays ambiguous is an error."""
    if not (role := next((x for x in TIMING if x in roles), None)):
        raise InputError(
            f"{sheet.path} has steps, but no times; log a timestamp with each, or {RUN}."
        )
    name = roles[role]
    if role in ("end", "rate"):
        return role, name, None
    sheet = sheet.without(cells.are_missing(sheet[name])).require_rows("a log of steps")
    (values, own_units), counter = durations.amounts(sheet, name), Counter.of(sheet, roles)
    unit = unit_of(name) or unit
    is_known = unit or own_units is not None
    if "end" in roles and role not in hints.columns and (role == "time" or not is_known):
        # The clock says whether it is one step's time or all since the row before, and its unit.
        apart_ns = np.diff(cells.array(sheet[roles["end"]]), prepend=0)
        is_usual = ~counter.is_first & (apart_ns <= np.quantile(apart_ns, 0.9) + SECOND)
        readings: dict[str | None, Floats] = {x: values * UNITS_NS[x] for x in ("s", "ms")}
        readings = {unit: durations.read_ns(sheet, name, unit)[0]} if is_known else readings
        for kind, counts in (("duration", counter.strides), ("interval", 1)):
            for one, each_ns in readings.items():
                share = (each_ns * counts)[is_usual].sum() / max(apart_ns[is_usual].sum(), 1)
                if role in (kind, "time") and 0.7 < share < 1.3:
                    return kind, name, one
        return "end", roles["end"], None
    has_data_time = "data_time" in roles  # such logs give one step's time, in seconds
    if name in _IN_SECONDS or (has_data_time and np.median(values) < _MAX_BARE_S):
        unit = unit if is_known else "s"
    if role == "time" and counter.usual > 1 and not has_data_time:
        raise InputError(
            f"{sheet.path} has a row for every {counter.usual:g} steps, so {name} is ambiguous; "
            f"add --column duration={name} if it is one step's time, or --column interval={name} "
            f"if it is the time since the row before{'' if is_known else ', and --unit s or ms'}."
        )
    return "duration" if role == "time" else role, name, unit
