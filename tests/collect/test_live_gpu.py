"""Real uprobes and the real nvidia-ml-py, on NVIDIA's libraries and on the simulated GPU."""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import cannot_run, diagnosis, experiment, sample, undisturbed, wait_for

from tailcause.analysis.breakdown import cuda_steps
from tailcause.collect.bpf import attach, canary, symbols
from tailcause.collect.collector import Collector
from tailcause.collect.gpu import fields
from tailcause.collect.procfs.targets import Targets
from tailcause.lab import harm
from tailcause.lab.faults import FAULTS
from tailcause.lab.real import install
from tailcause.lab.real.catalog import PROGRAMS
from tailcause.lab.stage import Stage, stop_recorder
from tailcause.lab.trials import Trial
from tailcause.model.signals import Signal
from tailcause.model.tables import GpuFunction
from tailcause.model.telemetry import Telemetry
from tailcause.store import reader

pytestmark = pytest.mark.live

WHEELS = Path(sys.prefix) / "nvidia/nvidia"
CAUSES = ["gpu_heat", "gpu_tenant", "pcie_hog", "cpu_hog", "longer_kernel"]
UNDER_SECCOMP = """
libc, word = c.CDLL(None), c.c_ulong
allow = c.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
libc.prctl(38, word(1), word(0), word(0), word(0))
assert libc.prctl(22, word(2), struct.pack("HP", 1, c.addressof(allow))) == 0
"""


def watch_real_libraries(rig, body, until, setup=""):
    """The libraries load after the recorder has started, and another thread calls them."""
    cudart, nccl = WHEELS / "cuda_runtime/lib/libcudart.so.12", WHEELS / "nccl/lib/libnccl.so.2"
    if not nccl.exists():
        cannot_run("NVIDIA's wheels are not installed; `make test` does that")
    code = f"""
import ctypes as c, struct, threading, time
{setup}
print(flush=True); time.sleep(1)
cuda, nccl, big = c.CDLL({str(cudart)!r}), c.CDLL({str(nccl)!r}), c.c_size_t
def calls():
    while True: {body}
threading.Thread(target=calls).start()
"""
    job = rig.start([sys.executable, "-c", code], cpus=[rig.job_cpu]).await_ready()
    collector, parts = Collector(Targets([job.pid])), []

    def is_done():
        collector.poll()
        parts.append(collector.take())
        return until(Telemetry.join(parts))

    try:
        wait_for(is_done)
    finally:
        parts.append(collector.close())
    assert job.popen.poll() is None, (job.popen.returncode, job.last_error())
    return Telemetry.join(parts)


def test_arguments_of_the_real_cudart_and_nccl(ebpf, rig):
    body = """
        cuda.cudaStreamSynchronize(big(0x51)); cuda.cudaDeviceSynchronize()
        cuda.cudaEventSynchronize(None)
        cuda.cudaMemcpy(None, None, big(1 << 33), 1)
        cuda.cudaMemcpyAsync(None, None, big(64), 2, big(0x56))
        nccl.ncclAllReduce(None, None, big(1000), 7, 0, None, big(0x52))
        nccl.ncclReduce(None, None, big(1000), 8, 0, 0, None, big(0x53))
        nccl.ncclAllGather(None, None, big(1000), 9, None, big(0x54))
        nccl.ncclSend(None, big(1000), 0, 1, None, big(0x55))
        time.sleep(0.1)"""
    seen = watch_real_libraries(
        rig, body, lambda seen: len(set(seen["gpu_calls"]["function"])) == 9
    )
    calls = seen["gpu_calls"]
    assert set(calls[["function", "bytes", "stream"]].tolist()) == {
        (GpuFunction.STREAM_WAIT, 0, 0x51),
        (GpuFunction.DEVICE_WAIT, 0, 0),
        (GpuFunction.EVENT_WAIT, 0, 0),
        (GpuFunction.COPY, 1 << 33, 0),
        (GpuFunction.COPY_OUT, 64, 0x56),
        (GpuFunction.ALL_REDUCE, 4000, 0x52),
        (GpuFunction.REDUCE, 8000, 0x53),
        (GpuFunction.ALL_GATHER, 2000, 0x54),
        (GpuFunction.SEND, 1000, 0x55),
    }
    has_length = calls["end_ns"] > calls["start_ns"]
    assert np.array_equal(has_length, calls["function"] < GpuFunction.ALL_REDUCE)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["575.57.08", "595.45.04"])
def test_the_real_driver_is_the_only_layer_and_takes_1000_waits_a_second(ebpf, rig, version):
    wanted = replace(PROGRAMS["caddy"], conda=(f"cuda-compat-impl={version}",))
    path = install.environment(f"libcuda-{version}", wanted, print) / "cuda-compat/libcuda.so.1"
    with open(path, "rb") as file:
        sites = symbols.find(file, list(symbols.FUNCTIONS))
    assert len(sites) > 20
    assert not any(site.is_single_stepped for site in sites.values())
    setup = f"""
driver, found = c.CDLL({str(path)!r}), c.c_void_p()
# This is how the runtime finds the function, so it reaches the probe.
driver.cuGetProcAddress_v2(b"cuStreamSynchronize", c.byref(found), 12000, c.c_uint64(0), None)
wait = c.CFUNCTYPE(c.c_int, c.c_size_t)(found.value)
"""
    body = """
        assert wait(1) == 3  # not initialised, as with no probe
        time.sleep(0.001 - time.monotonic() % 0.001)
        if time.monotonic() % 1 < 0.005:
            driver.cuMemcpyDtoHAsync_v2(None, None, big(64), big(2))
            cuda.cudaEventSynchronize(None)"""
    seen = watch_real_libraries(rig, body, lambda seen: len(seen["gpu_calls"]) > 4000, setup)
    calls = seen["gpu_calls"]
    assert set(calls[["function", "bytes", "stream"]].tolist()) - {(GpuFunction.INIT, 0, 0)} == {
        (GpuFunction.STREAM_WAIT, 0, 1),
        (GpuFunction.COPY_OUT, 64, 2),
    }
    assert (calls["end_ns"] > calls["start_ns"]).all()
    assert "stream_wait calls" not in seen.unobserved


def test_a_hot_function_is_let_go_and_silent_probes_are_reported(ebpf, rig):
    seen = watch_real_libraries(
        rig,
        "cuda.cudaDeviceSynchronize(); time.sleep(0)",
        lambda seen: (
            "device_wait calls" in seen.unobserved
            and time.monotonic_ns() - seen["gpu_calls"]["end_ns"].max() > 1e9
        ),
    )
    assert "not traced for part of the time" in seen.unobserved["device_wait calls"]
    assert "never fired" in seen.unobserved["NCCL collectives"]


@pytest.mark.parametrize("is_safe", [True, False])
def test_return_probes_under_seccomp_depend_on_the_canary(ebpf, rig, monkeypatch, is_safe):
    if not is_safe:
        monkeypatch.setattr(attach.canary, "survives_seccomp", lambda program: False)
    body = "cuda.cudaDeviceSynchronize(); time.sleep(0.02)"
    seen = watch_real_libraries(rig, body, lambda seen: len(seen["gpu_calls"]) > 5, UNDER_SECCOMP)
    calls = seen["gpu_calls"]
    is_refused = "seccomp" in seen.unobserved.get("CUDA probes", "")
    assert set(calls["end_ns"] > calls["start_ns"]) == {not is_refused}
    assert is_safe or is_refused


def test_probes_that_were_refused_are_not_said_to_be_silent(ebpf, rig, monkeypatch):
    def refuse(*_, **__):
        raise attach.BpfError("attaching a uprobe failed")

    monkeypatch.setattr(canary.Program, "attach_uprobe", refuse)
    body = "cuda.cudaDeviceSynchronize(); time.sleep(0.02)"
    seen = watch_real_libraries(rig, body, lambda seen: "CUDA probes" in seen.unobserved)
    assert "CAP_SYS_ADMIN" in seen.unobserved["CUDA probes"]
    assert not seen.unobserved.keys() & {"CUDA waits", "NCCL collectives"}


def test_a_canary_that_dies_means_unsafe(ebpf, monkeypatch):
    monkeypatch.setattr(canary, "_CANARY", canary._CANARY + "os.abort()")
    collector = Collector(Targets())
    assert not canary.survives_seccomp(collector.probes.loaded.object.programs["on_gpu_return"])
    collector.close()


def strong(*names):
    return {name: Trial([name], length_s=1.5, strength=0.9, quiet_s=1.5) for name in names}


@pytest.fixture(scope="module")
def simulated(ebpf, tmp_path_factory):
    trials = strong(*CAUSES)
    trials["gpu_heat"].quiet_s = 4
    trials["longer_kernel"].bystanders = ["other_gpu_tenant"]
    return undisturbed(experiment)(
        tmp_path_factory.mktemp("gpu"), "simulated_gpu", trials, controls={"reasons": 0x4}
    )


@pytest.mark.parametrize("name", CAUSES)
def test_simulated_causes_under_a_standing_power_cap(simulated, name):
    cause = simulated.incident(name).causes[0]
    assert simulated.findings.simulated
    assert simulated.facts(name).get("clock_fell", {}).get("reason") != "power"
    assert cause.cause == FAULTS[name].cause, cause
    assert (cause.culprit and cause.culprit.pid) == simulated.trials[name].culprits[0]
    assert cause.gpu_uuid == (None if name in ("cpu_hog", "longer_kernel") else "GPU-simulated-0")


def check_step_count(result, name="step", least=100, off_by=0):
    telemetry = result.telemetry
    inferred = cuda_steps.infer(telemetry)
    assert {inferred.label("span", number) for number in inferred["spans"]["name"]} == {name}
    offset_ns = telemetry["clock"]["wall_ns"][0] - telemetry["clock"]["t_ns"][0]
    logged_ns, calls = harm.read_log(result.log)["end_ns"] - offset_ns, telemetry["gpu_calls"]
    true_count = ((logged_ns > calls["start_ns"].min()) & (logged_ns < calls["end_ns"].max())).sum()
    assert true_count > least
    assert result.findings.spans == pytest.approx(true_count, rel=0.02, abs=off_by)
    return inferred["spans"]


def test_steps_are_counted_through_the_faults(simulated):
    check_step_count(simulated)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["vllm", "jax", "recommender_a100", "nccl_metadata_rank0"])
def test_frameworks_waits_are_the_gpus_and_their_stalls_the_hosts(ebpf, tmp_path, job):
    options = {"style": job}
    if "_" in job:
        options = {"style": "trace", "trace": str(sample(f"kineto/{job}.json.gz"))}
    trials = {name: Trial([name], 2, 1, quiet_s=3.5) for name in ("longer_kernel", "more_sleep")}
    result = experiment(tmp_path, "simulated_gpu", trials, tail_s=3, **options)
    check_step_count(result, least=30, off_by=2)  # a replayed step is long, so there are few
    causes = [result.incident(name).causes[0] for name in trials]
    assert [(one.cause, one.site.state) for one in causes] == [
        ("application", "gpu"),
        ("application", "sleep"),
    ]


@pytest.mark.slow
def test_lone_collectives_are_compared_by_size(ebpf, tmp_path):
    result = experiment(tmp_path, "simulated_gpu", strong("gpu_heat"), style="all_reduce")
    assert set(check_step_count(result, "all_reduce")["size"]) == {
        (16 << 20) << n for n in range(4)
    }
    assert result.incident("gpu_heat").causes[0].cause == "gpu_throttling"


@pytest.mark.slow
def test_a_job_that_polls_is_not_taken_to_be_computing(ebpf, tmp_path):
    trials, old = strong("gpu_heat", "longer_kernel"), {"is_mig": 1, "is_old_driver": 1}
    result = experiment(
        tmp_path, "simulated_gpu", trials, style="polling", from_log=True, controls=old
    )
    assert any("CUDA waits: the probes never fired" in text for text in result.findings.unobserved)
    assert [result.incident(name).causes[0].cause for name in result.trials] == [
        "gpu_throttling",
        "unknown",
    ]


@pytest.mark.slow
def test_an_old_driver_with_mig_gives_what_it_has_and_no_zeros(ebpf, tmp_path):
    result = experiment(
        tmp_path, "simulated_gpu", strong("gpu_heat"), controls={"is_mig": 1, "is_old_driver": 1}
    )
    telemetry = result.telemetry
    assert {field for field in fields.FIELDS if not telemetry.series(field)} == {
        Signal.GPU_UTIL,
        Signal.GPU_MEMORY_UTIL,
    }
    assert "gpu_util_percent" in telemetry.unobserved["GPU fields"]
    assert result.incident("gpu_heat").causes[0].cause == "gpu_throttling"


@pytest.mark.slow
def test_a_hung_call_stalls_nothing_else_and_faults_are_reported(ebpf, rig):
    stage = Stage(rig, "simulated_gpu")
    recorder, controls = stage.record(rig.scratch / "r"), stage.gpus.controls
    time.sleep(1.2)
    controls["slow_calls_hang"] = 1
    controls["xid"] = (48, 79)
    time.sleep(6.5)
    controls["is_lost"][0] = 1
    time.sleep(0.5)
    stop_recorder(recorder)
    telemetry = reader.read(rig.scratch / "r")
    assert len(telemetry.series(Signal.GPU_SM_CLOCK)["GPU-simulated-0"]) > 60
    assert "hung" in telemetry.unobserved["NVML"]
    parts = [part for one in diagnosis(rig.scratch / "r").result.slowdowns for part in one.parts]
    faults = {
        (p.facts[0].key, p.facts[0].values.get("xid")) for p in parts if p.cause == "gpu_fault"
    }
    assert faults == {("xid", 48), ("gpu_lost", None)}
