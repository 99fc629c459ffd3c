"""tqdm's progress bars, as Slurm or a redirect saves them."""

import numpy as np

from tailcause.importers import cells, durations
from tailcause.importers.layout import Layout
from tailcause.importers.sheet import Sheet
from tailcause.model.tables import SECOND, Floats, Ints

_OTHER_WORK = (
    r".*\b(e?val|evaluat\w+|validat\w+|test(ing)?|sanity|predict\w*|(down)?loading|fetching|map"
    r"|captur\w+|process\w+|adding|render\w+|tokeniz\w+|generating|writing|saving)\b[^=]*$"
)
_OTHERS = "other progress bars"
_SMOOTHING = 0.3  # tqdm's default weight of the newest update in its rate
_MIN_UPDATES, _CHECKED_UPDATES = 10, 50


def _main_bar(sheet: Sheet) -> Sheet:
    """The bars of one length that ran longest, with each update once."""
    if not len(sheet := sheet.without(cells.matches(sheet["label"], _OTHER_WORK), _OTHERS)):
        return sheet
    step, elapsed_s = cells.numbers(sheet, "step"), durations.read_ns(sheet, "elapsed", "s")[0]
    elapsed_s, lengths = elapsed_s / SECOND, cells.distinct(sheet["of"])[1]
    if (step == cells.numbers(sheet, "of")).all():
        return _finished_bars(sheet, step, elapsed_s, lengths)
    order = np.argsort(lengths, kind="stable")
    is_update = (np.diff(step[order]) > 0) & (np.diff(lengths[order]) == 0)
    kinds, count = lengths[order][1:][is_update], lengths.max() + 1
    ran_s = np.bincount(kinds, np.diff(elapsed_s[order])[is_update].clip(0), count)
    has_enough = np.bincount(kinds, minlength=count) >= _MIN_UPDATES
    is_own = lengths == np.lexsort((ran_s, has_enough))[-1]
    sheet, step, elapsed_s = sheet.without(~is_own, _OTHERS), step[is_own], elapsed_s[is_own]
    # A bar is drawn again after each printed line, and by each rank.
    is_new_bar = np.r_[True, step[1:] < step[:-1] / 2]
    reached = np.maximum.accumulate(step + np.cumsum(is_new_bar) * (step.max() + 1))
    is_new = np.diff(reached, prepend=-1) > 0
    sheet, step, elapsed_s = sheet.without(~is_new, "redraws"), step[is_new], elapsed_s[is_new]
    each_s = np.fmax(cells.numbers(sheet, "s_per"), 1 / cells.numbers(sheet, "per_s").clip(1e-9))
    bars = np.split(np.arange(len(step)), np.flatnonzero(is_new_bar[is_new])[1:])
    exact = [_exact_s(step[bar], elapsed_s[bar], each_s[bar]) for bar in bars]
    is_exact = 2 * sum(not np.array_equal(x, np.round(x)) for x in exact) > len(exact)
    return sheet.with_columns(elapsed_s=np.concatenate(exact) if is_exact else elapsed_s)


def _finished_bars(sheet: Sheet, step: Floats, took_s: Floats, lengths: Ints) -> Sheet:
    """A terminal or a notebook keeps only the last drawing of each. They are laid end to end."""
    drawn = np.array([step, took_s, cells.distinct(sheet["label"])[1]])
    is_kept = np.diff(drawn, prepend=-1).any(axis=0)
    is_kept &= lengths == np.bincount(lengths, took_s * is_kept).argmax()
    totals = {"step": step[is_kept].cumsum(), "elapsed_s": took_s[is_kept].cumsum()}
    return sheet.without(~is_kept, _OTHERS).with_columns(**totals)


def _exact_s(step: Floats, elapsed_s: Floats, each_s: Floats) -> Floats:
    """A bar's clock has whole seconds, but its rate is the ratio of two moving averages, which
    can be undone. That holds only if the result keeps up with the clock."""
    steps, mean_steps = np.diff(step, prepend=0), np.zeros(len(step))
    for at in range(len(step)):
        mean_steps[at] = _SMOOTHING * steps[at] + (1 - _SMOOTHING) * mean_steps[at - 1] * (at > 0)
    mean_s, ticks_s = np.nan_to_num(mean_steps * each_s), np.diff(elapsed_s, prepend=0)
    took_s = (mean_s - (1 - _SMOOTHING) * np.r_[0, mean_s[:-1]]) / _SMOOTHING
    is_off = (took_s < 0) | (np.abs(took_s - ticks_s) > 1 + 0.02 * ticks_s)
    exact_s = np.cumsum(np.where(is_off, ticks_s, took_s))
    rows = np.r_[0 : len(step) : _CHECKED_UPDATES, len(step) - 1]
    drift_s, ran_s = np.diff((exact_s - elapsed_s)[rows]), np.diff(elapsed_s[rows])
    does_keep_up = (np.abs(drift_s) < 1.5 + 0.02 * ran_s).all()
    return exact_s if does_keep_up and is_off.mean() < 0.05 else elapsed_s


LAYOUT = Layout(
    "tqdm's progress bar",
    {"step": "step", "elapsed": "elapsed_s"},
    lines=(
        r"(?<![\d.])(?P<step>\d{1,12})(?:/(?P<of>\d{1,12})|it) "
        r"\[(?P<elapsed>(?:\d{1,4}:)?\d\d:\d\d)"
        r"(?:<[\d:?]+)?, *(?:(?P<s_per>\d+\.\d+) ?s/|(?:(?P<per_s>\d+\.\d+)|\?) ?)"
        r"(?:it|iter|step|batch|epoch|update)",
        r"(?P<label>[^|:]{1,60}): +(?:\d+%|\d+it)",
    ),
    prepare=_main_bar,
    needs="label s_per per_s",
    has_other_text=True,
    has_steps=True,
)
