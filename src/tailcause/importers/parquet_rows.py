"""Reads Parquet one row group at a time, and only the columns that are asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tailcause.importers import raw
from tailcause.importers.sheet import Column, Sheet, of_arrow
from tailcause.model.errors import InputError

_NO_LINES = np.zeros(0, np.int64)


def sheets(file: raw.File) -> Iterator[Sheet]:
    path, row = file.path, 1
    with _reading(path):
        stored = pq.ParquetFile(file.seekable())
        about, blank = stored.metadata, stored.schema_arrow.empty_table()
        groups = [about.row_group(number) for number in range(about.num_row_groups)]
        is_large = sum(one.total_byte_size for one in groups) > raw.MAX_BYTES
        if is_large or sum(abs(one.num_rows) for one in groups) > raw.MAX_LINES:
            raise raw.too_large(path)
        fields = {
            name: field
            for at, field in reversed(list(enumerate(blank.column_names)))
            for name in of_arrow(path, blank.select([at]), _NO_LINES).columns
        }
    for number, group in enumerate(groups):
        read = partial(_column, path, stored, number, group.num_rows)
        columns = {name: cache(partial(read, fields[name], name)) for name in reversed(fields)}
        yield Sheet(path, columns, np.arange(group.num_rows) + row, place="row")
        row += group.num_rows
    if not groups:
        yield of_arrow(path, blank, _NO_LINES)


def _column(path: Path, stored: Any, group: int, rows: int, field: str, name: str) -> Column:
    with _reading(path):
        table = stored.read_row_group(group, [field], use_threads=False)
        table.validate(full=True)
        if len(table) != rows:
            raise OSError
        return of_arrow(path, table, _NO_LINES)[name]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, KeyError):
        problem = f"{path} is a damaged or unfinished Parquet file; write it again."
        raise InputError(problem) from None
