"""Owns an experiment's processes, files and cgroups, and removes them whatever happens."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tailcause.collect.procfs import cgroups
from tailcause.model.errors import TailcauseError

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Unavailable(TailcauseError):
    """This host or user cannot run an experiment."""


class Process:
    """A process of ours, with its descendants."""

    def __init__(self, popen: subprocess.Popen[bytes], name: str, errors: Path) -> None:
        self.popen, self.pid, self.name, self.errors = popen, popen.pid, name, errors

    def await_ready(self, timeout_s: float = 90) -> "Process":
        assert self.popen.stdout
        if (
            not select.select([self.popen.stdout], [], [], timeout_s)[0]
            or not self.popen.stdout.readline()
        ):
            raise Unavailable(f"{self.name} did not start: {self.last_error()}")
        return self

    def await_pause(self) -> "Process":
        self.await_ready()
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return self

    def last_error(self) -> str:
        return (self.errors.read_text(errors="replace").strip().splitlines() or ["no message"])[-1]

    def signal(self, number: int) -> None:
        # Once reaped, its id may be someone else's.
        if self.popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self.popen.wait()
        if self.popen.stdout:
            self.popen.stdout.close()


class Rig:
    """The job gets the last CPU, and all else the first. `life_s` bounds every process."""

    def __init__(self, cleanup: ExitStack, life_s: float) -> None:
        self.cleanup, self._deadline = cleanup, time.monotonic() + life_s
        self.allowed_cpus = sorted(os.sched_getaffinity(0))
        self.other_cpu, self.job_cpu = self.allowed_cpus[0], self.allowed_cpus[-1]
        self.folder, self.scratch = (self._temporary(path) for path in ("/var/tmp", "/dev/shm"))
        self.environment: dict[str, str] = {}
        self.pids: list[int] = []

    def _temporary(self, parent: str) -> Path:
        usable = parent if os.access(parent, os.W_OK) else None
        return Path(
            self.cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix="tailcause-lab-", dir=usable)
            )
        )

    def bounded(
        self,
        command: Sequence[str],
        *,
        cpus: Sequence[int] = (),
        groups: Sequence[Path] = (),
        network: str | None = None,
        parent: int | None = None,
    ) -> list[str]:
        """A command that runs that one in its place, and ends with its parent or the rig's life."""
        bounds = {
            "command": list(command),
            "parent": parent,
            "life_s": max(int(self._deadline - time.monotonic()), 1),
            "cpus": list(cpus) or [self.other_cpu],
            "cgroups": [str(group) for group in groups],
            "network": network,
        }
        launcher = str(Path(__file__).with_name("launch.py"))
        return [sys.executable, "-I", "-S", launcher, json.dumps(bounds)]

    def start(
        self, command: Sequence[str], *, name: str = "", is_chatty: bool = False, **where: Any
    ) -> Process:
        """A chatty program would fill a pipe, so its output goes with its errors."""
        errors = self.scratch / f"errors-{len(self.pids)}"
        with open(errors, "wb") as stream:
            popen = subprocess.Popen(
                self.bounded(command, parent=os.getpid(), **where),
                stdin=subprocess.DEVNULL,
                stdout=stream if is_chatty else subprocess.PIPE,
                stderr=stream,
                env=os.environ | self.environment,
                start_new_session=True,
            )
        process = Process(popen, name or command[0], errors)
        self.cleanup.callback(process.end)
        self.pids.append(process.pid)
        return process

    def program(
        self, function: str, arguments: dict[str, Any], *, name: str = "", **where: Any
    ) -> Process:
        """Starts "module.function" from `programs`, under a name that says nothing by default."""
        module, _, chosen = function.partition(".")
        name = name or f"proc-{len(self.pids)}"
        command = [sys.executable, "-m", f"tailcause.lab.programs.{module}", name, chosen]
        return self.start([*command, json.dumps(arguments, default=str)], name=function, **where)

    def cgroup(self, controller: str, role: str = "job") -> cgroups.Cgroup:
        """A new cgroup below our own. Under v2 all controllers share one."""
        lineage = cgroups.Hierarchy().lineage(cgroups.memberships(os.getpid()), controller)
        if not lineage:
            raise Unavailable(f"there is no cgroup tree with the {controller} controller")
        own = lineage[0]
        name = f"{self.scratch.name}-{role}"
        try:
            if (
                own.is_v2
                and controller != "freezer"  # built into v2
                and controller not in (own.folder / "cgroup.subtree_control").read_text().split()
            ):
                raise Unavailable(f"the {controller} controller is not enabled below our cgroup")
            if not (own.folder / name).exists():
                (own.folder / name).mkdir()
                self.cleanup.callback(_remove_cgroup, own.folder / name)
        except OSError as error:
            raise Unavailable(f"cannot make a cgroup ({error.strerror})") from None
        return cgroups.Cgroup(os.path.join(own.path, name), own.folder / name, own.is_v2)


def _remove_cgroup(folder: Path) -> None:
    for _ in range(100):  # killed descendants take a moment to leave
        with suppress(OSError):
            return folder.rmdir()
        time.sleep(0.05)
    return folder.rmdir()


@contextmanager
def open_rig(life_s: float) -> Iterator[Rig]:
    def interrupt(number: int, frame: object) -> None:
        ignore_more()
        raise SystemExit(128 + number)

    def ignore_more() -> None:
        for number in _STOPPING:
            signal.signal(number, lambda *_: None)

    with ExitStack() as cleanup:
        for number in _STOPPING:
            cleanup.callback(signal.signal, number, signal.signal(number, interrupt))
        cleanup.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        try:
            rig = Rig(cleanup, life_s)
            os.sched_setaffinity(0, {rig.other_cpu})
            yield rig
        finally:
            ignore_more()  # a second Ctrl-C must not cut the clean-up short
