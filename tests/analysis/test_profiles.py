"""Percentiles, the parts of a usual span, the tail, predictions, single spans and attention."""

import json
import sys
from datetime import datetime

import numpy as np
import pytest
from generated import GeneratedJob
from made_up import JOB, NEIGHBOUR, WORK, WORKER, Story, diagnosed, episode
from support import ROOT, cli

import tailcause
from tailcause import pipeline
from tailcause.analysis.node import Options
from tailcause.model.states import State
from tailcause.model.tables import GPU_CALLS, MS, SECOND, Activity, GpuFunction

WAIT = (State.RUNNABLE, 30, NEIGHBOUR)


def profile_of(story):
    (found,) = diagnosed(story.telemetry()).profiles
    return found


def by_part(profile):
    return {one.part: one for one in profile.typical}


def test_a_usual_span_is_split_and_replayed_with_no_incident():
    found = profile_of(Story().steps(500, WORK, (State.DISK, 20), (State.TIMER, 5)))
    assert (found.count, found.failed, found.source, found.rank) == (500, 0, "span", None)
    assert [(one.part, round(one.ms)) for one in found.typical] == [
        ("disk", 20),
        ("cpu", 10),
        ("sleep", 5),
    ]
    assert sum(one.ms for one in found.typical) == pytest.approx(found.p50_ms, rel=0.001)
    assert by_part(found)["disk"].p50_without_ms == pytest.approx(15, rel=0.02)
    assert by_part(found)["cpu"].p50_without_ms is None


def test_the_tail_has_its_incidents_cause_and_the_p99_without_it():
    found = profile_of(episode([WORK], [WORK, WAIT]))
    (cause,) = found.tail
    assert (cause.cause, cause.culprit.comm) == ("cpu_contention", "neighbour")
    assert cause.excess_ms == pytest.approx(31, abs=1)
    assert (found.p99_ms > 40, cause.p99_without_ms) == (True, pytest.approx(10.3, abs=0.1))


def test_without_one_cause_the_p99_falls_only_to_the_next():
    story = episode([WORK], [WORK, WAIT]).steps(200, WORK)
    found = profile_of(story.steps(60, WORK, (State.THROTTLED, 15)).steps(200, WORK))
    assert found.tail[0].p99_without_ms == pytest.approx(25.5, abs=0.5)


def test_stalls_too_small_for_an_incident_are_in_the_tail():
    story = Story()
    for _ in range(30):
        story.steps(45, (State.RUNNING, 40)).steps(1, (State.RUNNING, 40), (State.THROTTLED, 25))
    findings = diagnosed(story.telemetry())
    (cause,) = findings.profiles[0].tail
    assert (findings.incidents, cause.cause) == ((), "cpu_throttling")
    assert cause.p99_without_ms == pytest.approx(41.2, abs=0.3)


def test_larger_inputs_are_a_cause_of_the_tail():
    story = Story()
    for size in np.random.default_rng(0).integers(10, 100, 600).tolist():
        story.book(JOB, story.now_ns, end_ns := story.now_ns + size * MS, State.RUNNING)
        story.sink.add_span("step", story.now_ns, end_ns, size, pid=JOB, tid=JOB)
        story.now_ns = end_ns
    assert profile_of(story).tail[0].cause == "larger_input"


def test_a_few_more_bytes_do_not_explain_a_far_slower_request():
    story = Story()
    for size, ms in ([(120, 10)] * 19 + [(123, 100)]) * 30:
        story.book(JOB, story.now_ns, end_ns := story.now_ns + ms * MS, State.RUNNING)
        story.sink.add_span("step", story.now_ns, end_ns, size, pid=JOB, tid=JOB)
        story.now_ns = end_ns
    assert [one.cause for one in profile_of(story).tail] == ["application"]


def test_the_jobs_own_threads_would_still_need_the_cpu():
    story = Story()
    story.task(WORKER, "job", pid=JOB, is_target=True)
    story.steps(300, WORK, (State.RUNNABLE, 5, WORKER), (State.RUNNABLE, 15, NEIGHBOUR))
    part = by_part(profile_of(story))["cpu_contention"]
    assert (part.ms, part.p50_without_ms) == pytest.approx((20, 15), rel=0.03)


def test_no_gain_is_predicted_for_a_wait_behind_the_jobs_own_threads():
    story = Story()
    story.task(WORKER, "job", pid=JOB, is_target=True)
    part = by_part(profile_of(story.steps(300, WORK, (State.RUNNABLE, 5, WORKER))))[
        "cpu_contention"
    ]
    assert (part.ms, part.p50_without_ms) == (pytest.approx(5, rel=0.03), None)


@pytest.mark.parametrize(("order", "without_ms"), [("load run gpu", 104), ("run load gpu", None)])
def test_a_wait_for_data_is_gained_only_if_the_gpu_was_idle_meanwhile(order, without_ms):
    story = Story()
    for _ in range(100):
        start_ns = story.now_ns
        for what in order.split():
            times = story.now_ns, story.now_ns + {"load": 70, "run": 5, "gpu": 99}[what] * MS
            story.book(JOB, *times, State.DISK if what == "load" else State.RUNNING)
            if what == "load":
                story.sink.add_row("activities", *times, Activity.LOADING, 0, JOB, JOB, 0)
            if what == "gpu":
                call = {"start_ns": times[0], "end_ns": times[1], "tid": JOB}
                call["function"] = GpuFunction.STREAM_WAIT
                names = GPU_CALLS.names
                story.sink.add_row("gpu_calls", *(call.get(name, 0) for name in names))
            story.now_ns = times[1]
        story.sink.add_span("step", start_ns, story.now_ns, pid=JOB, tid=JOB)
    parts = by_part(profile_of(story))
    assert [(name, round(one.ms)) for name, one in parts.items()][:2] == [
        ("gpu", 99),
        ("input_pipeline", 70),
    ]
    assert parts["input_pipeline"].p50_without_ms == pytest.approx(without_ms)


def served(sleep_ms):
    story, free_ns = Story(), 0
    gaps_ns = np.random.default_rng(0).exponential(12 * MS, 900)
    for arrived_ns in (SECOND + np.cumsum(gaps_ns)).astype(int).tolist():
        taken_ns = max(arrived_ns, free_ns)
        story.now_ns = free_ns = taken_ns + (5 + sleep_ms) * MS
        story.book(JOB, taken_ns, taken_ns + 5 * MS, State.RUNNING)
        story.book(JOB, taken_ns + 5 * MS, free_ns, State.TIMER)
        columns = {"pid": JOB, "tid": JOB, "queue_ns": taken_ns - arrived_ns}
        story.sink.add_span("request", arrived_ns, free_ns, **columns)
    return profile_of(story)


def test_quicker_service_also_shortens_the_queue():
    slow = served(5)
    assert slow.p50_ms - 5 > 2 * served(0).p50_ms
    assert by_part(slow)["sleep"].p50_without_ms == pytest.approx(served(0).p50_ms, rel=0.05)


def test_each_rank_has_a_profile_and_none_a_prediction():
    found = pipeline.explain(list(GeneratedJob(6, 60).nodes())).findings.profiles
    assert sorted(one.rank for one in found) == list(range(6))
    assert found[0].typical[0].part == "cpu"
    assert {part.p50_without_ms for one in found for part in one.typical} == {None}


@pytest.fixture
def log(tmp_path):
    rows = [
        f"{1_800_000_000 + n},{900 if n == 70 else 10 + n % 5},req-{n},{500 if n < 3 else 200}"
        for n in range(200)
    ]
    (tmp_path / "api.csv").write_text("\n".join(["start,duration_ms,request_id,status", *rows]))
    return tmp_path / "api.csv"


def test_a_log_alone_has_percentiles_and_failures_but_no_parts(log):
    (found,) = tailcause.diagnose(latency=log).profiles
    assert (found.source, found.count, found.failed, found.typical) == ("log", 200, 3, ())
    assert (found.p50_ms, found.max_ms) == (12, 900)
    assert [(one.cause, one.p99_without_ms) for one in found.tail] == [("unknown", None)]


@pytest.mark.parametrize(
    "asked",
    [
        {"slowest": 1},
        {"id": "req-70"},
        {"at": 1_800_000_070.5},
        {"at": "+70.5"},
        {"at": "2027-01-15T08:01:10Z"},
        {"at": datetime.fromtimestamp(1_800_000_070).strftime("%H:%M:%S.4")},
    ],
)
def test_one_span_by_rank_id_or_time(log, asked):
    (span,) = tailcause.diagnose(latency=log, **asked).slowest
    assert (span.id, span.start, round(span.normal_ms)) == ("req-70", 1_800_000_070, 12)


def test_ids_tell_apart_requests_that_end_in_the_same_second(tmp_path):
    rows = [f"{1_800_000_000 + n // 5},{900 if n == 72 else 10 + n % 5},r{n}" for n in range(200)]
    (tmp_path / "a.csv").write_text("\n".join(["end,duration_ms,id", *rows]))
    for id, ms in (("r72", 900), ("r73", 13)):
        (span,) = tailcause.diagnose(latency=tmp_path / "a.csv", id=id).slowest
        assert (span.id, round(1000 * (span.end - span.start))) == (id, ms)


def test_a_span_that_was_not_slow_has_no_causes(log):
    assert tailcause.diagnose(latency=log, id="req-5").slowest[0].causes == ()


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--id", "nope"], "200 ids, such as 'req-0'"),
        (["--at", "+5000"], "No span was in progress"),
        (["--at", "teatime"], "give a time such as"),
    ],
)
def test_what_matches_nothing_says_what_is_covered(log, flags, told):
    done = cli("diagnose", "--latency", log, *flags)
    assert (done.returncode, told in done.stderr) == (2, True), done.stderr
    assert "The log covers 2027-01-1" in done.stderr


@pytest.mark.parametrize(
    ("steps", "min_loss_ms", "told", "hidden"),
    [(2, None, 0, 0), (2, 0, 1, 0), (4, None, 1, 0), (4, 200, 0, 1), (10, 200, 1, 0)],
)
def test_the_least_loss_can_be_set_either_way(steps, min_loss_ms, told, hidden):
    story = Story().steps(300, WORK).steps(steps, WORK, (State.RUNNING, 30)).steps(100, WORK)
    found = pipeline.explain([story.telemetry()], Options(min_loss_ms=min_loss_ms)).findings
    assert (len(found.incidents), found.small_incidents) == (told, hidden)
    assert found.profiles[0].tail[0].excess_ms > 10


@pytest.mark.live
def test_a_job_gives_ids_and_failures(tmp_path):
    code = """
import time, tailcause
for n in range(60):
    try:
        with tailcause.span("call", id=f"{n}-" + "é" * 20):
            time.sleep(0.2 if n == 40 else 0.004)
            if n % 10 == 5: raise ValueError
    except ValueError: pass
"""
    cli("run", "--no-ebpf", "-o", tmp_path / "r", "--", sys.executable, "-c", code)
    found = json.loads(cli("diagnose", tmp_path / "r", "--json", "--id", "40-" + "é" * 20).stdout)
    assert [(one["count"], one["failed"]) for one in found["profiles"]] == [(60, 6)]
    (span,) = found["slowest"]
    assert span["end"] - span["start"] >= 0.2
    assert span["causes"][0]["site"]["stack"] == ["<module> (<string>:6)"]


@pytest.mark.slow
@pytest.mark.live
@pytest.mark.parametrize(("workers", "flags"), [(1, ["--no-ebpf"]), (0, [])])
def test_an_input_bound_job_says_so_first_with_its_datasets_line(tmp_path, workers, flags):
    (tmp_path / "train.py").write_text(f"""import torch
class Images(torch.utils.data.Dataset):
    def __len__(self): return 130
    def __getitem__(self, index):
        sum(n * n for n in range(600_000))
        return torch.ones(8)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(Images(), num_workers={workers}):
    model(batch).sum().backward()
    optimizer.step()
""")
    cli("run", *flags, "-o", tmp_path / "r", "--", sys.executable, tmp_path / "train.py")
    lines = cli("diagnose", tmp_path / "r").stdout.splitlines()
    budget = lines[: lines.index("")]
    assert budget[0].startswith("The job ran"), lines
    assert any(line.startswith("train_step is input-bound") for line in budget), lines
    assert any("waiting for data" in line and "(train.py:5)" in line for line in budget), lines


def test_the_terminal_fits_one_screen():
    recording = ROOT / "tests/sessions/loop/ebpf.rec"
    brief, whole = (cli("diagnose", recording, *flags).stdout for flags in ([], ["--all"]))
    assert len(brief.splitlines()) <= 40 < len(whole.splitlines())
    assert "the slowest 1%" in brief
