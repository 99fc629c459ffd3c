"""The system calls that can take long, with their numbers on x86-64 and on arm64."""

import platform
from enum import IntEnum
from typing import NamedTuple

from tailcause.model.tables import Call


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
    (Call.FUTEX, Operand.NONE): "futex:202:98 futex_waitv:449:449 futex_wait:455:455",
    (Call.POLL, Operand.POLLED_FDS): "poll:7: ppoll:271:73",
    (Call.POLL, Operand.NONE): """select:23: pselect6:270:72 epoll_wait:232: epoll_pwait:281:22
        epoll_pwait2:441:441""",
    (Call.POLL, Operand.COMPLETIONS): "io_uring_enter:426:426",
    (Call.OTHER, Operand.COMPLETIONS): "io_getevents:208:4 io_pgetevents:333:292",
    (Call.SLEEP, Operand.NONE): "nanosleep:35:101 clock_nanosleep:230:115",
    (Call.CHILD, Operand.NONE): "vfork:58: wait4:61:260 waitid:247:95",
    (Call.FD, Operand.FD): """read:0:63 write:1:64 fstat:5:80 pread64:17:67 pwrite64:18:68
        readv:19:65 writev:20:66 sendfile:40:71 accept:43:202 sendto:44:206 recvfrom:45:207
        sendmsg:46:211 recvmsg:47:212 fsync:74:82 fdatasync:75:83 ftruncate:77:46
        getdents64:217:61 sync_file_range:277:84 fallocate:285:47 accept4:288:242 preadv:295:69
        pwritev:296:70 recvmmsg:299:243 sendmmsg:307:269 preadv2:327:286 pwritev2:328:287""",
    (Call.FD, Operand.ADDRESS): "connect:42:203",
    (Call.PATH, Operand.PATH): """open:2: stat:4: lstat:6: access:21: rename:82: mkdir:83:
        rmdir:84: unlink:87: readlink:89: openat:257:56 mkdirat:258:34 newfstatat:262:79
        unlinkat:263:35 renameat:264:38 readlinkat:267:78 faccessat:269:48 renameat2:316:276
        statx:332:291 openat2:437:437 faccessat2:439:439""",
    (Call.PATH, Operand.NONE): "sync:162:81 syncfs:306:267",
    (Call.OTHER, Operand.FD): """ioctl:16:29 splice:275:76 copy_file_range:326:285
        fadvise64:221:223 readahead:187:213 lseek:8:62""",
    (Call.OTHER, Operand.YIELDS): "sched_yield:24:124",
    (Call.OTHER, Operand.NONE): """close:3:57 flock:73:32 fcntl:72:25 clone:56:220 clone3:435:435
        fork:57: execve:59:221 mmap:9:222 munmap:11:215 mremap:25:216 mprotect:10:226
        madvise:28:233 msync:26:227 mlock:149:228 brk:12:214 io_submit:209:2
        getrandom:318:278 pause:34: rt_sigsuspend:130:133
        rt_sigtimedwait:128:137 semop:65:193 semtimedop:220:192 kill:62:129 socket:41:198
        bind:49:200 epoll_ctl:233:21 getrusage:98:165 clock_gettime:228:113
        sched_setaffinity:203:122 close_range:436:436 link:86: linkat:265:37 symlink:88:
        symlinkat:266:36 truncate:76:45""",
}


def by_number(machine: str = platform.machine()) -> dict[int, SystemCall]:
    column = {"x86_64": 1, "aarch64": 2}.get(machine)
    return {
        int(fields[column]): SystemCall(fields[0], kind, operand)
        for (kind, operand), text in _CALLS.items()
        for fields in (entry.split(":") for entry in text.split())
        if column and fields[column]
    }


CALLS = by_number()


def name(number: int) -> str:
    """Empty outside a call."""
    return CALLS[number].name if number in CALLS else f"system call {number}" * (number >= 0)
