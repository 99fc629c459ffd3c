"""Scrapes a server's Prometheus metrics. They locate a slow interval, never a request."""

import math
import threading
import time
import urllib.request
from collections import Counter, deque
from dataclasses import dataclass
from http.client import HTTPException

from prometheus_client.parser import text_string_to_metric_families

from tailcause._http import host_of
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, SECOND
from tailcause.sources.sink import Sink

_PERIOD_S, _TIMEOUT_S, _MAX_BYTES = 1, 5, 16 << 20


@dataclass(frozen=True)
class Latency:
    """The metrics whose growth gives a mean latency, and the mean queue time within it."""

    name: str
    total: str
    count: str
    queue_total: str = ""
    queue_count: str = ""
    unit_ns: int = SECOND
    per_request: str = ""  # the mean size, as a total over the same count


def histogram(name: str, metric: str, queue: str = "", size: str = "") -> Latency:
    unit_ns = MS if metric.endswith(("_ms", "_milliseconds")) else SECOND
    return Latency(
        name,
        f"{metric}_sum",
        f"{metric}_count",
        f"{queue}_sum",
        f"{queue}_count",
        unit_ns,
        f"{size}_sum",
    )


_KNOWN = [
    latency
    for server, queue in (
        ("vllm", "vllm:request_queue_time_seconds"),
        ("sglang", "sglang:queue_time_seconds"),
    )
    for latency in (
        histogram(
            "request",
            f"{server}:e2e_request_latency_seconds",
            queue,
            f"{server}:request_generation_tokens",
        ),
        histogram("first token", f"{server}:time_to_first_token_seconds"),
        histogram("between tokens", f"{server}:inter_token_latency_seconds"),
    )
] + [
    Latency(
        "request",
        "nv_inference_request_duration_us",
        "nv_inference_request_success",
        "nv_inference_queue_duration_us",
        "nv_inference_request_success",
        1000,
    )
]
_GAUGES = {
    "vllm:num_requests_waiting": Signal.REQUESTS_WAITING,
    "sglang:num_queue_reqs": Signal.REQUESTS_WAITING,
    "nv_inference_pending_request_count": Signal.REQUESTS_WAITING,
    "vllm:kv_cache_usage_perc": Signal.KV_CACHE_USED,
    "vllm:gpu_cache_usage_perc": Signal.KV_CACHE_USED,
    "sglang:token_usage": Signal.KV_CACHE_USED,
}
_PREEMPTIONS = "vllm:num_preemptions"


def totals(text: str) -> dict[str, float]:
    """Each metric, summed over its labels. Buckets are most of a page, and we need none."""
    lines = (
        line for line in text.splitlines() if "_bucket{" not in line and not line.startswith("#")
    )
    sums: Counter[str] = Counter()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if math.isfinite(sample.value):
                sums[sample.name.removesuffix("_total")] += sample.value  # type: ignore[assignment]
    return dict(sums)


class Intervals:
    """Turns successive scrapes into one row for each latency and interval."""

    def __init__(self, sink: Sink, server: str, metric: str | None) -> None:
        self._sink, self._server = sink, server
        self._latencies = [histogram(metric, metric)] if metric else _KNOWN
        self._before: dict[str, float] = {}

    def add(self, t_ns: int, now: dict[str, float]) -> None:
        grown = {name: now[name] - total for name, total in self._before.items() if name in now}
        self._before = now
        is_known = any(latency.total in now for latency in self._latencies)
        self._sink.unobserved(
            "scrape",
            "" if is_known else "no known latency histogram; name one with --scrape-metric",
        )
        for name, signal in _GAUGES.items():
            if name in now:
                self._sink.gauge(signal, t_ns, now[name], self._server)
        if _PREEMPTIONS in now:
            self._sink.counter(Signal.PREEMPTIONS, t_ns, now[_PREEMPTIONS], self._server)
        for latency in self._latencies:
            count, total = (
                grown.get(latency.count, 0),
                grown.get(latency.total, 0) * latency.unit_ns,
            )
            # Totals fall when the server restarts.
            if 1 <= count < 2**31 and 0 < total / count < 86_400 * SECOND:
                queue = (
                    grown.get(latency.queue_total, 0)
                    * latency.unit_ns
                    / max(grown.get(latency.queue_count, 0), 1)
                )
                queue_ns = int(min(max(queue, 0), total / count))
                size = grown.get(latency.per_request, math.nan) / count
                self._sink.add_span(
                    latency.name,
                    t_ns - int(total / count),
                    t_ns,
                    size,
                    count=int(count),
                    queue_ns=queue_ns,
                )


class Scrape:
    period_ns = 250 * MS

    def __init__(self, sink: Sink, url: str, metric: str | None) -> None:
        self._sink, self._url = sink, url
        self._intervals = Intervals(sink, host_of(url), metric)
        self._results: deque[tuple[int, dict[str, float] | str]] = deque(maxlen=1000)
        self._has_answered = False
        self._stop = threading.Event()
        threading.Thread(target=self._run, name="scrape", daemon=True).start()

    def _run(self) -> None:
        # The server is on this host, so a proxy from the environment is not meant for it.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while not self._stop.is_set():
            try:
                with opener.open(self._url, timeout=_TIMEOUT_S) as response:
                    page = response.read(_MAX_BYTES).decode(errors="replace")
                self._results.append((time.monotonic_ns(), totals(page)))
            except (OSError, HTTPException, ValueError, IndexError) as error:
                self._results.append((time.monotonic_ns(), str(error)))
            self._stop.wait(_PERIOD_S)

    def poll(self, now_ns: int) -> None:
        while self._results:
            t_ns, result = self._results.popleft()
            if isinstance(result, dict):
                self._has_answered = True
                self._intervals.add(t_ns, result)
            elif not self._has_answered:  # later, the next scrape covers the gap
                self._sink.unobserved("scrape", f"it failed ({result}); check the URL")

    def close(self) -> None:
        self._stop.set()
        self.poll(0)
