"""The writing side of the span ring, and its layout. Runs inside the watched job.

The ring is a named, size-sealed memfd, so a recorder finds it under /proc/PID/fd at any time
and from any container. The recorder's only write is the lease, which turns writing on.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import struct
from _thread import allocate_lock
from itertools import count
from time import monotonic_ns

MEMFD_NAME = "tailcause-spans-v1"
SOCKET_VARIABLE = "TAILCAUSE_SOCKET"
SEALS = fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL

# The header is 64-bit words: the owner's pid, when the lease ends, the last sequence number.
OWNER, LEASE, HEAD = range(3)
HEADER_BYTES = 4096
NAMES, NAME_BYTES = 1024, 128
OVERFLOW_NAME = "(other names)"
SLOTS = 1 << 17
# Sequence number, start, end, size, thread, name, pace, and the number again to expose a torn copy.
SLOT = struct.Struct("<qqqdIHHq")
SLOTS_AT = HEADER_BYTES + NAMES * NAME_BYTES
RING_BYTES = SLOTS_AT + SLOTS * SLOT.size

# A new ring is written for long enough that a running recorder finds it with nothing missed.
FIRST_LEASE_NS = 5 * 10**9

_FIXED_WORK, _PACE_PERIOD_NS = range(100), 3 * 10**6


class Ring:
    def __init__(self) -> None:
        self.fd = os.memfd_create(MEMFD_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self.fd, RING_BYTES)
            fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, SEALS)
            self.memory = mmap.mmap(self.fd, RING_BYTES)
        except BaseException:
            os.close(self.fd)
            raise
        self.header = memoryview(self.memory)[:HEADER_BYTES].cast("q")
        self.sequence = count(1)
        self.pace_ns = self.pace_due_ns = 0
        self.name_ids: dict[str, int] = {}
        self._name_numbers = count()
        self.add_name(OVERFLOW_NAME)
        self.header[LEASE] = monotonic_ns() + FIRST_LEASE_NS
        self.header[OWNER] = os.getpid()
        if path := os.environ.get(SOCKET_VARIABLE):
            self._hand_to(path)

    def add_name(self, name: str) -> int:
        number = next(self._name_numbers)
        if number >= NAMES:
            return 0
        text = str(name).encode(errors="replace")[: NAME_BYTES - 1]
        at = HEADER_BYTES + number * NAME_BYTES
        self.memory[at : at + len(text)] = text
        self.name_ids[name] = number
        return number

    def measure_pace(self, now_ns: int) -> None:
        """Times a fixed piece of work, which tells a slower core from slower code."""
        self.pace_due_ns = now_ns + _PACE_PERIOD_NS
        sum(_FIXED_WORK)  # into the caches
        start_ns = monotonic_ns()
        sum(_FIXED_WORK)
        self.pace_ns = min(monotonic_ns() - start_ns, 0xFFFF)

    def _hand_to(self, path: str) -> None:
        """Passes the ring to `tailcause run`, so that it outlives a short process."""
        import _socket

        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", self.fd))
        try:
            link.connect(path)
            link.sendmsg([b"r"], [rights], _socket.MSG_NOSIGNAL)
        except OSError:
            pass  # the recorder can still find the ring through /proc
        finally:
            link.close()


class Holder:
    """This process's ring, made on first use and again after a fork."""

    def __init__(self) -> None:
        self.ring: Ring | None = None
        self._first_use = allocate_lock()
        os.register_at_fork(after_in_child=self._forget)

    def create(self) -> Ring | None:
        # Never released and never waited for: one attempt, also where memfds are forbidden.
        if self._first_use.acquire(blocking=False):
            self.ring = Ring()
        return self.ring

    def _forget(self) -> None:
        ring, self.ring = self.ring, None
        self._first_use = allocate_lock()
        if ring is None:
            return
        try:
            # The job may have closed the descriptor and used its number for something else.
            if MEMFD_NAME in os.readlink(f"/proc/self/fd/{ring.fd}"):
                os.close(ring.fd)
        except OSError:
            pass


holder = Holder()
