"""Reads Parquet, a batch of rows at a time."""

import io
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tailcause.importers import raw
from tailcause.importers.sheet import Sheet, of_arrow
from tailcause.model.errors import InputError

MARK = b"PAR1"


def sheets(file: raw.File) -> Iterator[Sheet]:
    import pyarrow.parquet as pq  # it takes long to load

    with file.opened() as stream:
        try:
            stored, row = (
                pq.ParquetFile(stream if stream.seekable() else io.BytesIO(file.data())),
                1,
            )
            groups = list(map(stored.metadata.row_group, range(stored.num_row_groups)))
            raw.check_size(file.path, sum(x.total_byte_size for x in groups) > raw.MAX_BYTES)
            raw.check_size(file.path, sum(abs(x.num_rows) for x in groups) > raw.MAX_LINES)
            batches = (pa.table(one) for one in stored.iter_batches(use_threads=False))
            for table in (
                batches if stored.metadata.num_rows else [stored.schema_arrow.empty_table()]
            ):
                table.validate(full=True)
                yield of_arrow(file.path, table, np.arange(len(table)) + row, "row")
                row += len(table)
            if row - 1 != stored.metadata.num_rows:
                raise OSError
        except (pa.ArrowException, OSError, UnicodeError):
            problem = "is a damaged or unfinished Parquet file; copy or export it again."
            raise InputError(f"{file.path} {problem}") from None
