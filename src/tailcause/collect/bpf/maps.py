"""The kernel's side of the probes' data: maps, and rings of records."""

import errno
import mmap
import os
import struct
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tailcause.collect.bpf.kernel import BpfError, Command, address, bpf, object_name
from tailcause.model.tables import Table

# The two ends of a batch are left for the kernel to choose, but it needs room to say the last.
_BATCH = struct.Struct("8xQQQII16x")
_BATCH_COUNT_AT = 32


class Definition(NamedTuple):
    type: int
    key_bytes: int = 0
    value_bytes: int = 0
    capacity: int = 0
    flags: int = 0
    btf: tuple[int, int, int] = (0, 0, 0)  # a descriptor, and in it the key's and value's types


class Map:
    def __init__(self, name: str, definition: Definition) -> None:
        fields = *definition[:5], object_name(name), *definition.btf
        self.fd = bpf(Command.MAP_CREATE, struct.pack("5I8x16s4x3I", *fields), f"making map {name}")
        self.capacity, self._value_bytes = definition.capacity, definition.value_bytes
        self._buffers: tuple[Table, Table] | None = None

    def _expect(self, dtype: np.dtype[Any]) -> None:
        if self._value_bytes != dtype.itemsize:
            raise BpfError("the compiled probes do not match this code; reinstall tailcause")

    def view(self, dtype: np.dtype[Any]) -> Table:
        """An array map's live contents."""
        self._expect(dtype)
        size = dtype.itemsize * self.capacity
        return np.frombuffer(mmap.mmap(self.fd, size, prot=mmap.PROT_READ), dtype)

    def get(self, key: bytes, dtype: np.dtype[Any]) -> Table | None:
        value = np.zeros(1, dtype)
        return value if self._element(Command.MAP_LOOKUP, key, value) else None

    def put(self, key: bytes, value: Table) -> bool:
        return self._element(Command.MAP_UPDATE, key, np.ascontiguousarray(value))

    def _element(self, command: Command, key: bytes, value: Table) -> bool:
        self._expect(value.dtype)
        try:
            bpf(command, struct.pack("I4xQQ8x", self.fd, address(key), value.ctypes.data), "a map")
        except BpfError:
            return False
        return True

    def freeze(self) -> None:
        """The verifier then takes its contents for constants, and skips what they rule out."""
        bpf(Command.MAP_FREEZE, struct.pack("I", self.fd), "freezing a map")

    def items(self, key_dtype: np.dtype[Any], value_dtype: np.dtype[Any]) -> tuple[Table, Table]:
        """A hash map's contents, in one system call. Valid until the next call."""
        if self._buffers is None:
            self._expect(value_dtype)
            self._buffers = np.empty(self.capacity, key_dtype), np.empty(self.capacity, value_dtype)
        keys, values = self._buffers
        end = bytearray(8)
        places = address(end), keys.ctypes.data, values.ctypes.data
        batch = bytearray(_BATCH.pack(*places, len(keys), self.fd))
        try:
            bpf(Command.MAP_LOOKUP_BATCH, batch, "reading a map")
        except BpfError as error:
            if error.number != errno.ENOENT:  # which means that the whole map was read
                raise
        [count] = struct.unpack_from("I", batch, _BATCH_COUNT_AT)
        return keys[:count], values[:count]

    def delete(self, keys: Table) -> None:
        keys = np.ascontiguousarray(keys)
        batch = _BATCH.pack(0, keys.ctypes.data, 0, len(keys), self.fd)
        with suppress(BpfError):  # a probe may have deleted one first
            bpf(Command.MAP_DELETE_BATCH, batch, "clearing a map")

    def close(self) -> None:
        os.close(self.fd)
        self.fd = -1


class RingBuffer:
    """Drains a ring of equal-sized records as one array, with no call for each record."""

    _BUSY = 1 << 31

    def __init__(self, ring: Map, dtype: np.dtype[Any]) -> None:
        page, self._size = mmap.PAGESIZE, ring.capacity
        self._consumer = memoryview(mmap.mmap(ring.fd, page)).cast("Q")
        # Mapped twice in a row a read would never wrap, but the pages would count twice.
        self._data = mmap.mmap(ring.fd, page + self._size, prot=mmap.PROT_READ, offset=page)
        self._producer = memoryview(self._data)[:8].cast("Q")
        self._record = np.dtype([("length", "u4"), ("page", "u4"), ("value", dtype)])

    @property
    def is_empty(self) -> bool:
        return self._producer[0] == self._consumer[0]

    @property
    def is_filling(self) -> bool:
        return self._producer[0] - self._consumer[0] > self._size // 3

    def drain(self) -> Table:
        position = self._consumer[0]
        count = (self._producer[0] - position) // self._record.itemsize
        start, size_bytes = mmap.PAGESIZE + position % self._size, count * self._record.itemsize
        data = self._data[start : start + size_bytes]
        data += self._data[mmap.PAGESIZE : mmap.PAGESIZE + size_bytes - len(data)]
        records = np.frombuffer(data, self._record)
        busy = np.flatnonzero(records["length"] & self._BUSY)
        done = records["value"][: busy[0] if len(busy) else count]
        values: Table = done.view(f"V{done.itemsize}").copy().view(done.dtype)  # not field by field
        self._consumer[0] = position + len(values) * self._record.itemsize
        return values
