"""A folder of one-minute recordings under a size cap. Those around incidents go last."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from tailcause._outlet import Outlet
from tailcause.model.errors import as_input_error
from tailcause.model.notes import Note
from tailcause.model.telemetry import Telemetry
from tailcause.store import format, owner
from tailcause.store.cap import allowed_bytes
from tailcause.store.writer import Files

_PART_S = 60
_INCIDENT = "incident"
_MAX_PENDING_BYTES, _NOTE_BYTES = 8 << 20, 200
_CLOSE_TIMEOUT_S = 10


class Rolling:
    """All disk access is on one thread. `names` gives the notes that each part must start with.
    `on_drop` hears of about how many seconds were not written."""

    def __init__(
        self,
        folder: Path,
        cap_bytes: int,
        names: Callable[[], list[Note]],
        on_drop: Callable[[float], None],
    ) -> None:
        with as_input_error(f"Cannot create {folder}"):
            with suppress(FileExistsError):
                owner.new_folder(folder)
            self._pinned = owner.Pinned(folder)
        self._given, self._folder, self._names = folder, self._pinned.path, names
        self._most_bytes = self._cap_bytes = cap_bytes
        self._appended_s, self._chunk_s = time.monotonic(), 0.0
        self._on_drop: Callable[[], None] = lambda: on_drop(self._chunk_s)
        self._outlet = Outlet("rolling", self._write, self._on_drop, _MAX_PENDING_BYTES)
        self._files: Files | None = None
        self._part_ends = self._keep_until = 0.0
        self._part_bytes = 0
        self.error: str | None = None

    def append(self, chunk: Telemetry) -> None:
        """Never waits."""
        now_s = time.monotonic()
        self._appended_s, self._chunk_s = now_s, now_s - self._appended_s
        # Compression only shrinks a part, so this keeps each well under the cap.
        is_new_part = now_s >= self._part_ends or self._part_bytes > self._cap_bytes / 4
        if is_new_part:
            chunk = Telemetry(chunk.tables, self._names() + chunk.notes)
            self._part_ends, self._part_bytes = now_s + _PART_S, 0
        self._part_bytes += chunk.size_bytes
        size_bytes = chunk.size_bytes + _NOTE_BYTES * (len(chunk.notes) + 1)
        if not self._outlet.put((chunk, is_new_part), size_bytes):
            self._part_ends = 0  # so that no name is missing from what follows

    def keep(self) -> None:
        """Marks this minute, the one before and the one after."""
        self._keep_until = time.monotonic() + _PART_S

    def close(self) -> None:
        self._outlet.put((None, True))
        self._outlet.close(_CLOSE_TIMEOUT_S)

    def _write(self, item: tuple[Telemetry | None, bool]) -> None:
        chunk, is_new_part = item
        try:
            if is_new_part and self._files:
                self._files.finish()
                self._files = None
            if chunk is None:
                return self._pinned.close()
            if is_new_part:
                self._make_room()
                now_ns = time.time_ns()
                stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now_ns // 10**9))
                self._files = Files(self._folder / f"{stamp}.{now_ns % 10**9:09d}Z.rec")
            if self._files is None:
                return self._on_drop()
            self._files.write(chunk)
            if time.monotonic() < self._keep_until and not (self._files.path / _INCIDENT).exists():
                for part in self._parts()[-2:]:
                    _mark_incident(part)
        except Exception as error:  # the next part tries again
            self.error = str(error).replace(str(self._folder), str(self._given))
            if self._files:
                self._files.abandon()
            self._files = None
            self._on_drop()

    def _parts(self) -> list[Path]:
        """Oldest first, and only what we wrote, also in an earlier run."""
        return sorted(path.parent for path in self._folder.glob(f"*T*Z.rec/{format.MANIFEST}"))

    def _make_room(self) -> None:
        parts = self._parts()
        sizes = {part: sum(file.lstat().st_size for file in part.iterdir()) for part in parts}
        self._cap_bytes = allowed_bytes(self._folder, self._most_bytes, sum(sizes.values()))
        room_bytes = self._cap_bytes - min(2 * max(sizes.values(), default=0), self._cap_bytes // 2)
        # The newest may yet turn out to lead up to an incident.
        for part in sorted(
            parts, key=lambda part: part == parts[-1] or (part / _INCIDENT).exists()
        ):
            if sum(sizes.values()) <= room_bytes:
                break
            shutil.rmtree(part)
            del sizes[part]


def _mark_incident(part: Path) -> None:
    with closing(owner.Pinned(part)) as pinned, suppress(FileExistsError):
        os.close(owner.new_file(pinned.path / _INCIDENT, os.O_WRONLY))
