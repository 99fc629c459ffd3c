"""Notes which rank each target is. Of its environment, nothing else is kept."""

from tailcause.collect import procfs
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink, Source
from tailcause.model import launch
from tailcause.model.notes import Rank
from tailcause.model.tables import SECOND

_YOUNG_NS = 5 * SECOND  # a launcher's child gets its variables only at exec


def read(pid: int) -> dict[str, str]:
    entries = procfs.read(f"/proc/{pid}/environ").split("\0")
    return dict(entry.partition("=")[::2] for entry in entries)


class Ranks(Source):
    period_ns = SECOND

    def __init__(self, sink: Sink, targets: Targets) -> None:
        self._sink, self._targets = sink, targets
        self._known: dict[int, tuple[int, Rank | None]] = {}
        self._polled_ns = 0

    def poll(self, now_ns: int) -> None:
        known, last_ns, self._polled_ns = self._known, self._polled_ns, now_ns
        self._known = {pid: known.get(pid, (now_ns, None)) for pid in self._targets.pids}
        for pid, (since_ns, before) in self._known.items():
            if last_ns - since_ns < _YOUNG_NS:  # polls may be further apart than that
                rank = launch.rank_of(pid, read(pid))
                if rank and rank != before:
                    self._known[pid] = since_ns, rank
                    self._sink.note(rank)
