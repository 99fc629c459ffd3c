"""Collects into a recording until told to stop."""

import resource
import select
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tailcause.agent import footprint
from tailcause.agent.headroom import PLENTY, Guard, Limits
from tailcause.agent.retention import Retention
from tailcause.agent.stalls import Stalls
from tailcause.analysis.breakdown.span_sources import Tally
from tailcause.collect.collector import Collector, Sleep, host_name
from tailcause.collect.options import Options
from tailcause.collect.procfs.targets import Targets
from tailcause.model.errors import TailcauseError
from tailcause.model.notes import Loss
from tailcause.model.tables import MS, SECOND
from tailcause.model.telemetry import Telemetry
from tailcause.model.units import counted, duration
from tailcause.store.writer import CAP_BYTES, Writer

_SETTLE_NS = 100 * MS
_CHUNK_BYTES = 4 << 20  # a chunk is copied on its way, within the job's memory limit
Say = Callable[[str], None]


def sleep_or_wake(until_ns: int, fds: list[int], bell: list[int]) -> bool:
    """Returns whether the bell rang, which ends the sleep at once."""
    poll = select.poll()
    for fd in (*bell, *fds):
        poll.register(fd, select.POLLIN)
    woken = {fd for fd, _ in poll.poll(max(until_ns - time.monotonic_ns(), 0) / MS)}
    if woken and woken.isdisjoint(bell):  # a job that forks all the time must not keep us spinning
        return sleep_or_wake(min(until_ns, time.monotonic_ns() + _SETTLE_NS), [], bell)
    return bool(woken)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[Sleep]:
    """Handles signals, and gives a sleep that any of them cuts short."""
    alarm, bell = socket.socketpair()
    for end in (alarm, bell):
        end.setblocking(False)

    def sleep(until_ns: int, fds: list[int]) -> None:
        if sleep_or_wake(until_ns, fds, [alarm.fileno()]):
            with suppress(BlockingIOError):
                alarm.recv(4096)

    # One that our parent ignores, as nohup does, stays ignored.
    wanted = [n for n in numbers if signal.getsignal(n) != signal.SIG_IGN]
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in wanted}
    fd_before = signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    with alarm, bell:
        try:
            yield sleep
        finally:
            signal.set_wakeup_fd(fd_before)
            for number, action in before.items():
                signal.signal(number, action)


def allow_many_files() -> None:
    """Each uprobe takes two descriptors."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Recorder:
    def __init__(
        self,
        path: Path,
        targets: Targets,
        say: Say,
        options: Options,
        cap_bytes: int = CAP_BYTES,
        folder: Path | None = None,
    ) -> None:
        """`folder` also has the recordings of the job's other nodes."""
        allow_many_files()
        self.collector = Collector(targets, options)
        self._retention = Retention(keeps_all=options.keeps_all_detail)
        self.writer = Writer(path, cap_bytes)
        sink = self.collector.sink
        self._stalls = Stalls(path, folder or path, host_name(), lambda: sink.is_simulated, say)
        self.collector.tell_positions(self._stalls.hear)
        self._started_ns = time.monotonic_ns()
        self._counts: Counter[str] = Counter()
        self._tally = Tally()
        if options.use_ebpf and self.collector.probes is None:
            say(f"No eBPF: {self.collector.sink.blind_spots['eBPF']}.")

    def run(self, is_done: Callable[[], bool], sleep: Sleep, until_ns: int = 2**63) -> None:
        next_chunk_ns = 0
        while not is_done() and not self.writer.error and time.monotonic_ns() < until_ns:
            due_ns = self.collector.poll()
            now_ns = time.monotonic_ns()
            is_due = now_ns >= next_chunk_ns and self.collector.is_fresh
            if is_due or self.collector.sink.size_bytes > _CHUNK_BYTES:
                next_chunk_ns = (now_ns // SECOND + 1) * SECOND
                self._store(self.collector.take())
            self.collector.rest(min(due_ns, until_ns), sleep, is_done)

    def _store(self, chunk: Telemetry, *, is_last: bool = False) -> None:
        scraped_ns = chunk["spans"]["end_ns"][chunk["spans"]["count"] > 0]
        self._tally.add(chunk["spans"], chunk["spans"]["count"] == 0)
        self._counts["intervals"] += len(set(scraped_ns.tolist()))
        self._counts["calls"] += len(chunk["gpu_calls"])
        self._counts["lost"] += sum(loss.count for loss in chunk.all(Loss))
        self.writer.append(self._retention.add(chunk, is_last=is_last))

    def finish(self, shortage: str | None = None) -> str:
        """Closes the recording, and returns a line about it."""
        if shortage:
            self.collector.sink.unobserved("the end", f"recording stopped early because {shortage}")
        length = duration(time.monotonic_ns() - self._started_ns)
        try:
            self._store(self.collector.close(), is_last=True)
        finally:
            self._stalls.close()
            self.writer.close()
        path, counts = self.writer.path, self._counts
        if self.writer.error:
            raise TailcauseError(
                f"Writing {path} failed ({self.writer.error}). The data written so far is kept; "
                "record to another disk."
            )
        spans, seen = self._tally.count_once(), [length]
        if spans or not counts["intervals"]:
            seen.append(counted(spans, "span"))
        for key, noun in (("intervals", "scraped interval"), ("calls", "GPU call")):
            if counts[key]:
                seen.append(counted(counts[key], noun))
        lost = counted(counts["lost"] + self.writer.dropped_chunks, "event")
        dropped = f"; {self.writer.dropped}" if self.writer.dropped else ""
        return f"Saved {path}: {', '.join(seen)}, {lost} lost{dropped}."


def gave_way(shortage: str, path: Path) -> str:
    return (
        f"Recording stopped because {shortage}; `tailcause diagnose {path}` reads what was saved."
    )


def record(
    path: Path,
    targets: Targets,
    duration_s: float | None,
    say: Say,
    options: Options,
    cap_bytes: int = CAP_BYTES,
) -> None:
    received: list[int] = []
    limits = Limits(shared_with=targets.pids)
    if limits.free_bytes() < PLENTY:
        footprint.go_first()
    with handling((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), received.append) as sleep:
        recorder = Recorder(path, targets, say, options, cap_bytes)
        guard = Guard(
            limits,
            lambda shortage: say(gave_way(shortage, path)),
            has_probes=bool(recorder.collector.probes),
        )
        try:
            recorder.collector.poll()
            say(f"Recording to {path}; Ctrl-C stops.")
            until_ns = (
                2**63 if duration_s is None else time.monotonic_ns() + int(duration_s * SECOND)
            )
            recorder.run(
                lambda: bool(received or guard.shortage) or targets.are_gone, sleep, until_ns
            )
            if targets.are_gone:
                say("The target has exited.")
        finally:
            say(recorder.finish(guard.shortage))
            guard.stop()
    if guard.shortage:
        raise TailcauseError(gave_way(guard.shortage, path))
