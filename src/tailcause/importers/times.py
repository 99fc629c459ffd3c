"""When each row began and how long it took, from any two of a start, an end and a duration."""

from typing import NamedTuple

import numpy as np

from tailcause.importers import cells, dates, durations
from tailcause.importers.layout import HOME_MADE, Layout
from tailcause.importers.roles import EDGES, TIMES, UNITS_NS, split_unit
from tailcause.importers.sheet import Sheet
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Ints

_MIN_DOUBTFUL, _SAMPLE_ROWS = 10, 10_000


class Times(NamedTuple):
    start_ns: Ints | None  # None with only durations
    dur_ns: Ints
    unit: str  # of the column of durations, in words
    is_relative: bool  # the starts count from no known moment


def with_best_two(sheet: Sheet, roles: dict[str, str], hints: Hints) -> dict[str, str]:
    """Two suffice. A duration is exact, but only if its unit is known."""
    if not roles.keys() >= {*TIMES}:
        return roles
    if len(chosen := hints.columns.keys() & TIMES) == 2:
        (spare,) = {*TIMES} - chosen
    elif chosen == {"duration"} or HOME_MADE.unit_of(roles["duration"], hints):
        spare = "end"
    else:
        is_usable = roles["duration"] == "duration" and _are_seconds(sheet, roles, hints)
        spare = "end" if is_usable else "duration"
    return {role: name for role, name in roles.items() if role != spare}


def _are_seconds(sheet: Sheet, roles: dict[str, str], hints: Hints) -> bool:
    """Whether a bare `duration` agrees with the edges, or they cannot tell."""
    is_partial = np.logical_or(*(cells.are_missing(sheet[roles[x]]) for x in EDGES))
    sheet = sheet.without(is_partial | (np.arange(len(sheet)) > _SAMPLE_ROWS))
    try:
        edges = {role: roles[role] for role in EDGES}
        took_s = read(sheet.require_rows(""), HOME_MADE, edges, hints).dur_ns / SECOND
        values, units = durations.amounts(sheet, "duration")
    except InputError:
        return True
    is_coarse = not (took_s % 1).any()
    return units is None and bool(np.mean(np.abs(took_s - values) <= took_s / 2 + is_coarse) > 0.5)


def read(sheet: Sheet, layout: Layout, roles: dict[str, str], hints: Hints) -> Times:
    """No row may lack the first edge that has a role."""
    edge, is_relative = next((x for x in EDGES if x in roles), None), False
    if edge and not dates.is_unix(sheet, roles[edge]):
        # Other origins need the user's word, or a layout's or a heading's for the unit.
        is_relative = bool(hints.start_time or layout.has_own_clock or split_unit(roles[edge])[1])

    def times_ns(rows: Sheet, name: str) -> Ints:
        if not is_relative:
            return dates.unix_ns(rows, name, hints)
        unit_ns = UNITS_NS[layout.unit_of(name, hints) or "s"]
        t_ns = cells.numbers(rows, name).clip(-1e30, 1e30) * unit_ns
        rows.refuse(~(np.abs(t_ns) < 1e18), name, "which is not a time; correct or delete the row")
        return np.asarray(np.rint(t_ns), np.int64)

    t_ns, unit = times_ns(sheet, roles[edge]) if edge else None, ""
    if name := roles.get("duration"):
        given = layout.unit_of(name, hints) or _bare_unit(sheet, name, t_ns, hints)
        found_ns, unit = durations.read_ns(sheet, name, given)
    else:
        found_ns = np.full(len(sheet), np.nan)
    needs_end = np.isnan(found_ns)
    dur_ns = np.rint(np.nan_to_num(found_ns, copy=False), out=found_ns).astype(np.int64)
    del found_ns
    if edge is None or t_ns is None:
        return Times(None, dur_ns, unit, True)
    if edge == "start" and (name := roles.get("end")):
        if (needs_end := needs_end & ~cells.are_missing(sheet[name])).any():
            dur_ns[needs_end] = times_ns(sheet.without(~needs_end), name) - t_ns[needs_end]
        if (is_back := dur_ns < 0).sum() > len(sheet) // 100:
            problem = "so the row ends before it starts; check which columns are its start and end"
            sheet.refuse(is_back, name, f"{problem}, and name them with --column start=NAME")
    # Excel saves 1772445600250 as 1.77245E+12.
    if (
        not is_relative
        and len(t_ns) > 2 * _MIN_DOUBTFUL
        and not any(t_ns[:1000] % (10**4 * SECOND))
    ):
        raise sheet.error(
            0,
            f"{roles[edge]} is rounded to hours, as spreadsheets do to long numbers; use the "
            f"original file, or ignore that column with --column {edge}=",
        )
    t_ns = dates.within_seconds(t_ns) if layout.cuts_seconds else t_ns
    return Times(t_ns if edge == "start" else t_ns - dur_ns, dur_ns, unit, is_relative)


def _bare_unit(sheet: Sheet, name: str, t_ns: Ints | None, hints: Hints) -> str | None:
    """A bare `duration` is seconds, unless the log itself casts doubt on that."""
    values, units = durations.amounts(sheet, name)
    if name != "duration" or units is not None:
        return None
    if not len(values := values[np.isfinite(values)][:_SAMPLE_ROWS]):
        return "s"
    usual_s, is_whole = float(np.median(values)), not (values % 1).any()
    if t_ns is None or len(t_ns) < _MIN_DOUBTFUL:
        is_doubtful = t_ns is None and hints.start_time is None and usual_s >= _MIN_DOUBTFUL
    else:
        period_s = float(np.ptp(t_ns)) / SECOND
        do_overlap = usual_s > max(2 * period_s / len(t_ns), 1)
        is_doubtful = do_overlap and (is_whole or usual_s > max(period_s / 2, _MIN_DOUBTFUL))
    if is_doubtful:
        raise InputError(
            f"{sheet.path}: the column duration has no unit, and its typical value of {usual_s:g} "
            f"looks too large for seconds; {durations.ADD_UNIT}."
        )
    return "s"
