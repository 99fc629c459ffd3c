"""PyTorch profiler traces as a source, and the captures of `run --kernels`."""

import gzip
import json
import subprocess
import sys

import pytest
from support import TAILCAUSE, cli, sample

import tailcause
from tailcause.store import reader

OLD = {"kernel": "Kernel", "gpu_memcpy": "Memcpy", "cpu_op": "Operator"}
OLD["user_annotation"] = "Operator"
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
USUAL = {"load": 10, "gemm": 40, "softmax": 20, "nccl": 8, "copy": 2}


def trace(path, steps, *, is_old=False, has_marks=True):
    """A step's parts follow each other, but 5 ms more of its collective run beside a kernel."""
    events, now_ms = [], 1.7e12

    def add(category, name, ms, early_ms=0):
        is_gpu = category in ("kernel", "gpu_memcpy")
        events.append(
            {"ph": "X", "cat": OLD[category] if is_old else category, "name": name}
            | {"tid": ("stream 7" if is_old else 7) if is_gpu else 1, "args": {"stream": 7}}
            | {"ts": (now_ms - early_ms) * 1000, "dur": (ms + early_ms) * 1000}
        )
        return ms

    for number, changes in enumerate(steps):
        ms = USUAL | changes
        if has_marks:
            add("user_annotation", f"ProfilerStep#{number}", sum(ms.values()) + 1)
        now_ms += add("user_annotation", LOADER, ms["load"])
        now_ms += add("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", ms["copy"])
        now_ms += add("kernel", "void gemm<float>(float*, int)", ms["gemm"])
        now_ms += add("kernel", "softmax_warp", ms["softmax"])
        now_ms += add("kernel", "ncclKernel_AllReduce(ncclWork*)", ms["nccl"], 5)
        now_ms += add("user_annotation", "Optimizer.step#SGD.step", 1)
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize("options", [{}, {"is_old": True}, {"has_marks": False}])
def test_a_step_is_split_by_what_nothing_overlapped(tmp_path, options):
    findings = tailcause.diagnose(latency=trace(tmp_path / "t.json", [{}] * 4, **options))
    (profile,) = findings.profiles
    assert (profile.source, profile.p50_ms) == ("trace", 81)
    assert findings.spans == profile.count == 4 - ("has_marks" in options)
    parts = {one.part: one for one in profile.typical}
    assert {name: one.ms for name, one in parts.items()} == {
        "gpu": 62,
        "input_pipeline": 10,
        "network": 8,
        "cpu": 1,
    }
    assert (parts["gpu"].site.object, parts["input_pipeline"].p50_without_ms) == ("gemm<float>", 71)
    assert [one.ms for one in profile.gpu_time] == [60, 8, 2, 11]


@pytest.mark.parametrize(
    ("slow", "cause", "kernel"),
    [
        ({"softmax": 120}, "application", "softmax_warp"),
        ({"gemm": 100, "softmax": 50}, "unknown", "gemm<float>"),
        ({"nccl": 108}, "unknown", "ncclKernel_AllReduce"),
        ({"load": 110}, "input_pipeline", None),
    ],
)
def test_what_grew_is_named_in_an_incident_the_tail_and_a_comparison(tmp_path, slow, cause, kernel):
    path = trace(tmp_path / "t.json", [{}] * 30 + [slow] * 5 + [{}] * 10)
    findings = tailcause.diagnose(latency=path)
    for found in (findings.incidents[0].causes[0], findings.profiles[0].tail[0]):
        assert (found.cause, found.site and found.site.object) == (cause, kernel)
    (change,) = tailcause.compare(path, trace(tmp_path / "slow.json", [slow] * 3)).changes
    part = change.parts[0]
    assert (part.site and part.site.object, part.change_ms > 80) == (kernel, True)
    assert cli("diagnose", "--latency", path, "--html", tmp_path / "r.html").returncode == 0
    assert "On the GPU" in (tmp_path / "r.html").read_text()


def queued_trace(path, kernels_ms, category):
    """The host queues a step in 2 ms, and waits for the GPU after every fifth. The GPU begins with
    30 ms of work from before the trace, and one copy runs beside ten steps."""
    events, host_ms, gpu_ms = [], 0, 30

    def add(category, name, start_ms, ms, **args):
        times = {"ts": 1000 * start_ms, "dur": 1000 * ms}
        events.append({"ph": "X", "cat": category, "name": name, "tid": 1, "args": args} | times)

    add("kernel", "earlier", 0, 30, correlation=5)
    add(category, "cudaMemcpyAsync", 0.5, 0.1, correlation=9)
    add("gpu_memcpy", "Memcpy DtoH", 1, 400, correlation=9)
    for number, kernel_ms in enumerate(kernels_ms):
        add(category, "cudaGraphLaunch", host_ms + 1.5, 0.1, correlation=10 + number)
        gpu_ms = max(gpu_ms, host_ms + 1.5)
        for name, ms in (("gemm", 20), ("softmax", kernel_ms)):
            add("kernel", name, gpu_ms, ms, correlation=10 + number)
            gpu_ms += ms
        end_ms = gpu_ms if number % 5 == 4 else host_ms + 2
        add("user_annotation", f"ProfilerStep#{number}", host_ms, end_ms - host_ms)
        add("user_annotation", LOADER, host_ms, 1)
        host_ms = end_ms
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize("category", ["cuda_runtime", "cuda_driver", "Runtime"])
def test_step_runs_from_one_device_end_to_the_next(tmp_path, category):
    steady = tailcause.diagnose(latency=queued_trace(tmp_path / "a.json", [20] * 60, category))
    (profile,) = steady.profiles
    assert (steady.incidents, profile.p50_ms, profile.p99_ms) == ((), 40, pytest.approx(41.5))
    assert [one.part for one in profile.typical] == ["gpu"]
    path = queued_trace(tmp_path / "b.json", [20] * 31 + [220] * 2 + [20] * 27, category)
    (incident,) = tailcause.diagnose(latency=path).incidents
    assert (incident.slow_spans, incident.excess_ms) == (2, pytest.approx(400, abs=2))
    assert incident.causes[0].site.object == "softmax"


def test_real_trace_whose_host_runs_ahead_has_even_steps():
    (profile,) = tailcause.diagnose(latency=sample("kineto/recommender_v100.json.gz")).profiles
    assert 115 < profile.p50_ms < profile.p99_ms < 124  # the host's took 82 to 166 ms


def test_real_traces_of_two_ranks_each_get_a_profile():
    two = [sample(f"kineto/sampled_rank-{rank}.json.gz") for rank in (0, 1)]
    profiles = tailcause.diagnose(latency=two).profiles
    assert [(one.rank, one.count) for one in profiles] == [(0, 2), (1, 2)]
    for one in profiles:
        assert sum(part.ms for part in one.gpu_time) == pytest.approx(one.p50_ms, rel=0.001)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "not complete JSON"),
        (lambda data: gzip.compress(data)[:-200], "not complete JSON"),
        (lambda data: b'{"traceEvents": []}', "no steps"),
    ],
)
def test_a_cut_or_empty_trace_is_refused(tmp_path, change, message):
    path = trace(tmp_path / "t.json", [{}] * 40)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(tailcause.InputError, match=message):
        tailcause.diagnose(latency=path)


JOB = """
import sys, torch
torch.set_num_threads(1); torch.manual_seed(0)
model, ballast = torch.nn.Linear(256, 256), torch.rand(1200, 1200)
optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.rand(512, 256)
def step(is_slow=False):
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    for _ in range(4 * is_slow): torch.erfinv(ballast)
    optimizer.step()
    return loss.item()
"""


def run(tmp_path, code, *flags):
    (tmp_path / "job.py").write_text(JOB + code)
    command = [*TAILCAUSE, "run", *flags, "-o", "rec", "--", sys.executable, "job.py"]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)


@pytest.mark.slow
@pytest.mark.live
def test_kernels_names_the_operator_and_its_own_cost_is_no_incident(tmp_path):
    code = "print(sum(step(600 < number < 640) for number in range(1000)))"
    done = run(tmp_path, code, "--kernels")
    findings, rows = tailcause.diagnose(tmp_path / "rec"), reader.read(tmp_path / "rec")["kernels"]
    worst = max((x for x in findings.incidents if x.slow_spans > 1), key=lambda x: x.excess_ms)
    assert worst.causes[0].site.object == "aten::erfinv"
    assert (rows["kind"] >= 16).sum() == 2
    assert any("under the profiler" in text for text in findings.unobserved)
    assert findings.profiles[0].count == pytest.approx(1000 - 8, abs=2)
    assert done.stderr.startswith("tailcause: "), done.stderr


@pytest.mark.live
@pytest.mark.slow
def test_kernels_steps_aside_for_the_jobs_own_profiler_which_sees_no_gpu(tmp_path):
    code = """
for number in range(200):
    step()
    if torch.autograd._profiler_enabled(): break
else: sys.exit("no capture began")
with torch.profiler.profile() as own:
    for _ in range(12): step()
own.export_chrome_trace("own.json")
for number in range(200): step(number > 160)
"""
    assert "tailcause did not start one" in run(tmp_path, code, "--kernels").stderr
    findings = tailcause.diagnose(latency=tmp_path / "own.json")
    assert (findings.spans, findings.profiles[0].gpu_time) == (11, None)
    assert any("no kernels" in text for text in findings.unobserved)
