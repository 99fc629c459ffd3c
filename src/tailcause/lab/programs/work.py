"""The kinds of work that the workloads are made of."""

import ctypes
import gc
import mmap
import os
import random
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module

# Relative, as the `unedited` programs run where tailcause is not installed.
from .common import PEER_PORT, Knob, open_knobs, take

DATASET_BYTES = 64 << 20
BLOCK_BYTES = 64 << 10
REQUEST = struct.Struct("!II")  # the bytes that follow, and the bytes wanted back
_LOOPS_PER_MS = 70_000


def compute(ms: float) -> None:
    """A fixed amount of work, not of time, so that the machine's own noise shows."""
    for _ in range(int(ms * 10)):
        sum(range(_LOOPS_PER_MS // 10))


_shared = threading.Lock()
_heap: list[object] = []


def decode(ms: float) -> None:
    compute(ms)


def _keep_gil(ms: float) -> None:
    ctypes.PyDLL(None).usleep(int(ms * 1000))  # a C call that does not let go of it
    compute(1)


def grow_up(scratch: str) -> None:
    """Gives the process what long-running ones have: a large heap, and a background thread."""

    def background(knobs: "memoryview[float]") -> None:
        while True:
            if ms := knobs[Knob.LOCK_MS]:
                with _shared:
                    time.sleep(ms / 1000)
                time.sleep(0.002)
            elif ms := knobs[Knob.GIL_MS]:
                _keep_gil(ms)
            else:
                time.sleep(0.05)

    _heap.extend([number] for number in range(400_000))
    threading.Thread(target=background, args=[open_knobs(scratch)], daemon=True).start()


def receive(link: socket.socket, count: int) -> bytes:
    data = link.recv(count, socket.MSG_WAITALL) if count else b""
    if len(data) < count:
        raise ConnectionError
    return data


def connect(address: str, port: int) -> socket.socket:
    link = socket.create_connection((address, port))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def open_uncached(path: str, flags: int) -> int:
    try:
        return os.open(path, flags | os.O_DIRECT, 0o600)
    except OSError:  # not every file system has it
        return os.open(path, flags, 0o600)


class Work:
    """One thread's files and connection. `folder` is on disk, and `scratch` in memory."""

    def __init__(self, folder: str, scratch: str, peer: str | None = None) -> None:
        self.knobs = open_knobs(scratch)
        self._folder = folder
        self._uncached = open_uncached(f"{folder}/uncached", os.O_RDONLY)
        self._cached = os.open(f"{folder}/cached", os.O_RDONLY)
        os.posix_fadvise(self._cached, 0, 0, os.POSIX_FADV_RANDOM)
        self._buffer = mmap.mmap(-1, BLOCK_BYTES)
        self._link = connect(peer, PEER_PORT) if peer else None
        self._random = random.Random(threading.get_native_id())

    def warm_cache(self) -> None:
        """Reads the dataset anew, so that its pages are charged to this cgroup."""
        os.posix_fadvise(self._cached, 0, 0, os.POSIX_FADV_DONTNEED)
        for offset in range(0, DATASET_BYTES, 1 << 20):
            os.pread(self._cached, 1 << 20, offset)

    def read(self, uncached_blocks: int, cached_blocks: int) -> None:
        for fd in [self._uncached] * uncached_blocks + [self._cached] * cached_blocks:
            block = self._random.randrange(DATASET_BYTES // BLOCK_BYTES)
            os.preadv(fd, [self._buffer], block * BLOCK_BYTES)

    def exchange(self, send_bytes: int, reply_bytes: int) -> None:
        if self._link:
            self._link.sendall(REQUEST.pack(send_bytes, reply_bytes) + bytes(send_bytes))
            receive(self._link, reply_bytes)

    def obey_knobs(self) -> None:
        """Each fault has a function of its own, which is its true site."""
        _work_more(self.knobs[Knob.EXTRA_WORK_MS])
        if self._random.random() < self.knobs[Knob.GC_SHARE]:
            _collect()
        _take_lock()
        if functions := take(self.knobs, Knob.COMPILE_FUNCTIONS):
            _compile(int(functions))
        if delay_ms := self.knobs[Knob.EXTRA_SLEEP_MS]:
            _sleep_more(delay_ms)
        if megabytes := take(self.knobs, Knob.CHECKPOINT_MB):
            _save(f"{self._folder}/checkpoint", int(megabytes))


def _work_more(ms: float) -> None:
    compute(ms)


def _collect() -> None:
    gc.collect()


def _take_lock() -> None:
    with _shared:
        pass


def _compile(functions: int) -> None:
    source = "".join(
        f"int f{n}(int x) {{ int y = 0; while (x--) y += x * x % {n + 2}; return y; }}"
        for n in range(functions)
    )
    subprocess.run(
        ["cc", "-O2", "-xc", "-S", "-o", os.devnull, "-"], input=source.encode(), check=True
    )


def _sleep_more(ms: float) -> None:
    time.sleep(ms / 1000)


def _save(path: str, megabytes: int) -> None:
    with open(path, "wb") as file:
        for _ in range(megabytes):
            file.write(bytes(1 << 20))
            file.flush()
            os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Log:
    """The latencies as the workload saw them, in a file in memory. It names no thread."""

    def __init__(self, scratch: str, *, with_spans: bool = True) -> None:
        self._fd = os.open(f"{scratch}/latency.csv", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._span = import_module("tailcause").span if with_spans else None
        if not os.fstat(self._fd).st_size:
            os.write(self._fd, b"start,end,name,size\n")

    @contextmanager
    def timed(
        self, name: str, size: float | None = None, queued_s: float | None = None
    ) -> Iterator[None]:
        start = time.time() - (queued_s or 0)
        with self._span(name, size=size, queued_s=queued_s) if self._span else nullcontext():
            yield
        self.add(name, start, size)

    def add(self, name: str, start: float, size: float | None = None, end: float = 0) -> float:
        """Logs what ended at `end`, or just now, and returns that time."""
        end = end or time.time()
        os.write(self._fd, f"{start:.6f},{end:.6f},{name},{size or ''}\n".encode())
        return end
