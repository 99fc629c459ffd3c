"""Gives a file's text in blocks of whole lines, once it is known to be within the limits."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tailcause.model.errors import InputError

MAX_BYTES, MAX_LINES, MAX_CELLS = 2_000_000_000, 50_000_000, 100_000_000
MAX_WHOLE_BYTES = 500_000_000  # of what must be held at once
BLOCK_CHARS, _START_BYTES = 1 << 21, 64
_PARQUET, _GZIP, _MAX_GZIP_LAYERS, _PIECE_BYTES = b"PAR1", b"\x1f\x8b", 2, 1 << 20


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
        self._piped: bytes | None = None  # a pipe can be read only once
        with self._reading():
            size_bytes = path.stat().st_size
            if size_bytes > MAX_BYTES:
                raise too_large(path)
            if not path.is_file():
                with open(path, "rb") as pipe:
                    self._piped = b"".join(self._pieces(pipe, MAX_WHOLE_BYTES))
        with self._opened() as stream:
            self.start: bytes = stream.peek(_START_BYTES)[:_START_BYTES]
            self.is_parquet = self.start.startswith(_PARQUET)
            self._is_packed = isinstance(stream.raw, _Unzipped)
            self._size_bytes, lines = size_bytes or len(self._piped or b""), 0
            if self._is_packed or (self._size_bytes > MAX_LINES and not self.is_parquet):
                self._size_bytes = line_bytes = 0
                for piece in self._pieces(stream, MAX_BYTES):
                    self._size_bytes += len(piece)
                    count = piece.count(b"\n") if b"\n" in piece else 0
                    lines, line_bytes = lines + count, 0 if count else line_bytes + len(piece)
                    if lines > MAX_LINES or line_bytes > MAX_WHOLE_BYTES:
                        raise too_large(path)

    def blocks(self) -> Iterator[str]:
        """With Unix line ends. Only the last may lack one."""
        with self._opened() as stream:
            # A byte that is no text stays visible, or Latin-1's "µs" would read as "s".
            text = io.TextIOWrapper(stream, json.detect_encoding(self.start), "backslashreplace")
            while block := text.read(BLOCK_CHARS):
                if block[-1] != "\n":
                    block += text.readline(BLOCK_CHARS)
                if block[-1] != "\n" and (more := text.readline(1)):
                    self._check_whole()
                    block += more if more == "\n" else more + text.readline()
                # A crash leaves zeros, joined files keep their marks, and DOS ends with Ctrl-Z.
                if block := block.replace("\0", "").replace("\ufeff", "").rstrip("\x1a"):
                    yield block

    def text(self) -> str:
        self._check_whole()
        return "".join(self.blocks())

    def data(self) -> bytes:
        self._check_whole()
        with self._opened() as stream:
            return bytes(stream.read())

    def seekable(self) -> Path | io.BytesIO:
        return io.BytesIO(self.data()) if self._is_packed or self._piped else self.path

    def _check_whole(self) -> None:
        if self._size_bytes > MAX_WHOLE_BYTES:
            raise too_large(self.path)

    def _pieces(self, stream: Any, most_bytes: int) -> Iterator[bytes]:
        for piece in iter(partial(stream.read, _PIECE_BYTES), b""):
            if (most_bytes := most_bytes - len(piece)) < 0:
                raise too_large(self.path)
            yield piece

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        with self._reading(), ExitStack() as stack:
            stream: Any = (
                stack.enter_context(open(self.path, "rb"))
                if self._piped is None
                else io.BufferedReader(io.BytesIO(self._piped))
            )
            for _ in range(_MAX_GZIP_LAYERS):
                if stream.peek(2).startswith(_GZIP):
                    stream = io.BufferedReader(_Unzipped(stream), _PIECE_BYTES)
            yield stream

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (zlib.error, gzip.BadGzipFile):
            raise InputError(f"{self.path} is a damaged gzip file; copy it again.") from None
        except OSError as error:
            problem = f"Cannot read {self.path} ({error.strerror}); check the path."
            raise InputError(problem) from None


def too_large(path: Path) -> InputError:
    return InputError(
        f"{path} is over the limit of {MAX_BYTES // 10**6:,} MB unpacked or {MAX_LINES:,} lines, "
        f"or of {MAX_WHOLE_BYTES // 10**6:,} MB or {MAX_CELLS:,} cells for what is read whole; "
        "give the part that matters."
    )


def empty(path: Path) -> InputError:
    return InputError(f"{path} is empty; give a file with one row for each span or sample.")
