"""What a thread that stands still waits for, and which collectives its rank has entered."""

from collections.abc import Sequence
from typing import NamedTuple

from tailcause.model.causes import CauseName
from tailcause.model.notes import Label, Position
from tailcause.model.sites import STACK, Place, SiteState, Stack


class Kind(NamedTuple):
    state: SiteState | None
    cause: CauseName
    words: str  # they follow the subject; "{ on}" stands for the object, and "{ in}" for the call
    advice: str


# The keys are stored in recordings.
KINDS = {
    "collective": Kind(
        "network", "peer", "waits for other ranks{ in}", "make sure that every rank reaches {frame}"
    ),
    "gpu": Kind(
        "gpu",
        "unknown",
        "waits for the GPU",
        "look for an Xid error in `dmesg`; with CUDA_LAUNCH_BLOCKING=1, the job stops at the "
        "kernel that hangs",
    ),
    "loader": Kind(
        "pipe",
        "input_pipeline",
        "waits for a batch",
        "set num_workers=0 to see the error, and check that /dev/shm is not full",
    ),
    "lock": Kind(
        "lock",
        "lock_contention",
        "waits for a lock",
        "release the lock of {frame} on every path and before a fork, and take locks in one order",
    ),
    "thread": Kind(
        "lock",
        "lock_contention",
        "waits for another thread or process",
        "find why nothing wakes {frame} (a producer may have died), and give it a timeout",
    ),
    "gil": Kind("lock", "lock_contention", "waits for the GIL", "find which thread holds the GIL"),
    "file_lock": Kind(
        "lock",
        "lock_contention",
        "waits for a file lock{ on}",
        "make the holder release the lock, or give each process its own lock file",
    ),
    "pipe": Kind(
        "pipe",
        "application",
        "waits on a pipe",
        "check that the other end of the pipe used in {frame} is read, written or closed",
    ),
    "input": Kind("pipe", "application", "waits for typed input", "remove the prompt at {frame}"),
    "child": Kind("child", "application", "waits for a child process", "give {frame} a timeout"),
    "disk": Kind(
        "disk",
        "io_pressure",
        "waits for the file system{ on}",
        "check that the file system used in {frame} responds on that host",
    ),
    "network": Kind(
        "network",
        "peer",
        "waits for the network{ on}",
        "check the server that {frame} calls, and give the call a timeout",
    ),
    "sleep": Kind("sleep", "application", "sleeps", "find why {frame} sleeps for so long"),
    "poll": Kind(
        "sleep",
        "application",
        "sleeps and tries again",
        "find why the loop at {frame} never gets what it waits for",
    ),
    "spin": Kind(
        "spin", "application", "spins", "find why the loop at {frame} never gets what it waits for"
    ),
    "busy": Kind("cpu", "application", "computes", "find why {frame} does not return"),
    "stopped": Kind(
        "stopped",
        "paused",
        "is stopped",
        "resume it with `kill -CONT {pid}`, or detach its debugger or thaw its cgroup",
    ),
    "idle": Kind(None, "application", "is idle", ""),
    "other": Kind(None, "unknown", "waits", "dump its native stack with `gdb -p {pid} -ex bt`"),
    "elsewhere": Kind(None, "unknown", "is not in a collective", ""),
    "exited": Kind(None, "unknown", "has exited", "read the last output of that rank"),
    "lost": Kind(
        None,
        "unknown",
        "is no longer reporting",
        "check that its node is up and can write to the recording folder",
    ),
}
FOR_RANKS = ("collective", "gpu")  # a GPU may be in a collective's kernel
OPERATIONS = (
    "barrier", "all_reduce", "broadcast", "reduce", "all_gather", "gather", "scatter",
    "reduce_scatter", "all_to_all", "backward",
)  # fmt: skip


class Wait(NamedTuple):
    """`role` is that of its process, or "thread" in the process of the wait before it."""

    pid: int
    role: str
    kind: str
    call: str = ""
    object: str = ""
    frames: str = ""  # these two are as a stack's label has them
    detail: str = ""

    @property
    def stack(self) -> Stack | None:
        return Stack.of(Label(STACK, 0, self.frames, self.detail)) if self.frames else None


class Entered(NamedTuple):
    """One rank's collectives in one process group."""

    group: str
    first: int  # of its ranks
    stride: int  # 0 if they are not evenly spaced
    size: int
    total: int
    step: int  # the one in which it entered the last
    last: list[str]  # oldest first: the operation, its elements and its frame, with a tab between

    def numbered(self, number: int) -> list[str] | None:
        at = number - self.total + len(self.last) - 1
        return self.last[at].split("\t") if 0 <= at < len(self.last) else None


def waits_of(position: Position) -> list[Wait]:
    """Each is what the one before it waits for."""
    return [Wait(*one) for one in position.waits]


def end_of(waits: Sequence[Wait]) -> Wait:
    """Of a file lock's holder, only the name is known."""
    return waits[-2] if waits[-1].role == "holder" else waits[-1]


def place_of(waits: Sequence[Wait]) -> Place:
    """Where the waits end. A program that is not Python has the line that waits for it."""
    last = end_of(waits)
    stack = next(filter(None, (one.stack for one in reversed(waits))), None)
    state = KINDS[last.kind].state
    return Place(state=state, call=last.call or None, object=last.object or None, stack=stack)
