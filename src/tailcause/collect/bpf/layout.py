"""The probes' structs and settings, as in the headers in c/."""

import struct
from enum import IntEnum
from typing import Any

import numpy as np

from tailcause.collect import syscalls
from tailcause.model.states import State

HOST_BINS = 1024
HAS_ENDED = 1 << 16  # in a name, beside the status that wait() would give
TAKEN_EARLIER = 0x80000000
LOSSES = (
    *("thread wait records", "names", "disk and network counts", "threads", "CUDA and NCCL calls"),
    "requests on sockets",
    "samples",
    "turns",
)


class Outcome(IntEnum):
    ENDED = 0
    MAYBE_ENDED = 1
    CLOSED = 2
    BROKEN_OFF = 3
    HTTP2 = 4
    UPGRADED = 5
    PIPELINED = 6
    INTERLEAVED = 7


class Form(IntEnum):
    LEVELS = 0
    CUT_LEVELS = 1
    TEXT = 2
    CUT_TEXT = 3
    ADDRESS = 4
    OWN_PORT = 5
    FUNCTIONS = 6


class Trait(IntEnum):
    IS_EVENT_STREAM = 1
    HAS_LAST_CHUNK = 4
    IS_JOINED_LATE = 8
    HAS_FAILED = 16
    IS_UNREAD = 32
    IS_ENCRYPTED = 64
    HAS_SAID_DONE = 128


class Mark(IntEnum):
    HAS_CLIENT_LEFT = 1
    IS_CHECK = 2


def _struct(*parts: tuple[Any, str]) -> np.dtype[Any]:
    return np.dtype([(name, kind) for kind, names in parts for name in names.split()])


ROW = _struct(("i8", "start_ns end_ns dur_ns"), ("u4", "tid who what"), ("u2", "state depth"))
_MIX = _struct(("u4", "dur_ns lead_ns who what"))
THREAD = _struct(
    ("i8", "since_ns slice_ns quota_queue throttled_before_ns reclaim_since_ns reclaim_ns"),
    ("u4", "tid state what cpu depth who pid is_client"),
    ("V88", "private"),
    ((_MIX, State.ASLEEP + 1), "mix"),
)
CPU = _struct((("u8", len(LOSSES)), "lost"), ("V448", "private"))
HOST = np.dtype(
    [("bins", _struct(("u4", "bin switches runq_us net_rx_count net_rx_ns stolen_ns")), HOST_BINS)]
)
USAGE_KEY = _struct(("i8", "resource"), ("u4", "bin pid peer"), ("u2", "cpu kind"))
USAGE_VALUE = _struct(("i8", "amount"), ("u4", "count peak"))
NAME = _struct(
    ("i8", "at_ns started_ns cgroup_id cpu_cgroup_id link"),
    ("u4", "tid pid inner_tid parent_pid is_kernel is_target host_pid ending"),
    ("S16", "comm process_comm"),
)
SAMPLE = _struct(
    ("i8", "start_ns end_ns dur_ns"),
    ("u8", "object functions"),
    ("u4", "tid pid who"),
    ("i4", "call"),
    ("u2", "cpus"),
    ("u1", "state doing"),
    ("u4", "depth"),
)
WANTED = _struct(("u4", "level times_sockets"))
LOCKER = _struct(("i8", "at_ns"), ("u4", "tid unused"))
OBJECT = _struct(("u8", "key inode"), ("u2", "form size family port"), ("V768", "text"))
GPU_CALL = _struct(
    ("i8", "start_ns end_ns count"), ("u8", "stream"), ("u4", "tid"), ("u2", "function datatype")
)
EXCHANGE = _struct(
    ("i8", "connection start_ns queue_ns first_byte_at_ns first_chunk_at_ns end_ns closed_ns"),
    ("i8", "request_bytes reply_bytes gap_ns gap_at_ns"),
    ("u4", "pid tid chunks"),
    ("u2", "port"),
    ("u1", "outcome traits"),
    ("u8", "marks"),
)


def settings(pid_level: int, pid_namespace: int, recorder_pid: int) -> bytes:
    kinds, operands = bytearray(512), bytearray(512)
    for number, call in syscalls.CALLS.items():
        if call.kind or call.operand:
            kinds[number], operands[number] = call.kind, call.operand
    ids = struct.pack("III", pid_level, pid_namespace, recorder_pid)
    return ids + kinds + operands + b"%ps %ps %ps %ps\0"
