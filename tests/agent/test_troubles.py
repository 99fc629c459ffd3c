"""An unedited FastAPI server under random arrivals, with one real trouble each time."""

import json
import re
from datetime import datetime

import pytest
from support import free_port
from troubles import play

import tailcause
from tailcause._http import Handler, Server

pytestmark = [pytest.mark.live, pytest.mark.slow]
OWN = r" \(troubled_server.py:\d+\)"


def said(cause):
    return "\n".join([*cause.evidence, cause.advice])


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("semaphore", "queueing", "raise that limit.* an asyncio.Semaphore with a limit of 4"),
        ("pool", "queueing", "httpx's connection pool, with a limit of 5, in pool" + OWN),
        pytest.param(
            "threads",
            "queueing",
            "raise that limit.* a thread pool with a limit of 40",
            marks=pytest.mark.long,
        ),
        ("lock", "lock_contention", "held by reload_weights" + OWN),
        ("dependency", "peer", r"the late replies came from python[\d.]* \(pid \d+\)\n"),
        pytest.param(
            "batch", "application", "remove the sleep in batcher" + OWN, marks=pytest.mark.long
        ),
        ("other_route", "application", "in report" + OWN + ".*, or move it off the event loop"),
        pytest.param(
            "stream", "application", "(do less|the sleep) in tokens" + OWN, marks=pytest.mark.long
        ),
    ],
)
def test_a_wait_is_followed_to_what_it_waits_for(ebpf, tmp_path, name, cause, words):
    worst = max(play(name, tmp_path).findings.incidents, key=lambda one: one.excess_ms)
    assert worst.causes[0].cause == cause
    assert re.search(words, said(worst.causes[0])), said(worst.causes[0])


@pytest.mark.parametrize(
    ("name", "has_hooks", "method", "words"),
    [
        ("errors", True, "failures", r"\d\d ended in an error"),
        ("timeouts", False, "failures", "clients gave up"),
        ("deadlock", True, "hang", "a thread was stuck in deadlock" + OWN),
        ("killed_worker", True, "exit", "SIGKILL"),
        (
            "held_slots",
            True,
            "hang",
            "queued for an asyncio.Semaphore(.|\n)*make GET /hold release",
        ),
        ("closed_port", False, "failures", r"\d\d+ could not connect"),
    ],
)
def test_an_outage_is_told_while_it_lasts_and_afterwards(
    ebpf, tmp_path, name, has_hooks, method, words
):
    played = play(name, tmp_path, hooks=has_hooks, watch=[], phases_s=(5, 6, 0.5))
    first = next(line for line in played.lines if line["method"] == method)
    assert (first["state"], first["received"] > played.onset) == ("open", True)
    outages = [one for one in played.findings.incidents if one.method == method]
    assert re.search(words, "\n".join(said(one.causes[0]) for one in outages))
    if name == "errors":
        (span,) = tailcause.diagnose(tmp_path / "rec", id="r101").slowest
        assert (span.id, span.name) == ("r101", "GET /errors")


def test_long_answers_that_flow_are_no_outage(ebpf, tmp_path):
    played = play("long_answer", tmp_path, watch=[], phases_s=(4, 2))
    assert max(one.max_ms or 0 for one in played.findings.profiles) > 5000
    assert [line for line in played.lines if line["method"] in ("hang", "failures")] == []


def test_a_dead_server_is_posted_at_once_whatever_the_objective(ebpf, rig, tmp_path):
    port, posts = free_port(), []

    class Alertmanager(Handler):
        def do_POST(self):
            posts.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.reply(200, "text/plain")

    rig.cleanup.callback(Server(str(port), Alertmanager).close)
    flags = ["--slo", "50% < 9s", "--webhook", f"http://127.0.0.1:{port}"]
    flags += ["--webhook-format", "alertmanager"]
    played = play("killed_server", tmp_path, hooks=False, watch=flags, phases_s=(3, 3))
    (alert,) = posts
    assert alert["labels"].items() >= {"alertname": "TailcauseDown", "severity": "critical"}.items()
    assert "SIGKILL" in alert["annotations"]["description"]
    assert datetime.fromisoformat(alert["endsAt"]).timestamp() > played.onset + 3000
    assert (played.lines[-1]["state"], played.lines[-1]["is_down"]) == ("open", True)
