"""Makes our process stand for the job: its signals, its stops and its way of ending.

The job stays in our process group, so it gets the terminal's and the group's signals itself. A
witness in that group gets those too, and so only what the witness did not get is passed on. For a
job that leaves the group, a witness outside it serves.
Every signal is blocked meanwhile. This needs only the standard library.
"""

import os
import resource
import select
import signal
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

EVERY_SIGNAL = signal.valid_signals()
_REPORT = struct.Struct("<iid")
_PING = signal.SIGRTMAX  # delivered after any other
_GRACE_S = 0.03  # Slurm and systemd signal a job's processes one by one
_TERMINAL_S = 0.2  # between looks at whether the job needs it
_STALE_S, _ANSWER_S, _LOOK_S, _MOST_ROUNDS = 1, 2, 0.05, 20


class _Sent(NamedTuple):
    number: int
    sender: int


def in_child(work: Callable[[], object]) -> int:
    """Forks a helper that no signal but SIGKILL ends, and returns its pid."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, EVERY_SIGNAL)
    try:
        if pid := os.fork():
            return pid
        try:
            work()
        except Exception:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def end_helpers(pids: list[int]) -> None:
    """Before this process becomes the job, which must find no child of ours."""
    until_s = time.monotonic() + _ANSWER_S  # one may be stuck in a driver
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < until_s:
                time.sleep(0.005)
    signal.sigtimedwait([signal.SIGCHLD], 0)


def open_fds() -> list[int]:
    """Some may lie above `ulimit -n`. The one that lists them is closed again by now."""
    return list(map(int, os.listdir("/proc/self/fd")))


def _close_all(but_fd: int | None = None) -> None:
    for fd in open_fds():
        if fd != but_fd:
            with suppress(OSError):
                os.close(fd)


def is_readable(fd: int, timeout_s: float | None) -> bool:
    """`select` fails from number 1,024 on, which ours have if the job inherits that many."""
    (poll := select.poll()).register(fd, select.POLLIN)
    return bool(poll.poll(None if timeout_s is None else 1000 * timeout_s))


def _stat(pid: int) -> list[str]:
    """The fields from the state on."""
    with open(f"/proc/{pid}/stat", errors="replace") as file:
        return file.read().rpartition(") ")[2].split()


def _bear_witness(command: list[str], reports_fd: int, parent: int) -> None:
    _close_all(but_fd=reports_fd)
    # Whoever picks processes by name must not pick this one with ours and without the job.
    with suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        with open("/proc/self/comm", "w") as name:
            name.write("signal-witness")
        start, end = map(int, _stat(os.getpid())[45:47])
        title = os.fsencode(" ".join(["[witness]", *command]))[: end - start - 1]
        os.pwrite(memory.fileno(), title.ljust(end - start, b"\0"), start)
    with suppress(OSError):
        while os.getppid() == parent:
            if got := signal.sigtimedwait(EVERY_SIGNAL, 1):
                os.write(reports_fd, _REPORT.pack(got.si_signo, got.si_pid, time.monotonic()))


def _wake(parent: int, job: int) -> None:
    """Whoever continues the job by its own pid knows nothing of us."""
    os.setsid()
    _close_all()
    with suppress(OSError):
        while os.getppid() == parent:
            time.sleep(_LOOK_S)
            if _stat(job)[0] != "T":
                os.kill(parent, signal.SIGCONT)


def _take_default_action(number: int) -> None:
    if number not in (signal.SIGKILL, signal.SIGSTOP):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def end_like(status: int) -> NoReturn:
    """Takes an exit status, or a signal's negative."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's
        with suppress(OSError, ValueError):
            _take_default_action(-status)
    os._exit(status if status >= 0 else 128 - status)  # a container's first process is still here


class _Witness:
    def __init__(self, command: list[str], helpers: list[int]) -> None:
        self._reports_fd, theirs = os.pipe()
        self.pid = in_child(partial(_bear_witness, command, theirs, os.getpid()))
        helpers.append(self.pid)
        os.close(theirs)

    def reports(self, since_s: float) -> Iterator[_Sent]:
        """Up to the ping that it was just sent."""
        while is_readable(self._reports_fd, _ANSWER_S):
            if not (data := os.read(self._reports_fd, _REPORT.size)):
                break
            number, sender, at_s = _REPORT.unpack(data)
            if at_s >= since_s:
                if (number, sender) == (_PING, os.getpid()):
                    break
                yield _Sent(number, sender)


def _has_left(job: int) -> bool:
    """A job that made a group of its own would, in our place, have led ours."""
    return os.getpgid(job) != os.getpgrp() == os.getpid()


class Forwarder:
    """Make it before the job starts, with every signal blocked. It adds its own to `helpers`."""

    def __init__(self, command: list[str], helpers: list[int]) -> None:
        self._inside, self._outside = _Witness(command, helpers), _Witness(command, helpers)
        os.setpgid(self._outside.pid, 0)
        self._helpers = set(helpers)  # those that live
        self._ours = {os.getpid()}
        self._terminal_fd = None
        with suppress(OSError):
            self._terminal_fd = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)

    def follow(self, job: int) -> int:
        """Until it ends. Returns its exit status, or its signal's negative."""
        status = None
        while status is None:
            if sent := self._received(None if self._terminal_fd is None else _TERMINAL_S):
                self._pass_on(sent, job)
            if _has_left(job):
                self._move_terminal(os.getpgrp(), job)
            status = self._reap(job)
        self._move_terminal(job, os.getpgrp())
        for witness in (self._inside, self._outside):
            self.signal_helper(witness.pid, signal.SIGKILL)
        self._received(0)  # these were for the job
        return status

    def _move_terminal(self, group: int, to_group: int) -> None:
        with suppress(OSError):
            if self._terminal_fd is not None and os.tcgetpgrp(self._terminal_fd) == group:
                os.tcsetpgrp(self._terminal_fd, to_group)
                os.killpg(to_group, signal.SIGCONT)  # it may have stopped for want of it

    def signal_helper(self, pid: int, number: int) -> None:
        if pid in self._helpers:
            os.kill(pid, number)

    def _received(self, timeout_s: float | None) -> list[_Sent]:
        """Those that others sent, from the first that comes."""
        found = []
        if timeout_s is None:
            got: signal.struct_siginfo | None = signal.sigwaitinfo(EVERY_SIGNAL)
        else:
            got = signal.sigtimedwait(EVERY_SIGNAL, timeout_s)
        while got:
            is_about_child = got.si_signo == signal.SIGCHLD and got.si_code > 0
            if not is_about_child and got.si_pid not in self._ours:
                found.append(_Sent(got.si_signo, got.si_pid))
            got = signal.sigtimedwait(EVERY_SIGNAL, 0)
        return found

    def _pass_on(self, sent: list[_Sent], job: int) -> None:
        since_s, witnessed = time.monotonic() - _STALE_S, list[_Sent]()
        if any(one.number == signal.SIGCONT for one in sent):
            for pid in self._helpers:  # they may have been stopped with the group
                os.kill(pid, signal.SIGCONT)
        time.sleep(_GRACE_S)
        witness = self._outside if _has_left(job) else self._inside
        for _ in range(_MOST_ROUNDS):
            self.signal_helper(witness.pid, _PING)
            witnessed += witness.reports(since_s)
            if not (more := self._received(0)):
                break
            sent += more
        for one in sent:
            if one not in witnessed:
                # What the job sends its parent is meant for ours.
                with suppress(OSError):  # such as for sudo
                    if to := os.getppid() if one.sender == job else job:
                        os.kill(to, one.number)
            elif one.number >= signal.SIGRTMIN:  # only these are queued, and so can be counted
                witnessed.remove(one)

    def _reap(self, job: int) -> int | None:
        """Any child, as in a container we may have been left orphans."""
        while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            pid, status = found
            if not os.WIFSTOPPED(status):
                self._helpers.discard(pid)
                if pid == job:
                    return os.waitstatus_to_exitcode(status)
            elif pid == job:
                self._stop_with(job, os.WSTOPSIG(status))
        return None

    def _stop_with(self, job: int, number: int) -> None:
        with suppress(OSError):  # with no waker, it is safer to stay awake
            waker = in_child(partial(_wake, os.getpid(), job))
            self._ours = {os.getpid(), waker}
            _take_default_action(number)
            os.kill(waker, signal.SIGKILL)
