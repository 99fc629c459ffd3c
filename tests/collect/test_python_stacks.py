"""Stacks that are read from outside the job, on every Python that is installed."""

import errno
import os
import random
import subprocess
import sys
import time
import types
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest
from support import ROOT, wait_for

from tailcause.collect.procfs.targets import Targets
from tailcause.collect.pystacks import runtime, source
from tailcause.collect.pystacks.code import line_of
from tailcause.collect.pystacks.interpreter import Interpreter
from tailcause.collect.pystacks.layout import layouts
from tailcause.collect.pystacks.memory import Memory, TornError
from tailcause.collect.pystacks.stable_stack import stable_stack
from tailcause.collect.sink import Sink
from tailcause.collect.spans.rings import Spans
from tailcause.instrument import ring
from tailcause.model.notes import Label
from tailcause.model.sites import STACK, Stack
from tailcause.model.tables import Activity

JOB = ROOT / "tests/jobs/known_stacks.py"
LINES = {
    line.partition("# line: ")[2].split()[0]: number
    for number, line in enumerate(JOB.read_text().splitlines(), 1)
    if "# line: " in line
}
OTHERS = [Path.home() / ".pyenv/versions", *os.environ.get("MORE_PYTHONS", "").split()]
PYTHONS = [
    str(path)
    for minor in layouts()
    for folder in OTHERS
    for path in sorted(Path(folder).glob(f"*/bin/python3.{minor}"))
]


def frame(name, line=None):
    return f"{name} (known_stacks.py:{LINES[line or name]})"


class Watch:
    """The two sources, as a recorder runs them. A process with no ring counts as slow."""

    def __init__(self):
        self.sink, self.targets, self.slow = Sink(), Targets(), set()
        self.spans = Spans(self.sink, self.targets, 0, 10**6)
        slow_processes = types.SimpleNamespace(serious=lambda _: self.slow)
        self.source = source.PythonStacks(
            self.sink, slow_processes, self.spans.views, self.spans.open_memory
        )
        self.by_thread, self.open, self._labels = defaultdict(list), {}, {}

    def poll(self):
        for each in (self.spans, self.source):
            each.poll(time.monotonic_ns())
        seen = self.sink.take()
        self._labels |= {one.id: one for one in seen.all(Label) if one.kind == STACK}
        for row in seen["activities"][seen["activities"]["kind"] == Activity.STACK]:
            if label := self._labels.get(int(row["value"])):
                self.by_thread[Stack.of(label).thread].append(Stack.of(label))
        self.open = {int(row["tid"]): float(row["size"]) for row in seen["open_spans"]}
        return self

    def tops(self, thread):
        return {stack.frames[0] for stack in self.by_thread[thread]}

    @property
    def problem(self):
        return self.sink.blind_spots.get(source.TOPIC, "")


@contextmanager
def watching(*command, under_run=True, **variables):
    watch = Watch()
    given = watch.spans.open_mailbox() if under_run else {}
    paths = filter(None, [given.get("PYTHONPATH"), str(ROOT / "src")])
    environment = os.environ | given | {"PYTHONPATH": os.pathsep.join(paths)} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        stack.enter_context(closing(watch.spans))
        stack.enter_context(closing(watch.source))
        watch.job = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        watch.targets.add(watch.job.pid)
        watch.job.stdout.readline()
        yield watch


@pytest.mark.parametrize(
    "python", [sys.executable, *(pytest.param(x, marks=pytest.mark.slow) for x in PYTHONS)]
)
def test_each_kind_of_thread_has_its_true_stack(python):
    with watching(python, JOB) as watch:
        wait_for(lambda: len(watch.poll().by_thread["churner"]) > 15 and len(watch.open) == 4)
        wait_for(
            lambda: watch.poll().tops("bystander") and frame("café") in watch.tops("MainThread")
        )
        assert len(os.listdir(f"/proc/{watch.job.pid}/task")) == 6, "a thread of ours"
    assert set(watch.open.values()) == {3}
    assert watch.tops("sleeper") == watch.tops("bystander") == {frame("café")}
    assert {(x.frames[0], x.is_spinning) for x in watch.by_thread["spinner"]} == {
        (frame("spin"), True)
    }
    for stack in watch.by_thread["loop"][-4:]:
        assert stack.frames[1:] == (frame("look_up"), frame("request"))
    torn = 0
    for stack in watch.by_thread["churner"]:
        innermost = stack.frames[0].split()[0]
        assert stack.frames[-1].startswith("_bootstrap ")
        assert not stack.is_spinning
        if innermost in ("first_leaf", "second_leaf", "numbers"):
            line = "first_leaf" if innermost == "first_leaf" else "numbers"
            torn += frame("churn", line) not in stack.frames
    assert torn < 3  # in calls of under a microsecond, about one in a thousand is
    assert not watch.problem


SLEEPER = """
import sys, threading, time
def nap(): time.sleep(60)
threading.Thread(target=nap, name="napper", daemon=True).start()
print(flush=True); sys.stdin.read()
"""


@pytest.mark.parametrize("python", [sys.executable, *PYTHONS[:1]])
def test_a_job_with_no_ring_is_read_while_it_is_slow(python):
    with watching(python, "-c", SLEEPER, under_run=False) as watch:
        assert not watch.poll().by_thread
        watch.slow = {watch.job.pid}
        wait_for(lambda: watch.poll().tops("napper"))
    assert watch.tops("napper") == {"nap (<string>:3)"}


STUCK = """
import select, sys, tailcause
print(flush=True)
while True:
    with tailcause.span("step", size=7):
        if select.select([0], [], [], 0)[0]:
            sys.stdin.read(); break
"""


def forbid_inspection(monkeypatch):
    """As Yama does, which this kernel may not have."""
    real = os.open

    def refusing(path, *args, **kwargs):
        if str(path).endswith("/mem"):
            raise PermissionError(errno.EACCES, "refused")
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", refusing)


def test_under_run_the_job_itself_lets_the_recorder_read_it(monkeypatch):
    forbid_inspection(monkeypatch)
    with watching(sys.executable, "-c", STUCK) as watch:
        wait_for(lambda: watch.poll().tops("MainThread"))
    assert not watch.problem


@pytest.mark.parametrize("why", ["no permission to read", "use CPython"])
def test_a_job_that_cannot_be_read_says_so_and_still_shows_a_hang(monkeypatch, why):
    if why == "no permission to read":
        forbid_inspection(monkeypatch)
    else:  # a build that has something else in that place
        offsets = layouts()[sys.version_info.minor].at
        monkeypatch.setitem(offsets, "frame_code", offsets["frame_code"] + 8)
    with watching(sys.executable, "-c", STUCK, under_run=False) as watch:
        wait_for(lambda: why in watch.poll().problem)
        time.sleep(0.05)
        os.write(watch.job.stdin.fileno(), b"x")
        wait_for(lambda: watch.poll().open == {watch.job.pid: 7})
    assert not watch.by_thread


def test_a_span_that_an_interrupt_kept_from_ending_does_not_look_stuck():
    code = """
import sys, time, tailcause
with tailcause.span("s"): pass
time.sleep(0.01); tailcause.span("s", size=1).__enter__()
import threading
def held():
    with tailcause.span("s", size=2): time.sleep(60)
threading.Thread(target=held, daemon=True).start()
print(flush=True); sys.stdin.readline()
with tailcause.span("s"): print(len(tailcause.instrument.ring.holder.ring.open_spans), flush=True)
"""
    with watching(sys.executable, "-c", code) as watch:
        wait_for(lambda: list(watch.poll().open.values()) == [2])
        assert watch.job.communicate(b"\n")[0] == b"2\n"


def test_a_job_is_followed_through_an_exec():
    first = f"""
import os, sys, tailcause
with tailcause.span("first"):
    print(flush=True); sys.stdin.readline()
    os.execv(sys.executable, [sys.executable, "-c", {STUCK!r}])
"""
    with watching(sys.executable, "-c", first) as watch:
        wait_for(lambda: "<module> (<string>:4)" in watch.poll().tops("MainThread"))
        os.write(watch.job.stdin.fileno(), b"\n")
        watch.job.stdout.readline()
        os.write(watch.job.stdin.fileno(), b"x")
        wait_for(lambda: "<module> (<string>:7)" in watch.poll().tops("MainThread"))
    assert not watch.problem


def test_the_job_can_keep_its_memory_to_itself():
    with watching(sys.executable, "-c", STUCK, **{ring.STACKS_VARIABLE: "0"}) as watch:
        watch.slow = {watch.job.pid}
        for _ in range(10):
            time.sleep(0.03)
            watch.poll()
    assert not watch.by_thread


def test_lines_are_those_that_python_gives():
    code = subprocess.Popen.__init__.__code__
    for start, _, line in code.co_lines():
        found = line_of(code.co_linetable, code.co_firstlineno, start, sys.version_info.minor)
        assert found == (line or 0)


def test_a_stack_ends_where_two_walks_differ():
    main, moved, leaf = (1, 10, 4), (2, 20, 8), (3, 30, 2)
    walks = iter([[leaf, (2, 20, 6), main], *[[leaf, moved, main]] * 3])
    assert stable_stack(lambda: next(walks), set())[0] == ((2, 20, 6), main)
    walks = iter([[(n, n, n)] for n in range(99)])
    with pytest.raises(TornError):
        stable_stack(lambda: next(walks), set())


def test_scribbled_memory_gives_no_other_error(monkeypatch):
    chance, real, read = random.Random(0), Memory.read, 0

    def scribbled(self, address, size):
        data = bytearray(real(self, address, size))
        if data and chance.random() < 0.02:
            at = chance.randrange(len(data))
            data[at : at + 4] = chance.randbytes(len(data[at : at + 4]))
        return bytes(data)

    with (
        watching(sys.executable, "-c", SLEEPER, under_run=False) as watch,
        open(f"/proc/{watch.job.pid}/mem", "rb") as file,
    ):
        interpreter = Interpreter(*runtime.find(watch.job.pid, file.fileno()))
        monkeypatch.setattr(Memory, "read", scribbled)
        for _ in range(1500):
            interpreter.forget()
            with suppress(TornError, runtime.UnknownBuildError):
                for thread in interpreter.threads().values():
                    if frames := tuple(interpreter.running(thread)):
                        interpreter.name_of(frames)
                        read += len(interpreter.places(frames, is_running=True)[0])
    assert read
