"""Takes paths and addresses out of notes, for a recording that will be shared."""

import hashlib
import os
import re
from dataclasses import replace

from tailcause.model import launch
from tailcause.model.notes import (
    Label,
    Note,
    Position,
    Rank,
    Series,
    Settings,
    Task,
    Unobserved,
    Uses,
)
from tailcause.model.signals import SERVER_SIGNALS
from tailcause.model.sites import OBJECT
from tailcause.model.waits import waits_of

_IN_PROSE = re.compile(r"\w+://\S+|\b\d+(\.\d+){3}(:\d+)?|(?<![\w.])/(?!proc/|sys/|metrics\b)\S+")
_SERVERS = {signal.value for signal in SERVER_SIGNALS}


class Pathless:
    def __init__(self) -> None:
        self._salt = os.urandom(16)

    def _alias(self, path: str) -> str:
        """Level by level, as it matters which cgroup lies below which."""
        levels = (level.encode(errors="replace") for level in path.split("/"))
        digests = (x and hashlib.blake2s(x, digest_size=4, key=self._salt).digest() for x in levels)
        return "/".join(digest.hex() for digest in digests)

    def __call__(self, notes: list[Note]) -> list[Note]:
        return [self._of(n) for n in notes if not (isinstance(n, Label) and n.kind == OBJECT)]

    def _of(self, note: Note) -> Note:
        match note:
            case Task(cgroup=str(path)):
                return replace(note, cgroup=self._alias(path))
            case Uses(kind="cgroup" | "server"):
                return replace(note, names=list(map(self._alias, note.names)))
            case Series() if "/" in note.resource or note.signal in _SERVERS:
                return replace(note, resource=self._alias(note.resource))
            case Label(kind="mount"):
                return replace(note, text=f"mount {note.id}")
            case Rank():
                return replace(note, job=launch.without_address(note.job))
            case Position():
                return without_paths(note)
            case Settings(of="recompiled"):
                guards = {k: _IN_PROSE.sub("(left out)", v) for k, v in note.values.items()}
                return replace(note, values=guards)
            case Unobserved():
                return replace(note, text=_IN_PROSE.sub("(left out)", note.text))
        return note


def without_paths(position: Position) -> Position:
    waits = [one._replace(object="") for one in waits_of(position)]
    return replace(position, job=launch.without_address(position.job), waits=waits)
