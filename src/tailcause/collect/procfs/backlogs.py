"""Whether a listener beside a target has lately had to turn connections away."""

import os
from contextlib import suppress

from tailcause.collect import procfs
from tailcause.collect.procfs import listeners
from tailcause.collect.procfs.targets import Targets
from tailcause.model.tables import SECOND

_PERIOD_NS = 10 * SECOND


def _overflows(pid: int) -> int:
    """The kernel counts them for a whole network namespace."""
    names, values = [*procfs.read(f"/proc/{pid}/net/netstat").splitlines(), "", ""][:2]
    return int(dict(zip(names.split(), values.split(), strict=False)).get("ListenOverflows", 0))


def _namespace(pid: int) -> int:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/net").st_ino
    return 0


class Backlogs:
    def __init__(self, targets: Targets) -> None:
        self._targets, self._due_ns = targets, 0
        # By namespace, the last two counts: a resend comes seconds after the overflow.
        self._counts: dict[int, list[int]] = {}

    def poll(self, now_ns: int) -> None:
        if now_ns >= self._due_ns and self._targets.pids:
            self._due_ns = now_ns + _PERIOD_NS
            members = {_namespace(pid): pid for pid in self._targets.pids}
            self._counts = {
                namespace: [*self._counts.get(namespace, [])[-1:], _overflows(pid)]
                for namespace, pid in members.items()
            }

    def overflowed(self, pid: int, port: int) -> bool:
        before = self._counts.get(_namespace(pid))
        return bool(before and _overflows(pid) > before[0] and port in listeners.ports_beside(pid))
