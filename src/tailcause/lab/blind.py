"""Removes telling names from telemetry, for scoring and for sharing a recording."""

from dataclasses import replace

from tailcause.analysis.startup import COMPILERS
from tailcause.model.notes import Label, Note, Origin, Series, Task, Uses
from tailcause.model.telemetry import Telemetry

# The diagnosis needs these, and they are the same on every host.
_KERNEL_THREADS = ("ksoftirqd", "kswapd", "kcompactd", "khugepaged", "kworker")


def blind(telemetry: Telemetry) -> Telemetry:
    aliases: dict[tuple[str, str], str] = {}

    def alias(kind: str, text: str) -> str:
        return aliases.setdefault((kind, text), f"{kind}{len(aliases)}")

    def path(text: str) -> str:
        """Level by level, as it matters which cgroup lies below which."""
        return "/".join(level and alias("cgroup", level) for level in text.split("/"))

    def comm(task: Task, text: str) -> str:
        known = (name for name in _KERNEL_THREADS if task.is_kernel and text.startswith(name))
        return next(known, None) or (text if text in COMPILERS else alias("name", text))

    def blinded(note: Note) -> Note:
        if isinstance(note, Task):
            names = {"comm": comm(note, note.comm), "process_comm": comm(note, note.process_comm)}
            cgroup = note.cgroup and path(note.cgroup)
            return replace(
                note,
                comm=names["comm"],
                process_comm=names["process_comm"],
                cgroup=cgroup,
                owner=None,
            )
        if isinstance(note, Uses) and note.kind == "cgroup":
            return replace(note, names=list(map(path, note.names)))
        if isinstance(note, Series) and note.resource.startswith("/"):
            return replace(note, resource=path(note.resource))
        if isinstance(note, Label) and note.kind in ("mount", "link"):
            return replace(note, text=alias(note.kind, note.text))
        if (
            isinstance(note, Label)
            and note.kind == "stack"
            and not note.text.startswith("wait (threading")
        ):
            return replace(note, text=alias("stack", note.text))
        return replace(note, host="host") if isinstance(note, Origin) else note

    return Telemetry(telemetry.tables, [blinded(note) for note in telemetry.notes])
