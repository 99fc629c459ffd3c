"""Receives OTLP traces over HTTP and gRPC."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from tailcause._http import Handler, Server, parse_address
from tailcause.collect.servers import traces
from tailcause.collect.servers.processes import Servers
from tailcause.collect.servers.senders import Sender, Senders
from tailcause.collect.sink import Sink
from tailcause.model.errors import InputError
from tailcause.model.notes import Loss
from tailcause.model.tables import MS, SECOND, SpanSource

_MAX_PENDING, _MAX_NAMES = 100_000, 1024
_OTHER_SIGNALS = ("/v1/metrics", "/v1/logs")  # which an SDK sends to the same endpoint
_GRPC_CUT = "was cut short or over 16 MB; lower the exporter's batch size"
_MAX_AGE_NS, _MAX_AGENT_CHARS = 86_400 * SECOND, 200
_PARTS_DUE_NS = 1500 * MS  # after their request; each of SGLang's processes exports every 500 ms


class Otlp:
    """Starts listening at once, so that a bad address fails before anything is recorded."""

    period_ns = 250 * MS

    def __init__(
        self, sink: Sink, http_address: str | None, grpc_address: str | None, servers: Servers
    ) -> None:
        self._sink, self._servers, self._senders = sink, servers, Senders(servers)
        self._pending: deque[tuple[traces.Request | traces.InnerSpan, int]] = deque()  # with a pid
        self._held: deque[tuple[int, traces.Request, int]] = deque()  # until then, for its parts
        self._parts, self._received = traces.InnerSpans(), traces.Received()
        self._refusals: deque[str] = deque()
        self._reasons: set[str] = set()
        self._dropped = self._reported = self._offset_ns = 0
        self._names: set[str] = set()
        self._since_ns = time.monotonic_ns()
        self._http: Server | None = None
        self._grpc: Any = None
        try:
            from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

            self._messages = trace_service_pb2
            if http_address:
                self._serve_http(http_address)
            if grpc_address:
                self._serve_grpc(*parse_address(grpc_address))
        except ImportError:
            raise InputError(
                "Receiving OTLP needs more packages; pip install 'tailcause[otlp]'."
            ) from None
        except RuntimeError as error:
            raise InputError(f"Cannot listen for OTLP ({error}); choose another address.") from None
        sink.unobserved("OTLP", "no request spans arrived; check the server's exporter endpoint")

    def _accept(self, export: Any, sender: Sender) -> None:
        for spans in export.resource_spans:
            pid = None
            for found in traces.read(spans):
                if pid is None and isinstance(found, traces.Request):
                    resource = spans.resource.SerializeToString()
                    pid = self._senders.pid(sender, resource, traces.claimed_pid(spans))
                if len(self._pending) + len(self._held) < _MAX_PENDING:
                    self._pending.append((found, pid or 0))
                else:
                    self._dropped += 1

    def _serve_http(self, address: str) -> None:
        from tailcause.collect.servers import otlp_http

        accept, refuse = self._accept, self._refusals.append

        class Routes(Handler):
            protocol_version = "HTTP/1.1"  # a connection that stays open is looked up only once

            def do_POST(self) -> None:
                try:
                    export = otlp_http.read(self)
                except otlp_http.Refused as refusal:
                    if self.path not in _OTHER_SIGNALS:
                        refuse(refusal.why)
                    self.close_connection = True  # its body may be unread
                    self.reply(refusal.status, "text/plain")
                    return
                our_port = self.connection.getsockname()[1]
                user_agent = self.headers.get("User-Agent", "")[:_MAX_AGENT_CHARS]
                accept(export, Sender(self.client_address[:2], our_port, user_agent))
                if otlp_http.is_json(self):
                    self.reply(HTTPStatus.OK, "application/json", b"{}")
                else:
                    self.reply(HTTPStatus.OK, "application/x-protobuf")

            def send_error(self, code: int, *words: str | None, **more: str | None) -> None:
                if code in (HTTPStatus.BAD_REQUEST, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED):
                    refuse("was not plain HTTP/1; turn TLS off, or use --otlp-grpc for gRPC")
                super().send_error(code, *words, **more)

        self._http = Server(address, Routes)

    def _serve_grpc(self, host: str, port: int) -> None:
        import grpc
        from google.protobuf.message import DecodeError

        from tailcause.collect.servers import otlp_http

        def export(messages: Iterator[bytes], context: Any) -> bytes:
            try:
                message = self._messages.ExportTraceServiceRequest.FromString(next(messages))
            except (DecodeError, StopIteration, grpc.RpcError) as error:
                is_whole = isinstance(error, DecodeError)
                self._refusals.append(otlp_http.UNREADABLE if is_whole else _GRPC_CUT)
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a whole OTLP export")
            far = parse_address(unquote(context.peer()).partition(":")[2])  # ipv6:%5B::1%5D:80
            user_agent = dict(context.invocation_metadata()).get("user-agent", "")
            self._accept(message, Sender(far, port, user_agent[:_MAX_AGENT_CHARS]))
            return b""

        # As a stream, since gRPC would refuse a single large message without calling us.
        method = grpc.stream_unary_rpc_method_handler(export)
        service = grpc.method_handlers_generic_handler(
            "opentelemetry.proto.collector.trace.v1.TraceService", {"Export": method}
        )
        options = [
            ("grpc.max_receive_message_length", otlp_http.MAX_BYTES),
            ("grpc.so_reuseport", 0),
        ]
        self._grpc = grpc.server(ThreadPoolExecutor(2), [service], options=options)
        self._grpc.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        self._grpc.start()

    def poll(self, now_ns: int) -> None:
        self._offset_ns = time.time_ns() - time.monotonic_ns()
        for _ in range(len(self._pending)):
            found, pid = self._pending.popleft()
            if isinstance(found, traces.InnerSpan):
                self._parts.add(found)
            elif not self._received.is_new(found):
                continue
            elif found.root:
                self._held.append((now_ns + _PARTS_DUE_NS, found, pid))
            else:
                self._store(found, pid)
        self._release(now_ns)
        if lost := self._dropped - self._reported:
            self._reported += lost
            self._sink.note(Loss(now_ns - self.period_ns, now_ns, "OTLP spans", lost))
        if refused := [self._refusals.popleft() for _ in range(len(self._refusals))]:
            self._reasons.update(refused)
            self._sink.note(Loss(now_ns - self.period_ns, now_ns, "OTLP exports", len(refused)))
            text = ". ".join(f"An export {why}" for why in sorted(self._reasons))
            self._sink.unobserved("refused traces", text[0].lower() + text[1:])

    def _release(self, now_ns: int) -> None:
        while self._held and self._held[0][0] <= now_ns:
            self._store(*self._held.popleft()[1:])

    def _store(self, request: traces.Request, pid: int) -> None:
        now_ns = time.monotonic_ns()
        start_ns, end_ns = request.start_ns - self._offset_ns, request.end_ns - self._offset_ns
        columns = request.columns | {"pid": pid, "source": SpanSource.TRACE}
        if request.root and (queue_ns := self._parts.take_queue_ns(request.root)):
            columns["queue_ns"] = min(queue_ns, end_ns - start_ns)
        if not now_ns - _MAX_AGE_NS < start_ns <= end_ns < now_ns + SECOND:
            self._sink.unobserved(
                "OTLP clock", "spans whose timestamps do not match this host's clock were left out"
            )
        elif start_ns >= max(self._since_ns, self._servers.watch(pid, self._sink)):
            if len(self._names) < _MAX_NAMES:
                self._names.add(request.name)
            name = request.name if request.name in self._names else "(other names)"
            self._sink.add_span(name, start_ns, end_ns, request.size, **columns)
            for id in request.ids:
                self._sink.add_row("ids", start_ns, end_ns, pid, id)
            self._sink.unobserved("OTLP", "")

    def close(self) -> None:
        if self._http:
            self._http.close()
        if self._grpc:
            self._grpc.stop(1).wait()
        self.poll(now_ns := time.monotonic_ns())
        self._release(now_ns + _PARTS_DUE_NS)
