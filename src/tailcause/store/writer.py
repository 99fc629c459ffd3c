"""Appends to a recording from a thread of its own, so that a slow disk stalls nothing."""

import itertools
import json
import os
import queue
import re
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa

from tailcause.model.errors import InputError
from tailcause.model.notes import Loss, Note
from tailcause.model.telemetry import Telemetry
from tailcause.store import format
from tailcause.store.packing import Packer

_CHUNKS_PER_SEGMENT = 200
_MAX_PENDING_BYTES = 64 << 20
_CLOSE_TIMEOUT_S = 30


def create(path: Path) -> None:
    """Makes an empty recording that only its owner can read."""
    try:
        with suppress(FileExistsError):
            path.mkdir(mode=0o700, parents=True)
        if not path.is_dir() or any(path.iterdir()):
            raise FileExistsError
        with open(path / format.MANIFEST, "x", opener=_private) as manifest:
            json.dump({"format": "tailcause", "version": format.VERSION}, manifest)
    except FileExistsError:
        raise InputError(f"{path} already exists; choose another path or remove it.") from None
    except OSError as error:
        raise InputError(f"Cannot create {path} ({error.strerror}); choose another path.") from None


def claim(folder: Path, name: str) -> Path:
    """A new, empty folder for one collector. mkdir is atomic on NFS and Lustre too."""
    name = re.sub(r"[^\w.-]", "_", name).lstrip(".")[:200]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (folder / format.MANIFEST).exists():
            raise InputError(f"{folder} already exists; choose another path or remove it.")
        for number in itertools.count(1):
            path = folder / (f"{name}.rec" if number == 1 else f"{name}.{number}.rec")
            with suppress(FileExistsError):
                path.mkdir(mode=0o700)
                break
    except OSError as error:
        raise InputError(
            f"Cannot create {folder} ({error.strerror}); choose another path."
        ) from None
    return path


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Writer:
    """`error` is set once writing has failed. What was written before stays readable."""

    def __init__(self, path: Path) -> None:
        create(path)
        self.path = path
        self.error: str | None = None
        self.dropped_chunks = 0
        self._queue: queue.SimpleQueue[Telemetry | None] = queue.SimpleQueue()
        self._queued_bytes = self._written_bytes = 0  # each has one writing thread
        self._held_notes: list[Note] = []
        self._files = ExitStack()
        self._streams: dict[str, pa.RecordBatchStreamWriter] = {}
        self._chunks, self._packer = 0, Packer()
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    def append(self, chunk: Telemetry) -> None:
        """Never waits. When the disk is far behind, it drops the tables and records the loss."""
        if self.error:
            return
        self._held_notes += chunk.notes
        if self._queued_bytes - self._written_bytes > _MAX_PENDING_BYTES:
            times = chunk["clock"]["t_ns"].tolist() or [0]
            self._held_notes.append(Loss(times[0], times[-1], "chunks, as the disk was slow", 1))
            self.dropped_chunks += 1
            return
        self._queued_bytes += chunk.size_bytes
        self._queue.put(Telemetry(chunk.tables, self._held_notes))
        self._held_notes = []

    @property
    def is_behind(self) -> bool:
        return self._queued_bytes > self._written_bytes

    def close(self) -> None:
        self._queue.put(Telemetry({}, self._held_notes))
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self.error = f"the disk did not answer for {_CLOSE_TIMEOUT_S} s"

    def _run(self) -> None:
        try:
            with self._files:
                while (chunk := self._queue.get()) is not None:
                    self._write(chunk)
                    self._written_bytes += chunk.size_bytes
            (self.path / format.FINISHED).touch(0o600)
        except OSError as error:
            self.error = error.strerror or str(error)

    def _write(self, chunk: Telemetry) -> None:
        if chunk.notes:
            self._write_batch(format.NOTES, format.encode_notes(chunk.notes))
        # The clock goes last: its final row says how far all the tables are whole.
        for name in sorted(chunk.tables, key=lambda name: name == "clock"):
            if len(chunk[name]):
                rows = self._packer.pack(chunk[name]) if name == "ledger" else chunk[name]
                self._write_batch(name, format.encode_rows(rows, in_steps=name in format.IN_STEPS))
        self._chunks += 1
        if self._chunks % _CHUNKS_PER_SEGMENT == 0:
            self._files.close()
            self._streams.clear()
            self._packer = Packer()

    def _write_batch(self, name: str, batch: pa.RecordBatch) -> None:
        if name not in self._streams:
            path = self.path / format.file_name(self._chunks // _CHUNKS_PER_SEGMENT, name)
            os.close(_private(str(path), os.O_CREAT | os.O_EXCL))
            file = self._files.enter_context(pa.OSFile(str(path), "ab"))
            options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
            stream = pa.ipc.new_stream(file, batch.schema, options=options)
            self._streams[name] = self._files.enter_context(stream)
        self._streams[name].write_batch(batch)
