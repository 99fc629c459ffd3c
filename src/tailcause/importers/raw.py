"""Gives a file's bytes, or its text in blocks of whole lines, as far as the limits allow."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tailcause.model.errors import InputError

MAX_BYTES, MAX_LINES, MAX_CELLS = 2_000_000_000, 50_000_000, 100_000_000
MAX_WHOLE_BYTES = 500_000_000  # of what must be held at once
BLOCK_CHARS, _START_BYTES, _GZIP, _MAX_GZIP_LAYERS = 1 << 21, 64, b"\x1f\x8b", 2


class _Unzipped(io.RawIOBase):
    """A file that is still being written has no end mark, and all before the cut counts."""

    def __init__(self, packed: Any) -> None:
        self._file = gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto1(buffer)
        except EOFError:
            return 0
        except gzip.BadGzipFile as error:
            if str(error).startswith("Not a gzipped file"):  # something follows the last member
                return 0
            raise


class File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.unwrap: Callable[[str], str] = str  # gives the lines that are inside its lines
        self._piped: bytes | None = None
        if not os.path.isfile(path):  # a pipe can be read only once
            self._piped = self.data()
        with self.opened() as stream:
            self.start: bytes = stream.read(_START_BYTES)
        check_size(path, path.stat().st_size > MAX_BYTES)

    def blocks(self, most_chars: int | None = None) -> Iterator[str]:
        """With Unix line ends. Only the last may lack one."""
        with self.opened() as stream:
            # A byte that is no text stays visible, or Latin-1's "µs" would read as "s".
            text = io.TextIOWrapper(stream, json.detect_encoding(self.start), "backslashreplace")
            chars = lines = 0
            while block := text.read(BLOCK_CHARS):
                block += "" if block[-1] == "\n" else text.readline(MAX_WHOLE_BYTES)
                chars, lines = chars + len(block), lines + block.count("\n")
                check_size(self.path, chars > (most_chars or MAX_BYTES) or lines > MAX_LINES)
                check_size(self.path, len(block) > MAX_WHOLE_BYTES)
                # A crash leaves zeros, joined files keep their marks, and DOS ends with Ctrl-Z.
                if block := block.replace("\0", "").replace("\ufeff", "").rstrip("\x1a"):
                    yield self.unwrap(block)

    def text(self) -> str:
        return "".join(self.blocks(MAX_WHOLE_BYTES))

    def data(self) -> bytes:
        with self.opened() as stream:
            found: bytes = stream.read(MAX_WHOLE_BYTES + 1)
        check_size(self.path, len(found) > MAX_WHOLE_BYTES)
        return found

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            source: Any = io.FileIO(self.path) if self._piped is None else io.BytesIO(self._piped)
            with io.BufferedReader(source) as stream:
                for _ in range(_MAX_GZIP_LAYERS):
                    if stream.peek(2).startswith(_GZIP):
                        stream = io.BufferedReader(_Unzipped(stream))
                yield stream
        except (zlib.error, gzip.BadGzipFile):
            raise InputError(f"{self.path} is a damaged gzip file; copy it again.") from None
        except OSError as error:
            problem = f"Cannot read {self.path} ({error.strerror}); check its path and permissions."
            raise InputError(problem) from None


def check_size(path: Path, is_too_large: bool) -> None:
    if is_too_large:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES // 10**6:,} MB uncompressed or {MAX_LINES:,} "
            f"lines ({MAX_WHOLE_BYTES // 10**6:,} MB or {MAX_CELLS:,} values for a JSON document, "
            "pipe or GPU log); copy the part that matters into a smaller file."
        )
