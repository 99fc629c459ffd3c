"""The embedded mode, in processes with no privilege."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from support import NO_CAPABILITIES, cannot_run, wait_for

import tailcause
from tailcause.lab.faults import FAULTS
from tailcause.lab.stage import Stage

# It logs to standard output, and its 60th call does whatever `{}` says.
HANDLER = """
import gc, sys, threading, time, tailcause
heap = [[n] for n in range(1_500_000)]
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
@tailcause.explain(log=print)
def handler(number):
    spin(0.002)
    if number == 60: {}
for number in range(61): handler(number)
"""


def lines_of(code, prefix=NO_CAPABILITIES):
    output = subprocess.check_output([*prefix, sys.executable, "-c", code], text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.live
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("spin(0.2)", "application"),
        ("gc.collect(); gc.collect(); gc.collect()", "python_gc"),
        ("import numpy, pyarrow", "cold_start"),
        ("(t := threading.Thread(target=spin, args=[0.2])).start(); t.join()", "lock_contention"),
        ("time.sleep(0.3)", "unknown"),
    ],
)
def test_a_slow_call_logs_one_line(fault, cause):
    cold, *_, slow = lines_of(HANDLER.format(fault))
    assert (cold["cause"], slow["name"], slow["cause"]) == ("cold_start", "handler", cause), slow
    assert slow["excess_ms"] == pytest.approx(slow["duration_ms"] - slow["normal_ms"], abs=1)


@pytest.mark.live
def test_with_no_proc_and_a_read_only_file_system():
    if os.geteuid():
        cannot_run("changing mounts needs root")
    hide = """set -e; mount -t tmpfs -o ro none /proc; mount -t tmpfs -o ro none /sys
        mount -o remount,bind,ro /; exec "$@" """
    slow = lines_of(
        HANDLER.format("spin(0.2)"), ["unshare", "-m", "sh", "-c", hide, "sh", *NO_CAPABILITIES]
    )[-1]
    assert slow["cause"] == "application"
    assert slow["unobserved"] == ["run queue", "CPU quota", "steal", "disk stalls"]


def test_it_loads_only_the_standard_library():
    code = (
        "import sys, json; old = set(sys.modules); from tailcause import explain; "
        "explain(len)(''); print(json.dumps(list(set(sys.modules) - old)))"
    )
    assert {name.partition(".")[0] for name in lines_of(code)[-1]} - sys.stdlib_module_names == {
        "tailcause"
    }


def test_results_and_errors_pass_through_even_if_logging_fails():
    @tailcause.explain(log=lambda line: 1 / 0)
    def handler(seconds):
        time.sleep(seconds)
        return 1 / seconds

    assert [handler(seconds) for seconds in [0.001] * 20 + [0.1]][-1] == 10
    with pytest.raises(ZeroDivisionError, match="division"):
        handler(0)


@pytest.mark.live
def test_the_middleware_keeps_routes_apart_and_sees_a_crowd():
    lines = []

    async def app(scope, receive, send):
        for _ in range(5):
            sum(range(400_000 if scope["path"] == "/heavy" else 40_000))
            await asyncio.sleep(0)

    async def load():
        middleware = tailcause.ExplainMiddleware(
            app, log=lambda line: lines.append(json.loads(line))
        )

        def get(path):
            return middleware({"type": "http", "method": "GET", "path": path}, None, None)

        for path in ["/light"] * 30 + ["/heavy"] * 3:
            await get(path)
        assert not [line for line in lines if line["name"] == "GET /heavy"]
        lines.clear()
        await asyncio.gather(*(get("/light") for _ in range(40)))

    asyncio.run(load())
    assert len(lines) == 40
    assert {(line["name"], line["cause"]) for line in lines} == {("GET /light", "queueing")}


LOOP = """
import sys, tailcause
from tailcause.lab.programs.work import Work, compute
work = Work(sys.argv[1], sys.argv[2])
@tailcause.explain(log=lambda line: print(line, file=sys.stderr, flush=True))
def handler():
    work.read(8, 0); compute(10)
print(flush=True)
while True: handler()
"""


@pytest.mark.live
@pytest.mark.parametrize("fault", ["cpu_hog", "quota", "disk_reader"])
def test_real_faults(rig, fault):
    stage = Stage(rig, "loop")
    stage.job.end()
    command = [*NO_CAPABILITIES, sys.executable, "-c", LOOP, str(rig.folder), str(rig.scratch)]
    job = rig.start(command, cpus=[rig.job_cpu], groups=stage.groups).await_ready()
    armed = FAULTS[fault].arm(stage, 1, "")
    time.sleep(1)
    armed.switch(True)
    time.sleep(1.5)
    job.signal(signal.SIGSTOP)
    causes = [json.loads(line)["cause"] for line in job.errors.read_text().splitlines()]
    assert causes.count(FAULTS[fault].cause) > len(causes) / 2, causes


@pytest.mark.live
def test_gpu_throttling_on_a_simulated_gpu(rig):
    stage = Stage(rig, "simulated_gpu")
    code = """
import ctypes as c, gc, os, sys, threading, tailcause
from tailcause.instrument.embedded.gpu import GpuClock
GpuClock._is_the_only_gpu = lambda _: True
gc.set_threshold(1)
def collecting(*_):
    if threading.get_native_id() != os.getpid(): print("on our thread", file=sys.stderr)
gc.callbacks.append(collecting)
cuda = c.CDLL("libcuda.so.1"); cuda.cuDeviceGet(None, 0)
@tailcause.explain
def handler():
    cuda.cuLaunchKernel(c.c_void_p(20_000_000), None); cuda.cuCtxSynchronize()
for _ in range(30): handler()
print(flush=True)
while True: handler()
"""
    stage.job.end()
    job = rig.start([sys.executable, "-c", code]).await_ready()
    FAULTS["gpu_heat"].arm(stage, 1, "").switch(True)
    wait_for(lambda: '"cause": "gpu_throttling"' in job.errors.read_text())
    assert "on our thread" not in job.errors.read_text()
