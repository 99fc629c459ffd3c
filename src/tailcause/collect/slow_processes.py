"""Which processes have slow spans right now, so that expensive sampling is spent on them."""

from tailcause.collect import procfs
from tailcause.instrument.trigger import Trigger
from tailcause.model.tables import MS, SECOND, lengths_ns, pairs
from tailcause.model.telemetry import Telemetry
from tailcause.model.thresholds import MIN_LOSS_MS, RISE_TIMES

_SLOW_FOR_NS = 2 * SECOND
_PATIENCE = 20  # slow chunks in a row, after which a slowdown has been sampled enough
_MAX_SERIES = 4096


class SlowProcesses:
    def __init__(self) -> None:
        self._triggers: dict[tuple[int, int], Trigger] = {}  # by pid and span name
        self._until_ns: dict[int, int] = {}
        self._tids: dict[int, set[int]] = {}

    def pids(self, now_ns: int) -> set[int]:
        return {pid for pid, until_ns in self._until_ns.items() if now_ns < until_ns}

    def may_be_slow(self, pid: int, tid: int) -> bool:
        """Whether it ran slow spans, or is in a process whose slow spans name no thread."""
        tids = self._tids.get(pid)
        return bool(tids and (0 in tids or procfs.inner_id(pid, tid) in tids))

    def see(self, chunk: Telemetry, now_ns: int) -> None:
        self._until_ns = {pid: self._until_ns[pid] for pid in self.pids(now_ns)}
        self._tids = {pid: self._tids[pid] for pid in self._until_ns}
        if len(self._triggers) > _MAX_SERIES:
            self._triggers.clear()
        # An open span's length so far says nothing of what is usual, so it is not learned.
        for table, is_slow in (("spans", Trigger.judge), ("open_spans", Trigger.is_slow)):
            spans = chunk[table]
            took_ns = lengths_ns(spans)
            for (pid, name), rows in pairs(spans["pid"], spans["name"]).items():
                if is_slow(self._trigger(pid, name), float(took_ns[rows].sum()), len(rows)):
                    self._until_ns[pid] = now_ns + _SLOW_FOR_NS
                    self._tids[pid] = set(spans["tid"][rows].tolist())

    def _trigger(self, pid: int, name: int) -> Trigger:
        if (pid, name) not in self._triggers:
            trigger = Trigger(RISE_TIMES, least_lost_ns=MIN_LOSS_MS * MS, patience=_PATIENCE)
            self._triggers[pid, name] = trigger
        return self._triggers[pid, name]
