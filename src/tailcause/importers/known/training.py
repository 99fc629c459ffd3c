"""The lines that well-known training loops print. Any others are read by their words."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.fields import DATE, RANK
from tailcause.importers.layout import Layout
from tailcause.importers.sheet import OTHER_TEXT, Sheet
from tailcause.importers.text_rows import FOLLOWS
from tailcause.model import units

_STAMP, _NUMBER = f"(?P<date>{DATE})", r"\d{1,12}(?:\.\d+)?"
_STEP, _OF = r"(?P<step>\d{1,12})", r"(?P<of>\d{1,12})"


def _from_each_start(sheet: Sheet) -> Sheet:
    step = np.fmax(cells.numbers(sheet, "step"), cells.numbers(sheet, "begins") - 1)
    return sheet.with_columns(step=step)


def _without_evaluations(sheet: Sheet) -> Sheet:
    is_aside = ~cells.are_missing(sheet["aside"])
    if asides := cells.text(sheet["aside"]).filter(is_aside).to_pylist():
        remark = f"The times of steps {units.some(asides, 6)} include an evaluation."
        sheet = sheet.with_remarks(remark)
    is_after = np.r_[False, is_aside[:-1]]
    follows = pc.if_else(is_after, "evaluation", cells.text(sheet[FOLLOWS]))
    return sheet.with_columns(follows=follows).without(is_aside, OTHER_TEXT)


ANY_TABLE = Layout("a table of steps", {}, has_steps=True, has_other_text=True)
ANY_LINES = replace(ANY_TABLE, title="lines with step numbers")
_KNOWN = replace(ANY_TABLE, columns={"step": "step"})
_IN_SECONDS = replace(ANY_TABLE, unit="s")
LAYOUTS = (
    replace(_IN_SECONDS, title="Ultralytics' results", marks="epoch time lr_pg0"),
    replace(_IN_SECONDS, title="Chainer's log", marks="iteration elapsed_time main_loss"),
    replace(
        _IN_SECONDS,
        title="Stable-Baselines3's progress",
        columns={"step": "time_iterations time_total_timesteps", "elapsed": "time_time_elapsed"},
        marks="time_time_elapsed time_total_timesteps",
    ),
    replace(
        _KNOWN,
        title="Megatron's output",
        lines=(
            rf"iteration[\s=:]+{_STEP}\s*/\s*{_OF} ?\|.{{0,400}}?"
            r"elapsed[ _]time[ _]per[ _]iteration[ _]\(?(?P<step_time_unit>m?s)\)?[:=] *"
            rf"(?P<step_time>{_NUMBER})(?=[\s|])",
            _STAMP,
            RANK,
        ),
    ),
    replace(
        _KNOWN,
        title="torchtitan's output",
        lines=(
            rf"step(?<!validate step): +{_STEP} +loss: .{{0,200}}?(?:memory|[tw]ps): "
            r"|Training starts at step (?P<begins>\d{1,12})",
            _STAMP,
            RANK,
        ),
        prepare=_from_each_start,
    ),
    replace(
        _KNOWN,
        title="nanoGPT's output",
        lines=(
            rf"iter {_STEP}: loss [^,]{{1,40}},.{{0,200}}? time:? (?P<dt_ms>{_NUMBER}) ?ms"
            r"|step (?P<aside>\d{1,12}): train loss ",
            _STAMP,
        ),
        prepare=_without_evaluations,
        is_sampled=True,
    ),
    replace(  # build-nanogpt, nanochat and llm.c
        _KNOWN,
        title="nanoGPT's output",
        lines=(
            rf"step +{_STEP}(?:/{_OF})?(?: \([\d.]+%\))? ?\| (?:train )?loss.{{0,200}}?"
            rf"\| (?:dt: *)?(?P<dt_ms>{_NUMBER}) ?ms\b",
            _STAMP,
        ),
        is_sampled=True,
    ),
    replace(
        _KNOWN,
        title="modded-nanogpt's output",
        columns={"step": "step", "elapsed": "train_time_ms"},
        lines=(rf"step:{_STEP}/{_OF} .{{0,200}}?train_time:(?P<train_time_ms>{_NUMBER})ms", _STAMP),
    ),
)
