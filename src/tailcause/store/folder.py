"""A recording as a store. A short one is held whole, and a long one is read a segment at a time."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from tailcause.model.columns import Columns
from tailcause.model.errors import InputError
from tailcause.model.states import State
from tailcause.model.store import EARLIEST_NS, LATEST_NS, OUTLINE, Store
from tailcause.model.tables import SECOND, TABLES, Activity, Mask, Table, groups, is_in, joined
from tailcause.model.telemetry import Telemetry
from tailcause.store import format, reader
from tailcause.store.blocks import Run

HELD_WHOLE_BYTES = 20_000_000  # decoded: on disk, a steady job takes far less than a varied one
_LEAST_PACKING = 4  # a table takes at least this many times as much in memory
_BULKY = ("ledger", "usage", "signals", "gpu_calls", "samples")
_STREAMED = (*_BULKY, "activities")
_LONG_NS, _WRITE_DELAY_NS = SECOND, 6 * SECOND
_KEPT_NS = 30 * SECOND  # around what was last read, for late rows and questions that go back
_SHELF_ROWS, _RUN_BYTES = 10_000, 10_000

_Periods = dict[tuple[int, int], tuple[int, int]]  # of runs, by their `since_us` and their size


class _TooLong(Exception):
    pass


def open_recording(parts: Sequence[Path]) -> Store:
    """What one collector wrote, in one part or several."""
    held_bytes = 0

    def counted(_: str, rows: Table) -> Table:
        nonlocal held_bytes
        held_bytes += rows.nbytes
        if held_bytes > HELD_WHOLE_BYTES:
            raise _TooLong
        return rows

    files = (file for part in parts for file in part.glob(f"*{format.SUFFIX}"))
    if sum(file.stat().st_size for file in files) * _LEAST_PACKING < HELD_WHOLE_BYTES:
        with suppress(_TooLong):
            return Telemetry.join(piece for piece, _ in _in_order(parts, (), counted))
    pieces = _in_order(parts, _BULKY, _to_hold)
    held = Telemetry.join(piece for piece, _ in pieces)
    segments = [one for piece, part in pieces for one in _segments(part, piece["summed"])]
    # The spans' pieces leave holes in the heap that are too small for whole columns.
    pa.system_memory_pool().release_unused()
    return _Segments(held, segments)


def _in_order(
    parts: Sequence[Path], leave_out: Collection[str], reduce: reader.Reduce
) -> list[tuple[Telemetry, Path]]:
    pieces = ((reader.read(part, leave_out, reduce), part) for part in parts)
    return sorted(pieces, key=lambda piece: piece[0]["clock"]["t_ns"][0])


def _to_hold(name: str, rows: Table) -> Table:
    if name == "activities":
        return rows.compress(_is_at_hand(rows))
    if name == "spans":
        return Columns.of(rows)
    return latest(rows) if name == "unfinished" else rows


@dataclass(frozen=True, eq=False)
class _Segment:
    path: Path
    number: int
    first_ns: int
    last_ns: int
    was_marked: bool  # as summed, when the recording was opened
    periods: _Periods = field(default_factory=dict)  # of its ledger


def latest(snapshots: Table) -> Table:
    """Each thread's last snapshot. The ledger has what the earlier ones held."""
    is_latest = np.zeros(len(snapshots), bool)
    for rows in groups(snapshots["tid"]).values():
        is_latest[rows] = snapshots["end_ns"][rows] == snapshots["end_ns"][rows].max()
    return snapshots.compress(is_latest)


def _is_long(rows: Table) -> Mask:
    return np.asarray(rows["end_ns"] - rows["start_ns"] >= _LONG_NS)


def _is_at_hand(activities: Table) -> Mask:
    return np.asarray(_is_long(activities) | (activities["kind"] == Activity.FROZEN))


def _segments(part: Path, summed: Table) -> list[_Segment]:
    numbers = sorted({int(n) for f in part.iterdir() if (n := f.name.partition(".")[0]).isdigit()})
    clocks = ((number, list(reader.read_pieces(part, number, "clock"))) for number in numbers)
    edges = ((n, int(rows[0]["t_ns"][0]), int(rows[-1]["t_ns"][-1])) for n, rows in clocks if rows)
    marks_ns = summed["start_ns"]
    return [
        _Segment(part, n, first_ns, last_ns, any((marks_ns >= first_ns) & (marks_ns < last_ns)))
        for n, first_ns, last_ns in edges
    ]


class _Shelf:
    """Pieces of a table, of which only those near a time need to be searched. They are decoded as
    the questions advance, and let go once those have left them behind."""

    def __init__(self, pieces: Iterable[Table]) -> None:
        self._coming, self._pieces = iter(pieces), list[tuple[Table, int, int]]()
        self.since_ns = self._reached_ns = 2 * EARLIEST_NS  # of what it still has

    @classmethod
    def of(cls, rows: Table) -> "_Shelf":
        shelf = cls([rows])
        shelf.move_to(EARLIEST_NS, LATEST_NS)
        return shelf

    @staticmethod
    def _edges_ns(rows: Table) -> tuple[Table, Table]:
        if "t_ns" in (rows.dtype.names or ()):
            return rows["t_ns"], rows["t_ns"]
        return rows["start_ns"], rows["end_ns"]

    def move_to(self, start_ns: int, end_ns: int) -> None:
        self.since_ns = max(self.since_ns, start_ns - _KEPT_NS)
        while (
            self._reached_ns <= end_ns + _KEPT_NS and (rows := next(self._coming, None)) is not None
        ):
            for some in (rows[at : at + _SHELF_ROWS] for at in range(0, len(rows), _SHELF_ROWS)):
                starts_ns, ends_ns = self._edges_ns(some)
                if (last_ns := int(ends_ns.max())) >= self.since_ns:
                    self._pieces.append((some, int(starts_ns.min()), last_ns))
                self._reached_ns = max(self._reached_ns, last_ns)
        self._pieces = [piece for piece in self._pieces if piece[2] >= self.since_ns]

    def within(self, start_ns: int, end_ns: int) -> Iterator[Table]:
        for rows, first_ns, last_ns in self._pieces:
            if start_ns <= first_ns and last_ns <= end_ns:
                yield rows
            elif start_ns <= last_ns and first_ns <= end_ns:
                starts_ns, ends_ns = self._edges_ns(rows)
                yield rows.compress((ends_ns >= start_ns) & (starts_ns <= end_ns))


class _LedgerShelf(_Shelf):
    """Opening showed the time of each run, so only those that are asked for are decoded."""

    def __init__(self, runs: list[Run], periods: _Periods, tids: tuple[int, ...]) -> None:
        super().__init__(())
        self._runs, self._periods, self._tids = runs, periods, tids
        self._decoded: dict[Run, list[tuple[Table, int, int]]] = {}

    def move_to(self, start_ns: int, end_ns: int) -> None:
        known, self._decoded = self._decoded, {}
        for run in self._runs:
            # The recorder may have written it since.
            first_ns, last_ns = self._periods.get((run[0], len(run[1])), (start_ns, end_ns))
            if first_ns <= end_ns and start_ns <= last_ns:
                self._decoded[run] = known.get(run) or [
                    (rows, int(rows["start_ns"].min()), int(rows["end_ns"].max()))
                    for rows in reader.decode([run], "ledger", self._is_wanted)
                ]
        self._pieces = [piece for pieces in self._decoded.values() for piece in pieces]

    def _is_wanted(self, tid: Table, state: Table, start_ns: Table, end_ns: Table) -> Mask:
        is_short = (end_ns - start_ns < _LONG_NS) & (state != State.STOPPED)
        return np.asarray(is_short & is_in(tid, self._tids) if self._tids else is_short)


def _load(segment: _Segment, name: str, tids: tuple[int, ...]) -> _Shelf:
    mark, file = (segment.path / format.file_name(segment.number, x) for x in ("summed", name))
    with suppress(FileNotFoundError):
        if not segment.was_marked and mark.stat().st_mtime_ns <= file.stat().st_mtime_ns:
            raise InputError(f"The recorder rewrote {segment.path} while it was read; try again.")
    if name == "ledger":
        runs = reader.read_runs(segment.path, segment.number, name, _RUN_BYTES)
        return _LedgerShelf(runs, segment.periods, tids)
    pieces = reader.read_pieces(segment.path, segment.number, name)
    if name == "activities":
        pieces = (rows.compress(~_is_at_hand(rows)) for rows in pieces)
    return _Shelf(pieces)


def _survey(segment: _Segment) -> Iterator[Table]:
    """Notes the time of each run of its ledger, and yields at least the long waits and stops."""

    def is_kept(_: Table, state: Table, start_ns: Table, end_ns: Table) -> Mask:
        is_outermost = (end_ns == end_ns.min()) | (end_ns == end_ns.max())
        return np.asarray(is_outermost | (end_ns - start_ns >= _LONG_NS) | (state == State.STOPPED))

    for run in reader.read_runs(segment.path, segment.number, "ledger", _RUN_BYTES):
        if pieces := list(reader.decode([run], "ledger", is_kept)):
            rows = joined(pieces)
            period = int(rows["end_ns"].min()) - _LONG_NS, int(rows["end_ns"].max())
            segment.periods[run[0], len(run[1])] = period
            yield rows


@dataclass(frozen=True)
class _Request:
    tables: frozenset[str]
    start_ns: int
    end_ns: int
    tids: tuple[int, ...]

    def covers(self, other: "_Request") -> bool:
        is_during = self.start_ns <= other.start_ns and other.end_ns <= self.end_ns
        return is_during and other.tables <= self.tables and self.tids in ((), other.tids)


class _Segments:
    """A long wait is written when it ends, perhaps many segments later, so those are at hand."""

    def __init__(self, held: Telemetry, segments: list[_Segment]) -> None:
        rows = joined([held["ledger"], *(rows for one in segments for rows in _survey(one))])
        marks, outline = held["activities"], {name: held[name] for name in OUTLINE}
        outline["spans"] = held["spans"][:]  # a few are a plain table
        self._outline = Telemetry(outline | {"unfinished": latest(held["unfinished"])}, held.notes)
        self._always = {
            "ledger": rows.compress(rows["state"] == State.STOPPED),
            "activities": marks.compress(marks["kind"] == Activity.FROZEN),
        }
        self._at_hand = {
            "ledger": _Shelf.of(rows.compress(_is_long(rows) & (rows["state"] != State.STOPPED))),
            "activities": _Shelf.of(marks.compress(marks["kind"] != Activity.FROZEN)),
        }
        self._segments, self._nothing = segments, self._outline.with_tables(**self._always)
        self._loaded: dict[tuple[_Segment, str, tuple[int, ...]], _Shelf] = {}
        self._last: tuple[_Request, Telemetry] | None = None

    def read(
        self,
        tables: Collection[str] = TABLES,
        start_ns: int = EARLIEST_NS,
        end_ns: int = LATEST_NS,
        tids: tuple[int, ...] = (),
    ) -> Telemetry:
        request = _Request(frozenset(tables).difference(OUTLINE), start_ns, end_ns, tids)
        if not request.tables:
            return self._nothing
        if not (self._last and self._last[0].covers(request)):
            self._last = None  # so that it is freed first
            pieces = {name: [rows] for name, rows in self._always.items()}
            for name, shelf in self._shelves(request):
                pieces.setdefault(name, []).extend(shelf.within(start_ns, end_ns))
            found = {name: joined(rows) for name, rows in pieces.items() if rows}
            self._last = request, self._outline.with_tables(**found)
        return self._last[1]

    def _shelves(self, request: _Request) -> list[tuple[str, _Shelf]]:
        start_ns, end_ns = request.start_ns, request.end_ns
        keys = [
            (one, name, request.tids if name == "ledger" else ())
            for one in self._segments
            if one.first_ns - _WRITE_DELAY_NS <= end_ns and start_ns <= one.last_ns + SECOND
            for name in _STREAMED
            if name in request.tables
        ]
        kept = {key: shelf for key, shelf in self._loaded.items() if shelf.since_ns <= start_ns}
        if not kept.keys() >= set(keys):
            self._loaded = kept = {key: kept.get(key) or _load(*key) for key in keys}
        for key in keys:
            kept[key].move_to(start_ns, end_ns)
        at_hand = [(name, one) for name, one in self._at_hand.items() if name in request.tables]
        return at_hand + [(key[1], self._loaded[key]) for key in keys]
