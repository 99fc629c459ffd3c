"""Opens and reads the files of a job, which may be another user's while we are root."""

import io
import os
import stat
from typing import BinaryIO

from elftools.common.exceptions import ELFError

_MOST_READS, _MOST_BYTES = 200_000, 8 << 20


def pinned_in_root(pid: int, path: str) -> int:
    """An O_PATH descriptor, reached with no link: an absolute one would lead into our own root."""
    fd = os.open(f"/proc/{pid}/root", os.O_PATH)
    for name in filter(None, path.split("/")):
        folder = fd
        try:
            if name == "..":
                raise FileNotFoundError(path)
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
    return fd


def opened(pinned: int, inode: int) -> BinaryIO:
    """Closes `pinned`. Only that very file is opened, as opening a device or a pipe is an act."""
    try:
        found = os.fstat(pinned)
        if not stat.S_ISREG(found.st_mode) or found.st_ino != inode:
            raise FileNotFoundError(inode)
        return open(os.open(f"/proc/self/fd/{pinned}", os.O_RDONLY | os.O_NONBLOCK), "rb")
    finally:
        os.close(pinned)


class Metered(io.RawIOBase):
    """For a parser that would believe the sizes and counts that a file states."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._reads, self._bytes = file, 0, 0

    def read(self, size: int = -1) -> bytes:
        self._reads, self._bytes = self._reads + 1, self._bytes + size
        if size < 0 or self._reads > _MOST_READS or self._bytes > _MOST_BYTES:
            raise ELFError("its headers are too large")
        return self._file.read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()
