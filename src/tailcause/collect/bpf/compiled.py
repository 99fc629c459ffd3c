"""Reads the compiled probes, and links each program with the functions and maps that it uses."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from elftools.elf.elffile import ELFFile

from tailcause.collect.bpf.btf import Btf, Kind, Type
from tailcause.collect.bpf.fields import INSTRUCTION, Fields, Question, Use
from tailcause.collect.bpf.maps import Definition
from tailcause.model.tables import Table

_SHARED, _MAPS = ".text", ".maps"
_CALL = b"\x85\x10"  # of one of our own functions
_IS_MAP, _IS_IN_MAP = 1 << 4, 2 << 4  # how a wide load says what its constant is
_ARRAY, _SOCKET_STORAGE, _IS_READ_ONLY = 2, 24, 1 << 7
_SYMBOL, _RELOCATION = struct.Struct("IBxHQQ"), struct.Struct("Q4xI")
_SYMBOL_TYPE, _IS_FUNCTION, _IS_CODE = 15, 2, 4
_WORD = INSTRUCTION.size

_Place = tuple[str, int]  # a section, and the bytes into it


class _Symbol(NamedTuple):
    name: str
    section: str
    at: int
    size_bytes: int
    is_function: bool


@dataclass
class Linked:
    """What the kernel takes. Each record of a function or a line begins with its instruction."""

    code: bytearray = field(default_factory=bytearray)
    functions: bytearray = field(default_factory=bytearray)
    lines: bytearray = field(default_factory=bytearray)


class Compiled:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            sections = list(ELFFile(file).iter_sections())
            self._contents = {x.name: x.data() for x in sections if "debug" not in x.name}
        texts = self._contents[".strtab"]
        self._symbols = [
            _Symbol(
                texts[name : texts.index(0, name)].decode(),
                sections[index].name if index < len(sections) else "",
                at,
                size_bytes,
                info & _SYMBOL_TYPE == _IS_FUNCTION,
            )
            for name, info, index, at, size_bytes in _SYMBOL.iter_unpack(self._contents[".symtab"])
        ]
        self._functions = {(x.section, x.at): x for x in self._symbols if x.is_function}
        self._programs = {x.name: x for x in self._functions.values() if x.section != _SHARED}
        self.sections = {name: program.section for name, program in self._programs.items()}
        self.licence: bytes = self._contents["license"]
        self.btf = Btf(self._contents[".BTF"])
        self._references = {
            (section.name, at): self._symbols[index]
            for section in sections
            if section["sh_flags"] & _IS_CODE
            for at, index in _RELOCATION.iter_unpack(self._contents.get(f".rel{section.name}", b""))
        }
        self._types, self._lines, self._uses = map(self._notes, range(3))

    def _notes(self, table: int) -> dict[str, Table]:
        """One of the tables in .BTF.ext, by section. Each row begins with its instruction."""
        data, found = self._contents[".BTF.ext"], {}
        [header_bytes] = struct.unpack_from("4xI", data)
        start, size_bytes = struct.unpack_from("II", data, 8 + 8 * table)
        words = np.frombuffer(data, "u4", size_bytes // 4, header_bytes + start)
        length, at = int(words[0]) // 4, 1
        while at < len(words):
            name, count = words[at : at + 2].tolist()
            found[self.btf.text(name)] = words[at + 2 :][: count * length].reshape(count, length)
            at += 2 + count * length
        return found

    def _data_sections(self) -> Iterator[Type]:
        return (one for one in self.btf if one.kind == Kind.SECTION)

    def types(self) -> bytes:
        """Our BTF, with the places of the variables, which the compiler leaves to a linker."""
        data = bytearray(self._contents[".BTF"])
        places = {symbol.name: symbol.at for symbol in self._symbols}
        for section in self._data_sections():
            variables = sorted(
                (places[self.btf[variable].name], variable, size_bytes)
                for variable, _, size_bytes in self.btf.items(section)
            )
            words = [len(self._contents[section.name])]
            for at, variable, size_bytes in variables:
                words += variable, at, size_bytes
            struct.pack_into(
                f"{len(words)}I", data, self.btf.types_at + 4 * (section.rest_at - 1), *words
            )
        return bytes(data)

    def maps(self, btf_fd: int) -> dict[str, Definition]:
        """Each section of variables is also a map, of one element."""
        [section] = (one for one in self._data_sections() if one.name == _MAPS)
        variables = (self.btf[variable] for variable, *_ in self.btf.items(section))
        found = {one.name: self._definition(one, btf_fd) for one in variables}
        for name, contents in self._contents.items():
            if name.startswith((".rodata", ".data", ".bss")):
                flags = _IS_READ_ONLY if is_constant(name) else 0
                found[name] = Definition(_ARRAY, 4, len(contents), 1, flags)
        return found

    def variables(self, section: str) -> bytes:
        return bytes(self._contents[section])

    def _definition(self, variable: Type, btf_fd: int) -> Definition:
        """As MAP in c/bpf.h has it, each member points to a type, or to an array of that length."""
        btf = self.btf
        members = btf.members(btf.plain(variable.operand))
        types = {member.name: btf.plain(member.type_id).operand for member in members}
        kind, capacity, flags = (
            btf.elements(btf[types[name]])[1] if name in types else 0
            for name in ("type", "max_entries", "map_flags")
        )
        key, value = types.get("key", 0), types.get("value", 0)
        described = (btf_fd, key, value) if kind == _SOCKET_STORAGE else (0, 0, 0)
        sizes_bytes = btf.size_bytes(key), btf.size_bytes(value)
        return Definition(kind, *sizes_bytes, capacity, flags, described)

    def link(self, name: str, fields: Fields, fd_of_map: Callable[[str], int]) -> Linked:
        """The program, and after it each function that it calls, however indirectly."""
        linked, functions = Linked(), [self._programs[name]]
        code, starts, calls = linked.code, dict[_Symbol, int](), dict[int, _Symbol]()
        for function in functions:  # which grows meanwhile
            starts[function] = start = len(code)
            code += self._contents[function.section][function.at :][: function.size_bytes]
            linked.functions += _about(function, self._types, start).tobytes()
            linked.lines += _about(function, self._lines, start).tobytes()
            for index, type_id, path, asked in _about(function, self._uses, start).tolist():
                use = Use(type_id, self.btf.text(path), Question(asked))
                fields.correct(code, index * _WORD, use)
            for at in range(start, len(code), _WORD):
                place = function.section, function.at + at - start
                if code.startswith(_CALL, at):
                    calls[at] = self._callee(place, INSTRUCTION.unpack_from(code, at)[3])
                    if calls[at] not in functions:
                        functions.append(calls[at])
                elif symbol := self._references.get(place):
                    _point_to(code, at, symbol, fd_of_map)
        for at, callee in calls.items():
            struct.pack_into("i", code, at + 4, (starts[callee] - at) // _WORD - 1)
        return linked

    def _callee(self, place: _Place, distance: int) -> _Symbol:
        """The distance is from a symbol if the call has one, and else from the call."""
        start = self._references[place].at if place in self._references else place[1]
        return self._functions[_SHARED, start + (distance + 1) * _WORD]


def _about(function: _Symbol, notes: dict[str, Table], start: int) -> Table:
    """A function's rows, with the numbers that its instructions have once it begins at `start`."""
    rows = notes.get(function.section, np.zeros((0, 4), "u4"))
    rows = rows[(rows[:, 0] >= function.at) & (rows[:, 0] < function.at + function.size_bytes)]
    rows[:, 0] = (rows[:, 0] - function.at + start) // _WORD
    return rows


def is_constant(section: str) -> bool:
    return section.startswith(".rodata")


def _point_to(code: bytearray, at: int, symbol: _Symbol, fd_of_map: Callable[[str], int]) -> None:
    """Makes a wide load give a map, or the address of a variable."""
    is_map, offset = symbol.section == _MAPS, INSTRUCTION.unpack_from(code, at)[3]
    code[at + 1] |= _IS_MAP if is_map else _IS_IN_MAP
    struct.pack_into("i", code, at + 4, fd_of_map(symbol.name if is_map else symbol.section))
    if not is_map:
        struct.pack_into("i", code, at + 12, symbol.at + offset)
