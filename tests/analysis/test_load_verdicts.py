"""Verdicts that rest on what hooks and sockets saw: sizes, loaders, compilers and other sources."""

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, WORK, WORKER, Story, diagnosed, facts

from tailcause import InputError, pipeline
from tailcause.agent.live import Live
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.node import Options
from tailcause.analysis.queries.singles import Wanted
from tailcause.model.coverage import Topic
from tailcause.model.notes import Uses
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, Activity, Call, SpanSource
from tailcause.model.verdicts import Basis, JobId


class Served(Story):
    """One thread that serves requests in turn, at 10 us a byte. They come every 20 ms."""

    def __init__(self):
        super().__init__()
        self.due_ns = self.now_ns

    def requests(
        self,
        count,
        size=None,
        name="POST /a",
        more=(),
        source=SpanSource.REQUEST_HOOK,
        reply_bytes=1,
    ):
        for _ in range(count):
            self.due_ns += 20 * MS
            if self.due_ns > self.now_ns:
                self.book(JOB, self.now_ns, self.due_ns, State.NETWORK)
            taken_ns = self.now_ns = max(self.now_ns, self.due_ns)
            own = size or self._noise.uniform(300, 700)
            for state, ms, *who in ((State.RUNNING, own / 100), *more):
                self.book(JOB, self.now_ns, self.now_ns + int(ms * MS), state, *who)
                self.now_ns += int(ms * MS)
            columns = {"pid": JOB, "tid": JOB, "queue_ns": taken_ns - self.due_ns, "source": source}
            columns["reply_bytes"] = reply_bytes
            self.sink.add_span(name, self.due_ns, self.now_ns, own, **columns)
        return self


def slowdowns(story):
    return pipeline.explain([story.telemetry()]).result.slowdowns


def test_a_huge_request_is_named_with_those_that_it_delayed():
    part = Served().requests(400).requests(1, 50_000).requests(200).first_part()
    assert part.cause == "larger_input"
    found = facts(part)
    assert (found["big_bytes"]["name"], found["big_bytes"]["size"]) == ("POST /a", 50_001)
    assert found["big_bytes"]["usual"] == pytest.approx(500, rel=0.1)
    assert found["delayed"]["count"] == pytest.approx(495 / 15, abs=3)  # as the queue drains
    assert part.advice.key == "try_apart"


def test_a_huge_request_to_one_route_explains_the_wait_at_another():
    story = Served()
    for _ in range(200):
        story.requests(1, name="GET /b").requests(1)
    story.requests(1, 50_000).requests(200, name="GET /b")
    (other,) = (one for one in slowdowns(story) if one.name == "GET /b")
    assert other.parts[0].cause == "larger_input"
    assert facts(other.parts[0])["big_bytes"]["name"] == "POST /a"


def test_a_big_request_does_not_take_the_blame_for_a_hog():
    held = [(State.RUNNABLE, 40, NEIGHBOUR)]
    story = Served().requests(400).requests(20, more=held).requests(1, 3000, more=held)
    part = story.requests(20, more=held).requests(400).first_part()
    assert (part.cause, part.culprit.pid) == ("cpu_contention", NEIGHBOUR)


def test_an_error_page_does_not_explain_the_timeout_before_it():
    story = (
        Served().requests(400, 120).requests(1, 120, more=[(State.TIMER, 500)], reply_bytes=3300)
    )
    assert story.requests(200, 120).first_part().cause == "application"


def test_marks_around_a_small_part_hide_no_step_and_a_stall_in_them_is_told_once():
    story = Story()
    for count, ms in ((400, 2), (1, 500), (200, 2)):
        for _ in range(count):
            start_ns = story.now_ns
            hooked_steps(story, 1, None, (State.TIMER, ms))
            story.sink.add_span("log", start_ns, start_ns + ms * MS, pid=JOB, tid=JOB)
    assert story.incident().name == "train_step"


def sized_steps(story, count, ms, size):
    for _ in range(count):
        start_ns = story.now_ns
        story.now_ns += int(ms * MS * story._noise.uniform(0.97, 1.03))
        story.book(JOB, start_ns, story.now_ns, State.RUNNING)
        own = size() if callable(size) else size
        story.sink.add_span("step", start_ns, story.now_ns, own, pid=JOB, tid=JOB)
    return story


def test_a_stretch_of_larger_batches_is_larger_input():
    story = sized_steps(sized_steps(Story(), 400, 10, 32), 60, 30, 96)
    incident = sized_steps(story, 200, 10, 32).incident()
    assert incident.causes[0].cause == "larger_input"
    assert incident.causes[0].excess_ms == pytest.approx(60 * 20, rel=0.05)


def test_size_is_no_excuse_where_it_never_cost_any_time():
    story = Story()
    sized_steps(story, 2000, 10, lambda: story._noise.uniform(50, 150))
    assert sized_steps(sized_steps(story, 1, 900, 5000), 200, 10, 100).first_part().cause == (
        "application"
    )


def test_a_log_alone_names_a_huge_request(tmp_path):
    from support import diagnosis

    tokens = np.random.default_rng(0).integers(50, 150, 300)
    tokens[200] = 20_000
    rows = "".join(
        f"{1.8e9 + 10 * n},{1.8e9 + 10 * n + t / 1e4},{t}\n" for n, t in enumerate(tokens)
    )
    (tmp_path / "log.csv").write_text("start,end,size\n" + rows)
    (incident,) = diagnosis(latency=[tmp_path / "log.csv"]).findings.incidents
    assert (incident.method, incident.causes[0].cause) == ("sizes", "larger_input")
    assert "20,000" in " ".join(incident.causes[0].evidence)


def hooked_steps(story, count, kind, inside, after=WORK, value=0):
    for _ in range(count):
        start_ns = story.now_ns
        for number, (state, ms, *rest) in enumerate((inside, after)):
            story.book(JOB, story.now_ns, story.now_ns + ms * MS, state, *rest)
            story.now_ns += ms * MS
            if kind is not None and not number:
                story.sink.add_row("activities", start_ns, story.now_ns, kind, 0, JOB, JOB, value)
        columns = {"pid": JOB, "tid": JOB, "source": SpanSource.STEP_HOOK}
        story.sink.add_span("train_step", start_ns, story.now_ns, **columns)
    return story


def loading_episode(inside, after=WORK, source="ebpf"):
    story, quick = Story(source), (State.RUNNING, 2)
    hooked_steps(story, 400, Activity.LOADING, quick)
    hooked_steps(story, 60, Activity.LOADING, inside, after)
    return hooked_steps(story, 200, Activity.LOADING, quick)


@pytest.mark.parametrize(
    ("inside", "after", "cause"),
    [
        ((State.RUNNING, 30), WORK, "input_pipeline"),
        ((State.TIMER, 30), WORK, "input_pipeline"),
        ((State.RUNNING, 2), (State.RUNNING, 40), "application"),
        ((State.RUNNABLE, 30, NEIGHBOUR), WORK, "cpu_contention"),
        ((State.DISK, 30), WORK, "io_pressure"),
    ],
)
def test_only_the_loaders_own_time_is_the_input_pipelines(inside, after, cause):
    assert loading_episode(inside, after).first_part().cause == cause


def test_the_loader_and_the_step_each_get_their_own_part():
    causes = loading_episode((State.RUNNING, 32), (State.RUNNING, 20)).incident().causes
    assert [(one.cause, round(one.excess_ms / 60)) for one in causes[:2]] == [
        ("input_pipeline", 30),
        ("application", 10),
    ]


def test_without_probes_a_wait_for_the_loader_is_only_inferred():
    part = loading_episode((State.ASLEEP, 30), source="procfs").first_part()
    assert (part.cause, part.kind.basis) == ("input_pipeline", Basis.INFERRED)


@pytest.mark.parametrize("kind", [Activity.COMPILING, None])
def test_a_wait_for_a_compilers_thread_is_a_cold_start_if_a_hook_saw_it(kind):
    story, quick = Story(), (State.RUNNING, 2)
    story.task(WORKER, "llvm", pid=JOB, is_target=True)
    what = story.sink.site_labels.number("stack", "update (train.py:12)")
    first_ns = hooked_steps(story, 400, None, quick).now_ns
    hooked_steps(story, 1, kind, (State.THREAD, 500, WORKER, Call.FUTEX), value=what)
    story.book(WORKER, first_ns, story.now_ns, State.RUNNING)
    part = hooked_steps(story, 200, None, quick).first_part()
    assert (part.cause == "cold_start") == (kind is not None)
    if kind:
        assert facts(part)["compiled"]["what"] == ["update (train.py:12)"]


def test_preemption_is_named_with_what_to_change():
    story = Story().steps(400, WORK)
    story.sink.add_row(
        "activities", story.now_ns, story.now_ns + MS, Activity.PREEMPTING, 0, JOB, JOB, 3
    )
    part = story.steps(20, (State.RUNNING, 40)).steps(200, WORK).first_part()
    assert (part.cause, part.advice.key) == ("queueing", "try_kv_cache")
    assert facts(part)["preempted"]["level"] == pytest.approx(3 / 0.8, rel=0.05)


def seen_by(*sources):
    """Each source's view of the same 100 requests, as (source, how many, pid)."""
    story = Story()
    for source, count, pid in sources:
        is_socket = source == SpanSource.SOCKET
        for n in range(count):
            end_ns = SECOND + n * 50 * MS
            columns = {
                "pid": pid,
                "tid": JOB * is_socket,
                "source": source,
                "queue_ns": MS * is_socket,
            }
            story.sink.add_span(source.name, end_ns - (10 + is_socket) * MS, end_ns, **columns)
    story.now_ns = 7 * SECOND
    return story.telemetry()


MARKED, LINE, TRACE, STEP_HOOK, REQUEST_HOOK, SOCKET, METRICS = SpanSource


@pytest.mark.parametrize(
    ("sources", "kept"),
    [
        ([(REQUEST_HOOK, 100, JOB), (SOCKET, 100, JOB)], [REQUEST_HOOK]),
        ([(MARKED, 100, JOB), (REQUEST_HOOK, 100, JOB), (SOCKET, 100, JOB)], [MARKED]),
        ([(MARKED, 100, 0), (SOCKET, 100, JOB)], [MARKED]),
        ([(TRACE, 100, 0), (SOCKET, 100, JOB), (METRICS, 100, 0)], [TRACE]),
        ([(SOCKET, 100, JOB), (METRICS, 100, 0)], [SOCKET]),
        ([(LINE, 100, 0), (STEP_HOOK, 100, JOB)], [LINE]),
        ([(STEP_HOOK, 100, JOB), (SOCKET, 100, JOB)], [SOCKET]),
        # These are other work, or too little of it.
        ([(MARKED, 3, JOB), (STEP_HOOK, 100, JOB)], [MARKED, STEP_HOOK]),
        ([(STEP_HOOK, 100, WORKER), (REQUEST_HOOK, 100, JOB)], [STEP_HOOK, REQUEST_HOOK]),
        ([(REQUEST_HOOK, 100, WORKER), (SOCKET, 100, JOB)], [REQUEST_HOOK, SOCKET]),
        # A sample of the requests is among them.
        ([(TRACE, 10, JOB), (SOCKET, 100, JOB)], [SOCKET]),
    ],
)
def test_the_same_work_is_counted_once(sources, kept):
    telemetry = seen_by(*sources)
    assert np.unique(Job(telemetry, JobId()).outline["spans"]["source"]).tolist() == kept
    assert diagnosed(telemetry).spans == sum(count for one, count, _ in sources if one in kept)


def test_a_socket_adds_the_arrival_to_a_hooks_request_and_the_thread_to_a_trace():
    hooked = Job(seen_by((REQUEST_HOOK, 100, JOB), (SOCKET, 100, JOB)), JobId()).outline["spans"]
    assert set(hooked["queue_ns"]) == {MS}
    assert set(hooked["end_ns"] - hooked["start_ns"]) == {11 * MS}
    traced = Job(seen_by((TRACE, 100, JOB), (SOCKET, 100, JOB)), JobId()).outline["spans"]
    assert set(traced["tid"]) == {JOB}


def test_scrapes_of_a_trainers_metrics_are_no_all_clear():
    telemetry = seen_by((SOCKET, 100, JOB))
    telemetry.notes.append(Uses(JOB, "framework", ["PyTorch"]))
    assert any("`tailcause run" in line for line in diagnosed(telemetry).unobserved)


def test_the_agent_counts_the_same_work_once():
    added = Live().add(7 * SECOND, seen_by((REQUEST_HOOK, 100, JOB), (SOCKET, 100, JOB)))
    assert [len(durations) for _, _, durations in added] == [100]


@pytest.mark.parametrize(
    ("has", "blind", "step"),
    [
        ({}, None, "`tailcause diagnose REC LOG`"),
        ({"launcher": ["run"]}, None, "--step-pattern"),
        ({"launcher": ["run"], "framework": ["JAX"]}, None, "--step-pattern"),
        ({"framework": ["JAX"], "port": ["29500"]}, Topic.SOCKETS, "`tailcause run -- COMMAND`"),
        ({"launcher": ["run"], "unhooked": ["all"]}, None, "append to PYTHONPATH"),
        ({"launcher": ["run"], "unhooked": ["all"]}, Topic.SOCKETS, "with eBPF"),
        ({"launcher": ["run"], "unhooked": ["Python"]}, Topic.SOCKETS, "append to PYTHONPATH"),
        ({"port": ["80"]}, None, "port 80; record while"),
        ({"port": ["80"]}, Topic.SOCKETS, "its own step"),
        ({"port": ["80"], "interpreter": ["Python"]}, Topic.SOCKETS, "needs no root"),
        ({"launcher": ["run"]}, Topic.SOCKETS, "tailcause saw no request"),
        ({"port": ["80"]}, Topic.MULTIPLEXED, "its own step"),
        ({"launcher": ["run"]}, Topic.HOOKS, "its own step"),
    ],
)
def test_a_job_with_no_spans_gets_the_next_step_that_suits_it(has, blind, step):
    story = Story()
    for kind, names in has.items():
        story.sink.note(Uses(JOB, kind, names))
    if blind:
        story.sink.unobserved(blind.value, "its own step")
    with pytest.raises(InputError, match=step):
        diagnosed(story.telemetry())


def test_a_burst_on_one_route_is_queueing_on_another_too():
    story, sleep = Served(), [(State.TIMER, 4)]
    for number in range(300):
        if number == 200:
            for _ in range(40):
                story.due_ns -= 19 * MS
                story.requests(1, more=sleep)
        story.requests(1, name="GET /b", more=[(State.TIMER, 1.5 if 200 <= number < 210 else 0.01)])
        story.requests(1, more=sleep)
    found = {one.name: one.parts[0].cause for one in slowdowns(story)}
    assert found == {"POST /a": "queueing", "GET /b": "queueing"}


def blocked_by_a_rare_route():
    story = Served().requests(400)
    story.requests(1, 500, "GET /report", more=[(State.TIMER, 500)])
    return story.requests(1, more=[(State.RUNNABLE, 2, NEIGHBOUR)]).requests(200)


def test_a_wait_in_which_nothing_was_served_goes_to_what_held_the_thread():
    (found,) = slowdowns(blocked_by_a_rare_route())
    assert (found.name, found.parts[0].cause) == ("POST /a", "application")
    assert "own_sleep" in facts(found.parts[0])


def test_a_rare_routes_request_can_be_the_slowest_and_is_explained():
    options = Options(wanted=Wanted(slowest=1))
    (span,) = pipeline.explain([blocked_by_a_rare_route().telemetry()], options).findings.slowest
    assert (span.name, span.causes[0].cause) == ("GET /report", "application")
    assert span.causes[0].excess_ms == pytest.approx(500, rel=0.05)


def test_a_new_request_that_wakes_the_loop_is_not_what_the_last_one_awaited():
    story = Story()
    story.task(WORKER, "job", pid=JOB, is_target=True)
    for _ in range(100):
        start_ns, arrived_ns = story.now_ns, story.now_ns + 20 * MS
        story.book(JOB, start_ns, arrived_ns, State.NETWORK, NEIGHBOUR, Call.POLL)
        story.book(JOB, arrived_ns, arrived_ns + 3 * MS, State.RUNNABLE, WORKER)
        story.now_ns += 23 * MS
        story.steps(1, (State.THREAD, 2, WORKER, Call.POLL), (State.RUNNING, 1), name="quick")
        story.book(WORKER, start_ns, story.now_ns, State.DISK)
        story.sink.add_span("slow", start_ns, story.now_ns, pid=JOB, tid=JOB)
    profiles = {one.name: one for one in diagnosed(story.telemetry()).profiles}
    assert profiles["slow"].typical[0].part == "disk"


def test_a_reply_is_no_new_request_even_if_one_follows_at_once():
    story = Story().steps(100, (State.NETWORK, 20, NEIGHBOUR, Call.POLL), (State.RUNNING, 0.2))
    story.steps(1, (State.TIMER, 5, 0, Call.POLL), (State.RUNNING, 0.2))
    assert diagnosed(story.telemetry()).profiles[0].typical[0].part == "network"


def test_an_awaited_timer_is_no_wait_for_the_next_client():
    story = Story()
    for _ in range(100):
        story.steps(1, (State.TIMER, 5, 0, Call.POLL), (State.RUNNING, 0.05))
        story.book(JOB, story.now_ns, story.now_ns + 9 * MS, State.NETWORK, NEIGHBOUR, Call.POLL)
        story.now_ns += 9 * MS
    assert diagnosed(story.telemetry()).profiles[0].typical[0].part == "sleep"
