"""What a code object's tables say: the line of an instruction, and which loops only wait."""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

from tailcause.collect.pystacks.layout import Layout, layouts

_DOES_WORK = ("STORE", "DELETE", "FOR_ITER", "YIELD", "SEND", "RETURN", "RAISE")
_HIDES_ANOTHER = ("INSTRUMENTED", "ENTER_EXECUTOR", "?")
# A loop that calls anything else may be doing its work in that call. One that watches the clock
# waits for no one.
_TESTS = {
    *("sched_yield", "len", "exists", "is_set", "poll"),
    *("empty", "qsize", "query", "done", "ready", "locked", "is_alive", "is_completed"),
}


def line_of(table: bytes, first_line: int, offset: int, minor: int) -> int:
    """0 if the instruction at that many bytes has none."""
    if minor >= 11:
        return _located(table, first_line, offset)
    line, end = first_line, 0
    for length, step in zip(table[::2], memoryview(table).cast("b")[1::2], strict=False):
        end += length
        if minor < 10 and end > offset:
            break
        is_lineless = minor == 10 and step == -128
        line += 0 if is_lineless else step
        if end > offset:
            return 0 if is_lineless else line
    return line if table or minor < 10 else 0


def _located(table: bytes, line: int, offset: int) -> int:
    """The format is in CPython's InternalDocs/code_objects.md."""
    end = 0
    for at, byte in enumerate(table):
        if byte < 0x80:  # only an entry's first byte has the top bit
            continue
        kind, end = byte >> 3 & 15, end + 2 * ((byte & 7) + 1)
        if kind in (13, 14):
            number = 0
            for place, piece in enumerate(table[at + 1 : at + 7]):
                number |= (piece & 63) << 6 * place
                if not piece & 64:
                    break
            line += -(number >> 1) if number & 1 else number >> 1
        elif kind in (11, 12):
            line += kind - 10
        if end > offset:
            return 0 if kind == 15 else line
    return 0


class Code(Protocol):
    @property
    def co_code(self) -> bytes: ...
    @property
    def co_names(self) -> Sequence[str]: ...


class _Step(NamedTuple):
    name: str
    argument: int
    start: int
    end: int


def _steps(data: bytes, layout: Layout) -> Iterator[_Step]:
    at = high = 0
    while at + 1 < len(data):
        (name, caches), argument = layout.opcodes[data[at]], high | data[at + 1]
        high = (argument << 8) % 2**32 if name == "EXTENDED_ARG" else 0
        yield _Step(name, argument, at, at := at + 2 + 2 * caches)


def _target(jump: _Step, minor: int) -> int | None:
    """Of a jump that can go backwards."""
    if minor >= 11:
        return jump.end - 2 * jump.argument if "JUMP_BACKWARD" in jump.name else None
    if "JUMP" in jump.name and jump.name != "JUMP_FORWARD":
        return jump.argument * (2 if minor == 10 else 1)
    return None


def _is_test(step: _Step, following: _Step, names: Sequence[str], minor: int) -> bool:
    """Whether it loads one of those functions to call it, and not a value of that name."""
    if step.name not in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_GLOBAL", "LOAD_NAME"):
        return False
    has_flag = minor >= {"LOAD_GLOBAL": 11, "LOAD_ATTR": 12}.get(step.name, sys.maxsize)
    is_called = step.name != "LOAD_ATTR" or (has_flag and step.argument & 1)
    is_called = is_called or following.name.startswith(("PUSH_NULL", "PRECALL", "CALL"))
    index = step.argument >> has_flag
    return bool(is_called and index < len(names) and names[index] in _TESTS)


def empty_loops(code: Code, minor: int = sys.version_info.minor) -> Iterator[range]:
    """The offsets of the loops that only test a condition."""
    idle: list[_Step] = []  # the steps since the last that did work
    for step in _steps(code.co_code, layouts()[minor]):
        if step.name.startswith(_HIDES_ANOTHER):  # so where the next one begins is not known
            return
        if step.name.startswith(_DOES_WORK):
            idle.clear()
            continue
        idle = [*idle[-64:], step]
        if (target := _target(step, minor)) is not None and idle[0].start <= target <= step.start:
            body = [one for one in idle if one.start >= target]
            calls = sum(one.name.startswith("CALL") for one in body)
            pairs = pairwise(body)
            if calls <= sum(_is_test(*pair, code.co_names, minor) for pair in pairs):
                yield range(target, step.end)
