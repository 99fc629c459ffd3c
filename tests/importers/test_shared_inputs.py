"""The made-up files that are kept beside the checkout, against the results that they were given."""

from datetime import datetime, timezone

import pytest
from support import ROOT

import tailcause
from tailcause import InputError

TEN_S = datetime(2026, 3, 2, 10, tzinfo=timezone.utc).timestamp()
# Spans, failed, median and worst ms; then the worst incident's slow spans, start and end.
RESULTS = {
    "traefik_access.jsonl": (37, 0, 4.2, 28.2, 8, 2.3, 3.1),
    "envoy_access.jsonl": (44, 3, 49, 322, 8, 12.8, 16.9),
    "zipkin_spans.json": (32, 0, 42.2, 271.3, 6, 7.5, 10.1),
    "jmeter_slow_body.jtl": (100, 0, 403, 2730, 15, 27.4, 36.8),
    "jmeter_errors.jtl": (100, 40, 403, 420, 0, 14.8, 34.5),
    "k6.csv.gz": (60, 3, 121.6, 816.7, 10, 17.0, 22.3),
    "k6.json.gz": (60, 3, 119.7, 817.2, 10, 12.2, 17.5),
    "llmperf_individual_responses.json": (38, 14, 2460, 7150, 4, None, None),
    "aiperf_profile_export.jsonl": (20, 3, 626.7, 2410, 4, 12.5, 17.7),
    "guidellm_benchmarks.json.gz": (40, 3, 926.8, 3240, 7, 22.1, 30.7),
    "vllm_bench_stall.json": (32, 0, 1030, 2300, 4, 5.5, 6.1),
    "vllm_bench_timeouts.json": (48, 12, 847.2, 858.4, 0, 26.3, 37.1),
    "megatron_interval_10.log": (420, 0, 853.5, 1390, 60, 204.0, 286.5),
    "megatron_restart.log": (42, 0, 2100, 6230, 6, 37.8, 74.9),
    "nanogpt.log": (100, 0, 182.3, 21340, 12, None, None),
    "torchtitan.log": (500, 0, 1200, 9340, 70, 368.3, 512.1),
    "envoy_access.log": (80, 4, 66, 440, 12, 18.2, 23.2),
    "nginx_ingress.log": (66, 3, 85, 670, 10, 17.6, 23.1),
    "zipkin_traces.json": (32, 0, 42.9, 270.2, 6, 9.4, 12.1),
    "jaeger_traces.json": (20, 0, 43.1, 267.9, 4, 6.4, 8.2),
    "otlp_traces.jsonl": (28, 2, 42.2, 267.7, 6, 7.8, 10.4),
    "cells_with_units.csv": (80, 0, 201, 1560, 10, 87.3, 107.2),
    "comment_first.jsonl": (80, 0, 152.6, 502.7, 12, 6.3, 12.1),
    "gpu_steps.csv": (176, 0, 300.4, 568.4, 18, 10.1, 20.1),
}
SAID = {
    "llmperf_individual_responses.json": ["(first token)", "rows 31 to 34", "14 of 14 requests"],
    "aiperf_profile_export.jsonl": ["(first token)"],
    "guidellm_benchmarks.json.gz": ["(first token)", "2 failed, 1 cut short"],
    "vllm_bench_stall.json": ["(between tokens) 626 25"],
    "megatron_interval_10.log": ["steps 1241 to 1300"],
    "megatron_restart.log": ["steps 1019 to 1024", "for 185 s, and restarted from step 1011"],
    "nanogpt.log": ["steps 600 to 710", "250, 500, 750 include an evaluation"],
    "torchtitan.log": ["steps 301 to 370", "step 2070 1200"],
}


def shared(name):
    if not (path := ROOT.parent / "shared/inputs" / name).exists():
        pytest.skip("the shared inputs are not beside this checkout")
    return path


@pytest.mark.parametrize("name", RESULTS)
def test_latency_logs(name):
    count, failed, p50_ms, max_ms, slow, start_s, end_s = RESULTS[name]
    findings = tailcause.diagnose(shared(name), timezone="UTC")
    (profile,) = (one for one in findings.profiles if not one.name.endswith(")"))
    assert (findings.spans, profile.count, profile.failed) == (count, count, failed)
    assert (profile.p50_ms, profile.max_ms) == pytest.approx((p50_ms, max_ms), rel=0.003)
    incident = max(findings.incidents, key=lambda one: one.slow_spans)
    assert incident.slow_spans == slow
    assert len(findings.incidents) == 1 + (failed == 14)
    if start_s is not None:
        origin_s = 0 if name.startswith("vllm") else TEN_S
        assert incident.start - origin_s == pytest.approx(
            start_s, abs=0.5 if name == "k6.csv.gz" else 0.11
        )
        # A wait for the first token ends before its request does.
        rest_s = (p50_ms - incident.normal_ms) / 1000 * incident.name.endswith("(first token)")
        assert incident.end + rest_s - origin_s == pytest.approx(end_s, abs=0.25)
    told = [
        f"{one.name} {one.worst_ms:.0f} {one.normal_ms:.0f} {one.causes[0].evidence}"
        for one in findings.incidents
    ]
    assert [x for x in SAID.get(name, ()) if x not in " ".join([*told, *findings.remarks])] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trainer_state.json", "no step times.*totals.*tailcause run"),
        ("prometheus_query_range.json", "samples of a metric.*record --scrape"),
    ],
)
def test_files_with_no_spans(name, message):
    with pytest.raises(InputError, match=message):
        tailcause.diagnose(latency=shared(name))


@pytest.mark.parametrize(
    "name", ["gpu_late_header.dmon", "gpu_two_merged.csv", "gpu_own_names.csv", "gpu_no_header.csv"]
)
def test_gpu_logs(tmp_path, name):
    gpu, log = shared(name), shared("gpu_steps.csv")
    if name == "gpu_no_header.csv":
        with pytest.raises(InputError, match="has no header") as refusal:
            tailcause.diagnose(latency=log, gpu=gpu)
        (tmp_path / name).write_text(f"{str(refusal.value).split()[-1]}\n{gpu.read_text()}")
        gpu = tmp_path / name
    findings = tailcause.diagnose(log, gpu, timezone="UTC")
    cause, (first, second) = findings.incidents[0].causes[0], findings.remarks[-2:]
    assert (cause.cause, cause.gpu_uuid) == ("gpu_throttling", "GPU 1")
    reasons = "reasons not logged" if "merged" in name else "for heat in 17%"
    assert "60 samples" in first
    assert [
        x for x in ("60 samples", "735 to 1410 MHz", "to 91 C", reasons) if x not in second
    ] == []
