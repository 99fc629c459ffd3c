"""Keeps a recording within its size, and within a share of the disk's free space.

Whole segments are thinned, the calmest first: they lose their detail, and then their spans too.
The first segment goes last, and the one being written never. Notes and the clock always stay.
"""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tailcause.model.errors import TailcauseError
from tailcause.model.notes import DROPPED, Loss, Note, Unobserved
from tailcause.model.tables import MS, SECOND, SUMMED, TABLES, Table, lengths_ns, split, table
from tailcause.model.telemetry import Telemetry
from tailcause.model.units import duration
from tailcause.store import format

_FREE_SHARE = 0.1  # the rest is the job's, for its checkpoints
_SEGMENTS = 16  # at least, in a full recording
_SPANS = frozenset(("spans", "open_spans", "gpu_calls"))
_DETAIL = TABLES.keys() - _SPANS - {"clock", "summed"}
# Against the usual mean of a name's spans in recent chunks. It only ranks the segments.
_SLOW_TIMES, _USUAL_CHUNKS, _CALM_NS = 1.25, 300, 200 * MS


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
    has_detail: bool = True
    has_spans: bool = True


class Cap:
    """`mark_summed` tells readers that a segment has no detail for those times."""

    def __init__(
        self, folder: Path, cap_bytes: int, mark_summed: Callable[[int, Table], None]
    ) -> None:
        self._folder, self._cap_bytes, self._mark_summed = folder, cap_bytes, mark_summed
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
        self._closed.append(self._open)
        self._open = _Segment(len(self._closed), self._open.last_ns, self._open.last_ns)

    def make_room(self) -> list[Note]:
        """Returns the notes that say what was dropped. Nothing else may be rewriting segments."""
        self._measure()  # they have shrunk since they were written
        notes: list[Note] = []
        for segment, with_spans in self._in_order():
            if not self.is_exceeded:
                break
            notes += self._thin(segment, with_spans)
        if self.is_exceeded:
            raise TailcauseError(f"it no longer fits in {self._limit()}")
        no_detail = sum(s.last_ns - s.first_ns for s in self._closed if not s.has_detail)
        no_spans = sum(s.last_ns - s.first_ns for s in self._closed if not s.has_spans)
        if no_detail:
            self.dropped = (
                f"to stay within {self._limit()}, the calmest {duration(no_detail)} lost their "
                "detail" + (f", and {duration(no_spans)} of that their spans" if no_spans else "")
            )
            notes.append(Unobserved("size", self.dropped))
        return notes

    def _limit(self) -> str:
        is_cap = self._allowed_bytes == self._cap_bytes
        why = "--max-disk-mb" if is_cap else f"{_FREE_SHARE:.0%} of the disk's free space"
        return f"{self._allowed_bytes / 1e6:,.1f} MB ({why})"

    def _measure(self) -> None:
        sizes: dict[str, int] = defaultdict(int)
        for file in self._folder.glob(f"*{format.SUFFIX}"):
            sizes[file.name.partition(".")[0]] += file.lstat().st_size
        for segment in self._closed:
            segment.size_bytes = sizes[f"{segment.number:06d}"]

    def _in_order(self) -> Iterator[tuple[_Segment, bool]]:
        """Segments, each with whether its spans go too."""
        middle = sorted(self._closed[1:-1], key=lambda segment: segment.lost_ns)
        calm = [segment for segment in middle if segment.lost_ns < _CALM_NS]
        yield from ((segment, False) for segment in calm)
        yield from ((segment, True) for segment in calm)
        for segments in (middle[len(calm) :], self._closed[:1], self._closed[-1:]):
            for segment in segments:
                yield from ((segment, False), (segment, True))

    def _thin(self, segment: _Segment, with_spans: bool) -> list[Note]:
        if not (segment.has_spans if with_spans else segment.has_detail):
            return []
        for name in _SPANS if with_spans else _DETAIL:
            (self._folder / format.file_name(segment.number, name)).unlink(missing_ok=True)
        if not with_spans:
            whole = table(SUMMED, 1, start_ns=segment.first_ns, end_ns=segment.last_ns)
            self._mark_summed(segment.number, whole)
        segment.has_detail, segment.has_spans = False, not with_spans
        files = self._folder.glob(format.file_name(segment.number, "*"))
        segment.size_bytes = sum(file.lstat().st_size for file in files)
        loss = Loss(segment.first_ns, segment.last_ns, DROPPED, segment.spans)
        return [loss] if with_spans else []
