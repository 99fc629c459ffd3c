"""Finds the fields that the probes read in this kernel's structs, and corrects their code.

The compiler notes each instruction that depends on a struct's layout, with a question about it:
see "CO-RE Relocations" in the kernel's Documentation/bpf/llvm_reloc.rst.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

from tailcause.collect.bpf.btf import Btf, Kind, Member, Type
from tailcause.collect.bpf.kernel import BpfError

INSTRUCTION = struct.Struct("BBhi")  # the operation, two registers, an offset and a constant
_CLASS, _WIDE_LOAD, _MEMORY_CLASSES = 7, 0x18, (1, 2, 3)
_WIDTH, _WIDTH_CODES = 0x18, {1: 0x10, 2: 0x08, 4: 0x00, 8: 0x18}
# A call of a helper that no kernel has. The verifier minds it only if it can be reached.
NO_SUCH_HELPER = 0xBAD2310
_DEAD_END = INSTRUCTION.pack(0x85, 0, 0, NO_SUCH_HELPER)
_ALIKE = ({Kind.STRUCT, Kind.UNION}, {Kind.ENUM, Kind.ENUM64})


class Question(IntEnum):
    OFFSET = 0
    SIZE = 1
    EXISTS = 2
    LEFT_SHIFT = 4
    RIGHT_SHIFT = 5
    ENUM_VALUE = 11


class Use(NamedTuple):
    """`path` has an index for each step into the probes' own declaration of the type."""

    type_id: int
    path: str
    question: Question


class _Answer(NamedTuple):
    value: int
    # The width of a load, if the kernel's field has another than ours. 0: it cannot be loaded.
    width_bytes: int | None = None


def _alike(kind: Kind) -> set[Kind]:
    return next((kinds for kinds in _ALIKE if kind in kinds), {kind})


class Fields:
    def __init__(self, own: Btf, kernel: Btf) -> None:
        self._own, self._kernel = own, kernel
        self._twins: dict[int, list[int]] = {}
        self._members: dict[Type, dict[str, Member]] = {}
        self._answers: dict[Use, _Answer | None] = {}

    def correct(self, code: bytearray, at: int, use: Use) -> None:
        if use not in self._answers:
            self._answers[use] = self._answer(use)
        answer = self._answers[use]
        operation, registers = code[at : at + 2]
        is_memory, is_wide = operation & _CLASS in _MEMORY_CLASSES, operation == _WIDE_LOAD
        if answer is None or (is_memory and (answer.width_bytes == 0 or answer.value >= 1 << 15)):
            dead_end = _DEAD_END * (2 if is_wide else 1)
            code[at : at + len(dead_end)] = dead_end
        elif is_memory:
            if answer.width_bytes:
                operation = operation & ~_WIDTH | _WIDTH_CODES[answer.width_bytes]
            struct.pack_into("BBh", code, at, operation, registers, answer.value)
        else:
            struct.pack_into("I", code, at + 4, answer.value % 2**32)
            if is_wide:
                struct.pack_into("I", code, at + 12, answer.value >> 32)

    def _answer(self, use: Use) -> _Answer | None:
        root = self._own[use.type_id]
        if use.type_id not in self._twins:
            # What follows three underscores tells our declarations of one struct apart.
            name = root.name.partition("___")[0]
            self._twins[use.type_id] = self._kernel.find(name, *_alike(root.kind))
        answers = {self._answer_for(use, twin) for twin in self._twins[use.type_id]} - {None}
        if len(answers) > 1:
            raise BpfError(f"the kernel has two types named {root.name}, which differ")
        if answers:
            return answers.pop()
        return _Answer(0) if use.question == Question.EXISTS else None

    def _answer_for(self, use: Use, twin: int) -> _Answer | None:
        steps = [int(step) for step in use.path.split(":")]
        if use.question == Question.ENUM_VALUE:
            name = list(self._own.constants(self._own.plain(use.type_id)))[steps[0]]
            value = self._kernel.constants(self._kernel.plain(twin)).get(name)
            return None if value is None else _Answer(value)
        if (found := self._follow(use.type_id, twin, steps)) is None:
            return None
        own_id, field = found
        offset_bytes, size_bytes = self._smallest_load(field)
        if use.question == Question.OFFSET:
            return _Answer(offset_bytes, self._other_width(own_id, field))
        width_bits = field.width_bits or 8 * size_bytes
        values = {
            Question.SIZE: size_bytes,
            Question.EXISTS: 1,
            Question.LEFT_SHIFT: 64 - (field.offset_bits - 8 * offset_bytes + width_bits),
            Question.RIGHT_SHIFT: 64 - width_bits,
        }
        return _Answer(values[use.question])

    def _follow(self, own_id: int, twin: int, steps: list[int]) -> tuple[int, Member] | None:
        """Our type for the field, and the kernel's field, with its offset from the outermost."""
        own, kernel = self._own, self._kernel
        field = Member("", twin, 8 * steps[0] * kernel.size_bytes(twin))
        for step in steps[1:]:
            ours, theirs = own.plain(own_id), kernel.plain(field.type_id)
            if ours.kind == Kind.ARRAY:
                own_id, (element, count) = own.elements(ours)[0], kernel.elements(theirs)
                if 0 < count <= step:  # one of no length goes on past the end of its struct
                    return None
                inner = Member("", element, 8 * step * kernel.size_bytes(element))
            else:
                name, own_id, *_ = own.members(ours)[step]
                if not name:
                    continue
                if name not in (members := self._members_of(theirs)):
                    return None
                inner = members[name]
            if kernel.plain(inner.type_id).kind not in _alike(own.plain(own_id).kind):
                return None
            field = inner._replace(offset_bits=field.offset_bits + inner.offset_bits)
        return own_id, field

    def _members_of(self, outer: Type) -> dict[str, Member]:
        """With those of the nameless structs and unions inside it."""
        if outer not in self._members:
            found = self._members[outer] = {}
            for member in self._kernel.members(outer):
                if member.name:
                    found[member.name] = member
                elif (inner := self._kernel.plain(member.type_id)).kind in _alike(Kind.STRUCT):
                    for name, one in self._members_of(inner).items():
                        found[name] = one._replace(offset_bits=member.offset_bits + one.offset_bits)
        return self._members[outer]

    def _smallest_load(self, field: Member) -> tuple[int, int]:
        """The offset and size in bytes of an aligned load that holds all of a field."""
        size_bytes = self._kernel.size_bytes(field.type_id)
        if not field.width_bits:
            return field.offset_bits // 8, size_bytes
        while field.offset_bits % (8 * size_bytes) + field.width_bits > 8 * size_bytes:
            size_bytes *= 2
        return field.offset_bits // (8 * size_bytes) * size_bytes, size_bytes

    def _other_width(self, own_id: int, field: Member) -> int | None:
        own, kernel = self._own, self._kernel
        ours, theirs = own.plain(own_id), kernel.plain(field.type_id)
        while ours.kind == theirs.kind == Kind.ARRAY:  # a load takes one element
            ours = own.plain(own.elements(ours)[0])
            theirs = kernel.plain(kernel.elements(theirs)[0])
        if field.width_bits or ours.kind == Kind.POINTER or ours.operand == theirs.operand:
            return None
        # A load of another width would lose a sign.
        can_change = own.is_unsigned(ours) and kernel.is_unsigned(theirs)
        return theirs.operand if can_change and theirs.operand in _WIDTH_CODES else 0
