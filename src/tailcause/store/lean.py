"""Opens a long recording with little memory.

The spans and the long waits stay in memory. The rest is read a segment at a time: the spans' own
threads to find incidents, and everything around each one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from tailcause.model.notes import GpuFault, Rank, Task
from tailcause.model.tables import SECOND, Mask, State, Table, groups, joined
from tailcause.model.telemetry import Telemetry
from tailcause.store import format, reader

WORTHWHILE_BYTES = 5_000_000  # of ledger on disk: about ten minutes of a busy job
_BULKY = ("ledger", "usage", "signals", "gpu_calls")
_LONG_NS, _WRITE_DELAY_NS = SECOND, 6 * SECOND
_SHELF_ROWS = 5000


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
    if not _is_plain(light):
        return None
    segments = [segment for _, part in pieces for segment in _segments(part)]

    def is_kept(_: Table, state: Table, length_ns: Table) -> Mask:
        return np.asarray((length_ns >= _LONG_NS) | (state == State.STOPPED))

    found = [
        rows for s in segments for rows in reader.read_pieces(s.path, s.number, "ledger", is_kept)
    ]
    rows = joined(found or [light["ledger"]])
    light = Telemetry(light.tables | {"unfinished": _latest(light["unfinished"])}, light.notes)
    detail = _Detail(light, rows.compress(_is_long(rows)), segments)
    return Telemetry(light.tables | {"ledger": rows}, light.notes, detail)


def _is_plain(telemetry: Telemetry) -> bool:
    """Whether it is one rank's, and each span names its thread."""
    spans = telemetry["spans"]
    known = {t.pid << 32 | t.inner_tid for t in telemetry.all(Task) if t.is_target and t.inner_tid}
    keys = set(np.unique(spans["pid"].astype(np.int64) << 32 | spans["tid"]).tolist())
    is_alone = all(note.size < 2 for note in telemetry.all(Rank))
    return bool(keys) and keys <= known and is_alone and not telemetry.all(GpuFault)


def _latest(snapshots: Table) -> Table:
    """Each thread's last snapshot. The ledger has what the earlier ones held."""
    is_latest = np.zeros(len(snapshots), bool)
    for rows in groups(snapshots["tid"]).values():
        is_latest[rows] = snapshots["end_ns"][rows] == snapshots["end_ns"][rows].max()
    return snapshots.compress(is_latest)


def _is_long(rows: Table) -> Mask:
    return np.asarray(rows["end_ns"] - rows["start_ns"] >= _LONG_NS)


def _segments(part: Path) -> list[_Segment]:
    numbers = sorted({int(n) for f in part.iterdir() if (n := f.name.partition(".")[0]).isdigit()})
    clocks = ((number, reader.read_pieces(part, number, "clock")) for number in numbers)
    return [
        _Segment(part, number, int(rows[0]["t_ns"][0]), int(rows[-1]["t_ns"][-1]))
        for number, rows in clocks
        if rows
    ]


class _Shelf:
    """Pieces of a table, of which only those near a time need to be searched."""

    def __init__(self, pieces: list[Table]) -> None:
        edges = map(self._edges_ns, pieces)
        self._pieces = [(r, a.min(), b.max()) for r, (a, b) in zip(pieces, edges, strict=True)]

    @classmethod
    def of(cls, rows: Table) -> "_Shelf":
        return cls([rows[at : at + _SHELF_ROWS] for at in range(0, len(rows), _SHELF_ROWS)])

    @staticmethod
    def _edges_ns(rows: Table) -> tuple[Table, Table]:
        if "t_ns" in (rows.dtype.names or ()):
            return rows["t_ns"], rows["t_ns"]
        return rows["start_ns"], rows["end_ns"]

    def within(self, start_ns: int, end_ns: int) -> Iterator[Table]:
        for rows, first_ns, last_ns in self._pieces:
            if start_ns <= first_ns and last_ns <= end_ns:
                yield rows
            elif start_ns <= last_ns and first_ns <= end_ns:
                starts_ns, ends_ns = self._edges_ns(rows)
                yield rows.compress((ends_ns >= start_ns) & (starts_ns <= end_ns))


@dataclass(frozen=True)
class _Short:
    """Chooses the slices that are not at hand, of some threads or of all."""

    tids: tuple[int, ...]

    def __call__(self, tid: Table, _: Table, length_ns: Table) -> Mask:
        return np.asarray((length_ns < _LONG_NS) & (np.isin(tid, self.tids) if self.tids else True))


def _load(segment: _Segment, name: str, is_kept: _Short) -> _Shelf:
    return _Shelf(reader.read_pieces(segment.path, segment.number, name, is_kept))


class _Detail:
    """A long wait is written when it ends, perhaps many segments later, so those are at hand."""

    def __init__(self, light: Telemetry, waits: Table, segments: list[_Segment]) -> None:
        self._light, self._segments = light, segments
        self._at_hand = {"ledger": _Shelf.of(waits), "activities": _Shelf.of(light["activities"])}
        self._load = lru_cache(maxsize=2 * len(_BULKY))(_load)

    def __call__(self, start_ns: int, end_ns: int, tids: tuple[int, ...]) -> Telemetry:
        shelves = list(self._at_hand.items()) + [
            (name, self._load(one, name, _Short(tids)))
            for one in self._segments
            if one.first_ns - _WRITE_DELAY_NS <= end_ns and start_ns <= one.last_ns + SECOND
            for name in (("ledger", "gpu_calls") if tids else _BULKY)
        ]
        rest = {name: rows for name, rows in self._light.tables.items() if name != "activities"}
        parts = [
            Telemetry({name: rows})
            for name, shelf in shelves
            for rows in shelf.within(start_ns, end_ns)
        ]
        return Telemetry.join([Telemetry(rest, self._light.notes), *parts])
