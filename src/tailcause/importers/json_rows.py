"""Makes sheets of JSON objects. A nested field is a column too."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from tailcause.importers import json_text, raw
from tailcause.importers.json_text import Batch, Expand, Record
from tailcause.importers.sheet import CUT, Column, Sheet, Skip, given, heading, of_arrow
from tailcause.model.errors import InputError

MAX_DEPTH, _MAX_FIELDS = 5, 400
_UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)


def sheets(
    path: Path,
    blocks: Iterable[str],
    expand: Expand | None = None,
    line: int = 1,
    depth: int = MAX_DEPTH,
) -> Iterator[Sheet]:
    """Fields are looked for down to `depth`."""
    schema = None
    for block in blocks:
        count = block.count("\n")
        if schema and (sheet := _by_arrow(path, block, schema, np.arange(count) + line)):
            yield sheet
        else:
            for batch in json_text.batches(path, block, line):
                if not expand and raw.BLOCK_CHARS <= len(block) < 2 * raw.BLOCK_CHARS:
                    schema = _widened(schema, batch.records)
                yield from (
                    expanded(path, batch, expand, depth)
                    if expand
                    else [of_batch(path, batch, depth)]
                )
        line += count


def of_batch(path: Path, batch: Batch, depth: int = MAX_DEPTH) -> Sheet:
    skipped = [Skip("with no JSON", len(batch.other_lines), x, True) for x in batch.other_lines[:1]]
    if batch.cut_line:
        skipped.append(Skip(CUT, 1, batch.cut_line, True))
    lines = np.array(batch.lines, np.int64)
    return Sheet(path, _columns(path, batch.records, depth), lines, tuple(skipped))


def expanded(path: Path, batch: Batch, expand: Expand, depth: int) -> Iterator[Sheet]:
    rows: list[Record] = []
    counts = []
    for record, line in zip(batch.records, batch.lines, strict=True):
        try:
            count = len(rows)
            if isinstance(found := expand(record), dict):
                (length,) = set(map(len, found.values()))
                columns = given((heading(key), _array(found[key])) for key in found)
                yield Sheet(path, columns, np.full(length, line))
            else:
                rows += found
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"this is not as its tool writes it ({error!r:.100}); save it again."
            raise InputError(f"{path}, line {line}: {problem}") from None
        counts.append(len(rows) - count)
    sheet = of_batch(path, replace(batch, records=rows, lines=[]), depth)
    yield replace(sheet, lines=np.repeat(np.array(batch.lines, np.int64), counts))


def _columns(path: Path, found: Sequence[Record], depth: int) -> dict[str, Callable[[], Column]]:
    columns: dict[str, Callable[[], Column]] = {}
    level: list[tuple[str, Sequence[Record]]] = [("", found)]
    for left in reversed(range(depth)):
        below: list[tuple[str, Sequence[Record]]] = []
        for prefix, objects in level:
            keys = dict.fromkeys(chain.from_iterable(objects))
            if (len(columns) + len(keys)) * len(found) > raw.MAX_CELLS:
                raise raw.too_large(path)
            if prefix and len(keys) > _MAX_FIELDS:  # its keys are data
                continue
            values = chain.from_iterable(map(dict.values, objects))
            is_nested = left and dict in map(type, values)
            for key in keys:
                columns.setdefault(heading(prefix + key), cache(partial(_column, objects, key)))
                if is_nested and dict in map(type, map(dict.get, objects, repeat(key))):
                    inner = map(dict.get, objects, repeat(key))
                    below.append((f"{prefix}{key}.", [x if type(x) is dict else {} for x in inner]))
        level = below
    return columns


def _column(objects: Sequence[Record], key: str) -> Column:
    return _array(list(map(dict.get, objects, repeat(key))))


def _array(values: list[Any]) -> Column:
    """Values of several types become text."""
    kinds = set(map(type, values)) - {type(None)}
    try:
        if kinds <= {int, float} or kinds in ({str}, {bool}):
            return pa.array(values)
        if kinds == {list}:
            return pa.array(values, pa.list_(pa.float64()))
    except _UNFIT:
        pass
    texts = (
        None if x in (None, {}, []) else f"a {type(x).__name__}" if type(x) in (dict, list) else x
        for x in values
    )
    return pa.array([x if x is None else str(x).encode(errors="replace") for x in texts], "string")


def _widened(schema: Any, records: list[Record]) -> Any:
    """With those records' fields too. None if Arrow cannot hold them."""
    try:
        if not records or max(map(_depth, records)) > MAX_DEPTH:
            return schema
        found = pa.schema(list(pa.infer_type(records)))
        found = pa.unify_schemas([schema or found, found], promote_options="permissive")
        return found if found.to_string().count(":") < _MAX_FIELDS else None
    except _UNFIT:
        return None


def _by_arrow(path: Path, block: str, schema: Any, lines: Any) -> Sheet | None:
    """The quick way, for an object on each line and only fields and types seen before. Left to
    itself, Arrow would drop the zones of dates."""
    try:
        table = arrow_json.read_json(
            pa.BufferReader(data := block.encode()),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except _UNFIT:
        return None
    return of_arrow(path, table, lines) if len(table) == len(lines) else None


def _depth(value: Any) -> int:
    inner = value.values() if type(value) is dict else value
    return 1 + max((_depth(one) for one in inner if type(one) in (dict, list)), default=0)
