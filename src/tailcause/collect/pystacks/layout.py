"""Where each Python keeps what is read. `scripts/python-layouts` writes the table."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Layout:
    minor: int
    at: dict[str, int]  # offsets, in bytes
    opcodes: list[tuple[str, int]]  # each one's plain name, and the words of cache after it


@cache
def layouts() -> dict[int, Layout]:
    """By the minor version."""
    found = {}
    for minor, offsets in json.loads(Path(__file__).with_name("layouts.json").read_text()).items():
        parts = (text.partition("+") for text in offsets.pop("opcodes").split())
        opcodes = [(name, int(caches or 0)) for name, _, caches in parts]
        found[int(minor)] = Layout(int(minor), offsets, opcodes)
    return found
