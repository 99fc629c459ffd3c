"""Makes sheets of JSON objects. A nested field is a column too."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json as arrow_json

from tailcause.importers import json_text, raw
from tailcause.importers.json_text import Batch, Expand, Record
from tailcause.importers.sheet import Column, Sheet, heading, of_arrow
from tailcause.model.errors import InputError

_MAX_DEPTH, _MAX_FIELDS = 5, 400
_UNFIT = (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError)


def sheets(path: Path, blocks: Iterable[str]) -> Iterator[Sheet]:
    """Of objects that are a row each."""
    schema, line = None, 1
    for block in blocks:
        count = block.count("\n")
        if schema and (sheet := _by_arrow(path, block, schema, np.arange(count) + line)):
            yield sheet
        else:
            for batch in json_text.batches(path, block, line):
                if raw.BLOCK_CHARS <= len(block) < 2 * raw.BLOCK_CHARS:
                    schema = _widened(schema, batch.records)
                yield of_batch(path, batch)
        line += count


def batches(path: Path, blocks: Iterable[str], line: int = 1) -> Iterator[Batch]:
    for block in blocks:
        yield from json_text.batches(path, block, line)
        line += block.count("\n")


def expanded(
    path: Path, found: Iterable[Batch], expand: Expand, is_nested: bool = True
) -> Iterator[Sheet]:
    """Of objects that hold many rows each."""
    for batch in found:
        rows, lines = list[Record](), list[int]()
        for record, line in zip(batch.records, batch.lines, strict=True):
            try:
                if isinstance(own := expand(record), dict):
                    (length,) = set(map(len, own.values()))
                    yield Sheet(path, {x: _array(own[x]) for x in own}, np.full(length, line))
                else:
                    rows += own
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                problem = f"a field is missing or malformed ({error!r:.100}); export it again."
                raise InputError(f"{path}, line {line}: {problem}") from None
            lines += [line] * (len(rows) - len(lines))
        yield of_batch(path, Batch(rows, lines, batch.skipped), _MAX_DEPTH if is_nested else 1)


def of_batch(path: Path, batch: Batch, depth: int = _MAX_DEPTH) -> Sheet:
    """Fields are looked for down to `depth`."""
    columns: dict[str, Column] = {}
    levels = [("", batch.records, depth)]
    for prefix, objects, left in levels:
        keys = dict.fromkeys(chain.from_iterable(objects))
        raw.check_size(path, (len(columns) + len(keys)) * len(objects) > raw.MAX_CELLS)
        is_nested = left > 1 and dict in map(type, chain.from_iterable(map(dict.values, objects)))
        for key in () if prefix and len(keys) > _MAX_FIELDS else keys:  # so many are data
            columns.setdefault(heading(prefix + key), cache(partial(_column, objects, key)))
            if is_nested and dict in map(type, map(dict.get, objects, repeat(key))):
                inner = [x if type(x) is dict else {} for x in map(dict.get, objects, repeat(key))]
                levels.append((f"{prefix}{key}.", inner, left - 1))
    return Sheet(path, columns, np.array(batch.lines, np.int64), batch.skipped)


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
        if not records or max(map(_depth, records)) > _MAX_DEPTH:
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
