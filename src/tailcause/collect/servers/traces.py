"""Picks the requests out of OpenTelemetry traces, with what vLLM, SGLang, TGI and Triton add."""

import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tailcause.model import routes
from tailcause.model.tables import ID_BYTES, MS, SECOND

_SERVER, _ERROR = 2, 2  # a span's kind, and its status
_MAX_NAME_CHARS, _MAX_ID_BYTES, _MAX_PARTS = 127, 8, 50_000
_HTTP_FAILURE = re.compile(r"(5\d\d|499)(\.0)?")
_MAX_KEYS = 50_000
_SGLANG_WAITS = ("prefill_waiting", "decode_waiting")
_RUST_UNITS_NS = {"ns": 1, "µs": 1000, "ms": MS, "s": SECOND}


@dataclass(frozen=True)
class Request:
    """Times are Unix nanoseconds. `columns` are those of the spans table.

    With a `root`, its queue time is in the spans below it, which may be sent after it.
    """

    name: str
    start_ns: int
    end_ns: int
    size: float
    columns: dict[str, int]
    root: "InnerSpan | None" = None
    ids: tuple[bytes, ...] = ()  # its trace's, and the server's own
    key: int | None = None  # the same if it is sent again; None with no id to tell by


@dataclass(frozen=True, slots=True)
class InnerSpan:
    """A span inside a request. Its times are when a wait began and ended, or 0."""

    id: bytes
    parent_id: bytes
    queued_ns: int = 0
    taken_ns: int = 0


class InnerSpans:
    """Keeps the latest, until their requests come."""

    def __init__(self) -> None:
        self._by_parent: OrderedDict[bytes, list[InnerSpan]] = OrderedDict()
        self._count = 0

    def add(self, part: InnerSpan) -> None:
        self._by_parent.setdefault(part.parent_id, []).append(part)
        self._count += 1
        while self._count > _MAX_PARTS:
            self._count -= len(self._by_parent.popitem(last=False)[1])

    def take_queue_ns(self, root: InnerSpan) -> int:
        """How long anything below it waited. Ranks, and an ensemble's models, wait side by side."""
        waits, left = [], [root]
        while left:
            part = left.pop()
            children = self._by_parent.pop(part.id, [])
            self._count -= len(children)
            left += children
            # A wait that begins on a model's span in Triton ends on its child, `compute`.
            computed = (one.taken_ns for one in children if one.taken_ns and not one.queued_ns)
            if part.queued_ns:
                waits.append((part.queued_ns, part.taken_ns or min(computed, default=0)))
        total_ns = reached_ns = 0
        for start_ns, end_ns in sorted(waits):
            total_ns += max(end_ns - max(start_ns, reached_ns), 0)
            reached_ns = max(reached_ns, end_ns)
        return total_ns


class Received:
    """The latest requests. An exporter sends a batch again if our answer was late or lost."""

    def __init__(self) -> None:
        self._older: set[int] = set()
        self._newer: set[int] = set()

    def is_new(self, request: Request) -> bool:
        if request.key is None:
            return True
        if request.key in self._newer or request.key in self._older:
            return False
        if len(self._newer) >= _MAX_KEYS:
            self._older, self._newer = self._newer, set()
        self._newer.add(request.key)
        return True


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


def claimed_pid(resource_spans: Any) -> int:
    """The pid that the spans' maker has in its own PID namespace, or 0. vLLM gives a string."""
    values = _values(resource_spans.resource.attributes)
    text = str(values.get("vllm.process_id", values.get("process.pid")))
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0


def read(resource_spans: Any) -> Iterator[Request | InnerSpan]:
    """One for each request, and the spans inside it that tell of its queue time."""
    resource = _values(resource_spans.resource.attributes)
    # vLLM and TGI also trace their start-up, their batches, and the HTTP call around a request.
    service = str(resource.get("service.name"))
    is_choosy = "vllm.process_id" in resource or service.startswith("text-generation-inference")
    for scope in resource_spans.scope_spans:
        for span in scope.spans:
            values = _values(span.attributes)
            is_known = span.name == "llm_request" or {"queue_time", "total_time"} <= values.keys()
            is_entry = span.kind == _SERVER or not span.parent_span_id
            if scope.scope.name == "triton-server":
                yield from _triton(span, values)
            elif "rid" in values and " Req " in f" {span.name}":  # SGLang's name has the id
                yield _request("request", span, values, _part(span))
            elif span.name in _SGLANG_WAITS:
                yield _part(span, span.start_time_unix_nano, span.end_time_unix_nano)
            elif "thread_label" in values:  # between SGLang's request and its wait
                yield _part(span)
            elif is_known or (is_entry and not is_choosy):
                yield _request(routes.of_name(span.name), span, values)


def _triton(span: Any, values: dict[str, Any]) -> Iterator[Request | InnerSpan]:
    """All its spans are of kind SERVER. The request is that of the model that the client called."""
    events = {event.name: event.time_unix_nano for event in span.events}
    part = _part(span, events.get("QUEUE_START", 0), events.get("COMPUTE_START", 0))
    if "triton.model_name" in values and not values.get("triton.trace_parent_id"):
        yield _request(str(values["triton.model_name"]), span, values, part)
    elif span.name != "InferRequest":
        yield part


def _part(span: Any, queued_ns: int = 0, taken_ns: int = 0) -> InnerSpan:
    ids = span.span_id[:_MAX_ID_BYTES], span.parent_span_id[:_MAX_ID_BYTES]
    return InnerSpan(*ids, queued_ns, taken_ns)


def _request(
    name: str, span: Any, values: dict[str, Any], root: InnerSpan | None = None
) -> Request:
    start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
    queue_ns = _number(values, "gen_ai.latency.time_in_queue") * SECOND
    # TGI gives a duration as Rust prints it.
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([nµm]?s)", str(values.get("queue_time"))):
        queue_ns = float(match[1]) * _RUST_UNITS_NS[match[2]]
    first_token_ns = _number(values, "gen_ai.latency.time_to_first_token") * SECOND
    statuses = (str(values.get(x)) for x in ("http.response.status_code", "http.status_code"))
    columns = {
        "failed": int(span.status.code == _ERROR or any(map(_HTTP_FAILURE.fullmatch, statuses))),
        "queue_ns": min(_whole(queue_ns), end_ns - start_ns),
        "first_token_ns": min(_whole(first_token_ns), end_ns - start_ns),
        "tokens": _whole(
            _number(values, "gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens")
        ),
    }
    size = _number(values, "gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens")
    texts = (
        span.trace_id.hex(),
        *map(values.get, ("gen_ai.request.id", "rid", "triton.request_id")),
    )
    ids = tuple(str(text).encode()[:ID_BYTES] for text in texts if text)
    key = hash((span.trace_id, span.span_id, start_ns, end_ns)) if span.span_id else None
    return Request(name[:_MAX_NAME_CHARS], start_ns, end_ns, size, columns, root, ids, key)
