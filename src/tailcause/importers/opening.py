"""Recognises a file's layout, and gives its rows block by block."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path

from tailcause.importers import (
    delimited,
    json_rows,
    json_text,
    raw,
    refusals,
    text_rows,
    wrapped,
)
from tailcause.importers.json_text import Batch, Record, objects
from tailcause.importers.known import LAYOUTS, load_tests, training
from tailcause.importers.layout import HOME_MADE, Layout
from tailcause.importers.roles import has_times
from tailcause.importers.sheet import Sheet, heading
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError

_HEAD_CHARS, _MAX_START_UP_BLOCKS = 1 << 18, 16
_JSON_LINE = re.compile(r'(?m)^\{".*\}$')


@dataclass(frozen=True)
class Opened:
    layout: Layout
    sheets: Iterator[Sheet]


@dataclass(frozen=True)
class Document:
    """A profiler's trace or an NCCL Inspector log, which have readers of their own."""

    is_trace: bool
    text: str


def open_file(path: Path, hints: Hints) -> Opened | Document:
    file = raw.File(path)
    try:
        return _open(file, hints)
    except InputError:
        if not file.is_parquet and wrapped.is_wrapped(next(file.blocks(), "")[:_HEAD_CHARS]):
            with suppress(InputError):
                return _open(wrapped.Unwrapped(file), hints)
        raise


def _open(file: raw.File, hints: Hints) -> Opened | Document:
    path = file.path
    if file.is_parquet:
        from tailcause.importers import parquet_rows

        first = next(sheets := parquet_rows.sheets(file))
        return Opened(_of_table(first.columns, hints) or HOME_MADE, chain([first], sheets))
    blocks = file.blocks()
    first_block = next(blocks, "")
    if not first_block.strip() and not any(one.strip() for one in file.blocks()):
        raise raw.empty(path)
    blocks, head = chain([first_block], blocks), first_block[:_HEAD_CHARS]
    if (start := json_text.start_of(head)) is None:
        return _text(file, head, blocks, hints)
    end, is_object = first_block.find("\n", start) + 1, head[start] == "{"
    if end and not (is_object and first_block[max(end - 99, start) : end].rstrip().endswith("}")):
        blocks = iter([first_block := file.text()])  # its objects take several lines
    if is_object and '"traceEvents"' in first_block:
        return Document(True, first_block)
    if re.search('"(coll_perf|p2p_perf)"', head):
        return Document(False, file.text())
    try:
        return _json(path, first_block, blocks, hints, is_first_block=True)
    except InputError:
        # A program may print its settings before its log.
        if head.count("\n") > 1 and (found := _lines(file, LAYOUTS, head)):
            return found
        raise


def _of_table(names: Collection[str], hints: Hints, *, is_lenient: bool = True) -> Layout | None:
    if known := next((one for one in LAYOUTS if not one.rows and one.fits(names)), None):
        return known
    roles = HOME_MADE.assign(names, hints.columns)
    is_log = "queued_ts" in names or has_times(roles) or (is_lenient and "duration" in roles)
    return HOME_MADE if is_log else None


def _json(
    path: Path, text: str, blocks: Iterable[str], hints: Hints, *, is_first_block: bool
) -> Opened:
    batches = json_text.batches(path, text)
    batch = next(batches)
    names = json_rows.of_batch(path, batch).columns
    many = (x for x in LAYOUTS if x.rows and x.fits(names) and x.inside in text)
    layout = next(many, None) or _of_table(names, hints)
    if layout is None or (layout is HOME_MADE and len(batch.records) == 1):
        refusals.check_kind(path, text)
        if len(batch.records) == 1 and (rows := _longest_list(batch.records[0])):
            inner = json_rows.of_batch(path, Batch(rows, [1] * len(rows))).columns
            if found := _of_table(inner, hints):
                sheets = json_rows.sheets(path, blocks, _longest_list)
                return Opened(found, sheets)
            names = names if layout else inner
    if layout is None:
        # The program's other records may come first.
        for more in islice(batches, _MAX_START_UP_BLOCKS):
            if layout := _of_table(json_rows.of_batch(path, more).columns, hints):
                break
        else:
            raise refusals.no_columns(path, names)
    if not layout.rows:
        return Opened(layout, json_rows.sheets(path, blocks))
    depth = json_rows.MAX_DEPTH if hints.columns else 1
    if not is_first_block:
        return Opened(layout, json_rows.sheets(path, blocks, layout.rows, depth=depth))
    # It may be one large object, which is parsed only once.
    first = map(
        partial(json_rows.expanded, path, expand=layout.rows, depth=depth), chain([batch], batches)
    )
    rest = json_rows.sheets(path, islice(blocks, 1, None), layout.rows, text.count("\n") + 1, depth)
    return Opened(layout, chain(chain.from_iterable(first), rest))


def _longest_list(record: Record) -> list[Record]:
    """As in {"settings": ..., "requests": [...]}."""
    return max((list(objects(value)) for value in record.values()), key=len, default=[])


def _text(file: raw.File, head: str, blocks: Iterable[str], hints: Hints) -> Opened:
    def header(*, is_lenient: bool) -> delimited.Header | None:
        found = delimited.find_header(head, lambda x: _of_table(x, hints, is_lenient=is_lenient))
        return found or load_tests.jmeter_header(head)

    def table(found: delimited.Header) -> Opened:
        layout = _of_table(list(map(heading, found.cells)), hints) or HOME_MADE
        return Opened(layout, delimited.sheets(file.path, blocks, found))

    # A title, or a row that was split at the wrong delimiter, may hold one known word but not two.
    # Source code in a log may hold two, but not on its first line.
    if (sure := header(is_lenient=False)) and not sure.start:
        return table(sure)
    if opened := _lines(file, LAYOUTS, head) or (sure and table(sure)):
        return opened
    if lines := _JSON_LINE.findall(head):
        with suppress(InputError):  # the odd line of JSON in some other log
            return _json(file.path, "\n".join([*lines, ""]), blocks, hints, is_first_block=False)
    if not (likely := header(is_lenient=True)) and len(head) == _HEAD_CHARS:
        for block in islice(file.blocks(), _MAX_START_UP_BLOCKS):
            if re.search("step|iter", block) and (opened := _lines(file, training.LAYOUTS, block)):
                return opened
    refusals.check_kind(file.path, head)
    if likely:
        return table(likely)
    raise refusals.no_columns(file.path, map(heading, delimited.widest_line(head)))


def _lines(file: raw.File, layouts: Iterable[Layout], text: str) -> Opened | None:
    text = text_rows.plain(text)
    for one in (x for x in layouts if x.lines and text_rows.has(text, x.lines[0])):
        is_lost = not one.has_other_text
        return Opened(
            one, text_rows.sheets(file.path, file.blocks(), one.lines, are_others_lost=is_lost)
        )
    return None
