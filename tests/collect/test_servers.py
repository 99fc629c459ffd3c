"""Latency from servers as they are: request logs, Prometheus metrics and OTLP."""

import os
import socket
import time

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, WORK, Story, facts
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from prometheus_client import CollectorRegistry, Histogram, start_http_server
from support import diagnosis, free_port, sample, wait_for, worst_part

import tailcause
from tailcause import pipeline
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.servers import scrape
from tailcause.collect.servers.otlp import Otlp
from tailcause.collect.servers.processes import Servers
from tailcause.collect.sink import Sink
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, SpanSource


def test_a_real_overload_is_queueing_with_no_baseline():
    found = diagnosis(latency=[sample("vllm/qwen3_32b_requests.jsonl")])
    findings = found.findings
    worst = max(findings.incidents, key=lambda incident: incident.excess_ms)
    assert findings.spans == 300
    assert (worst.causes[0].cause, worst.name) == ("queueing", "qwen3_32b_requests (first token)")
    assert facts(worst_part(found.result))["queue_share"]["longest_ns"] == pytest.approx(
        94.35e9, abs=1e7
    )


def requests_log(tmp_path, queue_s, between_s):
    rows = [
        f"{1.8e9 + n},{q + 0.1 + 50 * b},{q},{q + 0.1},50"
        for n, (q, b) in enumerate(zip(queue_s, between_s, strict=True))
    ]
    (tmp_path / "llm.csv").write_text(
        "\n".join(["start,duration,queue_s,ttft_s,output_tokens", *rows, ""])
    )
    return [
        (i.name, i.causes[0].cause)
        for i in tailcause.diagnose(latency=tmp_path / "llm.csv").incidents
    ]


def test_first_token_and_between_tokens_are_diagnosed_apart(tmp_path):
    burst = np.zeros(200)
    burst[100:120] = 1
    assert requests_log(tmp_path, burst * 0.3, np.full(200, 0.01)) == [
        ("llm (first token)", "queueing")
    ]
    assert requests_log(tmp_path, np.zeros(200), 0.01 + burst * 0.005) == [
        ("llm (between tokens)", "unknown")
    ]


def test_a_queue_that_is_large_but_steady_is_no_incident(tmp_path):
    assert requests_log(tmp_path, np.full(200, 0.4), np.full(200, 0.01)) == []
    assert requests_log(tmp_path, np.linspace(0.4, 9, 200), np.full(200, 0.01)) == [
        ("llm (first token)", "queueing")
    ]


def serve(story, count, gap_ms, *parts, with_queue_times):
    """One thread serves requests in turn. They arrive every `gap_ms`, however far behind it is."""
    for _ in range(count):
        story.arrival_ns = getattr(story, "arrival_ns", story.now_ns) + gap_ms * MS
        if story.arrival_ns > story.now_ns:
            story.book(JOB, story.now_ns, story.arrival_ns, State.NETWORK)
        taken_ns = story.now_ns = max(story.now_ns, story.arrival_ns)
        for state, ms, *who in parts:
            story.book(JOB, story.now_ns, story.now_ns + ms * MS, state, *who)
            story.now_ns += ms * MS
        queue_ns = (taken_ns - story.arrival_ns) * with_queue_times
        story.sink.add_span(
            "request", story.arrival_ns, story.now_ns, pid=JOB, tid=JOB, queue_ns=queue_ns
        )


@pytest.mark.parametrize("with_queue_times", [True, False])
@pytest.mark.parametrize(
    ("gap_ms", "parts", "cause"),
    [
        (5, [WORK], "queueing"),
        (30, [WORK, (State.RUNNABLE, 30, NEIGHBOUR)], "cpu_contention"),
        (30, [(State.RUNNING, 40)], "application"),
    ],
)
def test_a_queue_is_the_cause_only_if_more_requests_came(with_queue_times, gap_ms, parts, cause):
    story = Story()
    for count, gap, steps in ((400, 30, [WORK]), (80, gap_ms, parts), (300, 30, [WORK])):
        serve(story, count, gap, *steps, with_queue_times=with_queue_times)
    assert story.incident().causes[0].cause == cause


def test_real_vllm_scrapes():
    sink = Sink()
    intervals = scrape.Intervals(sink, "server", None)
    for second, name in enumerate(["after_19_requests", "after_24_requests", "idle"], 100):
        intervals.add(second * SECOND, scrape.totals(sample(f"vllm/v1_{name}.prom").read_text()))
    seen = sink.take()
    rows = {seen.label("span", row["name"]): row for row in seen["spans"]}
    assert len(seen["spans"]) == len(rows) == 3  # and none from the restart
    assert rows["request"]["count"] == 5
    assert (rows["request"]["end_ns"] - rows["request"]["start_ns"]) * 5 / SECOND == pytest.approx(
        15.5466, abs=1e-4
    )
    assert seen.series(Signal.PREEMPTIONS)


def test_scraped_queue_times_and_preemptions_are_the_evidence():
    sink, totals = Sink(), dict.fromkeys(["count", "latency", "queue", "preemptions"], 0)
    intervals = scrape.Intervals(sink, "server", None)
    for second in range(10, 70):
        is_slow = 40 <= second < 50
        for key, grown in zip(
            totals, (20, 4 + 16 * is_slow, 16 * is_slow, 3 * is_slow), strict=True
        ):
            totals[key] += grown
        page = """vllm:e2e_request_latency_seconds_count {count}
            vllm:e2e_request_latency_seconds_sum {latency}
            vllm:request_queue_time_seconds_count {count}
            vllm:request_queue_time_seconds_sum {queue}
            vllm:num_preemptions_total {preemptions}"""
        intervals.add(second * SECOND, scrape.totals(page.format(**totals)))
    found = pipeline.explain([sink.take()])
    (incident,) = found.findings.incidents
    assert (incident.slow_spans, incident.excess_ms, incident.causes[0].cause) == (
        200,
        160_000,
        "queueing",
    )
    assert facts(worst_part(found.result))["preempted"] == {"level": pytest.approx(3, abs=0.05)}


def test_scraping_a_live_histogram():
    registry, sink, spans = CollectorRegistry(), Sink(), []
    histogram = Histogram("took_seconds", "", registry=registry)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    url = f"http://127.0.0.1:{server.server_port}/metrics"
    source = scrape.Scrape(sink, url, "took_seconds", Servers(Targets()))
    wait_for(
        lambda: (
            histogram.observe(0.25) or source.poll(0) or spans.extend(sink.take()["spans"]) or spans
        )
    )
    source.close()
    server.shutdown()
    assert spans[0]["end_ns"] - spans[0]["start_ns"] == 250 * MS
    assert spans[0][["pid", "source"]].tolist() == (os.getpid(), SpanSource.METRICS)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_otlp_from_the_real_sdk(protocol):
    sink, port = Sink(), free_port()
    addresses = (str(port), None) if protocol == "http" else (None, str(port))
    source = Otlp(sink, *addresses, Servers(Targets()))
    provider = TracerProvider()
    exporter = (
        HttpExporter(f"http://127.0.0.1:{port}/v1/traces")
        if protocol == "http"
        else GrpcExporter(f"127.0.0.1:{port}", insecure=True)
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer, t_ns = provider.get_tracer("test"), time.time_ns()

    def send(name, attributes=None, parent=None, events=(), tracer=tracer):
        span = tracer.start_span(
            name,
            parent and trace.set_span_in_context(parent),
            attributes=attributes,
            start_time=t_ns,
        )
        for event, ms in events:
            span.add_event(event, timestamp=t_ns + ms * MS)
        span.end(t_ns + 500 * MS)
        return span

    latencies = {"gen_ai.latency.time_in_queue": 0.125, "gen_ai.latency.time_to_first_token": 0.25}
    send(
        "llm_request",
        latencies | {"gen_ai.usage.prompt_tokens": 30, "gen_ai.usage.completion_tokens": 9},
    )
    send("tokenize", parent=send("prefill Req 8f3a", latencies | {"rid": "8f3a"}))
    triton = provider.get_tracer("triton-server")
    root = send("InferRequest", tracer=triton)
    model = send("resnet", {"triton.model_name": "resnet"}, root, [("QUEUE_START", 10)], triton)
    send("compute", None, model, [("COMPUTE_START", 60)], triton)
    provider.shutdown()
    source.close()
    seen = sink.take()
    assert {
        seen.label("span", row["name"]): row[["queue_ns", "first_token_ns", "tokens"]].tolist()
        for row in seen["spans"]
    } == {
        "llm_request": (125 * MS, 250 * MS, 9),
        "request": (125 * MS, 250 * MS, 0),
        "resnet": (50 * MS, 0, 0),
    }
    assert "OTLP" not in seen.unobserved
    assert seen["spans"][["pid", "source"]].tolist() == [(os.getpid(), SpanSource.TRACE)] * 3


def test_a_taken_port_is_a_clear_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(tailcause.InputError, match="another address"),
    ):
        Otlp(Sink(), str(taken.getsockname()[1]), None, Servers(Targets()))
