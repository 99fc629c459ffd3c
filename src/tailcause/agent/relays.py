"""For `--step-pattern`: puts a relay on each place that the job's output goes to."""

import fcntl
import os
import subprocess
import sys
import termios
import tty
from collections.abc import Callable
from contextlib import suppress

from tailcause.agent.forwarding import is_readable
from tailcause.collect.spans import relay

_STREAMS = {"stdout": 1, "stderr": 2}
Process = subprocess.Popen[bytes]


class Relays:
    """They inherit our blocked signals, and end with the job's output. Each joins `helpers`."""

    def __init__(
        self, pattern: str, open_fds: list[int], marks_fd: int, helpers: list[int]
    ) -> None:
        self._pattern, self._marks_in, self._helpers = pattern, marks_fd, helpers
        self._streams = {name: fd for name, fd in _STREAMS.items() if fd in open_fds}
        self._processes: list[Process] = []
        self._losses_fd, self._losses_in = os.pipe()

    def around(self, start: Callable[..., Process], environment: dict[str, str]) -> Process:
        """Starts the job."""
        if self._streams == _STREAMS and os.path.sameopenfile(1, 2):
            ends = dict.fromkeys(_STREAMS, self._start(1))  # two would mix up the lines' order
        else:
            ends = {name: self._start(fd) for name, fd in self._streams.items()}
        try:
            # A buffered line would come too late.
            return start(env={"PYTHONUNBUFFERED": "1"} | environment, **ends)
        finally:
            for end in set(ends.values()):
                os.close(end)

    def _start(self, our_fd: int) -> int:
        # The job sees a terminal only if it would have without us.
        source, job_fd = os.openpty() if os.isatty(our_fd) else os.pipe()
        if os.isatty(job_fd):
            tty.setraw(job_fd)
            fcntl.ioctl(
                job_fd, termios.TIOCSWINSZ, fcntl.ioctl(our_fd, termios.TIOCGWINSZ, bytes(8))
            )
        fds = self._marks_in, self._losses_in
        command = [sys.executable, "-I", "-S", relay.__file__, self._pattern, *map(str, fds)]
        self._processes.append(subprocess.Popen(command, stdin=source, stdout=our_fd, pass_fds=fds))
        self._helpers.append(self._processes[-1].pid)
        os.close(source)
        return job_fd

    def wait(self) -> None:
        for process in self._processes:
            # A daemon that the job left behind keeps its relay alive, and needs it.
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)

    def has_lost_output(self) -> bool:
        return is_readable(self._losses_fd, 0)
