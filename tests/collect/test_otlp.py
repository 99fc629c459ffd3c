"""The forms in which exporters send traces, and what is noted of those that are refused."""

import gzip
import json
import socket
import time
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import free_port

from tailcause.collect.procfs.targets import Targets
from tailcause.collect.servers.otlp import Otlp
from tailcause.collect.servers.processes import Servers
from tailcause.collect.sink import Sink
from tailcause.model.notes import Loss

PROTOBUF, JSON = {"Content-Type": "application/x-protobuf"}, {"Content-Type": "application/json"}
GZIP, TRACE_ID = {"Content-Encoding": "gzip"}, "5b8efff798038103d269b633813fc60c"


def exports():
    """One request's span, as protobuf and as JSON."""
    start_ns, message = time.time_ns(), ExportTraceServiceRequest()
    span = message.resource_spans.add().scope_spans.add().spans.add(name="get", kind=2)
    span.trace_id = bytes.fromhex(TRACE_ID)
    span.start_time_unix_nano, span.end_time_unix_nano = start_ns, start_ns + 1000
    times = {"startTimeUnixNano": str(start_ns), "endTimeUnixNano": start_ns + 1000}
    fields = {"traceId": TRACE_ID.upper(), "parentSpanId": "", "name": "get", "kind": 2, "new": 1}
    text = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [fields | times]}]}]})
    return message.SerializeToString(), text.encode()


def post(client, body, headers, path="/v1/traces"):
    client.request("POST", path, body, headers)
    reply = client.getresponse()
    return reply.status, reply.read()


def test_chunks_and_json_are_taken_on_one_connection():
    sink, port = Sink(), free_port()
    source = Otlp(sink, str(port), None, Servers(Targets()))
    with closing(source), closing(HTTPConnection("127.0.0.1", port)) as client:
        time.sleep(0.01)
        binary, text = exports()
        assert post(client, iter([binary[:9], binary[9:]]), PROTOBUF) == (200, b"")
        assert post(client, iter([gzip.compress(binary)]), PROTOBUF | GZIP) == (200, b"")
        assert post(client, text, JSON) == (200, b"{}")
        assert post(client, iter([gzip.compress(text)]), JSON | GZIP) == (200, b"{}")
        assert post(client, b"", PROTOBUF, "/v1/metrics")[0] == 404  # and no trace is lost
    seen = sink.take()
    assert seen["ids"]["id"].tolist() == [TRACE_ID.encode()] * 4
    assert not seen.unobserved


def test_each_refusal_is_counted_and_has_its_reason():
    sink, port, grpc_port = Sink(), free_port(), free_port()
    cases = [
        (400, "not valid", b"\xff\xff", PROTOBUF),
        (400, "not valid", b'{"traceId": 7}', JSON),
        (400, "not valid", b"[" * 5000, JSON),
        (413, "was over 16 MB", gzip.compress(bytes(17 << 20), 1), PROTOBUF | GZIP),
        (415, "compression", b"", PROTOBUF | {"Content-Encoding": "zstd"}),
        (415, "neither", b"", {"Content-Type": "text/plain"}),
        (404, "wrong path", b"", PROTOBUF, "/s3cret"),
        (400, "cut short;", b"zz\r\n", PROTOBUF | {"Transfer-Encoding": "chunked"}),
    ]
    with closing(Otlp(sink, str(port), str(grpc_port), Servers(Targets()))):
        for status, _, *request in cases:
            with closing(HTTPConnection("127.0.0.1", port)) as client:
                assert post(client, *request)[0] == status
        with socket.create_connection(("127.0.0.1", port)) as link:
            link.sendall(b"PRI * HTTP/2.0\r\n\r\n")
            assert link.recv(999)
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{grpc_port}", options) as channel:
            export = channel.unary_unary(
                "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
            )
            for body in (bytes(17 << 20), b"\xff\xff"):
                with pytest.raises(grpc.RpcError):
                    export(body)
    seen = sink.take()
    assert sum(loss.count for loss in seen.all(Loss)) == len(cases) + 3
    for words in (*(case[1] for case in cases), "--otlp-grpc", "cut short or over"):
        assert words in seen.unobserved["refused traces"]
    assert "s3cret" not in repr(seen.notes)


def test_a_batch_sent_again_counts_once_and_http_failures_fail():
    sink, port = Sink(), free_port()
    source = Otlp(sink, str(port), None, Servers(Targets()))
    with closing(source), closing(HTTPConnection("127.0.0.1", port)) as client:
        time.sleep(0.01)
        start_ns, message = time.time_ns(), ExportTraceServiceRequest()
        spans = message.resource_spans.add().scope_spans.add().spans
        for number, status in enumerate((200, 404, 499, 503, "500"), 1):
            span = spans.add(name="get", kind=2, span_id=bytes([number] * 8))
            span.start_time_unix_nano, span.end_time_unix_nano = start_ns, start_ns + 1000
            if isinstance(status, str):
                span.attributes.add(key="http.status_code").value.string_value = status
            else:
                span.attributes.add(key="http.response.status_code").value.int_value = status
        for _ in range(2):
            assert post(client, message.SerializeToString(), PROTOBUF)[0] == 200
            source.poll(time.monotonic_ns())
    assert sink.take()["spans"]["failed"].tolist() == [0, 0, 1, 1, 1]
