"""Finds out whether a return probe would kill a process that runs under seccomp.

From 6.11, x86-64 returns from a probed function through a system call that filters may refuse.
Vendors backport both that and its fix, so we try it on a process of our own.
"""

import os
import platform
import re
import subprocess
import sys

from tailcause.collect.bpf import symbols
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.programs import Link, Program

_CANARY = """
import ctypes, os, resource, struct, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
libc, word = ctypes.CDLL(None), ctypes.c_ulong
# Load the call's number; if it is 335 (uretprobe), refuse it; else allow it.
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 335), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0
assert libc.prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
parent = os.getppid()
print(flush=True)
sys.stdin.readline()
assert libc.getppid() == parent
"""


def probe_libc(return_program: Program, pid: int) -> Link:
    """Puts a return probe on `getppid`, which a process calls only when asked to."""
    for library in symbols.mapped_libraries(pid, re.compile(r"/(libc[.-]|ld-musl)[^/]*$")):
        if file := library.open():
            with file:
                site = symbols.find(file, ["getppid"])["getppid"]
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                return return_program.attach_uprobe(pid, path, site.offset, 0, is_return=True)
    raise BpfError("opening the C library failed")


def survives_seccomp(return_program: Program) -> bool:
    if platform.machine() != "x86_64":
        return True
    pipe = subprocess.PIPE
    command = [sys.executable, "-I", "-S", "-c", _CANARY]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as canary:
        assert canary.stdout
        try:
            canary.stdout.readline()
            link = probe_libc(return_program, canary.pid)
            try:
                canary.communicate(b"\n", timeout=5)
            finally:
                link.close()
        except (BpfError, OSError, subprocess.TimeoutExpired):
            return False
        finally:
            canary.kill()
    return canary.returncode == 0
