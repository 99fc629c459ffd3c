"""The ledger without eBPF: exact CPU and run-queue totals from schedstat, sampled sleep reasons."""

import re
from dataclasses import dataclass
from functools import lru_cache

from tailcause.collect import procfs
from tailcause.collect.procfs import tasks, waits
from tailcause.collect.procfs.neighbours import Neighbours
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.coverage import Topic
from tailcause.model.states import State
from tailcause.model.tables import MS, SAMPLES, SECOND, Call

_SURVEY_PERIOD_NS = 200 * MS
_IDLE_AFTER_NS = 2 * SECOND
_MAX_ACTIVE_THREADS = 64
_COUNTER_LAG_NS = 5 * MS  # CPU time is added at each tick, and a queue wait when it ends

_WAIT_CHANNELS = [
    (r"reclaim|shrink|compact|swap|mem_cgroup|too_many_isolated", State.MEMORY, Call.OTHER),
    (r"request_wait_answer|fuse|nfs|rpc_wait|ptlrpc", State.DISK, Call.OTHER),
    (r"freez|refrigerator", State.STOPPED, Call.FREEZER),
    (r"^do_wait", State.ASLEEP, Call.CHILD),
    (r"sk_wait|sk_stream|wait_woken|inet_|skb_wait", State.NETWORK, Call.SOCKET),
    (r"nanosleep", State.TIMER, Call.SLEEP),
    (r"futex", State.ASLEEP, Call.FUTEX),
    (r"poll|select|io_uring|io_cqring", State.ASLEEP, Call.POLL),
]


@lru_cache(maxsize=1024)
def classify_sleep(letter: str, wait_channel: str) -> tuple[State, Call]:
    if letter in "Tt":
        return State.STOPPED, Call.OTHER
    for pattern, state, call in _WAIT_CHANNELS:
        if re.search(pattern, wait_channel):
            return state, call
    return (State.DISK if letter == "D" else State.ASLEEP), Call.OTHER


@dataclass
class _Thread:
    pid: int
    tid: int
    booked_to_ns: int
    active_ns: int
    run_ns: int
    queued_ns: int
    sleeps: int = -1
    cpu: int = 0
    locate_at_ns: int = 0
    was_asleep: bool = False
    queued_in_advance_ns: int = 0
    sleep: tuple[State, Call] = (State.ASLEEP, Call.OTHER)


def _read_totals(pid: int, tid: int) -> tuple[int, int] | None:
    values = procfs.read(f"/proc/{pid}/task/{tid}/schedstat").split()
    if len(values) >= 2:
        return int(values[0]), int(values[1])
    stat = procfs.stat(pid, tid)
    return (stat.cpu_ns, 0) if stat else None


class Sampler:
    period_ns = 20 * MS

    def __init__(self, sink: Sink, targets: Targets) -> None:
        self._sink, self._targets = sink, targets
        self._neighbours = Neighbours(sink)
        self._threads: dict[int, _Thread] = {}
        self._active: list[_Thread] = []
        self._next_survey_ns = self._polled_ns = 0
        if not procfs.read("/proc/self/schedstat"):
            sink.unobserved(Topic.RUN_QUEUES.value, "/proc/PID/schedstat is missing")

    def poll(self, now_ns: int) -> None:
        self._polled_ns = now_ns
        if now_ns >= self._next_survey_ns:
            self._survey(now_ns)
        for thread in self._active:
            self._sample(thread, now_ns)

    def _survey(self, now_ns: int) -> None:
        """Finds new threads, and picks the ones worth sampling at the full rate."""
        self._next_survey_ns = now_ns + _SURVEY_PERIOD_NS
        known, self._threads = self._threads, {}
        for pid in self._targets.pids:
            for tid in procfs.threads(pid):
                if (totals := _read_totals(pid, tid)) is None:
                    continue
                if tid not in known:
                    known[tid] = _Thread(pid, tid, now_ns, now_ns, *totals)
                    if task := tasks.describe(pid, tid, now_ns, is_target=True):
                        self._sink.note(task)
                thread = self._threads[tid] = known[tid]
                if totals[0] != thread.run_ns or now_ns - thread.booked_to_ns > SECOND:
                    self._sample(thread, now_ns)
        recent = [t for t in self._threads.values() if now_ns - t.active_ns < _IDLE_AFTER_NS]
        self._active = sorted(recent, key=lambda t: -t.run_ns)[:_MAX_ACTIVE_THREADS]
        self._neighbours.poll(now_ns)

    def _sample(self, thread: _Thread, now_ns: int) -> None:
        folder = f"/proc/{thread.pid}/task/{thread.tid}"
        totals, status = _read_totals(thread.pid, thread.tid), procfs.read(f"{folder}/status")
        if totals is None or not status:
            return
        letter = (procfs.field(status, "State:") or "R")[0]
        sleeps = procfs.number(status, "voluntary_ctxt_switches:") or 0
        run_ns, queued_ns = totals[0] - thread.run_ns, totals[1] - thread.queued_ns
        has_slept = letter != "R" or sleeps != thread.sleeps or thread.was_asleep
        if letter != "R":
            thread.sleep = classify_sleep(letter, channel := procfs.read(f"{folder}/wchan"))
            if thread.sleep[1] in (Call.OTHER, Call.SOCKET):
                self._add_sample(
                    thread, now_ns, waits.look(self._sink, folder, thread.sleep[0], channel)
                )
        if run_ns or letter == "R":
            thread.active_ns = now_ns
        thread.run_ns, thread.queued_ns = totals
        thread.sleeps, thread.was_asleep = sleeps, letter != "R"
        self._book(thread, now_ns, run_ns, queued_ns, has_slept)

    def _add_sample(self, thread: _Thread, now_ns: int, columns: dict[str, int]) -> None:
        start_ns = max(thread.booked_to_ns, now_ns - self.period_ns)
        columns |= {"start_ns": start_ns, "end_ns": now_ns, "dur_ns": now_ns - start_ns}
        columns |= {"tid": thread.tid, "state": thread.sleep[0]}
        self._sink.add_row("samples", *(columns.get(name, 0) for name in SAMPLES.names or ()))

    def _book(
        self, thread: _Thread, now_ns: int, run_ns: int, queued_ns: int, has_slept: bool
    ) -> None:
        queued_ns = max(queued_ns - thread.queued_in_advance_ns, 0)
        if run_ns:
            thread.queued_in_advance_ns = 0
        gap_ns = max(now_ns - thread.booked_to_ns - run_ns - queued_ns, 0)
        if not has_slept and gap_ns > _COUNTER_LAG_NS:
            # Ready all along, yet not running: the counter has not caught up, or never will.
            thread.queued_in_advance_ns += gap_ns - _COUNTER_LAG_NS
            queued_ns += gap_ns - _COUNTER_LAG_NS
        is_queueing = queued_ns > self.period_ns // 10
        needs_cpu = is_queueing or (run_ns and now_ns >= thread.locate_at_ns)
        if needs_cpu and (stat := procfs.stat(thread.pid, thread.tid)):
            thread.cpu, thread.locate_at_ns = stat.cpu, now_ns + _SURVEY_PERIOD_NS
        if is_queueing or (thread.was_asleep and thread.sleep[0] == State.DISK):
            self._neighbours.look_until(now_ns + SECOND)
        parts = [
            (run_ns, State.RUNNING, thread.cpu),
            (queued_ns, State.RUNNABLE, thread.cpu),
            (gap_ns if has_slept else 0, *thread.sleep),
        ]
        start_ns = thread.booked_to_ns
        thread.booked_to_ns += sum(part[0] for part in parts)
        for dur_ns, state, what in parts:
            if dur_ns > 0:
                row = (start_ns, thread.booked_to_ns, dur_ns, thread.tid, 0, what, state)
                self._sink.add_row("ledger", *row)

    def close(self) -> None:
        for thread in self._threads.values():
            self._sample(thread, self._polled_ns)
