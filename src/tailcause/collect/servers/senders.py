"""Tells which process an OTLP export is about. It may have come through a collector."""

import re
import threading
import time
from dataclasses import dataclass

from tailcause.collect import procfs
from tailcause.collect.servers.processes import Address, Servers, eldest
from tailcause.model.tables import SECOND

# An SDK exports its own process's spans. Python's older ones keep gRPC's user agent.
_SDK = re.compile(r"otel.otlp.exporter|grpc-python", re.IGNORECASE)
_KEPT_NS, _MAX_KEPT = 60 * SECOND, 1024
_MAX_SEARCH_SHARE, _SAVED_NS = 0.01, 100 * SECOND  # of the time; how much of it may be saved up


@dataclass(frozen=True)
class Sender:
    address: Address
    our_port: int
    user_agent: str


class Senders:
    """A search of /proc is dear, so it is done once for a connection, and within a budget."""

    def __init__(self, servers: Servers) -> None:
        self._servers, self._lock = servers, threading.Lock()
        self._by_connection: dict[tuple[Sender, int], tuple[int, int]] = {}  # pid, last used
        self._by_resource: dict[tuple[str, int], set[int]] = {}
        self._next_search_ns = -_SAVED_NS

    def pid(self, sender: Sender, resource: bytes, claimed_pid: int) -> int:
        """`claimed_pid` is in the PID namespace of whoever made the spans, on whatever host."""
        with self._lock:
            now_ns, key = time.monotonic_ns(), (sender, claimed_pid)
            if max(len(self._by_connection), len(self._by_resource)) >= _MAX_KEPT:
                self._by_connection, self._by_resource = {}, {}
            alike = self._by_resource.setdefault((sender.address[0], hash(resource)), set())
            pid, used_ns = self._by_connection.get(key, (0, -_KEPT_NS))
            if now_ns - used_ns >= _KEPT_NS:
                if now_ns < self._next_search_ns:  # it connects anew for each export
                    alike -= {pid for pid in alike if not procfs.is_alive(pid)}
                    return min(alike) if len(alike) == 1 else self._otherwise(claimed_pid)
                pid = self._search(sender, claimed_pid)
                earned_ns = int((time.monotonic_ns() - now_ns) / _MAX_SEARCH_SHARE)
                self._next_search_ns = max(self._next_search_ns, now_ns - _SAVED_NS) + earned_ns
                alike.update([pid] if pid else ())
            self._by_connection[key] = pid, now_ns
            return pid or self._otherwise(claimed_pid)

    def _search(self, sender: Sender, claimed_pid: int) -> int:
        if not _SDK.search(sender.user_agent):
            return 0
        holders = self._servers.connected(sender.address, sender.our_port)
        # In a container, a proxy and a server may each be process 1.
        return eldest({p for p in holders if procfs.inner_id(p, p) == claimed_pid} or holders)

    def _otherwise(self, claimed_pid: int) -> int:
        return self._servers.named(claimed_pid) or self._servers.by_default
