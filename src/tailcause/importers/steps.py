"""Reads steps from a counter with a clock, a running total, a rate or a duration."""

import re

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import cells, dates, durations, meanings
from tailcause.importers.counters import Counter
from tailcause.importers.layout import Layout
from tailcause.importers.log import UNDATED, LatencyLog, check_total, spans_of
from tailcause.importers.sheet import NO_TIME, Sheet
from tailcause.importers.text_rows import FOLLOWS
from tailcause.importers.values import Hints
from tailcause.model.budgets import ANNOUNCED
from tailcause.model.columns import as_slice, blockwise, lean
from tailcause.model.rows import lengths_ns
from tailcause.model.tables import SECOND, Floats, Ints, Mask, SpanSource, Table

_SAME_LINE_NS = 5 * SECOND


def read(sheet: Sheet, layout: Layout, hints: Hints) -> LatencyLog:
    chosen = {**layout.assign(sheet.columns, {}), **hints.columns}
    roles = meanings.assign(sheet := _of_training(sheet), chosen)
    sheet = _counted_and_dated(sheet, roles, hints).require_rows(layout.title)
    role, roles[role], unit = meanings.settled(sheet, roles, hints, hints.unit or layout.unit)
    roles = {x: roles[x] for x in ("step", "epoch", "end", role, "data_time") if x in roles}
    if role not in ("duration", "interval"):  # nothing says what it is a part of
        roles.pop("data_time", None)
    is_untimed = cells.are_missing(sheet[roles[role]]) & cells.are_missing(sheet["begins"])
    sheet = _once(sheet.without(is_untimed, NO_TIME).require_rows(layout.title), roles)
    if is_clock := role in ("end", "elapsed"):
        sheet = _coarsened(sheet, roles, _clock_ns(sheet, roles[role], role, unit))
    counter = Counter.of(sheet, roles)
    end_ns = cells.array(sheet[roles["end"]]) if "end" in roles else None
    if is_clock:
        counts, dur_ns = _between(counter, _clock_ns(sheet, roles[role], role, unit), role)
    else:
        is_sample = layout.is_sampled or cells.mask(sheet["is_sample"].is_valid()).mean() > 0.5
        counts = lean(np.ones(len(sheet)) if is_sample else counter.since_last_line())
        dur_ns = _stated_ns(sheet, roles[role], role, unit, counts)
        if end_ns is not None and counter.usual > 1:  # it may be the last step's, and no mean
            room_ns = np.diff(end_ns, prepend=0) + SECOND * dates.are_whole_seconds(end_ns)
            dur_ns = np.where((dur_ns > 1.5 * room_ns) & (room_ns > 0), room_ns, dur_ns)
    end_ns = end_ns if end_ns is None else dates.within_seconds(end_ns)
    sheet = sheet.with_remarks(*counter.remarks(counts, dur_ns, end_ns))
    sheet = sheet.without(np.isnan(dur_ns), "rows with no earlier time to measure from")
    check_total(sheet.require_rows(layout.title).path, dur_ns)
    spans, loading_ns = _spans(counter, counts, dur_ns, end_ns, hints), None
    if name := roles.get("data_time"):
        each_ns = np.nan_to_num(durations.read_ns(sheet, name, meanings.unit_of(name) or unit)[0])
        each_ns *= 1 if role == "interval" else spans["size"]
        loading_ns = np.minimum(each_ns, lengths_ns(spans)).astype(np.int64)
    noun = "epoch" if "epoch" in roles.get("step", "") else "step"
    roles[role] += f" (in {unit})" if unit else ""
    summary = sheet.summary(layout.title, roles, f" for {int(spans['size'].sum()):,} {noun}s")
    return LatencyLog(
        sheet.path,
        spans,
        [f"{noun} of program {n + 1}" if n else noun for n in range(spans["name"].max() + 1)],
        ("end",),
        sheet.losses(),
        end_ns is None and hints.start_time is None,
        remarks=(summary + UNDATED * (end_ns is None), *sheet.remarks),
        place=noun,
        tool=layout.title,
        loading_ns=loading_ns,
        announced={
            kind: np.flatnonzero(cells.matches(sheet[FOLLOWS], name))
            for name, kind in ANNOUNCED.items()
            if FOLLOWS in sheet.columns
        },
    )


def _counted_and_dated(sheet: Sheet, roles: dict[str, str], hints: Hints) -> Sheet:
    """The dates become Unix nanoseconds, or lose their role if most rows have none."""
    if name := roles.get("step"):
        sheet = sheet.without(~(cells.numbers(sheet, name) >= 0), "rows with no step number")
        is_huge = cells.numbers(sheet, name) > 1e14
        sheet.refuse(is_huge, name, "too large for a step number; add --column step=NAME")
    if name := roles.get("end"):
        if 2 * (is_undated := cells.are_missing(sheet[name])).sum() < len(sheet):
            sheet = sheet.without(is_undated, "rows with no timestamp", is_loss=True)
            return sheet.with_columns(**{name: dates.unix_ns(sheet, name, hints)})
        del roles["end"]
    return sheet


def _of_training(sheet: Sheet) -> Sheet:
    """A validation's rows say so, or lack the loss that most rows have."""
    is_other, has_loss = np.zeros((2, len(sheet)), bool)
    for name in sheet.columns:
        if name in ("mode", "split", "phase"):
            is_other |= cells.matches(sheet[name], "e?val|test")
        elif "loss" in name and not re.search("val|test", name):  # a loss of NaN is still a step's
            is_number = cells.is_number(loss := sheet[name])
            has_loss |= cells.mask(
                loss.is_valid() if is_number else pc.not_equal(cells.text(loss), "")
            )
    if 2 * has_loss.sum() > len(sheet):
        is_other |= ~has_loss & cells.are_missing(sheet["begins"])
    what = "validation rows and others with no training loss"
    return sheet if is_other.all() else sheet.without(is_other, what)


def _once(sheet: Sheet, roles: dict[str, str]) -> Sheet:
    """Several ranks, or two log handlers, may print each step."""
    if "step" not in roles:
        return sheet
    t_ns = cells.array(sheet[roles["end"]]) if "end" in roles else None
    texts, ranks = cells.distinct(sheet["rank"]) if "rank" in sheet.columns else ([], np.zeros(0))
    if len(texts) > 1 and (
        np.count_nonzero(np.diff(ranks)) > len(texts)
        or (t_ns is not None and (np.diff(t_ns) < 0).any())
    ):
        is_other = ranks != np.bincount(ranks).argmax()
        return _once(sheet.without(is_other, "lines of other ranks"), roles)
    step = cells.numbers(sheet, roles["step"])
    is_again = np.diff(step, prepend=np.nan) == 0
    if t_ns is not None and "epoch" not in roles and (np.diff(step) < 0).any():
        order = np.argsort(step, kind="stable")  # their lines may come late
        is_near = np.abs(np.diff(t_ns[order])) < _SAME_LINE_NS
        is_again[order[1:]] |= (np.diff(step[order]) == 0) & is_near
    return sheet.without(is_again, "repeated rows")


def _clock_ns(sheet: Sheet, name: str, role: str, unit: str | None) -> Ints:
    if role == "end":
        return cells.array(sheet[name])
    t_ns = np.rint(np.nan_to_num(durations.read_ns(sheet, name, unit)[0])).astype(np.int64)
    return dates.over_midnights(t_ns) if name == "time_of_day" else t_ns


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
    remark = f"Its times are whole seconds, so steps are averaged over {each_ns // SECOND} s."
    return sheet.without(~is_kept, "rows averaged with the next").with_remarks(remark)


def _between(counter: Counter, t_ns: Ints, role: str) -> tuple[Floats, Floats]:
    """The steps and the time since the row before, or NaN."""
    counts, dur_ns = counter.strides, np.diff(t_ns, prepend=t_ns[0]).astype(float)
    dur_ns[counter.is_first | (dur_ns < 0)] = np.nan
    if (is_jump := counts > 10 * counter.usual).any() and np.isfinite(dur_ns).any():
        usual_ns = np.nanmedian(dur_ns / counts.clip(1))
        dur_ns[is_jump & (dur_ns < 0.2 * counts * usual_ns)] = np.nan  # it resumed at that step
    if role == "elapsed" and t_ns[0] < dates.DAY_NS and 0 < counter.step[0] <= counter.usual:
        counts[0], dur_ns[0] = counter.step[0], t_ns[0] or np.nan
    counts[np.isnan(dur_ns)] = counter.usual  # of no span, and then most logs' are all alike
    return lean(counts), dur_ns


def _stated_ns(sheet: Sheet, name: str, role: str, unit: str | None, counts: Floats) -> Floats:
    if role == "rate":
        per_s = cells.numbers(sheet, name)
        return np.asarray(counts * SECOND / np.where(per_s > 1e-7, per_s, np.nan))
    return durations.read_ns(sheet, name, unit)[0] * (1 if role == "interval" else counts)


def _spans(
    counter: Counter, counts: Floats, dur_ns: Floats, end_ns: Ints | None, hints: Hints
) -> Table:
    if end_ns is None:  # steps with no line take up room too
        each_ns = np.nan_to_num(dur_ns / counts.clip(1))
        unlogged_ns = (counter.strides - counts).clip(0) * np.minimum(each_ns, np.roll(each_ns, 1))
        end_ns = np.cumsum(np.nan_to_num(dur_ns) + unlogged_ns).clip(0, 2e18).astype(np.int64)
        end_ns += hints.start_ns or 0
    rows = as_slice(np.isfinite(dur_ns))
    return spans_of(
        blockwise(lambda a, b: a - b.astype(int), end_ns[rows], dur_ns[rows]),
        end_ns[rows],
        size=counts[rows],
        step=blockwise(
            lambda a, b: (a + b + 1).astype(int), counter.step[rows], counter.before[rows]
        ),
        name=counter.program[rows],
        source=SpanSource.LINE,
    )
