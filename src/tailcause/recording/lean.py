"""Opens a long recording with little memory.

Finding incidents takes only the spans and their own threads. The rest matters around an incident,
and is read then, a segment at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from tailcause.model.notes import GpuFault, Rank, Task
from tailcause.model.tables import SECOND, Mask, Table, joined
from tailcause.model.telemetry import Telemetry
from tailcause.recording import format, reader

WORTHWHILE_BYTES = 5_000_000  # of ledger on disk: about ten minutes of a busy job
_BULKY = ("ledger", "usage", "signals", "gpu_calls")
_LONG_NS, _WRITE_DELAY_NS = SECOND, 6 * SECOND


@dataclass(frozen=True)
class _Segment:
    path: Path
    number: int
    first_ns: int
    last_ns: int


def read(parts: Sequence[Path]) -> Telemetry | None:
    """None for a short recording, or one whose diagnosis needs all of it."""
    ledgers = [file for part in parts for file in part.glob(f"*.ledger{format.SUFFIX}")]
    if sum(file.stat().st_size for file in ledgers) < WORTHWHILE_BYTES:
        return None
    pieces = sorted(
        ((reader.read(part, leave_out=_BULKY), part) for part in parts),
        key=lambda piece: piece[0]["clock"]["t_ns"][0],
    )
    light = Telemetry.join(piece for piece, _ in pieces)
    if (tids := _span_threads(light)) is None:
        return None
    segments = [segment for _, part in pieces for segment in _segments(part)]

    def is_kept(tid: Table, length_ns: Table) -> Mask:
        return np.asarray(np.isin(tid, tids) | (length_ns >= _LONG_NS))

    rows = joined([reader.read_table(s.path, s.number, "ledger", is_kept) for s in segments])
    waits = rows[rows["end_ns"] - rows["start_ns"] >= _LONG_NS]
    detail = _Detail(light, waits, segments)
    return Telemetry(light.tables | {"ledger": rows}, light.notes, detail)


def _span_threads(telemetry: Telemetry) -> list[int] | None:
    spans = telemetry["spans"]
    known = {(t.pid, t.inner_tid): t.tid for t in telemetry.all(Task) if t.is_target}
    keys = np.unique(spans["pid"].astype(np.int64) << 32 | spans["tid"]).tolist()
    tids = [known.get((key >> 32, key & 0xFFFFFFFF), 0) for key in keys]
    is_plain = not telemetry.all(GpuFault) and all(note.size < 2 for note in telemetry.all(Rank))
    return tids if tids and all(tids) and is_plain else None


def _segments(part: Path) -> list[_Segment]:
    numbers = sorted({int(n) for f in part.iterdir() if (n := f.name.partition(".")[0]).isdigit()})
    clocks = ((number, reader.read_table(part, number, "clock")["t_ns"]) for number in numbers)
    return [_Segment(part, n, int(t_ns[0]), int(t_ns[-1])) for n, t_ns in clocks if len(t_ns)]


class _Detail:
    """A long wait is written when it ends, perhaps many segments later, so those are at hand."""

    def __init__(self, light: Telemetry, waits: Table, segments: list[_Segment]) -> None:
        self._light, self._waits, self._segments = light, waits, segments
        self._table = lru_cache(maxsize=2 * len(_BULKY))(reader.read_table)

    def __call__(self, start_ns: int, end_ns: int) -> Telemetry:
        def within(rows: Table) -> Table:
            edges = (
                ("t_ns", "t_ns") if "t_ns" in (rows.dtype.names or ()) else ("start_ns", "end_ns")
            )
            return rows.compress((rows[edges[1]] >= start_ns) & (rows[edges[0]] <= end_ns))

        tables = self._light.tables | {"activities": within(self._light["activities"])}
        parts = [Telemetry(tables, self._light.notes), Telemetry({"ledger": within(self._waits)})]
        for one in self._segments:
            if one.first_ns - _WRITE_DELAY_NS <= end_ns and start_ns <= one.last_ns + SECOND:
                found = {name: within(self._table(one.path, one.number, name)) for name in _BULKY}
                rows = found["ledger"]
                found["ledger"] = rows.compress(rows["end_ns"] - rows["start_ns"] < _LONG_NS)
                parts.append(Telemetry(found))
        return Telemetry.join(parts)
