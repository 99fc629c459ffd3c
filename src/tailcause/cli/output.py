"""Results go to standard output, and everything else to standard error."""

import errno
import json
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tailcause.model.errors import InputError

_REPORT_MARK, _HEAD_BYTES = b'<link rel="icon" href="data:,">\n<title>tailcause: ', 1024


def say(text: str) -> None:
    from tailcause.report.page import plain

    if sys.stderr is None:  # it was closed, and `print` would use the job's output
        return
    with suppress(OSError):  # a closed terminal must not end a recording
        print(f"tailcause: {plain(text)}", file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    sys.stdout.writelines(json.JSONEncoder(indent=2, allow_nan=False).iterencode(value))
    print()


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A status line for a person who is waiting. A pipe gets nothing."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return

    def show(text: str) -> None:
        from tailcause.report.page import plain

        width = shutil.get_terminal_size().columns - 1
        print(f"\r{plain(text)[:width]:{width}}\r", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")


def check_writable(path: Path) -> None:
    """Before the work of a report is done."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}, which is a folder; give a file name.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}; choose a file in a folder that you can write to.")
    if path.is_file():
        with _writing(path):
            os.close(_open_earlier(path))


def write_private(path: Path, text: str) -> None:
    from tailcause.store import owner

    with _writing(path):
        try:
            fd = owner.new_file(path, os.O_WRONLY)
        except FileExistsError:
            fd = _open_earlier(path)
        with open(fd, "wb") as file:
            if stat.S_ISREG(os.fstat(fd).st_mode):
                file.truncate()
            file.write(text.encode(errors="replace"))


def _open_earlier(path: Path) -> int:
    """Only an earlier report is replaced, never another page or a log that was named by mistake."""
    from tailcause.store import owner

    if path == Path("/dev/stdout"):
        return os.open(path, os.O_WRONLY | os.O_APPEND)
    fd = os.open(path, (os.O_RDWR if path.is_file() else os.O_WRONLY) | owner.no_follow())
    start = os.pread(fd, _HEAD_BYTES, 0) if stat.S_ISREG(os.fstat(fd).st_mode) else b""
    if start and _REPORT_MARK not in start:
        os.close(fd)
        raise InputError(f"{path} exists and is not a tailcause report; choose another path.")
    return fd


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = "it is a link" if error.errno == errno.ELOOP else error.strerror
        raise InputError(f"Cannot write {path} ({problem}); choose another path.") from None
