"""The part of a ring that the reader of stacks uses, from its own thread."""

import struct
from typing import NamedTuple

from tailcause.collect.spans.ring_file import RingFile
from tailcause.instrument import forks, ring

_PUBLISHED = struct.Struct("<7q")
_MAX_SPAN_BYTES = 1024


class Published(NamedTuple):
    """The header's words from `ring.NO_STACKS` on."""

    is_off: int = 0
    is_worker: int = 0
    name_at: int = 0
    start_at: int = 0
    size_at: int = 0
    coroutine_at: int = 0
    open_spans: int = 0


class Sighting(NamedTuple):
    """A span that has been open for long."""

    start_ns: int
    name: str
    size: float
    tid: int
    is_over: bool


class RingView:
    def __init__(self, file: RingFile, offset_ns: int) -> None:
        self._file, self.offset_ns, self.inode = file, offset_ns, file.inode
        self._is_closed = False
        self.sighted: tuple[int, list[Sighting]] = 0, []  # when, and what

    def _read(self, at: int, size: int) -> bytes:
        return bytes(size) if self._is_closed else self._file.read(size, at)

    def published(self) -> Published:
        found = Published(*_PUBLISHED.unpack(self._read(ring.NO_STACKS * 8, _PUBLISHED.size)))
        is_sane = all(0 <= at < _MAX_SPAN_BYTES for at in found[:-1])
        return found if is_sane else Published()

    def fork(self, since_ns: int) -> tuple[int, list[tuple[str, str, int]]] | None:
        """The thread and the frames of a fork that was not over by then."""
        text, tid, end_ns = forks.NOTE.unpack(self._read(ring.FORK_AT, forks.NOTE.size))
        if not 0 < tid < 2**31 or end_ns - self.offset_ns < since_ns:
            return None
        parts = text.decode(errors="replace").split("\0")
        places = zip(parts[::3], parts[1::3], parts[2:-1:3], strict=False)
        lined = [(*place[:2], int(place[2][:9])) for place in places if place[2].isdecimal()]
        return tid, lined

    def say_unread(self) -> None:
        """Asks the job to report each span as it begins."""
        self._file.write_word(b"\1", ring.IS_UNREAD)

    def close(self) -> None:
        """From now on it reads as empty."""
        self._is_closed = True
