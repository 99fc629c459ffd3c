"""Reads CSV and its kin, from the line that has the headings that the caller knows."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tailcause.importers import cells
from tailcause.importers.sheet import CUT, Column, Sheet, Skip, given, heading
from tailcause.model.errors import InputError
from tailcause.model.tables import Ints, Mask

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES, _HEAD_CHARS = 50, 1 << 18
_ANY_LINE, _WORDY_LINE = re.compile(r"(?m)^.*$"), re.compile(r'(?m)^"?[A-Za-z].*$')
_FULL_LINE = re.compile(r"\n*(.*)")
_UNIT = re.compile(r"[(\[]?([nuµm]?s|W|MHz|MiB|%|°?C)?[)\]]?")
_NO_ROW, _COMMENTS = ("#", "```"), "of comments"

IsHeader = Callable[[list[str]], object]


class Header(NamedTuple):
    cells: list[str]
    delimiter: str
    start: int = 0  # in the first block
    end: int = 0


def split(line: str, delimiter: str) -> list[str]:
    is_short = len(line) < csv.field_size_limit()
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if is_short else []


def find_header(text: str, is_header: IsHeader) -> Header | None:
    """Below a title, or below the rows of a log whose start was cut off."""
    searches = (one.finditer(text) for one in (_ANY_LINE, _WORDY_LINE))
    for line in chain(*(islice(one, _MAX_TITLE_LINES) for one in searches)):
        for delimiter in _DELIMITERS:
            found = split(line[0].removeprefix("#"), delimiter)
            if len(found) < _HEAD_CHARS // 64 and is_header(list(map(heading, found))):
                return Header(found, delimiter, line.start(), line.end() + 1)
    return None


def widest_line(text: str) -> list[str]:
    """What is most likely the header, or the first row, of a table that is not known."""
    lines = text[:_HEAD_CHARS].split("\n")[:_MAX_TITLE_LINES]
    rows = [split(line, delimiter) for line in lines for delimiter in _DELIMITERS]
    widths = [len(row) for row in rows if len(row) > 1] or [1]
    width = max(set(widths), key=lambda one: (widths.count(one), one))
    return next((row for row in rows if len(row) == width), [])


def sheets(path: Path, blocks: Iterable[str], header: Header) -> Iterator[Sheet]:
    names, line, rest = None, 1, ""
    for block in blocks:
        title: tuple[Skip, ...] = ()
        if names is None:
            names, start = _with_units(block, header)
            start = _first_row_above(block, header, start)
            above = block[: min(start, header.start)].split("\n")
            count = sum(bool(one.strip(f"`{_DELIMITERS} ")) for one in above)
            title = (Skip("above the table", count, 1),) if count else ()
            line, block = block.count("\n", 0, start) + 1, block[start:]
        block, rest = _outside_quotes(rest + block)
        sheet, line = _sheet(path, block.encode(), header, names, line)
        yield replace(sheet, skipped=title + sheet.skipped)
    if rest and names:
        yield _sheet(path, rest.encode(), header, names, line)[0]


def _outside_quotes(block: str) -> tuple[str, str]:
    """A block may end inside a quoted cell. That row is left for the next."""
    at, is_open = len(block), '"' in block and block.count('"') % 2
    while is_open and at > max(len(block) - csv.field_size_limit(), 0):
        at, end = block.rfind("\n", 0, at - 1) + 1, at
        is_open ^= block.count('"', at, end) % 2
    return (block, "") if is_open else (block[:at], block[at:])


def _sheet(
    path: Path, data: bytes, header: Header, names: list[str], first_line: int
) -> tuple[Sheet, int]:
    """Also gives the number of the next line."""
    try:
        table, lines, odd = _parsed(data, header)
    except pa.ArrowInvalid:
        raise _too_long(path) from None
    if any(_longest(column) > csv.field_size_limit() for column in table.columns):
        raise _too_long(path)
    is_open, count = bool(data[data.rfind(b"\n") + 1 :].strip()), len(lines) + len(odd)
    sheet = Sheet(path, {}, lines + first_line, (), (), header.delimiter == ",", is_open)
    if odd:
        table, sheet = _with_odd_rows(table, sheet, [(n + first_line, x) for n, x in odd], header)
    if b'"' in data and (breaks := data.count(b"\n")) > count - is_open:
        sheet, count = _past_line_breaks(table, sheet, data), breaks
    columns = given((name, x) for name, x in zip(names, table.columns, strict=True) if name)
    is_blank, is_comment = _are_no_rows(table, header)
    sheet = replace(sheet, columns=columns).without(is_comment, _COMMENTS)
    return sheet.without(is_blank[~is_comment]), first_line + count


def _longest(column: Column) -> int:
    is_small = column.nbytes <= csv.field_size_limit()
    return 0 if is_small else pc.max(pc.binary_length(column)).as_py() or 0


def _too_long(path: Path) -> InputError:
    return InputError(
        f"{path} has a field larger than {csv.field_size_limit():,} characters; check its quotes."
    )


def _line_at(text: str, start: int, delimiter: str) -> tuple[list[str], int]:
    line = _FULL_LINE.match(text, start)
    return (split(line[1], delimiter), line.end() + 1) if line else ([], start)


def _with_units(text: str, header: Header) -> tuple[list[str], int]:
    """A row of units below the headings is part of them. Also says where the rows begin."""
    names = list(map(heading, header.cells))
    below, end = _line_at(text, header.end, header.delimiter)
    if len(below) != len(names) or not all(_UNIT.fullmatch(cell.strip()) for cell in below):
        return names, header.end
    pairs = zip(names, map(heading, below), strict=True)
    return [x if x.endswith(f"_{unit}") else heading(f"{x} {unit}") for x, unit in pairs], end


def _first_row_above(text: str, header: Header, start: int) -> int:
    """Lines above the header are rows if they are as wide, and begin as the next row does."""

    def shape(row: list[str]) -> tuple[int, list[str]]:
        return len(row), [re.sub(r"\d+", "0", cell) for cell in row[:1]]

    usual = shape(below := _line_at(text, start, header.delimiter)[0])
    if not re.search(r"\d", "".join(below)):
        return start
    for line in islice(_ANY_LINE.finditer(text, 0, header.start), _MAX_TITLE_LINES):
        row = split(line[0], header.delimiter)
        if shape(row) == usual and re.search(r"\d", "".join(row)):
            return line.start()
    return start


def _parsed(data: bytes, header: Header) -> tuple[Any, Ints, list[tuple[int, str]]]:
    """The rows of the header's width with their numbers from 0, and the others as text."""
    keys, odd = list(map(str, range(len(header.cells)))), []

    def set_aside(row: Any) -> str:
        odd.append((row.number - 1, row.text))
        return "skip"

    schema = pa.schema(dict.fromkeys(keys, pa.string()))
    if not data:
        return schema.empty_table(), np.zeros(0, np.int64), []
    table = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(data) + 1),
        arrow_csv.ParseOptions(
            delimiter=header.delimiter,
            newlines_in_values=b'"' in data,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(column_types=schema, check_utf8=False),
    )
    numbers = np.arange(len(table) + len(odd))
    return table, np.delete(numbers, [n for n, _ in odd]) if odd else numbers, odd


def _with_odd_rows(
    table: Any, sheet: Sheet, odd: list[tuple[int, str]], header: Header
) -> tuple[Any, Sheet]:
    """A short row is filled up, and a long one may end in empty cells."""
    width, rows, lines, comments = len(header.cells), [], [], []
    needed = max(at for at, cell in enumerate(header.cells) if heading(cell)) + 1
    last_line = max(odd[-1][0], sheet.lines.max(initial=0))
    for line, text in odd:
        try:
            reader = csv.reader(
                io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True
            )
            row = next(reader, [])
        except csv.Error:
            raise _too_long(sheet.path) from None
        if not "".join(row).strip() or row[0].startswith(_NO_ROW):
            if row and row[0].startswith("#"):
                comments.append(Skip(_COMMENTS, 1, line))
            sheet = replace(sheet, last_line_is_open=False) if line == last_line else sheet
        elif len(row) < needed and line == last_line and sheet.last_line_is_open:
            if "\n" in text.strip():
                raise InputError(f"{sheet.path}, line {line}: a quote is not closed; close it.")
            sheet = replace(sheet, skipped=(Skip(CUT, 1, line, True),), last_line_is_open=False)
        elif "".join(row[width:]).strip():
            raise InputError(
                f"{sheet.path}, line {line}: there are {len(row)} cells under {width} headings; "
                f"quote the cells that hold a {header.delimiter!r}."
            )
        else:
            rows.append((row + [""] * width)[:width])
            lines.append(line)
    sheet = replace(sheet, skipped=(*comments, *sheet.skipped))
    if not rows:
        return table, sheet
    more = pa.table(list(map(list, zip(*rows, strict=True))), schema=table.schema)
    order = np.argsort(every := np.r_[sheet.lines, lines], kind="stable")
    return pa.concat_tables([table, more]).take(order), replace(sheet, lines=every[order])


def _past_line_breaks(table: Any, sheet: Sheet, data: bytes) -> Sheet:
    """A quoted cell may have several lines, and one that is never closed has all the rest."""
    if not len(sheet):
        return sheet
    breaks = np.sum([pc.count_substring(one, "\n").to_numpy() for one in table.columns], axis=0)
    sheet = replace(sheet, lines=sheet.lines + np.cumsum(breaks) - breaks)
    if breaks[-1] > 1 and data.count(b'"') % 2:
        raise sheet.error(-1, "a quote is not closed; close it.")
    return sheet


def _are_no_rows(table: Any, header: Header) -> tuple[Mask, Mask]:
    """Blank lines with the header again, and comments. None begins with a digit."""
    first, (is_blank, is_comment) = table.column(0), np.zeros((2, len(table)), bool)
    rows = np.flatnonzero(cells.mask(pc.or_(pc.less(first, "0"), pc.greater(first, ":"))))
    if not len(rows):
        return is_blank, is_comment
    first = cells.trimmed(first.take(rows) if len(rows) < len(table) else first)
    is_comment[rows], is_blank[rows] = (cells.mask(pc.starts_with(first, x)) for x in _NO_ROW)
    for texts in ([""] * len(header.cells), [cell.strip() for cell in header.cells]):
        same = rows[cells.mask(pc.equal(first, texts[0]))]
        for column, text in zip(table.columns[1:], texts[1:], strict=True):
            if len(same):
                same = same[cells.mask(pc.equal(cells.trimmed(column.take(same)), text))]
        is_blank[same] = True
    return is_blank, is_comment
