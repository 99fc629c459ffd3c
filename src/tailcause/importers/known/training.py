"""The lines that training loops print."""

from dataclasses import replace
from functools import partial

import numpy as np

from tailcause.importers import cells, dates
from tailcause.importers.layout import Layout
from tailcause.importers.sheet import Sheet
from tailcause.importers.values import Hints
from tailcause.model import units
from tailcause.model.tables import MS, Floats, Ints, Mask

_STAMP = r"(?P<date>\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[-+]\d\d:?\d\d\b)?)"
_RANK = r"^.{0,60}?\[(?:rank ?|default)(?P<rank>\d{1,6})\]"
_STEP, _NUMBER = r"(?P<step>\d{1,12})", r"\d{1,12}(?:\.\d+)?"
_STOP_TIMES, _STOP_NS, _SAME_LINE_NS, _MAX_RESTARTS = 10, 60e9, 5e9, 5


def _steps(sheet: Sheet, hints: Hints, *, is_mean: bool = False) -> Sheet:
    """Gives each line its `end`, its `duration_ms`, and the number of `steps` that took so long.

    A line has its own step's time, or the mean since the line before, or the total so far, or only
    a date. A line with `begins` marks the start of a try, and one with `aside` other work.
    """
    is_aside = ~cells.are_missing(sheet["aside"])
    asides = cells.text(sheet["aside"].filter(is_aside)).to_pylist()
    remarks = []
    if asides:
        remarks.append(f"The times of steps {units.some(asides, 6)} include an evaluation.")
    sheet = sheet.without(is_aside, "of other text")
    is_undated = cells.are_missing(sheet["date"])
    if 2 * is_undated.sum() < len(sheet):
        sheet = sheet.without(is_undated, "with no date", is_loss=True)
    sheet = _once(sheet, hints)
    is_mark = ~cells.are_missing(sheet["begins"])
    if is_mark.all():
        return sheet.without(is_mark, "of other text")
    step = np.where(is_mark, cells.numbers(sheet, "begins") - 1, cells.numbers(sheet, "step"))
    end_ns, counts = _dates_ns(sheet, hints), np.diff(step, prepend=step[0])
    is_first = (counts <= 0) | is_mark
    if "ms" in sheet.columns:
        dur_ms = np.fmin(cells.numbers(sheet, "ms"), cells.numbers(sheet, "s") * 1000)
        counts = _since_last_line(step, counts, is_first) if is_mean else np.ones(len(step))
        dur_ms *= counts
    elif "total_ms" in sheet.columns:
        dur_ms = np.diff(cells.numbers(sheet, "total_ms"), prepend=0)
        counts[0], is_first[0] = step[0], not 0 < step[0] <= np.max(counts[1:], initial=1)
        dur_ms[is_first | (dur_ms < 0)] = np.nan
    elif end_ns is None:
        raise sheet.error(0, "these steps have no times and no dates; log with `%(asctime)s`.")
    else:
        dur_ms = np.diff(end_ns, prepend=end_ns[0]) / MS
        dur_ms[is_first | (dur_ms < 0)] = np.nan
    remarks += _restarts(step, counts, is_first, is_mark, dur_ms, end_ns)
    # Steps with no line take up room where there are no dates.
    unlogged = np.where(is_first, 0, np.diff(step, prepend=step[0]) - counts)
    unlogged_ms = unlogged * np.fmin(each_ms := dur_ms / np.maximum(counts, 1), np.roll(each_ms, 1))
    found = {"step": step, "steps": counts, "duration_ms": dur_ms, "unlogged_ms": unlogged_ms}
    sheet = sheet.with_columns(**found, **({} if end_ns is None else {"end": end_ns}))
    return replace(sheet, remarks=tuple(remarks)).without(is_mark, "of other text")


def _once(sheet: Sheet, hints: Hints) -> Sheet:
    """Several ranks, or two log handlers, may print each step."""
    texts, ranks = cells.distinct(sheet["rank"])
    if len(texts) > 1:
        stamps = cells.array(cells.text(sheet["date"]))
        if np.count_nonzero(np.diff(ranks)) > len(texts) or (stamps[1:] < stamps[:-1]).any():
            with_steps = np.bincount(ranks, ~cells.are_missing(sheet["step"]))
            sheet = sheet.without(ranks != with_steps.argmax(), "of other ranks")
    step = cells.numbers(sheet, "step")
    is_again = np.diff(step, prepend=np.nan) == 0
    if (np.diff(step) < 0).any() and (t_ns := _dates_ns(sheet, hints)) is not None:
        order = np.argsort(step, kind="stable")  # their lines may come late
        is_near = np.abs(np.diff(t_ns[order])) < _SAME_LINE_NS
        is_again[order[1:]] |= (np.diff(step[order]) == 0) & is_near
    return sheet.without(is_again, "repeated")


def _dates_ns(sheet: Sheet, hints: Hints) -> Ints | None:
    if not len(sheet) or cells.are_missing(sheet["date"]).any():
        return None
    return dates.within_seconds(dates.unix_ns(sheet, "date", hints.zone))


def _since_last_line(step: Floats, counts: Floats, is_first: Mask) -> Floats:
    """Where lines are missing, a mean is still only that of the usual interval."""
    usual = np.quantile(counts[~is_first], 0.5, method="higher") if not is_first.all() else 1
    is_steady = (counts == np.roll(counts, 1)) | (counts == np.roll(counts, -1))
    is_aligned = np.mean(step % usual == 0) > 0.5
    guessed = (step - 1) % usual + 1 if is_aligned else np.clip(step, 1, usual)
    return np.where(~is_first & (is_steady | (counts <= usual)), counts, guessed)


def _restarts(
    step: Floats, counts: Floats, is_first: Mask, is_mark: Mask, dur_ms: Floats, end_ns: Ints | None
) -> list[str]:
    """A try also ends where the log is silent for far longer than its steps took."""
    took_ns, found = np.nan_to_num(dur_ms) * MS, []
    idle_ns = (
        np.zeros(len(step)) if end_ns is None else np.diff(end_ns, prepend=end_ns[0]) - took_ns
    )
    usual_ns = 0 if end_ns is None else np.median(np.diff(end_ns, prepend=end_ns[0]))
    is_stop = (is_first | (idle_ns > max(_STOP_TIMES * usual_ns, _STOP_NS))) & ~np.roll(is_mark, 1)
    rows = np.flatnonzero(is_stop[1:]) + 1
    for row in rows[:_MAX_RESTARTS]:
        stop = f"stopped for {idle_ns[row] / 1e9:,.0f} s" if idle_ns[row] > 0 else "stopped"
        again = step[row] + 1 if is_mark[row] else step[row] - max(counts[row], 1) + 1
        how = f"restarted from step {again:.0f}" if is_first[row] else "went on"
        both = "; both tries count" if again <= step[row - 1] else ""
        found.append(f"After step {step[row - 1]:.0f} the job {stop}, and {how}{both}.")
    if (more := len(rows) - _MAX_RESTARTS) > 0:
        found.append(f"It stopped {units.counted(more, 'more time')}.")
    return found


_NANOGPT = Layout(
    "nanoGPT's output",
    {
        "end": "end",
        "duration": "duration_ms",
        "step": "step",
        "steps": "steps",
        "others": "ms s total_ms date rank begins aside",
    },
    lines=(
        rf"iter {_STEP}: loss [^,]{{1,40}},.{{0,200}}? time:? (?P<ms>{_NUMBER}) ?ms"
        r"|step (?P<aside>\d{1,12}): train loss ",
        _STAMP,
    ),
    name="step",
    prepare=_steps,
    has_other_text=True,
    is_whole=True,
)
LAYOUTS = (
    replace(
        _NANOGPT,
        title="Megatron's output",
        lines=(
            rf"iteration[\s=:]+{_STEP}\s*/\s*\d+ ?\|.{{0,400}}?elapsed[ _]time[ _]per[ _]iteration"
            rf"[ _]\(?(?:ms\)?[:=] *(?P<ms>{_NUMBER})|s\)?[:=] *(?P<s>{_NUMBER}))(?=[\s|])",
            _STAMP,
            _RANK,
        ),
        prepare=partial(_steps, is_mean=True),
    ),
    replace(
        _NANOGPT,
        title="torchtitan's output",
        lines=(
            rf"step(?<!validate step): +{_STEP} +loss: .{{0,200}}?(?:memory|[tw]ps): "
            r"|Training starts at step (?P<begins>\d{1,12})",
            _STAMP,
            _RANK,
        ),
    ),
    _NANOGPT,
    replace(  # build-nanogpt, nanochat and llm.c
        _NANOGPT,
        lines=(
            rf"step +{_STEP}(?:/\d+)?(?: \([\d.]+%\))? ?\| (?:train )?loss.{{0,200}}?"
            rf"\| (?:dt: *)?(?P<ms>{_NUMBER}) ?ms\b",
            _STAMP,
        ),
    ),
    replace(
        _NANOGPT,
        title="modded-nanogpt's output",
        lines=(rf"step:{_STEP}/\d+ .{{0,200}}?train_time:(?P<total_ms>{_NUMBER})ms", _STAMP),
    ),
)
