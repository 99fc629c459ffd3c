"""Settles what times a log's steps, and in which unit. What stays ambiguous is an error."""

import numpy as np

from tailcause.importers import cells, dates, durations, meanings
from tailcause.importers.counters import Counter
from tailcause.importers.roles import UNITS_NS
from tailcause.importers.sheet import Sheet
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.tables import SECOND, Floats

_MAX_BARE_S = 100  # a step with no unit that is longer may as well be in ms
_IN_SECONDS = ("runtime", "wall")  # as Weights & Biases and fairseq write them


def settled(sheet: Sheet, roles: dict[str, str], hints: Hints) -> tuple[str, str, str | None]:
    """A role of `meanings.STATED` or "end", its column, and its unit."""
    role = next((x for x in meanings.TIMING if x in roles), None)
    if role is None:
        raise InputError(
            f"{sheet.path} has steps, but no times; log the date in each line, or start the job "
            "with `tailcause run -- COMMAND`, which times each step."
        )
    name = roles[role]
    if role in ("end", "rate"):
        return role, name, None
    sheet = sheet.without(cells.are_missing(sheet[name]))
    (values, own_units), counter = durations.amounts(sheet, name), Counter.of(sheet, roles)
    unit = meanings.unit_of(name) or hints.unit
    is_known = unit or own_units is not None
    if "end" in roles and role not in hints.columns and (role == "time" or not is_known):
        # The clock says whether it is one step's time or all since the row before, and its unit.
        apart_ns = np.diff(dates.unix_ns(sheet, roles["end"], hints), prepend=0)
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
    if not is_known and (
        name in _IN_SECONDS or (has_data_time and np.median(values) < _MAX_BARE_S)
    ):
        unit = "s"
    if role == "time" and counter.usual > 1 and not has_data_time:
        raise InputError(
            f"{sheet.path} has a row for every {counter.usual:g} steps; give --column "
            f"duration={name} if that is one step's time, or --column interval={name} if it is "
            f"the time since the row before{'' if is_known else ', and --unit s or ms'}."
        )
    return "duration" if role == "time" else role, name, unit
