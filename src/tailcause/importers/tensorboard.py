"""Reads when each step was logged in a TensorBoard events file."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tailcause.importers.sheet import CUT, Sheet, Skip
from tailcause.model.errors import InputError

MARK = b"brain.Event:"
_FRAME = struct.Struct("<QI")  # a record's length and its checksum; another follows the record
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5  # fields of the Event message
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def sheet(path: Path, data: bytes) -> Sheet:
    """Of the tag that was logged most often. Others may count epochs."""
    rows: dict[bytes, array[float]] = defaultdict(lambda: array("d"))
    at = number = 0
    while at + _FRAME.size <= len(data):
        start = at + _FRAME.size
        if (end := start + _FRAME.unpack_from(data, at)[0]) + 4 > len(data):
            break
        at, number = end + 4, number + 1
        try:
            event = dict(_fields(data[start:end]))
            for _, value in _fields(event.get(_SUMMARY, b"")):
                (wall_s,) = struct.unpack("<d", event[_WALL_TIME])
                step = _varint(event.get(_STEP, b"\0"), 0)[0]
                rows[dict(_fields(value))[1]].extend((number, step, wall_s))
        except (LookupError, struct.error):
            raise InputError(f"{path} is damaged in record {number}; copy it again.") from None
    if not rows:
        raise InputError(f"{path} has no logged values; use the events file of the training run.")
    tag = max(rows, key=lambda one: len(set(rows[one][1::3])))
    numbers, steps, wall_s = np.frombuffer(rows[tag]).reshape(-1, 3).T
    return Sheet(
        path,
        {"step": steps, "wall_time": wall_s},
        numbers.astype(np.int64),
        (Skip(CUT, 1, number + 1, True),) if at < len(data) else (),
        (f"Steps are timed by when {tag[:100].decode(errors='replace')} was logged.",),
        place="record",
    )


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        key, start = _varint(data, at)
        if key & 7 == _SIZED:
            size, start = _varint(data, start)
            at = start + size
        else:
            at = _varint(data, start)[1] if key & 7 == _VARINT else start + _FIXED_BYTES[key & 7]
        yield key >> 3, data[start:at]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 127) << 7 * place
        if data[at + place] < 128:
            return value, at + place + 1
    raise IndexError(at)
