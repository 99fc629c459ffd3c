"""Reads a latency table that has `rank` and `step`. Only its durations count."""

from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from tailcause.importers import cells, latency, times
from tailcause.importers.layout import HOME_MADE
from tailcause.importers.log import LatencyLog
from tailcause.importers.roles import EDGES
from tailcause.importers.sheet import NO_TIME, Sheet
from tailcause.importers.values import Hints
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.ranks import COLLECTIVE_NAMES, OPERATIONS, RankTable
from tailcause.model.rows import table
from tailcause.model.tables import Ints, Mask

_MIN_SPANS_ALONE, _TITLE = 8, "a table with a row for each rank and step"


def read(sheet: Sheet, hints: Hints) -> RankTable:
    roles = times.with_best_two(sheet, HOME_MADE.assign(sheet.columns, hints.columns), hints)
    needed = ["rank", "step", *(["duration"] if "duration" in roles else EDGES)]
    if not roles.keys() >= {*needed}:
        raise InputError(f"{sheet.path} has no durations; name them with --column duration=NAME.")
    is_partial = np.logical_or.reduce([cells.are_missing(sheet[roles[x]]) for x in needed])
    sheet = sheet.without(is_partial, NO_TIME, is_loss=True).require_rows(_TITLE)
    roles = {x: roles[x] for x in (*needed, "name", "group", "kind", "host") if x in roles}
    # Ranks overlap, so nothing casts doubt on a bare `duration`.
    layout = replace(HOME_MADE, columns={"duration": "duration"}, unit=hints.unit or "s")
    _, dur_ns, unit, _ = times.read(sheet, replace(layout, has_own_clock=True), roles, hints)
    sheet.refuse(dur_ns < 0, roles[needed[-1]], "which is before the start; correct the row")
    names, name_numbers = _categories(sheet, roles.get("name"), "work")
    groups, group_numbers = _categories(sheet, roles.get("group"))
    is_work, remarks = _is_work(sheet, roles, hints, names, name_numbers)
    rank, step = (cells.whole_numbers(sheet, roles[x]).astype(np.int64) for x in needed[:2])
    columns = {"name": name_numbers, "group": group_numbers, "is_work": is_work, "dur_ns": dur_ns}
    rows, hosts = table(OPERATIONS, len(sheet), rank=rank, step=step, **columns), {}
    if "host" in roles:
        texts, places = _categories(sheet, roles["host"])
        ranks, lasts = np.unique(rows["rank"][::-1], return_index=True)
        hosts = {int(n): texts[at] for n, at in zip(ranks, places[::-1][lasts], strict=True)}
    roles |= {"duration": f"{roles['duration']} (in {unit})"} if unit else {}
    remarks += [f"{sheet.path}: {text}." for text in sheet.losses()]
    return RankTable(rows, names, groups, hosts, [sheet.summary(_TITLE, roles), *remarks])


def first_rank(sheet: Sheet, hints: Hints) -> LatencyLog | None:
    """Its rows as a log, if they have dates and are enough for a baseline."""
    try:
        ranks = cells.numbers(sheet, HOME_MADE.assign(sheet.columns, hints.columns)["rank"])
        own = sheet.without(ranks != np.nanmin(ranks))
        log = latency.of_sheet(HOME_MADE, own, replace(hints, start_time=None))
    except InputError:
        return None
    is_enough = np.bincount(log.spans["name"]).max() >= _MIN_SPANS_ALONE
    return log if is_enough and not log.is_relative else None


def _categories(sheet: Sheet, column: str | None, default: str = "") -> tuple[list[str], Ints]:
    if column is None:
        return [default], np.zeros(len(sheet), np.int64)
    texts, places = cells.distinct(sheet[column])
    texts, merged = cells.distinct(texts)  # they may have differed only in their spaces
    return texts.to_pylist(), merged[places]


def _is_work(
    sheet: Sheet, roles: dict[str, str], hints: Hints, names: list[str], name_numbers: Ints
) -> tuple[Mask, list[str]]:
    if hints.work:
        if not (chosen := np.array([fnmatchcase(name, hints.work) for name in names])).any():
            raise InputError(
                f"--work {hints.work} matches no operation in {sheet.path}; use a pattern that "
                f"matches some of {units.some(names, 15)}."
            )
        return chosen[name_numbers], []
    if name := roles.get("kind"):
        problem = "but must be work or wait; or pick the work by its name with --work PATTERN"
        sheet.refuse(~cells.matches(sheet[name], f"work$|wait$|{cells.MISSING}"), name, problem)
        return ~cells.matches(sheet[name], "wait"), []
    # The ranks that wait longest are the innocent ones.
    waits = [name for name in names if COLLECTIVE_NAMES.search(name)]
    if not waits or len(waits) == len(names):
        return np.ones(len(name_numbers), bool), []
    remark = (
        f"Judging by their names, {units.some(waits)} are waits for other ranks, so they are not "
        "compared; to choose what is compared, add --work PATTERN."
    )
    return np.array([name not in waits for name in names])[name_numbers], [remark]
