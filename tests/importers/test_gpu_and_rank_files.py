"""The files that people already have, with no recording."""

import gzip
import json
from datetime import datetime, timezone

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import cli, sample

import tailcause
from tailcause import InputError

START = 1_800_000_000


def write(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def latency_log(tmp_path, slow=range(300, 350)):
    dur_s = np.array([0.2 if n in slow else 0.1 for n in range(600)])
    rows = (
        f"{START + end:.3f},{s * 1000:.0f}" for end, s in zip(dur_s.cumsum(), dur_s, strict=True)
    )
    return write(tmp_path / "steps.csv", "timestamp,latency_ms", *rows)


def smi_log(tmp_path, mask="0x0000000000000020", period_s=0.5, has_units=True, old=False):
    """GPU 1's clock falls from second 30 to 40."""
    reasons = "clocks_throttle_reasons" if old else "clocks_event_reasons"
    lines = [f"timestamp, index, clocks.current.sm [MHz], power.draw [W], {reasons}.active"]
    for t in np.arange(0, 66, period_s):
        stamp = f"{datetime.fromtimestamp(START + t, timezone.utc):%Y/%m/%d %H:%M:%S.%f}"[:-3]
        for gpu in (0, 1):
            clock, why = (900, mask) if gpu and 30 < t <= 40 else (1980, "0x0000000000000000")
            lines.append(f"{stamp}, {gpu}, {clock}{' MHz' * has_units}, [N/A], {why}")
    return write(tmp_path / "smi.csv", *lines)


@pytest.mark.parametrize("options", [{}, {"has_units": False}, {"old": True}])
def test_a_latency_log_and_nvidia_smi_name_the_throttled_gpu(tmp_path, options):
    gpu = smi_log(tmp_path, **options)
    (incident,) = tailcause.diagnose(
        latency=latency_log(tmp_path), gpu=gpu, timezone="UTC"
    ).incidents
    top = incident.causes[0]
    assert (incident.method, top.cause, top.gpu_uuid) == ("correlation", "gpu_throttling", "GPU 1")


def test_a_clock_that_fell_for_idleness_is_not_blamed(tmp_path):
    gpu = smi_log(tmp_path, mask="0x0000000000000001")
    (incident,) = tailcause.diagnose(
        latency=latency_log(tmp_path), gpu=gpu, timezone="UTC"
    ).incidents
    assert incident.causes[0].cause == "unknown"


def test_coarse_samples_and_clocks_apart_are_named(tmp_path):
    log = latency_log(tmp_path, slow=range(330, 335))
    findings = tailcause.diagnose(latency=log, gpu=smi_log(tmp_path, period_s=5), timezone="UTC")
    assert findings.incidents[0].causes[0].cause == "unknown"
    assert any("too coarse" in text and "-lms" in text for text in findings.unobserved)
    with pytest.raises(InputError, match=r"does not overlap the latency log.*--timezone"):
        tailcause.diagnose(latency=log, gpu=smi_log(tmp_path), timezone="Asia/Tokyo")


def test_dmon_needs_its_times_and_then_serves(tmp_path):
    rows = (f"    0    300    100   {900 if 30 < t <= 40 else 1980:4}" for t in range(66))
    dmon = write(tmp_path / "d.txt", "# gpu    pwr     sm   pclk", "# Idx  W  %  MHz", *rows)
    with pytest.raises(InputError, match=r"no timestamps.*--start-time and --gpu-interval"):
        tailcause.diagnose(latency=latency_log(tmp_path), gpu=dmon)
    flags = ["--start-time", START, "--gpu-interval", 1, "--json"]
    result = cli("diagnose", "--latency", latency_log(tmp_path), "--gpu", dmon, *flags)
    assert json.loads(result.stdout)["incidents"][0]["causes"][0]["cause"] == "gpu_throttling"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("h100_590_load.csv", ["1 sample;", "1980 MHz", "never throttled."]),
        ("rtx2080s_471_old_names.csv", ["never throttled (apart from being idle)"]),
        ("pkb_power.csv", ["91 samples", "91 rows all have the same timestamp"]),
        ("h100_590_load.dmon", ["5 samples", "100% busy", "no timestamps"]),
        ("h200_mig_590_load.dmon", ["5 samples", "utilisation not reported", "no timestamps"]),
        ("v100_tensorflow.dmon", ["135 to", "no timestamps"]),
    ],
)
def test_real_nvidia_smi_files(name, expected):
    findings = tailcause.diagnose(gpu=sample(f"nvidia-smi/{name}"))
    text = " ".join(findings.remarks + findings.unobserved)
    assert [part for part in expected if part not in text] == []
    assert name != "h100_590_load.csv" or "631.95 W" in text


@pytest.mark.parametrize(("name", "expected"), [("AR", [0]), ("SE", [])])
def test_real_straggler_traces_however_the_ranks_are_numbered(tmp_path, name, expected):
    stored = pq.read_table(sample(f"stragglers/trace-{name}.parquet"))
    stored = stored.select(["stage", "rank", "step", "optype", "duration"])
    order = np.random.default_rng(0).permutation(200)
    pq.write_table(stored.set_column(1, "rank", [order[stored["rank"]]]), tmp_path / "t.parquet")
    findings = tailcause.diagnose(latency=tmp_path / "t.parquet", work="*-compute")
    assert [one.rank for one in findings.stragglers] == order[expected].tolist()


def test_real_profiler_traces():
    two = [sample(f"kineto/sampled_rank-{rank}.json.gz") for rank in (0, 1)]
    findings = tailcause.diagnose(latency=two)
    assert findings.stragglers == ()
    assert findings.remarks[:2] == (
        "Rank 0: 2 steps and 10 NCCL kernels, the longest 67,827 us.",
        "Rank 1: 2 steps and 10 NCCL kernels, the longest 90,771 us.",
    )
    newer = tailcause.diagnose(latency=sample("kineto/nccl_metadata_rank0.json.gz"))
    assert newer.remarks[0] == "Rank 0: 3 steps and 21 NCCL kernels, the longest 5,993.392 us."


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vllm/v1_idle.prom", "--scrape"),
        ("nvidia-smi/pkb_power.csv", "--gpu"),
    ],
)
def test_real_files_that_are_no_latency_log_get_the_message_that_fits(name, message):
    with pytest.raises(InputError, match=message):
        tailcause.diagnose(latency=sample(name))


def test_a_real_megatron_log_with_no_dates():
    (profile,) = tailcause.diagnose(latency=sample("training-logs/megatron_deepspeed.log")).profiles
    assert (profile.count, profile.max_ms) == (5, 76015.3)


def test_in_a_rank_table_the_rank_that_waits_least_is_the_late_one(tmp_path):
    lines = ["rank,step,name,kind,start,end"]
    for step, rank in np.ndindex(20, 4):
        work_s = 0.15 if rank == 3 else 0.1 + rank / 1000
        lines += [f"{rank},{step},fwd,work,{t},{t + work_s / 2}" for t in (0, work_s / 2)]
        lines.append(f"{rank},{step},sync,wait,{work_s},0.16")
    (straggler,) = tailcause.diagnose(latency=write(tmp_path / "t.csv", *lines)).stragglers
    assert (straggler.rank, straggler.cause, straggler.excess_ms) == (3, "unknown", 980)


def test_a_folder_of_profiler_traces_names_the_rank_with_the_shortest_kernels(tmp_path):
    for rank in range(4):
        events = []
        for step in range(5):
            wait_us = 5000 if rank == 1 else 45_000
            events += [
                {"ph": "X", "name": f"ProfilerStep#{step}", "ts": step * 1e5, "dur": 1e5},
                {"ph": "X", "name": "ncclDevKernel_AllReduce", "cat": "kernel"}
                | {"ts": (step + 1) * 1e5 - wait_us, "dur": wait_us},
            ]
        trace = {"distributedInfo": {"rank": rank}, "traceEvents": events}
        (tmp_path / f"{rank}.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode()))
    (straggler,) = tailcause.diagnose(latency=tmp_path).stragglers
    assert (straggler.rank, straggler.excess_ms) == (1, 200)


def test_inspector_logs_name_the_rank_that_arrived_last(tmp_path):
    for rank in range(4):
        records = (
            {
                "header": {"id": "0x7f", "rank": rank, "n_ranks": 4},
                "metadata": {"hostname": f"n{rank // 2}", "pid": 10 + rank},
                "coll_perf": {"coll": "AllReduce", "coll_sn": number}
                | {"coll_exec_time_us": 2000 if rank == 2 else 12_000},
            }
            for number in range(30)
        )
        write(tmp_path / f"n-pid{rank}.log", *map(json.dumps, records))
    (straggler,) = tailcause.diagnose(latency=tmp_path).stragglers
    assert (straggler.rank, straggler.host, straggler.excess_ms) == (2, "n1", 300)


def test_inspector_tells_apart_the_gpus_of_one_process(tmp_path):
    records = (
        {"header": {"id": "0x7f", "rank": rank, "n_ranks": 4}}
        | {"metadata": {"hostname": "n", "pid": 10}}
        | {"coll_perf": {"coll": "AllReduce", "coll_sn": number, "coll_exec_time_us": took_us}}
        for number in range(30)
        for rank, took_us in enumerate((12_000, 12_000, 2000, 12_000))
    )
    path = write(tmp_path / "n.log", *map(json.dumps, records))
    assert [one.rank for one in tailcause.diagnose(latency=path).stragglers] == [2]


def test_vllm_bench_results_need_a_start_only_beside_other_files(tmp_path):
    result = {
        "num_prompts": 100,
        "start_times": [5000 + n for n in range(100)],
        "ttfts": [0.9 if 60 <= n < 70 else 0.1 for n in range(100)],
        "itls": [[0.01] * 9] * 100,
        "input_lens": [50] * 100,
        "output_lens": [10] * 100,
        "errors": ["timeout"] + [""] * 99,
    }
    path = write(tmp_path / "bench.json", json.dumps(result))
    findings = tailcause.diagnose(latency=path)
    (incident,) = findings.incidents
    assert (findings.spans, incident.name, incident.start) == (100, "request (first token)", 60)
    assert tailcause.diagnose(latency=path, start_time=str(START)).incidents[0].start == START + 60
    with pytest.raises(InputError, match="--start-time"):
        tailcause.diagnose(latency=path, gpu=smi_log(tmp_path))
    with pytest.raises(InputError, match="--save-detailed"):
        tailcause.diagnose(latency=write(path, json.dumps({"num_prompts": 9, "mean_ttft_ms": 3})))


def test_durations_alone_are_laid_end_to_end(tmp_path):
    path = write(tmp_path / "d.csv", "latency_ms", *["100"] * 50, "900", *["100"] * 50)
    assert tailcause.diagnose(latency=path).incidents[0].start == 5
    (incident,) = tailcause.diagnose(latency=path, start_time="2027-01-15T08:00:00Z").incidents
    assert (incident.start, incident.excess_ms) == (START + 5, 800)


def test_a_report_replaces_an_earlier_one_but_never_a_log(tmp_path):
    log, page = latency_log(tmp_path), tmp_path / "r.html"
    assert [cli("diagnose", "--latency", log, "--html", page).returncode for _ in "12"] == [0, 0]
    assert "steps" in page.read_text()
    assert cli("diagnose", "--latency", log, "--html", log).returncode == 2
    assert log.read_text().startswith("timestamp")


@pytest.mark.parametrize(
    ("ranks", "work_ms", "expected"),
    [
        pytest.param(2, lambda r, s: 100 + 100 * (r == 1 and s % 2), [1], id="every other step"),
        pytest.param(2, lambda r, s: 100 + 100 * (r == (s % 5 < 3)), [], id="two take turns"),
        pytest.param(4, lambda r, s: 100 + 180 * (r == 2 and s == 7), [2], id="once"),
        pytest.param(
            16,
            lambda r, s: 100 + 100 * (r % 4 == 3 and 5 < s < 11),
            [3, 7, 11, 15],
            id="four together",
        ),
        pytest.param(4, lambda r, s: 100 if s else 5000 + 400 * (r == 3), [], id="a warm-up"),
        pytest.param(2, lambda r, s: 12 if (r, s) == (1, 19) else 1250, [], id="a cut value"),
        pytest.param(64, lambda r, s: 100 + 300 * (r == s * 3), [], id="a new rank each step"),
    ],
)
def test_small_rank_tables(tmp_path, ranks, work_ms, expected):
    rows = (f"{r},{s},n{r // 32},{work_ms(r, s)}" for s, r in np.ndindex(20, ranks))
    findings = tailcause.diagnose(
        latency=write(tmp_path / "t.csv", "rank,step,host,duration_ms", *rows)
    )
    assert sorted(one.rank for one in findings.stragglers) == expected


def test_a_rank_table_with_dates_also_shows_what_slowed_all_ranks(tmp_path):
    rows = (f"{r},{s},{START + s},{0.5 if 50 <= s < 55 else 0.1}" for s, r in np.ndindex(99, 4))
    findings = tailcause.diagnose(
        latency=write(tmp_path / "t.csv", "rank,step,start,duration", *rows)
    )
    assert (findings.spans, findings.stragglers) == (396, ())
    assert [incident.excess_ms for incident in findings.incidents] == [2000]
