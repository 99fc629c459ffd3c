"""Turns C++ symbols into names, in a child with no privileges.

Symbols are the job's, and the runtime's demangler can be made to crash or take exponential time.
As the child's script, this file needs only the standard library.
"""

import ctypes
import os
import re
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_ANSWER_S, _PAUSE_S = 2, 60
_MOST_BYTES, _MOST_KNOWN, _CHILD_BYTES, _NOBODY = 1024, 4096, 64 << 20, 65534
_CAPABILITY_VERSION, _NO_NEW_PRIVILEGES = 0x20080522, 38


class Demangler:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._known: dict[bytes, bytes] = {}
        self._paused_until_s = 0.0

    def name(self, symbol: bytes) -> bytes:
        """Without its arguments and its templates' own. What cannot be read stays as it is."""
        is_mangled = re.fullmatch(rb"_Z[\w.$]+", symbol)
        if is_mangled and symbol not in self._known and time.monotonic() > self._paused_until_s:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[symbol] = self._asked(symbol) or symbol
        return self._known.get(symbol, symbol)

    def _asked(self, symbol: bytes) -> bytes:
        with suppress(OSError):
            command, pipe = [sys.executable, "-I", "-S", __file__], subprocess.PIPE
            kept = {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}}
            self._child = child = self._child or subprocess.Popen(
                command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=kept
            )
            assert child.stdin and child.stdout
            child.stdin.write(symbol + b"\n")
            waiting = select.poll()
            waiting.register(child.stdout, select.POLLIN)
            if waiting.poll(_ANSWER_S * 1000) and (line := child.stdout.read(_MOST_BYTES + 1)):
                return line.strip()
        self.close()
        self._paused_until_s = time.monotonic() + _PAUSE_S
        return b""

    def close(self) -> None:
        if self._child:
            with self._child, suppress(OSError):
                self._child.kill()
        self._child = None


def _give_up_privileges(runtime: ctypes.CDLL) -> None:
    """An agent without CAP_SETUID stays root in name, with no capability and no way to open."""
    with suppress(OSError):
        os.setgroups([])
        os.setgid(_NOBODY)
    with suppress(OSError):
        os.setuid(_NOBODY)
    header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    yes, no = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if runtime.capset(header, none) or runtime.prctl(_NO_NEW_PRIVILEGES, yes, no, no, no):
        sys.exit(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))


def _serve() -> None:
    runtime = ctypes.CDLL("libstdc++.so.6")  # which NumPy and Arrow need too
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    resource.setrlimit(resource.RLIMIT_DATA, (_CHILD_BYTES, _CHILD_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    _give_up_privileges(runtime)
    for line in sys.stdin.buffer:
        # Whoever started us may have no right to kill us now.
        signal.alarm(_ANSWER_S)
        name = b""
        if pointer := demangle(line.strip(), None, None, None):
            name = ctypes.string_at(pointer).replace(b"(anonymous namespace)::", b"")
            runtime.free(ctypes.c_void_p(pointer))
            while (shorter := re.sub(rb"<[^<>]*>", b"", name)) != name:
                name = shorter
        signal.alarm(0)
        os.write(1, name.partition(b"(")[0].rpartition(b" ")[2][:_MOST_BYTES] + b"\n")


if __name__ == "__main__":
    _serve()
