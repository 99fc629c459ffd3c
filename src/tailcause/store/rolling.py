"""A folder of one-minute recordings under a size cap. Those around incidents go last."""

import queue
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tailcause.model.errors import InputError
from tailcause.model.notes import Note
from tailcause.model.telemetry import Telemetry
from tailcause.store import format
from tailcause.store.writer import Writer

_PART_S = 60
_INCIDENT = "incident"
_MAX_PENDING_CHUNKS = 120
_CLOSE_TIMEOUT_S = 30


class Rolling:
    """All disk access is on one thread. `names` gives the notes that each part must start with."""

    def __init__(self, folder: Path, cap_bytes: int, names: Callable[[], list[Note]]) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create {folder} ({error.strerror}); choose another path."
            ) from None
        self._folder, self._cap_bytes, self._names = folder, cap_bytes, names
        self._queue: queue.Queue[tuple[Telemetry, bool] | None] = queue.Queue(_MAX_PENDING_CHUNKS)
        self._writer: Writer | None = None
        self._part_ends = self._keep_until = 0.0
        self._part_bytes = 0
        self.error: str | None = None
        self._thread = threading.Thread(target=self._run, name="rolling", daemon=True)
        self._thread.start()

    def append(self, chunk: Telemetry) -> bool:
        """Never waits. Returns False if the disk is so far behind that the chunk was dropped."""
        # Compression only shrinks a part, so this keeps each well under the cap.
        is_new_part = time.monotonic() >= self._part_ends or self._part_bytes > self._cap_bytes / 4
        try:
            self._queue.put_nowait(
                (
                    Telemetry(chunk.tables, self._names() + chunk.notes) if is_new_part else chunk,
                    is_new_part,
                )
            )
        except queue.Full:
            self._part_ends = 0  # so that no name is missing from what follows
            return False
        if is_new_part:
            self._part_ends, self._part_bytes = time.monotonic() + _PART_S, 0
        self._part_bytes += chunk.size_bytes
        return True

    def keep(self) -> None:
        """Marks this minute, the one before and the one after."""
        self._keep_until = time.monotonic() + _PART_S

    def close(self) -> None:
        with suppress(queue.Full):
            self._queue.put(None, timeout=_CLOSE_TIMEOUT_S)
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while item := self._queue.get():
            try:
                self._write(*item)
            except (OSError, InputError) as error:  # the next part tries again
                self.error = str(error)
        if self._writer:
            self._writer.close()

    def _write(self, chunk: Telemetry, is_new_part: bool) -> None:
        if is_new_part:
            if self._writer:
                self._writer.close()
            self._writer = None
            self._make_room()
            now_ns = time.time_ns()
            stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(now_ns // 10**9))
            self._writer = Writer(self._folder / f"{stamp}.{now_ns % 10**9:09d}Z.rec")
        if self._writer is None:
            return
        self._writer.append(chunk)
        self.error = self._writer.error
        if time.monotonic() < self._keep_until and not (self._writer.path / _INCIDENT).exists():
            for part in self._parts()[-2:]:
                (part / _INCIDENT).touch(0o600)

    def _parts(self) -> list[Path]:
        """Oldest first, and only what we wrote, also in an earlier run."""
        return sorted(path.parent for path in self._folder.glob(f"*T*Z.rec/{format.MANIFEST}"))

    def _make_room(self) -> None:
        parts = self._parts()
        sizes = {part: sum(file.stat().st_size for file in part.iterdir()) for part in parts}
        room_bytes = self._cap_bytes - min(2 * max(sizes.values(), default=0), self._cap_bytes // 2)
        # The newest may yet turn out to lead up to an incident.
        for part in sorted(
            parts, key=lambda part: part == parts[-1] or (part / _INCIDENT).exists()
        ):
            if sum(sizes.values()) <= room_bytes:
                break
            shutil.rmtree(part)
            del sizes[part]
