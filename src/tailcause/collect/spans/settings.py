"""A ring's settings as notes, with the CPUs that its process is allowed."""

import os
from collections.abc import Iterator
from contextlib import suppress

from tailcause.model.notes import SETTINGS, Settings


def notes(t_ns: int, pid: int, text: str) -> Iterator[Settings]:
    kind, *pairs = text.split("\t")
    if kind in SETTINGS:
        yield Settings(t_ns, pid, kind, dict(pair.partition("=")[::2] for pair in pairs))
    if kind == "threads":
        with suppress(OSError):
            yield Settings(
                t_ns,
                pid,
                "cpus",
                {"allowed": " ".join(map(str, sorted(os.sched_getaffinity(pid))))},
            )
