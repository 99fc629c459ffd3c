"""Writes each closed segment again: in few batches, and with its calm time summed.

A file is replaced only by a whole one, so a kill or a full disk on the way loses nothing.
"""

import os
import queue
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tailcause.model.columns import Columns
from tailcause.model.tables import SUMMED, TABLES, Table, joined
from tailcause.model.telemetry import Telemetry
from tailcause.store import blocks, format, owner, reader, sums
from tailcause.store.folder import latest
from tailcause.store.packing import Packer

FindCalm = Callable[[Telemetry], Table]

_MAX_SPAN_BYTES = 4_000_000  # on disk: some 400,000 spans, which are then most of the segment
_MAX_FILE_BYTES = 16_000_000  # a file is read whole, within the job's limit on memory
_REST_S = 0.05  # after each batch, so that no job waits long for our CPU


class Shrinker:
    """Works from a thread of its own. When a segment closes, the calm time of the one before is
    known, and is marked. It is summed a segment later, so that a running diagnosis can finish."""

    def __init__(self, path: Path, find_calm: FindCalm) -> None:
        self._path, self._find_calm = path, find_calm
        self._segments: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._closing, self._dropped = threading.Event(), set[int]()
        self.turn = threading.Lock()  # for whoever changes a closed segment
        self._thread = threading.Thread(target=self._run, name="shrinker", daemon=True)
        self._thread.start()

    def add(self, closed_segment: int) -> None:
        self._segments.put(closed_segment)

    def close(self) -> None:
        self._closing.set()
        self._segments.put(None)
        self._thread.join()

    def _run(self) -> None:
        marked: tuple[int, Table] | None = None
        while True:
            closed = self._segments.get()
            # After any failure, the segment stays as large as it was.
            with self.turn, suppress(Exception):
                if marked and marked[0] not in self._dropped:
                    self._shrink(*marked)
            marked = None
            if closed is None:
                return
            with self.turn, suppress(Exception):
                if closed and self._can_read(closed - 1) and self._can_read(closed):
                    marked = closed - 1, self._mark(closed - 1)

    def _can_read(self, segment: int) -> bool:
        for file in self._path.glob(format.file_name(segment, "*")):
            found = file.lstat()
            most_bytes = _MAX_SPAN_BYTES if ".spans." in file.name else _MAX_FILE_BYTES
            if found.st_size > most_bytes or not stat.S_ISREG(found.st_mode):
                return False
        return segment not in self._dropped

    def _mark(self, segment: int) -> Table:
        """The first segment keeps all its detail."""
        seen = self._outline(segment) if segment else None
        if seen is None or not len(calm := self._find_calm(seen)):
            return np.zeros(0, SUMMED)
        self._write_marks(segment, calm)
        return calm

    def mark_dropped(self, segment: int, whole: Table) -> None:
        """Its detail is gone, and it is not to be summed."""
        self._dropped.add(segment)
        self._write_marks(segment, whole)
        if reader.is_whole(self._path, segment, "clock"):  # in one batch, it takes a tenth
            self._replace(segment, "clock", reader.read_pieces(self._path, segment, "clock"))

    def _write_marks(self, segment: int, stretches: Table) -> None:
        with self._replacing(format.MANIFEST) as file:
            file.write(format.manifest(format.VERSION).encode())
        self._replace(segment, "summed", [stretches])

    def _outline(self, segment: int) -> Telemetry | None:
        needed = {"spans": None, "open_spans": None, "clock": None, "gpu_calls": 1}
        seen = Telemetry.join(
            Telemetry({name: Columns.of(rows) if name == "spans" else rows})
            for name, most in needed.items()
            for rows in islice(reader.read_pieces(self._path, segment, name), most)
        )
        if not len(seen["clock"]):
            return None
        # A span is written when it ends, and a first call has a start-up before it.
        late = [
            rows.compress((rows["start_ns"] < seen["clock"]["t_ns"][-1]) | (rows["is_first"] > 0))
            for rows in reader.read_pieces(self._path, segment + 1, "spans")
        ]
        return Telemetry.join(
            [seen, *(Telemetry({"spans": Columns.of(x)}) for x in late if len(x))]
        )

    def _shrink(self, segment: int, calm: Table) -> None:
        for name in TABLES.keys() - {"summed"}:
            if not reader.is_whole(self._path, segment, name):  # we would hide the damage
                continue
            pieces = reader.read_pieces(self._path, segment, name)
            if name == "unfinished":
                self._replace(segment, name, [latest(joined(list(map(latest, pieces))))])
            else:
                self._replace(segment, name, (sums.summed(name, rows, calm) for rows in pieces))

    def _replace(self, segment: int, name: str, pieces: Iterable[Table]) -> None:
        filled, packer = filter(len, pieces), Packer()
        if (first := next(filled, None)) is None:  # a stream with no batch has no seal
            return
        with self._replacing(format.file_name(segment, name)) as file:
            file.write(blocks.header(format.schema(name)))
            for rows in chain([first], filled):
                first_ns = rows["t_ns" if "t_ns" in (rows.dtype.names or ()) else "end_ns"].min()
                file.write(blocks.sealed(*format.batch(name, rows, packer, first_ns // 1000)))
                self._closing.wait(_REST_S)
            file.write(blocks.END_OF_STREAM)

    @contextmanager
    def _replacing(self, file_name: str) -> Iterator[BinaryIO]:
        draft = self._path / format.DRAFT
        try:
            with open(draft, "xb", opener=owner.new_file) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path / file_name)
        finally:
            draft.unlink(missing_ok=True)
