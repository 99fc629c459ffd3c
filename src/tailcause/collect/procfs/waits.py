"""Without eBPF: the call that a sleeping thread is in, and its file, where /proc lets us see."""

import os
from contextlib import suppress

from tailcause.collect import procfs, syscalls
from tailcause.collect.procfs import locks
from tailcause.collect.sink import Sink
from tailcause.collect.syscalls import Operand
from tailcause.model.sites import NAME, Doing
from tailcause.model.states import State


def look(sink: Sink, folder: str, state: State, wait_channel: str) -> dict[str, int]:
    """A sample's columns."""
    number, first, *_ = [*procfs.read(f"{folder}/syscall").split(), "", ""]
    if not number.isdigit():
        return {}
    found = {"call": sink.site_labels.number(NAME, name := syscalls.name(int(number)))}
    if state in (State.DISK, State.MEMORY):
        found["function"] = sink.site_labels.number(NAME, wait_channel.removeprefix("0"))
    call, is_lock = syscalls.CALLS.get(int(number)), name in ("flock", "fcntl")
    if is_lock or (call and call.operand == Operand.FD):
        with suppress(OSError):
            path = os.readlink(link := f"{folder}/fd/{int(first, 16)}")
            if path.startswith("/"):
                found |= {"object": sink.site_labels.object(path), "doing": Doing.ON_FILE}
            elif path.startswith("pipe:"):
                found["doing"] = Doing.ON_PIPE
            if is_lock:
                # Not by stat, which would wait on the file's own mount.
                inode = procfs.number(procfs.read(link.replace("/fd/", "/fdinfo/")), "ino:")
                found |= {"doing": Doing.ON_FILE_LOCK, "who": locks.holder(sink, inode or 0)}
    return found
