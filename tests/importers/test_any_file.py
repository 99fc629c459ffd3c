"""Made-up files in the layouts of real tools, given with no flag, against their true values."""

import gzip
import json
import random
import re
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pytest
from support import cli

import tailcause
from tailcause import InputError

TEN_S = datetime(2026, 3, 2, 10, tzinfo=timezone.utc).timestamp()
EVENTS = "events.out.tfevents.1772445600.host"


def given(name):
    return Path(__file__).parent / "inputs" / f"{name}.gz"


def diagnose(name):
    return tailcause.diagnose(given(name), timezone="UTC")


def figures(profile):
    return profile.count, profile.p50_ms, profile.max_ms


@pytest.mark.parametrize(
    ("name", "expected", "slow", "cause"),
    [
        ("mmengine_scalars.json", (120, 803.5, 2150), "71 to 82", "input_pipeline"),
        ("detectron2_metrics.json", (1200, 461.7, 1181), "600 to 759", "input_pipeline"),
        ("llamafactory_trainer_log.jsonl", (600, 4000, 8700), "301 to 360", "unknown"),
        ("trainer_tqdm.log", (120, 2500, 7700), "61 to 70", "unknown"),
        (EVENTS, (99, 501.8, 1539.6), "51 to 60", "unknown"),
    ],
)
def test_training_logs(name, expected, slow, cause):
    findings = diagnose(name)
    (profile,), (incident,) = findings.profiles, findings.incidents
    assert figures(profile) == pytest.approx(expected, rel=0.01 if "tqdm" in name else 0.001)
    assert incident.causes[0].cause == cause
    assert incident.causes[0].evidence[-1].startswith(f"steps {slow} in")


def test_data_time_is_a_part_of_the_step():
    findings = diagnose("mmengine_scalars.json")
    (profile,) = findings.profiles
    (loading,) = (one for one in profile.typical if one.part == "input_pipeline")
    assert (loading.ms / profile.p50_ms, profile.p99_ms) == pytest.approx((0.78, 2122), rel=0.01)
    assert "validation rows and others with no training loss (3)" in findings.remarks[0]
    (incident,) = diagnose("detectron2_metrics.json").incidents
    assert incident.causes[0].excess_ms == pytest.approx(113_000, rel=0.01)


def test_a_step_is_found_by_the_jobs_own_number():
    (span,) = tailcause.diagnose(given("mmengine_scalars.json"), step=75).slowest
    assert (span.first_step, span.causes[0].cause) == (75, "input_pipeline")


def test_two_programs_in_one_log_are_judged_apart():
    findings = diagnose("nanochat_two_phases.log")
    found = sorted((one.count, round(one.p50_ms, 1)) for one in findings.profiles)
    assert (found, findings.incidents) == ([(60, 620.1), (300, 400.4)], ())
    assert not any("restarted" in text for text in findings.remarks)


def test_heys_offset_is_the_start():
    findings = diagnose("hey.csv")
    (profile,), (incident,) = findings.profiles, findings.incidents
    assert (*figures(profile), profile.p99_ms) == pytest.approx((685, 149.5, 4050, 972), rel=0.001)
    assert (profile.failed, incident.slow_spans) == (0, 8)
    assert incident.start < 0.021


def test_ollama():
    findings = diagnose("ollama.log")
    found = {one.name: figures(one) for one in findings.profiles}
    assert found["POST /api/generate"] == pytest.approx((48, 962.8, 67_000), rel=0.001)
    assert (found["GET /api/tags"][0], findings.spans) == (10, 58)
    first, later = findings.incidents
    assert (first.start, first.end) == pytest.approx((TEN_S, TEN_S + 67), abs=1)
    assert later.slow_spans == 6
    assert later.normal_ms + later.excess_ms / 6 == pytest.approx(4400, rel=0.02)


def test_undated_failures_are_told_by_their_rows():
    findings = diagnose("own_load_test.json")
    (profile,) = findings.profiles
    assert (profile.count, profile.failed, round(profile.p50_ms, -2)) == (160, 83, 2000)
    rows = {one.causes[0].evidence[-1].partition(" in ")[0] for one in findings.incidents}
    assert rows == {"rows 61 to 68", "rows 86 to 160"}
    shown = cli("diagnose", given("own_load_test.json")).stdout
    assert re.search(r"(?m)^rows 86 to 160 .* 75 failed", shown)
    assert not re.search(r"\+\d+\.\d s", shown)


def test_stalls_that_most_answers_share_are_given_as_gaps():
    findings = diagnose("vllm_bench_common_stalls.json")
    (whole,) = (one for one in findings.profiles if one.name == "request")
    (gaps,) = filter(None, (one.token_gaps for one in findings.profiles))
    assert (whole.count, gaps.answers, gaps.stalled) == (24, 24, 18)
    assert (whole.p50_ms, gaps.usual_ms, gaps.longest_ms) == pytest.approx(
        (2294, 12, 492), rel=0.01
    )


def test_nvidia_smis_table():
    assert diagnose("nvidia_smi_table.log").remarks[-1].partition(": ")[2] == (
        "12 samples over 55 s; 58 to 147 W, 0 to 97% busy (median 97%), 48 to 67 C, 9000 to 9700 "
        "MiB, idle from 10:00:40 on, throttle reasons not logged."
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vllm_server.log", "10:03:20 to 10:04:10, 34 to 39 requests waited.*99.1% full.*--scrape"),
        ("sglang_bench.jsonl", "only a summary.*--output-details"),
        ("locust_stats_history.csv", "8,570 requests.*120 to 900 ms from 10:00:36 to 10:00:45"),
        ("llmc_main.log", "no times; use its standard output"),
    ],
)
def test_a_file_with_no_times_is_told_for_what_it_is(name, message):
    with pytest.raises(InputError, match=message):
        diagnose(name)


def test_sglangs_details_are_read(tmp_path):
    summary = json.loads(gzip.decompress(given("sglang_bench.jsonl").read_bytes()))
    details = {"input_lens": 500, "output_lens": 3, "ttfts": 0.5, "itls": [0.1, 0.2], "errors": ""}
    (tmp_path / "f").write_text(json.dumps(summary | {x: [details[x]] * 64 for x in details}))
    (whole,) = (x for x in tailcause.diagnose(tmp_path / "f").profiles if x.name == "request")
    assert figures(whole) == pytest.approx((64, 800, 800))


@pytest.mark.parametrize(
    "content", [random.Random(0).randbytes(5000), b"PK\x03\x04start,end"], ids=["noise", "zip"]
)
def test_a_binary_file_is_called_binary(tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(InputError, match="is a binary file"):
        tailcause.diagnose(tmp_path / "f")


def test_a_cut_events_file_loses_only_its_last_step(tmp_path):
    (tmp_path / "f").write_bytes(gzip.decompress(given(EVENTS).read_bytes())[:-9])
    findings = tailcause.diagnose(tmp_path / "f")
    assert findings.spans == 98
    assert any("record 101 is cut off" in text for text in findings.unobserved)


def test_a_runs_folder_may_hold_other_files_and_its_steps_twice(tmp_path):
    for name in ("trainer_tqdm.log", EVENTS, "llmc_main.log"):
        (tmp_path / name).symlink_to(given(name))
    findings = json.loads(cli("diagnose", tmp_path, "--json").stdout)
    counts = {one["name"]: one["count"] for one in findings["profiles"]}
    assert counts == {"step in trainer_tqdm.log": 120, f"step in {EVENTS}": 99}
    assert any("not read" in text and "llmc_main.log" in text for text in findings["unobserved"])


def test_locusts_running_percentiles_are_not_taken_for_each_seconds(tmp_path):
    each_ms = np.array([300 if 5 <= n < 8 else 20 for n in range(30)])
    head = "Timestamp,Name,50%,Total Request Count,Total Median Response Time,"
    rows = (
        f"{TEN_S + n:.0f},Aggregated,20,{10 * n + 10},20,{each_ms[: n + 1].mean()}\n"
        for n in range(30)
    )
    (tmp_path / "f").write_text(f"{head}Total Average Response Time\n{''.join(rows)}")
    with pytest.raises(InputError, match="mean rose from 20 to 300 ms from 10:00:05 to 10:00:07"):
        tailcause.diagnose(tmp_path / "f", timezone="UTC")


def test_a_gpu_log_with_names_of_its_own(tmp_path):
    rows = "".join(f"{TEN_S + n},{n}\n" for n in range(41))
    (tmp_path / "f").write_text(f"Time,GPU_Usage\n{rows}")
    assert "0 to 40% busy (median 20%)" in tailcause.diagnose(tmp_path / "f").remarks[-1]
    (tmp_path / "f").write_text(f"Time,gpu_busy\n{rows}")
    with pytest.raises(InputError, match="--column gpu_util=NAME"):
        tailcause.diagnose(tmp_path / "f")
    assert (
        "41 samples"
        in tailcause.diagnose(tmp_path / "f", columns={"gpu_util": "gpu_busy"}).remarks[-1]
    )


def test_a_units_word_may_be_the_next_numbers_name(tmp_path):
    (tmp_path / "f").write_text("".join(f"fit F1: 0.93 seconds: 2.{n % 3}\n" for n in range(30)))
    with pytest.raises(InputError, match="add --column duration=seconds"):
        tailcause.diagnose(tmp_path / "f")
    assert (
        tailcause.diagnose(tmp_path / "f", columns={"duration": "seconds"}).profiles[0].p50_ms
        == 2100
    )


def test_jmeters_xml_has_its_labels_as_they_were_typed(tmp_path):
    sample = '<httpSample t="20" ts="{}000" s="true" lb="Home &amp; more"/>\n'
    rows = "".join(sample.format(int(TEN_S) + n) for n in range(20))
    (tmp_path / "f").write_text(f"<testResults>\n{rows}</testResults>\n")
    assert tailcause.diagnose(tmp_path / "f").profiles[0].name == "Home & more"
