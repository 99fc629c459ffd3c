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
from tailcause.importers.sheet import Sheet, heading
from tailcause.model.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES, _MAX_COLUMNS = 50, 4096
_ANY_LINE, _WORDY_LINE = re.compile(r"(?m)^.*$"), re.compile(r'(?m)^"?[A-Za-z].*$')
_FULL_LINE = re.compile(r"\n*(.*)")
_UNIT = re.compile(r"[(\[]?([nuµm]?s|W|MHz|MiB|%|°?C)?[)\]]?")
_TOTAL = r"(?i)^((grand )?totals?|sum|average|avg|mean|median|min|max|summe|gesamt)\W*$"
_MAX_TOTALS = 5


class Header(NamedTuple):
    cells: list[str]
    delimiter: str
    start: int = 0  # in the first block
    end: int = 0


def split(line: str, delimiter: str) -> list[str]:
    is_short = len(line) < csv.field_size_limit()
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if is_short else []


def find_header(text: str, is_header: Callable[[list[str]], object]) -> Header | None:
    """Below a title, or below the rows of a log whose start was cut off."""
    searches = (one.finditer(text) for one in (_ANY_LINE, _WORDY_LINE))
    for line in chain(*(islice(one, _MAX_TITLE_LINES) for one in searches)):
        for delimiter in _DELIMITERS:
            found = split(line[0].removeprefix("#"), delimiter)
            if len(found) < _MAX_COLUMNS and is_header(list(map(heading, found))):
                return Header(found, delimiter, line.start(), line.end() + 1)
    return None


def widest_line(head: str) -> list[str]:
    """What is most likely the header, or the first row, of a table that is not known."""
    lines = head.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    rows = [split(line, delimiter) for line in lines for delimiter in _DELIMITERS]
    widths = [len(row) for row in rows if len(row) > 1] or [1]
    width = max(set(widths), key=lambda one: (widths.count(one), one))
    rows = [row for row in rows if len(row) == width]
    return next((row for row in rows if 2 * sum(map(bool, row)) > width), [])  # not a title


def has_rows(text: str, header: Header) -> bool:
    """Whether the line below is as wide, and so this is no stray line of a log."""
    return len(header.cells) == len(_line_at(text, header.end, header.delimiter)[0]) > 1


def are_headings(names: list[str]) -> bool:
    """Few of them hold a number, and none is a Unix time."""
    numbers = sum(bool(re.search(r"(^|_)\d+(_\d|$)", name)) for name in names)
    has_time = any(re.fullmatch(r"\d{10}[\d_]*", name) for name in names)
    return sum(map(bool, names)) > 1 and 3 * numbers <= len(names) and not has_time


def sheets(path: Path, blocks: Iterable[str], header: Header) -> Iterator[Sheet]:
    blocks = iter(blocks)
    names, start = _with_units(first := next(blocks), header)
    start = _first_row_above(first, header, start)
    line = first.count("\n", 0, start) + 1
    for block in chain([first[start:]], blocks):
        # A block may end inside a quoted cell.
        while block.count('"') % 2 and len(block) < 4 * len(first) and (more := next(blocks, "")):
            block += more
        is_open, breaks = bool(block[block.rfind("\n") + 1 :].strip()), block.count("\n")
        sheet = Sheet(path, {}, np.arange(breaks + is_open) + line, (), (), header.delimiter == ",")
        sheet = replace(sheet, last_line_is_open=is_open)
        table = _by_arrow(block, header)
        if table is None or (len(table) != len(sheet) and block.count('"') % 2):
            table, sheet = _by_python(block, header, sheet, line)
        elif len(table) != len(sheet):  # some cells have several lines
            heights = 1 + sum(cells.array(pc.count_substring(x, "\n")) for x in table.columns)
            sheet = replace(sheet, lines=line + np.cumsum(heights) - heights)
        columns = {name: table.column(names.index(name)) for name in names if name}
        yield _only_rows(replace(sheet, columns=columns), table, header)
        line += breaks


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

    def shape(row: list[str]) -> tuple[int, list[str], bool]:
        has_digits = bool(re.search(r"\d", "".join(row)))
        return len(row), [re.sub(r"\d+", "0", cell) for cell in row[:1]], has_digits

    usual = shape(_line_at(text, start, header.delimiter)[0])
    above = islice(_ANY_LINE.finditer(text, 0, header.start), _MAX_TITLE_LINES * usual[2])
    return next((x.start() for x in above if shape(split(x[0], header.delimiter)) == usual), start)


def _by_arrow(block: str, header: Header) -> Any:
    """None unless every row is as wide as the header, and within the limit for a cell."""
    keys, data = list(map(str, range(len(header.cells)))), block.encode()
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(data) + 1),
            arrow_csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, "string"), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    longest = max(pc.max(pc.binary_length(one)).as_py() or 0 for one in table.columns)
    return table if longest <= csv.field_size_limit() else None


def _by_python(block: str, header: Header, sheet: Sheet, line: int) -> tuple[Any, Sheet]:
    """For rows of other widths, and quotes that are not closed."""
    reader = csv.reader(io.StringIO(block), delimiter=header.delimiter, skipinitialspace=True)
    width, rows, lines, row, at = len(header.cells), [], [], list[str](), line
    try:
        for row in reader:
            if "".join(row[width:]).strip() and not row[0].startswith(("#", "```")):
                raise InputError(
                    f"{sheet.path}, line {at}: there are {len(row)} cells, but the header has "
                    f"{width}; put quotes around any value that contains {header.delimiter!r}."
                )
            rows.append((row + [""] * width)[:width])
            lines.append(at)
            at = line + reader.line_num
        if rows and at - lines[-1] > 1 and block.count('"') % 2:
            raise InputError(f"{sheet.path}, line {lines[-1]}: a quote is not closed; add it.")
    except csv.Error:
        problem = (
            f"a field larger than {csv.field_size_limit():,} characters; look for a stray quote."
        )
        raise InputError(f"{sheet.path}, line {at}: there is {problem}") from None
    columns = [pa.array([row[n] for row in rows], pa.string()) for n in range(width)]
    table, sheet = pa.table(columns, header.cells), replace(sheet, lines=np.array(lines, np.int64))
    needed = max(n for n, cell in enumerate(header.cells) if heading(cell)) + 1
    if sheet.last_line_is_open and len(row) < needed and not row[0].startswith(("#", "```")):
        return table[:-1], sheet.without_last_line()
    return table, sheet


def _only_rows(sheet: Sheet, table: Any, header: Header) -> Sheet:
    """Without blank lines, the header again, comments and totals. None begins with a digit."""
    first, (is_blank, is_other) = table.column(0), np.zeros((2, len(table)), bool)
    rows = np.flatnonzero(cells.mask(pc.or_(pc.less(first, "0"), pc.greater(first, ":"))))
    if not len(rows):
        return sheet
    first = cells.text(first.take(rows) if len(rows) < len(table) else first)
    is_other[rows], is_blank[rows] = (cells.mask(pc.starts_with(first, x)) for x in ("#", "```"))
    for texts in ([""] * len(header.cells), [cell.strip() for cell in header.cells]):
        same = rows[cells.mask(pc.equal(first, texts[0]))]
        for column, text in zip(table.columns[1:], texts[1:], strict=True):
            if len(same):
                same = same[cells.mask(pc.equal(cells.text(column.take(same)), text))]
        is_blank[same] = True
    # A spreadsheet's totals close it. Such a word further up is a row's name.
    totals = rows[cells.mask(pc.match_substring_regex(first, _TOTAL))]
    if 0 < len(totals) <= _MAX_TOTALS:
        is_other[totals] = np.count_nonzero(~(is_blank | is_other)[totals[0] :]) == len(totals)
    return sheet.without(is_other, "comments or totals").without(is_blank[~is_other])
