"""Real servers with the hooks that `tailcause run` puts in, against what their client saw."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest
import web_apps
from support import NO_CAPABILITIES, TAILCAUSE, free_port, wait_for

from tailcause.instrument.frameworks.serving import arrival, routes
from tailcause.model.tables import MS, SECOND, Activity, SpanSource
from tailcause.store import reader

HERE = Path(__file__).parents[1]
WORK_NS = web_apps.WORK_S * SECOND
TICK_NS = 10 * MS  # the longest that a kernel has
UVICORN = "-m uvicorn --port {port} --factory web_apps:"
GUNICORN = "-m gunicorn -b 127.0.0.1:{port} "
HYPERCORN = "-m hypercorn -b 127.0.0.1:{port} "
# Each with how many requests it serves at once, where that is few.
SERVERS = {
    "uvicorn uvloop": (UVICORN + "fastapi_app --http httptools --loop uvloop", 2),
    "gunicorn gthread": (GUNICORN + "--threads 2 web_apps:flask_app()", 2),
    "uvicorn h11": (UVICORN + "fastapi_app --http h11 --loop asyncio", 2),
    "uvicorn workers": (UVICORN + "fastapi_app --workers 2", None),
    "uvicorn django": (UVICORN + "django_asgi", None),
    "gunicorn uvicorn": (GUNICORN + "-k uvicorn.workers.UvicornWorker web_apps:fastapi_app()", 2),
    "gunicorn asgi": (GUNICORN + "-k asgi web_apps:fastapi_app()", 2),
    "gunicorn sync": (GUNICORN + "--preload -w 2 web_apps:django_wsgi()", 2),
    "hypercorn": (HYPERCORN + "web_apps:fastapi_app()", 2),
    "hypercorn wsgi": (HYPERCORN + "wsgi:web_apps:flask_app()", None),
    "flask run": ("web_apps.py flask {port}", None),
    "django runserver": ("web_apps.py django {port}", None),
}
QUICK = ("uvicorn uvloop", "gunicorn gthread")


@dataclass
class Asked:
    status: int
    body: bytes
    start_ns: int
    end_ns: int


class Served:
    def __init__(self, port):
        self.port, self.asked = port, {}

    def ask(self, target, method="GET", body=None, headers=(), port=None):
        link = HTTPConnection("127.0.0.1", port or self.port, timeout=30)
        start_ns = time.monotonic_ns()
        link.request(method, target, body, dict(headers))
        reply = link.getresponse()
        asked = Asked(reply.status, reply.read(), start_ns, time.monotonic_ns())
        link.close()
        return asked

    def phase(self, name, *arguments, times=1, at_once=1, **options):
        with ThreadPoolExecutor(at_once) as pool:
            asking = [pool.submit(self.ask, *arguments, **options) for _ in range(times)]
        self.asked[name] = [each.result() for each in asking]
        time.sleep(2 * TICK_NS / SECOND)

    def leave(self, name, target, until=b"", after_s=0.0, *, half_closes=False):
        """Hangs up once it has read that text and waited that long."""
        start_ns, read = time.monotonic_ns(), b""
        with socket.create_connection(("127.0.0.1", self.port)) as link:
            link.sendall(f"GET {target} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            if half_closes:
                link.shutdown(socket.SHUT_WR)
            while until not in read and (more := link.recv(4096)):
                read += more
            time.sleep(after_s)
        self.asked[name] = [Asked(200, read, start_ns, time.monotonic_ns())]
        time.sleep(0.4 * bool(after_s))  # until the app is done with it

    def read(self, recording):
        self.telemetry = reader.read(recording)
        self.spans = np.sort(self.telemetry["spans"], order="start_ns")

    def during(self, name):
        """The spans that were taken up during that phase."""
        asked, taken_ns = self.asked[name], self.spans["start_ns"] + self.spans["queue_ns"]
        first_ns, last_ns = min(a.start_ns for a in asked), max(a.end_ns for a in asked)
        return self.spans[(taken_ns >= first_ns) & (taken_ns <= last_ns)]

    def names(self, spans):
        return [self.telemetry.label("span", number) for number in spans["name"].tolist()]


def is_listening(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(folder, command, **variables):
    served = Served(free_port())
    run = [*NO_CAPABILITIES, *TAILCAUSE, "run", "-o", folder / "rec", "--"]
    # The shell leaves the server's own pid, so that only the server is told to stop.
    job = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', folder / "pid", sys.executable]
    with open(folder / "output", "w") as output:
        process = subprocess.Popen(
            [*run, *job, *command.format(port=served.port).split()],
            cwd=HERE,
            env={**os.environ, "HOME": str(folder), "XDG_RUNTIME_DIR": str(folder), **variables},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_for(lambda: process.poll() is not None or is_listening(served.port), 60)
        assert process.poll() is None, (folder / "output").read_text()
        yield served
        os.kill(int((folder / "pid").read_text()), signal.SIGTERM)
        process.wait(60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    served.output = (folder / "output").read_text()
    served.read(folder / "rec")


def drive(served):
    served.phase("warm", "/items/0", times=4, at_once=4)
    served.phase("calm", "/items/7?secret=1", times=9)
    served.phase("burst", "/items/8", times=12, at_once=12)
    served.phase("post", "/items/9", "POST", bytes(5000))
    served.phase("missing", "/private/path")
    for name in ("stream", "file", "fail"):
        served.phase(name, f"/{name}")
    if "fastapi" in served.command:
        served.phase("included", "/v1/users/ann")
        served.phase("mounted", "/tenants/acme/things/3")
        served.phase("missing in mount", "/tenants/acme/nothing")
        served.phase("flask in mount", "/old/items/3")
        served.phase("upload", "/upload", "POST", iter([bytes(3000), bytes(4000)]))
        served.phase("executor", "/executor")
        served.phase("blocking", "/blocking", times=6, at_once=6)
        served.phase("long", "/long")  # only a known name is reported as open
        served.phase("long in line", "/long", times=3, at_once=3)
    if "wsgi:" not in served.command:  # which answers it with an error of its own
        served.phase("head", "/file", "HEAD")
    served.leave("given up", "/long", after_s=0.1)
    served.leave("feed", "/feed", b"12345", 0.05)
    if "--threads" in served.command:
        served.leave("half closed", "/items/1", b"\r\n\r\n", half_closes=True)
    if "flask" in served.command:
        served.leave("broken", "/broken", b"12345", 0.05)
    if "django" not in served.command:
        served.phase("later", "/later")
    if "--threads" in served.command:
        time.sleep(web_apps.AFTER_S)
        served.leave("die", "/die", b"never")


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in SERVERS],
)
def served(request, tmp_path_factory):
    command, at_once = SERVERS[request.param]
    with serving(tmp_path_factory.mktemp("web"), command) as served:
        served.command, served.at_once = command, at_once
        drive(served)
    return served


def lengths_ns(spans):
    return spans["end_ns"] - spans["start_ns"]


def test_each_request_is_one_span_named_by_its_route(served):
    item = "GET /items/{number}"
    expected = {
        **dict.fromkeys(("warm", "calm", "burst"), item),
        "post": "POST /items/{number}",
        "missing": "(unmatched)",
        "missing in mount": "(unmatched)",
        "included": "GET /v1/users/{name}",
        "mounted": "GET /tenants/{tenant}/things/{thing}",
        "flask in mount": "GET /old/items/{number}",
        "upload": "POST /upload",
        **dict.fromkeys(("long in line", "given up"), "GET /long"),
        "half closed": item,
        "head": "HEAD /file",
    }
    assert served.names(served.spans) == [
        expected.get(phase, f"GET /{phase}") for phase, asked in served.asked.items() for _ in asked
    ]
    assert set(served.spans["source"]) == {SpanSource.REQUEST_HOOK}
    assert "was turned off" not in str(served.telemetry.unobserved)


def test_replies_and_errors_are_the_apps_own(served):
    statuses = {phase: {a.status for a in asked} for phase, asked in served.asked.items()}
    errors = {"missing": {404}, "missing in mount": {404}, "fail": {500}}
    assert statuses == {phase: errors.get(phase, {200}) for phase in statuses}
    assert served.asked["file"][0].body == Path(web_apps.__file__).read_bytes()
    assert served.asked["stream"][0].body == b"12345" * 3
    if "django" not in served.command and "-k asgi" not in served.command:  # these never log it
        assert "ZeroDivisionError" in served.output
    if "flask" in served.command:
        assert served.output.count("closed\n") == 1


def test_only_errors_and_replies_that_did_not_arrive_whole_have_failed(served):
    phases = [phase for phase, asked in served.asked.items() for _ in asked]
    failed = {phase for phase, span in zip(phases, served.spans, strict=True) if span["failed"]}
    assert failed == {"fail", "given up", "feed", "broken", "die"} & served.asked.keys()


def test_sizes_are_those_of_the_request_and_the_reply(served):
    assert 50 < served.during("calm")["size"][0] < 150
    assert 5050 < served.during("post")["size"][0] < 5200
    if "upload" in served.asked:
        assert 7050 < served.during("upload")["size"][0] < 7200
    for phase in ("file", "stream", "missing"):
        assert served.during(phase)["reply_bytes"].tolist() == [len(served.asked[phase][0].body)]


def test_only_a_stream_has_chunks(served):
    (stream,) = served.spans[(served.spans["tokens"] > 0) & (served.spans["failed"] == 0)]
    assert (stream, stream["tokens"]) == (served.during("stream")[0], 3)
    chunk_ns = web_apps.CHUNK_S * SECOND
    assert chunk_ns <= stream["first_token_ns"] <= lengths_ns(stream) - 2 * chunk_ns
    assert 0 < stream["first_byte_ns"] <= stream["first_token_ns"] + 1000
    assert (served.during("calm")["first_byte_ns"] >= WORK_NS).all()


def test_a_span_is_no_longer_than_its_client_waited(served):
    for phase in {"calm", "later"} & served.asked.keys():
        waited_ns = [asked.end_ns - asked.start_ns for asked in served.asked[phase]]
        over_ns = np.median(lengths_ns(served.during(phase)) - waited_ns)
        assert over_ns < (TICK_NS if phase == "calm" else web_apps.AFTER_S * SECOND / 2)


def test_a_burst_is_queued_and_the_rest_is_not(served):
    assert np.median(served.during("calm")["queue_ns"]) < WORK_NS / 4
    if not served.at_once:
        return
    for phase in {"burst", "blocking"} & served.asked.keys():
        spans = served.during(phase)
        waited_ns = sum(asked.end_ns - asked.start_ns for asked in served.asked[phase])
        assert lengths_ns(spans).sum() == pytest.approx(waited_ns, rel=0.25)
        if phase == "burst":
            assert spans["queue_ns"].max() > 2 * WORK_NS
            assert (lengths_ns(spans) - spans["queue_ns"]).min() >= WORK_NS


def test_the_thread_is_the_one_that_did_the_work(served):
    phases = {"calm", "executor", "blocking"} & served.asked.keys()
    for phase in phases:
        workers = [int(asked.body) for asked in served.asked[phase]]
        assert np.isin(served.during(phase)["tid"], workers).mean() > 0.5, phase


def test_no_request_is_left_open(served):
    """One that waits long for a thread is first reported under another start."""
    rows = served.telemetry["open_spans"]
    for died in served.asked.get("die", []):  # that one is open until the death is noticed
        rows = rows[rows["start_ns"] < died.start_ns - TICK_NS]
    assert (rows["end_ns"] < served.spans["end_ns"].max() + 50 * MS).all()


@pytest.mark.slow
def test_an_app_of_no_framework_has_a_plain_name_and_clients_add_no_names(tmp_path):
    command = "-m uvicorn --port {port} --http h11 web_apps:plain_asgi"
    with serving(tmp_path, command) as served:
        assert served.ask("/a/secret").body == b"True"
        assert served.ask("/b", "MADEUP").body == b"True"
        assert served.ask("/c", "POST", headers={"Content-Length": "9" * 18}).status == 200
    assert served.names(served.spans) == ["GET (no route)", "OTHER (no route)", "POST (no route)"]
    assert served.spans["size"].max() < 200


@pytest.mark.slow
def test_no_framework_is_imported_and_a_metrics_scrape_is_not_a_request(tmp_path):
    metrics = free_port()
    with serving(tmp_path, "web_apps.py plain {port}", METRICS_PORT=str(metrics)) as served:
        assert served.ask("/a").body == b"-"
        assert served.ask("/metrics", port=metrics).status == 200
    assert served.names(served.spans) == ["GET (no route)"]


UNKNOWN_UVICORN = """
class RequestResponseCycle:
    async def run_asgi(self, app):
        return await app({"type": "http"}, None, None)
"""
USES_IT = """
import asyncio
from uvicorn.protocols.http.h11_impl import RequestResponseCycle as Cycle

async def app(*_):
    return "served"

print(asyncio.run(Cycle().run_asgi(app)))
"""


@pytest.mark.parametrize(
    "parameter", ["app", pytest.param("other", marks=pytest.mark.slow)], ids=["in use", "at once"]
)
def test_an_unknown_version_is_left_alone_and_named(tmp_path, parameter):
    module = tmp_path / "uvicorn/protocols/http/h11_impl.py"
    module.parent.mkdir(parents=True)
    module.write_text(UNKNOWN_UVICORN.replace("app", parameter))
    (tmp_path / "uvicorn/__init__.py").write_text("__version__ = '99'")
    command = [*NO_CAPABILITIES, *TAILCAUSE, "run", "-o", "rec", "--", sys.executable, "-c"]
    done = subprocess.run([*command, USES_IT], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "served")
    said = str(reader.read(tmp_path / "rec").unobserved)
    assert "the uvicorn hook does not support uvicorn.protocols.http.h11_impl (99" in said


POOLS = ("aiohttp", "urllib3", "httpx", "SQLAlchemy", "Semaphore")


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("pools"), UVICORN + "pools_app") as served:
        for pool in POOLS:
            served.phase(f"{pool} alone", f"/{pool}", times=2)
            served.phase(pool, f"/{pool}", times=4, at_once=4)
    return served


def waits_during(served, name):
    rows, asked = served.telemetry["activities"], served.asked[name]
    first_ns, last_ns = min(a.start_ns for a in asked), max(a.end_ns for a in asked)
    rows = rows[(rows["start_ns"] > first_ns) & (rows["end_ns"] < last_ns)]
    rows = rows[rows["kind"] == Activity.WAITING]
    return {served.telemetry.label("stack", number) for number in rows["value"].tolist()}


@pytest.mark.parametrize("pool", POOLS)
def test_a_wait_for_a_pool_is_named_with_its_limit_and_its_line(pooled, pool):
    assert {one.status for one in pooled.asked[pool]} == {200}
    assert [x for x in waits_during(pooled, f"{pool} alone") if pool in x] == []
    told = rf"{pool}.* with a limit of 1 < by_{pool.lower()} \(web_apps.py:\d+\)"
    assert any(re.search(told, text) for text in waits_during(pooled, pool))


def test_the_kernels_wait_is_seen_and_a_tick_is_not_taken_for_one():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        client.sendall(b"x")
        start_s = time.monotonic()
        time.sleep(0.05)
        server = listener.accept()[0]
    with client, server:
        assert 0.03 < arrival.waited_s(server) < time.monotonic() - start_s + 0.03
        assert (
            arrival.waited_s(server, 60, may_be_early=True) < 30
        )  # in line before its request came
        prompt, end_s = [], time.monotonic() + 0.3
        while (start_s := time.monotonic()) < end_s:
            client.sendall(b"x")
            server.recv(9)
            while time.monotonic() < start_s + 0.0005:  # so that a tick often falls between
                pass
            waited_s = arrival.waited_s(server)
            prompt += [waited_s] * (time.monotonic() < start_s + 0.0009)
        assert np.mean(np.array(prompt) > 0) < 0.02
    with socket.socket(socket.AF_UNIX) as other:
        assert arrival.waited_s(other, 0.25, may_be_early=True) == 0.25


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("/a/<int:b>/<c>", "/a/{b}/{c}"),
        ("/a/<any(x, y):b>", "/a/{b}"),
        ("a/<slug:b>/", "/a/{b}/"),
        (r"^a/(?P<b>[0-9]{4})/(?P<c>(x|y)+)$", "/a/{b}/{c}"),
        ("", "/"),
    ],
)
def test_rules_become_templates(rule, name):
    assert routes.template(rule) == name
