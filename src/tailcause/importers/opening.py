"""Tells a file's kind by its content, and gives its rows block by block."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from typing import Literal

import numpy as np

from tailcause.importers import (
    delimited,
    gpu_columns,
    json_rows,
    json_text,
    parquet_rows,
    raw,
    refusals,
    summaries,
    tables,
    tensorboard,
    text_logs,
    wrapped,
)
from tailcause.importers.json_text import Batch, Record, objects
from tailcause.importers.known import LAYOUTS, load_tests, training
from tailcause.importers.layout import HOME_MADE, Opened
from tailcause.importers.sheet import Sheet, heading
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError

Document = Literal["profiler", "nsight", "inspector"]  # each has a reader of its own
_HEAD_CHARS, _MAX_START_UP_BLOCKS = 1 << 18, 16
_JSON_LINE = re.compile(r'(?m)^\{".*\}$')
_OTHER_LINE = re.compile(r'(?m)^(?![ \t]*(["#/\]}]|[\[{]+["\s]|\[\{|true|false|null)).*[A-Za-z]{3}')
_EVENTS = replace(training.ANY_TABLE, title="TensorBoard events")


def open_file(file: raw.File, hints: Hints) -> Opened | Document:
    if file.start.startswith(b"SQLite format 3"):
        return "nsight"
    if tensorboard.MARK in file.start:
        return Opened(_EVENTS, iter([tensorboard.sheet(file.path, file.data())]))
    if file.start.startswith(parquet_rows.MARK):
        return tables.opened(parquet_rows.sheets(file), hints)
    head = next(filter(str.strip, file.blocks()), "")[:_HEAD_CHARS]
    refusals.check_text(file, head)
    try:
        return _open(file, head, hints)
    except InputError:
        if wrapped.is_wrapped(head):
            (inner := copy(file)).unwrap = wrapped.unwrapped
            with suppress(InputError):
                return _open(inner, inner.unwrap(head), hints)
        raise


def _open(file: raw.File, head: str, hints: Hints) -> Opened | Document:
    if (start := json_text.start_of(head)) is None:
        return _text(file, head, hints)
    if re.search('"(coll_perf|p2p_perf)"', head):
        return "inspector"
    blocks, is_object = chain([text := next(rest := file.blocks())], rest), head[start] == "{"
    end = text.find("\n", start) + 1
    if end and not (is_object and text[max(end - 99, start) : end].rstrip().endswith("}")):
        blocks = chain([text := file.text()])  # its objects take several lines
    if is_object and '"traceEvents"' in text:
        return "profiler"
    try:
        return _json(file, text, blocks, hints)
    except InputError:
        # A program may print its settings before its log, or print Python's dicts.
        if len(_OTHER_LINE.findall(head)) > 2:
            return _text(file, head, hints)
        raise


def _json(file: raw.File, sample: str, blocks: Iterator[str], hints: Hints) -> Opened:
    """The layout is that of the sample's first objects. The first block may be the sample."""
    path, batches = file.path, json_text.batches(file.path, sample)
    names = (sheet := json_rows.of_batch(path, first := next(batches))).columns
    many = next((x for x in LAYOUTS if x.rows and x.fits(names) and x.inside in sample), None)
    if many and many.rows:
        if (block := next(blocks)) is sample:  # it may be one large object, so it is parsed once
            rest = json_rows.batches(path, blocks, block.count("\n") + 1)
            batches = chain([first], batches, rest)
        else:
            batches = json_rows.batches(path, chain([block], blocks))
        return Opened(many, json_rows.expanded(path, batches, many.rows, bool(hints.columns)))
    layout, is_alone = tables.layout_of(names, hints), len(first.records) == 1
    if is_alone and layout in (None, HOME_MADE, training.ANY_TABLE):
        if rows := _longest_list(first.records[0]):
            inner = json_rows.of_batch(path, Batch(rows, [1] * len(rows)))
            if found := tables.layout_of(inner.columns, hints):
                sheets = json_rows.expanded(path, json_rows.batches(path, blocks), _longest_list)
                with refusals.or_kind(path, sample):
                    return tables.opened(sheets, hints, found)
            sheet = inner
        refusals.check_kind(path, sample)
    # The program's other records may come first.
    later = (json_rows.of_batch(path, x).columns for x in islice(batches, _MAX_START_UP_BLOCKS))
    if layout := layout or next(filter(None, (tables.layout_of(x, hints) for x in later)), None):
        return tables.opened(json_rows.sheets(path, blocks), hints, layout)
    refusals.check_kind(path, sample)
    raise tables.refusal(sheet, hints)


def _longest_list(record: Record) -> list[Record]:
    """As in {"settings": ..., "requests": [...]}."""
    return max((list(objects(value)) for value in record.values()), key=len, default=[])


def _text(file: raw.File, head: str, hints: Hints) -> Opened:
    def header(*, is_lenient: bool) -> delimited.Header | None:
        return delimited.find_header(
            head, lambda names: tables.layout_of(names, hints, is_lenient=is_lenient)
        ) or load_tests.jmeter_header(head)

    def table(found: delimited.Header) -> Opened:
        layout = tables.layout_of(list(map(heading, found.cells)), hints) or HOME_MADE
        return tables.opened(delimited.sheets(file.path, file.blocks(), found), hints, layout)

    # A title, or a row that was split at the wrong delimiter, may hold one known word but not two.
    # Source code in a log may hold two, but not on its first line.
    if (sure := header(is_lenient=False)) and not sure.start:
        return table(sure)
    if opened := text_logs.known(file, LAYOUTS, head):
        return opened
    if lines := _JSON_LINE.findall(head):
        with suppress(InputError):  # the odd line of JSON in some other log
            return _json(file, "\n".join([*lines, ""]), file.blocks(), hints)
    likely = sure or header(is_lenient=True)
    is_table = likely and delimited.has_rows(head, likely)
    if not is_table and (opened := text_logs.with_steps(file, head, hints)):
        return opened
    if not sure:
        summaries.check(file.path, head, file.blocks(), hints)
    if likely:
        if not sure:
            refusals.check_kind(file.path, head)
        return table(likely)
    # A job may print much before its first step.
    for block in islice(file.blocks(), _MAX_START_UP_BLOCKS * (len(head) == _HEAD_CHARS)):
        if re.search("(?i)step|iter|epoch|it/s|s/it", block) and (
            opened := text_logs.known(file, training.LAYOUTS, block)
            or text_logs.with_steps(file, block[-_HEAD_CHARS:], hints)
        ):
            return opened
    if opened := text_logs.as_named(file, head, hints):
        return opened
    refusals.check_kind(file.path, head)
    if delimited.find_header(head, lambda x: gpu_columns.are_known(x, hints.columns, least=3)):
        raise refusals.IsGpuLog(file.path)
    names = list(map(heading, delimited.widest_line(head)))
    if delimited.are_headings(names) or refusals.are_statistics(names):
        sheet = Sheet(file.path, dict.fromkeys(names), np.zeros(0, int))
        if found := delimited.find_header(head, lambda cells: cells == names):
            with suppress(InputError):  # its values only make the advice better
                sheet = next(delimited.sheets(file.path, [head], found))
        raise tables.refusal(sheet, hints)
    raise text_logs.refusal(file, head)
