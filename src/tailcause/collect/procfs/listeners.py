"""Finds the TCP ports that the targets listen on."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from tailcause.collect import procfs
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.coverage import Topic
from tailcause.model.tables import MS, SECOND

_LISTEN = "0A"
_MOST_DESCRIPTORS = 512  # of a process, lowest first: a server listens before it accepts
_FIRST_WAIT_NS, _LONGEST_WAIT_NS = 500 * MS, 60 * SECOND
_MOST_PORTS_NAMED = 4


class Listener(NamedTuple):
    namespace: int
    port: int


def find(pids: Iterable[int]) -> set[Listener]:
    members: dict[int, int] = {}
    held: set[str] = set()
    for pid in pids:
        files = procfs.open_files(pid, _MOST_DESCRIPTORS)
        if sockets := {link for _, link in files if link.startswith("socket:")}:
            with suppress(OSError):
                members[os.stat(f"/proc/{pid}/ns/net").st_ino] = pid
                held |= sockets
    return {
        Listener(namespace, _port(row))
        for namespace, pid in members.items()
        for row in _listening(pid)
        if f"socket:[{row[9]}]" in held
    }


def ports_beside(pid: int) -> set[int]:
    """Anyone's, in that process's network namespace."""
    return set(map(_port, _listening(pid)))


def _port(row: list[str]) -> int:
    return int(row[1].rpartition(":")[2], 16)


def _listening(pid: int) -> Iterator[list[str]]:
    """The kernel lists listeners first, and the rest may be very long."""
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{table}") as lines:
            yield from takewhile(
                lambda row: row[3] == _LISTEN, map(str.split, islice(lines, 1, None))
            )


def named(ports: Iterable[int]) -> str:
    """Such as "port 80" or "ports 80, 443"."""
    ordered = sorted(set(ports))
    listed = ", ".join(map(str, ordered[:_MOST_PORTS_NAMED]))
    more = " and more" if len(ordered) > _MOST_PORTS_NAMED else ""
    return f"ports {listed}{more}" if len(ordered) > 1 else f"port {listed}"


class Untimed:
    """Stands in for the socket probes: it says so if a target listens, looking ever more rarely."""

    period_ns = _FIRST_WAIT_NS
    is_filling = has_listeners = False
    is_busy = False

    def __init__(self, sink: Sink, targets: Targets, reason: str, next_step: str) -> None:
        self._sink, self._targets = sink, targets
        self._reason, self._next_step = reason, next_step
        self._due_ns, self._wait_ns = 0, _FIRST_WAIT_NS

    def poll(self, now_ns: int) -> None:
        if now_ns >= self._due_ns:
            self._due_ns = now_ns + self._wait_ns
            self._wait_ns = min(2 * self._wait_ns, _LONGEST_WAIT_NS)
            self._look()

    def _look(self) -> None:
        if Topic.SOCKETS not in self._sink.blind_spots and (found := find(self._targets.pids)):
            self._sink.unobserved(
                Topic.SOCKETS.value,
                f"the job listens on {named(listener.port for listener in found)}, but "
                f"{self._reason}; if it serves HTTP there, {self._next_step}, or add a client's "
                "log: `tailcause diagnose REC LOG`",
            )

    def close(self) -> None:
        self._look()
