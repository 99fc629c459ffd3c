"""Makes a recording and appends to it."""

import queue
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from tailcause.model.errors import InputError, TailcauseError
from tailcause.model.notes import Loss, Note
from tailcause.model.telemetry import Telemetry
from tailcause.store import blocks, format, owner
from tailcause.store.cap import Cap
from tailcause.store.packing import Packer

CAP_BYTES = 10**9
_CHUNKS_PER_SEGMENT = 200
_MAX_PENDING_BYTES = 32 << 20
_CLOSE_TIMEOUT_S = 30


def create(path: Path) -> owner.Pinned:
    """Makes an empty recording that only its owner can read."""
    try:
        with suppress(FileExistsError):
            owner.new_folder(path)
        folder = owner.Pinned(path)
        try:
            if any(folder.path.iterdir()):
                raise FileExistsError
            with suppress(PermissionError):  # an empty folder that was made for us
                folder.path.chmod(0o700)
            with open(folder.path / format.MANIFEST, "x", opener=owner.new_file) as manifest:
                manifest.write(format.manifest(format.VERSION))
        except OSError:
            folder.close()
            raise
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{path} already exists; choose another path or remove it.") from None
    except OSError as error:
        raise InputError(f"Cannot create {path} ({error.strerror}); choose another path.") from None
    return folder


class Files:
    """A new recording's. Each call waits for the disk, and may raise OSError. With `cap_bytes`,
    some segments may be dropped."""

    def __init__(self, path: Path, cap_bytes: int | None = None) -> None:
        self.path, self._pinned = path, create(path)
        self.folder = self._pinned.path
        self.cap = Cap(self.folder, cap_bytes) if cap_bytes else None
        self._files: dict[str, BinaryIO] = {}
        self._segment = self._chunks = self._since_us = 0
        self._packer = Packer()

    def write(self, chunk: Telemetry) -> None:
        written_bytes = self._append_notes(chunk.notes)
        # These go last, as they say how far the other tables are whole.
        for name in sorted(chunk.tables, key=lambda name: (name == "clock", name == "levels")):
            if len(rows := chunk[name]):
                batch = format.batch(name, rows, self._packer, self._since_us)
                written_bytes += self._append(name, *batch)
        self._since_us = int(chunk["clock"]["t_ns"].max(initial=0)) // 1000 or self._since_us
        self._chunks += 1
        if self.cap:
            self.cap.add(chunk, written_bytes)
        if self._chunks == _CHUNKS_PER_SEGMENT or (self.cap and self.cap.is_segment_full):
            self._end_segment()
        if self.cap and self.cap.is_exceeded:
            self._append_notes(self.cap.make_room())

    def _append_notes(self, notes: list[Note]) -> int:
        if not notes:
            return 0
        return self._append(format.NOTES, format.encode_notes(notes), self._since_us)

    def _append(self, name: str, batch: pa.RecordBatch, since_us: int) -> int:
        data = blocks.sealed(batch, since_us)
        if name not in self._files:
            path = self.folder / format.file_name(self._segment, name)
            self._files[name] = open(path, "xb", opener=owner.new_file)  # noqa: SIM115
            data[:0] = blocks.header(batch.schema)
        self._files[name].write(data)
        self._files[name].flush()
        return len(data)

    def _end_segment(self) -> None:
        for file in self._files.values():
            file.write(blocks.END_OF_STREAM)
            file.close()
        if self.cap:
            self.cap.end_segment()
        self._files, self._packer = {}, Packer()
        self._segment, self._chunks = self._segment + 1, 0

    def finish(self) -> None:
        self._end_segment()
        names = sorted(file.name for file in self.folder.glob(f"*{format.SUFFIX}"))
        with open(draft := self.folder / format.DRAFT, "x", opener=owner.new_file) as finished:
            finished.write("\n".join([*names, format.END_OF_LIST]))
        draft.rename(self.folder / format.FINISHED)  # or a reader could take it for a cut list
        self._pinned.close()

    def abandon(self) -> None:
        """After a failure. What was written before stays readable."""
        for file in self._files.values():
            with suppress(OSError):
                file.close()
        self._pinned.close()


class Writer:
    """Writes from a thread of its own. `error` is set once that has failed."""

    def __init__(self, path: Path, cap_bytes: int | None = None) -> None:
        self._files, self.path = Files(path, cap_bytes), path
        self.error: str | None = None
        self.dropped_chunks = 0
        self._queue: queue.SimpleQueue[Telemetry | None] = queue.SimpleQueue()
        self._queued_bytes = self._written_bytes = 0  # each has one writing thread
        self._held_notes: list[Note] = []
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> str:
        """What the cap cost, if anything."""
        return self._files.cap.dropped if self._files.cap else ""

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

    def close(self) -> None:
        self._queue.put(Telemetry({}, self._held_notes))
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            self.error = f"the disk did not respond for {_CLOSE_TIMEOUT_S} s"

    def _run(self) -> None:
        try:
            while (chunk := self._queue.get()) is not None:
                self._files.write(chunk)
                self._written_bytes += chunk.size_bytes
            self._files.finish()
        except Exception as error:
            is_worded = isinstance(error, TailcauseError)
            self.error = getattr(error, "strerror", None) or (str if is_worded else repr)(error)
            self._files.abandon()
