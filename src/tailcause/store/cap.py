"""Keeps a recording within its size, and within a share of the disk's free space.

Whole segments are thinned, the calmest first. They lose their detail, and their spans only while
spans take more room than detail. The start and the end go last. Notes, memory and the clock stay.
"""

import os
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tailcause.model.errors import TailcauseError
from tailcause.model.notes import DROPPED, Loss, Note, Unobserved
from tailcause.model.rows import lengths_ns, split
from tailcause.model.tables import SECOND, TABLES
from tailcause.model.telemetry import Telemetry
from tailcause.model.units import duration
from tailcause.store import format

_FREE_SHARE = 0.1  # the rest is the job's, for its checkpoints
_SEGMENTS = 16  # at least, in a full recording
_SPANS = frozenset(("spans", "open_spans", "gpu_calls"))
# With the levels, which say that it is there.
_DETAIL = TABLES.keys() - _SPANS - {"clock", "memory"}
# Against the usual mean of a name's spans in recent chunks. It only ranks the segments.
_SLOW_TIMES, _USUAL_CHUNKS = 1.25, 300


def allowed_bytes(folder: Path, cap_bytes: int, used_bytes: int) -> int:
    disk = os.statvfs(folder)
    if not disk.f_blocks:  # it does not say, as some FUSE mounts
        return cap_bytes
    return min(cap_bytes, int(_FREE_SHARE * (disk.f_bavail * disk.f_frsize + used_bytes)))


@dataclass
class _Segment:
    number: int
    first_ns: int = 0
    last_ns: int = 0
    spans: int = 0
    lost_ns: float = 0
    size_bytes: int = 0
    span_bytes: int = 0
    detail_bytes: int = 0
    has_detail: bool = True
    has_spans: bool = True


class Cap:
    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self._folder, self._cap_bytes = folder, cap_bytes
        self._closed: list[_Segment] = []
        self._open, self._allowed_bytes = _Segment(0), cap_bytes
        self._means_ns: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_USUAL_CHUNKS))
        self.dropped = ""  # a sentence, once something was

    def add(self, chunk: Telemetry, written_bytes: int) -> None:
        segment, spans = self._open, chunk["spans"]
        if len(times_ns := chunk["clock"]["t_ns"]):
            segment.first_ns = segment.first_ns or int(times_ns[0])
            segment.last_ns = int(times_ns[-1])
        segment.size_bytes += written_bytes
        segment.spans += len(spans)
        for name, rows in split(spans, "name").items():
            dur_ns, means_ns = lengths_ns(rows), self._means_ns[name]
            means_ns.append(float(dur_ns.mean()))
            segment.lost_ns += max(means_ns[-1] - _SLOW_TIMES * median(means_ns), 0) * len(rows)
            segment.lost_ns += float(dur_ns[rows["failed"] > 0].sum())
        if len(chunk["open_spans"]) and not len(spans):  # a hang
            segment.lost_ns += SECOND
        used_bytes = self._used_bytes()
        self._allowed_bytes = allowed_bytes(self._folder, self._cap_bytes, used_bytes)

    def _used_bytes(self) -> int:
        return sum(segment.size_bytes for segment in (*self._closed, self._open))

    @property
    def is_segment_full(self) -> bool:
        return self._open.size_bytes > self._allowed_bytes / _SEGMENTS

    @property
    def is_exceeded(self) -> bool:
        return self._used_bytes() > self._allowed_bytes

    def end_segment(self) -> None:
        self._measure(self._open)
        self._closed.append(self._open)
        self._open = _Segment(len(self._closed), self._open.last_ns, self._open.last_ns)

    def make_room(self) -> list[Note]:
        """Returns the notes that say what was dropped."""
        notes: list[Note] = []
        while self.is_exceeded:
            notes += self._thin(*self._least_needed())
        no_detail = sum(s.last_ns - s.first_ns for s in self._closed if not s.has_detail)
        no_spans = sum(s.last_ns - s.first_ns for s in self._closed if not s.has_spans)
        if no_detail:
            self.dropped = (
                f"to stay within {self._limit()}, detail was dropped for the "
                f"{duration(no_detail)} with the fewest slow spans"
                + (f", and spans too for {duration(no_spans)} of that" if no_spans else "")
            )
            notes.append(Unobserved("size", self.dropped))
        return notes

    def _limit(self) -> str:
        is_cap = self._allowed_bytes == self._cap_bytes
        why = "--max-disk-mb" if is_cap else f"{_FREE_SHARE:.0%} of the disk's free space"
        return f"{self._allowed_bytes / 1e6:,.1f} MB ({why})"

    def _measure(self, segment: _Segment) -> None:
        sizes = {}
        for name in (*TABLES, format.NOTES):
            with suppress(FileNotFoundError):
                sizes[name] = (
                    (self._folder / format.file_name(segment.number, name)).lstat().st_size
                )
        segment.size_bytes = sum(sizes.values())
        segment.span_bytes = sum(sizes.get(name, 0) for name in _SPANS)
        segment.detail_bytes = sum(sizes.get(name, 0) for name in _DETAIL)

    def _least_needed(self) -> tuple[_Segment, bool]:
        """A segment, and whether its spans go too."""
        middle = sorted(self._closed[1:-1], key=lambda segment: segment.lost_ns)
        has_many = sum(one.span_bytes - one.detail_bytes for one in middle) > 0
        for segments in (middle, self._closed[:1], self._closed[-1:]):
            detailed = [segment for segment in segments if segment.has_detail]
            if detailed and not has_many:
                return detailed[0], False
            if with_spans := [segment for segment in segments if segment.has_spans]:
                return with_spans[0], True
        raise TailcauseError(f"it no longer fits in {self._limit()}")

    def _thin(self, segment: _Segment, with_spans: bool) -> list[Note]:
        for name in _SPANS | _DETAIL if with_spans else _DETAIL:
            (self._folder / format.file_name(segment.number, name)).unlink(missing_ok=True)
        segment.has_detail, segment.has_spans = False, not with_spans
        self._measure(segment)
        loss = Loss(segment.first_ns, segment.last_ns, DROPPED, segment.spans)
        return [loss] if with_spans else []
