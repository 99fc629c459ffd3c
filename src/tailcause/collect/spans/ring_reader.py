"""Reads one process's span ring.

A ring is untrusted: it is copied before it is checked, and its spans get their pid from the process
that holds it.
"""

import os
import struct
from contextlib import suppress

import numpy as np

from tailcause.collect import procfs
from tailcause.collect.procfs import environments
from tailcause.collect.sink import Sink
from tailcause.collect.slow_processes import Glimpse
from tailcause.collect.spans import settings
from tailcause.collect.spans.details import Details
from tailcause.collect.spans.open_spans import OpenSpans
from tailcause.collect.spans.ring_file import RingFile
from tailcause.collect.spans.ring_view import RingView
from tailcause.collect.spans.step_counter import StepCounter
from tailcause.instrument import ring
from tailcause.model import launch
from tailcause.model.coverage import Topic
from tailcause.model.notes import Loss
from tailcause.model.rows import convert, lengths_ns
from tailcause.model.sites import STACK
from tailcause.model.tables import (
    ACTIVITIES,
    SECOND,
    SPANS,
    Activity,
    Failure,
    Outcome,
    Phase,
    SpanSource,
    Table,
)

_SLOT = np.dtype(
    [
        ("number", "<i8"),
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("size", "<f4"),
        ("queued_s", "<f4"),
        ("tid", "<u4"),
        ("name", "<u2"),
        ("pace_ns", "<u2"),
        ("number_again", "<i8"),
    ]
)
_GC_STAMP = np.dtype([("number", "<i8"), ("t_ns", "<i8"), ("tid", "<u4"), ("value", "<u4")])
_SHORTEST_PAUSE_NS = 500_000
_EVENT_STEP_NS, _EVENT_LATENCY_NS = 1024, 20_000  # an idle GPU reaches an event within this
_LEASE_NS = 60 * SECOND
_MAX_QUEUED_S = 86_400
_MAX_RANKS, _MAX_REPLY_BYTES, _MAX_NOTICE_CHARS = 10**7, 1 << 60, 1000
_SOURCES = np.full(256, SpanSource.MARKED, np.uint8)
_SOURCES[[ring.BY_STEP_HOOK, ring.BY_REQUEST_HOOK]] = SpanSource.STEP_HOOK, SpanSource.REQUEST_HOOK
_ACTIVITIES = {
    ring.IMPORT: Activity.IMPORT,
    ring.LOADING: Activity.LOADING,
    ring.COMPILING: Activity.COMPILING,
    ring.PREEMPTING: Activity.PREEMPTING,
    ring.AWAITING_GPU: Activity.AWAITING_GPU,
    ring.AWAITING_WORKERS: Activity.AWAITING_WORKERS,
    ring.FLUSHING: Activity.FLUSHING,
    ring.WAITING: Activity.WAITING,
}
_SIGHTING_NS = SECOND // 3  # an older one says nothing of now
_GLANCED_SLOTS, _MAX_SAMPLES = 96, 1 << 24
_RACING_THREADS = 64  # a thread may publish an older head after another's newer one


def _nanoseconds(seconds: Table) -> Table:
    """0 where none, or nonsense, was given."""
    is_given = (seconds >= 0) & (seconds < _MAX_QUEUED_S)
    return (np.where(is_given, seconds, 0) * SECOND).astype(np.int64)


class RingReader:
    def __init__(self, fd: int, pid: int, sink: Sink, since_ns: int) -> None:
        self.file, self.pid, self._sink, self._since_ns = RingFile(fd), pid, sink, since_ns
        self._offset_ns = procfs.monotonic_offset_ns(pid) - procfs.monotonic_offset_ns(os.getpid())
        self._labels: dict[int, int] = {}
        self.has_own_spans = self.has_spans = False
        self._open, self._uid = OpenSpans(_SLOT), self.file.uid
        self._next = 1
        self._stuck_at = self._last_collection = 0
        self._polled_ns = self._polled_before_ns = 0
        self._replies, self._details = np.zeros(0, _SLOT), Details()
        self._settings, self._counter = set[int](), StepCounter(self.file)
        self._rank, self._glanced, self._ended_ns = (0, 0), 0, 0
        self._begun: dict[tuple[int, int], Glimpse] = {}  # by name and thread
        self.view, self._name_ids = RingView(self.file, self._offset_ns), dict[str, int]()

    def waiting(self) -> int:
        """How many slots the next poll would take."""
        return min(max(self._head() - self._next + 1, 0), ring.SLOTS)

    def glance(self, now_ns: int) -> list[Glimpse]:
        """The newest spans, and those that seem to be open. They are still there to be polled."""
        head, begun, found = self._head(), self._begun, []
        count, self._glanced = head - self._glanced, head
        if not 0 <= count <= _GLANCED_SLOTS or len(begun) > _GLANCED_SLOTS:
            count = min(count, _GLANCED_SLOTS)
            begun.clear()
        data = self._copy(head - count + 1, count) if count > 0 else b""
        for _, start_ns, end_ns, size, queued_s, tid, kind, pace_ns, _ in ring.SLOT.iter_unpack(
            data
        ):
            number = kind & ~(ring.FIRST | ring.OPEN)
            name = self._labels.get(ring.HEADER_BYTES + number * ring.NAME_BYTES)
            if name is None:
                continue
            start_ns -= self._offset_ns
            if kind & ring.OPEN and queued_s >= 0:
                begun.setdefault((name, tid), glimpse := (name, size, tid, 0, start_ns, 0))
                if self._ended_ns - start_ns >= ring.LONG_OPEN_NS // 2:  # others overtook it
                    found.append(glimpse)
                continue
            begun.pop((name, tid), None)
            if not kind & ring.OPEN and start_ns <= end_ns - self._offset_ns < now_ns + SECOND:
                start_ns -= int(queued_s * SECOND) if 0 < queued_s < _MAX_QUEUED_S else 0
                self._ended_ns = end_ns - self._offset_ns
                found.append((name, size, tid, pace_ns, start_ns, self._ended_ns))
        return [*found, *begun.values()]

    def poll(self, now_ns: int, most_slots: int = ring.SLOTS) -> None:
        """Of more than `most_slots`, it takes the newest and counts the rest as lost."""
        with suppress(struct.error):
            lease = struct.pack("<q", now_ns + self._offset_ns + _LEASE_NS)
            self.file.write_word(lease, ring.LEASE)
        self._read_collections(now_ns)
        slots = self._take(now_ns, most_slots)
        self._polled_before_ns, self._polled_ns = self._polled_ns, now_ns
        if len(slots):
            self._read_rank()
            self._add(slots, now_ns)
        if len(long := self._open.oldest(now_ns, self._sighted(now_ns))):
            self._sink.add("open_spans", self._as_spans(long, now_ns))

    def _as_spans(self, openings: Table, end_ns: int) -> Table:
        numbers = openings["name"] ^ ring.OPEN
        columns = {"name": self._names(numbers), "source": self._sources(numbers)}
        columns["gap_after_ns"] = self._open.flowed_ns(openings)
        ends_ns = np.maximum(openings["start_ns"], end_ns)
        return convert(openings, SPANS, pid=self.pid, end_ns=ends_ns, **columns)

    def _add_unanswered(self) -> None:
        """After the last poll. A dead process's requests lasted at least until the one before."""
        if not len(slots := self._open.all()):
            return
        is_alive = procfs.is_alive(self.pid)
        rows = self._as_spans(slots, self._polled_ns if is_alive else self._polled_before_ns)
        rows = rows.compress(rows["source"] == SpanSource.REQUEST_HOOK)
        if is_alive:
            self._sink.add("open_spans", rows.compress(lengths_ns(rows) >= ring.LONG_OPEN_NS))
        else:
            self._sink.add(
                "spans", convert(rows, SPANS, failed=Outcome.FAILED, failure=Failure.DIED)
            )

    def _sighted(self, now_ns: int) -> Table:
        """The long open spans that were last seen in the job's memory, as slots."""
        at_ns, sightings = self.view.sighted
        rows = [
            (0, one.start_ns, one.start_ns, one.size, -one.is_over, one.tid, ring.OPEN | name, 0, 0)
            for one in (sightings if now_ns - at_ns < _SIGHTING_NS else ())
            if one.start_ns >= self._since_ns and (name := self._name_id(one.name))
        ]
        with np.errstate(over="ignore"):
            return np.array(rows, _SLOT)

    def _name_id(self, name: str) -> int:
        """0 until a span of that name has ended."""
        if name and name not in self._name_ids:
            names = self.file.read(ring.NAMES * ring.NAME_BYTES, ring.HEADER_BYTES)
            entry = name.encode(errors="replace")[: ring.NAME_BYTES - 1]
            found = np.flatnonzero(np.frombuffer(names, f"S{ring.NAME_BYTES}") == entry)
            if len(found) and len(self._name_ids) < ring.NAMES:
                self._name_ids[name] = int(found[0])
        return self._name_ids.get(name, 0)

    def _add(self, slots: Table, now_ns: int) -> None:
        slots = self._details.take(slots)
        for edge in ("start_ns", "end_ns"):
            slots[edge] -= self._offset_ns
        is_sane = (slots["start_ns"] <= slots["end_ns"]) & (slots["end_ns"] < now_ns + 60 * SECOND)
        slots = slots[is_sane & (slots["start_ns"] >= self._since_ns)]
        kind = slots["name"]
        ended = slots[kind & ring.FIRST - 1 < ring.NAMES]
        # A poll may come between a reply and its request.
        self._replies = np.concatenate(
            [self._replies[-_RACING_THREADS:], slots[(kind == ring.REPLY) | (kind == ring.GAP)]]
        )
        self._add_spans(ended)
        self._open.update(slots[kind ^ ring.OPEN < ring.NAMES], ended)
        self._open.hear_chunks(slots[kind == ring.FLOWING])
        most = np.where(kind == ring.LOADING, _MAX_SAMPLES, ring.STACKS)
        events = slots[(kind >= ring.IMPORT) & (slots["size"] >= 0) & (slots["size"] < most)]
        for number in _ACTIVITIES.keys() & set(events["name"].tolist()):
            self._add_activities(events[events["name"] == number], _ACTIVITIES[number])
        self._add_phases(events[events["name"] == ring.GPU_PHASE])
        for number in set(events["size"][events["name"] == ring.NOTICE].tolist()):
            self._add_notice(int(number))
        for t_ns, number in events[events["name"] == ring.SETTINGS][["end_ns", "size"]].tolist():
            self._add_settings(t_ns, int(number))

    def _add_spans(self, slots: Table) -> None:
        if not len(slots):
            return
        queue_ns = _nanoseconds(slots["queued_s"])
        numbers = slots["name"] & ring.FIRST - 1
        columns = {
            "name": self._names(numbers),
            "start_ns": slots["start_ns"] - queue_ns,
            "queue_ns": queue_ns,
            "is_first": slots["name"] >= ring.FIRST,
            "source": self._sources(numbers),
        }
        spans = convert(slots, SPANS, pid=self.pid, **columns)
        self.has_spans = True
        self.view.steps = self._counter.count(spans, numbers, self.view.steps)
        self.has_own_spans |= bool((spans["source"] == SpanSource.MARKED).any())
        if len(self._replies):
            self._join_replies(spans, slots["start_ns"])
        self._sink.add("ids", self._details.join(spans, slots["start_ns"] + self._offset_ns))
        self._sink.add("spans", spans)

    def _join_replies(self, spans: Table, begun_ns: Table) -> None:
        def of_kind(kind: int) -> tuple[Table, Table]:
            own = self._replies.compress(self._replies["name"] == kind)
            _, rows, at = np.intersect1d(begun_ns, own["start_ns"], return_indices=True)
            return rows, own[at]

        rows, replies = of_kind(ring.REPLY)
        queue_ns = spans["queue_ns"][rows]
        first_chunk_ns = _nanoseconds(replies["queued_s"])
        spans["first_byte_ns"][rows] = replies["end_ns"] - spans["start_ns"][rows]
        spans["reply_bytes"][rows] = np.nan_to_num(replies["size"]).clip(0, _MAX_REPLY_BYTES)
        spans["first_token_ns"][rows] = np.where(first_chunk_ns, queue_ns + first_chunk_ns, 0)
        spans["tokens"][rows] = replies["tid"]
        if spans["tokens"].any():
            rows, gaps = of_kind(ring.GAP)
            first_ns = spans["start_ns"][rows] + spans["first_token_ns"][rows]
            spans["gap_ns"][rows] = gap_ns = _nanoseconds(gaps["size"])
            spans["gap_after_ns"][rows] = (gaps["end_ns"] - gap_ns - first_ns).clip(0)

    def _sources(self, numbers: Table) -> Table:
        stated = np.frombuffer(self.file.read(ring.NAMES, ring.SOURCES_AT), np.uint8)
        return _SOURCES[stated[numbers]]

    def _add_activities(self, slots: Table, kind: Activity) -> None:
        rows = convert(slots, ACTIVITIES, kind=kind, pid=self.pid, value=slots["size"])
        if kind in (Activity.COMPILING, Activity.WAITING):
            entries = rows["value"].tolist()
            numbers = {entry: self._label(entry) for entry in set(entries)}
            rows["value"] = [numbers[entry] for entry in entries]
        self._sink.add("activities", rows)

    def _add_phases(self, slots: Table) -> None:
        """Each as the time in which it was being launched, and the rest."""
        if not len(slots := slots[np.isin(slots["size"], list(Phase))]):
            return
        behind_ns = _nanoseconds(slots["queued_s"])
        behind_ns[behind_ns < _EVENT_LATENCY_NS] = 0
        queued_ns = np.maximum(slots["end_ns"] - behind_ns, slots["start_ns"])
        rows = convert(slots, ACTIVITIES, pid=self.pid, value=slots["size"]).repeat(2)
        rows["kind"][::2], rows["kind"][1::2] = Activity.LAUNCHING, Activity.GPU_BUSY
        rows["end_ns"][::2] = rows["start_ns"][1::2] = queued_ns
        for edge in ("start_ns", "end_ns"):  # finer digits are noise, which takes room on disk
            rows[edge] -= rows[edge] % _EVENT_STEP_NS
        self._sink.add("activities", rows.compress(rows["end_ns"] > rows["start_ns"]))

    def _label(self, number: int) -> int:
        return self._sink.site_labels.number(STACK, self._text(number), "", self._uid)

    def _add_notice(self, number: int) -> None:
        """A hook's word that it stepped aside. Every rank may say the same."""
        text, so_far = self._text(number), self._sink.blind_spots.get(Topic.HOOKS.value, "")
        if text not in so_far and len(so_far) < _MAX_NOTICE_CHARS:
            self._sink.unobserved(Topic.HOOKS.value, f"{so_far}; {text}" if so_far else text)

    def _add_settings(self, t_ns: int, number: int) -> None:
        if number not in self._settings:
            self._settings.add(number)
            for note in settings.notes(t_ns, self.pid, self._text(number)):
                self._sink.note(note)

    def _text(self, number: int) -> str:
        return self.file.text(ring.STACKS_AT + number * ring.STACK_BYTES, ring.STACK_BYTES)

    def _read_rank(self) -> None:
        rank, size = found = struct.unpack("<qq", self.file.read(16, ring.RANK * 8))
        if found != self._rank and 0 <= rank < size < _MAX_RANKS:
            self._rank = rank, size
            given = environments.read(self.pid)
            # A launcher's own word stands. It is new if the process was slow to exec.
            if (place := launch.rank_of(self.pid, given)) is None or place.size == 1:
                place = launch.placed(self.pid, rank, size, given)
            self._sink.note(place)

    def _read_collections(self, now_ns: int) -> None:
        after = self._last_collection % ring.GC_STAMPS * _GC_STAMP.itemsize
        next_number = self.file.read(8, ring.GC_STAMPS_AT + after)
        if int.from_bytes(next_number, "little") <= self._last_collection:
            return
        stamps = np.frombuffer(
            self.file.read(ring.GC_STAMPS * _GC_STAMP.itemsize, ring.GC_STAMPS_AT), _GC_STAMP
        )
        starts, stops = stamps[::2], stamps[1::2]
        is_new = (stops["number"] > self._last_collection) & (
            stops["number"] == starts["number"] + 1
        )
        if not is_new.any():
            return
        starts, stops = starts[is_new], stops[is_new]
        self._last_collection = int(stops["number"].max())
        times = {
            "start_ns": starts["t_ns"] - self._offset_ns,
            "end_ns": stops["t_ns"] - self._offset_ns,
        }
        pauses = convert(stops, ACTIVITIES, kind=Activity.GC, pid=self.pid, **times)
        is_sane = (pauses["start_ns"] >= self._since_ns) & (pauses["end_ns"] < now_ns + 60 * SECOND)
        self._sink.add(
            "activities",
            pauses[is_sane & (pauses["end_ns"] >= pauses["start_ns"] + _SHORTEST_PAUSE_NS)],
        )

    def _head(self) -> int:
        return int.from_bytes(self.file.read(8, ring.HEAD * 8), "little", signed=True)

    def _take(self, now_ns: int, most_slots: int) -> Table:
        head = self._head()
        if not self._next - _RACING_THREADS <= head < 1 << 62:
            return np.zeros(0, _SLOT)
        first = max(self._next, head - min(most_slots, ring.SLOTS) + 1)
        wanted = min(head + _RACING_THREADS - first + 1, ring.SLOTS)
        slots = np.frombuffer(self._copy(first, wanted), _SLOT)
        numbers = first + np.arange(wanted)
        is_whole = (slots["number"] == numbers) & (slots["number_again"] == numbers)
        written = int(np.flatnonzero(is_whole)[-1]) + 1 if is_whole.any() else 0
        holes = np.flatnonzero(
            ~is_whole[:written] & (slots["number"][:written] <= numbers[:written])
        )
        # A hole is a slot that is being written. It gets one more poll.
        if len(holes) and first + int(holes[0]) != self._stuck_at:
            written = int(holes[0])
            self._stuck_at = first + written
        lost = first - self._next + int((~is_whole[:written]).sum())
        if lost:
            self._open.clear()
            self._counter.lose_count()
        # On a first read, what was overwritten is lost only if the rest is from our time.
        oldest_ns = int(slots["start_ns"][0]) - self._offset_ns
        if lost and (self._polled_ns or oldest_ns >= self._since_ns):
            from_ns = self._polled_ns or self._since_ns
            self._sink.note(Loss(from_ns, now_ns, "spans", lost, self.pid))
        self._next = first + written
        return np.asarray(slots[:written][is_whole[:written]])

    def _copy(self, first: int, count: int) -> bytes:
        at = first % ring.SLOTS
        to_end = min(count, ring.SLOTS - at)
        data = self.file.read(to_end * _SLOT.itemsize, ring.SLOTS_AT + at * _SLOT.itemsize)
        if count > to_end:
            data += self.file.read((count - to_end) * _SLOT.itemsize, ring.SLOTS_AT)
        return data

    def _names(self, numbers: Table) -> Table:
        """Turns the ring's own numbers for names into the recording's."""
        entries, positions = np.unique(numbers, return_inverse=True)
        places = [ring.HEADER_BYTES + number * ring.NAME_BYTES for number in entries.tolist()]
        for at in places:
            if at not in self._labels:
                self._labels[at] = self._sink.number(
                    "span", self.file.text(at, ring.NAME_BYTES), self._uid
                )
        return np.array([self._labels[at] for at in places], np.uint32)[positions]

    def close(self) -> None:
        self._add_unanswered()
        self.view.remember()
        self.file.close()
