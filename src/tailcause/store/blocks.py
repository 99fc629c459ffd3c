"""Seals each batch of an Arrow stream with a checksum, and finds the intact ones again.

The seal is the batch's metadata, so any Arrow reader still opens the stream. It is checked before
Arrow sees a byte, and can be found with no help from the bytes before it.
"""

import re
import struct
import zlib
from dataclasses import dataclass, field

import pyarrow as pa

from tailcause.model.store import EARLIEST_NS

END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
_KEY, _MARK = "seal", b"\x01\x02seal"
# The block's CRC-32 without that field, the schema's, the seal's place, the length, and a time.
_SEAL = struct.Struct(">IIHIq")
_BLANK, _CRC_CHARS = _MARK + b"0" * 2 * _SEAL.size, 8
_FOUND = re.compile(_MARK + b"([0-9a-f]{%d})" % (2 * _SEAL.size))
_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)

Run = tuple[int, bytes]  # a stream that can be decoded by itself, after its `since_us`


def _crc(block: memoryview, at: int) -> int:
    return zlib.crc32(block[at + _CRC_CHARS :], zlib.crc32(block[:at]))


def header(schema: pa.Schema) -> bytes:
    return bytes(schema.serialize())


def sealed(batch: pa.RecordBatch, since_us: int) -> bytearray:
    """`since_us` is where the batch before it left off."""
    sink, start = pa.BufferOutputStream(), header(batch.schema)
    with pa.ipc.new_stream(sink, batch.schema, options=_OPTIONS) as stream:
        stream.write_batch(batch, custom_metadata={_KEY: _BLANK})
    block = bytearray(sink.getvalue())[len(start) : -len(END_OF_STREAM)]
    at = block.index(_BLANK) + len(_MARK)
    seal = _SEAL.pack(0, zlib.crc32(start), at, len(block), since_us).hex().encode()
    block[at : at + len(seal)] = seal
    block[at : at + _CRC_CHARS] = b"%08x" % _crc(memoryview(block), at)
    return block


def has_seals(data: bytes) -> bool:
    return bool(_FOUND.search(data))


@dataclass
class Intact:
    """Unbroken runs of blocks, and the times between them."""

    runs: list[Run] = field(default_factory=list)
    holes_ns: list[tuple[int, int]] = field(default_factory=list)
    has_end: bool = False
    last_ns: int = EARLIEST_NS  # of the last block


def intact(data: bytes, usual: pa.Schema, run_bytes: int = 0) -> Intact:
    """`usual` stands in for a damaged schema, if the seals show that it was the same. A run ends
    once it has `run_bytes`, if they are given."""
    if not has_seals(data):  # as the first release wrote it
        return Intact([(0, data)], [], data.endswith(END_OF_STREAM))
    view = memoryview(data)
    runs: list[list[int]] = []  # first byte, last byte, first time, last time
    schema_crc = None
    for match in _FOUND.finditer(data):
        crc, its_schema_crc, at, length, since_us = _SEAL.unpack(bytes.fromhex(match[1].decode()))
        start = match.start(1) - at
        is_next = start >= (runs[-1][1] if runs else 0)
        if is_next and _crc(view[start : start + length], at) == crc:
            if not runs or runs[-1][1] != start or start - runs[-1][0] >= (run_bytes or len(data)):
                runs.append([start, start, since_us, since_us])
            runs[-1][1::2], schema_crc = (start + length, since_us), its_schema_crc
    own = data[: 8 + int.from_bytes(data[4:8], "little")]
    schema = next((one for one in (own, header(usual)) if zlib.crc32(one) == schema_crc), None)
    if schema is None:
        return Intact()
    found = Intact(has_end=data[runs[-1][1] :] == END_OF_STREAM)
    end = len(schema)
    for start, next_end, first_us, last_us in runs:
        if start != end:
            found.holes_ns.append((found.last_ns, first_us * 1000))
        found.runs.append((first_us, b"".join((schema, view[start:next_end]))))
        end, found.last_ns = next_end, last_us * 1000
    return found
