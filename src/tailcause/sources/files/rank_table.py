"""Reads a latency table that has `rank` and `step`. Only its durations count."""

from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.ranks import COLLECTIVE_NAMES, OPERATIONS, RankTable
from tailcause.model.tables import Floats, Ints, Mask, table
from tailcause.sources.files import latency
from tailcause.sources.files.sheet import Sheet
from tailcause.sources.files.values import MISSING, UNITS_NS, Hints, is_unix, numbers, unix_ns

_MIN_SPANS_ALONE = 8


def read(sheet: Sheet, hints: Hints) -> RankTable | None:
    """None for any other table."""
    roles = latency.roles_of(sheet, hints)
    if not {"rank", "step"} <= roles.keys() or not sheet.lines:
        return None
    try:
        return _table(sheet, roles, hints)
    except InputError:
        if not sheet.last_line_is_open or len(sheet.lines) < 2:
            raise
        sheet.drop_last_line()
        return _table(sheet, roles, hints)


def first_rank(sheet: Sheet, hints: Hints) -> latency.LatencyLog | None:
    """Its rows as a log, if they have dates and are enough for a baseline. Uses the sheet up."""
    ranks = numbers(sheet, latency.roles_of(sheet, hints)["rank"])
    sheet.keep(np.flatnonzero(ranks == ranks.min()).tolist())
    try:
        log = latency.from_sheet(sheet, replace(hints, start_time=None))
    except InputError:
        return None
    return log if np.bincount(log.spans["name"]).max() >= _MIN_SPANS_ALONE else None


def _table(sheet: Sheet, roles: dict[str, str], hints: Hints) -> RankTable:
    needed = ["rank", "step", *(["duration"] if "duration" in roles else ["start", "end"])]
    if not set(needed) <= roles.keys():
        raise InputError(f"{sheet.path} has no durations; name them with --column duration=NAME.")
    latency.drop_incomplete(sheet, [roles[role] for role in needed])
    names, name_numbers = _categories(sheet, roles.get("name"), "work")
    groups, group_numbers = _categories(sheet, roles.get("group"), "")
    is_work, remarks = _is_work(sheet, roles, hints, names, name_numbers)
    rows = table(
        OPERATIONS,
        len(sheet.lines),
        rank=_whole(sheet, roles["rank"]),
        step=_whole(sheet, roles["step"]),
        name=name_numbers,
        group=group_numbers,
        is_work=is_work,
        dur_ns=_durations_ns(sheet, roles, hints),
    )
    hosts = {}
    if "host" in roles:
        hosts = dict(zip(rows["rank"].tolist(), sheet.columns[roles["host"]], strict=True))
    remarks += [f"{sheet.path}: {text}." for text in sheet.remarks]
    return RankTable(rows, names, groups, hosts, remarks)


def _categories(sheet: Sheet, column: str | None, default: str) -> tuple[list[str], Ints]:
    cells = sheet.columns[column] if column else [default] * len(sheet.lines)
    known = {text: number for number, text in enumerate(dict.fromkeys(cells))}
    return list(known), np.array([known[cell] for cell in cells], np.int64)


def _whole(sheet: Sheet, column: str) -> Ints:
    values = numbers(sheet, column)
    if len(odd := np.flatnonzero(~((values % 1 == 0) & (np.abs(values) < 2**53)))):
        value = sheet.columns[column][odd[0]][:40]
        raise sheet.error(int(odd[0]), f"{column} is {value}; make it a whole number.")
    return values.astype(np.int64)


def _durations_ns(sheet: Sheet, roles: dict[str, str], hints: Hints) -> Floats:
    if "duration" in roles:
        return np.nan_to_num(latency.durations_ns(sheet, roles["duration"], hints))
    start, end = roles["start"], roles["end"]
    if is_unix(sheet, start):
        dur_ns = (unix_ns(sheet, end, hints) - unix_ns(sheet, start, hints)).astype(float)
    else:
        unit_ns = UNITS_NS[latency.unit_of(start, hints) or "s"]
        dur_ns = (numbers(sheet, end) - numbers(sheet, start)) * unit_ns
    if len(wrong := np.flatnonzero(~((dur_ns >= 0) & (dur_ns < 1e17)))):
        raise sheet.error(int(wrong[0]), "the span ends before it starts; check the two columns.")
    return dur_ns


def _is_work(
    sheet: Sheet, roles: dict[str, str], hints: Hints, names: list[str], name_numbers: Ints
) -> tuple[Mask, list[str]]:
    if hints.work:
        chosen = np.array([fnmatchcase(name, hints.work) for name in names])
        if not chosen.any():
            raise InputError(
                f"--work {hints.work} matches no name in {sheet.path}; "
                f"it has {units.some(names, 15)}."
            )
        return chosen[name_numbers], []
    if "kind" in roles:
        kinds = [cell.lower() for cell in sheet.columns[roles["kind"]]]
        for row, kind in enumerate(kinds):
            if kind not in ("work", "wait") and kind not in MISSING:
                raise sheet.error(row, f"kind is {kind[:40]!r}; write work or wait, or use --work.")
        return np.array(kinds) != "wait", []
    # The ranks that wait longest are the innocent ones.
    waits = [name for name in names if COLLECTIVE_NAMES.search(name)]
    if not waits or len(waits) == len(names):
        return np.ones(len(name_numbers), bool), []
    remark = (
        f"By their names, {units.some(waits)} are taken for waits and not compared; "
        "--work or a `kind` column decides that."
    )
    return np.array([name not in waits for name in names])[name_numbers], [remark]
