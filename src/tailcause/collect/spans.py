"""Finds and reads the span rings of watched processes.

A ring is untrusted: it is read with pread and never mapped, copied before it is checked, and
its spans get their pid from the process that holds it.
"""

import fcntl
import os
import socket
import stat
import struct
import tempfile
from contextlib import suppress

import numpy as np

from tailcause import _ring as ring
from tailcause.collect import procfs
from tailcause.collect.sink import Sink
from tailcause.collect.targets import Targets
from tailcause.model.notes import Loss
from tailcause.model.tables import MS, SECOND, SPANS, Table, convert

_SLOT = np.dtype(
    [
        ("number", "<i8"),
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("size", "<f8"),
        ("tid", "<u4"),
        ("name", "<u2"),
        ("pace_ns", "<u2"),
        ("number_again", "<i8"),
    ]
)
_LEASE_NS = 60 * SECOND
_SEARCH_PERIOD_NS = 2 * SECOND  # well inside a new ring's first lease
_EAGER_SEARCH_NS = 5 * SECOND
_RACING_THREADS = 64  # a thread may publish an older head after another's newer one


class RingReader:
    def __init__(self, fd: int, pid: int, sink: Sink, since_ns: int) -> None:
        self._fd, self.pid, self._sink, self._since_ns = fd, pid, sink, since_ns
        self._offset_ns = procfs.monotonic_offset_ns(pid) - procfs.monotonic_offset_ns(os.getpid())
        self._names: dict[int, int] = {}
        self._next = 1
        self._stuck_at = 0
        self._polled_ns = 0

    def word(self, index: int) -> int:
        return int.from_bytes(os.pread(self._fd, 8, index * 8), "little", signed=True)

    def poll(self, now_ns: int) -> None:
        with suppress(OSError, struct.error):
            lease = struct.pack("<q", now_ns + self._offset_ns + _LEASE_NS)
            os.pwrite(self._fd, lease, ring.LEASE * 8)
        slots = self._take(now_ns)
        self._polled_ns = now_ns
        if not len(slots):
            return
        start_ns, end_ns = slots["start_ns"] - self._offset_ns, slots["end_ns"] - self._offset_ns
        is_sane = (start_ns > 0) & (start_ns <= end_ns) & (end_ns < now_ns + 60 * SECOND)
        spans = convert(slots, SPANS, start_ns=start_ns, end_ns=end_ns, pid=self.pid)
        spans = spans[is_sane & (start_ns >= self._since_ns) & (slots["name"] < ring.NAMES)]
        numbers, positions = np.unique(spans["name"], return_inverse=True)
        spans["name"] = np.array([self._name(number) for number in numbers.tolist()])[positions]
        self._sink.add("spans", spans)

    def _take(self, now_ns: int) -> Table:
        head = self.word(ring.HEAD)
        if not self._next - _RACING_THREADS <= head < 1 << 62:
            return np.zeros(0, _SLOT)
        first = max(self._next, head - ring.SLOTS + 1)
        wanted = min(head + _RACING_THREADS - first + 1, ring.SLOTS)
        slots = self._copy(first, wanted)
        numbers = first + np.arange(wanted)
        is_whole = (slots["number"] == numbers) & (slots["number_again"] == numbers)
        written = int(np.flatnonzero(is_whole)[-1]) + 1 if is_whole.any() else 0
        holes = np.flatnonzero(
            ~is_whole[:written] & (slots["number"][:written] <= numbers[:written])
        )
        # A hole is a slot that is being written. It gets one more poll.
        if len(holes) and first + int(holes[0]) != self._stuck_at:
            written = int(holes[0])
            self._stuck_at = first + written
        lost = first - self._next + int((~is_whole[:written]).sum())
        # On a first read, what was overwritten is lost only if the rest is from our time.
        oldest_ns = int(slots["start_ns"][0]) - self._offset_ns
        if lost and (self._polled_ns or oldest_ns >= self._since_ns):
            self._sink.note(Loss(self._polled_ns or self._since_ns, now_ns, "spans", lost))
        self._next = first + written
        return slots[:written][is_whole[:written]]

    def _copy(self, first: int, count: int) -> Table:
        at = first % ring.SLOTS
        to_end = min(count, ring.SLOTS - at)
        data = os.pread(self._fd, to_end * _SLOT.itemsize, ring.SLOTS_AT + at * _SLOT.itemsize)
        data += os.pread(self._fd, (count - to_end) * _SLOT.itemsize, ring.SLOTS_AT)
        return np.frombuffer(data, _SLOT)

    def _name(self, number: int) -> int:
        if number not in self._names:
            raw = os.pread(self._fd, ring.NAME_BYTES, ring.HEADER_BYTES + number * ring.NAME_BYTES)
            text = raw.partition(b"\0")[0].decode(errors="replace")
            self._names[number] = self._sink.span_name(text)
        return self._names[number]

    def close(self) -> None:
        os.close(self._fd)


def _is_ring(fd: int) -> bool:
    try:
        is_sealed = fcntl.fcntl(fd, fcntl.F_GET_SEALS) & ring.SEALS == ring.SEALS
        return is_sealed and os.fstat(fd).st_size == ring.RING_BYTES
    except OSError:
        return False


def _is_ring_link(path: str) -> bool:
    return os.readlink(path) == f"/memfd:{ring.MEMFD_NAME} (deleted)"


def _open_ring(path: str) -> int | None:
    """O_PATH pins the file without opening it, in case the job swaps it for another."""
    try:
        if not _is_ring_link(path):
            return None
        pinned = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        own_path = f"/proc/self/fd/{pinned}"
        if _is_ring_link(own_path) and stat.S_ISREG(os.fstat(pinned).st_mode):
            return os.open(own_path, os.O_RDWR | os.O_NONBLOCK)
        return None
    except OSError:
        return None
    finally:
        os.close(pinned)


class Spans:
    period_ns = 250 * MS

    def __init__(self, sink: Sink, targets: Targets, since_ns: int) -> None:
        self._sink, self._targets, self._since_ns = sink, targets, since_ns
        self._readers: dict[int, RingReader] = {}  # by inode
        self._first_seen_ns: dict[int, int] = {}
        self._next_search_ns = self._polled_ns = since_ns
        self._mailbox: Mailbox | None = None

    def open_mailbox(self) -> dict[str, str]:
        """The environment that makes a child hand over its rings, however briefly it lives."""
        self._mailbox = Mailbox()
        return {ring.SOCKET_VARIABLE: self._mailbox.path}

    def poll(self, now_ns: int) -> None:
        self._polled_ns = now_ns
        for fd, pid in self._mailbox.receive() if self._mailbox else ():
            self._adopt(fd, pid)
        self._search(now_ns)
        for inode, reader in list(self._readers.items()):
            is_last = reader.pid not in self._targets.pids
            reader.poll(now_ns)
            if is_last:
                self._readers.pop(inode).close()

    def _search(self, now_ns: int) -> None:
        is_due = now_ns >= self._next_search_ns
        if is_due:
            self._next_search_ns = now_ns + _SEARCH_PERIOD_NS
        seen = self._first_seen_ns
        self._first_seen_ns = {pid: seen.get(pid, now_ns) for pid in self._targets.pids}
        with_ring = {reader.pid for reader in self._readers.values()}
        for pid, seen_ns in self._first_seen_ns.items():
            if pid not in with_ring and (is_due or now_ns - seen_ns < _EAGER_SEARCH_NS):
                self._search_process(pid)

    def _search_process(self, pid: int) -> None:
        try:
            names = os.listdir(f"/proc/{pid}/fd")
        except PermissionError:
            if procfs.is_alive(pid):
                self._sink.unobserved(
                    "spans", "a target's files are hidden; record as its user or root"
                )
            return
        except OSError:
            return
        for name in names:
            if (fd := _open_ring(f"/proc/{pid}/fd/{name}")) is not None:
                # A child forked from C code still holds its parent's ring.
                owner = int.from_bytes(os.pread(fd, 8, ring.OWNER * 8), "little")
                if owner != procfs.inner_id(pid, pid):
                    os.close(fd)
                elif self._adopt(fd, pid):
                    return

    def _adopt(self, fd: int, pid: int) -> bool:
        if not _is_ring(fd) or (inode := os.fstat(fd).st_ino) in self._readers:
            os.close(fd)
            return False
        self._readers[inode] = RingReader(fd, pid, self._sink, self._since_ns)
        if pid not in self._targets.pids and procfs.is_alive(pid):
            self._targets.add(pid)
        return True

    def close(self) -> None:
        for reader in self._readers.values():
            reader.poll(self._polled_ns)
            reader.close()
        if self._mailbox:
            self._mailbox.close()


class Mailbox:
    """A private socket. The kernel keeps what a process sent, also after it has exited."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tailcause-")
        # Through the folder's descriptor, as a socket's path is limited to 108 bytes.
        self._folder_fd = os.open(self._folder.name, os.O_PATH)
        short_path = f"/proc/{os.getpid()}/fd/{self._folder_fd}/spans"
        path = f"{self._folder.name}/spans"
        self.path = path if len(os.fsencode(path)) < 100 else short_path
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.path)
        self._listener.listen(4096)
        self._listener.setblocking(False)

    def receive(self) -> list[tuple[int, int]]:
        """Descriptors, each with its sender's pid."""
        received: list[tuple[int, int]] = []
        with suppress(OSError):
            while len(received) < 512:
                with self._listener.accept()[0] as link, suppress(OSError):
                    link.settimeout(0.02)
                    sender = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    fds = socket.recv_fds(link, 1, 1)[1]
                    received += [(fd, struct.unpack("iII", sender)[0]) for fd in fds]
        return received

    def close(self) -> None:
        self._listener.close()
        os.close(self._folder_fd)
        self._folder.cleanup()
