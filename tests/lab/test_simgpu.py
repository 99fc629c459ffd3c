"""The simulated GPU keeps CUDA's rules, and `lab gpu` outlasts its stages. No PyTorch is needed."""

import ctypes
import json
import os
import subprocess
import sys
import tarfile

import pytest

from tailcause.lab import gpu_check, gpu_truth
from tailcause.lab.gpu_stage import Device
from tailcause.lab.simgpu import SimulatedGpus, shim

PRELUDE = """
import ctypes as c, os, sys, time, numpy
cuda, word, MS = c.CDLL("libcuda.so.1"), c.c_size_t, 10**6
def made(make, *arguments):
    assert make(c.byref(handle := c.c_void_p()), *arguments) == 0
    return handle
def busy_ms(gpu=0):
    fields = numpy.memmap(os.environ["TAILCAUSE_SIMULATED_GPU"], "i8").reshape(-1, 1024)
    return fields[gpu, busy_at : busy_at + 2].sum() / MS
"""


@pytest.fixture
def run(tmp_path):
    """Runs the code once on each of that many GPUs at a time."""
    gpus = SimulatedGpus(tmp_path, tmp_path)
    added = gpus.environment | {"TAILCAUSE_SIMULATED_LOG": str(tmp_path / "device")}
    busy_at = len(gpus.controls.dtype.names) + 3  # after the controls and the engines' clocks

    def run(code, ranks=1):
        command = [sys.executable, "-c", f"busy_at = {busy_at}{PRELUDE}{code}"]
        jobs = [subprocess.Popen([*command, str(x)], env=os.environ | added) for x in range(ranks)]
        try:
            assert [job.wait(30) for job in jobs] == [0] * ranks
        finally:
            for job in jobs:
                job.kill()

    return run


def test_events_and_busy_time_follow_the_device_and_not_the_host(run):
    run("""
start, end, last, ms = *(made(cuda.cudaEventCreate) for _ in range(3)), c.c_float()
began = time.monotonic()
cuda.cudaEventRecord(start, None)
cuda.cuLaunchKernel(word(200 * MS)), cuda.cudaEventRecord(end, None)
cuda.cuLaunchKernel(word(10**6 * MS)), cuda.cudaEventRecord(last, None)
assert cuda.cudaEventSynchronize(end) == cuda.cudaEventElapsedTime(c.byref(ms), start, end) == 0
assert ms.value >= 194
assert cuda.cudaEventQuery(last) == cuda.cudaEventElapsedTime(c.byref(ms), start, last) == 600
assert 194 <= busy_ms() <= (time.monotonic() - began) * 1000
""")


def test_a_graph_runs_only_when_replayed_and_a_wait_or_a_query_breaks_its_capture(run):
    run("""
stream, event, graph = made(cuda.cudaStreamCreate), made(cuda.cudaEventCreate), c.c_void_p()
memory = made(cuda.cudaMalloc, word(1))
cuda.cudaEventRecord(event, None)
for unsafe in (
    lambda: cuda.cudaStreamSynchronize(stream),
    lambda: cuda.cudaDeviceSynchronize(),
    lambda: cuda.cudaEventQuery(event),
    lambda: cuda.cudaEventElapsedTime(c.byref(c.c_float()), event, event),
):
    assert cuda.cudaStreamBeginCapture(stream, 0) == 0
    assert (unsafe(), cuda.cudaStreamEndCapture(stream, c.byref(graph))) == (900, 901)
cuda.cudaStreamBeginCapture(stream, 0)
cuda.cudaMemsetAsync(memory, 0, word(1), stream)
cuda.cudaEventRecord(event, stream)
assert cuda.cudaStreamEndCapture(stream, c.byref(graph)) == cuda.cudaDeviceSynchronize() == 0
assert busy_ms() == 0
cuda.cudaGraphLaunch(graph, stream), cuda.cudaDeviceSynchronize(), cuda.cudaStreamQuery(stream)
assert busy_ms() > 0
assert (c.c_int64 * 7).in_dll(cuda, "simgpu_counters")[-2:] == [1, 4]  # in capture, and broken
""")


def test_a_collective_returns_at_once_and_keeps_its_gpu_busy_until_every_rank_is_there(
    run, tmp_path
):
    run(
        """
class Id(c.Structure): _fields_ = [("text", c.c_char * 128)]
cuda.cudaSetDevice(rank := int(sys.argv[1]))
group = made(cuda.ncclCommInitRank, 2, Id(b"test"), rank)
cuda.simgpu_mark(0)
while rank == 1 and busy_ms(0) < 300:
    time.sleep(0.01)
cuda.ncclAllReduce(None, None, word(1), 7, 0, group, None)
assert rank == 1 or cuda.cudaStreamQuery(None) == 600
cuda.simgpu_mark(0), cuda.cudaDeviceSynchronize()
""",
        ranks=2,
    )
    waiting, late = (gpu_truth.read(gpu_truth.path(tmp_path, gpu)) for gpu in (0, 1))
    assert waiting.parts_ms["communication"][0] >= 300 > late.parts_ms["communication"][0]


def test_a_library_of_no_ops_loads(tmp_path):
    names = [f"cudaFunctionWithALongName{number}" for number in range(100)]
    shim.write(tmp_path / "libnothing.so", names, needed=["libm.so.6"])
    library = ctypes.CDLL(tmp_path / "libnothing.so")
    assert {library[name]() for name in names} == {0}
    assert hasattr(library, "cos")
    assert not hasattr(library, "cudaOther")


def test_a_stage_that_hangs_or_fails_keeps_its_evidence_and_stops_no_other(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\n[ -e "$0.used" ] && echo broken >&2 && exit 1\ntouch "$0.used"\nexec sleep 20\n'
    )
    python.chmod(0o755)
    monkeypatch.setitem(gpu_check.LIMITS_S, "every1", 4)
    gpu_check.run(tmp_path, Device(python, logs_events=True), ["every1", "cost"], print)
    hung, failed = json.loads((tmp_path / gpu_check.RESULTS).read_text())["skipped"]
    assert hung == "every1: it did not end within 4 s"
    assert failed.startswith("cost: ")
    with tarfile.open(tmp_path / "every1.tar.gz") as archive:
        assert b"most recent call first" in archive.extractfile("every1/errors.txt").read()
    with tarfile.open(tmp_path / "others.tar.gz") as archive:
        assert archive.extractfile("cost/errors.txt").read()
