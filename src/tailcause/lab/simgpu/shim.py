"""Writes a shared library whose functions all return 0, with no compiler or linker."""

import platform
import struct
from collections.abc import Sequence
from pathlib import Path

# The ELF number of each machine, and its code for `return 0`.
_MACHINES = {"x86_64": (62, "31c0c3"), "aarch64": (183, "000080d2c0035fd6")}
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE = 1, 4, 5, 6, 10, 11
_GLOBAL_FUNCTION = 0x12
_CODE_AT, _TABLES_AT, _PAGE = 256, 272, 1 << 16


def write(path: Path, functions: Sequence[str] = (), needed: Sequence[str] = ()) -> None:
    """`needed` names the libraries that are loaded with it."""
    machine, code = _MACHINES[platform.machine()]
    strings, places = b"\0", {}
    for name in (*functions, *needed):
        places[name] = len(strings)
        strings += name.encode() + b"\0"
    symbols = bytes(24) + b"".join(
        struct.pack("<IBBHQQ", places[name], _GLOBAL_FUNCTION, 0, 1, _CODE_AT, 0)
        for name in functions
    )
    hashes = _hash_table(functions)
    hashes_at = _TABLES_AT + len(symbols)
    tags = [(_NEEDED, places[name]) for name in needed]
    tags += [(_SYMBOLS, _TABLES_AT), (_SYMBOL_SIZE, 24), (_HASH, hashes_at)]
    tags += [(_STRINGS, hashes_at + len(hashes)), (_STRINGS_SIZE, len(strings)), (0, 0)]
    dynamic = b"".join(struct.pack("<QQ", *tag) for tag in tags)

    tables = symbols + hashes + strings
    tables += bytes(-len(tables) % 16)
    dynamic_at = _TABLES_AT + len(tables)
    size = dynamic_at + len(dynamic)
    head = b"\x7fELF\2\1\1" + bytes(9)
    head += struct.pack("<HHIQQQIHHHHHH", 3, machine, 1, 0, 64, 0, 0, 64, 56, 3, 64, 0, 0)
    # The loader may write to the dynamic section, so the one segment is writable too.
    head += struct.pack("<IIQQQQQQ", _LOAD, 7, 0, 0, 0, size, size, _PAGE)
    head += struct.pack("<IIQQQQQQ", _DYNAMIC, 6, *[dynamic_at] * 3, *[len(dynamic)] * 2, 8)
    head += struct.pack("<IIQQQQQQ", _STACK, 6, 0, 0, 0, 0, 0, 16)
    head = head.ljust(_CODE_AT, b"\0") + bytes.fromhex(code)
    path.write_bytes(head.ljust(_TABLES_AT, b"\0") + tables + dynamic)


def _hash_table(names: Sequence[str]) -> bytes:
    buckets, chains = [0] * (len(names) + 1), [0]
    for number, name in enumerate(names, 1):
        value = 0
        for byte in name.encode():
            value = (value << 4) + byte
            value = (value ^ (value >> 24 & 0xF0)) & 0xFFFFFFF
        bucket = value % len(buckets)
        chains.append(buckets[bucket])
        buckets[bucket] = number
    words = [len(buckets), len(chains), *buckets, *chains]
    return struct.pack(f"<{len(words)}I", *words)
