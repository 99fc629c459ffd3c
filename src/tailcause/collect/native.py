"""Names the library and the function at an address in a process. It unwinds nothing."""

import os
import time
from bisect import bisect_right
from contextlib import suppress

import numpy as np
from elftools.elf.elffile import ELFFile

from tailcause.collect.bpf.symbols import Library, Mapping, code_mappings
from tailcause.collect.mangling import Demangler
from tailcause.collect.untrusted import Metered
from tailcause.model.sites import INTERPRETER

_SYMBOL = np.dtype(
    {"names": ["name", "info", "section", "at", "size"], "formats": ["u4", "u2", "u2", "u8", "u8"]}
)
_FUNCTION, _TYPE_BITS = 2, 15
_MAX_TABLE_BYTES, _MAX_NAME_BYTES, _MAX_NAME_CHARS = 32 << 20, 1024, 160
_MAX_LIBRARIES, _MAX_PROCESSES = 32, 256
_MAX_HELD_BYTES, _MAX_HELD_MAPPINGS = 16 << 20, 16_384
_REREAD_S = 2
_READING_SHARE, _BURST_S = 0.02, 2  # of our time, for new libraries


class _Symbols:
    """One file's functions, as arrays: a framework has hundreds of thousands."""

    def __init__(self, library: Library) -> None:
        self._table, self._names_at = np.zeros(0, _SYMBOL), 0
        self._segments: list[tuple[int, int, int]] = []
        self._starts = self._table["at"]
        self._file = library.open()
        with suppress(Exception):  # the file is the job's, and may hold anything
            if self._file:
                self._read(ELFFile(Metered(self._file)), self._file.fileno())
        self.size_bytes = self._table.nbytes + self._starts.nbytes

    def _read(self, elf: ELFFile, fd: int) -> None:
        section = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        if elf.elfclass == 64 and section["sh_size"] <= _MAX_TABLE_BYTES:
            loaded = elf.iter_segments("PT_LOAD")
            self._segments = [(s["p_offset"], s["p_filesz"], s["p_vaddr"]) for s in loaded]
            self._names_at = section.stringtable["sh_offset"]
            table = np.frombuffer(os.pread(fd, section["sh_size"], section["sh_offset"]), _SYMBOL)
            table = table[(table["info"] & _TYPE_BITS == _FUNCTION) & (table["size"] > 0)]
            self._table = table[np.argsort(table["at"])]
            self._starts = np.ascontiguousarray(self._table["at"])

    def name(self, offset: int) -> bytes:
        """Empty between the known functions, where the nearest one would be a guess."""
        for start, size, address in self._segments:
            if self._file and 0 <= offset - start < size:
                at = address + offset - start
                if (row := int(self._starts.searchsorted(np.uint64(at % 2**64), "right")) - 1) < 0:
                    break
                name_at, *_, first, length = self._table[row].tolist()
                if at < first + length:
                    with suppress(OSError, OverflowError):
                        place = self._names_at + name_at
                        return os.pread(self._file.fileno(), _MAX_NAME_BYTES, place).split(b"\0")[0]
        return b""

    def close(self) -> None:
        if self._file:
            self._file.close()


class Native:
    def __init__(self) -> None:
        self._maps: dict[int, tuple[float, list[Mapping]]] = {}
        self._symbols: dict[tuple[str, int], _Symbols] = {}
        self._spent_until_s, self._demangler = 0.0, Demangler()

    def name(self, pid: int, address: int) -> tuple[str, str]:
        """The library and the function, each empty if it is not known."""
        if (mapping := self._mapping(pid, address)) is None:
            return "", ""
        library = mapping.library
        if INTERPRETER.match(library.name):  # Python's stack says more than its own functions
            return library.name, ""
        if (symbols := self._symbols.pop(library.identity, None)) is None:
            if self._spent_until_s > time.monotonic() + _BURST_S / _READING_SHARE:
                return library.name, ""
            symbols = self._read(library)
        self._symbols[library.identity] = symbols
        name = self._demangler.name(symbols.name(address - mapping.start + mapping.offset))
        return library.name, name.decode(errors="replace")[:_MAX_NAME_CHARS]

    def _read(self, library: Library) -> _Symbols:
        before_s, symbols = time.thread_time(), _Symbols(library)
        cost_s = (time.thread_time() - before_s) / _READING_SHARE
        self._spent_until_s = max(self._spent_until_s, time.monotonic()) + cost_s
        held = self._symbols.values()
        while len(held) >= _MAX_LIBRARIES or sum(x.size_bytes for x in held) > _MAX_HELD_BYTES:
            self._symbols.pop(next(iter(self._symbols))).close()
        return symbols

    def _mapping(self, pid: int, address: int) -> Mapping | None:
        read_s, mappings = self._maps.get(pid, (-np.inf, []))
        at = bisect_right(mappings, address, key=lambda mapping: mapping.start) - 1
        if at >= 0 and address < mappings[at].end:
            return mappings[at]
        if time.monotonic() < read_s + _REREAD_S:
            return None
        held = self._maps.values()
        while len(held) >= _MAX_PROCESSES or sum(len(x) for _, x in held) > _MAX_HELD_MAPPINGS:
            del self._maps[next(iter(self._maps))]
        self._maps[pid] = time.monotonic(), code_mappings(pid)
        return self._mapping(pid, address)

    def forget(self, pid: int) -> None:
        """It is another program now."""
        self._maps.pop(pid, None)

    def close(self) -> None:
        self._demangler.close()
        for symbols in self._symbols.values():
            symbols.close()
