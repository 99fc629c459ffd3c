"""The tables that hold measurements. Times are the recorder's monotonic nanoseconds.

The enums' numbers are stored in recordings: add to them, never renumber.
"""

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Table: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

MS = 1_000_000
SECOND = 1_000_000_000
BIN_NS = 10 * MS
# Set on the id of a task that is outside the recorder's PID namespace.
HIDDEN_ID = 0x40000000


class State(IntEnum):
    """Where a thread's wall time goes. The comments say what `who` and `what` hold."""

    RUNNING = 0  # who: nanoseconds for a fixed piece of work; what: the CPU, down to THROTTLED
    SOFTIRQ_NET = 1
    SOFTIRQ_OTHER = 2
    STOLEN = 3
    RUNNABLE = 4  # who: the thread that held the CPU
    THROTTLED = 5
    DISK = 6  # who: the waking thread, if any; what: the file system's device
    MEMORY = 7
    NETWORK = 8  # who: the sending process, if local; what: a Call, here and down to ASLEEP
    THREAD = 9  # who: the waking thread
    TIMER = 10
    DEVICE = 11  # woken by an interrupt or a kernel thread
    STOPPED = 12  # what: Call.FREEZER if it was not a signal
    ASLEEP = 13  # the reason was not seen
    GPU = 14  # inside a CUDA wait; what: a GpuFunction
    GC = 15  # what: the generation
    IMPORT = 16
    QUEUED = 17  # before any thread took the request
    UNSEEN = 18  # nothing was recorded


class Call(IntEnum):
    """The kind of system call that a thread slept in."""

    OTHER = 0
    FUTEX = 1
    POLL = 2
    SLEEP = 3
    CHILD = 4
    FD = 5
    PATH = 6
    SOCKET = 7
    FREEZER = 8
    GIL = 9


class Use(IntEnum):
    """What a usage row counts. The comments give `resource`, then `amount`."""

    LINK_TX = 0  # link, bytes; `pid` sent them and `peer` receives them, where local
    LINK_RX = 1
    LINK_QUEUE = 2  # link, the bytes queued, summed over `count` arrivals; `peak` in packets
    LINK_DROPS = 3  # link, packets
    RETRANSMIT = 4  # none, segments
    DISK_SUBMIT = 5  # disk (0 if not known), bytes
    DISK_DONE = 6  # disk, nanoseconds summed over `count` requests
    RECLAIM = 7  # none; `count` stalls
    CPU = 8  # CPU, nanoseconds
    GPU_MEMORY = 9  # GPU, bytes; `count` is 0 where the driver hides them
    GPU_BUSY = 10  # GPU, percent
    STEAL = 11  # CPU, nanoseconds that the probes saw the hypervisor take
    PROC_STEAL = 12  # the same by /proc/stat


class Activity(IntEnum):
    """What an activity row marks. The comments say what `value` holds."""

    GC = 0  # the generation
    IMPORT = 1
    STACK = 2  # a stack's label; it was running at the row's end
    FROZEN = 3  # nothing; `pid` and `tid` are 0


class GpuFunction(IntEnum):
    STREAM_WAIT = 0
    DEVICE_WAIT = 1
    EVENT_WAIT = 2
    COPY = 3
    INIT = 4
    ALL_REDUCE = 16
    REDUCE_SCATTER = 17
    ALL_GATHER = 18
    BROADCAST = 19
    REDUCE = 20
    ALL_TO_ALL = 21
    GATHER = 22
    SCATTER = 23
    SEND = 24
    RECV = 25


FIRST_COLLECTIVE = GpuFunction.ALL_REDUCE

_INTERVAL = [("start_ns", "i8"), ("end_ns", "i8")]


def _columns(fields: list[tuple[str, str]]) -> np.dtype[Any]:
    return np.dtype(fields, align=True)  # NumPy copies an unaligned column for every search


# `tid` is the thread's id in its own PID namespace; `pid` and `tid` are 0 when not known.
# `pace_ns` is how long a fixed piece of work took as the span ended, or 0.
# `queue_ns` and `first_token_ns` count from the start, and are 0 when not known; `tokens` were
# generated. A row with a `count` is the mean of that many requests since the row before it.
SPANS = _columns(
    [
        *_INTERVAL,
        ("name", "u4"),
        ("pid", "u4"),
        ("tid", "u4"),
        ("size", "f8"),
        ("pace_ns", "u2"),
        ("is_first", "u1"),
        ("queue_ns", "i8"),
        ("first_token_ns", "i8"),
        ("tokens", "u4"),
        ("count", "u4"),
    ]
)

# `tid` is in the thread's own PID namespace, as for spans.
ACTIVITIES = _columns([*_INTERVAL, ("kind", "u1"), ("pid", "u4"), ("tid", "u4"), ("value", "u4")])

# A thread's rows with the same interval form a slice, and their `dur_ns` add up to its length.
LEDGER = _columns(
    [*_INTERVAL, ("dur_ns", "i8"), ("tid", "u4"), ("who", "u4"), ("what", "u4"), ("state", "u1")]
)

# `on_cpu` is one more than the number of the CPU that did the kernel's work, or 0 if not known.
USAGE = _columns(
    [
        *_INTERVAL,
        ("kind", "u1"),
        ("resource", "i8"),
        ("pid", "u4"),
        ("peer", "u4"),
        ("amount", "i8"),
        ("count", "u4"),
        ("peak", "u4"),
        ("on_cpu", "u2"),
    ]
)

# A value holds for the time since the series' previous sample.
SIGNALS = _columns([("t_ns", "i8"), ("series", "u4"), ("value", "f4")])

# A collective, or a wait whose return was not seen, has no length.
GPU_CALLS = _columns(
    [*_INTERVAL, ("tid", "u4"), ("function", "u1"), ("bytes", "i8"), ("stream", "u8")]
)

CLOCK = _columns([("t_ns", "i8"), ("wall_ns", "i8")])

# `unfinished` holds snapshots of the time that the probes have not yet sent, and `open_spans`
# sightings of long spans that had not ended by `end_ns`.
TABLES: dict[str, np.dtype[Any]] = {
    "spans": SPANS,
    "open_spans": SPANS,
    "activities": ACTIVITIES,
    "ledger": LEDGER,
    "unfinished": LEDGER,
    "usage": USAGE,
    "signals": SIGNALS,
    "gpu_calls": GPU_CALLS,
    "clock": CLOCK,
}


def table(dtype: np.dtype[Any], length: int, **columns: Any) -> Table:
    """Builds a table from columns or scalars. The other columns are zero."""
    rows = np.zeros(length, dtype)
    for name, values in columns.items():
        rows[name] = values
    return rows


def convert(source: Table, dtype: np.dtype[Any], **columns: Any) -> Table:
    """Copies the columns that `source` shares with `dtype`, and sets the given ones."""
    shared = set(source.dtype.names or ()) & set(dtype.names or ())
    return table(dtype, len(source), **({name: source[name] for name in shared} | columns))


def joined(parts: list[Table]) -> Table:
    """As raw bytes, which is several times faster than field by field."""
    dtype = parts[0].dtype
    if len(parts) == 1 or any(part.dtype != dtype for part in parts):
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    return np.concatenate([part.view(f"V{dtype.itemsize}") for part in parts]).view(dtype)


def groups(keys: Table) -> dict[int, Ints]:
    """The row numbers for each value of `keys`, in their original order."""
    if not len(keys):
        return {}
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    starts = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    values = ordered[np.concatenate(([0], starts))]
    return dict(zip(values.tolist(), np.split(order, starts), strict=True))
