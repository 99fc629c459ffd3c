"""What a client put in a path, or a user in a URL, is neither stored nor shown."""

import asyncio
import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span
from support import wait_for

import tailcause
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.servers import scrape, traces
from tailcause.collect.servers.processes import Servers
from tailcause.collect.sink import Sink
from tailcause.model import routes
from tailcause.model.errors import InputError

TOKEN = "kQx-Tz_aBcDeFgHiJkLmNoP"


@pytest.mark.parametrize(
    "secret",
    [
        *(TOKEN, "user7@example.com", "user7%40example.com", "key=hunter", "41", "10.1.2.3"),
        *("0b7e7d1c-5a53-4f0e-9d6a-1f2e3d4c5b6a", "9f86d081", "sk-Zr8Kq2LmX7vB4nT1", "2026-03-01"),
        *("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln", "MBZOMDE3OOKTTLPY", "1OPJ-330N-LQRQ-W81R"),
    ],
)
def test_ids_and_secrets_leave_a_path(secret):
    assert routes.of_path(f"GET /a/{secret}/{secret}/b?c=d") == "GET /a/{id}/{id}/b"


@pytest.mark.parametrize(
    "name",
    [
        *("/v2/models/bert-1024/infer", "/m/Llama-3.1-8B-Instruct", "/m/all-MiniLM-L6-v2:predict"),
        *("/m/Mixtral-8x7B-v0.1", "/inference.GRPCInferenceService/ModelInfer", "/getUserById"),
        *("GET /users/{user_id}/<int:n>/:id/[slug]/*", "/.well-known/jwks.json", "/статьи", "/"),
        *("train/step 1024", "What now?"),
    ],
)
def test_names_stay(name):
    assert routes.of_name(name) == name


def test_a_url_loses_its_login_and_its_session():
    url = "https://me:hunter2@shop:8443/cart;jsessionid=hunter2#hunter2"
    assert routes.of_name(url) == "shop:8443/cart"


def names_in(log, lines):
    log.write_text("".join(lines))
    return {one.name for one in tailcause.diagnose(latency=log).profiles}


def test_an_access_log_keeps_models_apart_and_many_orders_together(tmp_path):
    paths = ["/m/bert-1024", "/m/bert-2048", f"/reset/{TOKEN}"]
    paths += [f"/orders/A-{number}" for number in range(1000, 1020)]
    line = '::1 - - [01/Mar/2026:10:{:02}:{:02} +0000] "GET {} HTTP/1.1" 200 9 "-" "-" rt=0.020\n'
    lines = (line.format(*divmod(n, 60), path) for n, path in enumerate(paths * 10))
    wanted = {"GET /m/bert-1024", "GET /m/bert-2048", "GET /reset/{id}", "GET /orders/{id}"}
    assert names_in(tmp_path / "access.log", lines) == wanted


def test_a_load_tests_label_loses_its_query(tmp_path):
    rows = (f"{1_800_000_000_000 + 999 * n},20,/login?key={n},200,true\n" for n in range(30))
    lines = ["timeStamp,elapsed,label,responseCode,success\n", *rows]
    assert names_in(tmp_path / "load.jtl", lines) == {"/login"}


def test_a_trace_that_is_named_by_its_path_gets_a_route():
    sent = ResourceSpans(scope_spans=[ScopeSpans(spans=[Span(name=f"GET /reset/{TOKEN}?a=b")])])
    assert [one.name for one in traces.read(sent)] == ["GET /reset/{id}"]


def test_the_middleware_names_only_paths_that_many_asked_for():
    async def app(scope, receive, send):
        await asyncio.sleep(receive)

    async def ask(path, seconds):
        await middleware({"type": "http", "method": "GET", "path": path}, seconds, None)

    async def load():
        await ask("/reset/secret", 0.15)
        for seconds in [0] * 20 + [0.15]:
            await ask(f"/keys/{TOKEN}", seconds)

    lines = []
    middleware = tailcause.ExplainMiddleware(app, log=lines.append)
    asyncio.run(load())
    assert {json.loads(line)["name"] for line in lines} == {"(no route)", "GET /keys/{id}"}
    assert '"_' not in "".join(lines)


def test_a_scrapes_login_is_sent_and_not_stored():
    logins, sink = [], Sink()

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://me:hunter%402@127.0.0.1:{server.server_port}/metrics"
        for given in (url, f"{url}?token=hunter 2"):
            source = scrape.Scrape(sink, given, None, Servers(Targets()))
            sink.blind_spots.clear()
            wait_for(lambda source=source: source.poll(0) or sink.blind_spots)
            source.close()
    assert logins == ["Basic " + base64.b64encode(b"me:hunter@2").decode()]
    assert "hunter" not in str(sink.take().notes)


@pytest.mark.parametrize(
    "url", ["me:hunter2@host/x", "http://me:hunter/2@host/", "htp://host/hunter2", "host?hunter2"]
)
def test_a_bad_url_is_refused_without_its_secret(url):
    with pytest.raises(InputError) as refusal:
        scrape.Scrape(Sink(), url, None, Servers(Targets()))
    assert "hunter" not in str(refusal.value)
