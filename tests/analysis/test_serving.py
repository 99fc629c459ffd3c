"""What is an incident on a server with random arrivals, and how much it could serve."""

import signal

import pytest
from made_up import JOB, NEIGHBOUR, WORKER, diagnosed
from made_up_server import Server

import tailcause
from tailcause.model.rows import table
from tailcause.model.sites import STACK, Doing
from tailcause.model.states import State
from tailcause.model.tables import ACTIVITIES, MS, SAMPLES, SECOND, Activity, Call, Use
from tailcause.store import writer

HOG = (State.RUNNABLE, 12, NEIGHBOUR)


def findings(server):
    return diagnosed(server.telemetry())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("per_s", [30, 55, 80])
def test_chance_queues_are_in_the_profile_and_are_no_incident(per_s, seed):
    found = findings(Server(per_s, seed=seed).serve(240))
    (profile,) = found.profiles
    assert (found.incidents, profile.tail[0].cause) == ((), "queueing")
    assert profile.max_ms > 4 * 10


@pytest.mark.parametrize("per_s", [30, 80])
def test_the_capacity_is_the_rate_that_would_fill_its_thread(per_s):
    (profile,) = findings(Server(per_s).serve(60)).profiles
    assert profile.load.per_s == pytest.approx(per_s, rel=0.06)
    assert profile.load.capacity_per_s == pytest.approx(100, rel=0.03)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "trouble",
    [lambda x: x.hang(5), lambda x: x.serve(10, HOG), lambda x: x.serve(5, per_s=200).serve(20)],
    ids=["hang", "neighbour", "surge"],
)
def test_a_great_trouble_makes_no_incidents_of_the_queues_before_it(trouble, seed):
    server = Server(70, seed=seed).serve(20)
    onset = server.unix
    (incident,) = findings(trouble(server)).incidents
    assert incident.start == pytest.approx(onset, abs=1)


def test_a_neighbour_is_found_among_chance_queues():
    (incident,) = findings(Server(55).serve(40).serve(3, HOG).serve(20)).incidents
    assert (incident.causes[0].cause, incident.causes[0].culprit.pid) == (
        "cpu_contention",
        NEIGHBOUR,
    )


def test_a_surge_names_what_was_full_and_its_rate():
    (incident,) = findings(Server().serve(40).serve(3, per_s=150).serve(20)).incidents
    assert incident.causes[0].cause == "queueing"
    assert "capacity is about 99" in str(incident.causes[0].evidence)


def test_a_rise_in_errors_is_an_incident_though_nothing_was_slow():
    server = Server().serve(30, errors=0.005)
    onset = server.unix
    (incident,) = findings(server.serve(5, errors=0.3).serve(10, errors=0.005)).incidents
    assert (incident.method, incident.causes[0].cause) == ("failures", "unknown")
    assert incident.failed_spans == pytest.approx(60, abs=15)
    assert incident.start == pytest.approx(onset, abs=1)


def test_errors_at_their_usual_rate_are_none():
    assert findings(Server().serve(120, errors=0.02)).incidents == ()


def test_health_checks_that_fail_are_no_outage():
    server = Server().serve(20).serve(2, errors=1, name="GET /healthz").serve(20)
    assert findings(server).incidents == ()


def test_arrivals_with_no_replies_are_a_hang_and_no_arrivals_are_not():
    (incident,) = findings(Server().serve(20).hang(5)).incidents
    assert (incident.method, incident.end - incident.start) == ("hang", pytest.approx(5, abs=0.2))
    assert findings(Server().serve(20).idle(30).serve(5)).incidents == ()


@pytest.mark.parametrize(
    ("how", "methods"),
    [
        ({"signal": signal.SIGKILL}, ["exit"]),
        ({"status": 1}, ["exit"]),
        ({"signal": signal.SIGTERM}, []),
        ({"status": 0}, []),
    ],
)
def test_a_workers_end_is_told_with_its_heir_and_only_a_crash_is_an_incident(how, methods):
    server = Server().serve(20).end_worker(**how).start_worker(WORKER).idle(2).serve(10)
    found = findings(server)
    (ending,) = found.endings
    assert (ending.pid, ending.replaced_by) == (JOB, WORKER)
    assert (ending.signal, ending.status) == (how.get("signal"), how.get("status"))
    assert ending.no_worker_s == pytest.approx(2, abs=0.2)
    assert [one.method for one in found.incidents] == methods


def saved(server, path):
    out = writer.Writer(path)
    out.append(server.telemetry())
    out.close()
    return path


def test_a_period_has_its_own_profile_and_only_the_incidents_that_touch_it(tmp_path):
    server = Server().serve(30).serve(3, HOG).serve(30)
    since = server.unix
    path = saved(server.serve(10).serve(3, (State.THROTTLED, 20)).serve(37), tmp_path / "rec")
    for period in ({"since": since, "until": since + 20}, {"since": "-50s", "until": "-30s"}):
        found = tailcause.diagnose(path, **period)
        assert [one.causes[0].cause for one in found.incidents] == ["cpu_throttling"]
        assert found.profiles[0].count == pytest.approx(20 * 40, rel=0.1)


def test_a_time_means_the_stuck_request_and_not_a_health_check(tmp_path):
    server = Server().serve(20)
    at, at_ns = server.unix + 1, server.now_ns + SECOND
    server.serve(0.1, (State.ASLEEP, 2000), per_s=30).serve(20)
    for start_ns in range(at_ns - 10 * SECOND, at_ns + SECOND, SECOND // 2):
        server.sink.add_span("GET /health", start_ns - MS, start_ns + MS, pid=JOB, tid=JOB)
    (span,) = tailcause.diagnose(saved(server, tmp_path / "rec"), at=at).slowest
    assert span.name == "POST /a"


@pytest.mark.parametrize(("source", "has_capacity"), [("ebpf", True), ("procfs", False)])
def test_python_threads_fill_several_cpus_only_if_the_gil_was_seen(source, has_capacity):
    server = Server(30, source=source).serve(30)
    for tid in range(JOB + 1, JOB + 5):
        server.task(tid, "job", pid=JOB, is_target=True)
        for t_ns in range(SECOND, server.now_ns, 100 * MS):
            server.book(tid, t_ns, t_ns + 20 * MS, State.RUNNING)
    (profile,) = findings(server).profiles
    assert (profile.load.capacity_per_s is not None) == has_capacity


def test_a_standstill_that_ends_well_is_explained_by_its_stacks():
    server = Server(has_sites=True).serve(20)
    server.task(JOB + 1, "job", pid=JOB, is_target=True)
    stack = server.sink.site_labels.number(STACK, "item (app.py:8) < run (_api.py:2)", "0 0 t")
    start_ns, end_ns = server.now_ns, server.now_ns + 4 * SECOND
    server.book(JOB, start_ns, end_ns, State.ASLEEP)
    server.book(JOB + 1, start_ns, end_ns, State.TIMER)
    for t_ns in range(start_ns, end_ns, 40 * MS):
        server.sink.add_span("POST /a", t_ns, end_ns, **server._columns(reply_bytes=1))
        seen = {"start_ns": t_ns, "end_ns": t_ns + 40 * MS, "pid": JOB, "tid": JOB + 1}
        server.sink.add(
            "activities", table(ACTIVITIES, 1, kind=Activity.STACK, value=stack, **seen)
        )
    server.now_ns = server.due_ns = end_ns
    (incident,) = findings(server.serve(20)).incidents
    assert (incident.method, incident.causes[0].cause) == ("ledger", "application")
    assert incident.causes[0].site.stack[0] == "item (app.py:8)"


@pytest.mark.parametrize(("doing", "cause"), [(Doing.ON_SOCKET, "peer"), (Doing.OTHER, "unknown")])
def test_an_event_loop_has_a_peer_only_on_a_connection_that_it_opened(doing, cause):
    server, traffic = Server(has_sites=True), (Use.LINK_TX, 7, JOB, 0, 100, 1, 1, 1)
    for count, wait_ms in ((600, 12), (150, 150), (600, 12)):
        for _ in range(count):
            start_ns, ran_ns = server.now_ns, server.now_ns + 2 * MS
            server.now_ns += 24 * MS
            server.book(JOB, start_ns, ran_ns, State.RUNNING)
            server.book(JOB, ran_ns, server.now_ns, State.NETWORK, NEIGHBOUR, Call.POLL)
            server.sink.add_span("GET /", start_ns, ran_ns + wait_ms * MS, **server._columns())
            server.sink.add_row("usage", start_ns, server.now_ns, *traffic)
            seen = {"start_ns": ran_ns, "end_ns": server.now_ns, "dur_ns": 22 * MS, "tid": JOB}
            server.sink.add("samples", table(SAMPLES, 1, state=State.NETWORK, doing=doing, **seen))
    assert server.first_part().cause == cause
