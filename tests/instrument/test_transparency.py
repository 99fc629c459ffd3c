"""The same programs, bare and under `run`."""

import fcntl
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from support import TAILCAUSE, wait_for

from tailcause.agent import launcher
from tailcause.agent.sidecar import Sidecar
from tailcause.collect import procfs
from tailcause.collect.options import Options

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# With all of them blocked, each is taken as soon as it comes, so that none merges with its twin.
LISTENER = """
import os, select, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
os.write(1, b"%d\\n" % os.getpid())
while True:
    if got := signal.sigtimedwait(signal.valid_signals(), 60):
        os.write(1, b"%d\\n" % got.si_signo)
    else:
        break
"""
OWN_GROUP = "import os; os.getpgrp() == os.getpid() or os.setpgid(0, 0)\n"
SURROUNDINGS = """
import json, os, resource, signal, sys
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
fds = [fd for fd in range(200) if os.path.exists(f"/proc/self/fd/{fd}")]
print(json.dumps({
    "input": sys.stdin.readline(),
    "fds": {fd: os.isatty(fd) for fd in fds if os.get_inheritable(fd)},
    "signals": [status["SigBlk"], status["SigIgn"]],
    "limits": [resource.getrlimit(n) for n in range(16)],
    "same": [os.getcwd(), os.umask(0), os.nice(0), open("/proc/self/oom_score_adj").read()],
    "cpus": sorted(os.sched_getaffinity(0)),
    "terminal": os.isatty(0) and [os.tcgetpgrp(0) == os.getpgrp(), os.get_terminal_size(1)],
    "environment": {k: v for k, v in os.environ.items() if "TAILCAUSE" not in k},
}))
"""


class Job:
    def __init__(self, popen, out_fd):
        self.popen, self.out_fd, self._data = popen, out_fd, b""

    def line(self, timeout_s=30):
        while b"\n" not in self._data:
            if not select.select([self.out_fd], [], [], timeout_s)[0]:
                return None
            if not (more := os.read(self.out_fd, 1 << 16)):
                return ""
            self._data += more
        line, _, self._data = self._data.partition(b"\n")
        return line.decode().strip()


@pytest.fixture
def both(tmp_path):
    """Gives what `play` returns for a bare job, having found it the same under `run`."""

    @contextmanager
    def started(prefix, code, has_terminal, prepare, options):
        ours, theirs = os.openpty() if has_terminal else os.pipe()
        if has_terminal:
            modes = termios.tcgetattr(theirs)
            modes[3] = modes[3] & ~termios.ECHO | termios.NOFLSH
            termios.tcsetattr(theirs, termios.TCSANOW, modes)

        def as_from_a_shell():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if has_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            elif prepare:
                prepare()

        with (
            open(tmp_path / "errors", "w") as errors,
            subprocess.Popen(
                [*prefix, sys.executable, "-c", code],
                stdin=theirs if has_terminal else subprocess.PIPE,
                stdout=theirs,
                stderr=errors,
                cwd=tmp_path,
                preexec_fn=lambda: (as_from_a_shell(), has_terminal or os.setpgrp()),
                start_new_session=has_terminal,
                **options,
            ) as popen,
        ):
            os.close(theirs)
            try:
                yield Job(popen, ours)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(popen.pid, signal.SIGKILL)
                os.close(ours)

    def compare(code, play, has_terminal=False, prepare=None, flags=(), **options):
        found = []
        for prefix in ([], [*TAILCAUSE, "run", "--no-ebpf", *flags, "--"]):
            environment = {"TMPDIR": str(tmp_path), "LANG": "C.UTF-8", "OWN": "a b"}
            with started(
                prefix, code, has_terminal, prepare, options | {"env": environment}
            ) as job:
                found.append(play(job))
        assert found[0] == found[1], (tmp_path / "errors").read_text()
        return found[0]

    return compare


def to_each_process(leader, number):
    """As Slurm and systemd signal a job."""
    for pid in [leader, *procfs.children(leader)]:
        os.kill(pid, number)


@pytest.mark.live
@pytest.mark.parametrize(
    ("send", "start"),
    [(os.kill, ""), (os.killpg, ""), (to_each_process, ""), (to_each_process, OWN_GROUP)],
)
def test_every_catchable_signal_arrives_once(both, send, start):
    def play(job):
        heard = [job.line()][1:]
        for number in CATCHABLE:
            send(job.popen.pid, number)
            heard.append(job.line(5))
        return [*heard, job.line(0.3)]

    assert both(start + LISTENER, play) == [*(str(int(number)) for number in CATCHABLE), None]


@pytest.mark.live
@pytest.mark.parametrize("flags", [[], ["--step-pattern", "step"]])
def test_the_terminals_signals_arrive_once(both, flags):
    def play(job):
        heard = [job.line()][1:]
        for key in (b"\x03", b"\x1c", b"\x1a", None):
            if key:
                os.write(job.out_fd, key)
            else:
                fcntl.ioctl(job.out_fd, termios.TIOCSWINSZ, bytes([9, 0, 99, 0, 0, 0, 0, 0]))
            heard += [job.line(5), job.line(0.1)]
        return list(map(int, filter(None, heard)))

    wanted = [signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH]
    assert both(LISTENER, play, has_terminal=True, flags=flags) == wanted


@pytest.mark.parametrize("has_terminal", [False, True])
def test_the_job_finds_the_same_surroundings(both, has_terminal):
    def prepare():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (777, 1024))

    def play(job):
        os.write(job.out_fd if has_terminal else job.popen.stdin.fileno(), b"typed\n")
        seen = json.loads(job.line())
        seen["environment"].pop("PYTHONPATH", None)  # which brings the hooks
        return seen, job.popen.wait(60)

    with open(os.devnull) as inherited:
        fd = inherited.fileno()
        seen, status = both(SURROUNDINGS, play, has_terminal, prepare, pass_fds=[fd])
    assert (seen["input"], status) == ("typed\n", 0)
    assert str(fd) in seen["fds"]


def test_a_reader_learns_at_once_that_the_job_closed_its_output(both):
    assert both("import os, time; os.close(1); time.sleep(50)", lambda job: job.line(20)) == ""


@pytest.mark.parametrize("status", [1, 137, 255, -signal.SIGINT, -signal.SIGKILL, -signal.SIGSEGV])
def test_run_ends_as_the_job_did(both, status):
    code = f"import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), {-status})"
    code = code if status < 0 else f"exit({status})"
    assert both(code, lambda job: job.popen.wait(60)) == status


def test_every_way_to_end_is_passed_on():
    """All of them, without the second that each recorder takes to start."""
    code = """
import os, signal
from tailcause.agent import forwarding
harmless = [getattr(signal, "SIG" + x) for x in "CHLD CONT URG WINCH STOP TSTP TTIN TTOU".split()]
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
for status in [*range(256), *(-n for n in signal.valid_signals() if n not in harmless)]:
    if not (pid := os.fork()):
        forwarding.end_like(status)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_stopping_and_continuing_look_the_same_to_a_shell(both, send):
    def play(job):
        pid, seen = int(job.line()), []
        for resumed in (job.popen.pid, pid):
            send(job.popen.pid, signal.SIGTSTP)
            seen.append(os.WSTOPSIG(os.waitpid(job.popen.pid, os.WUNTRACED)[1]))
            wait_for(lambda: procfs.stat(pid).state == "T")
            os.kill(resumed, signal.SIGCONT)
            seen.append(os.WIFCONTINUED(os.waitpid(job.popen.pid, os.WCONTINUED)[1]))
            wait_for(lambda: procfs.stat(pid).state != "T")
            time.sleep(0.2)
        job.popen.stdin.close()
        return seen, job.popen.wait(60)

    code = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read(); exit(5)"
    assert both(code, play) == ([signal.SIGTSTP, True] * 2, 5)


def test_a_killed_recorder_costs_only_itself(both, tmp_path):
    def play(job):
        pid = int(job.line())
        for helper in set(procfs.children(job.popen.pid)) - {pid}:
            if procfs.read(f"/proc/{helper}/oom_score_adj") == "1000\n":
                os.kill(helper, signal.SIGKILL)
        job.popen.stdin.close()
        return job.popen.wait(60)

    code = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read(); exit(5)"
    assert both(code, play) == 5
    assert "recorder was killed" in (tmp_path / "errors").read_text()


def test_a_job_that_makes_its_own_group_still_reads_the_terminal(both):
    def play(job):
        os.write(job.out_fd, b"typed\n")
        return job.line(), job.popen.wait(60)

    reader = "signal.signal(signal.SIGTTIN, lambda *_: 0); subprocess.run(['head', '-1'])"
    code = f"{OWN_GROUP}import signal, subprocess; {reader}"
    assert both(code, play, has_terminal=True) == ("typed", 0)


def test_a_signal_for_the_jobs_parent_reaches_ours(both):
    heard, before = [], signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    code = "import os, time; os.kill(os.getppid(), 10); time.sleep(0.5)"
    try:
        assert both(code, lambda job: job.popen.wait(60)) == 0
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(heard) == 2


@pytest.mark.parametrize("redirection", [">/dev/full", "2>&- >/dev/null"])
def test_neither_a_failing_output_nor_a_slow_pattern_harms_the_job(tmp_path, redirection):
    job = f"for n in $(seq 300); do echo {'a' * 5000}; echo b >&2; done; exit 5"
    command = [*TAILCAUSE, "run", "--no-ebpf", "--step-pattern", "(a+)+b", "--", "sh", "-c", job]
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    assert subprocess.run([*shell, *command], cwd=tmp_path, timeout=60).returncode == 5


def test_a_recorder_that_hangs_is_left(monkeypatch):
    monkeypatch.setattr(launcher, "_SILENCE_S", 0.1)
    said, (ours, theirs) = [], socket.socketpair()
    with ours, theirs:
        assert launcher._await_findings(launcher.Link(ours), said.append) is None
    assert "is not responding" in said[0]


def test_the_job_has_no_thread_of_ours_to_run_its_finalizers(both):
    code = """
import gc, os, threading, time, tailcause
places, end = set(), time.monotonic() + 1
class Cyclic:
    def __init__(self): self.itself = self
    def __del__(self): places.add(threading.get_native_id() == os.getpid())
gc.set_threshold(10)
while time.monotonic() < end:
    with tailcause.span("step"):
        Cyclic(); time.sleep(0.0005); places.add(len(os.listdir("/proc/self/task")) == 1)
print(places)
"""
    assert both(code, lambda job: job.line()) == "{True}"


def test_a_status_that_comes_with_the_pid_is_heard(tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen(["true"]) as job:
        link, options = launcher.Link(theirs), Options(use_ebpf=False)
        sidecar = Sidecar(tmp_path / "rec", options, 10**8, link, None, None, print)
        ours.sendall(f"{job.pid}\n7\n".encode())
        give_up = threading.Timer(20, ours.shutdown, [socket.SHUT_WR])
        give_up.start()
        is_awaited = sidecar.record()
        give_up.cancel()
    assert is_awaited
