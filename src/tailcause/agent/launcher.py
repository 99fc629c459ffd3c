"""Runs a command, with the recorder in a process beside it.

This process stays small and does little, so that the job's status always reaches our caller.
It is started with no site packages, and loads only a little of the standard library.
"""

import ctypes
import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from tailcause.agent import forwarding
from tailcause.agent.ending import Ending
from tailcause.agent.relays import Relays

BUSY, SAVED, DONE = "busy", "saved", "done"
_SAVE_S, _LOOK_S = 5, 0.05
_SILENCE_S, _DIAGNOSIS_S = 45, 180
_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
_SHELL = "/bin/sh"  # runs a script with no `#!` line, as it does for `env` and `timeout`
_PR_SET_NAME, _PR_SET_PTRACER = 15, 0x59616D61


class Link:
    """Carries JSON lines between the launcher and the recorder."""

    def __init__(self, end: socket.socket) -> None:
        self.end, self.is_closed, self._data = end, False, b""

    def send(self, message: Any) -> None:
        with suppress(OSError):
            self.end.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout_s: float | None) -> Any:
        """None if nothing came in time, or will ever come."""
        while b"\n" not in self._data:
            if self.is_closed or not forwarding.is_readable(self.end.fileno(), timeout_s):
                return None
            self.is_closed = True
            with suppress(ConnectionError):
                self._data += (more := self.end.recv(1 << 16))
                self.is_closed = not more
        line, _, self._data = self._data.partition(b"\n")
        return json.loads(line)


class Plan(NamedTuple):
    """What the launcher is told on its command line."""

    command_words: int  # the last ones there
    program: str  # the file that the first of them names
    variables: dict[str, str]  # ours, for the job
    recorder: int
    recording: str
    kills_file: str  # it counts the kills for lack of memory
    link_fd: int
    pattern: str | None
    marks_fd: int | None
    blocked: list[int]  # signals, as our caller had them
    ignores_children: bool


def main() -> NoReturn:
    """It starts with every signal blocked, and ends as the command did."""
    plan, libc = Plan(*json.loads(sys.argv[2])), ctypes.CDLL(None)
    command, helpers = sys.argv[-plan.command_words :], [plan.recorder]
    libc.prctl(_PR_SET_NAME, b"tailcause", 0, 0, 0)
    for fd in filter(None, (plan.link_fd, plan.marks_fd)):
        os.set_inheritable(fd, False)
    inherited, link = inherited_fds(), Link(socket.socket(fileno=plan.link_fd))

    def as_it_was() -> None:
        # Where only ancestors may inspect a process, the recorder could not see its calls.
        libc.prctl(_PR_SET_PTRACER, ctypes.c_ulong(plan.recorder), 0, 0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN if plan.ignores_children else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, plan.blocked)

    def start(**how: Any) -> subprocess.Popen[bytes]:
        how |= {"close_fds": False, "preexec_fn": as_it_was}
        try:
            return subprocess.Popen(command, executable=plan.program, **how)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        return subprocess.Popen([_SHELL, plan.program, *command[1:]], **how)

    try:
        forwarder = forwarding.Forwarder(command, helpers)
        ending = Ending(plan.recording, plan.kills_file)
        environment, relays = with_ours(plan.variables), None
        if plan.pattern is not None and plan.marks_fd is not None:
            relays = Relays(plan.pattern, inherited, plan.marks_fd, helpers)
        job = relays.around(start, environment) if relays else start(env=environment)
    except Exception as error:
        forwarding.end_helpers(helpers)
        if getattr(error, "filename", None) != plan.program:
            _say(f"The recorder failed to start ({error!r}). The job runs unrecorded.")
        as_it_was()
        become(command, {})
    link.send(job.pid)
    let_go(inherited)
    status = forwarder.follow(job.pid)
    try:
        if relays:
            relays.wait()
            if status == 0 and relays.has_lost_output():
                status = 1  # the job could not see the error, and our message may be lost too
                _say("The job exited with 0, but some of its output was lost; exiting with 1.")
        heard = None
        while news := link.receive(0):
            heard = news
        if heard or link.is_closed:  # the recorder has left, as it does when memory runs short
            ending.note(job.pid, status, _say, was_recorder_killed=not heard)
        link.send(status)
        heard = heard if heard == DONE else _await_findings(link, _say) or heard
        forwarder.signal_helper(plan.recorder, signal.SIGKILL)
        if link.is_closed and heard != DONE:
            what = "diagnosis" if heard == SAVED else "recorder"
            _say(f"The {what} was killed, perhaps for lack of memory; try `tailcause diagnose`.")
    finally:
        forwarding.end_like(status)


def _say(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"tailcause: {text}\n".encode(errors="replace"))


def with_ours(ours: Mapping[str, str]) -> dict[str, str]:
    """The environment that we were given, with our folder first on the Python path."""
    given = dict(os.environ)
    # Python may have added a locale to that.
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
        given = dict(entry.partition("=")[::2] for entry in entries if entry.find("=") > 0)
    paths = filter(None, (ours.get("PYTHONPATH"), given.get("PYTHONPATH")))
    return given | dict(ours) | ({"PYTHONPATH": os.pathsep.join(paths)} if ours else {})


def find_program(command: list[str]) -> str:
    """Python's own search would pass over a script with no `#!` line, and run a namesake."""
    import shutil  # too large for the launcher to hold

    return shutil.which(command[0]) or command[0]


def become(command: list[str], ours: Mapping[str, str]) -> NoReturn:
    """The job takes this process's place, so signals and its exit status need no passing on."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    program, environment = find_program(command), with_ours(ours)
    try:
        try:
            os.execve(program, command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        os.execve(_SHELL, [_SHELL, program, *command[1:]], environment)
    except OSError as error:
        _say(f"Cannot run {command[0]!r} ({error.strerror}); check the file.")
        os._exit(2)


def inherited_fds() -> list[int]:
    """A closed standard stream gets a stand-in, or one of our pipes would take its number."""
    found = []
    for fd in forwarding.open_fds():
        with suppress(OSError):
            if os.get_inheritable(fd):
                found.append(fd)
    for _ in {0, 1, 2}.difference(found):
        os.open(os.devnull, os.O_RDWR)
    return found


def let_go(inherited: list[int]) -> None:
    """When the job closes a pipe, its other end must learn of it. We keep only standard error."""
    with open(os.devnull, "r+b") as nothing:
        for fd in inherited:
            if fd < 2:
                os.dup2(nothing.fileno(), fd)
            elif fd > 2:
                os.close(fd)


def _await_findings(link: Link, say: Callable[[str], None]) -> str | None:
    """The recorder's last word. A signal to end leaves it only the time to save."""
    heard, until_s, heard_s = None, None, time.monotonic()
    while heard != DONE and not link.is_closed:
        if news := link.receive(_LOOK_S):
            heard, heard_s = news, time.monotonic()
        # A hung disk or driver must not hold the job's allocation.
        if time.monotonic() - heard_s > (_DIAGNOSIS_S if heard == SAVED else _SILENCE_S):
            say("The recorder is not responding; try `tailcause diagnose` on what it saved.")
            break
        if until_s is None and signal.sigtimedwait(_ENDING, 0):
            until_s = time.monotonic() + _SAVE_S
            link.end.shutdown(socket.SHUT_WR)
        if until_s and (heard == SAVED or time.monotonic() > until_s):
            break
    return heard
