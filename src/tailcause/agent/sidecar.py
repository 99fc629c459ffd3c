"""The recorder's process under `run`. Whatever happens to it, the job goes on."""

import os
import socket
import time
from dataclasses import replace
from pathlib import Path

from tailcause.agent.headroom import Guard, Limits
from tailcause.agent.launcher import BUSY, DONE, SAVED, Link
from tailcause.agent.recorder import Recorder, Say, gave_way, sleep_or_wake
from tailcause.agent.rendezvous import Leader
from tailcause.collect import procfs
from tailcause.collect.options import Options
from tailcause.collect.procfs import cgroups
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.spans.steplines import StepLines
from tailcause.model.errors import TailcauseError
from tailcause.model.notes import Exit

_LINGER_NS = 10**9


class Sidecar:
    """Other ranks join through `listener`."""

    def __init__(
        self,
        path: Path,
        options: Options,
        cap_bytes: int,
        link: Link,
        marks_fd: int | None,
        listener: socket.socket | None,
        say: Say,
        folder: Path | None = None,
    ) -> None:
        self._link, self._say, self._path = link, say, path
        try:
            self._recorder = Recorder(path, Targets(), say, options, cap_bytes, folder)
        except TailcauseError as error:
            plain = replace(
                options, otlp_http=None, otlp_grpc=None, scrape=None, scrape_metric=None
            )
            if plain == options:
                raise
            self._recorder = Recorder(path, Targets(), say, plain, cap_bytes, folder)
            self._do_without("the server's traces and metrics", str(error))
        collector = self._recorder.collector
        ours = collector.spans.open_mailbox()
        if options.captures_kernels:
            from tailcause.collect.captures import Captures  # slow to load

            collector.add(captures := Captures(collector.sink, path))
            ours |= captures.environment
        self._joined: set[int] = set()
        if listener:
            collector.add(leader := Leader(listener, ours, collector.targets.add))
            self._joined = leader.joined
        if marks_fd is not None:
            collector.add(StepLines(collector.sink, marks_fd))
        collector.poll()
        self._status: int | None = None
        self._guard = Guard(Limits(), self._give_way, has_probes=bool(collector.probes))
        link.send(
            {"environment": ours, "path": str(path), "kills": cgroups.kills_file(os.getpid())}
        )

    def _do_without(self, what: str, problem: str) -> None:
        self._say(f"{problem} Recording continues without {what}.")
        self._recorder.collector.sink.unobserved(what, problem.rstrip("."))

    def _give_way(self, shortage: str) -> None:
        self._say(gave_way(shortage, self._path))
        self._link.send(DONE)

    def record(self) -> bool:
        """Until the job has ended, if nothing goes wrong. Returns whether findings are awaited."""
        try:
            try:
                if pid := self._link.receive(None):
                    self._follow(pid)
            finally:
                line = self._recorder.finish(self._guard.shortage)
            if self._guard.shortage:
                self._say(gave_way(self._guard.shortage, self._path))
            elif pid:
                self._say(line)
        except TailcauseError as error:
            self._say(str(error))
        except Exception as error:
            self._say(f"Recording stopped on an internal error ({error!r}); the job keeps running.")
        self._guard.stop()
        self._listen(0)
        self._link.send(SAVED)
        # While the job runs, we must not hold on to its memory.
        return self._status is not None and not self._link.is_closed

    def _follow(self, pid: int) -> None:
        link, recorder, targets = self._link, self._recorder, self._recorder.collector.targets

        def has_ended() -> bool:
            return self._status is not None or (link.is_closed and not procfs.is_alive(pid))

        def have_all_ended() -> bool:
            return link.is_closed or self._joined.isdisjoint(targets.pids)

        targets.add(pid)
        self._listen(0)  # a brief job's status may have come with its pid, and then rings no bell
        recorder.collector.poll(everything=True)
        recorder.run(lambda: bool(self._guard.shortage) or has_ended(), self._sleep)
        if self._status is not None and not recorder.collector.probes:
            recorder.collector.sink.note(Exit.of_code(time.monotonic_ns(), pid, self._status))
        # The ranks' own launcher waits for the node's others anyway, but must hear of a failure.
        recorder.run(
            lambda: bool(self._guard.shortage) or have_all_ended(),
            self._sleep,
            time.monotonic_ns() + _LINGER_NS if self._status else 2**63,
        )

    def _sleep(self, until_ns: int, fds: list[int]) -> None:
        if self._status is not None:  # and other ranks keep us going
            self._link.send(BUSY)
        is_news = self._status is not None and not self._joined
        bell = [] if self._link.is_closed else [self._link.end.fileno()]
        if not is_news and sleep_or_wake(until_ns, fds, bell):
            self._listen(0)

    def _listen(self, timeout_s: float | None) -> None:
        if (status := self._link.receive(timeout_s)) is not None:
            self._status = status
