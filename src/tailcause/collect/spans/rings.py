"""Finds the span rings of watched processes."""

import errno
import fcntl
import os
import re
import resource
import socket
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from tailcause.collect import procfs
from tailcause.collect.procfs import environments
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.collect.slow_processes import SlowProcesses
from tailcause.collect.spans.ring_reader import RingReader
from tailcause.collect.spans.ring_view import RingView
from tailcause.instrument import ring
from tailcause.model.notes import Uses
from tailcause.model.tables import MS, SECOND

_SEARCH_PERIOD_NS = 1300 * MS  # well inside a new ring's first lease
_BUSY_NS = 5 * SECOND  # a ring that gets a read's worth of slots in this time allows no rest
_EAGER_SEARCH_NS = 5 * SECOND
_MOST_FILES, _MOST_RINGS = 16_384, 4  # of one process
_MOST_LETTERS = 512  # in one poll
_INJECT = os.path.join(os.path.dirname(ring.__file__), "inject")
_TOO_OLD_FOR_HOOKS = re.compile(r"python(2|3\.[0-7](?!\d))")
_SPARE_FILES = 64  # for the recording and the other sources


def _is_ring(fd: int) -> bool:
    try:
        is_sealed = fcntl.fcntl(fd, ring.GET_SEALS) & ring.SEALS == ring.SEALS
        return is_sealed and os.fstat(fd).st_size == ring.RING_BYTES
    except OSError:
        return False


def _is_spare(fd: int) -> bool:
    """Whether enough are left if it is kept. A new descriptor has the lowest free number."""
    return fd < resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES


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


def _is_python_without_hooks(pid: int) -> bool:
    with suppress(OSError):
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        if _TOO_OLD_FOR_HOOKS.match(program):
            return True
        if program.startswith("python"):
            given = environments.read(pid)
            return ring.SOCKET_VARIABLE in given and _INJECT not in given.get("PYTHONPATH", "")
    return False


@dataclass
class _Ring:
    reader: RingReader
    is_active: bool = True  # since the last search


class Spans:
    period_ns = 250 * MS

    def __init__(self, sink: Sink, targets: Targets, since_ns: int, most_per_s: int) -> None:
        self._sink, self._targets, self._since_ns = sink, targets, since_ns
        self._most_per_s, self.is_busy = most_per_s, False
        self._rings: dict[int, _Ring] = {}  # by inode, oldest first
        self._first_seen_ns: dict[int, int] = {}
        self._next_search_ns = self._polled_ns = since_ns
        self._mailbox: Mailbox | None = None
        self._has_hooked = self._has_missed_python = False

    def open_mailbox(self) -> dict[str, str]:
        """The environment that makes a child report on itself, however briefly it lives."""
        self._mailbox = Mailbox()
        self._sink.note(Uses(0, "launcher", ["run"]))
        return {ring.SOCKET_VARIABLE: self._mailbox.name, "PYTHONPATH": _INJECT}

    def views(self) -> dict[int, list[RingView]]:
        """By pid."""
        found: dict[int, list[RingView]] = {}
        for one in self._rings.values():
            found.setdefault(one.reader.pid, []).append(one.reader.view)
        return found

    def glance(self, slow: SlowProcesses, now_ns: int) -> int:
        """Returns how many rings it looked at."""
        readers = [one.reader for one in self._rings.values() if one.reader.has_spans]
        for reader in readers:
            slow.glance(reader.pid, reader.glance(now_ns), now_ns)
        return len(readers)

    def open_memory(self, pid: int) -> int:
        """A descriptor to read it by. Any thread may ask."""
        try:
            fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        except PermissionError:
            if not self._mailbox or (given := self._mailbox.memory_of(pid)) is None:
                raise
            fd = given
        if not _is_spare(fd):
            os.close(fd)
            raise OSError(errno.EMFILE, "too few file descriptors; raise `ulimit -n`")
        return fd

    def poll(self, now_ns: int) -> None:
        elapsed_ns, self._polled_ns = now_ns - self._polled_ns, now_ns
        for fd, pid in self._mailbox.receive() if self._mailbox else ():
            self._has_hooked = True
            self._adopt(fd, pid)
        if self._mailbox:
            self._mailbox.keep_memories_of(self._targets.pids)
        self._search(now_ns)
        # The quietest go first, so that a flood costs only its sender.
        waiting = sorted((one.reader.waiting(), inode) for inode, one in self._rings.items())
        left = int(self._most_per_s * max(elapsed_ns, self.period_ns) / SECOND)
        most_at_once = min(self._most_per_s * self.period_ns // SECOND, ring.SLOTS)
        most = most_at_once * max(elapsed_ns, self.period_ns) / _BUSY_NS
        self.is_busy = bool(waiting) and waiting[-1][0] > most
        for done, (count, inode) in enumerate(waiting):
            one, share = self._rings[inode], max(left // (len(waiting) - done), 1)
            # What piled up during a rest is not to come all at once.
            share = min(share, most_at_once)
            one.is_active |= count > 0
            left -= min(count, share)
            if one.reader.pid not in self._targets.pids:
                self._read_last(inode, share)
            else:
                one.reader.poll(now_ns, share)

    def _read_last(self, inode: int, most_slots: int = ring.SLOTS) -> None:
        reader = self._rings.pop(inode).reader
        reader.poll(self._polled_ns, most_slots)
        reader.close()

    def _search(self, now_ns: int) -> None:
        seen = self._first_seen_ns
        self._first_seen_ns = {pid: seen.get(pid, now_ns) for pid in self._targets.pids}
        # Under `run`, the hooks' ring may come before the job's own. An exec leaves a silent one.
        rings = self._rings.values()
        with_ring = {one.reader.pid for one in rings if one.reader.has_own_spans and one.is_active}
        is_due = now_ns >= self._next_search_ns
        if is_due:
            self._next_search_ns = now_ns + _SEARCH_PERIOD_NS
            for one in rings:
                one.is_active = False
            if self._mailbox and not self._has_missed_python:
                ringless = self._targets.pids - {one.reader.pid for one in rings}
                self._has_missed_python = any(map(_is_python_without_hooks, ringless))
        for pid, seen_ns in self._first_seen_ns.items():
            if pid not in with_ring and (is_due or now_ns - seen_ns < _EAGER_SEARCH_NS):
                self._search_process(pid)

    def _search_process(self, pid: int) -> None:
        try:
            names = procfs.entries(f"/proc/{pid}/fd")[:_MOST_FILES]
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
        if not _is_ring(fd) or (inode := os.fstat(fd).st_ino) in self._rings:
            os.close(fd)
            return False
        own = [key for key, one in self._rings.items() if one.reader.pid == pid]
        if len(own) >= _MOST_RINGS:
            if own[0] in _held_rings(pid):  # it is greedy, and did not leave that one in an exec
                os.close(fd)
                return False
            self._read_last(own[0])
        if pid not in self._targets.pids and procfs.is_alive(pid):
            self._targets.add(pid)
        reader = RingReader(fd, pid, self._sink, self._since_ns)
        self._rings[inode] = _Ring(reader)
        if not _is_spare(fd):
            reader.file.free_descriptor()
        return True

    def close(self) -> None:
        for inode in list(self._rings):
            self._read_last(inode)
        if self._mailbox:
            if self._has_missed_python or not self._has_hooked:
                self._sink.note(
                    Uses(0, "unhooked", ["Python" if self._has_missed_python else "all"])
                )
            self._mailbox.close()


def _held_rings(pid: int) -> set[int]:
    """Their inodes."""
    found = set()
    for number in procfs.numbered_entries(f"/proc/{pid}/fd")[:_MOST_FILES]:
        with suppress(OSError):
            if _is_ring_link(path := f"/proc/{pid}/fd/{number}"):
                found.add(os.stat(path).st_ino)
    return found


class Mailbox:
    """An abstract socket, which needs no folder and leaves nothing behind. The kernel keeps what
    a process sent, also after it has exited."""

    def __init__(self) -> None:
        self.name = f"tailcause-{os.urandom(16).hex()}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self.memories: dict[int, int] = {}  # descriptors, of the senders that we may not inspect
        self._lock = threading.Lock()

    def receive(self) -> Iterator[tuple[int, int]]:
        """Descriptors from our own user, each with its sender's pid."""
        for _ in range(_MOST_LETTERS):
            try:
                link = self._listener.accept()[0]
            except OSError:
                return
            fds = []
            with link, suppress(OSError):
                link.settimeout(0.02)
                sender = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                pid, uid, _ = struct.unpack("iII", sender)
                if uid == os.geteuid():
                    fds = socket.recv_fds(link, 1, 2)[1]
            if len(fds) > 1:
                self._keep_memory(pid, fds.pop())
            yield from ((fd, pid) for fd in fds)

    def _keep_memory(self, pid: int, fd: int) -> None:
        self._drop_memory(pid)  # from before an exec
        try:
            os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        except OSError:
            if _is_spare(fd):
                self.memories[pid] = fd
                return
        os.close(fd)

    def _drop_memory(self, pid: int) -> None:
        with self._lock:
            if (fd := self.memories.pop(pid, None)) is not None:
                os.close(fd)

    def memory_of(self, pid: int) -> int | None:
        """A new descriptor. Any thread may ask."""
        with self._lock:
            return os.dup(self.memories[pid]) if pid in self.memories else None

    def keep_memories_of(self, pids: set[int]) -> None:
        for pid in set(self.memories) - pids:
            self._drop_memory(pid)

    def close(self) -> None:
        self.keep_memories_of(set())
        self._listener.close()
