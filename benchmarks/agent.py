"""The agent's cost beside the lab's training job. Run as root: python benchmarks/agent.py [PART]"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from probes import run_time_ns, timing_programs

from tailcause.agent.recorder import Recorder, sleep_or_wake
from tailcause.collect import procfs
from tailcause.collect.options import Options
from tailcause.collect.procfs.targets import Targets
from tailcause.instrument import ring as _ring
from tailcause.lab import harm
from tailcause.lab.rig import Process, open_rig
from tailcause.lab.runner import hardware
from tailcause.lab.stage import Stage
from tailcause.model.tables import SECOND

TAILCAUSE = [sys.executable, "-m", "tailcause"]
ROUNDS, BLOCK_S, PAIRS, PAIR_BLOCK_S = 5, 10, 100, 0.4
POLLER = """
import time
files = "stat diskstats net/dev softirqs pressure/cpu {}/schedstat".split()
while True:
    for name in files:
        with open("/proc/" + name) as file:
            file.read().split()
    time.sleep(0.01 - time.monotonic() % 0.01)
"""


def cpu_ns(pid: int) -> int:
    texts = (procfs.read(f"/proc/{pid}/task/{tid}/schedstat") for tid in procfs.threads(pid))
    return sum(int(text.split()[0]) for text in texts if text)


def folder_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*"))


def spread(shares: list[float]) -> str:
    return f"{statistics.median(shares):.2%} ({min(shares):.2%} to {max(shares):.2%})"


def own_cpu() -> None:
    """All three run at once, so that they meet the same machine."""
    with open_rig(ROUNDS * BLOCK_S + 200) as rig:
        stage = Stage(rig, "training")
        pid, kept = str(stage.job.pid), rig.scratch / "rec"
        agents: dict[str, Process] = {
            "record": stage.record(kept),
            "watch": rig.start([*TAILCAUSE, "watch", "--pid", pid]),
            "a 100 Hz /proc poller": rig.start([sys.executable, "-c", POLLER.format(pid)]),
        }
        time.sleep(float(os.environ.get("WARM_S", 60)))  # until watch holds its whole history
        shares: dict[str, list[float]] = {name: [] for name in agents}
        bytes_before = folder_bytes(kept)
        for _ in range(ROUNDS):
            before = {name: cpu_ns(agent.pid) for name, agent in agents.items()}
            time.sleep(BLOCK_S)
            for name, agent in agents.items():
                shares[name].append((cpu_ns(agent.pid) - before[name]) / BLOCK_S / SECOND)
        per_hour = (folder_bytes(kept) - bytes_before) / (ROUNDS * BLOCK_S) * 3600
        agents["watch"].end()
        probes = []
        with timing_programs():
            for _ in range(ROUNDS):
                before_ns = run_time_ns(agents["record"].pid)
                time.sleep(2)
                probes.append((run_time_ns(agents["record"].pid) - before_ns) / 2 / SECOND)
    poller = statistics.median(shares["a 100 Hz /proc poller"])
    for name, found in shares.items():
        print(f"{name}: {spread(found)} of a core, {statistics.median(found) / poller:.2f} pollers")
    total = statistics.median(probes) + statistics.median(shares["record"])
    print(
        f"the probes, with the kernel's timing of them: {spread(probes)}; with record {total:.2%}"
    )
    print(f"the recording: {per_hour / 1e6:.0f} MB an hour")


def end_lease(pid: int) -> None:
    """Otherwise the job would go on writing spans for a minute."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        if _ring.MEMFD_NAME in os.path.realpath(link):
            with open(link, "r+b", buffering=0) as ring:
                ring.seek(_ring.LEASE * 8)
                ring.write(bytes(8))


def slowdown(warm_s: float = 1.2) -> None:
    """Short blocks with a recorder and with none take turns, in alternating order. Each recorder
    first runs for `warm_s`, in which it reads the job's symbols."""
    blocks = []
    with open_rig(PAIRS * 5 + 200) as rig:
        stage = Stage(rig, "training")
        for is_on in [False, True, True, False] * (PAIRS // 2):
            if is_on and (not blocks or not blocks[-1][0]):
                shutil.rmtree(path := rig.scratch / "rec", ignore_errors=True)
                recorder = Recorder(path, Targets([stage.job.pid]), print, Options())
                recorder.collector.poll(everything=True)
                warm_ns = time.monotonic_ns() + int(warm_s * SECOND)
                recorder.run(lambda: False, partial(sleep_or_wake, bell=[]), warm_ns)
            elif not is_on and blocks and blocks[-1][0]:
                recorder.finish()
                end_lease(stage.job.pid)
            start_ns, until_ns = time.time_ns(), time.monotonic_ns() + int(PAIR_BLOCK_S * SECOND)
            if is_on:
                recorder.run(lambda: False, partial(sleep_or_wake, bell=[]), until_ns)
            else:
                time.sleep(PAIR_BLOCK_S)
            blocks.append((is_on, start_ns, time.time_ns()))
        spans = harm.read_log(stage.log)
    dur_ns = spans["end_ns"] - spans["start_ns"]
    inside = [dur_ns[(spans["start_ns"] > a) & (spans["end_ns"] < b)] for _, a, b in blocks]
    on, off = ([d for d, b in zip(inside, blocks, strict=True) if b[0] == side] for side in (1, 0))
    ratios = np.array([np.median(a) / np.median(b) for a, b in zip(on, off, strict=True)])

    def p99(pairs: np.ndarray) -> float:
        with_us, without = (np.concatenate([side[n] for n in pairs]) for side in (on, off))
        return float(np.quantile(with_us, 0.99) / np.quantile(without, 0.99))

    draws = np.random.default_rng(0).integers(len(ratios), size=(1000, len(ratios)))
    for name, figure in (("median", lambda pairs: np.median(ratios[pairs])), ("p99", p99)):
        low, high = np.quantile([figure(pairs) for pairs in draws], [0.025, 0.975]) - 1
        change = figure(np.arange(len(ratios))) - 1
        print(
            f"the job's {name} step: {change:+.1%} (95%: {low:+.1%} to {high:+.1%}; {PAIRS} pairs)"
        )


def start_up() -> None:
    helps, attached = [], []
    with open_rig(120) as rig:
        idle = rig.start(["sleep", "100"])
        for number in range(5):
            started = time.monotonic()
            subprocess.run([*TAILCAUSE, "--help"], stdout=subprocess.DEVNULL, check=True)
            helps.append(time.monotonic() - started)
            started = time.monotonic()
            command = ["record", "--pid", str(idle.pid), "-o", str(rig.scratch / str(number))]
            with subprocess.Popen([*TAILCAUSE, *command], stderr=subprocess.PIPE) as recorder:
                assert recorder.stderr and b"Recording to" in recorder.stderr.readline()
                attached.append(time.monotonic() - started)
                recorder.terminate()
                recorder.stderr.read()
    print(
        f"--help: {statistics.median(helps):.2f} s; attached: {statistics.median(attached):.2f} s"
    )


if __name__ == "__main__":
    print(hardware())
    for part in (own_cpu, slowdown, start_up):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
