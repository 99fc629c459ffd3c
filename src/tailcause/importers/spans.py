"""Turns a sheet with a row for each request or step into spans."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailcause.importers import cells, durations, names, statuses, tables, times
from tailcause.importers.layout import HOME_MADE, Layout
from tailcause.importers.log import UNDATED, LatencyLog, check_total, spans_of
from tailcause.importers.roles import EDGES, TIMES, UNITS_NS, has_times
from tailcause.importers.sheet import NO_TIME, Sheet
from tailcause.importers.values import Hints
from tailcause.model.tables import ID_BYTES, Floats, Ints, Mask, Outcome, Table

# vLLM's request statistics are on a monotonic clock, so only their differences mean anything.
_SINCE_QUEUED = {"duration": "last_token", "queue": "scheduled", "first_token": "first_token"}
_UNREAD = ("rank", "step", "group", "kind", "host")
_MAX_PID = 2**22


def with_vllm_durations(sheet: Sheet) -> Sheet:
    for role, later in _SINCE_QUEUED.items() if "queued_ts" in sheet.columns else ():
        if f"{later}_ts" in sheet.columns and sheet.columns.keys().isdisjoint([role, f"{role}_s"]):
            seconds = cells.numbers(sheet, f"{later}_ts") - cells.numbers(sheet, "queued_ts")
            sheet = sheet.with_columns(**{f"{role}_s": seconds})
    return sheet


def read(sheet: Sheet, layout: Layout, hints: Hints) -> LatencyLog:
    roles = layout.assign(sheet.columns, hints.columns)
    if layout is HOME_MADE or len(hints.columns.keys() & TIMES) == 2:
        roles = times.with_best_two(sheet, roles, hints)
    if not (has_times(roles) or "duration" in roles):
        raise tables.refusal(sheet, hints)
    failed, doubts = statuses.outcomes(sheet, layout, roles)
    is_timed = _are_timed(sheet, roles, failed > 0)
    sheet = sheet.without(~is_timed, NO_TIME, is_loss=True).require_rows(layout.title)
    start_ns, dur_ns, unit, is_relative = times.read(sheet, layout, roles, hints)
    losses, remarks = sheet.losses(), [*sheet.remarks, *doubts]
    if is_undated := start_ns is None:
        losses += _unread_dates(sheet)
    if start_ns is None:
        check_total(sheet.path, dur_ns)
        start_ns = np.cumsum(dur_ns) - dur_ns
    if is_relative:
        start_ns += (hints.start_ns or 0) - int(start_ns.min())
    columns = _details(sheet, layout, roles, hints, dur_ns, failed := failed[is_timed])
    default = layout.name or sheet.path.name.partition(".")[0] or "span"
    known, columns["name"] = names.read(sheet, roles, default)
    used = {role: name for role, name in roles.items() if role not in _UNREAD}
    used |= {"duration": f"{roles['duration']} (in {unit})"} if unit else {}
    more = f", {np.count_nonzero(failed == Outcome.FAILED):,} failed" * ("failed" in columns)
    if count := np.count_nonzero(failed == Outcome.CUT_SHORT):
        more += f", {count:,} cut short by the load generator"
    edges = tuple(x for x in EDGES if x in roles)
    has_ids = "id" in roles and hints.wants_ids
    return LatencyLog(
        sheet.path,
        spans_of(start_ns, np.add(start_ns, dur_ns, out=dur_ns), **columns),
        known,
        (edges[:1] if "duration" in roles else edges) or ("start",),
        losses,
        is_relative and hints.start_time is None,
        cells.padded_bytes(sheet[roles["id"]], ID_BYTES) if has_ids else None,
        remarks=(sheet.summary(layout.title, used, more) + UNDATED * is_undated, *remarks),
        place="row" if is_undated else "",
        tool="" if layout is HOME_MADE else layout.title,
    )


def _are_timed(sheet: Sheet, roles: dict[str, str], has_failed: Mask) -> Mask:
    """A failure need not say how long it took."""
    has = {x: ~cells.are_missing(sheet[roles[x]]) for x in TIMES if x in roles}
    is_placed = next((has.pop(x) for x in EDGES if x in has), True)
    return np.asarray(is_placed & np.logical_or.reduce([has_failed, *has.values()]))


def may_have_dates(name: str) -> bool:
    return bool(re.search("time|date|_at|ts|when|start|end", name))


def _unread_dates(sheet: Sheet) -> list[str]:
    for name in filter(may_have_dates, sheet.columns):
        if re.search(r"\d:\d\d:\d\d|^1\d{9}(\d{3})*(\.\d+)?$", sheet.cell(name)):
            return [
                f"the column {name} looks like timestamps, but was not used; add --column "
                f"start={name} if they are when each row began, or else --column end={name}"
            ]
    return []


def _details(
    sheet: Sheet, layout: Layout, roles: dict[str, str], hints: Hints, dur_ns: Ints, failed: Table
) -> dict[str, Table]:
    """The columns of SPANS that only some logs have."""
    found = {"failed": failed} if roles.keys() & statuses.ROLES else {}
    if name := roles.get("size"):
        found["size"] = cells.numbers(sheet, name)
    for role in roles.keys() & {"pid", "tid", "tokens"}:
        # `threading.get_ident()` is an address, not a thread id, and counts as not given.
        values = cells.whole_numbers(sheet, roles[role])
        found[role] = np.where((values > 0) & (values <= _MAX_PID), values, 0).astype(np.uint32)
    parts_ns = {}
    for role in roles.keys() & {"queue", "first_token"}:
        unit = layout.unit_of(roles[role], hints)
        parts_ns[role] = np.nan_to_num(durations.read_ns(sheet, roles[role], unit)[0])
    if "first_token" in roles:
        parts_ns["first_token"] *= failed == 0
        if name := roles.get("gaps"):
            parts_ns |= _longest_gaps(sheet, name, layout.unit_of(name, hints))
    found |= {f"{x}_ns": np.minimum(ns, dur_ns).astype(np.int64) for x, ns in parts_ns.items()}
    if pa.types.is_integer((step := sheet[roles.get("step", "")]).type):
        found["step"] = cells.array(step.fill_null(-1)).clip(-1, 2**53) + 1
    return found


def _longest_gaps(sheet: Sheet, name: str, unit: str | None) -> dict[str, Floats]:
    """Each answer's longest gap, and how long after the first token it began."""
    lists = sheet[name]
    if not pa.types.is_list(lists.type) or not cells.is_number(flat := pc.list_flatten(lists)):
        return {}
    units = cells.distinct(sheet[f"{name.removesuffix('_value')}_unit"])[0].to_pylist()
    if not (unit_ns := UNITS_NS.get(next(filter(None, [*units, unit]), ""))):
        return {}
    counts = cells.array(pc.list_value_length(lists).fill_null(0)).astype(np.int64)
    gaps_ns = np.nan_to_num(cells.array(flat).astype(float)).clip(0, 1e9) * unit_ns
    rows, (longest_ns, after_ns) = np.flatnonzero(counts), np.zeros((2, len(sheet)))
    if len(rows):
        firsts, before_ns = (np.cumsum(counts) - counts)[rows], np.cumsum(gaps_ns) - gaps_ns
        longest_ns[rows] = np.maximum.reduceat(gaps_ns, firsts)
        at = np.flatnonzero(gaps_ns == np.repeat(longest_ns, counts))
        after_ns[rows] = before_ns[at[np.searchsorted(at, firsts)]] - before_ns[firsts]
    return {"gap": longest_ns, "gap_after": after_ns}
