import asyncio
import os
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import cli

import tailcause
from tailcause.collect.sink import Sink
from tailcause.collect.spans.ring_reader import RingReader
from tailcause.instrument import ring as _ring
from tailcause.model.notes import Loss
from tailcause.store import reader


@pytest.fixture
def take(monkeypatch):
    """Gives this process a new ring, and returns a function that reads it."""
    monkeypatch.setenv("TAILCAUSE_STACKS", "0")
    ring, sink = _ring.Ring(), Sink()
    monkeypatch.setattr(_ring.holder, "ring", ring)
    ring_reader = RingReader(ring.fd, os.getpid(), sink, since_ns=1)

    def poll():
        ring_reader.poll(time.monotonic_ns())
        return sink.take()

    yield poll
    ring_reader.close()


def python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_import_loads_only_the_standard_library():
    loaded = python(
        "import sys; old = set(sys.modules); import tailcause; print(*set(sys.modules) - old)"
    )
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {
        "tailcause"
    }


def test_context_manager_and_decorators(take):
    @tailcause.span("plain")
    def plain(value):
        return value + 1

    @tailcause.span("coroutine")
    async def coroutine():
        await asyncio.sleep(0.02)
        return 5

    with tailcause.span("outer", size=3) as outer:
        assert (plain(1), asyncio.run(coroutine())) == (2, 5)
        outer.size = 12
    read = take()
    spans = read["spans"]
    assert [read.label("span", name) for name in spans["name"]] == ["plain", "coroutine", "outer"]
    assert spans["end_ns"][1] - spans["start_ns"][1] >= 20e6
    assert spans["size"][2] == 12
    assert set(spans["tid"]) == {threading.get_native_id()}


def test_the_jobs_own_exception_passes_through(take):
    with pytest.raises(KeyError), tailcause.span("fails"):
        raise KeyError
    assert len(take()["spans"]) == 1


@pytest.mark.parametrize(
    ("name", "size"), [(None, None), ([], None), ("\ud800" * 500, None), ("x", "many")]
)
def test_odd_arguments_never_raise(take, name, size):
    with tailcause.span(name, size=size):
        pass
    with tailcause.span("next"):
        pass
    read = take()
    assert read.label("span", read["spans"]["name"][-1]) == "next"


def test_it_works_where_memfds_are_forbidden():
    code = (
        "import os, tailcause\nos.memfd_create = None\nfor _ in 'ab':\n with "
        "tailcause.span('s'): print('ran')"
    )
    assert python(code).split() == ["ran", "ran"]


def test_nothing_is_written_until_a_recorder_comes(take):
    _ring.holder.ring.header[_ring.LEASE] = 0
    for expected in (0, 1):
        with tailcause.span("s"):
            pass
        assert len(take()["spans"]) == expected


def test_threads_lose_no_spans(take):
    def work():
        for _ in range(5000):
            with tailcause.span("s"):
                pass

    threads = [threading.Thread(target=work) for _ in range(6)]
    for thread in threads:
        thread.start()
    count = 0
    while any(thread.is_alive() for thread in threads):
        count += len(take()["spans"])
    assert count + len(take()["spans"]) == 30_000


def test_an_overrun_ring_counts_what_was_lost(take):
    take()
    for _ in range(_ring.SLOTS + 1000):
        with tailcause.span("s"):
            pass
    read = take()
    # A few slots hold the marks of spans that have begun.
    (loss,), marks = read.all(Loss), _ring.SLOTS - len(read["spans"])
    assert 0 <= marks < _ring.SLOTS / 100
    assert 1000 + marks <= loss.count < 1100 + marks


def test_endless_names_share_one(take):
    for number in range(_ring.NAMES + 50):
        with tailcause.span(f"request {number}"):
            pass
    assert len(np.unique(take()["spans"]["name"])) == _ring.NAMES


@pytest.mark.parametrize("head", [-1, 5, 2**40, 2**63 - 1])
def test_a_scribbled_ring_yields_nothing(take, head):
    memory = _ring.holder.ring.memory
    memory[:] = np.random.default_rng(0).bytes(len(memory))
    struct.pack_into("<q", memory, _ring.HEAD * 8, head)
    assert len(take()["spans"]) == 0


@pytest.mark.live
@pytest.mark.parametrize("flags", [[], ["--no-ebpf"]])
def test_run_loses_no_spans_of_short_lived_forks(tmp_path, flags):
    code = """
import os, tailcause
with tailcause.span("parent"):
    for _ in range(30):
        if not os.fork():
            for _ in range(10):
                with tailcause.span("child"): pass
            os._exit(0)
        os.wait()
"""
    assert (
        cli("run", *flags, "-o", tmp_path / "r", "--", sys.executable, "-c", code).returncode == 0
    )
    spans = reader.read(tmp_path / "r")["spans"]
    assert (len(spans), len(set(spans["pid"]))) == (301, 31)


def test_it_works_on_a_python_built_without_memfd_create():
    code = (
        "import os, tailcause\ndel os.memfd_create\nwith tailcause.span('s'): "
        "pass\nprint(tailcause.instrument.ring.holder.ring.header[2])"
    )
    assert python(code) == "1\n"


def test_generators_are_timed_until_they_end(take):
    @tailcause.span("plain")
    def plain():
        yield 1
        time.sleep(0.02)

    @tailcause.span("async")
    async def tokens():
        yield 2
        await asyncio.sleep(0.02)

    async def drain():
        return [token async for token in tokens()]

    assert (list(plain()), asyncio.run(drain())) == ([1], [2])
    spans = take()["spans"]
    assert list(spans["end_ns"] - spans["start_ns"] >= 20e6) == [True, True]


@pytest.mark.parametrize("start", ["tailcause.span('s').__enter__()", "tailcause.explain(len)"])
def test_a_signal_during_a_collection_still_raises_in_the_job(start):
    code = f"""
import gc, signal, tailcause
heap = [[n] for n in range(1_000_000)]
{start}
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.005); gc.collect(); len(heap)
except KeyboardInterrupt:
    print("raised")
"""
    assert python(code) == "raised\n"
