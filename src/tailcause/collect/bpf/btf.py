"""Reads BTF, in which the kernel and the compiled probes each describe their types.

The format is in the kernel's Documentation/bpf/btf.rst.
"""

import mmap
import struct
from array import array
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tailcause.collect.bpf.kernel import BpfError

_KERNELS = Path("/sys/kernel/btf/vmlinux")
_POINTER_BYTES = 8
_IS_SIGNED = 1 << 24


class Kind(IntEnum):
    VOID = 0
    INTEGER = 1
    POINTER = 2
    ARRAY = 3
    STRUCT = 4
    UNION = 5
    ENUM = 6
    DECLARATION = 7
    TYPEDEF = 8
    VOLATILE = 9
    CONST = 10
    RESTRICT = 11
    FUNCTION = 12
    PROTOTYPE = 13
    VARIABLE = 14
    SECTION = 15
    FLOAT = 16
    TAG = 17
    TYPE_TAG = 18
    ENUM64 = 19


# After the three words that every type has, so many for each of its items, or just once.
_ITEM_WORDS = {Kind.STRUCT: 3, Kind.UNION: 3, Kind.SECTION: 3, Kind.ENUM64: 3}
_ITEM_WORDS |= {Kind.ENUM: 2, Kind.PROTOTYPE: 2}
_FURTHER_WORDS = {Kind.INTEGER: 1, Kind.ARRAY: 3, Kind.VARIABLE: 1, Kind.TAG: 1}
_ALIASES = {Kind.TYPEDEF, Kind.VOLATILE, Kind.CONST, Kind.RESTRICT, Kind.TYPE_TAG}


class Type(NamedTuple):
    kind: Kind
    name: str
    operand: int  # its size in bytes, or the type that it refers to
    items: int
    has_flag: bool
    rest_at: int  # the index of its fourth word


class Member(NamedTuple):
    name: str
    type_id: int
    offset_bits: int
    width_bits: int = 0  # of a bit field


class Btf:
    """A kernel has over 100,000 types, so each is only located until it is asked for."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        start, types_at, types_bytes, texts_at = struct.unpack_from("4x4I", data)
        self._data, self._texts_at = data, start + texts_at
        self.types_at = start + types_at
        self.words = memoryview(data)[self.types_at : self.types_at + types_bytes].cast("I")
        self._starts = self._locate()
        self._name_offsets = np.frombuffer(self.words, "u4")[np.frombuffer(self._starts, "u4")]

    def _locate(self) -> "array[int]":
        each = [_ITEM_WORDS.get(kind, 0) for kind in Kind]
        once = [3 + _FURTHER_WORDS.get(kind, 0) for kind in Kind]
        starts, words, at, end = array("I"), self.words, 0, len(self.words)
        try:
            while at < end:
                starts.append(at)
                info = words[at + 1]
                kind = info >> 24 & 0x7F
                at += once[kind] + each[kind] * (info & 0xFFFFFF)
        except IndexError:
            raise BpfError("the kernel's BTF is in a newer format; upgrade tailcause") from None
        return starts

    def text(self, offset: int) -> str:
        start = self._texts_at + offset
        return self._data[start : self._data.find(b"\0", start)].decode(errors="replace")

    def __getitem__(self, type_id: int) -> Type:
        if not type_id:
            return Type(Kind.VOID, "", 0, 0, False, 0)
        at = self._starts[type_id - 1]
        name, info, operand = self.words[at : at + 3]
        kind, has_flag = Kind(info >> 24 & 0x7F), bool(info >> 31)
        return Type(kind, self.text(name), operand, info & 0xFFFFFF, has_flag, at + 3)

    def __iter__(self) -> Iterator[Type]:
        return (self[index + 1] for index in range(len(self._starts)))

    def find(self, name: str, *kinds: Kind) -> list[int]:
        """The ids of the types of that name. BTF stores each text once."""
        at = self._data.find(f"\0{name}\0".encode(), self._texts_at)
        if at < 0:
            return []
        ids = np.flatnonzero(self._name_offsets == at + 1 - self._texts_at) + 1
        return [type_id for type_id in ids.tolist() if self[type_id].kind in kinds]

    def plain(self, type_id: int) -> Type:
        """Without typedefs and qualifiers."""
        while (found := self[type_id]).kind in _ALIASES:
            type_id = found.operand
        return found

    def items(self, of: Type) -> list[list[int]]:
        count = _ITEM_WORDS.get(of.kind, 0)
        starts = (of.rest_at + index * count for index in range(of.items))
        return [self.words[at : at + count].tolist() for at in starts]

    def members(self, of: Type) -> list[Member]:
        """With the flag, the top byte of an offset is the width of a bit field."""
        return [
            Member(self.text(name), type_id, *(divmod(at, 1 << 24)[::-1] if of.has_flag else [at]))
            for name, type_id, at in self.items(of)
        ]

    def constants(self, of: Type) -> dict[str, int]:
        """An enum's values, as 64 bits without a sign."""
        if of.kind == Kind.ENUM64:
            return {self.text(name): high << 32 | low for name, low, high in self.items(of)}
        sign = of.has_flag << 31
        return {self.text(name): ((x ^ sign) - sign) % 2**64 for name, x in self.items(of)}

    def elements(self, of: Type) -> tuple[int, int]:
        """An array's type of element, and their number."""
        return self.words[of.rest_at], self.words[of.rest_at + 2]

    def size_bytes(self, type_id: int) -> int:
        found = self.plain(type_id)
        if found.kind == Kind.ARRAY:
            element, count = self.elements(found)
            return count * self.size_bytes(element)
        return _POINTER_BYTES if found.kind == Kind.POINTER else found.operand

    def is_unsigned(self, of: Type) -> bool:
        return of.kind == Kind.INTEGER and not self.words[of.rest_at] & _IS_SIGNED


def of_kernel() -> Btf:
    """In a mapping of its own, as the C library would keep so much memory once it was freed."""
    try:
        with _KERNELS.open("rb") as file:
            data = mmap.mmap(-1, _KERNELS.stat().st_size, mmap.MAP_PRIVATE)
            file.readinto(data)
        return Btf(data)
    except (OSError, ValueError):  # absent, or hidden behind an empty file
        raise BpfError(
            f"there is no {_KERNELS}; mount /sys, or use a kernel built with CONFIG_DEBUG_INFO_BTF"
        ) from None
