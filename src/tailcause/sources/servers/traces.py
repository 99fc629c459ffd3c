"""Picks the requests out of OpenTelemetry traces, with what vLLM, SGLang and Triton add."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tailcause.model.tables import SECOND

_SERVER = 2
_MAX_NAME_CHARS = 127


@dataclass(frozen=True)
class Request:
    """Times are Unix nanoseconds. `columns` are those of the spans table."""

    name: str
    start_ns: int
    end_ns: int
    size: float
    columns: dict[str, int]


def _values(attributes: Iterable[Any]) -> dict[str, Any]:
    kinds = ((pair, pair.value.WhichOneof("value")) for pair in attributes)
    return {pair.key: getattr(pair.value, kind) for pair, kind in kinds if kind}


def _number(values: dict[str, Any], *keys: str) -> float:
    found = (values.get(key) for key in keys)
    return next(
        (float(v) for v in found if isinstance(v, int | float) and 0 <= v < 2**31), math.nan
    )


def _whole(value: float) -> int:
    return int(value) if value > 0 else 0


def requests(export: Any) -> Iterator[Request]:
    """Takes an ExportTraceServiceRequest. Spans inside a request are left out."""
    for resource in export.resource_spans:
        pid = _whole(_number(_values(resource.resource.attributes), "process.pid"))
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            values = _values(span.attributes)
            events = {event.name: event.time_unix_nano for event in span.events}
            if name := _request_name(span, values, events):
                yield _request(name[:_MAX_NAME_CHARS], span, values, events, pid)


def _request_name(span: Any, values: dict[str, Any], events: dict[str, int]) -> str | None:
    if "QUEUE_START" in events:  # Triton's span for the model, inside InferRequest
        return str(values.get("triton.model_name", span.name))
    if "rid" in values and " Req " in f" {span.name}":  # SGLang puts the request's id in the name
        return "request"
    is_entry = span.kind == _SERVER or not span.parent_span_id or span.name == "llm_request"
    return span.name if is_entry and span.name != "InferRequest" else None


def _request(
    name: str, span: Any, values: dict[str, Any], events: dict[str, int], pid: int
) -> Request:
    start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
    queue_ns = _number(values, "gen_ai.latency.time_in_queue") * SECOND
    if {"QUEUE_START", "COMPUTE_START"} <= events.keys():
        queue_ns = events["COMPUTE_START"] - events["QUEUE_START"]
    first_token_ns = _number(values, "gen_ai.latency.time_to_first_token") * SECOND
    columns = {
        "pid": pid,
        "queue_ns": min(_whole(queue_ns), end_ns - start_ns),
        "first_token_ns": min(_whole(first_token_ns), end_ns - start_ns),
        "tokens": _whole(
            _number(values, "gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens")
        ),
    }
    size = _number(values, "gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens")
    return Request(name, start_ns, end_ns, size, columns)
