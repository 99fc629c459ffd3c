"""The logs of other people's tools."""

import codecs
import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import cli
from tool_logs import JMETER, REQUESTS, STEPS, T0, Row, story

import tailcause
from tailcause import InputError
from tailcause.importers import json_text, latency, raw
from tailcause.importers.values import Hints

UNDATED = ("llmperf", "vllm", "vllm with no starts", "hey")


@pytest.fixture
def save(tmp_path):
    def write(content, name="log"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def whole(findings):
    return max(findings.profiles, key=lambda one: one.count)


@pytest.mark.parametrize("kind", REQUESTS)
def test_each_layout_of_requests_tells_the_same_story(save, kind):
    findings = tailcause.diagnose(latency=save(REQUESTS[kind](story())), timezone="UTC")
    profile, (slow, failed) = whole(findings), findings.incidents
    assert (findings.spans, profile.count, profile.failed) == (60, 60, 7)
    assert (profile.p50_ms, profile.max_ms) == pytest.approx((100, 600), abs=0.01)
    assert (slow.slow_spans, failed.failed_spans, failed.method) == (8, 7, "failures")
    assert "60 rows, 7 failed" in findings.remarks[0]
    if kind not in UNDATED:
        assert (slow.start - T0, failed.start - T0) == pytest.approx((20.25, 40.25), abs=0.5)
    elif kind not in ("vllm", "hey"):
        assert slow.causes[0].evidence[-1] == "rows 21 to 28 in log"
        assert failed.causes[0].evidence[-1] == "rows 41 to 47 in log"


@pytest.mark.parametrize("kind", STEPS)
def test_each_layout_of_steps_tells_the_same_story(save, kind):
    findings = tailcause.diagnose(latency=save(STEPS[kind](story(failed=()))), timezone="UTC")
    each = 1 if kind in ("nanogpt", "build-nanogpt") else 10
    (profile,), (slow,) = findings.profiles, findings.incidents
    assert (findings.spans, profile.count, slow.slow_spans) == (60 * each, 60 * each, 8 * each)
    assert (profile.p50_ms, slow.normal_ms, slow.worst_ms) == pytest.approx((100, 100, 600), abs=1)
    assert slow.causes[0].evidence[-1] == f"steps {211 - each} to 280 in log"


SAVED = {
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip with no end": lambda text: gzip.compress(text.encode())[:-8],
    "blank lines": lambda text: "\n" + text.replace("}\n", "}\n\n") + "\n\n",
}


@pytest.mark.parametrize("kind", [*REQUESTS, *STEPS])
@settings(max_examples=4, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(st.tuples(st.integers(81, 900), st.booleans()), min_size=30, max_size=60),
    form=st.sampled_from(list(SAVED)),
    block_chars=st.sampled_from([700, 1500, raw.BLOCK_CHARS]),
)
def test_any_rows_come_back_however_the_file_is_saved_and_split(
    save, monkeypatch, kind, rows, form, block_chars
):
    rows = [
        Row(n, T0 + n, ms, fails and n > 3 and kind in REQUESTS)
        for n, (ms, fails) in enumerate(rows)
    ]
    monkeypatch.setattr(raw, "BLOCK_CHARS", block_chars)
    monkeypatch.setattr(json_text, "_BATCH_CHARS", block_chars // 2)
    log = latency.read(save(SAVED[form]((REQUESTS | STEPS)[kind](rows))), Hints(timezone="UTC"))
    spans = log.during(np.zeros(0, [("t_ns", "i8"), ("wall_ns", "i8")]))
    good = spans[spans["failed"] == 0]
    took_ms = (good["end_ns"] - good["start_ns"]) / 1e6 / (good["size"] if kind in STEPS else 1)
    assert len(spans) == len(rows)
    assert took_ms.tolist() == pytest.approx([r.ms for r in rows if not r.has_failed], abs=0.11)


@pytest.mark.parametrize(
    ("failed", "runs"),
    [
        (range(0, 2000, 97), []),
        (np.flatnonzero(np.random.default_rng(1).random(2000) < 0.05).tolist(), []),
        (range(500, 800, 4), [75]),
        (range(2000), [2000]),
    ],
)
def test_only_a_run_of_failures_is_an_incident(save, failed, runs):
    findings = tailcause.diagnose(latency=save(REQUESTS["csv"](story(2000, (), set(failed)))))
    assert [one.failed_spans for one in findings.incidents] == runs
    assert whole(findings).failed == len(failed)


def test_failures_and_the_summary_are_shown(save, tmp_path):
    log = save(REQUESTS["envoy"](story()))
    result = cli("diagnose", "--latency", log, "--html", tmp_path / "r.html")
    assert "7 failed, until" in result.stdout
    assert "Read log as Envoy's access log" in result.stdout
    assert "7 requests in a row failed" in (tmp_path / "r.html").read_text()
    (span,) = tailcause.diagnose(latency=log, id=f"454608a5-737b-4ed7-9182-{41:012}").slowest
    assert span.name == "GET /a (failed)"
    assert len(tailcause.compare(log, log).remarks) == 2


@pytest.mark.parametrize("has_gaps", [True, False])
def test_the_lengths_of_answers_hide_no_stall(save, has_gaps):
    lengths = np.random.default_rng(0).integers(20, 2000 if has_gaps else 100, 40).tolist()
    gaps = [[0.025] * (n - 1) for n in lengths]
    for own in gaps[20:23]:
        own[7] = 0.9
    result = {"ttfts": [0.1] * 40, "itls": gaps, "output_lens": lengths}
    rows = [
        {"ttft_s": 0.1, "end_to_end_latency_s": 0.1 + sum(own), "number_output_tokens": n}
        for own, n in zip(gaps, lengths, strict=True)
    ]
    incidents = tailcause.diagnose(latency=save(json.dumps(result if has_gaps else rows))).incidents
    assert {one.name for one in incidents} == {"request (between tokens)"}
    assert sum(one.slow_spans for one in incidents) == 3
    assert sum(one.excess_ms for one in incidents) == pytest.approx(3 * 875, rel=0.01)


def test_a_restart_keeps_both_tries_and_shows_the_gap(save):
    text = STEPS["megatron"](story(30, failed=()))
    again = "".join(text.splitlines(keepends=True)[10:20]).replace(" 08:00:", " 08:10:")
    findings = tailcause.diagnose(latency=save(text + again))
    assert (findings.spans, findings.incidents[0].slow_spans) == (400, 80)
    assert (
        "After step 300 the job stopped for 540 s, and restarted from step 101"
        in findings.remarks[1]
    )


@pytest.mark.parametrize(
    "before",
    ["{'lr': 0.1}\n", "import x\ndef f(a, start, end, b):\n", "loading 5 MiB, x\n" * 20_000],
    ids=["settings", "code", "a long start"],
)
def test_what_a_job_prints_before_its_steps_makes_no_difference(save, before):
    text = before + STEPS["megatron"](story(failed=()))
    assert tailcause.diagnose(latency=save(text)).spans == 600


@pytest.mark.parametrize("kind", ["envoy", "envoy json"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda line: json.dumps({"log": f"{line}\n", "time": "2027-01-15T08:00:00Z"}),
        lambda line: f"2027-01-15T08:00:00.1Z stdout F {line}",
    ],
    ids=["docker", "kubernetes"],
)
def test_a_containers_log(save, kind, wrap):
    text = "".join(f"{wrap(line)}\n" for line in REQUESTS[kind](story()).splitlines())
    profile = whole(tailcause.diagnose(latency=save(text)))
    assert (profile.count, profile.failed, profile.max_ms) == (60, 7, 600)


def test_a_rare_spelling_of_a_name_is_the_same_name(save):
    text = table(
        "start,duration_ms,name", lambda r: f"{r.start_s},{r.ms},{'step' if r.n else 'Step'}"
    )
    assert latency.read(save(text), Hints()).names == ["step"]


def test_a_samples_parts_count_once(save):
    labels = ["page", "page-0", "page-1", "page-1-0", "item", "item-1"]
    rows = [f"{T0 + n}000,5,{labels[n % 6]},200,OK,t,text,true" for n in range(60)]
    findings = tailcause.diagnose(latency=save("\n".join([JMETER, *rows, ""])))
    assert {one.name for one in findings.profiles} == {"page", "item", "item-1"}
    assert "sub-samples (30)" in findings.remarks[0]


@pytest.mark.parametrize(("has_samples", "name"), [(True, "get"), (False, "visit")])
def test_a_transaction_counts_only_in_place_of_its_samples(save, has_samples, name):
    total = '{},{},visit,200,"Number of samples in transaction : {}, failing : 0",t,,true'
    rows = [total.format(f"{T0}000", 0, 0)]
    for n in range(20):
        rows += [f"{T0 + n}000,5,get,200,OK,t,text,true"] * has_samples
        rows.append(total.format(f"{T0 + n}000", 5, 1))
    log = latency.read(save("\n".join([JMETER, *rows, ""])), Hints())
    assert (log.names, len(log.spans)) == ([name], 20)


def test_a_tools_short_log_still_has_its_figures(save):
    findings = tailcause.diagnose(latency=save(REQUESTS["jaeger"](story(1))))
    assert (findings.spans, whole(findings).max_ms) == (1, 99)
    assert any("too few to analyse" in text for text in findings.unobserved)


def test_a_field_that_first_comes_late_is_read(save, monkeypatch):
    monkeypatch.setattr(raw, "BLOCK_CHARS", 1 << 17)
    text = REQUESTS["json lines"](story(20_000, (), range(15_000, 15_010)))
    assert latency.read(save(text), Hints()).spans["failed"].sum() == 10


NESTED = [{"req": {"began": r.start_s, "took": r.ms}, "n": r.n} for r in story(failed=())]
NAMED = {"columns": {"start": "req.began", "duration": "req.took"}}


def table(head, row):
    return "\n".join([head, *map(row, story(failed=())), ""])


@pytest.mark.parametrize(
    ("content", "given", "message", "advised"),
    [
        (table("start,duration", lambda r: f"{r.start_s},{r.ms}"), {}, "--unit", {"unit": "ms"}),
        (table("ts,duration", lambda r: f"{r.end_s},{r.ms}.001"), {}, "--unit", {"unit": "ms"}),
        (table("time,latency", lambda r: f"{r.end_s},{r.ms}000"), {}, "--unit", {"unit": "us"}),
        (
            table("start,latency_ms", lambda r: f"{r.n},{r.ms}"),
            {},
            "--start-time",
            {"start_time": str(T0)},
        ),
        (
            table("start,latency_ms", lambda r: f"1.8E+12,{r.ms}"),
            {},
            "--column start=",
            {"columns": {"start": ""}},
        ),
        (json.dumps(NESTED), {"unit": "ms"}, "has req, n, req_began.*--column", NAMED),
        (json.dumps({"run": 1, "rows": NESTED}), NAMED, "req_took has no unit", {"unit": "ms"}),
        (json.dumps(NESTED), {"unit": "ms", "columns": {"lag": "n"}}, "does not know 'lag'", NAMED),
    ],
    ids=range(8),
)
def test_following_a_refusals_advice_gives_the_right_result(save, content, given, message, advised):
    with pytest.raises(InputError, match=message):
        tailcause.diagnose(latency=save(content), **given)
    findings = tailcause.diagnose(latency=save(content), **given | advised)
    assert (findings.incidents[0].slow_spans, round(whole(findings).max_ms)) == (8, 600)


def test_the_advice_for_an_access_log_with_no_times_works(save):
    lines = [x.partition(" urt=")[0] for x in REQUESTS["nginx with names"](story()).splitlines()]
    with pytest.raises(InputError, match=r"add rt=\$request_time"):
        tailcause.diagnose(latency=save("\n".join(lines)))
    timed = "".join(f"{line} rt=0.250\n" for line in lines)
    assert whole(tailcause.diagnose(latency=save(timed))).p50_ms == 250


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"log_history": [{"step": 1, "eval_runtime": 3.1}]}, "no step times.*tailcause run"),
        ({"data": {"resultType": "matrix", "result": []}}, "no requests.*record --scrape"),
        ({"results_ttft_s_mean": 1}, "individual_responses"),
        ({"root_group": {}, "metrics": {}}, "--out csv"),
        ({"request_latency": {"unit": "ms", "avg": 3}}, "profile_export.jsonl"),
    ],
)
def test_a_file_with_no_spans_is_named_for_what_it_is(save, content, message):
    with pytest.raises(InputError, match=message):
        tailcause.diagnose(latency=save(json.dumps(content)))


def test_nested_parquet_in_several_groups(tmp_path):
    pq.write_table(pa.Table.from_pylist(NESTED), tmp_path / "p", row_group_size=25)
    findings = tailcause.diagnose(latency=tmp_path / "p", unit="ms", **NAMED)
    assert (findings.spans, findings.incidents[0].slow_spans) == (60, 8)


def gpu_rows(row):
    """GPU 1 is throttled while the story's slow requests run."""
    samples = ((n, gpu, gpu and 20 < n < 29) for n in range(60) for gpu in (0, 1))
    return [row(n, gpu, 700 if is_hit else 1400, int(is_hit)) for n, gpu, is_hit in samples]


SMI = gpu_rows(lambda n, gpu, mhz, hit: f"2027/01/15 08:00:{n:02}.100, {gpu}, {mhz} MHz, 0x{hit}0")
SMI = [row.replace("0x10", "0x20") for row in SMI]
DMON = gpu_rows(lambda n, gpu, mhz, hit: f" 20270115 08:00:{n:02} {gpu} {mhz:5} {hit}")
OWN = gpu_rows(lambda n, gpu, mhz, hit: f"{T0 + n},{gpu},{mhz}")


def blamed(save, lines, **more):
    log, gpu = save(REQUESTS["csv"](story(failed=()))), save("\n".join([*lines, ""]), "gpu")
    findings = tailcause.diagnose(latency=log, gpu=gpu, timezone="UTC", **more)
    assert "120 rows" in findings.remarks[1]
    return findings.incidents[0].causes[0].cause, findings.incidents[0].causes[0].gpu_uuid


@pytest.mark.parametrize(
    "lines",
    [
        [*DMON[:70], "#Date Time gpu pclk tviol", "#YYYYMMDD HH:MM:SS Idx MHz bool", *DMON[70:]],
        [*SMI[:70], "timestamp, index, clocks.sm [MHz], clocks_event_reasons.active", *SMI[70:]],
        ["ts,gpu_index,sm_mhz", *OWN],
    ],
    ids=["dmon", "csv", "own names"],
)
def test_late_and_home_made_gpu_headings(save, lines):
    assert blamed(save, lines) == ("gpu_throttling", "GPU 1")


def test_following_the_advice_for_a_gpu_log_gives_the_right_result(save):
    with pytest.raises(InputError, match="has no header") as refusal:
        blamed(save, SMI)
    assert blamed(save, [str(refusal.value).split()[-1], *SMI]) == ("gpu_throttling", "GPU 1")
    columns = {"gpu_time": "at", "gpu_index": "card", "gpu_clock": "sm"}
    with pytest.raises(InputError, match=re.escape("sm is '1400', which no GPU reports in %")):
        blamed(save, ["at,card,sm", *OWN])
    assert blamed(save, ["at,card,sm", *OWN], columns=columns) == ("gpu_throttling", "GPU 1")
    with pytest.raises(InputError, match="no column 'mhz' for gpu_clock"):
        blamed(save, ["ts,gpu,sm_clock,power", *OWN], columns={"gpu_clock": "mhz"})
