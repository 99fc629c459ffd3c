"""Distributed traces. A request is a span with no parent in the file."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tailcause.importers import cells
from tailcause.importers.json_text import Record, objects
from tailcause.importers.layout import Layout
from tailcause.importers.sheet import Sheet, find

_ENTRY = "[25]$|(span_kind_|SpanKind.)?(server|consumer)$"
_TAGS = {
    "http.response.status_code": "status",
    "http.status_code": "status",
    "gen_ai.latency.time_to_first_token": "first_token_s",
    "gen_ai.latency.time_in_queue": "queue_s",
    "gen_ai.usage.prompt_tokens": "size",
    "gen_ai.usage.input_tokens": "size",
    "gen_ai.usage.completion_tokens": "tokens",
    "gen_ai.usage.output_tokens": "tokens",
}


def _add_tags(span: Record, tags: Record) -> None:
    for key in tags.keys() & _TAGS.keys():
        span[_TAGS[key]] = tags[key]
    if tags.get("error", False) not in ("false", False) or tags.get("otel.status_code") == "ERROR":
        span["error"] = True


def _otlp_spans(batch: Record) -> Iterator[Record]:
    """Jaeger's v3 API wraps it in `result`, and Tempo in `trace`, or calls the list `batches`."""
    batch = batch.get("result") or batch.get("trace") or batch
    for resource in _first(batch, "resourceSpans", "resource_spans", "batches") or ():
        scopes = _first(resource, "scopeSpans", "scope_spans", "instrumentationLibrarySpans")
        for span in (span for scope in scopes or () for span in scope.get("spans") or ()):
            span = _camel(span) if "span_id" in span else span
            if (span.pop("status", None) or {}).get("code") in (2, "STATUS_CODE_ERROR"):
                span["error"] = True
            for one in span.get("attributes") or ():
                if role := _TAGS.get(one.get("key")):
                    span[role] = next(iter((one.get("value") or {}).values()), None)
            span["id"], span["parentId"] = span.get("spanId"), span.get("parentSpanId")
            yield span


def _first(record: Record, *keys: str) -> Any:
    return next(filter(None, map(record.get, keys)), None)


def _camel(span: Record) -> Record:
    return {key[:1] + key.title().replace("_", "")[1:]: value for key, value in span.items()}


def _jaeger_spans(found: Record) -> Iterator[Record]:
    for trace in objects(found.get("data")) or [found]:
        for span in trace.get("spans") or ([trace] if "spanID" in trace else []):
            if tags := {one.get("key"): one.get("value") for one in span.get("tags") or ()}:
                _add_tags(span, tags)
                span["kind"] = tags.get("span.kind")
            parent, trace_id = span.get("parentSpanID"), span.get("traceID")
            for one in span.get("references") or ():
                parent = one.get("spanID") if one.get("traceID", trace_id) == trace_id else parent
            span["id"], span["parentId"] = span.get("spanID"), parent
            yield span


def _zipkin_span(span: Record) -> tuple[Record]:
    if tags := span.get("tags"):
        _add_tags(span, tags)
    elif notes := span.get("binaryAnnotations"):  # version 1
        _add_tags(span, {one.get("key"): one.get("value") for one in notes})
    return (span,)


def _printed_span(span: Record) -> tuple[Record]:
    context, status = span.get("context") or {}, span.pop("status", None) or {}
    span["trace_id"], span["id"] = context.get("trace_id"), context.get("span_id")
    tags = span.get("attributes") or {}
    _add_tags(span, tags | {"otel.status_code": status.get("status_code")})
    return (span,)


def _requests(sheet: Sheet) -> Sheet:
    trace, own, parent = (
        cells.text(sheet[find(sheet.columns, [x]) or ""]) for x in ("trace_id", "id", "parent_id")
    )
    key, parent_key = (pc.binary_join_element_wise(trace, x, " ") for x in (own, parent))
    is_root = cells.mask(pc.equal(pc.ascii_ltrim(parent, "0"), ""))
    is_inside = ~is_root & cells.mask(pc.and_(pc.is_in(parent_key, key), pc.not_equal(own, parent)))
    sheet = sheet.with_columns(key=key).without(is_inside, "child spans")
    # One whose parent is elsewhere is a request if a server took it, and else a part of one.
    is_entry = cells.matches(sheet["kind"], _ENTRY)
    if (is_request := is_entry | is_root[~is_inside]).any():
        sheet = sheet.without(~is_request, "spans whose request is not in the file")
    # A client and its server may share a span's id. The client's part is the longer.
    keys, places = cells.distinct(sheet["key"])
    if len(keys) == len(sheet):
        return sheet
    order = np.argsort(-np.nan_to_num(cells.numbers(sheet, "duration")), kind="stable")
    is_again = np.ones(len(sheet), bool)
    is_again[order[np.unique(places[order], return_index=True)[1]]] = False
    return sheet.without(is_again, "repeated spans")


_ZIPKIN = Layout(
    "Zipkin's spans",
    {
        "start": "timestamp start_time start_time_unix_nano",
        "end": "end_time_unix_nano end_time",
        "duration": "duration",
        "name": "name operation_name",
        "id": "trace_id",
        "error": "error",
        "status": "status",
        "first_token": "first_token_s",
        "queue": "queue_s",
        "size": "size",
        "tokens": "tokens",
    },
    "trace_id id timestamp duration "
    "local_endpoint|remote_endpoint|annotations|binary_annotations|parent_id|kind",
    unit="us",
    rows=_zipkin_span,
    inside='"traceId"',
    prepare=_requests,
    needs="trace_id id parent_id kind duration",
)
LAYOUTS = (
    replace(
        _ZIPKIN,
        title="OTLP traces",
        marks="resource_spans|result_resource_spans|trace_resource_spans|batches",
        rows=_otlp_spans,
        inside='"spans"',
    ),
    replace(
        _ZIPKIN,
        title="Jaeger's traces",
        marks="data|spans|span_id",
        rows=_jaeger_spans,
        inside='"spanID"',
    ),
    replace(
        _ZIPKIN,
        title="OpenTelemetry's console output",
        marks="context_trace_id context_span_id start_time end_time",
        rows=_printed_span,
        inside="",
    ),
    _ZIPKIN,
)
