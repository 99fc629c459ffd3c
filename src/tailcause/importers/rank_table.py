"""Reads a latency table that has `rank` and `step`. Only its durations count."""

from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from tailcause.importers import cells, dates, durations, latency
from tailcause.importers import sheet as sheets
from tailcause.importers.layout import HOME_MADE
from tailcause.importers.log import LatencyLog
from tailcause.importers.roles import ROLES, UNITS_NS
from tailcause.importers.sheet import Sheet, check_chosen
from tailcause.importers.values import Hints
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.ranks import COLLECTIVE_NAMES, OPERATIONS, RankTable
from tailcause.model.rows import table
from tailcause.model.tables import Floats, Ints, Mask

_MIN_SPANS_ALONE = 8


def read(sheet: Sheet, hints: Hints) -> RankTable:
    check_chosen(sheet.path, sheet.columns, hints.columns, ROLES)
    roles = HOME_MADE.assign(sheet.columns, hints.columns)
    if {"start", "end", "duration"} <= roles.keys():
        is_usable = "duration" in hints.columns or _unit(sheet, roles["duration"], hints)
        del roles["end" if is_usable else "duration"]
    return sheets.whole_or_cut(sheet, lambda rows: _table(rows, roles, hints))


def first_rank(sheet: Sheet, hints: Hints) -> LatencyLog | None:
    """Its rows as a log, if they have dates and are enough for a baseline."""
    try:
        ranks = cells.numbers(sheet, HOME_MADE.assign(sheet.columns, hints.columns)["rank"])
        own = sheet.without(ranks != np.nanmin(ranks))
        log = latency.gather(HOME_MADE, [own], replace(hints, start_time=None))
    except InputError:
        return None
    is_enough = np.bincount(log.spans["name"]).max() >= _MIN_SPANS_ALONE
    return log if is_enough and not log.is_relative else None


def _table(sheet: Sheet, roles: dict[str, str], hints: Hints) -> RankTable:
    needed = ["rank", "step", *(["duration"] if "duration" in roles else ["start", "end"])]
    if not set(needed) <= roles.keys():
        raise InputError(f"{sheet.path} has no durations; name them with --column duration=NAME.")
    sheet = sheet.with_columns(**{roles[x]: cells.typed(sheet[roles[x]]) for x in needed})
    is_partial = np.logical_or.reduce([cells.are_missing(sheet[roles[x]]) for x in needed])
    if not len(sheet := sheet.without(is_partial, "with no time", is_loss=True)):
        raise InputError(f"{sheet.path} has no rows with times; check that it is the whole file.")
    names, name_numbers = _categories(sheet, roles.get("name"), "work")
    groups, group_numbers = _categories(sheet, roles.get("group"), "")
    is_work, remarks = _is_work(sheet, roles, hints, names, name_numbers)
    dur_ns, unit = _durations_ns(sheet, roles, hints)
    rows = table(
        OPERATIONS,
        len(sheet),
        rank=_whole(sheet, roles["rank"]),
        step=_whole(sheet, roles["step"]),
        name=name_numbers,
        group=group_numbers,
        is_work=is_work,
        dur_ns=dur_ns,
    )
    hosts = {}
    if "host" in roles:
        texts, places = _categories(sheet, roles["host"], "")
        ranks, lasts = np.unique(rows["rank"][::-1], return_index=True)
        hosts = {
            rank: texts[at] for rank, at in zip(ranks.tolist(), places[::-1][lasts], strict=True)
        }
    used = [x for x in (*needed, "name", "group", "kind", "host") if x in roles]
    columns = ", ".join(x if x == roles[x] else f"{x}={roles[x]}" for x in used)
    took = ["a table of ranks", columns, f"times in {unit}"]
    remarks.insert(0, sheets.summary(sheet.path, took, len(sheet), "", sheet.skipped))
    remarks += [f"{sheet.path}: {text}." for text in sheets.losses(sheet.skipped, sheet.place)]
    return RankTable(rows, names, groups, hosts, remarks)


def _categories(sheet: Sheet, column: str | None, default: str) -> tuple[list[str], Ints]:
    if column is None:
        return [default], np.zeros(len(sheet), np.int64)
    texts, places = cells.distinct(sheet[column])
    texts, merged = cells.distinct(texts)  # they may have differed only in their spaces
    return texts.to_pylist(), merged[places]


def _whole(sheet: Sheet, column: str) -> Ints:
    values = cells.numbers(sheet, column)
    if len(odd := np.flatnonzero(~((np.floor(values) == values) & (np.abs(values) < 2**53)))):
        value = sheet.cell(column, odd[0])
        raise sheet.error(int(odd[0]), f"{column} is {value}; make it a whole number.")
    return values.astype(np.int64)


def _unit(sheet: Sheet, name: str, hints: Hints) -> str | None:
    is_bare = name == "duration" and "duration_unit" not in sheet.columns
    return HOME_MADE.unit_of(name, hints) or ("s" if is_bare else None)


def _durations_ns(sheet: Sheet, roles: dict[str, str], hints: Hints) -> tuple[Floats, str]:
    if name := roles.get("duration"):
        dur_ns, unit = durations.read_ns(sheet, name, _unit(sheet, name, hints))
        return np.nan_to_num(dur_ns), unit
    start, end = roles["start"], roles["end"]
    if dates.is_unix(sheet, start):
        start_ns, end_ns = (dates.unix_ns(sheet, one, hints) for one in (start, end))
        dur_ns, unit = (end_ns - start_ns).astype(float), "dates"
    else:
        unit = HOME_MADE.unit_of(start, hints) or "s"
        starts, ends = (cells.numbers(sheet, one).clip(-1e30, 1e30) for one in (start, end))
        dur_ns = (ends - starts) * UNITS_NS[unit]
    if len(wrong := np.flatnonzero(~((dur_ns >= 0) & (dur_ns < 1e17)))):
        raise sheet.error(int(wrong[0]), "the span ends before it starts; check the two columns.")
    return dur_ns, unit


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
        texts, places = _categories(sheet, roles["kind"], "")
        kinds = [text.lower() for text in texts]
        for at, kind in enumerate(kinds):
            if kind not in ("work", "wait") and kind not in cells.MISSING:
                problem = f"kind is {kind[:40]!r}; write work or wait, or use --work."
                raise sheet.error(int(np.argmax(places == at)), problem)
        return (np.array(kinds) != "wait")[places], []
    # The ranks that wait longest are the innocent ones.
    waits = [name for name in names if COLLECTIVE_NAMES.search(name)]
    if not waits or len(waits) == len(names):
        return np.ones(len(name_numbers), bool), []
    remark = (
        f"By their names, {units.some(waits)} are taken for waits and not compared; "
        "--work or a `kind` column decides that."
    )
    return np.array([name not in waits for name in names])[name_numbers], [remark]
