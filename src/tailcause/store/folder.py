"""A recording as a store. A short one is held whole, and a long one is read a segment at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from tailcause.model.columns import Columns
from tailcause.model.errors import InputError
from tailcause.model.rows import groups, is_in, joined
from tailcause.model.states import State
from tailcause.model.store import EARLIEST_NS, LATEST_NS, OUTLINE, Store
from tailcause.model.tables import SECOND, TABLES, Activity, Mask, Table
from tailcause.model.telemetry import Telemetry
from tailcause.store import blocks, format, reader

HELD_WHOLE_BYTES = 20_000_000  # on disk and decoded: a steady job packs far better than others
_BULKY = ("ledger", "usage", "signals", "gpu_calls", "samples")
_STREAMED = (*_BULKY, "activities")
_LONG_NS, _WRITE_DELAY_NS = SECOND, 90 * SECOND
_LATE_NS = 45 * SECOND  # a row is looked for among those written up to this much later
_PIECE_ROWS, _RUN_BYTES = 10_000, 10_000

_Piece = tuple[Table, int, int]  # with its first and last time
_Periods = dict[tuple[int, int], tuple[int, int]]  # of runs, by their `since_us` and their size


class _TooLong(Exception):
    pass


def open_recording(parts: Sequence[Path]) -> Store:
    """What one collector wrote, in one part or several."""
    files = (file for part in parts for file in part.glob(f"*{format.SUFFIX}"))
    held_bytes = sum(file.stat().st_size for file in files)

    def counted(_: str, rows: Table) -> Table:
        nonlocal held_bytes
        if (held_bytes := held_bytes + rows.nbytes) > HELD_WHOLE_BYTES:
            raise _TooLong
        return rows

    def in_order(
        left_out: Collection[str], reduce: Callable[..., Table]
    ) -> list[tuple[Telemetry, Path]]:
        pieces = ((reader.read(part, left_out, reduce), part) for part in parts)
        return sorted(pieces, key=lambda piece: piece[0]["clock"]["t_ns"][0])

    with suppress(_TooLong):
        return Telemetry.join(piece for piece, _ in in_order((), counted))
    pieces = in_order(_BULKY, _to_hold)
    held = Telemetry.join(piece for piece, _ in pieces)
    pa.system_memory_pool().release_unused()  # the holes that the spans' pieces left in the heap
    return _Segments(held, [segment for _, part in pieces for segment in _segments(part)])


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
    had_levels: bool  # when the recording was opened
    periods: _Periods = field(default_factory=dict)  # of its ledger

    def holds(self, asked: "_Request") -> bool:
        has_begun = self.first_ns - _WRITE_DELAY_NS <= asked.end_ns
        return has_begun and asked.start_ns <= self.last_ns + SECOND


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


def _segments(part: Path) -> list[_Segment]:
    numbers = sorted({int(n) for f in part.iterdir() if (n := f.name.partition(".")[0]).isdigit()})
    clocks = ((number, list(reader.read_pieces(part, number, "clock"))) for number in numbers)
    edges = ((n, int(rows[0]["t_ns"][0]), int(rows[-1]["t_ns"][-1])) for n, rows in clocks if rows)
    return [
        _Segment(part, n, first_ns, last_ns, _has_levels(part, n)) for n, first_ns, last_ns in edges
    ]


def _has_levels(part: Path, number: int) -> bool:
    return (part / format.file_name(number, "levels")).exists()


def _edges_ns(rows: Table) -> tuple[Table, Table]:
    if "t_ns" in (rows.dtype.names or ()):
        return rows["t_ns"], rows["t_ns"]
    return rows["start_ns"], rows["end_ns"]


def _pieces(tables: Iterable[Table]) -> list[_Piece]:
    """Of which only those near a time need to be searched."""
    small = (x[at : at + _PIECE_ROWS] for x in tables for at in range(0, len(x), _PIECE_ROWS))
    return [(x, int(_edges_ns(x)[0].min()), int(_edges_ns(x)[1].max())) for x in small]


def _within(pieces: Iterable[_Piece], start_ns: int, end_ns: int) -> Iterator[Table]:
    for rows, first_ns, last_ns in pieces:
        if start_ns <= first_ns and last_ns <= end_ns:
            yield rows
        elif start_ns <= last_ns and first_ns <= end_ns:
            starts_ns, ends_ns = _edges_ns(rows)
            yield rows.compress((ends_ns >= start_ns) & (starts_ns <= end_ns))


class _Shelf:
    """One table of one segment. Once a run's time is known, it is decoded only for that time."""

    def __init__(self, segment: _Segment, name: str, tids: tuple[int, ...]) -> None:
        if segment.had_levels and not _has_levels(segment.path, segment.number):
            raise InputError(
                f"The recorder shrank {segment.path} while it was being read; try again."
            )
        self._name, self._tids, self._decoded = name, tids, dict[blocks.Run, list[_Piece]]()
        self._runs = reader.read_runs(segment.path, segment.number, name, _RUN_BYTES)
        self._periods = dict(segment.periods) if name == "ledger" else {}

    def near(self, start_ns: int, end_ns: int) -> list[_Piece]:
        before, self._decoded = self._decoded, {}
        for run in self._runs:
            if (key := (run[0], len(run[1]))) not in self._periods:
                before[run] = pieces = self._decode(run)
                first_ns = min((piece[1] for piece in pieces), default=EARLIEST_NS)
                self._periods[key] = first_ns, max((piece[2] for piece in pieces), default=first_ns)
            first_ns, last_ns = self._periods[key]
            if last_ns >= start_ns and (first_ns <= end_ns or run in before):
                self._decoded[run] = before.get(run) or self._decode(run)
            before.pop(run, None)
            if last_ns > end_ns + _LATE_NS:
                break
        return [piece for pieces in self._decoded.values() for piece in pieces]

    def _decode(self, run: blocks.Run) -> list[_Piece]:
        """All that is not at hand."""
        found = reader.decode([run], self._name, self._is_wanted)
        if self._name == "activities":
            found = (rows.compress(~_is_at_hand(rows)) for rows in found)
        return _pieces(found)

    def _is_wanted(self, tid: Table, state: Table, length_ns: Table, _: Table) -> Mask:
        is_short = (length_ns < _LONG_NS) & (state != State.STOPPED)
        return np.asarray(is_short & is_in(tid, self._tids) if self._tids else is_short)


def _survey(segment: _Segment) -> Iterator[Table]:
    """Notes the time of each run of its ledger, and yields at least the long waits and stops."""

    def is_kept(_: Table, state: Table, length_ns: Table, end_ns: Table) -> Mask:
        is_outermost = (end_ns == end_ns.min()) | (end_ns == end_ns.max())
        return np.asarray(is_outermost | (length_ns >= _LONG_NS) | (state == State.STOPPED))

    for run in reader.read_runs(segment.path, segment.number, "ledger", _RUN_BYTES):
        if pieces := list(reader.decode([run], "ledger", is_kept)):
            yield (rows := joined(pieces))
            first_ns, last_ns = int(rows["end_ns"].min()), int(rows["end_ns"].max())
            segment.periods[run[0], len(run[1])] = first_ns - _LONG_NS, last_ns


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
            "ledger": _pieces([rows.compress(_is_long(rows) & (rows["state"] != State.STOPPED))]),
            "activities": _pieces([marks.compress(marks["kind"] != Activity.FROZEN)]),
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
            kept = [key for key in self._loaded if key[0].holds(request) and key[2] in ((), tids)]
            self._loaded = {key: self._loaded[key] for key in kept}
            names = request.tables.intersection(_STREAMED) - {"usage"}  # which few rules need
            found = {name: self._rows(request, name) for name in names}
            self._last = request, self._outline.with_tables(**self._always | found)
            if "usage" in request.tables:
                self._last[1].later["usage"] = cache(partial(self._rows, request, "usage"))
        return self._last[1]

    def _rows(self, request: _Request, name: str) -> Table:
        period, pieces = (request.start_ns, request.end_ns), list(self._at_hand.get(name, ()))
        for segment in (one for one in self._segments if one.holds(request)):
            key = segment, name, request.tids if name == "ledger" else ()
            if key not in self._loaded:
                self._loaded[key] = _Shelf(*key)
            pieces += self._loaded[key].near(*period)
        always = self._always.get(name, np.zeros(0, TABLES[name]))
        return joined([always, *_within(pieces, *period)])
