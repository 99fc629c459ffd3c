"""Turns one sheet's rows into the columns of spans."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailcause.importers import cells, dates, durations
from tailcause.importers.layout import HOME_MADE, Layout
from tailcause.importers.roles import TIMES, UNITS_NS, split_unit
from tailcause.importers.sheet import Column, Sheet
from tailcause.importers.statuses import Statuses
from tailcause.importers.values import Hints
from tailcause.model import routes
from tailcause.model.errors import InputError
from tailcause.model.tables import ID_BYTES, SECOND, Floats, Ints, Mask, Outcome

NO_TIME = "with no time"
_FALSE = re.compile(r"(false|f|no|n|0(\.0*)?|falsch|faux|falso|fail.*|error)$", re.IGNORECASE)
# A fraction under the heading `error` is a measurement.
_NO_ERROR = re.compile(r"(false|no|ok|success|nil|<nil>|\[\]|0|-?\d*[.,]\d+(e.*)?)$", re.IGNORECASE)
_MAX_PID, _MIN_DOUBTFUL = 2**22, 10


@dataclass
class SheetSpans:
    """`columns` are those of SPANS, or `dur_ns` where there are no dates, and some extra ones."""

    sheet: Sheet
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    unit: str = ""
    is_relative: bool = False


def read(
    sheet: Sheet, layout: Layout, roles: dict[str, str], hints: Hints, statuses: Statuses
) -> SheetSpans:
    sheet = sheet.with_columns(
        **{roles[x]: cells.typed(sheet[roles[x]]) for x in TIMES if x in roles}
    )
    failed = _failed(sheet, layout, roles, statuses)
    has = {x: ~cells.are_missing(sheet[roles[x]]) for x in TIMES if x in roles}
    anchor = next((x for x in ("start", "end") if x in has), None)
    # A failure need not say how long it took.
    is_timed = np.logical_or.reduce([failed > 0, *(has[x] for x in has if x != anchor)])
    is_timed &= has[anchor] if anchor else True
    part = SheetSpans(sheet := sheet.without(~is_timed, NO_TIME, is_loss=True))
    if not len(sheet):
        return part
    if not is_timed.all():
        failed, has = failed[is_timed], {role: one[is_timed] for role, one in has.items()}
    columns = part.columns
    dur_ns = _with_times(part, layout, roles, hints, has)
    if {"status", "success", "error"} & roles.keys():
        columns["failed"] = failed
    part.names, columns["name"] = _names(sheet, roles)
    if size := roles.get("size"):
        columns["size"] = cells.numbers(sheet, size)
    for role in roles.keys() & {"pid", "tid", "tokens"}:
        columns[role] = _whole_numbers(sheet, roles[role])
    for role in roles.keys() & {"queue", "first_token"}:
        found_ns = durations.read_ns(sheet, roles[role], layout.unit_of(roles[role], hints))[0]
        columns[f"{role}_ns"] = np.minimum(np.nan_to_num(found_ns), dur_ns).astype(np.int64)
    if "first_token" in roles:
        columns["first_token_ns"] *= failed == 0
        if "gaps" in roles:
            gaps = _longest_gaps(sheet, roles["gaps"], layout.unit_of(roles["gaps"], hints))
            columns |= {key: np.minimum(ns, dur_ns).astype(np.int64) for key, ns in gaps.items()}
    if "step" in roles and pa.types.is_integer((step := cells.typed(sheet[roles["step"]])).type):
        columns["step"] = cells.array(step.fill_null(-1)).clip(-1, 2**53) + 1
    if "id" in roles and hints.wants_ids:
        columns["id"] = cells.padded_bytes(sheet[roles["id"]], ID_BYTES)
    return part


def _with_times(
    part: SheetSpans, layout: Layout, roles: dict[str, str], hints: Hints, has: dict[str, Mask]
) -> Ints:
    """Sets the edges, and gives the durations."""
    sheet, edges = part.sheet, [x for x in ("start", "end") if x in roles]
    if edges and not dates.is_unix(sheet, name := roles[edges[0]]):
        # Other origins need the user's word, or a layout's or a heading's for the unit.
        is_told = hints.start_time is not None or layout.has_own_clock
        part.is_relative = bool(is_told or split_unit(name)[1])

    def times_ns(rows: Sheet, name: str) -> Ints:
        if not part.is_relative:
            return dates.unix_ns(rows, name, hints)
        unit = layout.unit_of(name, hints) or "s"
        values_ns = cells.numbers(rows, name).clip(-1e30, 1e30) * UNITS_NS[unit]
        if (is_wrong := ~(np.abs(values_ns) < 1e18)).any():
            raise rows.error(int(is_wrong.argmax()), f"{name} is not a time; fix the row.")
        return np.asarray(np.rint(values_ns), np.int64)

    t_ns = times_ns(sheet, roles[edges[0]]) if edges else None
    dur_ns, needs_end = np.zeros(len(sheet), np.int64), has.get("end", np.zeros(len(sheet), bool))
    if "duration" in roles:
        unit = layout.unit_of(name := roles["duration"], hints)
        if unit is None and name == "duration" and layout is HOME_MADE:
            unit = _bare_unit(sheet, t_ns, hints)
        found_ns, part.unit = durations.read_ns(sheet, name, unit)
        found_ns = found_ns if has["duration"].all() else np.nan_to_num(found_ns)
        dur_ns, needs_end = np.rint(found_ns).astype(np.int64), needs_end & ~has["duration"]
    if t_ns is None:
        part.columns["dur_ns"] = dur_ns
        return dur_ns
    if edges[1:] and needs_end.any():
        dur_ns[needs_end] = times_ns(sheet.without(~needs_end), roles["end"]) - t_ns[needs_end]
        if (is_back := dur_ns < 0).sum() > len(sheet) // 100:
            problem = "the span ends before it starts; check the two columns."
            raise sheet.error(int(is_back.argmax()), problem)
    if not part.is_relative and _are_rounded(t_ns):
        raise sheet.error(
            0,
            f"{roles[edges[0]]} is rounded to hours, as by a spreadsheet; give the tool's own "
            f"file, or take the rows in order with --column {edges[0]}=.",
        )
    t_ns = dates.within_seconds(t_ns) if layout.cuts_seconds else t_ns
    start_ns, end_ns = (t_ns, t_ns + dur_ns) if edges[0] == "start" else (t_ns - dur_ns, t_ns)
    part.columns |= {"start_ns": start_ns, "end_ns": end_ns}
    return dur_ns


def _are_rounded(t_ns: Ints) -> bool:
    """Excel saves 1772445600250 as 1.77245E+12."""
    some = t_ns[:1000]
    return len(some) > 2 * _MIN_DOUBTFUL and not (some % (10**4 * SECOND)).any()


def _bare_unit(sheet: Sheet, t_ns: Ints | None, hints: Hints) -> str | None:
    """A bare `duration` is seconds, unless the log itself casts doubt on that."""
    column = sheet["duration"]
    if "duration_unit" in sheet.columns:
        return None
    if not cells.is_number(column):
        try:
            cells.numbers(sheet, "duration")
        except InputError:  # its cells have their own units, or one is wrong
            return None if re.search(r"\d ?[a-zµ]+$", sheet.cell("duration", 0)) else "s"
    values = cells.numbers(sheet, "duration")
    if not len(values := values[np.isfinite(values)]):
        return "s"
    usual_s, is_whole = float(np.median(values[:10_000])), not (values[:10_000] % 1).any()
    if t_ns is None or len(t_ns) < _MIN_DOUBTFUL:
        is_doubtful = t_ns is None and hints.start_time is None and usual_s >= _MIN_DOUBTFUL
    else:
        period_s = float(np.ptp(t_ns)) / SECOND
        do_overlap = usual_s > max(2 * period_s / len(t_ns), 1)
        is_doubtful = do_overlap and (is_whole or usual_s > max(period_s / 2, _MIN_DOUBTFUL))
    if is_doubtful:
        raise InputError(
            f"{sheet.path}: the column duration has no unit, and its usual {usual_s:g} may well "
            "not be seconds; give the unit with --unit s, ms, us or ns."
        )
    return "s"


def _failed(
    sheet: Sheet, layout: Layout, roles: dict[str, str], statuses: Statuses
) -> NDArray[np.uint8]:
    """Where a row says whether it succeeded, that decides."""

    def of(role: str, function: Any) -> NDArray[np.uint8]:
        return cells.mapped(sheet[roles[role]], function).astype(np.uint8)

    def is_given(text: str) -> bool:
        return text.lower() not in cells.MISSING

    failed = np.zeros(len(sheet), np.uint8)
    if "error" in roles:
        failed |= of("error", lambda x: is_given(x) and not _NO_ERROR.match(x))
    if "status" in roles and layout is HOME_MADE:
        texts, places = cells.distinct(sheet[roles["status"]])
        failed |= np.array(statuses.are_failures(texts.to_pylist()), np.uint8)[places]
    elif "status" in roles:
        patterns = {Outcome.CUT_SHORT: layout.cut_short, Outcome.FAILED: layout.failure}
        found = of(
            "status", lambda x: next((n for n in patterns if re.match(patterns[n], x, re.I)), 0)
        )
        failed = np.maximum(failed, found)
    if "success" in roles:
        said = of("success", lambda x: 1 + bool(_FALSE.match(x)) if is_given(x) else 0)
        failed = np.where(said, said - 1, failed)
    return failed


def _names(sheet: Sheet, roles: dict[str, str]) -> tuple[list[str], Ints]:
    if "name" in roles:
        texts, places = cells.distinct(sheet[roles["name"]])
        return list(map(routes.of_name, texts.to_pylist())), places
    if "path" not in roles:
        return [""], np.zeros(len(sheet), np.int32)
    texts, places = cells.distinct(sheet[roles["path"]])
    for pattern, replacement in routes.FIRST_STEPS:  # which leave far fewer for Python
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    texts, merged = cells.distinct(texts)
    paths, places = list(map(routes.with_only_names, texts.to_pylist())), merged[places]
    if "method" not in roles:
        return paths, places
    texts, firsts = cells.distinct(sheet[roles["method"]])
    methods, pairs = (
        texts.to_pylist(),
        pc.dictionary_encode(firsts.astype(int) * len(paths) + places),
    )
    names = ((methods[n // len(paths)], paths[n % len(paths)]) for n in pairs.dictionary.tolist())
    found = [path if path.startswith(f"{how} ") else f"{how} {path}".strip() for how, path in names]
    return found, cells.array(pairs.indices)


def _whole_numbers(sheet: Sheet, name: str) -> NDArray[np.uint32]:
    """`threading.get_ident()` is an address, not a thread id, and counts as not given."""
    values = cells.numbers(sheet, name)
    if (is_odd := np.floor(values) < values).any():
        row = int(is_odd.argmax())
        raise sheet.error(row, f"{name} is {sheet.cell(name, row)}; make it a whole number.")
    return np.where((values > 0) & (values <= _MAX_PID), values, 0).astype(np.uint32)


def _longest_gaps(sheet: Sheet, name: str, unit: str | None) -> dict[str, Floats]:
    """Each answer's longest gap, and how long after the first token it began."""
    lists: Column = sheet[name]
    if not pa.types.is_list(lists.type) or not cells.is_number(flat := pc.list_flatten(lists)):
        return {}
    if unit is None:
        units = cells.distinct(sheet[f"{name.removesuffix('_value')}_unit"])[0].to_pylist()
        unit = next(filter(None, units), "")
    if unit not in UNITS_NS:
        return {}
    counts = cells.array(pc.list_value_length(lists).fill_null(0)).astype(np.int64)
    gaps_ns = np.nan_to_num(cells.array(flat).astype(float)).clip(0, 1e9) * UNITS_NS[unit]
    rows, (longest_ns, after_ns) = np.flatnonzero(counts), np.zeros((2, len(sheet)))
    if len(rows):
        firsts, before_ns = (np.cumsum(counts) - counts)[rows], np.cumsum(gaps_ns) - gaps_ns
        longest_ns[rows] = np.maximum.reduceat(gaps_ns, firsts)
        at = np.flatnonzero(gaps_ns == np.repeat(longest_ns, counts))
        after_ns[rows] = before_ns[at[np.searchsorted(at, firsts)]] - before_ns[firsts]
    return {"gap_ns": longest_ns, "gap_after_ns": after_ns}
