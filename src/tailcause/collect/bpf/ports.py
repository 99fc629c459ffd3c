"""The ports that targets listen on, and the connections that a closed one refused."""

import struct
from collections.abc import Iterator

import numpy as np

from tailcause.collect import procfs
from tailcause.collect.bpf.maps import Map
from tailcause.collect.procfs import listeners
from tailcause.collect.procfs.targets import Targets
from tailcause.model.tables import SECOND

_KEY = np.dtype("u8")
_LISTENER = np.dtype([("pid", "u4"), ("is_closed", "u4"), ("refused", "u4")])
_RESTART_NS = 60 * SECOND  # a port is its dead owner's for this long


class Ports:
    def __init__(self, known: Map, targets: Targets) -> None:
        self._known, self._targets = known, targets
        self._searched_pids: set[int] = set()
        self._last: dict[int, tuple[int, int]] = {}  # each one's count, and when its owner lived

    def __bool__(self) -> bool:
        return bool(self._last)

    def refusals(self, now_ns: int) -> Iterator[tuple[int, int, int]]:
        """Each port, its owner, and how many it has refused since the last call."""
        self._search()
        keys, found = self._known.items(_KEY, _LISTENER)
        last, self._last = self._last, {}
        for key, (pid, is_closed, count) in zip(keys.tolist(), found.tolist(), strict=True):
            before, lived_ns = last.get(key, (0, now_ns))
            lived_ns = now_ns if pid in self._targets.pids else lived_ns
            self._last[key] = count, lived_ns
            if is_closed and count > before and now_ns - lived_ns < _RESTART_NS:
                yield key & 0xFFFF, pid, count - before

    def _search(self) -> None:
        """For those from before a process was watched. The probes see later ones themselves."""
        for pid in sorted(self._targets.pids - self._searched_pids, reverse=True):
            if (stat := procfs.stat(pid)) and stat.parent_pid not in self._searched_pids:
                for namespace, port in listeners.find([pid]):
                    key = struct.pack("Q", namespace << 16 | port)
                    self._known.put(key, np.array([(pid, 0, 0)], _LISTENER))
        self._searched_pids = set(self._targets.pids)
