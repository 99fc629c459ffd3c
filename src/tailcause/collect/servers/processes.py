"""Finds the process on this host behind a connection. Where that is not certain, it gives 0."""

import ipaddress
import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tailcause.collect import procfs
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.tables import SECOND

Address = tuple[str, int]

_LISTEN, _MAX_SEARCH_NS, _MAX_ADOPTED = "0A", 2 * SECOND, 64
# They hold a socket for a server that is somewhere else.
_FORWARDERS = (
    *("docker-proxy", "rootless", "slirp4netns", "pasta", "conmon", "containerd", "systemd"),
    *("ssh", "socat", "kubectl", "nginx", "envoy", "haproxy", "traefik", "linkerd", "ztunnel"),
)


class Servers:
    """Ties servers to the targets. With `adopts`, one that is not a target becomes one."""

    def __init__(self, targets: Targets, *, adopts: bool = False) -> None:
        self._targets, self._adopts = targets, adopts
        self._are_named = bool(targets.pids) or targets.has_cgroups or not adopts
        # A recording is one job, but `watch` needs a process to tell whose the spans are.
        self.by_default = min(targets.pids) if adopts and len(targets.pids) == 1 else 0
        self._adopted_ns: dict[int, int] = {}

    def watch(self, pid: int, sink: Sink) -> int:
        """Returns since when its threads have been timed, or 0. For the collector's thread."""
        if self._adopts and not pid:
            sink.unobserved(
                "server's process",
                "it is behind a proxy or a collector, on another host, or owned by another user, "
                "so its threads are not timed; reach it directly, or give it as the only --pid",
            )
        if self._adopts and pid and pid not in self._targets.pids and procfs.is_alive(pid):
            self._adopted_ns = {p: ns for p, ns in self._adopted_ns.items() if procfs.is_alive(p)}
            if len(self._adopted_ns) < _MAX_ADOPTED and pid != os.getpid():
                self._adopted_ns[pid] = time.monotonic_ns()
                self._targets.add(pid)
        return self._adopted_ns.get(pid, 0)

    def named(self, inner_pid: int) -> int:
        """The one target that has this pid in its own namespace, if the user chose the targets."""
        pids = list(self._targets.pids) if inner_pid and self._are_named else []
        found = [pid for pid in pids if procfs.inner_id(pid, pid) == inner_pid]
        return found[0] if len(found) == 1 else 0

    def connected(self, far: Address, near_port: int) -> set[int]:
        """The processes that hold the far end of one of our connections."""
        return self._holders(far, near_port, wants_listener=False)

    def listening(self, address: Address) -> int:
        """A connection that sends nothing shows which network namespace the address leads to."""
        with suppress(OSError), socket.create_connection(address, 1) as probe:
            far, near_port = probe.getpeername()[:2], probe.getsockname()[1]
            return eldest(self._holders(far, near_port, wants_listener=True))
        return 0

    def _holders(self, far: Address, near_port: int, *, wants_listener: bool) -> set[int]:
        until_ns, ends = time.monotonic_ns() + _MAX_SEARCH_NS, _spellings(*far)
        for pids in _by_network(only_ours=_parsed(far[0]).is_loopback):
            rows = list(_sockets(pids[0], far[1]))
            found = [row for row in rows if row[1] in ends and row[2].endswith(f":{near_port:04X}")]
            if found and wants_listener:
                listeners = [row for row in rows if row[3] == _LISTEN]
                found = [row for row in listeners if row[1] in ends] or [
                    row for row in listeners if not row[1].partition(":")[0].strip("0")
                ]
            if found:
                links = {f"socket:[{row[9]}]" for row in found}
                targets = self._targets.pids.intersection(pids)
                return _holding(links, targets, until_ns) or _holding(links, pids, until_ns)
            if time.monotonic_ns() > until_ns:
                break
        return set()


def eldest(holders: set[int]) -> int:
    """The server among the holders of a socket: its workers inherit it."""
    stats = {pid: stat for pid in holders if (stat := procfs.stat(pid))}
    stats = {pid: stat for pid, stat in stats.items() if not stat.comm.startswith(_FORWARDERS)}
    found = [pid for pid, stat in stats.items() if stat.parent_pid not in stats]
    return found[0] if len(found) == 1 else 0


def _parsed(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def _spellings(host: str, port: int) -> set[str]:
    """An address as /proc/net/tcp and tcp6 print it: in words of the host's byte order."""
    packed = _parsed(host).packed
    forms = [packed, bytes(10) + b"\xff\xff" + packed] if len(packed) == 4 else [packed]
    return {
        "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", form)) + f":{port:04X}"
        for form in forms
    }


def _by_network(*, only_ours: bool) -> list[list[int]]:
    """The processes that we may look into, by network namespace. Ours comes first."""
    found: dict[str, list[int]] = {}
    for pid in (os.getpid(), *procfs.numbered_entries("/proc")):
        with suppress(OSError):
            found.setdefault(os.readlink(f"/proc/{pid}/ns/net"), []).append(pid)
    return list(found.values())[: 1 if only_ours else None]


def _sockets(pid: int, port: int) -> Iterator[list[str]]:
    """The rows for a local port in that process's network namespace."""
    suffix = f":{port:04X}"
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/{pid}/net/{table}") as lines:
            rows = (line.split() for line in lines if suffix in line)
            yield from (row for row in rows if len(row) > 9 and row[1].endswith(suffix))


def _holding(links: set[str], pids: Iterable[int], until_ns: int) -> set[int]:
    found = set()
    for pid in pids:
        for _, link in procfs.open_files(pid):
            if time.monotonic_ns() > until_ns:
                return set()
            if link in links:
                found.add(pid)
                break
    return found
