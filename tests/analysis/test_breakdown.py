"""What must hold of every breakdown and every verdict, on servers and loops drawn from seeds."""

import html
import io
import re

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, WORK, WORKER, Story, diagnosed, facts
from support import ROOT

from tailcause import pipeline
from tailcause.analysis.breakdown import wall_clock
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series, by_name
from tailcause.analysis.node import Options
from tailcause.analysis.queries.singles import Wanted
from tailcause.model import units
from tailcause.model.rows import lengths_ns, table
from tailcause.model.sites import OBJECT, STACK, Doing
from tailcause.model.states import State
from tailcause.model.tables import ACTIVITIES, MS, SAMPLES, Activity, Call, SpanSource, Use
from tailcause.model.verdicts import JobId
from tailcause.report import html as page
from tailcause.report import terminal
from tailcause.store import reader

DELAYS = {
    "python_gc": (State.GC,),
    "cpu_throttling": (State.THROTTLED,),
    "cpu_contention": (State.RUNNABLE, NEIGHBOUR),
    "io_pressure": (State.DISK,),
    "paused": (State.STOPPED,),
}


class Server(Story):
    """Threads that take requests in order of arrival, and work 8 ms on each."""

    def __init__(self, threads=1):
        super().__init__()
        self.free_ns = dict.fromkeys(range(JOB, JOB + threads), 0)
        self.delayed_ms = dict.fromkeys(DELAYS, 0)
        for tid in list(self.free_ns)[1:]:
            self.task(tid, "job", pid=JOB, is_target=True)

    def requests(self, count, load, **delays_ms):
        for _ in range(count):
            self.now_ns += int(self._noise.uniform(0.9, 1.1) * 8 * MS / len(self.free_ns) / load)
            tid = min(self.free_ns, key=self.free_ns.get)
            taken_ns = t_ns = max(self.now_ns, self.free_ns[tid])
            self.book(tid, self.free_ns[tid], taken_ns, State.NETWORK)
            for cause, ms in (*delays_ms.items(), (None, 8)):
                self.book(tid, t_ns, t_ns := t_ns + int(ms * MS), *DELAYS.get(cause, WORK[:1]))
            for cause, ms in delays_ms.items():
                self.delayed_ms[cause] += ms
            self.free_ns[tid] = t_ns
            columns = {"queue_ns": taken_ns - self.now_ns, "source": SpanSource.REQUEST_HOOK}
            self.sink.add_span("GET /", self.now_ns, t_ns, pid=JOB, tid=tid, **columns)
        return self

    def telemetry(self):
        self.now_ns = max(self.free_ns.values())
        return super().telemetry()


def drawn_server(seed):
    chance = np.random.default_rng(seed)
    story = Server(chance.choice([1, 4])).requests(300, 0.5)
    for _ in range(3):
        delays_ms = {str(chance.choice(list(DELAYS))): chance.choice([0.1, 3, 30, 300])}
        story.requests(chance.choice([1, 20]), chance.choice([0.5, 0.9, 3]), **delays_ms)
        story.requests(chance.choice([0, 100]), chance.choice([0.5, 3]))
    return story.requests(900, 0.5)


def drawn_loop(seed):
    """With a start-up, gaps, a loader, waits for a helper, and holes in the ledger."""
    chance, story = np.random.default_rng(seed), Story()
    story.task(WORKER, "loader", parent_pid=JOB, is_target=True)
    story.book(JOB, 0, story.now_ns, State.RUNNING)
    states = [State.RUNNING, State.DISK, State.TIMER, State.THREAD, State.UNSEEN]
    for _ in range(40):
        begun_ns = story.now_ns
        story.steps(1, *((chance.choice(states), chance.uniform(1, 30), WORKER) for _ in range(3)))
        loaded_ns = int(chance.uniform(begun_ns, story.now_ns))
        story.sink.add_row("activities", begun_ns, loaded_ns, Activity.LOADING, 0, JOB, JOB, 0)
        story.book(WORKER, begun_ns, loaded_ns, chance.choice(states), JOB)
        story.book(JOB, story.now_ns, gap_ns := story.now_ns + 3 * MS, chance.choice(states[:3]))
        story.now_ns = gap_ns
    return story


def rows_by_span_ns(series):
    rows = series.rows(series.job.read().timelines)
    assert (rows["dur_ns"] >= 0).all()
    return np.bincount(rows["span"], rows["dur_ns"], len(series))


def every_series(telemetry):
    job = Job(telemetry, JobId())
    return [Series.of(job, name, spans) for name, spans in by_name(job).items()]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("draw", [drawn_server, drawn_loop])
def test_rows_add_up_to_the_span(draw, seed):
    (series,) = every_series(draw(seed).telemetry())
    assert rows_by_span_ns(series) == pytest.approx(lengths_ns(series.spans), abs=10)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/sessions/*/*.rec")), ids=str)
def test_rows_of_real_recordings_add_up_to_the_span(path):
    for series in every_series(reader.read(path)):
        found_ns = rows_by_span_ns(series[:500])
        assert found_ns == pytest.approx(lengths_ns(series.spans[:500]), abs=100)


@pytest.mark.parametrize("seed", range(5))
def test_rows_cover_the_whole_run(seed):
    story = drawn_loop(seed)
    (steps,) = every_series(story.telemetry())
    stretches = wall_clock.startup(steps), wall_clock.with_gaps(steps), wall_clock.after(steps)
    assert sum(rows_by_span_ns(one).sum() for one in stretches) == pytest.approx(story.now_ns)


@pytest.mark.parametrize("seed", range(25))
def test_no_cause_exceeds_its_evidence(seed):
    """At most, a delay holds up each request for as long as it lasted, and by what that lost."""
    story = drawn_server(seed)
    seen = story.telemetry()
    lost_ms = lengths_ns(seen["spans"]) / MS - 8
    incidents = diagnosed(seen).incidents
    for cause, delayed_ms in story.delayed_ms.items():
        given = (x.excess_ms for one in incidents for x in one.causes if x.cause == cause)
        assert sum(given) <= np.minimum(lost_ms, delayed_ms).sum() + 1
    for incident in incidents:
        assert sum(x.excess_ms for x in incident.causes) == pytest.approx(incident.excess_ms, abs=1)


def test_a_brief_collection_does_not_explain_a_long_backlog():
    story = Server().requests(600, 0.9).requests(1, 0.9, python_gc=2.6).requests(400, 1.25)
    (incident,) = diagnosed(story.requests(1500, 0.5).telemetry()).incidents
    assert incident.excess_ms > 100_000
    assert [x.cause for x in incident.causes if x.cause != "unknown"] == ["queueing"]


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("cause", DELAYS)
def test_a_backlog_goes_to_what_held_the_server_when_it_formed(cause, threads):
    story = Server(threads).requests(600, 0.8).requests(4, 0.8, **{cause: 150})
    (incident,) = diagnosed(story.requests(1500, 0.8).telemetry()).incidents
    assert incident.excess_ms > 10 * story.delayed_ms[cause]
    assert incident.causes[0].cause == cause
    assert incident.causes[0].excess_ms > 0.95 * incident.excess_ms


def test_the_evidence_gives_a_standstill_once_and_its_queue_apart():
    story = Server().requests(600, 0.8).requests(1, 0.8, io_pressure=900).requests(1500, 0.8)
    part = story.first_part()
    assert part.facts[0].values["ns"] == pytest.approx(900 * MS, rel=0.02)
    assert part.ns_of("pile_up") == pytest.approx(part.excess_ns - 900 * MS, rel=0.02)


def test_a_request_that_only_queued_has_the_cause_of_its_queue():
    story = Server().requests(600, 0.8).requests(100, 0.8, io_pressure=12).requests(1500, 0.8)
    options = Options(wanted=Wanted(slowest=1))
    (span,) = pipeline.explain([story.telemetry()], options).findings.slowest
    assert span.causes[0].cause == "io_pressure"
    lost_ms = (span.end - span.start) * 1000 - span.normal_ms
    assert span.causes[0].excess_ms > 0.9 * lost_ms
    assert sum(x.excess_ms for x in span.causes) == pytest.approx(lost_ms, abs=2)


def test_a_surges_rate_leaves_out_the_time_in_which_its_queue_drained():
    part = Server().requests(600, 0.5).requests(400, 2).requests(900, 0.5).first_part()
    (surge,) = (fact.values for fact in part.facts if fact.key == "surge")
    assert (surge["rate"], surge["usual_rate"]) == pytest.approx((250, 62.5), rel=0.03)


def test_a_usual_request_that_queues_is_not_given_more_work_than_any_had():
    story = Server().requests(130, 0.5).requests(150, 1.9).requests(140, 0.5)
    (profile,) = diagnosed(story.telemetry()).profiles
    assert profile.p50_ms > 2 * 8
    assert {x.part: x.ms for x in profile.typical}["cpu"] == pytest.approx(8, rel=0.25)


def test_a_files_lock_gets_its_wait_and_none_of_the_usual_sleep():
    story = Story(has_sites=True).steps(300, WORK, (State.TIMER, 8))
    start_ns = story.now_ns
    story.steps(1, (State.THREAD, 20_000, NEIGHBOUR), WORK, (State.TIMER, 8))
    sample = {"start_ns": start_ns, "end_ns": start_ns + 19_400 * MS, "dur_ns": 19_400 * MS}
    sample |= {"tid": JOB, "state": State.THREAD, "doing": Doing.ON_FILE_LOCK}
    story.sink.add_row("samples", *(sample.get(name, 0) for name in SAMPLES.names))
    found = diagnosed(story.steps(300, WORK, (State.TIMER, 8)).telemetry())
    assert found.incidents[0].causes[0].cause == "lock_contention"
    assert [x.part for x in found.profiles[0].typical] == ["cpu", "sleep"]


@pytest.mark.parametrize(
    ("awaited", "cause"),
    [
        ("_wait_for_data (streams.py:540) < read (streams.py:708)", "peer"),
        ("_wait_for_available_connection (connector.py:717)", "queueing"),
    ],
)
def test_in_a_surge_an_event_loop_queues_unless_it_is_reading_replies(awaited, cause):
    story, traffic = Story(has_sites=True), [(Use.LINK_TX, 7, JOB, 0, 100, 1)]
    stack = story.sink.site_labels.number(STACK, f"{awaited} < item (app.py:3)", "0 0 t")
    for count, gap_ms, wait_ms in ((300, 24, 12), (300, 8, 60), (300, 24, 12)):
        for _ in range(count):
            start_ns, woken_ns = story.now_ns, story.now_ns + MS
            story.now_ns += gap_ms * MS
            story.book(JOB, start_ns, woken_ns, State.RUNNING)
            story.book(JOB, woken_ns, story.now_ns, State.NETWORK, 0, Call.POLL)
            story.sink.add_span("GET /", start_ns, woken_ns + wait_ms * MS, pid=JOB, tid=JOB)
            story.sink.add_row("usage", start_ns, story.now_ns, *traffic[0], 1, 1)
            seen = {"start_ns": woken_ns - gap_ms * MS, "end_ns": woken_ns + MS, "value": stack}
            seen |= {"kind": Activity.STACK, "pid": JOB, "tid": JOB}
            story.sink.add("activities", table(ACTIVITIES, 1, **seen))
    assert story.first_part().cause == cause


def test_requests_that_wait_for_a_new_worker_are_its_cold_start():
    story = Server().requests(300, 0.3)
    story.task(300, "job", is_target=True)
    began_ns, free_ns = story.now_ns + 20 * MS, story.now_ns + 1520 * MS
    story.book(300, began_ns, free_ns, State.RUNNING)
    for number in range(400):
        arrived_ns = began_ns + number * 27 * MS
        taken_ns, free_ns = max(arrived_ns, free_ns), max(arrived_ns, free_ns) + 8 * MS
        story.book(300, taken_ns, free_ns, State.RUNNING)
        columns = {"queue_ns": taken_ns - arrived_ns, "source": SpanSource.REQUEST_HOOK}
        story.sink.add_span(
            "GET /", arrived_ns, free_ns, pid=300, tid=300, is_first=not number, **columns
        )
    story.free_ns[JOB] = free_ns
    worst = max(pipeline.explain([story.telemetry()]).result.slowdowns, key=lambda x: x.excess_ns)
    assert (worst.parts[0].cause, worst.parts[0].advice.key) == (
        "cold_start",
        "try_lasting_workers",
    )
    assert worst.parts[0].excess_ns > 0.95 * worst.excess_ns


@pytest.mark.parametrize(("doing", "cause"), [(Doing.ON_SOCKET, "peer"), (0, "application")])
def test_a_poll_of_a_socket_that_times_out_waited_for_a_reply(doing, cause):
    story, reply = Story(has_sites=True), (State.NETWORK, 1, 0, Call.POLL)
    traffic = {"usage": [(Use.LINK_TX, 7, JOB, 0, 100, 1)]}
    story.steps(300, WORK, reply, **traffic)
    for _ in range(5):
        start_ns = story.now_ns
        story.steps(1, (State.TIMER, 250, 0, Call.POLL), WORK, reply, **traffic)
        sample = {"start_ns": start_ns, "end_ns": start_ns + 245 * MS, "dur_ns": 245 * MS}
        sample |= {"tid": JOB, "state": State.TIMER, "doing": doing}
        sample["object"] = story.sink.site_labels.number(OBJECT, "10.0.0.2:53") if doing else 0
        story.sink.add_row("samples", *(sample.get(name, 0) for name in SAMPLES.names))
    part = story.steps(300, WORK, reply, **traffic).first_part()
    assert (part.cause, part.place.object) == (cause, "10.0.0.2:53" if doing else None)
    assert ("no_reply" in facts(part)) == bool(doing)


@pytest.mark.parametrize("seed", range(8))
def test_the_terminal_the_json_and_the_page_agree(seed):
    found = pipeline.explain([drawn_server(seed).telemetry()], wants_charts=True)
    worst = max(found.findings.to_dict()["incidents"], key=lambda one: one["excess_ms"])
    first = worst["causes"][0]
    longest = units.duration(worst["worst_ms"] * MS)
    terminal.show(found.findings, printed := io.StringIO())
    card = page.render(found.findings, found.charts, found.result).partition('id="incident-')[2]
    card = html.unescape(card.partition("</article>")[0])
    for text in (printed.getvalue(), card):
        flat = " ".join(text.split())
        assert re.search(
            rf"\b{worst['slow_spans']:,} (slow spans,|requests took) up to {longest}", flat
        )
        assert f"confidence {first['confidence']:.2f}" in flat or first["cause"] == "unknown"
        assert all(line in flat for line in first["evidence"])
    assert f"{first['excess_ms'] / worst['excess_ms']:.0%}  {first['cause']}" in printed.getvalue()
