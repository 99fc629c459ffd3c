"""The real nvidia-ml-py on the simulated GPU, through failures, MPS and PID namespaces."""

import sys
import time

import pytest
from support import TAILCAUSE, wait_for

from tailcause.collect.host_pids import HostPids
from tailcause.lab.simgpu import SimulatedGpus
from tailcause.lab.stage import Stage, stop_recorder
from tailcause.model.signals import Signal
from tailcause.model.tables import HIDDEN_ID, Use
from tailcause.store import reader

pytestmark = pytest.mark.live


@pytest.mark.slow
def test_it_recovers_from_a_failed_start_and_from_errors(rig):
    stage = Stage(rig, "simulated_gpu", controls={"fails": 1})
    recorder, controls = stage.record(rig.scratch / "r"), stage.gpus.controls
    for users in (1, 0, 1):
        controls["fails"] = 1 - users
        wait_for(lambda: controls["nvml_users"][0] == users)  # noqa: B023
        since_ns = time.monotonic_ns()
        time.sleep(1)
    stop_recorder(recorder)
    seen = reader.read(rig.scratch / "r")
    assert "GPU" not in seen.unobserved
    assert "gaps" in seen.unobserved["NVML errors"]
    for signal in (Signal.GPU_SM_CLOCK, Signal.GPU_SM_ACTIVE, Signal.PCIE_RX):
        samples = seen.series(signal)["GPU-simulated-0"]
        assert samples["value"][samples["t_ns"] > since_ns].max() > 0


@pytest.mark.slow
def test_watch_lets_go_of_the_driver_while_no_one_uses_a_gpu(rig):
    gpus = SimulatedGpus(rig.folder, rig.scratch)
    rig.environment |= gpus.environment
    rig.start([*TAILCAUSE, "watch", "--json"])
    for users in (1, 0):
        wait_for(lambda: gpus.controls["nvml_users"][0] == users)  # noqa: B023
    rig.program("sim_jobs.job", {"scratch": rig.scratch}).await_ready()
    wait_for(lambda: gpus.controls["nvml_users"][0] == 1)
    for _ in range(30):
        time.sleep(0.1)
        assert gpus.controls["nvml_users"][0] == 1


def test_under_mps_the_job_is_found_and_the_server_is_not_blamed(rig):
    stage = Stage(rig, "simulated_gpu", controls={"is_mps": 1})
    recorder = stage.record(rig.scratch / "r")
    time.sleep(1.2)
    stop_recorder(recorder)
    seen = reader.read(rig.scratch / "r")
    rows = seen["usage"][seen["usage"]["kind"] >= Use.GPU_MEMORY]
    rows = rows[(rows["kind"] <= Use.GPU_BUSY) & (rows["resource"] == 0)]
    assert set(rows[["kind", "pid"]].tolist()) == {(Use.GPU_MEMORY, stage.job.pid)}
    assert "GPU sharing under MPS" in seen.unobserved


# The stand-in is told how far the job's pid on the host is from its own.
IN_CONTAINER = """
import ctypes, numpy, os, subprocess, sys, time
outer = os.open("/proc", os.O_RDONLY)
if not (pid := os.fork()):
    offset = int(os.readlink("self", dir_fd=outer)) - os.getpid()
    numpy.memmap(os.environ["TAILCAUSE_SIMULATED_GPU"], "i8")[12] = offset
    ctypes.CDLL("libcuda.so.1").cuDeviceGet(None, 0)
    while True: sum(range(1000))
print(pid, flush=True)
assert not ctypes.CDLL(None).mount(b"proc", b"/proc", b"proc", 0, None)
command = ["record", "--pid", str(pid), "--duration", "2.5", "-o", sys.argv[1]]
subprocess.run([sys.executable, "-m", "tailcause", *command], check=True)
"""


@pytest.mark.slow
def test_in_a_container_the_drivers_pids_are_translated(ebpf, rig):
    if not HostPids().are_ours:
        pytest.skip("this is a container already, so the host's pids are not known to the test")
    rig.environment |= SimulatedGpus(rig.folder, rig.scratch).environment
    apart = ["unshare", "--pid", "--mount", "--fork", "--kill-child"]
    job = rig.start([*apart, sys.executable, "-c", IN_CONTAINER, str(rig.scratch / "r")])
    pid = int(job.popen.stdout.readline())
    assert job.popen.wait(30) == 0, job.last_error()
    usage = reader.read(rig.scratch / "r")["usage"]
    assert usage["pid"][usage["kind"] == Use.GPU_MEMORY][-1] == pid


def test_a_pid_of_the_hosts_never_names_one_of_ours_by_chance():
    pids = HostPids()
    pids.are_ours = False
    pids.add(5000, 7)
    assert (pids.ours(5000), pids.ours(1)) == (7, 1 | HIDDEN_ID)
