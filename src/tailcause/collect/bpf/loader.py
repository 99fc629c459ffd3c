"""Loads the probes that this kernel accepts. One that fails costs only what it measures."""

import errno
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tailcause.collect import procfs
from tailcause.collect.bpf import btf, layout
from tailcause.collect.bpf.compiled import Compiled
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.parts import (
    GPU,
    ON_DEMAND,
    OPTIONAL,
    PARTS,
    REQUESTS,
    STAND_INS,
    WAITS,
    Part,
)
from tailcause.collect.bpf.programs import Builder, Link, Object, unlimited_locked_memory
from tailcause.collect.host_pids import HOST_PID_NAMESPACE
from tailcause.model.rows import table
from tailcause.model.tables import Level

_OBJECT = Path(__file__).with_name("probes.bpf.o")
_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 21, 38, 39
_WANTED = ".data.wanted"
_ALWAYS_READ = (_WANTED, "threads", "usage", "cpus", "host", "ledger_ring", "name_ring")
_NEWEST_HELPER = "BPF_FUNC_task_pt_regs"  # from Linux 5.15, and asked for as vendors backport

SOCKETS = REQUESTS.topic


def _with_stand_ins(*names: str) -> Iterator[str]:
    for name in names:
        yield from filter(None, (name, STAND_INS.get(name)))


GROUPS = {
    topic: tuple(x for one in PARTS if one.topic == topic for x in _with_stand_ins(*one.programs))
    for topic in (part.topic for part in PARTS)
}
_FOR_DETAIL = ("on_transmit", "on_receive", "on_enqueue")
_FOR_SOCKETS = {*GROUPS[SOCKETS], "on_send", "on_dropped"} - {"on_tcp_state"}


class Loaded:
    def __init__(self, loaded: Object) -> None:
        self.object = loaded
        self.missing: dict[Part, BpfError] = {}
        self._links: dict[str, Link | None] = {}  # of every program in use, in that order
        self._part_of: dict[str, Part] = {}

    def has(self, part: Part) -> bool:
        return part not in self.missing

    @property
    def failures(self) -> dict[str, str]:
        """Why each topic lacks some of its probes."""
        return {part.topic: str(error) for part, error in reversed(self.missing.items())}

    def unmeasured(self, topic: str) -> str:
        return ", ".join(part.measures for part in self.missing if part.topic == topic)

    def add(self, part: Part, builder: Builder) -> None:
        try:
            for name in part.programs if self.has(part) else ():
                self._start_one_of(list(_with_stand_ins(name)), part, builder)
        except BpfError as error:
            self.give_up(part, error)

    def _start_one_of(self, names: list[str], part: Part, builder: Builder) -> None:
        present = list(filter(builder.has_event, names))
        for name in present:
            program = self.object.programs[name]
            try:
                builder.load(name)
                if program.event and name != ON_DEMAND:
                    self._links[name] = program.attach()
                self._part_of[name] = part
                return
            except BpfError:
                program.close()
                if name == present[-1]:
                    raise
        if not names[0].startswith(OPTIONAL):
            raise BpfError(f"the kernel has no {self.object.programs[names[0]].event} tracepoint")

    def give_up(self, part: Part, error: BpfError) -> None:
        """Takes it out of the kernel, with the parts that need it."""
        if not self.has(part):
            return
        # A copy, as its traceback would keep the kernel's BTF in memory.
        self.missing[part] = BpfError(str(error), error.number, error.log)
        for name in reversed([name for name, its in self._part_of.items() if its == part]):
            if link := self._links.pop(name, None):
                link.close()
            self.object.programs[name].close()
        for other in PARTS:
            if other.needs == part:
                self.give_up(other, error)

    def want(self, level: Level, *, times_sockets: bool) -> None:
        """Detaches the programs that then serve nothing: even one that returns at once costs.

        The disks' probes stay, as what clogs a disk was written and sent before it is felt.
        """
        idle = set(_FOR_DETAIL if level < Level.DETAIL else ())
        idle.update(WAITS.programs if level < Level.WAITS else ())
        idle.update(() if times_sockets or level == Level.DETAIL else _FOR_SOCKETS)
        for name, link in reversed(self._links.items()):
            if link and name in idle:
                link.close()
                self._links[name] = None
        self._tell_probes(level, times_sockets)
        for name in [name for name, link in self._links.items() if not link and name not in idle]:
            try:
                if self.has(self._part_of[name]):
                    self._links[name] = self.object.programs[name].attach()
            except BpfError as error:
                self.give_up(self._part_of[name], error)
                self._tell_probes(level, times_sockets)

    def _tell_probes(self, level: Level, times_sockets: bool) -> None:
        level = level if self.has(WAITS) else Level.COUNTERS
        wanted = table(layout.WANTED, 1, level=level, times_sockets=times_sockets)
        self.object.map(_WANTED).put(bytes(4), wanted)

    def close(self) -> None:
        while self._links:
            if link := self._links.popitem()[1]:
                link.close()
        self.object.close()


def has_capability(bit: int) -> bool:
    effective = int(procfs.field(procfs.read("/proc/self/status"), "CapEff:") or "0", 16)
    return bool(effective >> bit & 1)


def load() -> Loaded:
    if not has_capability(_CAP_SYS_ADMIN) and not all(
        map(has_capability, (_CAP_BPF, _CAP_PERFMON))
    ):
        raise BpfError("CAP_BPF and CAP_PERFMON are needed; run as root or add them")
    if not _OBJECT.exists():
        raise BpfError("the probes were not compiled; reinstall tailcause with pip")
    try:
        with unlimited_locked_memory(), closing(Builder(Compiled(_OBJECT), _kernel())) as builder:
            return _load_what_works(builder)
    except BpfError as error:
        if error.number in (errno.EPERM, errno.ENOSYS):
            reason = "a sandbox, user namespace, seccomp filter or kernel lockdown forbids bpf()"
            raise BpfError(f"{reason}; record from the host") from None
        raise


def _kernel() -> btf.Btf:
    types = btf.of_kernel()
    helpers = (types.constants(types[found]) for found in types.find("bpf_func_id", btf.Kind.ENUM))
    if not any(_NEWEST_HELPER in names for names in helpers):
        raise BpfError("this kernel is too old for the probes; use Linux 5.15 or later")
    return types


def _load_what_works(builder: Builder) -> Loaded:
    loaded = Loaded(builder.object)
    try:
        _make_shared_maps(builder)
        for part in PARTS:
            loaded.add(part, builder)
        if not any(map(loaded.has, (WAITS, GPU, REQUESTS))):
            raise loaded.missing[WAITS]
        loaded.want(Level.DETAIL, times_sockets=True)
    except BaseException:
        loaded.close()
        raise
    return loaded


def _make_shared_maps(builder: Builder) -> None:
    namespace, level = os.stat("/proc/self/ns/pid").st_ino, 0
    if namespace != HOST_PID_NAMESPACE:
        builder.load("own_pid_level")
        with closing(builder.object.programs["own_pid_level"]) as program:
            level = program.run()
    builder.make_map(".rodata", layout.settings(level, namespace, os.getpid()))
    for name in ("cpus", "host"):
        builder.definitions[name] = builder.definitions[name]._replace(capacity=_possible_cpus())
    for name in _ALWAYS_READ:
        builder.make_map(name)


def _possible_cpus() -> int:
    """One more than the highest number that a CPU can have, from a list such as 0-3,8-11."""
    listing = procfs.read("/sys/devices/system/cpu/possible")
    if not listing:
        raise BpfError("the CPUs cannot be counted; mount /sys")
    return int(listing.replace("-", ",").rpartition(",")[2]) + 1
