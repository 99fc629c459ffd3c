"""Causes inside the process, with real probes."""

import os
import shutil
import sys
import time

import pytest
from made_up import facts
from support import cannot_run, cli, diagnosis, experiment, undisturbed

import tailcause
from tailcause.lab import sites
from tailcause.lab.faults import FAULTS
from tailcause.lab.simgpu import SimulatedGpus
from tailcause.lab.stage import start_recorder, stop_recorder
from tailcause.lab.trials import Trial
from tailcause.model.tables import Activity
from tailcause.store import reader

pytestmark = pytest.mark.live

# A fact that the first cause must have, and what must hold of it.
EVIDENCE = {
    "gc": ("pauses", lambda fact: fact["generation"] == 2),
    "held_lock": ("lock_wait", lambda fact: fact["who"].task.is_target),
    "held_gil": ("gil_wait", lambda fact: fact["who"].task.is_target),
    "more_work": ("own_code", lambda fact: fact["ns"] > 10**8),
    "compile": ("compiler_wait", lambda fact: fact["who"].task.comm == "cc1"),
    "new_instance": ("weights", lambda fact: fact["ns"] > 10**7),
}


@pytest.fixture(scope="module")
def loop(ebpf, tmp_path_factory):
    trials = {name: Trial([name], 2, 0.9, quiet_s=2.2) for name in EVIDENCE}
    return undisturbed(experiment)(tmp_path_factory.mktemp("loop"), "loop", trials)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVIDENCE)
def test_cause_and_evidence(loop, name):
    cause = loop.incident(name).causes[0]
    assert cause.cause == FAULTS[name].cause, cause
    key, holds = EVIDENCE[name]
    assert holds(loop.facts(name)[key]), cause
    assert sites.mark(cause.site, name, str) == "right", cause


@pytest.mark.slow
def test_a_trainer_that_waits_for_its_loader(ebpf, tmp_path):
    trials = {name: Trial([name], 1.5, 0.9, quiet_s=2.5) for name in ("slow_loader", "disk_reader")}
    trials["disk_reader"].strength = 1.6  # two prefetching workers hide an ordinary flood
    result = experiment(tmp_path, "training", trials)
    assert result.incident("slow_loader").causes[0].cause == "input_pipeline"
    flooded = result.incident("disk_reader").causes[0]
    assert (flooded.cause, flooded.culprit.pid) == (
        "io_pressure",
        trials["disk_reader"].culprits[0],
    )


@pytest.mark.slow
def test_a_servers_queue_is_the_cause_only_under_more_load(ebpf, tmp_path):
    result = experiment(
        tmp_path,
        "server",
        {name: Trial([name], 1.5, 0.9, quiet_s=4) for name in ("overload", "quota")},
    )
    assert [result.incident(name).causes[0].cause for name in result.trials] == [
        "queueing",
        "cpu_throttling",
    ]


def worst(tmp_path, code, *flags, **options):
    (tmp_path / "job.py").write_text(code)
    result = cli(
        "run", *flags, "-o", tmp_path / "r", "--", sys.executable, tmp_path / "job.py", **options
    )
    assert result.returncode == 0, result.stderr
    return max(diagnosis(tmp_path / "r").result.slowdowns, key=lambda found: found.excess_ns)


@pytest.mark.parametrize("flags", [[], ["--no-ebpf"]])
def test_gc_is_seen_with_no_code_change_and_the_jobs_sitecustomize_runs(tmp_path, flags):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    code = """
import gc, sys, time
assert customized and not any("inject" in entry for entry in sys.path)
heap = [[n] for n in range(1_500_000)]
for step in range(200):
    time.sleep(0.005)
    if 120 < step < 130: gc.collect()
    print("step")
"""
    incident = worst(
        tmp_path,
        code,
        "--step-pattern",
        "step",
        *flags,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )
    assert incident.parts[0].cause == "python_gc", incident


def test_a_blocked_event_loop_names_its_blocker(ebpf, tmp_path):
    code = """
import asyncio, time, tailcause
def parse_huge_body(): time.sleep(0.6)
async def client():
    for _ in range(150):
        with tailcause.span("request"): await asyncio.sleep(0.01)
async def main():
    asyncio.get_running_loop().call_later(1, parse_huge_body)
    await asyncio.gather(*(client() for _ in range(8)))
asyncio.run(main())
"""
    cause = worst(tmp_path, code).parts[0]
    assert cause.cause == "application"
    assert cause.place.frame == "parse_huge_body (job.py:3)"
    assert "event_loop" in facts(cause)


def test_a_cold_start_is_split_into_phases(ebpf, tmp_path, rig):
    if not shutil.which("cc"):
        cannot_run("there is no C compiler")
    code = f"""
import ctypes, mmap, os, subprocess, time, tailcause
cuda = ctypes.CDLL("libcuda.so.1")
sum(range(5_000_000))
import numpy, pyarrow
with open({str(rig.folder / "weights")!r}, "wb") as file:
    file.write(os.urandom(1 << 20) * 64); file.flush(); os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
time.sleep(1)
for number in range(30):
    with tailcause.span("call"):
        if not number:
            weights, buffer = os.open(file.name, os.O_DIRECT), mmap.mmap(-1, 1 << 16)
            while os.readv(weights, [buffer]): pass
            start = time.monotonic()
            cuda.cuDevicePrimaryCtxRetain(None, 0)
            cuda_init_ms = 1000 * (time.monotonic() - start)
            subprocess.run(["cc", "-xc", "-S", "-o", os.devnull, "-"], input=b"#include <stdio.h>")
        time.sleep(0.01)
open({str(tmp_path / "cuda_init_ms")!r}, "w").write(str(cuda_init_ms))
"""
    incident = worst(
        tmp_path, code, env=os.environ | SimulatedGpus(rig.folder, rig.scratch).environment
    )
    (part,) = incident.parts
    phases_ms = {key: fact["ns"] / 1e6 for key, fact in facts(part).items() if key != "first_call"}
    assert part.cause == "cold_start"
    assert {"process_start", "imports", "weights", "compiling"} <= phases_ms.keys()
    true_ms = float((tmp_path / "cuda_init_ms").read_text())
    assert true_ms >= 300
    assert phases_ms["cuda_init"] == pytest.approx(true_ms, rel=0.2)
    assert incident.excess_ns < incident.worst_ns - 9e8  # the second of waiting is no part of it


def test_a_frozen_and_thawed_container_is_no_spike(ebpf, rig):
    group = rig.cgroup("freezer")
    code = (
        "import time, tailcause\nprint(flush=True)\nwhile True:\n with tailcause.span('s'): "
        "time.sleep(0.01)"
    )
    job = rig.start([sys.executable, "-c", code], groups=[group.folder]).await_ready()
    recorder = start_recorder(rig, job.pid, rig.scratch / "r")
    switch, states = (
        ("cgroup.freeze", "10") if group.is_v2 else ("freezer.state", ("FROZEN", "THAWED"))
    )
    for state in states:
        time.sleep(1.5)
        (group.folder / switch).write_text(state)
    time.sleep(1)
    stop_recorder(recorder)
    telemetry = reader.read(rig.scratch / "r")
    assert (telemetry["spans"]["end_ns"] - telemetry["spans"]["start_ns"]).max() > 1e9
    assert Activity.FROZEN in telemetry["activities"]["kind"]
    assert all(
        incident.worst_ms < 1000 for incident in tailcause.diagnose(rig.scratch / "r").incidents
    )
