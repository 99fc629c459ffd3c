"""Reads a latency log: one row for each step or request."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from tailcause.importers import cells, meanings, names, opening, raw, spans, steps
from tailcause.importers.layout import Layout, Opened
from tailcause.importers.log import LatencyLog
from tailcause.importers.roles import ROLES, WORDS
from tailcause.importers.sheet import Sheet, find, joined
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError


def read(path: Path, hints: Hints) -> LatencyLog:
    if not isinstance(opened := opening.open_file(raw.File(path), hints), Opened):
        raise InputError(f"{path} is a trace, not a latency log; run `tailcause diagnose` on it.")
    return of_sheet(opened.layout, gather(*opened, hints), hints)


def gather(layout: Layout, blocks: Iterable[Sheet], hints: Hints) -> Sheet:
    """All the rows, so that no result depends on where a block ended."""
    sheet = joined(_packed(layout, layout.without_skips(one), hints) for one in blocks)
    pa.default_memory_pool().release_unused()  # what the blocks took
    sheet.require({role: name for role, name in hints.columns.items() if role in ROLES})
    return sheet


def of_sheet(layout: Layout, sheet: Sheet, hints: Hints) -> LatencyLog:
    def log(rows: Sheet) -> LatencyLog:
        rows = layout.prepare(rows.require_rows(layout.title)).require_rows(layout.title)
        return (steps.read if layout.has_steps else spans.read)(rows, layout, hints)

    return sheet.whole_or_cut(log)


def _packed(layout: Layout, sheet: Sheet, hints: Hints) -> Sheet:
    """Only the columns that will be read, in the form that takes least memory."""
    sheet = spans.with_vllm_durations(sheet)
    roles = layout.assign(sheet.columns, hints.columns)
    words = {name for role, name in roles.items() if role in WORDS}
    wanted = {name for role, name in roles.items() if role != "id" or hints.wants_ids}
    wanted |= {name for name in sheet.columns if name.endswith("_unit")}
    if layout.has_steps:
        wanted |= set(filter(meanings.is_wanted, sheet.columns))
    elif roles.keys().isdisjoint(("start", "end")):
        wanted |= set(filter(spans.may_have_dates, sheet.columns))
    if "path" in roles:
        sheet = sheet.with_columns(**{roles["path"]: names.routes_of(sheet, roles)})
    needed = {name for x in layout.needs.split() if (name := find(sheet.columns, [x]))}
    kept = {x: sheet[x] if x in words | needed else cells.typed(sheet[x]) for x in wanted | needed}
    columns = dict.fromkeys(sheet.columns) | {x: cells.packed(kept[x]) for x in kept}
    return replace(sheet, columns=columns, lines=sheet.lines.astype("i4"))
