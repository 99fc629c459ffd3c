"""Advice quotes the job's own limits, and names a change."""

from inspect import getsource

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, WORK, Story, diagnosed

import tailcause
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.compare import lifetimes
from tailcause.model.causes import CAUSES
from tailcause.model.notes import Exit, Rank, Settings
from tailcause.model.signals import Signal
from tailcause.model.sites import Place
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, SpanSource
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, JobId, Part
from tailcause.report import sites
from tailcause.report.phrases import PHRASES, say


def own_work(*facts, place=None):
    return Part("application", 1, EvidenceKind(Basis.MEASURED), facts, place=place)


def test_no_advice_is_only_to_look_or_to_profile():
    texts = [getsource(one) if callable(one) else one for one in PHRASES.values()]
    texts += [entry.advice for entry in CAUSES.values()]
    texts += [text for entry in CAUSES.values() for _, text in entry.site_advice]
    assert [x for x in texts if "look at" in x or "profile the" in x or "doctor" in x] == []


def test_a_function_with_no_name_is_told_by_its_library():
    part = own_work(place=Place(state="cpu", library="libz.so.1"))
    assert sites.advice(part) == "do less in code in libz.so.1, or run it less often"
    assert "?" not in say(Fact("try_other_process", frame=part.place.frame))


def test_with_no_line_the_phase_is_named():
    part = own_work(Fact("host_phase", phase="optimizer"))
    assert sites.advice(part) == "do less in the step's optimizer phase"


def test_a_log_is_not_sent_to_the_doctor(tmp_path):
    rows = [f"{1_800_000_000 + n},{900 if n == 70 else 10 + n % 5}" for n in range(200)]
    (tmp_path / "api.csv").write_text("\n".join(["start,duration_ms", *rows]))
    (incident,) = tailcause.diagnose(latency=tmp_path / "api.csv").incidents
    assert "`tailcause run`" in incident.causes[0].advice


def test_cpus_are_listed_as_taskset_takes_them():
    (incident,) = diagnosed(
        Story().steps(300, WORK).steps(60, WORK, (State.RUNNABLE, 20, NEIGHBOUR)).telemetry()
    ).incidents
    assert incident.causes[0].culprit.comm in incident.causes[0].advice
    assert "CPU 0-2,5,7-8 " in say(Fact("try_moving_all", who="it", cpus=[7, 0, 1, 2, 5, 8]))


def test_a_queue_behind_a_quota_is_the_quotas():
    """The server is stopped between requests, so none is seen to be throttled."""
    story, free_ns, period_ns = Story(), 0, 100 * MS
    for arrived_ns in SECOND + np.cumsum(np.random.default_rng(0).exponential(12 * MS, 600)):
        taken_ns = max(arrived_ns := int(arrived_ns), free_ns)
        if (stopped_ns := taken_ns % period_ns - 55 * MS) > 0:
            start_ns, taken_ns = taken_ns - stopped_ns, taken_ns + 45 * MS - stopped_ns
            story.book(JOB, max(start_ns, free_ns), taken_ns, State.THROTTLED)
        story.book(JOB, taken_ns, free_ns := taken_ns + 2 * MS, State.RUNNING)
        columns = {"pid": JOB, "tid": JOB, "queue_ns": taken_ns - arrived_ns}
        story.sink.add_span("GET /", arrived_ns, free_ns, **columns, source=SpanSource.REQUEST_HOOK)
    for t_ns in range(SECOND, free_ns + SECOND, period_ns):
        story.sink.gauge(Signal.THROTTLED, t_ns, 0.45, "/shop")
        story.sink.gauge(Signal.CPU_QUOTA, t_ns, 0.2, "/shop")
    story.now_ns = free_ns
    cause = diagnosed(story.telemetry()).profiles[0].tail[0]
    assert cause.cause == "cpu_throttling"
    assert cause.advice == "raise the CPU limit of /shop from 0.2 to 1 core"
    assert cause.p99_without_ms < 8


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_requests": "50", "preload_app": "True"}, "max_requests=0, not 50, so"),
        ({"max_requests": "50", "preload_app": "False"}, "not 50; if workers must"),
        ({"max_requests": "0"}, "each was replaced after 50 requests"),
    ],
)
def test_the_limit_on_a_workers_requests_is_quoted(settings, words):
    story = Story()
    for pid in range(300, 304):
        story.task(pid, "worker", is_target=True)
        story.sink.note(Settings(story.now_ns, pid, "gunicorn", settings))
        for _ in range(50):
            start_ns, story.now_ns = story.now_ns, story.now_ns + 10 * MS
            story.sink.add_span(
                "GET /", start_ns, story.now_ns, pid=pid, tid=pid, source=SpanSource.REQUEST_HOOK
            )
        story.sink.note(Exit(story.now_ns, pid, 0))
    assert words in say(lifetimes.advice(Job(story.telemetry(), JobId())))


def test_no_one_is_told_to_stop_another_rank():
    story = Story()
    for rank, pid in enumerate((JOB, NEIGHBOUR)):
        story.sink.note(Rank(pid, rank, 2))
    story.steps(300, WORK, (State.RUNNABLE, 20, NEIGHBOUR))
    (profile,) = diagnosed(story.telemetry()).profiles
    assert profile.typical[0].advice.startswith("the ranks share CPUs")
