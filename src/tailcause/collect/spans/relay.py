"""Passes one of the job's output streams on unchanged, and times the lines that mark a step.

It is a process of its own, with the standard library only, so that the job's output keeps
flowing if the recorder is busy or killed.
"""

import fcntl
import os
import re
import select
import signal
import struct
import sys
import termios
import time
from contextlib import suppress

# When the line came, then the step's number and milliseconds, each -1 if the line has none.
MARK = struct.Struct("<qqd")
GAP = -2  # in place of a step's number: lines before this were not matched
_PIECE = struct.Struct("<qH?")
_PIECE_BYTES = select.PIPE_BUF - _PIECE.size  # so that it is written whole or not at all
_MAX_LINE_BYTES, _LAST_LINES_S = 8192, 1


def _mark(match: re.Match[str], now_ns: int) -> bytes:
    groups = match.groupdict()
    ms = float(groups.get("ms") or float(groups.get("s") or -0.001) * 1000)
    return MARK.pack(now_ns, int(groups.get("step") or -1), ms)


def _match(pattern: re.Pattern[str], pieces_fd: int, marks_fd: int) -> None:
    os.set_blocking(marks_fd, False)
    rest = b""
    with open(pieces_fd, "rb") as pieces:
        while head := pieces.read(_PIECE.size):
            now_ns, size_bytes, follows_gap = _PIECE.unpack(head)
            if follows_gap:
                rest = b""
                with suppress(OSError):
                    os.write(marks_fd, MARK.pack(now_ns, GAP, -1))
            *lines, rest = re.split(b"[\r\n]", rest + pieces.read(size_bytes))
            rest = rest[:_MAX_LINE_BYTES]
            for line in lines:
                if match := pattern.search(line[:_MAX_LINE_BYTES].decode(errors="replace")):
                    with suppress(OSError, ValueError, struct.error):
                        os.write(marks_fd, _mark(match, now_ns))


def _pass_on(data: bytes) -> OSError | None:
    """Only a reader that has gone ends it. A full disk need not have ended the job."""
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:
            select.select([], [1], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            return error
    return None


def _report_loss(error: OSError, losses_fd: int) -> None:
    line = f"tailcause: The job's output cannot be written ({error.strerror}), and is being lost.\n"
    for fd in (losses_fd, 2):
        with suppress(OSError):
            os.write(fd, line.encode())


def _copy(pieces_fd: int, losses_fd: int) -> None:
    has_gap = has_lost = False
    # A pseudo-terminal ends with an error.
    with suppress(OSError):
        while data := os.read(0, 1 << 16):
            now_ns = time.monotonic_ns()
            if (error := _pass_on(data)) and not has_lost:
                has_lost = True
                _report_loss(error, losses_fd)
            for at in range(0, len(data), _PIECE_BYTES):
                piece = data[at : at + _PIECE_BYTES]
                try:
                    os.write(pieces_fd, _PIECE.pack(now_ns, len(piece), has_gap) + piece)
                    has_gap = False
                except OSError:
                    has_gap = True


def relay(pattern: re.Pattern[str], marks_fd: int, losses_fd: int) -> None:
    """A pattern can take any time over a line, so a child matches what it has room for."""
    theirs, ours = os.pipe()
    try:
        matcher = os.fork()
    except OSError:  # the job's output must flow all the same
        os.close(theirs)
        _copy(ours, losses_fd)
        return
    if not matcher:
        for fd in (0, 1, ours):
            os.close(fd)
        _match(pattern, theirs, marks_fd)
        return
    os.close(theirs)
    os.set_blocking(ours, False)
    with suppress(OSError):
        fcntl.fcntl(ours, fcntl.F_SETPIPE_SZ, 1 << 20)
    _copy(ours, losses_fd)
    for fd in (0, 1, ours):
        os.close(fd)
    until_s = time.monotonic() + _LAST_LINES_S
    while not os.waitpid(matcher, os.WNOHANG)[0]:
        if time.monotonic() > until_s:
            os.kill(matcher, signal.SIGKILL)
        time.sleep(0.01)


def _resize(*_: object) -> None:
    with suppress(OSError):
        fcntl.ioctl(0, termios.TIOCSWINSZ, fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8)))


if __name__ == "__main__":
    signal.signal(signal.SIGWINCH, _resize)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGWINCH])
    relay(re.compile(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
