"""Reads steps from a counter with a clock, a running total, a rate or a duration."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailcause.importers import cells, dates, durations, meanings, timing
from tailcause.importers import sheet as sheets
from tailcause.importers.counters import Counter
from tailcause.importers.layout import Layout
from tailcause.importers.log import LatencyLog
from tailcause.importers.refusals import no_rows
from tailcause.importers.roles import ROLES
from tailcause.importers.sheet import Sheet
from tailcause.importers.text_rows import FOLLOWS
from tailcause.importers.values import Hints
from tailcause.model.budgets import ANNOUNCED
from tailcause.model.columns import LONG_ROWS, Columns, as_slice, blockwise, lean
from tailcause.model.errors import InputError
from tailcause.model.rows import lengths_ns, table
from tailcause.model.tables import SECOND, SPANS, Floats, Ints, Mask, SpanSource, Table

_SAME_LINE_NS, _DAY_NS = 5 * SECOND, 86400 * SECOND
_FIELDS = ("start_ns", "end_ns", "size", "step", "name", "source")
_ROWS = np.dtype([(name, SPANS[name]) for name in _FIELDS], align=True)


def gather(layout: Layout, blocks: Iterable[Sheet], hints: Hints) -> LatencyLog:
    own = {*map(sheets.heading, hints.columns.values()), *layout.headings}
    sheet = sheets.joined(blocks, lambda name: name in own or meanings.is_wanted(name), cells.typed)
    pa.default_memory_pool().release_unused()  # what the blocks took
    sheets.check_chosen(sheet.path, sheet.columns, hints.columns, ROLES)
    return sheets.whole_or_cut(sheet, partial(_read, layout, hints))


def _read(layout: Layout, hints: Hints, sheet: Sheet) -> LatencyLog:
    sheet = _of_training(layout.prepare(sheet, hints) if len(sheet) else sheet)
    roles = {x: name for x, name in layout.columns.items() if x != "others"}
    roles = meanings.assign(sheet, {**roles, **hints.columns})
    if "step" in roles:
        sheet = sheet.without(~(cells.numbers(sheet, roles["step"]) >= 0), "with no step")
    if "end" in roles:
        if 2 * (is_undated := cells.are_missing(sheet[roles["end"]])).sum() < len(sheet):
            sheet = sheet.without(is_undated, "with no date", is_loss=True)
        else:
            del roles["end"]
    if not len(sheet):
        raise no_rows(sheet.path, layout.title, sheet.skipped)
    role, column, unit = timing.settled(sheet, roles, hints)
    roles[role] = column
    if role not in ("duration", "interval"):  # nothing says what it is a part of
        roles.pop("data_time", None)
    is_untimed = cells.are_missing(sheet[roles[role]]) & cells.are_missing(sheet["begins"])
    if not len(sheet := _once(sheet.without(is_untimed, "with no time"), roles, hints)):
        raise no_rows(sheet.path, layout.title, sheet.skipped)
    if role in ("end", "elapsed"):
        sheet = _coarsened(sheet, roles, _clock_ns(sheet, roles, role, unit, hints))
    counter = Counter.of(sheet, roles)
    end_ns = dates.unix_ns(sheet, roles["end"], hints) if "end" in roles else None
    if role in ("end", "elapsed"):
        t_ns = (
            _clock_ns(sheet, roles, role, unit, hints)
            if role != "end" or end_ns is None
            else end_ns
        )
        counts, dur_ns = _between(counter, t_ns, role)
    else:
        is_sample = layout.is_sampled or cells.mask(sheet["is_sample"].is_valid()).mean() > 0.5
        counts = np.ones(len(sheet)) if is_sample else counter.since_last_line()
        dur_ns = _stated_ns(sheet, roles[role], role, unit, counts)
        if end_ns is not None and counter.usual > 1:  # it may be the last step's, and no mean
            room_ns = np.diff(end_ns, prepend=0) + SECOND * dates.are_whole_seconds(end_ns)
            dur_ns = np.where((dur_ns > 1.5 * room_ns) & (room_ns > 0), room_ns, dur_ns)
    if end_ns is not None:
        end_ns = dates.within_seconds(end_ns)
    sheet = replace(sheet, remarks=(*sheet.remarks, *counter.remarks(counts, dur_ns, end_ns)))
    if not len(kept := sheet.without(np.isnan(dur_ns), "with nothing to time from")):
        raise no_rows(sheet.path, layout.title, kept.skipped)
    spans, loading_ns = _spans(kept, counter, counts, dur_ns, end_ns, hints), None
    if name := roles.get("data_time"):
        each_ns = np.nan_to_num(durations.read_ns(kept, name, meanings.unit_of(name) or unit)[0])
        each_ns *= 1 if role == "interval" else spans["size"]
        loading_ns = np.minimum(each_ns, lengths_ns(spans)).astype(np.int64)
    noun = "epoch" if "epoch" in roles.get("step", "") else "step"
    used = [x for x in dict.fromkeys(("step", "end", role, "data_time")) if x in roles]
    told = [x if x == roles[x] else f"{x}={roles[x]}" for x in used]
    took = [layout.title, ", ".join(told) + (f", in {unit}" if unit and role != "end" else "")]
    took += ["no dates, so by position"] if end_ns is None else []
    more = f" for {int(spans['size'].sum()):,} {noun}s"
    return LatencyLog(
        sheet.path,
        spans,
        [f"{noun} of program {n + 1}" if n else noun for n in range(spans["name"].max() + 1)],
        ("end",),
        sheets.losses(kept.skipped, sheet.place),
        end_ns is None and hints.start_time is None,
        remarks=(sheets.summary(sheet.path, took, len(spans), more, kept.skipped), *sheet.remarks),
        place=noun,
        tool=layout.title,
        loading_ns=loading_ns,
        announced={
            kind: np.flatnonzero(
                cells.mask(pc.equal(cells.text(kept[FOLLOWS]), name).fill_null(False))
            )
            for name, kind in ANNOUNCED.items()
            if FOLLOWS in kept.columns
        },
    )


def _of_training(sheet: Sheet) -> Sheet:
    """A validation's rows say so, or lack the loss that most rows have."""
    is_other = np.zeros(len(sheet), bool)
    for name in sheet.columns.keys() & {"mode", "split", "phase"}:
        found = cells.mapped(sheet[name], lambda x: bool(re.match("(?i)e?val|test", x)))
        is_other |= found.astype(bool)
    losses = (x for x in sheet.columns if "loss" in x and not re.search("val|test", x))
    has_loss = np.zeros(len(sheet), bool)
    for name in losses:  # a loss of NaN is still a step's
        is_text = cells.is_text(column := sheet[name])
        has_loss |= cells.mask(pc.not_equal(column, "") if is_text else column.is_valid())
    if 2 * has_loss.sum() > len(sheet):
        is_other |= ~has_loss & cells.are_missing(sheet["begins"])
    return sheet if is_other.all() else sheet.without(is_other, "of validation or other work")


def _once(sheet: Sheet, roles: dict[str, str], hints: Hints) -> Sheet:
    """Several ranks, or two log handlers, may print each step."""
    if "step" not in roles or not len(sheet):
        return sheet
    t_ns = dates.unix_ns(sheet, roles["end"], hints) if "end" in roles else None
    texts, ranks = cells.distinct(sheet["rank"]) if "rank" in sheet.columns else ([], np.zeros(0))
    if len(texts) > 1 and (
        np.count_nonzero(np.diff(ranks)) > len(texts)
        or (t_ns is not None and (np.diff(t_ns) < 0).any())
    ):
        is_other = ranks != np.bincount(ranks).argmax()
        return _once(sheet.without(is_other, "of other ranks"), roles, hints)
    step = cells.numbers(sheet, roles["step"])
    is_again = np.diff(step, prepend=np.nan) == 0
    if t_ns is not None and "epoch" not in roles and (np.diff(step) < 0).any():
        order = np.argsort(step, kind="stable")  # their lines may come late
        is_near = np.abs(np.diff(t_ns[order])) < _SAME_LINE_NS
        is_again[order[1:]] |= (np.diff(step[order]) == 0) & is_near
    return sheet.without(is_again, "repeated")


def _clock_ns(
    sheet: Sheet, roles: dict[str, str], role: str, unit: str | None, hints: Hints
) -> Ints:
    if role == "end":
        return dates.unix_ns(sheet, roles[role], hints)
    t_ns = np.rint(np.nan_to_num(durations.read_ns(sheet, roles[role], unit)[0])).astype(np.int64)
    if roles[role] == "time_of_day":  # the day is in the place of the year, which is not known
        t_ns += (1 + np.cumsum(np.diff(t_ns, prepend=0) < -_DAY_NS / 2)) * _DAY_NS
    return t_ns


def _coarsened(sheet: Sheet, roles: dict[str, str], t_ns: Ints) -> Sheet:
    """A clock of whole seconds can only time several short steps together."""
    apart_ns = np.diff(t_ns)
    if len(t_ns) < 3 or not dates.are_whole_seconds(t_ns) or np.median(apart_ns) >= 5 * SECOND:
        return sheet
    is_first = Counter.of(sheet, roles).is_first
    is_last, run = np.roll(is_first, -1), np.cumsum(is_first) - 1
    each_ns = int(np.clip(10 * apart_ns.clip(0, 5 * SECOND).mean() // SECOND, 3, 10)) * SECOND
    whole = (t_ns[is_last] - t_ns[is_first]) // each_ns  # the rest joins the last stretch
    stretch = np.minimum((t_ns - t_ns[is_first][run]) // each_ns, (whole - 1).clip(0)[run])
    is_kept: Mask = is_first | is_last | (np.diff(stretch, prepend=0) > 0)
    remark = f"Its clock has whole seconds, so steps are timed {each_ns // SECOND} s at a time."
    return replace(sheet.without(~is_kept), remarks=(*sheet.remarks, remark))


def _between(counter: Counter, t_ns: Ints, role: str) -> tuple[Floats, Floats]:
    """The steps and the time since the row before, or NaN."""
    counts, dur_ns = counter.strides, np.diff(t_ns, prepend=t_ns[0]).astype(float)
    dur_ns[counter.is_first | (dur_ns < 0)] = np.nan
    if (is_jump := counts > 10 * counter.usual).any() and np.isfinite(dur_ns).any():
        usual_ns = np.nanmedian(dur_ns / counts.clip(1))
        dur_ns[is_jump & (dur_ns < 0.2 * counts * usual_ns)] = np.nan  # it resumed at that step
    if role == "elapsed" and t_ns[0] < _DAY_NS and 0 < counter.step[0] <= counter.usual:
        counts[0], dur_ns[0] = counter.step[0], t_ns[0] or np.nan
    return counts, dur_ns


def _stated_ns(sheet: Sheet, name: str, role: str, unit: str | None, counts: Floats) -> Floats:
    if role == "rate":
        per_s = cells.numbers(sheet, name)
        return np.asarray(counts * SECOND / np.where(per_s > 1e-7, per_s, np.nan))
    return durations.read_ns(sheet, name, unit)[0] * (1 if role == "interval" else counts)


def _spans(
    kept: Sheet, counter: Counter, counts: Floats, dur_ns: Floats, end_ns: Ints | None, hints: Hints
) -> Table:
    if not (
        dur_ns.sum(where=np.isfinite(dur_ns)) < 1e18
        and counter.step.max() + counter.before.max() < 1e15
    ):
        raise InputError(f"{kept.path} adds up to decades; check its unit, or give --unit.")
    if end_ns is None:  # steps with no line take up room too
        each_ns = np.nan_to_num(dur_ns / counts.clip(1))
        unlogged_ns = (counter.strides - counts).clip(0) * np.minimum(each_ns, np.roll(each_ns, 1))
        end_ns = np.cumsum(np.nan_to_num(dur_ns) + unlogged_ns).clip(0, 2e18).astype(np.int64)
        end_ns += hints.start_ns or 0
    rows = as_slice(np.isfinite(dur_ns))
    build = Columns.table if len(kept) >= LONG_ROWS else table
    return build(
        _ROWS,
        len(kept),
        size=lean(counts[rows]),
        step=blockwise(
            lambda a, b: (a + b + 1).astype(int), counter.step[rows], counter.before[rows]
        ),
        start_ns=blockwise(lambda a, b: a - b.astype(int), end_ns[rows], dur_ns[rows]),
        end_ns=end_ns[rows],
        name=counter.program[rows],
        source=SpanSource.LINE,
    )
