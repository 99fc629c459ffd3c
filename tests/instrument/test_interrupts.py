"""What the job raises in the middle of our code reaches the job, and our own errors do not."""

import ast
import ctypes
import functools
import signal
import sys
import threading
import types
from pathlib import Path

import pytest

import tailcause
from tailcause.instrument import interrupts, ring
from tailcause.instrument.embedded import watcher
from tailcause.instrument.frameworks.serving.patch import Guard
from tailcause.instrument.frameworks.training.wrapping import Hook


def plain(number, frame):
    raise TimeoutError("late")


def starred(*args):
    raise TimeoutError("late")


def deleting(number, frame):
    del number, frame
    raise TimeoutError("late")


def one_shot(number, frame):
    signal.signal(number, signal.SIG_IGN)
    plain(0, None)


class Deleting:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError("late")


class WithMessageError(TimeoutError):
    def __init__(self):
        super().__init__("late")


def by_signal(handler):
    before = signal.signal(signal.SIGUSR2, handler)
    try:
        signal.raise_signal(signal.SIGUSR2)
    finally:
        # Not yet, as a handler is still installed when we look at its exception.
        RESTORE.append(before)


def by_thread(kind):
    ident = ctypes.c_ulong(threading.get_ident())
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(kind))
    for _ in range(1000):
        pass


RESTORE = []
HANDLERS = [plain, starred, deleting, one_shot, Deleting(), functools.partial(deleting)]
INTERRUPTS = [functools.partial(by_signal, handler) for handler in HANDLERS]
INTERRUPTS += [functools.partial(by_thread, kind) for kind in (TimeoutError, WithMessageError)]


@pytest.fixture(autouse=True)
def new_ring_and_old_handler(monkeypatch):
    monkeypatch.setattr(ring.holder, "ring", ring.Ring())
    yield
    while RESTORE:
        signal.signal(signal.SIGUSR2, RESTORE.pop())


def in_a_span(act):
    with tailcause.span("s", id=type("Id", (), {"__str__": lambda _: act()})()):
        pass


def in_a_guard(act):
    guard = Guard("test", sys)
    try:
        guard.attempt(act)
    except TimeoutError:
        assert guard.is_on
        raise


def in_a_hook(act, place):
    dropped = []
    hook = Hook("test", "sys", lambda: dropped.append(1))
    try:
        hook.around(int, **{place: lambda *_: act()})()
    except TimeoutError:
        assert (hook.is_on, dropped) == (True, [1])
        raise


def in_the_embedded_mode(act):
    judge = watcher.Watcher("handler", None)
    judge.gpu = types.SimpleNamespace(ask_for_reading=act)
    with watcher.Call(judge, whole_process=False):
        pass


PLACES = [in_a_span, in_a_guard, in_the_embedded_mode]
PLACES += [functools.partial(in_a_hook, place=place) for place in ("begin", "end")]


@pytest.mark.parametrize("place", PLACES)
def test_an_interrupt_reaches_the_job(place):
    for interrupt in INTERRUPTS:
        with pytest.raises(TimeoutError):
            place(interrupt)
    assert not watcher.Watcher("handler", None).meters.in_flight


@pytest.mark.parametrize("place", PLACES)
def test_our_own_errors_do_not(place):
    def bare():
        raise TimeoutError

    ran = []
    for fail in (
        bare,
        lambda: plain(0, None),
        lambda: {}[0],
        lambda: next(iter(())),
        lambda: 1 / 0,
    ):
        ran.append(place(fail))
    assert len(ran) == 5


def test_a_call_that_raises_is_no_interrupt():
    ended, hook = [], Hook("test", "sys", pytest.fail)
    with pytest.raises(ZeroDivisionError):
        hook.around(lambda: 1 / 0, end=lambda *_: ended.append(1))()
    assert ended == [1]


def test_no_except_clause_in_the_job_can_swallow_one():
    passes_it_on = ("raise", "athrow(error)", "_fail(error)")
    # No handler is installed that early, and none runs as a thread ends.
    exempt = {"sitecustomize.py", "loop.py"}
    swallowing = [
        f"{path.name}:{clause.lineno}"
        for path in Path(interrupts.__file__).parent.rglob("*.py")
        if path.name not in exempt
        for clause in ast.walk(ast.parse(path.read_text()))
        if isinstance(clause, ast.ExceptHandler)
        and not ast.unparse(clause.type).startswith("Stop")
        and not any(text in ast.unparse(clause) for text in passes_it_on)
    ]
    assert not swallowing, "begin each with interrupts.raise_if_interrupt(error)"
