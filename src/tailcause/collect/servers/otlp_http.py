"""Reads an OTLP export out of an HTTP request."""

import base64
import json
import zlib
from http import HTTPStatus
from typing import Any

import h11
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tailcause._http import Handler

MAX_BYTES = 16 << 20
TOO_LARGE = "was over 16 MB; lower the exporter's batch size"
UNREADABLE = "was not valid OTLP; check the exporter's protocol"
_IDS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"


class Refused(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        self.status, self.why = status, why


def is_json(handler: Handler) -> bool:
    return handler.headers.get_content_type() == "application/json"


def read(handler: Handler) -> Any:
    if handler.path.partition("?")[0] != "/v1/traces":
        raise Refused(HTTPStatus.NOT_FOUND, "used the wrong path; end the endpoint with /v1/traces")
    if not (is_json(handler) or "protobuf" in handler.headers.get_content_type()):
        why = "was neither protobuf nor JSON; set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"
        raise Refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, why)
    try:
        body = _unpacked(_body(handler), handler.headers.get("Content-Encoding", "identity"))
        if not is_json(handler):
            return ExportTraceServiceRequest.FromString(body)
        fields = json.loads(body, object_hook=_with_base64_ids)
        return json_format.ParseDict(
            fields, ExportTraceServiceRequest(), ignore_unknown_fields=True
        )
    except (OSError, h11.ProtocolError):
        raise Refused(HTTPStatus.BAD_REQUEST, "was cut short; check the exporter's log") from None
    except (DecodeError, json_format.Error, zlib.error, ValueError, TypeError, RecursionError):
        raise Refused(HTTPStatus.BAD_REQUEST, UNREADABLE) from None


def _body(handler: Handler) -> bytes:
    if handler.headers.get("Transfer-Encoding", "").lower() == "chunked":
        return _chunks(handler)
    if not (length := handler.headers.get("Content-Length", "")).isdecimal():
        raise Refused(
            HTTPStatus.LENGTH_REQUIRED, "had no Content-Length; send one, or use chunked encoding"
        )
    _check_size(int(length))
    return handler.rfile.read(int(length))


def _chunks(handler: Handler) -> bytes:
    parser, body = h11.Connection(h11.SERVER), bytearray()
    parser.receive_data(_CHUNKED_HEAD)  # the real one has been read
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(handler.rfile.read1())
        elif isinstance(event, h11.Data):
            body += event.data
            _check_size(len(body))
    handler.close_connection |= bool(parser.trailing_data[0])  # so the next is sent again
    return bytes(body)


def _unpacked(body: bytes, encoding: str) -> bytes:
    if encoding.lower() in ("gzip", "deflate"):
        body = zlib.decompressobj(wbits=47).decompress(body, MAX_BYTES + 1)
        _check_size(len(body))
    elif encoding.lower() not in ("identity", "none", ""):
        why = "had an unknown compression; set OTEL_EXPORTER_OTLP_COMPRESSION=gzip"
        raise Refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, why)
    return body


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BYTES:
        raise Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, TOO_LARGE)


def _with_base64_ids(fields: dict[str, Any]) -> dict[str, Any]:
    """OTLP writes ids in hex, where protobuf's own JSON has base64."""
    for key in _IDS:
        if fields.get(key):
            fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
    return fields
