"""Tells a file's kind by its content, and gives its rows block by block."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from tailcause.importers import (
    delimited,
    gpu_columns,
    json_rows,
    json_text,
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
from tailcause.importers.sheet import heading
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError

_HEAD_CHARS, _MAX_START_UP_BLOCKS = 1 << 18, 16
_JSON_LINE = re.compile(r'(?m)^\{".*\}$')
_OTHER_LINE = re.compile(r'(?m)^(?![ \t]*(["#/\]}]|[\[{]+["\s]|\[\{|true|false|null)).*[A-Za-z]{3}')
_EVENTS = replace(training.ANY_TABLE, title="TensorBoard's events")


@dataclass(frozen=True)
class Document:
    """A file that has a reader of its own."""

    kind: Literal["profiler", "nsight", "inspector"]
    text: str = ""


def open_file(file: raw.File, hints: Hints) -> Opened | Document:
    if file.start.startswith(b"SQLite format 3"):
        return Document("nsight")
    if tensorboard.MARK in file.start:
        return Opened(_EVENTS, iter([tensorboard.sheet(file.path, file.data())]))
    if file.is_parquet:
        from tailcause.importers import parquet_rows

        first = next(sheets := parquet_rows.sheets(file))
        if not (layout := tables.layout_of(first.columns, hints)):
            raise tables.refusal(file.path, first.columns, hints)
        return tables.opened(layout, chain([first], sheets), hints)
    head = next(file.blocks(), "")[:_HEAD_CHARS]
    if not head.strip() and not any(map(str.strip, file.blocks())):
        raise raw.empty(file.path)
    refusals.check_binary(file.path, file.start, head)
    try:
        return _open(file, hints)
    except InputError:
        if wrapped.is_wrapped(head):
            with suppress(InputError):
                return _open(wrapped.Unwrapped(file), hints)
        raise


def _open(file: raw.File, hints: Hints) -> Opened | Document:
    first_block = next(blocks := file.blocks(), "")
    blocks, head = chain([first_block], blocks), first_block[:_HEAD_CHARS]
    if (start := json_text.start_of(head)) is None:
        return _text(file, head, hints)
    end, is_object = first_block.find("\n", start) + 1, head[start] == "{"
    if end and not (is_object and first_block[max(end - 99, start) : end].rstrip().endswith("}")):
        blocks = iter([first_block := file.text()])  # its objects take several lines
    if is_object and '"traceEvents"' in first_block:
        return Document("profiler", first_block)
    if re.search('"(coll_perf|p2p_perf)"', head):
        return Document("inspector", file.text())
    try:
        return _json(file.path, first_block, blocks, hints, is_first_block=True)
    except InputError:
        # A program may print its settings before its log, or print Python's dicts.
        if len(_OTHER_LINE.findall(head)) > 2:
            return _text(file, head, hints)
        raise


def _json(
    path: Path, text: str, blocks: Iterable[str], hints: Hints, *, is_first_block: bool
) -> Opened:
    batches = json_text.batches(path, text)
    batch = next(batches)
    names = json_rows.of_batch(path, batch).columns
    many = (x for x in LAYOUTS if x.rows and x.fits(names) and x.inside in text)
    layout = next(many, None) or tables.layout_of(names, hints)
    is_alone = len(batch.records) == 1
    if layout is None or (layout in (HOME_MADE, training.ANY_TABLE) and is_alone):
        if is_alone and (rows := _longest_list(batch.records[0])):
            inner = json_rows.of_batch(path, Batch(rows, [1] * len(rows))).columns
            if found := tables.layout_of(inner, hints):
                with refusals.or_kind(path, text):
                    return tables.opened(
                        found, json_rows.sheets(path, blocks, _longest_list), hints
                    )
            names = names if layout else inner
        refusals.check_kind(path, text)
    if layout is None:
        # The program's other records may come first.
        for more in islice(batches, _MAX_START_UP_BLOCKS):
            if layout := tables.layout_of(json_rows.of_batch(path, more).columns, hints):
                break
        else:
            raise tables.refusal(path, names, hints)
    if not layout.rows:
        return tables.opened(layout, json_rows.sheets(path, blocks), hints)
    depth = json_rows.MAX_DEPTH if hints.columns else 1
    if not is_first_block:
        return Opened(layout, json_rows.sheets(path, blocks, layout.rows, depth=depth))
    # It may be one large object, which is parsed only once.
    first = (json_rows.expanded(path, x, layout.rows, depth) for x in chain([batch], batches))
    rest = json_rows.sheets(path, islice(blocks, 1, None), layout.rows, text.count("\n") + 1, depth)
    return Opened(layout, chain(chain.from_iterable(first), rest))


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
        return tables.opened(layout, delimited.sheets(file.path, file.blocks(), found), hints)

    # A title, or a row that was split at the wrong delimiter, may hold one known word but not two.
    # Source code in a log may hold two, but not on its first line.
    if (sure := header(is_lenient=False)) and not sure.start:
        return table(sure)
    if opened := text_logs.known(file, LAYOUTS, head):
        return opened
    if lines := _JSON_LINE.findall(head):
        with suppress(InputError):  # the odd line of JSON in some other log
            text = "\n".join([*lines, ""])
            return _json(file.path, text, file.blocks(), hints, is_first_block=False)
    likely = sure or header(is_lenient=True)
    is_table = likely and delimited.has_rows(head, likely)
    if not is_table and (opened := text_logs.with_steps(file, head, hints)):
        return opened
    if sure:
        return table(sure)
    summaries.check(file.path, head, file.blocks(), hints)
    if likely:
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
        raise tables.refusal(file.path, names, hints)
    raise text_logs.refusal(file, head)
