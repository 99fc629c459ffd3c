"""The two system calls behind the probes. Their structs are in linux/bpf.h and perf_event.h."""

import ctypes
import errno
import os
import platform
from enum import IntEnum

from tailcause.collect import syscalls

_NUMBERS = {x.name: n for n, x in syscalls.CALLS.items() if x.name in ("bpf", "perf_event_open")}
_NAME_LENGTH = 15

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype, _syscall.argtypes = ctypes.c_long, [ctypes.c_long] * 6


class BpfError(Exception):
    def __init__(self, message: str, number: int = 0, log: str = "") -> None:
        super().__init__(message)
        self.number, self.log = number, log


class Command(IntEnum):
    MAP_CREATE = 0
    MAP_LOOKUP = 1
    MAP_UPDATE = 2
    PROGRAM_LOAD = 5
    PROGRAM_RUN = 10
    TRACEPOINT_OPEN = 17
    BTF_LOAD = 18
    MAP_FREEZE = 22
    MAP_LOOKUP_BATCH = 24
    MAP_DELETE_BATCH = 27
    LINK_CREATE = 28


def address(data: bytes | bytearray) -> int:
    """The caller must hold on to `data` until the kernel has used it."""
    if isinstance(data, bytes):
        return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def object_name(name: str) -> bytes:
    """What bpftool shows for a map or a program."""
    return name.encode()[:_NAME_LENGTH]


def call(name: str, doing: str, *arguments: int) -> int:
    if name not in _NUMBERS:
        raise BpfError(f"the probes do not run on {platform.machine()}; use x86-64 or arm64")
    result: int = _syscall(_NUMBERS[name], *(*arguments, 0, 0)[:5])
    if result < 0:
        number = ctypes.get_errno()
        raise BpfError(f"{doing} failed ({os.strerror(number)})", number)
    return result


def bpf(command: Command, attributes: bytes | bytearray, doing: str) -> int:
    """Some commands write into their attributes, so constant ones are copied."""
    mutable = attributes if isinstance(attributes, bytearray) else bytearray(attributes)
    for _ in range(4):
        try:
            return call("bpf", doing, command, address(mutable), len(mutable))
        except BpfError as error:
            if error.number != errno.EAGAIN:  # the verifier gives up at any signal
                raise
    return call("bpf", doing, command, address(mutable), len(mutable))
