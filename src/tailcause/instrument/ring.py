"""The writing side of the span ring, and its layout. Runs inside the watched job.

The ring is a named, size-sealed memfd, so a recorder finds it under /proc/PID/fd at any time
and from any container. The recorder writes only to the header, where its lease turns writing on.
"""

from __future__ import annotations

import _socket
import fcntl
import mmap
import os
import struct
from _thread import allocate_lock, get_native_id
from itertools import chain, count, repeat
from time import monotonic_ns

from . import forks
from .interrupts import is_interrupt, raise_if_interrupt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

MEMFD_NAME = "tailcause-spans-v1"
SOCKET_VARIABLE, STACKS_VARIABLE = "TAILCAUSE_SOCKET", "TAILCAUSE_STACKS"
# As numbers, since Pythons built against an old C library lack the names.
ADD_SEALS, GET_SEALS = 1033, 1034
SEALS = 7  # against growing, shrinking and more seals
_CLOSE_ON_EXEC_AND_ALLOW_SEALING = 3

# The header is 64-bit words: the owner's pid, when the lease ends, the last sequence number, the
# owner's rank among how many, if a hook found that out.
OWNER, LEASE, HEAD, RANK, RANKS = range(5)
# What the hooks know of its loop: the steps that it has finished, whether it has an optimizer, its
# place in `torch.distributed`, one more than the peer that it sends to or receives from, how many
# process groups follow, and the bytes on its GPU: in tensors, at their peak, reserved, and at most.
STEPS, IS_TRAINING, WORLD_RANK, WORLD_SIZE, PEER, GROUPS, GPU_BYTES = range(5, 12)
STEP_OFFSET = 15  # from a count of its training steps to its own numbers for them
# For the recorder, which reads stacks and open spans from the job's memory: whether it is not to,
# whether this is a loader's or a pool's worker, where a span keeps its name, start, size and
# coroutine, and the address of the open spans. In the last it says that it cannot read them.
NO_STACKS, IS_WORKER, SPAN_FIELDS, OPEN_SPANS, IS_UNREAD = 16, 17, 18, 22, 23
SOURCES_AT = 2048  # a byte for each name: what makes its spans
BY_HAND, BY_STEP_HOOK, BY_REQUEST_HOOK = range(3)
HEADER_BYTES = 4096
NAMES, NAME_BYTES = 1024, 128
OVERFLOW_NAME = "(other names)"
SLOTS = 1 << 17
# A table of texts takes the first entries, and the note of a fork follows it.
STACKS, STACK_BYTES, LASTING_TEXTS = 4096, 256, 1024
# Sequence number, start, end, size, seconds queued, thread, name, pace, and the number again,
# which exposes a torn copy.
SLOT = struct.Struct("<qqqffIHHq")
FIRST = 0x8000  # set in the name of a process's first span of that name
OPEN = 0x2000  # set in the name of a span that has begun; a negative `queued_s` takes that back
LONG_OPEN_NS = 200 * 10**6
# Events, in place of a name. For COMPILING and NOTICE, `size` is the number of a text, and for
# PREEMPTING a count of requests. For LOADING it is one of these, to which a batch adds its samples.
NO_BATCH, PART_OF_BATCH, BATCH = range(3)
IMPORT = 0x4001
LOADING, COMPILING, PREEMPTING, NOTICE = range(0x4003, 0x4007)
# Comes before the request that has its start. Its end is the reply's first byte, `size` its bytes,
# and in place of the queue and the thread are a stream's seconds to a first chunk, and its chunks.
REPLY = 0x4007
# These too come before the span that has their start. In place of the end, the size, the queue
# and the thread is a piece of its id, and in place of the pace that piece's number, or a flag.
DETAIL, DETAIL_BYTES, MAX_ID_BYTES, FAILED, ABANDONED = 0x4008, 20, 64, 255, 254
DETAIL_SLOT = struct.Struct(f"<qq{DETAIL_BYTES}sHHq")
# A phase that a GPU went through. `size` is the phase, and in place of the queue are the seconds by
# which the GPU ended it after the host did.
GPU_PHASE = 0x4010
DATA, COPY, FORWARD, BACKWARD, COMMUNICATION, GRAPH, OPTIMIZER, OTHER = range(32, 40)
# Other events of a GPU job. The `size` of the last is how often the allocator freed its cache.
AWAITING_GPU, AWAITING_WORKERS, FLUSHING = range(0x4011, 0x4014)
# A request's wait for a resource. `size` is the number of a text: what, where, and who had it.
WAITING = 0x4014
# As REPLY. It ends with a stream's longest gap between two chunks, and `size` is that in seconds.
GAP = 0x4015
# From a long request's start to a chunk of its reply: it is not stuck.
FLOWING = 0x4016
# `size` is the number of a text: what the settings are of, and each name=value, between tabs.
SETTINGS = 0x4017
# Collections have a ring of their own: sequence number, time, thread and generation. Odd
# numbers mark a start.
GC_STAMP, GC_STAMPS = struct.Struct("<qqII"), 8192
STACKS_AT = HEADER_BYTES + NAMES * NAME_BYTES
FORK_AT = STACKS_AT + LASTING_TEXTS * STACK_BYTES
# A process group: its name, its first rank, their stride and number, the collectives entered, and
# the step of the last. Its latest entries follow: the operation, its frame's text, its elements.
GROUP, GROUP_COUNTS = struct.Struct("<40s5q"), struct.Struct("<2q")
ENTRY, ENTRIES, MAX_GROUPS = struct.Struct("<IIq"), 32, 64
GROUPS_AT, GROUP_BYTES = FORK_AT + 2 * forks.TEXT_BYTES, GROUP.size + ENTRIES * ENTRY.size
GC_STAMPS_AT = STACKS_AT + STACKS * STACK_BYTES
SLOTS_AT = GC_STAMPS_AT + GC_STAMPS * GC_STAMP.size
RING_BYTES = SLOTS_AT + SLOTS * SLOT.size

# A new ring is written for long enough that a running recorder finds it with nothing missed.
FIRST_LEASE_NS = 5 * 10**9

NOT_GIVEN = float("nan")
_FIXED_WORK, _PACE_PERIOD_NS = range(100), 3 * 10**6


def _create_memfd() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(MEMFD_NAME, _CLOSE_ON_EXEC_AND_ALLOW_SEALING)
    import ctypes

    return int(
        ctypes.CDLL(None).memfd_create(MEMFD_NAME.encode(), _CLOSE_ON_EXEC_AND_ALLOW_SEALING)
    )


def _open_own_memory() -> list[int]:
    try:
        return [os.open("/proc/self/mem", os.O_RDONLY)]
    except OSError as error:
        raise_if_interrupt(error)
        return []


class Ring:
    def __init__(self) -> None:
        self.fd = _create_memfd()
        try:
            os.ftruncate(self.fd, RING_BYTES)
            fcntl.fcntl(self.fd, ADD_SEALS, SEALS)
            self.memory = mmap.mmap(self.fd, RING_BYTES)
        except BaseException:
            os.close(self.fd)
            raise
        self.header = memoryview(self.memory)[:HEADER_BYTES].cast("q")
        self.sequence = count(1)
        self.pace_ns = self.pace_due_ns = 0
        self.name_ids: dict[str, int] = {}
        self._early_ids: dict[str, int] = {}  # of names whose first span has yet to end
        self.open_spans: dict[Any, tuple[int, int]] = {}  # with their threads' two ids
        self.swept_ns = 0  # when the open spans were last looked through
        self.is_young = True  # no span has gone unwritten yet
        self._name_numbers, self._text_numbers = count(), count(1)
        self.add_name(OVERFLOW_NAME)
        self.header[NO_STACKS] = os.environ.get(STACKS_VARIABLE) == "0"
        self.header[LEASE] = monotonic_ns() + FIRST_LEASE_NS
        self.header[OWNER] = os.getpid()
        if name := os.environ.get(SOCKET_VARIABLE):
            self._hand_to(name)

    def add_name(self, name: str, source: int = BY_HAND) -> int:
        """Returns the number for its first span, with FIRST if none can have come before."""
        if number := self._early_ids.get(name) or self._write_name(name, source):
            self.name_ids[name] = number
        return number | FIRST if number and self.is_young else number

    def announce(self, span: Any, tid: int) -> None:
        """Says that it has begun, so that it is known even if this process is killed."""
        number = self.name_ids.get(span._name) or self._early_ids.get(span._name)
        if number is None:
            number = self._early_ids[span._name] = self._write_name(span._name, span._source)
        size = NOT_GIVEN if span.size is None else span.size
        self.write_event(OPEN | number, span._start_ns, span._start_ns, size, tid)

    def _write_name(self, name: str, source: int) -> int:
        number = next(self._name_numbers)
        if number >= NAMES:
            return 0
        self.memory[SOURCES_AT + number] = source
        self._put(HEADER_BYTES + number * NAME_BYTES, NAME_BYTES, str(name))
        return number

    def add_text(self, text: str) -> int:
        number = next(self._text_numbers)
        if number >= LASTING_TEXTS:
            return 0
        self._put(STACKS_AT + number * STACK_BYTES, STACK_BYTES, text)
        return number

    def _put(self, at: int, room_bytes: int, text: str) -> None:
        data = text.encode(errors="replace")[: room_bytes - 1]
        self.memory[at : at + len(data)] = data

    def gc_stamps(self, generations: Iterator[int]) -> Iterator[object]:
        """Writes a stamp each time it is advanced, with no Python code."""
        places = chain.from_iterable(repeat(range(GC_STAMPS_AT, SLOTS_AT, GC_STAMP.size)))
        now_ns, tid = iter(monotonic_ns, None), iter(get_native_id, None)
        return map(
            GC_STAMP.pack_into, repeat(self.memory), places, count(1), now_ns, tid, generations
        )

    def report_open(self, span: Any, tid: int, *, is_over: bool = False) -> None:
        if (name_id := self.name_ids.get(span._name)) is not None:
            size = span.size if isinstance(span.size, (int, float)) else NOT_GIVEN
            flag = -1 if is_over else 0
            self.write_event(OPEN | name_id, span._start_ns, span._start_ns, size, tid, flag)

    def write_event(
        self,
        kind: int,
        start_ns: int,
        end_ns: int,
        value: float,
        tid: int,
        flag: float = 0,
        pace_ns: int = 0,
    ) -> None:
        if end_ns < self.header[LEASE]:
            n = next(self.sequence)
            at = SLOTS_AT + n % SLOTS * SLOT.size
            SLOT.pack_into(self.memory, at, n, start_ns, end_ns, value, flag, tid, kind, pace_ns, n)
            self.header[HEAD] = n

    def write_details(self, start_ns: int, id: object, *flags: int) -> None:
        data = b"" if id is None else str(id).encode(errors="replace")[:MAX_ID_BYTES]
        pieces = [data[at : at + DETAIL_BYTES] for at in range(0, len(data), DETAIL_BYTES)]
        for part, piece in (*enumerate(pieces), *((flag, b"") for flag in flags)):
            n = next(self.sequence)
            at = SLOTS_AT + n % SLOTS * SLOT.size
            DETAIL_SLOT.pack_into(self.memory, at, n, start_ns, piece, DETAIL, part, n)

    def measure_pace(self, now_ns: int) -> None:
        """Times a fixed piece of work, which tells a slower core from slower code."""
        self.pace_due_ns = now_ns + _PACE_PERIOD_NS
        sum(_FIXED_WORK)  # into the caches
        start_ns = monotonic_ns()
        sum(_FIXED_WORK)
        self.pace_ns = min(monotonic_ns() - start_ns, 0xFFFF)

    def _hand_to(self, name: str) -> None:
        """Passes the ring to `tailcause run`, so that it outlives a short process.

        With it goes the right to read our memory, which Yama gives only to a process's ancestors.
        """
        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
        memory = [] if self.header[NO_STACKS] else _open_own_memory()
        fds = struct.pack(f"{1 + len(memory)}i", self.fd, *memory)
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)
        try:
            link.connect("\0" + name)
            peer = link.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            # Once the recorder is gone, any user can take its socket's name.
            if struct.unpack("iII", peer)[1] == os.geteuid():
                link.sendmsg([b"r"], [rights], _socket.MSG_NOSIGNAL)
        except OSError as error:
            raise_if_interrupt(error)  # the recorder can still find the ring through /proc
        finally:
            link.close()
            for fd in memory:
                os.close(fd)


class Holder:
    """This process's ring, made on first use and again after a fork."""

    def __init__(self) -> None:
        self.ring: Ring | None = None
        self.has_hooks = self._watches_forks = False
        self.fork_note: Any = None
        self.inherited: list[Ring] = []
        self._first_use = allocate_lock()
        os.register_at_fork(after_in_child=self._forget)

    def create(self, connect: Callable[[Ring], None]) -> Ring | None:
        # Never waited for, and one attempt, also where memfds are forbidden.
        try:
            if self._first_use.acquire(blocking=False):
                ring = Ring()
                connect(ring)
                self.ring = ring
        except BaseException as error:
            if is_interrupt(error):
                self._first_use = allocate_lock()
            raise
        return self.ring

    def publish(self, ring: Ring, field_offsets: list[int]) -> None:
        """Tells the recorder where the open spans are."""
        self.fork_note = memoryview(ring.memory)[FORK_AT:]
        if not self._watches_forks:
            self._watches_forks = True
            forks.watch(self)
        for word, value in enumerate([*field_offsets, id(ring.open_spans)], SPAN_FIELDS):
            ring.header[word] = value

    def report_import(self, start_ns: int, end_ns: int) -> None:
        if self.ring:
            self.ring.write_event(IMPORT, start_ns, end_ns, 0, get_native_id())

    def _forget(self) -> None:
        ring, self.ring = self.ring, None
        self.fork_note = bytearray(forks.NOTE.size)
        self._first_use = allocate_lock()
        if ring is None:
            return
        self.inherited.append(ring)  # freeing its mapping would close a descriptor unchecked
        try:
            # The job may have closed the descriptor and used its number for something else.
            if MEMFD_NAME in os.readlink(f"/proc/self/fd/{ring.fd}"):
                os.close(ring.fd)
        except OSError as error:
            raise_if_interrupt(error)


holder = Holder()
