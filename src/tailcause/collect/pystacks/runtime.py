"""Finds the Python in a process, and opens its memory."""

import os
import re
from typing import BinaryIO

from elftools.elf.elffile import ELFFile

from tailcause.collect import untrusted
from tailcause.collect.bpf.symbols import Mapping, code_mappings
from tailcause.collect.pystacks.layout import layouts
from tailcause.collect.pystacks.memory import Memory

_INTERPRETER = r"/(lib)?python[^/]*$"
# Before Py_Version, a release is known by a function that it added.
_ADDED = {"Py_NewRef": 10, "PyCMethod_New": 9, "Py_BytesMain": 8}
_RELEASE_CANDIDATE = 0xC
_MOST_FILES, _MOST_REMEMBERED = 4, 64
_symbols: dict[tuple[object, ...], dict[str, int]] = {}


class UnknownBuildError(Exception):
    """It is a Python, and not one whose layout is known."""


def find(pid: int, memory_fd: int) -> tuple[Memory, int] | None:
    """Its memory and the address of `_PyRuntime`, or None if it is no CPython."""
    program = re.escape(os.readlink(f"/proc/{pid}/exe"))
    mappings = code_mappings(pid, re.compile(f"{_INTERPRETER}| {program}$"))
    for mapping in mappings[:_MOST_FILES]:
        found = {name: mapping.start + at for name, at in _symbols_of(mapping).items()}
        if "_PyRuntime" not in found:
            continue
        minor = next((minor for name, minor in _ADDED.items() if name in found), 0)
        if "Py_Version" in found:
            level, _, minor, major = os.pread(memory_fd, 4, found["Py_Version"]).ljust(4, b"\0")
            if major != 3 or level >> 4 < _RELEASE_CANDIDATE:
                raise UnknownBuildError
        if minor not in layouts():
            raise UnknownBuildError
        return Memory(memory_fd, layouts()[minor]), found["_PyRuntime"]
    return None


def _symbols_of(mapping: Mapping) -> dict[str, int]:
    if (file := mapping.library.open()) is None:
        return {}
    with file:
        key = mapping.library.identity, mapping.offset, os.fstat(file.fileno()).st_ctime_ns
        if key not in _symbols:
            if len(_symbols) > _MOST_REMEMBERED:
                _symbols.clear()
            _symbols[key] = _parse(file, mapping.offset)
        return _symbols[key]


def _parse(file: BinaryIO, mapped_offset: int) -> dict[str, int]:
    """Each symbol's distance from the start of the mapping."""
    try:
        elf = ELFFile(untrusted.Metered(file))
        hashes = elf.get_section_by_name(".gnu.hash") or elf.get_section_by_name(".hash")
        code = next(
            segment
            for segment in elf.iter_segments("PT_LOAD")
            if segment["p_flags"] & 1 and mapped_offset < segment["p_offset"] + segment["p_filesz"]
        )
        start = code["p_vaddr"] - code["p_offset"] + mapped_offset
        symbols = {name: hashes.get_symbol(name) for name in ("_PyRuntime", "Py_Version", *_ADDED)}
        return {
            name: symbol["st_value"] - start
            for name, symbol in symbols.items()
            if symbol is not None and symbol["st_shndx"] != "SHN_UNDEF"
        }
    except Exception:  # the parser may raise anything on a file that a job made up
        return {}
