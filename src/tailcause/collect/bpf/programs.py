"""Puts the compiled probes into the kernel, one program at a time, and attaches them."""

import os
import resource
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from tailcause.collect import procfs
from tailcause.collect.bpf import kernel
from tailcause.collect.bpf.btf import Btf, Kind
from tailcause.collect.bpf.compiled import Compiled, Linked, is_constant
from tailcause.collect.bpf.fields import INSTRUCTION, NO_SUCH_HELPER, Fields
from tailcause.collect.bpf.kernel import BpfError, Command, address, bpf
from tailcause.collect.bpf.maps import Map

# By the start of a section's name: the type of program, and how it is to be attached.
_TYPES = {
    "tp_btf": (26, 23),
    "fexit": (26, 25),
    "raw_tp": (17, 0),
    "uprobe": (2, 0),
    "uretprobe": (2, 0),
}
_TO_PERF_EVENT, _CLOSE_ON_EXEC = 41, 8
_UPROBES = "/sys/bus/event_source/devices/uprobe"
_LOAD = struct.Struct("2I2Q2IQ8x16s4x3IQ2IQ2I")
_FUNCTION_BYTES, _LINE_BYTES = 8, 16
_LOG_BYTES, _KEPT_LOG_BYTES = 16 << 20, 4000


class Link:
    """An attached program. The kernel detaches it when we exit, however we exit."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def close(self) -> None:
        os.close(self._fd)


class Program:
    def __init__(self, name: str, section: str) -> None:
        self.name, self.fd = name, -1
        self.kind, _, self.event = section.partition("/")  # a tracepoint, or a kernel function

    @property
    def is_loaded(self) -> bool:
        return self.fd >= 0

    def event_id(self, kernel_types: Btf) -> int | None:
        """None if this kernel has no such event."""
        if not self.event:
            return 0
        if self.kind == "fexit":
            return next(iter(kernel_types.find(self.event, Kind.FUNCTION)), None)
        return next(iter(kernel_types.find(f"btf_trace_{self.event}", Kind.TYPEDEF)), None)

    def attach(self) -> Link:
        name = self.event.encode()  # the other kinds were tied to their event as they loaded
        attributes = struct.pack("QI", address(name) if self.kind == "raw_tp" else 0, self.fd)
        return Link(bpf(Command.TRACEPOINT_OPEN, attributes, f"attaching to {self.event}"))

    def attach_uprobe(
        self, pid: int, path: str, offset: int, cookie: int, *, is_return: bool
    ) -> Link:
        doing, name = "attaching a uprobe", os.fsencode(path)
        source = procfs.read(f"{_UPROBES}/type")
        if not source:
            raise BpfError(f"{doing} failed (there is no {_UPROBES})")
        return_bit = procfs.number(procfs.read(f"{_UPROBES}/format/retprobe"), "config:") or 0
        fields = is_return << return_bit, address(name), offset
        event = bytearray(struct.pack("IIQ40xQQ", int(source), 72, *fields))
        fd = kernel.call("perf_event_open", doing, address(event), pid, -1, -1, _CLOSE_ON_EXEC)
        try:
            attributes = struct.pack("3I4xQ", self.fd, fd, _TO_PERF_EVENT, cookie)
            return Link(bpf(Command.LINK_CREATE, attributes, doing))
        finally:
            os.close(fd)  # the link keeps the event

    def run(self) -> int:
        """Runs the program once in this thread, and returns its result."""
        attributes = bytearray(struct.pack("I76x", self.fd))
        bpf(Command.PROGRAM_RUN, attributes, f"running {self.name}")
        return int(struct.unpack_from("4xI", attributes)[0])

    def close(self) -> None:
        if self.is_loaded:
            os.close(self.fd)
            self.fd = -1


class Object:
    """The programs and the maps that they share."""

    def __init__(self, sections: dict[str, str]) -> None:
        self.programs = {name: Program(name, section) for name, section in sections.items()}
        self.maps: dict[str, Map] = {}

    def map(self, name: str) -> Map:
        return self.maps[name]

    def close(self) -> None:
        for program in self.programs.values():
            program.close()
        while self.maps:
            self.maps.popitem()[1].close()


class Builder:
    """Fills an `Object`. It holds megabytes that are of no use once that is done."""

    def __init__(self, compiled: Compiled, kernel_types: Btf) -> None:
        self.object = Object(compiled.sections)
        self._compiled, self._kernel_types = compiled, kernel_types
        self._fields = Fields(compiled.btf, kernel_types)
        types = compiled.types()
        attributes = struct.pack("Q8xI8x", address(types), len(types))
        self._btf_fd = bpf(Command.BTF_LOAD, attributes, "describing the probes to the kernel")
        self.definitions = compiled.maps(self._btf_fd)

    def make_map(self, name: str, contents: bytes | None = None) -> int:
        """A map is made when first needed, so one that is refused stops only its own programs."""
        if name not in self.object.maps:
            made = self.object.maps[name] = Map(name, self.definitions[name])
            if name.startswith("."):
                contents = contents or self._compiled.variables(name)
                made.put(bytes(4), np.frombuffer(contents, f"V{len(contents)}"))
            if is_constant(name):
                made.freeze()
        return self.object.maps[name].fd

    def has_event(self, name: str) -> bool:
        return self.object.programs[name].event_id(self._kernel_types) is not None

    def load(self, name: str) -> None:
        program = self.object.programs[name]
        linked = self._compiled.link(name, self._fields, self.make_map)
        try:
            program.fd = self._submit(program, linked, None)
        except BpfError:
            # A log slows the verifier, so only a program that has failed is given one.
            log = bytearray(_LOG_BYTES)
            try:
                program.fd = self._submit(program, linked, log)
            except BpfError as error:
                raise _refusal(program, error, log) from None

    def _submit(self, program: Program, linked: Linked, log: bytearray | None) -> int:
        (kind, attachment), licence = _TYPES[program.kind], self._compiled.licence
        attributes = _LOAD.pack(
            *(kind, len(linked.code) // INSTRUCTION.size, address(linked.code), address(licence)),
            *((1, len(log), address(log)) if log else (0, 0, 0)),
            *(kernel.object_name(program.name), attachment, self._btf_fd),
            *(_FUNCTION_BYTES, address(linked.functions), len(linked.functions) // _FUNCTION_BYTES),
            *(_LINE_BYTES, address(linked.lines), len(linked.lines) // _LINE_BYTES),
            attachment and program.event_id(self._kernel_types),
        )
        return bpf(Command.PROGRAM_LOAD, attributes, f"loading {program.name}")

    def close(self) -> None:
        """The programs and maps stay."""
        os.close(self._btf_fd)


def _refusal(program: Program, error: BpfError, log: bytearray) -> BpfError:
    """The verifier's last words are its reason, and then a count of its work."""
    end = max(log.find(0), 0)
    text = log[max(end - _KEPT_LOG_BYTES, 0) : end].decode(errors="replace")
    reasons = [line for line in text.splitlines() if not line.startswith("processed ")]
    if not reasons:
        return error
    reason = reasons[-1].replace("; ", ", ").replace(". ", ", ").rstrip(".")
    if str(NO_SUCH_HELPER) in reason:
        reason = "it reads a field that this kernel does not have"
    return BpfError(f"the kernel refused {program.name} ({reason})", log=text)


@contextmanager
def unlimited_locked_memory() -> Iterator[None]:
    """Maps and programs counted towards that limit before Linux 5.11, as they may in a vendor's."""
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
