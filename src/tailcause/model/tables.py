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
BYTES_PER_MEGABIT = 125_000
# Set on the id of a task that is outside the recorder's PID namespace.
HIDDEN_ID = 0x40000000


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
    RECLAIM = 7  # 1 if the whole host was short of memory, and not just a cgroup; `count` stalls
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
    FROZEN = 3  # nothing; `tid` is 0, and so is `pid` where it is not known
    LOADING = 4  # a Fetched, to which a batch adds its samples if they are known
    COMPILING = 5  # the label, of kind "stack", of what was compiled
    PREEMPTING = 6  # how many requests an engine's step took out of its batch, for lack of KV cache
    # These two cover a thread's time, and hold the Phase that its GPU was in.
    GPU_BUSY = 7  # the thread had queued all of that phase, so the GPU waited for nothing of its
    LAUNCHING = 8  # the thread was still in that phase
    AWAITING_GPU = 9  # nothing; a framework says that the thread's GPU had work of its
    AWAITING_WORKERS = 10  # nothing; an engine waited, perhaps spinning, for its worker processes
    FLUSHING = 11  # how often the GPU's allocator freed its cache, at some time during the row
    STARTING = 12  # only in a breakdown: the process had not yet answered its first request
    WAITING = (
        13  # a request was in line; the label, of kind "stack", of what, where, and its holder
    )
    # A logged step, before which the log told of one of these.
    EVALUATING = 14
    SAVING = 15


class Fetched(IntEnum):
    """What a wait for a loader gave."""

    NO_BATCH = 0  # as a pass begins or ends
    PART_OF_BATCH = 1  # the rest of the wait follows its copy to the GPU
    BATCH = 2


class SpanSource(IntEnum):
    """What saw a span."""

    MARKED = 0  # `span()`, a file, or any source in a recording that does not say
    LINE = 1  # of the job's output
    TRACE = 2
    STEP_HOOK = 3
    REQUEST_HOOK = 4
    SOCKET = 5
    METRICS = 6


class Outcome(IntEnum):
    """A span's `failed`."""

    OK = 0
    FAILED = 1
    CUT_SHORT = 2  # by the end of the load test that logged it


class Failure(IntEnum):
    """How a failed request ended."""

    ERROR = 0  # or its source does not say
    ABANDONED = 1  # by its client
    DIED = 2  # with its process
    UNANSWERED = 3  # when it was last seen
    REFUSED = 4  # its port was closed


class Level(IntEnum):
    """How much was collected. Each holds all of the one before."""

    COUNTERS = 0  # and the spans
    WAITS = 1  # the ledger, the disks' use, and samples of stalls
    DETAIL = 2  # all samples, stacks, and the links' use


class Reason(IntEnum):
    """Why detail was collected."""

    NONE = 0
    USUAL = 1  # to learn what is usual, or as all was asked for
    SLOW = 2  # a span was slow or overdue
    UNTIMED = 3  # a slow span would have been known too late


class Held(IntEnum):
    """Whose memory a row counts."""

    PROCESS = 0  # its private memory, also in swap
    HELPERS = 1  # that of its descendants, where a page that a fork shares counts for each
    CGROUP = 2  # all that its tightest limit counts, but for the page cache
    SHARED = 3  # the shared memory that it has touched
    GPU = 4  # its tensors


class GpuFunction(IntEnum):
    STREAM_WAIT = 0
    DEVICE_WAIT = 1
    EVENT_WAIT = 2
    COPY = 3
    INIT = 4
    # These only enqueue, unless the host's memory is pageable or the queue is full.
    COPY_IN = 5
    COPY_OUT = 6
    ASYNC_COPY = 7  # in another direction, or one that is not known
    CALLBACK = 8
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


class Phase(IntEnum):
    """A part of a step, as the GPU goes through it. The numbers are clear of GpuFunction's."""

    DATA = 32
    COPY = 33
    FORWARD = 34
    BACKWARD = 35
    COMMUNICATION = 36  # that the backward pass did not hide
    GRAPH = 37  # the replay of a CUDA graph that holds several of these
    OPTIMIZER = 38
    OTHER = 39


class Work(IntEnum):
    """What a profiler saw in some of a step's time. Where several hold, the first counts."""

    KERNEL = 0
    COMMUNICATION = 1
    COPY = 2
    # In these the GPU was idle.
    LOADING = 3
    HOST = 4
    # The row spans a whole capture, in which the profiler slowed the job.
    USUAL_CAPTURE = 16
    SLOW_CAPTURE = 17


COPIES = (GpuFunction.COPY, GpuFunction.COPY_IN, GpuFunction.COPY_OUT)
KERNEL_PHASES = (Phase.FORWARD, Phase.BACKWARD, Phase.GRAPH, Phase.OPTIMIZER)
FIRST_COLLECTIVE = GpuFunction.ALL_REDUCE
FIRST_INFERRED_NAME = 1 << 20  # of a span, clear of the numbers in a recording

_INTERVAL = [("start_ns", "i8"), ("end_ns", "i8")]


def _columns(fields: list[tuple[str, str]]) -> np.dtype[Any]:
    return np.dtype(fields, align=True)  # NumPy copies an unaligned column for every search


# `tid` is the thread's id in its own PID namespace; `pid` and `tid` are 0 when not known.
# `pace_ns` is how long a fixed piece of work took as the span ended, or 0.
# `queue_ns` and `first_token_ns` count from the start, and are 0 when not known; `tokens` were
# generated. A row with a `count` is the mean of that many requests since the row before it.
# For a request that a hook or its socket saw, `size` is its own bytes, `first_byte_ns` is when the
# reply began, and only a streamed reply has a first token and `tokens`, which are its chunks.
# `gap_ns` is the longest between two of them, or 0, and began `gap_after_ns` after the first.
# `step` is one more than the job's own number for it, or for the last that it stands for; else 0.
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
        ("source", "u1"),
        ("first_byte_ns", "i8"),
        ("reply_bytes", "i8"),
        ("failed", "u1"),
        ("failure", "u1"),
        ("gap_ns", "i8"),
        ("gap_after_ns", "i8"),
        ("step", "i8"),
    ]
)

# A request's or a trace's id, for the span that has those times.
ID_BYTES = 64
IDS = _columns([*_INTERVAL, ("pid", "u4"), ("id", f"S{ID_BYTES}")])

# `tid` is in the thread's own PID namespace, as for spans.
# A stack `is_late` if it was taken where the thread let go of the GIL, and not when it was due.
ACTIVITIES = _columns(
    [*_INTERVAL, ("kind", "u1"), ("is_late", "u1"), ("pid", "u4"), ("tid", "u4"), ("value", "u4")]
)

# A sample of a wait or a tick stands for `dur_ns` in its State. `doing` is a Doing, `cpus` how many
# the thread was allowed, and the last four are labels, or 0: "object" for `object`, else "name".
SAMPLES = _columns(
    [
        *_INTERVAL,
        ("dur_ns", "i8"),
        ("tid", "u4"),
        ("who", "u4"),
        ("state", "u1"),
        ("doing", "u1"),
        ("cpus", "u2"),
        ("call", "u4"),
        ("object", "u4"),
        ("library", "u4"),
        ("function", "u4"),
    ]
)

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

# A step's rows have its interval, and their `dur_ns` add up to its length. `kind` is a Work, and
# `what` the label, of kind "kernel", of a kernel or of what the host ran, or 0.
KERNELS = _columns([*_INTERVAL, ("dur_ns", "i8"), ("pid", "u4"), ("what", "u4"), ("kind", "u1")])

# The times for which the other tables hold that Level, with a Reason. All other time has COUNTERS.
LEVELS = _columns([*_INTERVAL, ("level", "u1"), ("reason", "u1")])
STALL_NS = 50 * MS

# Format 2 has these in their place: times for which the other tables hold only sums.
SUMMED = _columns(_INTERVAL)

# `kind` is a Held, `free_bytes` what its limit left, and `step` how many the process had finished.
MEMORY = _columns(
    [
        ("t_ns", "i8"),
        ("pid", "u4"),
        ("kind", "u1"),
        ("bytes", "i8"),
        ("free_bytes", "i8"),
        ("limit_bytes", "i8"),
        ("step", "i8"),
    ]
)

CLOCK = _columns([("t_ns", "i8"), ("wall_ns", "i8")])

# `unfinished` holds snapshots of the time that the probes have not yet sent, and `open_spans`
# sightings of long spans that had not ended by `end_ns`.
TABLES: dict[str, np.dtype[Any]] = {
    "spans": SPANS,
    "open_spans": SPANS,
    "ids": IDS,
    "activities": ACTIVITIES,
    "ledger": LEDGER,
    "unfinished": LEDGER,
    "samples": SAMPLES,
    "usage": USAGE,
    "signals": SIGNALS,
    "gpu_calls": GPU_CALLS,
    "kernels": KERNELS,
    "levels": LEVELS,
    "summed": SUMMED,
    "memory": MEMORY,
    "clock": CLOCK,
}
