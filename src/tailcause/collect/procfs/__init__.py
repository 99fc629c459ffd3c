"""Parsers for /proc. A file that is missing or forbidden gives None or nothing, not an error."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC, _PF_KTHREAD = 0x40, 0x200000
_READ_BYTES, _MOST_BYTES, _MOST_ENTRIES = 1 << 16, 8 << 20, 1 << 16


def read(path: str) -> str:
    """Of a file that a job has made huge, such as its mappings or mounts, the first lines."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return ""
    try:
        data = bytearray()
        while part := os.read(fd, _READ_BYTES):
            data += part
            if len(data) >= _MOST_BYTES:
                del data[data.rfind(b"\n") + 1 :]
                break
        return data.decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(fd)


def entries(path: str) -> list[str]:
    """The first of them. This one raises."""
    with os.scandir(path) as found:
        return [entry.name for entry in islice(found, _MOST_ENTRIES)]


def numbered_entries(path: str) -> list[int]:
    try:
        return [int(name) for name in entries(path) if name.isdigit()]
    except OSError:
        return []


def open_files(pid: int, most: int = _MOST_ENTRIES) -> Iterator[tuple[str, str]]:
    """Its lowest descriptors, each as its path in /proc and what that leads to."""
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as found:
        for entry in islice(found, most):
            with suppress(OSError):
                yield entry.path, os.readlink(entry)


def threads(pid: int) -> list[int]:
    return numbered_entries(f"/proc/{pid}/task")


def field(text: str, key: str) -> str | None:
    """The rest of the line that starts with `key`."""
    at = ("\n" + text).find("\n" + key)
    return None if at < 0 else text[at + len(key) :].partition("\n")[0].strip()


def number(text: str, key: str) -> int | None:
    value = field(text, key)
    return int(value.split()[0]) if value else None


@dataclass(frozen=True)
class Stat:
    comm: str
    state: str
    parent_pid: int
    is_kernel: bool
    is_fork: bool  # it has not called exec
    cpu_ns: int
    cpu: int
    reaped_faults: int  # grows when a child is reaped
    since_boot_ns: int  # when it started, on CLOCK_BOOTTIME

    @property
    def has_exited(self) -> bool:
        return self.state in "ZX"


def parse_stat(text: str) -> Stat | None:
    head, _, tail = text.rpartition(") ")  # the name may hold spaces and parentheses
    values = tail.split()
    if len(values) < 37:
        return None
    return Stat(
        comm=head.partition("(")[2],
        state=values[0],
        parent_pid=int(values[1]),
        is_kernel=bool(int(values[6]) & _PF_KTHREAD),
        is_fork=bool(int(values[6]) & _PF_FORKNOEXEC),
        cpu_ns=(int(values[11]) + int(values[12])) * TICK_NS,
        cpu=int(values[36]),
        reaped_faults=int(values[8]),
        since_boot_ns=int(values[19]) * TICK_NS,
    )


def stat(pid: int, tid: int | None = None) -> Stat | None:
    return parse_stat(read(f"/proc/{pid}/stat" if tid is None else f"/proc/{pid}/task/{tid}/stat"))


def is_alive(pid: int) -> bool:
    found = stat(pid)
    # A main thread that has exited is a zombie while the other threads go on.
    return found is not None and (not found.has_exited or len(threads(pid)) > 1)


def children(pid: int) -> list[int]:
    """Those of its main thread."""
    return list(map(int, read(f"/proc/{pid}/task/{pid}/children").split()))


def inner_id(pid: int, tid: int) -> int:
    """A thread's id in its own PID namespace."""
    ids = field(read(f"/proc/{pid}/task/{tid}/status"), "NSpid:")
    return int(ids.split()[-1]) if ids else tid


def monotonic_offset_ns(pid: int) -> int:
    """How far a process's monotonic clock is ahead of the kernel's, in a time namespace."""
    offset = field(read(f"/proc/{pid}/timens_offsets"), "monotonic")
    seconds, nanoseconds = offset.split() if offset else ("0", "0")
    return int(seconds) * 10**9 + int(nanoseconds)


def device_number(text: str) -> int:
    """Turns "major:minor" into the kernel's own encoding."""
    major, minor = text.split(":")
    return int(major) << 20 | int(minor)


@dataclass(frozen=True)
class Mount:
    device: int
    root: str
    point: str
    type: str
    options: tuple[str, ...]


def parse_mounts(text: str) -> list[Mount]:
    mounts = []
    for line in text.splitlines():
        left, _, right = (part.split(" ") for part in line.partition(" - "))
        if len(left) >= 5 and len(right) >= 3:
            root, point = _unescape(left[3]), _unescape(left[4])
            options = tuple(right[2].split(","))
            mounts.append(Mount(device_number(left[2]), root, point, right[0], options))
    return mounts


def mounts(pid: int) -> list[Mount]:
    return parse_mounts(read(f"/proc/{pid}/mountinfo"))


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
