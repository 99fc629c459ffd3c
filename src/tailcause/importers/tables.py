"""Says which layout a table has, by its headings and then by its first rows."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from tailcause.importers import cells, dates, durations, gpu_columns, meanings, refusals
from tailcause.importers.known import LAYOUTS
from tailcause.importers.known.training import ANY_TABLE
from tailcause.importers.layout import HOME_MADE, Layout, Opened
from tailcause.importers.roles import ROLES, has_times, split_unit
from tailcause.importers.sheet import Sheet, find
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.units import some

_MIN_GROWING_ROWS, _MAX_SHOWN, _UNIX_TIME = 20, 25, 1e9
_TIME = re.compile(r"time(?!step)|latency|took|dur|elapsed|cost|sec|(^|_)(ms|s|us|ns)($|_)")


def layout_of(names: Collection[str], hints: Hints, *, is_lenient: bool = True) -> Layout | None:
    if known := next((one for one in LAYOUTS if not one.rows and one.fits(names)), None):
        return known
    roles = HOME_MADE.assign(names, hints.columns)
    # A benchmark's `duration` is that of its whole run.
    is_total = split_unit(roles.get("duration", ""))[0] in ("duration", "elapsed")
    if is_total and "duration" not in hints.columns and refusals.are_statistics(names):
        del roles["duration"]
    if "queued_ts" in names or has_times(roles) or (is_lenient and "duration" in roles):
        return HOME_MADE
    return ANY_TABLE if meanings.may_fit(names, hints.columns) else None


def opened(sheets: Iterator[Sheet], hints: Hints, layout: Layout | None = None) -> Opened:
    """`layout` is what the headings say, if the caller has asked."""
    first = next(sheets)
    if not (layout := layout or layout_of(first.columns, hints)):
        raise refusal(first, hints)
    if layout in (HOME_MADE, ANY_TABLE) and len(first):
        meant = meanings.assign(first, hints.columns)
        is_counted = "step" in meant or hints.columns.keys() & {"elapsed", "rate"}
        if layout is ANY_TABLE and not (is_counted and meant.keys() & meanings.TIMING):
            if is_counted and (name := find(first.columns, ["timestamp", "ts", "date"])):
                problem = f"{dates.NO_UNIX_TIME} --column elapsed={name}"
                first.refuse(np.ones(1, bool), name, problem)
            raise refusal(first, hints)
        layout = ANY_TABLE if layout is ANY_TABLE or _has_steps(first, meant, hints) else layout
    return Opened(layout, chain([first], sheets))


def _has_steps(sheet: Sheet, meant: dict[str, str], hints: Hints) -> bool:
    """Whether a table with durations says more than that each row took so long."""
    roles = HOME_MADE.assign(sheet.columns, hints.columns)
    if any(hints.columns.get(role) for role in ("elapsed", "rate", "interval")):
        return True
    if (name := roles.get("duration", "")) == meant.get("elapsed"):
        if "step" not in meant and len(sheet) > _MIN_GROWING_ROWS:
            raise InputError(
                f"{sheet.path}: {name} only grows; add --column elapsed={name} if it is a running "
                f"total, or --column duration={name} if it is each row's own time."
            )
        return "step" in meant
    if "step" not in meant or roles.keys() - {"end", "duration", "step"}:
        return False
    strides = np.diff(cells.numbers(sheet, meant["step"]))
    is_mean = name == meant.get("duration") and 2 * np.count_nonzero(strides > 1) > len(strides)
    return bool(is_mean) or "data_time" in meant


def refusal(sheet: Sheet, hints: Hints) -> InputError:
    """For a table of no known layout."""
    path, names = sheet.path, list(filter(None, sheet.columns))
    if gpu_columns.are_known(names, hints.columns, least=2):
        return refusals.IsGpuLog(path)
    if refusals.are_statistics(names):
        return InputError(
            f"{path} has means or percentiles, not the time of each step or request; have the "
            "tool save a row for each, or start the job or server with `tailcause run -- COMMAND`."
        )
    if any("loss" in name for name in names) and not any(map(_TIME.search, names)):
        return refusals.only_losses(path)
    sheet.require({role: name for role, name in hints.columns.items() if role in ROLES})
    of_gpus = " For GPU readings, add one such as --column gpu_util=NAME."
    return InputError(
        f"{path} has {some([name[:40] for name in names], _MAX_SHOWN)}, and none of those is known "
        f"to time a step or request. Add {options_for_times(sheet) or '--column duration=NAME'}, "
        "and if it has timestamps, --column start=NAME or --column end=NAME. "
        f"If none does, {refusals.RUN}." + of_gpus * any("gpu" in name for name in names)
    )


def options_for_times(sheet: Sheet) -> str:
    """Those that name each column that may time the rows, with the role that fits its values."""
    found = []
    for name in (name for name in sheet.columns if name != "time_of_day"):
        own = sheet.without(cells.are_missing(sheet[name]))
        with suppress(InputError):
            values, units = durations.amounts(own, name)
            if len(own) and (units is not None or (_TIME.search(name) and values[0] < _UNIX_TIME)):
                role = "elapsed" if meanings.is_running_total(values) else "duration"
                found.append(f"--column {role}={name}")
    return " or ".join(found[:6])
