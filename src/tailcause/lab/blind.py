"""Removes telling names from telemetry, for scoring and for sharing a recording."""

import re
from dataclasses import replace

from tailcause.analysis.compare.startup import COMPILERS
from tailcause.model.notes import Label, Note, Origin, Series, Task, Uses
from tailcause.model.sites import DRIVER_THREAD, FRAME_SEPARATOR, OBJECT, STACK
from tailcause.model.telemetry import Telemetry

# The diagnosis needs these, and they are the same on every host.
_KERNEL_THREADS = ("ksoftirqd", "kswapd", "kcompactd", "khugepaged", "kworker")
_PYTHONS_OWN = re.compile(r".*\((threading|queue)\.py:\d+\)$|\(\d+ more\)$")
_FRAME = re.compile(r"(.*) \((.*?)(:\d+)?\)$")


def blind(telemetry: Telemetry) -> Telemetry:
    return Aliases().hide(telemetry)


class Aliases:
    def __init__(self) -> None:
        self._aliases: dict[tuple[str, str], str] = {}

    def hide(self, telemetry: Telemetry) -> Telemetry:
        return Telemetry(telemetry.tables, list(map(self._note, telemetry.notes)))

    def reveal(self, text: str) -> str:
        """For the scorer, once the diagnosis is done."""
        names = {alias: name for (_, name), alias in self._aliases.items()}
        return re.sub(r"[a-z]+\d+", lambda word: names.get(word[0], word[0]), text)

    def _alias(self, kind: str, text: str) -> str:
        return self._aliases.setdefault((kind, text), f"{kind}{len(self._aliases)}")

    def _path(self, text: str, kind: str = "cgroup") -> str:
        """Level by level, as it matters what lies below what."""
        return "/".join(x if x in ("", "*") else self._alias(kind, x) for x in text.split("/"))

    def _comm(self, task: Task, text: str) -> str:
        known = (name for name in _KERNEL_THREADS if task.is_kernel and text.startswith(name))
        is_needed = text in COMPILERS or DRIVER_THREAD.match(text)
        return next(known, None) or (text if is_needed else self._alias("name", text))

    def _frame(self, text: str) -> str:
        if _PYTHONS_OWN.match(text):
            return text
        if not (parts := _FRAME.match(text)):
            return self._alias("stack", text)
        function, file, line = parts.groups("")
        return f"{self._alias('function', function)} ({self._alias('file', file)}{line})"

    def _label(self, label: Label) -> Label:
        if label.kind == STACK:
            frames = FRAME_SEPARATOR.join(map(self._frame, label.text.split(FRAME_SEPARATOR)))
            without_thread = " ".join(label.detail.split(" ")[:2])
            return replace(label, text=frames, detail=without_thread)
        if label.kind == OBJECT:
            return replace(label, text=self._path(label.text, OBJECT))
        if label.kind in ("mount", "link"):
            return replace(label, text=self._alias(label.kind, label.text))
        return label

    def _note(self, note: Note) -> Note:
        match note:
            case Task():
                return replace(
                    note,
                    comm=self._comm(note, note.comm),
                    process_comm=self._comm(note, note.process_comm),
                    cgroup=note.cgroup and self._path(note.cgroup),
                    owner=None,
                )
            case Uses(kind="cgroup"):
                return replace(note, names=list(map(self._path, note.names)))
            case Series() if note.resource.startswith("/"):
                return replace(note, resource=self._path(note.resource))
            case Label():
                return self._label(note)
            case Origin():
                return replace(note, host="host")
        return note
