"""What sites cost. Run as root: python benchmarks/sites.py [PART]

The job's step computes in Python and in C, reads a file and sleeps. Both sides are recorded with
eBPF, and one takes no samples and no stacks.
"""

import os
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from agent import end_lease
from probes import run_time_ns, timing_programs

from tailcause.agent.recorder import Recorder, sleep_or_wake
from tailcause.collect import procfs
from tailcause.collect.options import Options
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.pystacks import process
from tailcause.lab.rig import Rig, open_rig
from tailcause.lab.runner import hardware
from tailcause.model.tables import SECOND

ROUNDS, ROUND_S, PAIRS, BLOCK_S = 6, 6, 80, 0.3
JOB = """
import hashlib, os, sys, time, tailcause
switches, log = os.open(sys.argv[1], os.O_RDONLY), open(sys.argv[2], "a", buffering=1)
data = bytes(4 << 20)
def work(times):
    for _ in range(times):
        for _ in range(10): sum(range(15_000))
        hashlib.sha256(data)
        time.sleep(0.004)
print(flush=True)
while True:
    (is_slow,) = os.pread(switches, 1, 0)
    start_ns = time.monotonic_ns()
    with tailcause.span("step"):
        work(8 if is_slow else 1)
    print(start_ns, time.monotonic_ns(), file=log)
"""


class Bench:
    def __init__(self, rig: Rig, *, is_slow: bool = False) -> None:
        self._rig, path = rig, rig.scratch / "switches"
        path.write_bytes(bytes([is_slow]))
        if is_slow:
            process.SLOW_TIMES = 0  # so every span is
        command = [sys.executable, "-c", JOB, str(path), str(rig.scratch / "log")]
        self.pid = rig.start(command, cpus=[rig.job_cpu]).await_ready().pid
        os.sched_setaffinity(0, [rig.other_cpu])

    @contextmanager
    def recorded(self, has_sites: bool) -> Iterator[Recorder]:
        shutil.rmtree(path := self._rig.scratch / "rec", ignore_errors=True)
        recorder = Recorder(path, Targets([self.pid]), print, Options(takes_samples=has_sites))
        recorder.collector.poll(everything=True)
        yield recorder
        recorder.finish()
        end_lease(self.pid)


def stacks_ns() -> int:
    """The CPU time of the recorder's thread that reads stacks."""
    tids = (thread.native_id for thread in threading.enumerate() if thread.name == "stacks")
    return sum(int(procfs.read(f"/proc/self/task/{tid}/schedstat").split()[0]) for tid in tids)


def run_for(recorder: Recorder, seconds: float) -> tuple[int, int]:
    start_ns = time.monotonic_ns()
    recorder.run(lambda: False, partial(sleep_or_wake, bell=[]), start_ns + int(seconds * SECOND))
    return start_ns, time.monotonic_ns()


def cpu() -> None:
    shares: dict[bool, list[np.ndarray]] = {False: [], True: []}
    with open_rig(ROUNDS * 2 * (ROUND_S + 10)) as rig, timing_programs():
        bench = Bench(rig)

        def used_ns() -> np.ndarray:
            reader_ns = stacks_ns()
            return np.array(
                [run_time_ns(os.getpid()), time.process_time_ns() - reader_ns, reader_ns]
            )

        for has_sites in [False, True, True, False] * (ROUNDS // 2):
            with bench.recorded(has_sites) as recorder:
                run_for(recorder, 6)  # until it rests
                before = used_ns()
                start_ns, end_ns = run_for(recorder, ROUND_S)
                shares[has_sites].append((used_ns() - before) / (end_ns - start_ns))
    assert all(share[2] for share in shares[True]), "no stacks were read"
    added = np.array(shares[True]) - shares[False]
    names = ("the probes", "the recorder", "its reading of stacks", "all")
    for name, found in zip(names, (*added.T, added.sum(axis=1)), strict=True):
        low, high = min(found), max(found)
        print(f"{name}: {statistics.median(found):+.3%} of a core ({low:+.3%} to {high:+.3%})")


def _slowdown(what: str, *, is_slow: bool) -> None:
    blocks: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
    with open_rig(PAIRS * 5 + 60) as rig:
        bench = Bench(rig, is_slow=is_slow)
        for has_sites in [False, True, True, False] * (PAIRS // 2):
            with bench.recorded(has_sites) as recorder:
                blocks[has_sites].append(run_for(recorder, BLOCK_S))
        start_ns, end_ns = np.loadtxt(rig.scratch / "log", np.int64).T
    without, with_them = (
        np.array([np.median((end_ns - start_ns)[(start_ns > a) & (end_ns < b)]) for a, b in side])
        for side in blocks.values()
    )
    ratios = with_them / without - 1
    draws = np.median(np.random.default_rng(0).choice(ratios, (1000, len(ratios))), axis=1)
    low, high = np.quantile(draws, [0.025, 0.975])
    usual = f"{np.median(without) / 1e6:.0f} ms"
    print(f"{what} of {usual}: {np.median(ratios):+.2%} (95%: {low:+.2%} to {high:+.2%})")


def healthy() -> None:
    _slowdown("the median step", is_slow=False)


def slow() -> None:
    _slowdown("a slow span", is_slow=True)


if __name__ == "__main__":
    print(hardware())
    allowed = os.sched_getaffinity(0)
    for part in (cpu, healthy, slow):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
            os.sched_setaffinity(0, allowed)
