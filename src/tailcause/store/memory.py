"""The recent past, kept in memory for live diagnosis."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set
from dataclasses import dataclass

import numpy as np

from tailcause.model.notes import (
    SETTINGS,
    Exit,
    GpuFault,
    Hoard,
    Label,
    Loss,
    Note,
    OomKills,
    Origin,
    Position,
    Rank,
    Series,
    Settings,
    Task,
    Unobserved,
    Unprobed,
    Uses,
)
from tailcause.model.servers import UNKNOWN_SERVER
from tailcause.model.sites import NAME, OBJECT, STACK
from tailcause.model.store import EARLIEST_NS, LATEST_NS
from tailcause.model.tables import SECOND, TABLES, GpuFunction, Table
from tailcause.model.telemetry import Telemetry

_MAX_SHELF_BYTES, _MAX_BYTES, _MAX_LINKS = 4 << 20, 16 << 20, 8192
_MAX_DEAD_TASKS = 1000
_OWN_TABLES = ("spans", "open_spans", "ids")  # no other job's diagnosis reads these
_OWNERS = dict.fromkeys((*_OWN_TABLES, "activities"), "pid")
_OWNERS |= dict.fromkeys(("ledger", "unfinished", "samples", "gpu_calls"), "tid")
_HOST = ""
_TEXT_COLUMNS = [
    ("activities", "value"),
    *(("samples", column) for column in ("call", "object", "library", "function")),
]


def _subject(note: Note) -> Hashable | None:
    """What a lasting note is about. Losses, faults and exits belong to their own time."""
    match note:
        case Task():
            return Task, note.tid
        case Rank():
            return Rank, note.pid
        case Uses():
            return Uses, note.pid, note.kind
        case Settings():
            return Settings, note.pid, note.of
        case Label():
            return Label, note.kind, note.id
        case Series():
            return Series, note.id
        case Unobserved():
            return Unobserved, note.topic
        case Unprobed():
            return Unprobed, note.pid, note.function
        case Origin():
            return Origin
        case Position():
            return Position, note.pid
        case Loss() | GpuFault() | Exit() | OomKills() | Hoard():
            return None


def _is_demotion(note: Note, known: Note | None) -> bool:
    """NVML and /proc also name the processes that they come across, and know of no targets."""
    if not (isinstance(note, Task) and isinstance(known, Task)):
        return False
    return known.is_target > note.is_target and abs(known.started_ns - note.started_ns) < SECOND


@dataclass(frozen=True, eq=False)
class _Piece:
    t_ns: int  # it holds nothing later
    seen: Telemetry
    pids: frozenset[int]  # whose spans it has

    @property
    def size_bytes(self) -> int:
        """Spans count double, as a diagnosis copies them most."""
        return self.seen.size_bytes + self.seen["spans"].nbytes

    def for_job(self, pids: Set[int]) -> Telemetry:
        if self.pids.isdisjoint(pids):
            tables = {name: x for name, x in self.seen.tables.items() if name not in _OWN_TABLES}
            return Telemetry(tables, self.seen.notes)
        return self.seen


class _Shelf:
    def __init__(self, pieces: Iterable[_Piece] = ()) -> None:
        self.pieces, self.size_bytes = deque[_Piece](), 0
        for piece in pieces:
            self.add(piece)

    def add(self, piece: _Piece) -> None:
        self.pieces.append(piece)
        self.size_bytes += piece.size_bytes
        while self.size_bytes > _MAX_SHELF_BYTES:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self.size_bytes -= self.pieces.popleft().size_bytes


class Memory:
    """Tables expire. Each job has a shelf of its own for them, so its flood costs only itself.
    Names are sent only once, so each stays while its subject lives."""

    def __init__(self) -> None:
        self._shelves: dict[str, _Shelf] = defaultdict(_Shelf)
        self._pinned: dict[str, tuple[_Shelf, list[Note]]] = {}
        self._lasting: dict[Hashable, Note] = {}
        self._dead_since_ns: dict[int, int] = {}

    @property
    def notes(self) -> list[Note]:
        return list(self._lasting.values())

    def task(self, tid: int) -> Task | None:
        note = self._lasting.get((Task, tid))
        return note if isinstance(note, Task) else None

    def add(self, now_ns: int, chunk: Telemetry) -> None:
        for note in chunk.notes:
            if (key := _subject(note)) and not _is_demotion(note, self._lasting.get(key)):
                self._lasting[key] = note
        parts: dict[str, dict[str, Table]] = {_HOST: {}}
        for name, rows in chunk.tables.items():
            for job, own in self._by_job(name, rows):
                parts.setdefault(job, {})[name] = own
        passing = [note for note in chunk.notes if _subject(note) is None]
        for job, tables in parts.items():
            pids = (np.unique(tables[x]["pid"]).tolist() for x in _OWN_TABLES if x in tables)
            seen = Telemetry(tables, passing if job == _HOST else [])
            self._shelves[job].add(_Piece(now_ns, seen, frozenset[int]().union(*pids)))
        shelves = [*self._shelves.values(), *(shelf for shelf, _ in self._pinned.values())]
        while sum(shelf.size_bytes for shelf in shelves) > _MAX_BYTES:
            max(shelves, key=lambda shelf: shelf.size_bytes).drop_oldest()

    def _by_job(self, name: str, rows: Table) -> Iterator[tuple[str, Table]]:
        if name not in _OWNERS:
            yield _HOST, rows
            return
        ids, column = defaultdict(list), rows[_OWNERS[name]]
        for number in np.unique(column).tolist():
            ids[task.job if (task := self.task(number)) else UNKNOWN_SERVER].append(number)
        for job, own in ids.items():
            yield job, rows if len(ids) == 1 else rows.compress(np.isin(column, own))

    def forget(self, before_ns: int) -> None:
        for job, shelf in list(self._shelves.items()):
            while shelf.pieces and shelf.pieces[0].t_ns < before_ns:
                shelf.drop_oldest()
            if not shelf.pieces:
                del self._shelves[job]

    def pin(self, job: str, family: Set[int], start_ns: int, end_ns: int) -> int:
        """Keeps that time for the job's later diagnoses. Returns how much of it had its spans."""
        tasks = [note for note in self.notes if isinstance(note, Task) and note.pid in family]
        pieces = self._pieces({_HOST, job, *(task.job for task in tasks)})
        shelf = _Shelf(piece for piece in pieces if start_ns <= piece.t_ns <= end_ns)
        self._pinned[job] = shelf, list(tasks)
        with_spans = (piece.t_ns for piece in shelf.pieces if piece.pids & family)
        return end_ns - next(with_spans, end_ns)

    def unpin(self, job: str) -> None:
        self._pinned.pop(job, None)

    def _pieces(self, jobs: Collection[str], more: Iterable[_Piece] = ()) -> list[_Piece]:
        shelves = (shelf for job, shelf in self._shelves.items() if job in jobs)
        found = dict.fromkeys([*more, *(piece for shelf in shelves for piece in shelf.pieces)])
        return sorted(found, key=lambda piece: piece.t_ns)

    def forget_the_dead(self, now_ns: int, is_alive: Callable[[int], bool]) -> None:
        """A task's name goes once no table that we still hold can mention it, or once its
        owner has too many that are later."""
        tasks = [note for note in self._lasting.values() if isinstance(note, Task)]
        tids, known = [task.tid for task in tasks], self._dead_since_ns
        self._dead_since_ns = {tid: known.get(tid, now_ns) for tid in tids if not is_alive(tid)}
        oldest_ns = min((piece.t_ns for piece in self._pieces(self._shelves)), default=now_ns)
        kept = Counter[tuple[str | None, int | None]]()
        for task in reversed(tasks):
            if (dead_ns := self._dead_since_ns.get(tid := task.tid)) is None:
                continue
            kept[task.owner, task.uid] += 1
            if dead_ns < oldest_ns or kept[task.owner, task.uid] > _MAX_DEAD_TASKS:
                del self._lasting[Task, tid]
                uses = ((Uses, tid, kind) for kind in ("cgroup", "rdma", "server"))
                settings = ((Settings, tid, of) for of in SETTINGS)
                pauses = ((Unprobed, tid, function) for function in GpuFunction)
                for subject in ((Rank, tid), (Position, tid), *uses, *settings, *pauses):
                    self._lasting.pop(subject, None)

    def forget_the_unused(self, series_in_use: set[int], texts_in_use: set[int]) -> None:
        """Containers come and go, and with them cgroups, links, stacks and paths."""
        pinned = (piece for shelf, _ in self._pinned.values() for piece in shelf.pieces)
        chunks = [piece.seen.tables for piece in self._pieces(self._shelves, pinned)]
        held = [chunk["signals"]["series"] for chunk in chunks if "signals" in chunk]
        needed = series_in_use.union(*(np.unique(ids).tolist() for ids in held))
        links: list[Note] = [n for n in self.notes if isinstance(n, Label) and n.kind == "link"]
        unused: list[Note] = [n for n in self.notes if isinstance(n, Series) and n.id not in needed]
        held = [x[name][column] for x in chunks for name, column in _TEXT_COLUMNS if name in x]
        needed = texts_in_use.union(*(np.unique(ids).tolist() for ids in held))
        texts = [n for n in self.notes if isinstance(n, Label) and n.kind in (STACK, NAME, OBJECT)]
        unused += [label for label in texts if label.id not in needed]
        for note in (*unused, *links[:-_MAX_LINKS]):
            del self._lasting[_subject(note)]

    def read(
        self,
        tables: Collection[str] = TABLES,
        start_ns: int = EARLIEST_NS,
        end_ns: int = LATEST_NS,
        tids: tuple[int, ...] = (),
    ) -> Telemetry:
        chunks = (piece.seen for piece in self._pieces(self._shelves) if piece.t_ns >= start_ns)
        return Telemetry.join([Telemetry({}, self.notes), *chunks])

    def read_for(self, job: str, start_ns: int) -> Telemetry:
        """With what was pinned for it, and without other jobs' spans."""
        shelf, tasks = self._pinned.get(job, (_Shelf(), []))
        notes = [task for task in tasks if _subject(task) not in self._lasting] + self.notes
        pids = {note.pid for note in notes if isinstance(note, Task) and note.job == job} or {0}
        pinned, pieces = set(shelf.pieces), self._pieces(self._shelves, shelf.pieces)
        chunks = (x.for_job(pids) for x in pieces if x.t_ns >= start_ns or x in pinned)
        return Telemetry.join([Telemetry({}, notes), *chunks])
