"""What `watch` tells of a server, when it pages, and what it posts."""

import json
import re
import signal
import time
import urllib.request
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from made_up import NEIGHBOUR, WORKER
from made_up_server import Server
from support import cli, free_port, need, wait_for

from tailcause import _http
from tailcause.agent.burn import Burn
from tailcause.agent.live import Live
from tailcause.model.objective import Objective
from tailcause.model.rows import table
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, SPANS
from tailcause.report import webhooks
from tailcause.report.poster import poster

HOG = (State.RUNNABLE, 25, NEIGHBOUR)


def hogged(server, seconds):
    server.serve(seconds, HOG)


@pytest.fixture(scope="module")
def neighbour():
    """It comes and goes for 30 s. Gives the updates, and when it left for good."""
    live, server = Live(), Server(25)
    updates = server.watched(live, 20)
    for _ in range(5):
        updates += server.watched(live, 4, partial(hogged, server))
        left = server.unix
        updates += server.watched(live, 2)
    return updates + server.watched(live, 25), left


def test_a_neighbour_that_comes_and_goes_is_opened_once_and_closed_once(neighbour):
    ((_, opened), (closed_at, closed)), left = neighbour
    assert (opened.state, closed.state) == ("open", "closed")
    assert opened.incident.id == closed.incident.id
    assert closed.incident.causes[0].culprit.pid == NEIGHBOUR
    assert closed.incident.end - closed.incident.start == pytest.approx(28, abs=2)
    assert closed_at > left


@pytest.mark.parametrize("per_s", [30, 80])
def test_chance_queues_are_not_told(per_s):
    assert Server(per_s).watched(Live(), 180) == []


@pytest.mark.parametrize("method", ["failures", "hang", "exit"])
def test_an_outage_is_told_within_five_seconds(method):
    live, server = Live(), Server()
    assert server.watched(live, 15) == []
    act = {"failures": partial(server.serve, errors=0.3), "hang": server.hang, "exit": server.idle}
    if method == "exit":
        server.end_worker(signal=signal.SIGKILL)
    assert server.watched(live, 5, act[method])[-1][1].incident.method == method


@pytest.mark.parametrize(
    ("work_ms", "per_s", "methods"), [(12, 40, ["restart"]), (10, 40, []), (10, 75, [])]
)
def test_new_workers_are_held_against_the_old_whatever_their_load(work_ms, per_s, methods):
    live, server = Live(), Server()
    server.watched(live, 40)
    server.end_worker(status=0).start_worker(WORKER)
    server.work_ms, server.per_s = work_ms, per_s
    opened = [x.incident for _, x in server.watched(live, 45) if x.state == "open"]
    found = [one for one in opened if one.method == "restart"]
    assert [one.method for one in found] == methods
    assert all(re.search("(19|20|21)% more CPU", str(x.causes[0].evidence)) for x in found)


def burn_through(*phases, heard=None):
    """Each is seconds, and how many of a second's 100 requests miss. Gives each page's second."""
    burn, pages, now_s = Burn(Objective.of("99% < 500ms")), [], 0
    for seconds, misses in phases:
        took_ns = np.where(np.arange(100) < misses, 600 * MS, 20 * MS)
        for _ in range(seconds // 10):
            now_s += 10
            burn.add(now_s * SECOND, "POST /a", table(SPANS, 1000, end_ns=took_ns.repeat(10)))
            if heard and misses:
                burn.hear(replace(heard, start=now_s - 10, end=now_s))
            pages += [(now_s, *one[:2]) for one in burn.news(now_s * SECOND, now_s, "node")]
    return pages


@pytest.mark.parametrize("phases", [[(7200, 1)], [(3600, 0), (60, 100), (600, 0)]])
def test_what_the_budget_can_bear_pages_nobody(phases):
    assert burn_through((3600, 0), *phases) == []


def test_a_fast_burn_is_one_page_with_its_cause(neighbour):
    heard = neighbour[0][0][1].incident
    opened, closed = burn_through((21_600, 0), (1800, 50), (900, 0), heard=heard)
    # 14.4% of an hour's requests, at half of them.
    assert opened[:2] == (pytest.approx(21_600 + 0.144 * 3600 * 2, abs=15), "open")
    assert closed[:2] == (pytest.approx(23_400 + 290, abs=15), "closed")
    assert (opened[2].id, opened[2].method) == (closed[2].id, "slo")
    assert opened[2].causes[0].culprit.pid == NEIGHBOUR


def test_a_page_after_a_slow_deploy_says_so(neighbour):
    one = neighbour[0][0][1].incident
    cause = replace(one.causes[0], cause="application", evidence=("since the restart",))
    ((_, _, page),) = burn_through((60, 50), heard=replace(one, method="restart", causes=(cause,)))
    assert page.causes[0].evidence[1:] == ("since the restart",)
    assert "in the last 1m" in page.causes[0].evidence[0]


def test_a_slow_burn_with_no_incident_pages_and_blames_nobody():
    ((at_s, _, page),) = burn_through((21_600, 0), (21_600, 8))
    assert at_s == pytest.approx(21_600 * (1 + 6 / 8), abs=30)
    assert page.causes[0].cause == "unknown"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slo", "fast"], '"99% < 500ms"'),
        (["--slo", "100% < 1s"], "under 100%"),
        (["--slo", "99% < 1s", "--slo", "50% < 9ms"], "--slo was given more than once"),
        (["--webhook", "http://127.0.0.1:99999/s3cret"], "no valid port"),
        (["--webhook-format", "slack"], "add --webhook URL"),
        (["--webhook", "http://127.0.0.1:9", "--webhook-header", "s3cret"], "NAME: VALUE"),
    ],
)
def test_bad_options_say_what_would_do(flags, message):
    result = cli("watch", *flags)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert "s3cret" not in result.stderr


def test_slo_variable_is_one_objective_despite_its_spaces(monkeypatch):
    monkeypatch.setenv("TAILCAUSE_SLO", "100% < 1s")
    assert "--slo is '100% < 1s'" in cli("watch").stderr


def test_slack_gets_the_header_and_text_that_mentions_nobody(neighbour):
    port, posts = free_port(), []

    class Slack(_http.Handler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.append((self.headers["X-Key"], body))
            self.reply(200, "text/plain")

    with closing(_http.Server(str(port), Slack)):
        post = poster(f"http://127.0.0.1:{port}", webhooks.as_slack, "posts", print, {"X-Key": "k"})
        post(replace(neighbour[0][0][1], job="<!channel>"))
    ((key, body),) = posts
    assert (key, body["mrkdwn"]) == ("k", False)
    assert "&lt;!channel&gt;" in body["text"]
    assert "neighbour" in body["text"]


def test_alertmanager_holds_one_alert_while_an_episode_is_open(neighbour, rig):
    (rig.scratch / "a.yml").write_text("{route: {receiver: r}, receivers: [{name: r}]}")
    port = free_port()
    flags = [f"--config.file={rig.scratch}/a.yml", f"--storage.path={rig.scratch}/data"]
    flags += [f"--web.listen-address=127.0.0.1:{port}", "--cluster.listen-address="]
    rig.start([need("prometheus-alertmanager"), *flags])
    url = f"http://127.0.0.1:{port}{webhooks.ALERTS_PATH}"

    def alerts():
        with suppress(OSError), urllib.request.urlopen(url) as reply:
            return json.load(reply)

    wait_for(lambda: alerts() == [])
    post = poster(url, webhooks.as_alert, "posts", pytest.fail)
    opened, closed = (
        replace(one, incident=replace(one.incident, start=time.time() - 30))
        for _, one in neighbour[0]
    )
    post(opened)
    post(replace(closed, state="open", is_worse=True))
    (alert,) = alerts()
    assert (alert["labels"]["id"], alert["status"]["state"]) == (opened.incident.id, "active")
    assert alert["annotations"]["cause"] == "cpu_contention"
    post(closed)
    wait_for(lambda: alerts() == [], 5)
