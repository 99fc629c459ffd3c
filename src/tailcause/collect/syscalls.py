"""The names of system calls, and what those that can take long wait for."""

import platform
from enum import IntEnum
from typing import NamedTuple

import system_calls

from tailcause.model.tables import Call

_ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "arm64"}


class Operand(IntEnum):
    """What a call works on."""

    NONE = 0
    FD = 1
    PATH = 2
    ADDRESS = 3  # after a socket's descriptor
    POLLED_FDS = 4
    YIELDS = 5
    COMPLETIONS = 6  # of requests that were made earlier, to a disk or to anything else


class SystemCall(NamedTuple):
    name: str
    kind: Call
    operand: Operand


_CALLS = {
    (Call.FUTEX, Operand.NONE): "futex futex_waitv futex_wait",
    (Call.POLL, Operand.POLLED_FDS): "poll ppoll",
    (Call.POLL, Operand.NONE): "select pselect6 epoll_wait epoll_pwait epoll_pwait2",
    (Call.POLL, Operand.COMPLETIONS): "io_uring_enter",
    (Call.OTHER, Operand.COMPLETIONS): "io_getevents io_pgetevents",
    (Call.SLEEP, Operand.NONE): "nanosleep clock_nanosleep",
    (Call.CHILD, Operand.NONE): "vfork wait4 waitid",
    (Call.FD, Operand.FD): """read write fstat pread64 pwrite64 readv writev sendfile accept sendto
        recvfrom sendmsg recvmsg fsync fdatasync ftruncate getdents64 sync_file_range fallocate
        accept4 preadv pwritev recvmmsg sendmmsg preadv2 pwritev2""",
    (Call.FD, Operand.ADDRESS): "connect",
    (Call.PATH, Operand.PATH): """open stat lstat access rename mkdir rmdir unlink readlink openat
        mkdirat newfstatat unlinkat renameat readlinkat faccessat renameat2 statx openat2
        faccessat2""",
    (Call.PATH, Operand.NONE): "sync syncfs",
    (Call.OTHER, Operand.FD): "ioctl splice copy_file_range fadvise64 readahead lseek",
    (Call.OTHER, Operand.YIELDS): "sched_yield",
}


def by_number(machine: str = platform.machine()) -> dict[int, SystemCall]:
    if machine not in _ARCHITECTURES:
        return {}
    numbers = system_calls.syscalls().load_arch_table(_ARCHITECTURES[machine])
    waits = {name: wait for wait, names in _CALLS.items() for name in names.split()}
    return {
        number: SystemCall(name, *waits.get(name, (Call.OTHER, Operand.NONE)))
        for name, number in numbers.items()
    }


CALLS = by_number()


def name(number: int) -> str:
    """Empty outside a call."""
    if number < 0:
        return ""
    return CALLS[number].name if number in CALLS else f"system call {number}"
