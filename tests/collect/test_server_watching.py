"""Servers under `watch`: whose their spans are, and how scraped intervals are told."""

import io
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, suppress

import numpy as np
import pytest
from made_up import JOB, WORK, Story, facts
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import CollectorRegistry, start_http_server
from support import TAILCAUSE, cannot_run, cli, free_port, wait_for, worst_part
from test_server_formats import export, histogram, llama_page, span

from tailcause import pipeline
from tailcause.agent import overview
from tailcause.agent.live import Live
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.compare.scope import Scope
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.servers import scrape
from tailcause.collect.servers.otlp import Otlp
from tailcause.collect.servers.processes import Servers
from tailcause.collect.sink import Sink
from tailcause.model.errors import InputError
from tailcause.model.notes import Origin
from tailcause.model.servers import UNKNOWN_SERVER
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, SECOND, SpanSource
from tailcause.model.verdicts import JobId
from tailcause.report import html, lines, terminal
from tailcause.report.screen import Screen
from tailcause.store import reader

SDK, COLLECTOR = "OTel-OTLP-Exporter-Python/1.30.0", "OpenTelemetry Collector Contrib/0.120.0"


def vllm_pages(slow_seconds=range(30, 40)):
    """Twenty requests a second, of fifty tokens each. The slow ones queue for 0.8 s."""
    for second in range(60):
        count, queued_s = 20 * second, 16 * sum(slow <= second for slow in slow_seconds)
        yield (
            histogram("vllm:e2e_request_latency_seconds", count, count * 0.2 + queued_s)
            + histogram("vllm:request_queue_time_seconds", count, queued_s)
            + histogram("vllm:time_to_first_token_seconds", count, count * 0.05)
            + histogram("vllm:inter_token_latency_seconds", count * 50, count * 0.15)
            + f"vllm:num_requests_waiting {16 * (second in slow_seconds)}"
        )


def explained(pages):
    sink = Sink()
    intervals = scrape.Intervals(sink, "server", None)
    for second, page in enumerate(pages, 10):
        intervals.add(second * SECOND, scrape.totals(page))
    found = pipeline.explain([sink.take()], wants_charts=True)
    terminal.show(found.findings, text := io.StringIO())
    return found, text.getvalue()


def test_every_output_speaks_of_intervals_and_counts_each_request_once():
    found, text = explained(vllm_pages())
    as_json = found.findings.to_dict()
    (incident,) = as_json["incidents"]
    assert (as_json["spans"], as_json["intervals"]) == (59 * 20, 59)
    assert [incident[key] for key in ("slow_spans", "slow_intervals", "counted")] == [
        200,
        10,
        "request",
    ]
    page = html.render(found.findings, found.charts, None)
    for output in (text, page):
        assert "in 1,180 requests over 59 scraped intervals" in output
        assert "10 slow intervals with 200 requests, a mean of up to 1.00 s" in output
    assert {one.unit for one in found.charts[0].latencies} == {"ms, mean per interval"}


def test_tokens_are_not_called_requests():
    seconds = np.cumsum([3 if 30 <= n < 35 else 1 for n in range(60)])
    found, text = explained(llama_page(100 * n, total) for n, total in enumerate(seconds))
    assert found.findings.spans == 0
    assert "in 59 scraped intervals" in text
    assert "5 slow intervals with 500 tokens" in text


@pytest.mark.parametrize(("traced", "intervals"), [(20, None), (1, 59)])
def test_traces_replace_a_scrape_unless_they_are_a_sample(traced, intervals):
    sink = Sink()
    scraped = scrape.Intervals(sink, "server", None)
    for second, page in enumerate(vllm_pages(()), 10):
        scraped.add(second * SECOND, scrape.totals(page), 300)
        for end_ns in second * SECOND - np.arange(traced * (second > 10)) * 50 * MS:
            sink.add_span("ask", end_ns - 200 * MS, end_ns, pid=300, source=SpanSource.TRACE)
    found = pipeline.explain([sink.take()]).findings
    assert (found.spans, found.intervals) == (59 * 20, intervals)


def test_long_answers_in_an_interval_are_not_told_as_one_request():
    tokens = np.cumsum([60_000 if n in (30, 31) else 1970 + n for n in range(60)])
    found, _ = explained(
        histogram("vllm:e2e_request_latency_seconds", 20 * n, total / 500)
        + histogram("vllm:request_generation_tokens", 20 * n, total)
        + histogram("vllm:time_to_first_token_seconds", 20 * n, total / 2000)
        for n, total in enumerate(tokens)
    )
    means = facts(worst_part(found.result))["big_means"]
    assert means == {"count": 2, "size": 3000, "usual": pytest.approx(100, abs=1)}


def many_jobs():
    story = Story()
    story.sink.take()
    story.sink.note(Origin("node", "ebpf", 2, has_many_jobs=True))
    story.task(JOB, "job", is_target=True)
    story.task(300, "server", is_target=True)
    return story


@pytest.mark.parametrize(("pid", "job"), [(300, "server"), (0, UNKNOWN_SERVER)])
def test_a_scraped_server_is_a_job_of_its_own(pid, job):
    live, story, updates, singles = Live(), many_jobs(), [], set()
    intervals = scrape.Intervals(story.sink, "server", None)
    for page in vllm_pages():
        intervals.add(story.steps(100, WORK).now_ns, scrape.totals(page), pid)
        singles |= {name for name, *_ in live.add(story.now_ns, story.telemetry())}
        updates += live.updates(story.now_ns)
    assert [(u.job, u.state, u.incident.causes[0].cause) for u in updates] == [
        (job, "open", "queueing"),
        (job, "closed", "queueing"),
    ]
    assert "request was slow for 10.0 s (10 slow intervals with 200 requests)" in lines.as_text(
        updates[1]
    )
    assert singles == {"job"}  # a mean has no place in a histogram of spans

    host = Job(live.memory.read(), JobId())
    sees_the_queue = [
        bool(Scope(host.tenants(name)[name], 0, story.now_ns).series(Signal.REQUESTS_WAITING))
        for name in (job, "job")
    ]
    assert sees_the_queue == [True, False]

    recent = live.memory.read(start_ns=story.now_ns - 4500 * MS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "200")
        with closing(Screen(text := io.StringIO())) as screen:
            screen.show(overview.of(recent, list(live.jobs)))
    assert "100 requests in 5 intervals mean 200 ms" in " ".join(text.getvalue().split())


def test_an_incident_stays_open_between_batches_of_traces():
    live, story, updates, unsent = Live(), many_jobs(), [], []
    for tick in range(240):
        story.now_ns += 250 * MS
        queue_ns = 200 * MS * (100 <= tick < 170)
        unsent.append((story.now_ns - 20 * MS - queue_ns, story.now_ns, queue_ns))
        while tick % 20 == 19 and unsent:
            *times_ns, queue_ns = unsent.pop(0)
            story.sink.add_span("ask", *times_ns, queue_ns=queue_ns, source=SpanSource.TRACE)
        live.add(story.now_ns, story.telemetry())
        updates += live.updates(story.now_ns)
    assert [update.state for update in updates] == ["open", "closed"]
    assert updates[1].incident.slow_spans == 70


LISTENER = """
import ctypes, os, socket, sys
ctypes.CDLL(None).prctl(15, sys.argv[2].encode())
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
listener = socket.create_server((sys.argv[1], 0), family=family, dualstack_ipv6=":" in sys.argv[1])
if os.fork(): print(listener.getsockname()[1], flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
@pytest.mark.parametrize(("comm", "is_server"), [("server", True), ("docker-proxy", False)])
def test_the_listener_is_the_parent_of_its_workers_and_never_a_forwarder(host, comm, is_server):
    if ":" in host and not os.path.exists("/proc/net/tcp6"):
        pytest.skip("this kernel has no IPv6")
    command = [sys.executable, "-c", LISTENER, host, comm]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        address = "127.0.0.1", int(server.stdout.readline())
        assert Servers(Targets()).listening(address) == server.pid * is_server


def body(claimed_pid):
    now_ms = time.time_ns() // MS + 1
    spans = export(span("ask", 1, 0, now_ms, now_ms + 5), resource={"process.pid": claimed_pid})
    return ExportTraceServiceRequest(resource_spans=[spans]).SerializeToString()


SENDER = """
import sys, urllib.request
headers = {"Content-Type": "application/x-protobuf", "User-Agent": sys.argv[2]}
request = urllib.request.Request(sys.argv[1], bytes.fromhex(sys.stdin.readline()), headers)
print(urllib.request.urlopen(request).status, flush=True)
sys.stdin.read()
"""


def test_a_sender_in_a_pid_namespace_has_its_pid_outside():
    if subprocess.run(["unshare", "--pid", "--fork", "true"], capture_output=True).returncode:
        cannot_run("no PID namespace can be made")
    sink, port = Sink(), free_port()
    source = Otlp(sink, str(port), None, Servers(Targets()))
    url = f"http://127.0.0.1:{port}/v1/traces"
    command = ["unshare", "--pid", "--fork", sys.executable, "-c", SENDER, url, SDK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as top:
        print(body(1).hex(), file=top.stdin, flush=True)
        assert top.stdout.readline() == "200\n"
        family = Targets([top.pid])
        family.refresh()
    source.close()
    assert {*sink.take()["spans"]["pid"]} == family.pids - {top.pid} != set()


@pytest.mark.parametrize("is_named", [True, False])
def test_a_collector_is_not_the_server_and_only_a_named_target_is_believed(is_named):
    sink, port, other = Sink(), free_port(), os.getppid()
    targets = Targets([other, os.getpid()] if is_named else [])
    source = Otlp(sink, str(port), None, Servers(targets, adopts=True))
    targets.add(other)  # as a tenant that uses a GPU is
    headers = {"Content-Type": "application/x-protobuf", "User-Agent": COLLECTOR}
    url = f"http://127.0.0.1:{port}/v1/traces"
    urllib.request.urlopen(urllib.request.Request(url, body(other), headers)).close()
    source.close()
    seen = sink.take()
    assert seen["spans"]["pid"].tolist() == [other * is_named]
    assert ("server's process" in seen.unobserved) != is_named


def test_a_server_that_stops_answering_becomes_a_blind_spot(monkeypatch):
    monkeypatch.setattr(scrape, "_PERIOD_S", 0.01)
    sink, (server, _) = Sink(), start_http_server(0, "127.0.0.1", CollectorRegistry())
    url = f"http://127.0.0.1:{server.server_port}/metrics"
    with closing(scrape.Scrape(sink, url, None, Servers(Targets()))) as source:
        wait_for(lambda: source.poll(0) or "no known" in sink.blind_spots.get("scrape", ""))
        server.shutdown()
        server.server_close()
        wait_for(lambda: source.poll(0) or "it failed" in sink.blind_spots["scrape"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scrape-metric", "x"], "add --scrape"),
        (["--scrape", "http://127.0.0.1:99999/"], "no valid port"),
        (["--otlp-http", "nowhere"], "not an address"),
    ],
)
def test_watch_refuses_a_bad_source(flags, message):
    result = cli("watch", *flags)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


SERVER = """
import os, sys, time
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import Histogram, start_http_server

kind, port, slow = sys.argv[1:]
provider = TracerProvider()
took, waited = (Histogram(f"tgi_request_{name}", "") for name in ("duration", "queue_duration"))
if kind == "scrape":
    start_http_server(int(port), "127.0.0.1")
else:
    exporter = OTLPSpanExporter(f"127.0.0.1:{port}", insecure=True)
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
while True:
    wait_s = 0.4 * os.path.exists(slow)
    with provider.get_tracer("server").start_as_current_span("ask"):
        time.sleep(0.02 + wait_s)
    took.observe(0.02 + wait_s), waited.observe(wait_s)
"""


@pytest.mark.live
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "calm_s", "cause", "method"),
    [("scrape", 13, "queueing", "queue_times"), ("otlp", 5, "application", "ledger")],
)
def test_watch_follows_a_server_that_holds_no_gpu(ebpf, rig, kind, calm_s, cause, method):
    port, slow, kept = free_port(), rig.scratch / "slow", rig.scratch / "kept"
    flags = ["--scrape", f"http://127.0.0.1:{port}/metrics"]
    flags = flags if kind == "scrape" else ["--otlp-grpc", str(port)]
    agent = rig.start([*TAILCAUSE, "watch", "--json", "--slo-ms", "350", "-o", str(kept), *flags])
    wait_for(lambda: "Watching" in agent.errors.read_text())
    server = rig.start([sys.executable, "-c", SERVER, kind, str(port), str(slow)])
    wait_for(lambda: server.pid in recorded_pids(kept), 60)
    time.sleep(calm_s)
    slow.touch()
    time.sleep(3)
    slow.unlink()
    time.sleep(2)
    agent.signal(signal.SIGTERM)
    assert agent.popen.wait(30) == 0
    worst = max(map(json.loads, agent.popen.stdout), key=lambda line: line["excess_ms"])
    assert worst["job"].startswith("python")
    assert "server's process" not in agent.errors.read_text()
    assert (worst["causes"][0]["cause"], worst["method"]) == (cause, method)
    assert ("slow_intervals" in worst) == (kind == "scrape")


def recorded_pids(folder):
    time.sleep(0.5)
    with suppress(InputError):
        return {pid for part in folder.glob("*.rec") for pid in reader.read(part)["spans"]["pid"]}
    return set()
