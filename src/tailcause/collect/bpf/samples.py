"""Reads the probes' samples, and gives them the names of their calls, objects and functions."""

import re
import socket
import struct
from typing import Any, NamedTuple

import numpy as np

from tailcause.collect import syscalls
from tailcause.collect.bpf import layout, parts
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.layout import Form
from tailcause.collect.bpf.maps import RingBuffer
from tailcause.collect.bpf.probes import Probes
from tailcause.collect.bpf.programs import Link
from tailcause.collect.native import Native
from tailcause.collect.procfs import locks
from tailcause.collect.procfs.backlogs import Backlogs
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.collect.slow_processes import SlowProcesses
from tailcause.model.rows import convert
from tailcause.model.sites import NAME, Doing
from tailcause.model.tables import MS, SAMPLES, SECOND, Table

_MAX_OBJECTS, _MAX_ADDRESSES_A_POLL = 32_768, 1000
_NOTABLE_NS = 100 * MS
_BUSY_ROWS = 7000
# Failed calls are looked for so long at a time, and beyond a few turns a tenth of the time.
_FAILURES_FOR_NS, _FAILURES_TURNS, _FAILURES_EVERY_NS = 2 * SECOND, 4, 20 * SECOND
_MAX_RETRYING = 256
# They only put the thread to sleep, and their caller says what for.
_GENERIC = re.compile(r"0x|_*(io_)?schedule|_*(out_of_line_)?wait_(on_bit|for_comp)|bit_wait")


class _Object(NamedTuple):
    text: str
    port: int = 0
    inode: int = 0


def _decode(record: Any) -> _Object:
    raw, port = record["text"].tobytes()[: record["size"]], int(record["port"])
    form, names = Form(record["form"]), raw.decode(errors="replace").split("\0")[:-1]
    if form == Form.OWN_PORT:
        return _Object(f"port {port}")
    if form == Form.ADDRESS:
        is_v4 = record["family"] == socket.AF_INET
        host = socket.inet_ntop(int(record["family"]), raw[:4] if is_v4 else raw)
        host = host.removeprefix("::ffff:")
        return _Object(f"[{host}]:{port}" if ":" in host else f"{host}:{port}", port)
    if form == Form.FUNCTIONS:
        functions = "".join(names).split()
        return _Object(next((name for name in functions if not _GENERIC.match(name)), ""))
    text = "/".join(reversed(names))
    if form == Form.LEVELS:
        text = f"/{text}"
    elif form == Form.CUT_LEVELS and len(names) > 1:
        text = f".../{text}"
    elif form == Form.CUT_TEXT:
        text = f"{text}..."
    return _Object(text, inode=int(record["inode"]))


class Samples:
    period_ns = 250 * MS

    def __init__(
        self, sink: Sink, targets: Targets, probes: Probes, slow_processes: SlowProcesses
    ) -> None:
        self._sink, self._probes, self._slow_processes = sink, probes, slow_processes
        find = probes.loaded.object.map
        self._ring = RingBuffer(find("sample_ring"), layout.SAMPLE)
        self._object_ring = RingBuffer(find("object_ring"), layout.OBJECT)
        self._lockers = find("lockers")
        self._objects: dict[int, _Object] = {}
        self._native, self._backlogs = Native(), Backlogs(targets)
        self._failures: Link | None = None
        self._failures_until_ns = self._spent_until_ns = 0
        self._retrying: list[tuple[int, int]] = []
        self.is_busy = False

    def poll(self, now_ns: int) -> None:
        found = self._ring.drain()  # before the names, which are sent first
        for record in self._object_ring.drain():
            self._objects.pop(int(record["key"]), None)
            self._objects[int(record["key"])] = _decode(record)
            if len(self._objects) > _MAX_OBJECTS:
                del self._objects[next(iter(self._objects))]
        for pid in self._probes.take_renamed():
            self._native.forget(pid)
        self.is_busy = len(found) > _BUSY_ROWS or self._failures is not None
        found = self._probes.outsiders.awaited(found, now_ns - self._probes.clock_offset_ns)
        if len(found):
            # In this order, and without their nanoseconds, they take half the room on disk.
            rows = self._named(found).take(np.argsort(found["tid"], kind="stable"))
            for column in ("start_ns", "end_ns", "dur_ns"):
                rows[column] &= -1024
            self._probes.add("samples", rows)
        self._backlogs.poll(now_ns)
        again = found[["pid", "tid"]][found["doing"] == Doing.SLEEPING_AGAIN]
        self._retrying = list(set(again.tolist()))[:_MAX_RETRYING]
        self.look_for_failures(now_ns)

    def _named(self, found: Table) -> Table:
        labels, doing = self._sink.site_labels, found["doing"]
        rows = convert(found, SAMPLES, call=0, object=0)
        calls, at = np.unique(found["call"], return_inverse=True)
        rows["call"] = np.array([labels.number(NAME, syscalls.name(n)) for n in calls.tolist()])[at]
        is_code = (doing == Doing.USER_CODE) | (doing == Doing.SPINNING)
        keys = found["object"] * ~is_code
        notable = set(
            keys[(found["dur_ns"] >= _NOTABLE_NS) | (doing >= Doing.ON_FILE_LOCK)].tolist()
        )
        keys, at = np.unique(keys, return_inverse=True)
        numbers = [labels.object(self._of(k).text, is_notable=k in notable) for k in keys.tolist()]
        rows["object"] = np.array(numbers)[at]
        keys, at = np.unique(found["functions"], return_inverse=True)
        rows["function"] = np.array([labels.number(NAME, self._of(k).text) for k in keys.tolist()])[
            at
        ]
        self._name_code(found, rows, np.flatnonzero(is_code & (found["object"] > 0)))
        if (doing >= Doing.ON_FILE_LOCK).any():
            self._add_what_proc_knows(found, rows)
        return rows

    def _of(self, key: int) -> _Object:
        return self._objects.get(key) or _Object("")

    def _name_code(self, found: Table, rows: Table, chosen: Table) -> None:
        """Of very many, a share is named, and the rest still count as time on the CPU."""
        chosen, labels = chosen[:: len(chosen) // _MAX_ADDRESSES_A_POLL + 1], self._sink.site_labels
        places = list(zip(*(found[x][chosen].tolist() for x in ("pid", "object")), strict=True))
        numbers = {
            place: [labels.number(NAME, text) for text in self._native.name(*place)]
            for place in set(places)
        }
        if places:
            rows["library"][chosen], rows["function"][chosen] = np.transpose(
                [numbers[place] for place in places]
            )

    def _add_what_proc_knows(self, found: Table, rows: Table) -> None:
        is_earlier = (found["doing"] == Doing.ON_FILE_LOCK) & (found["who"] >= layout.TAKEN_EARLIER)
        for key, who in set(found[["object", "who"]][is_earlier].tolist()):
            holder = self._earlier_holder(self._of(key).inode, who - layout.TAKEN_EARLIER)
            rows["who"][(found["object"] == key) & (found["who"] == who)] = holder
        is_resent = (found["doing"] == Doing.SYN_RESENT) | (found["doing"] == Doing.DATA_RESENT)
        for pid, key in set(found[["pid", "object"]][is_resent].tolist()):
            if self._backlogs.overflowed(pid, self._of(key).port):
                rows["doing"][is_resent & (found["object"] == key)] = Doing.BACKLOG_FULL

    def _earlier_holder(self, inode: int, host_pid: int) -> int:
        """It took the lock before the probes were there. They saw it since, or it holds on."""
        key = struct.pack("Q", (inode << 32 | host_pid) % 2**64)
        if (seen := self._lockers.get(key, layout.LOCKER)) is not None:
            return int(seen["tid"][0])
        return locks.holder(self._sink, inode)

    def look_for_failures(self, now_ns: int) -> None:
        """To learn what a slow job polls between its sleeps."""
        if self._failures and now_ns > self._failures_until_ns:
            self._failures.close()
            self._failures = None
        program = self._probes.loaded.object.programs[parts.ON_DEMAND]
        is_spent = self._spent_until_ns > now_ns + (_FAILURES_TURNS - 1) * _FAILURES_EVERY_NS
        if self._failures or is_spent or not program.is_loaded:
            return
        if any(self._slow_processes.may_be_slow(*thread, now_ns) for thread in self._retrying):
            self._failures_until_ns = now_ns + _FAILURES_FOR_NS
            self._spent_until_ns = max(self._spent_until_ns, now_ns) + _FAILURES_EVERY_NS
            try:
                self._failures = program.attach()
            except BpfError as error:
                self._probes.loaded.give_up(parts.POLLS, error)

    def close(self) -> None:
        if self._failures:
            self._failures.close()
        self._native.close()
        del self._ring, self._object_ring
