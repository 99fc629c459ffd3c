"""Prometheus metrics and a health check. Every label has a bounded set of values."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product

import numpy as np
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tailcause._http import Handler, Server
from tailcause.model.causes import CAUSES
from tailcause.model.tables import SECOND, Floats
from tailcause.model.updates import Update
from tailcause.report.interference import Interference

_MAX_JOBS, _MAX_SERIES, _MAX_SERIES_A_JOB, _OTHER = 100, 200, 50, "(other)"
_BUCKETS_S = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, np.inf])
_IDLE_S, _HIDDEN = 900, "(hidden)"


class Metrics(Collector):
    def __init__(self, *, shows_names: bool = True) -> None:
        self._shows_names = shows_names
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="tailcause", registry=registry)
        labels = ["workload", "cause"]  # Prometheus keeps `job` for the scrape target
        self._incidents = Counter(
            "tailcause_incidents", "Incidents, by their first verdict.", labels, registry=registry
        )
        self._lost = Counter(
            "tailcause_lost_seconds", "Latency lost in closed incidents.", labels, registry=registry
        )
        self.dropped = Counter(
            "tailcause_dropped_events", "What the agent lost.", ["what"], registry=registry
        )
        self.gpus: list[str] = []
        self._jobs: dict[str, float] = {}  # when each was last heard of
        self._histograms: dict[tuple[str, str], tuple[Floats, float]] = {}
        self.interference = Interference()
        self._open: dict[str, tuple[str, str]] = {}
        registry.register(self)

    def _job(self, job: str) -> str:
        if not self._shows_names:
            return _HIDDEN
        if job not in self._jobs and len(self._jobs) >= _MAX_JOBS:
            return _OTHER
        self._jobs[job] = time.monotonic()
        return job

    def forget_idle_jobs(self) -> None:
        """Makes room for the jobs that come after them."""
        for job in [j for j, heard in self._jobs.items() if time.monotonic() - heard > _IDLE_S]:
            del self._jobs[job]
            self._histograms = {k: v for k, v in self._histograms.items() if k[0] != job}
            for counter, cause in product((self._incidents, self._lost), CAUSES):
                with suppress(KeyError):
                    counter.remove(job, cause)

    def observe(self, job: str, name: str, dur_ns: Floats) -> None:
        key = (self._job(job), name if self._shows_names else _HIDDEN)
        if key not in self._histograms:
            if sum(known == key[0] for known, _ in self._histograms) >= _MAX_SERIES_A_JOB:
                key = (key[0], _OTHER)
            if key not in self._histograms and len(self._histograms) >= _MAX_SERIES:
                key = (_OTHER, _OTHER)
        counts, total_s = self._histograms.get(key, (np.zeros(len(_BUCKETS_S)), 0))
        added = np.bincount(np.searchsorted(_BUCKETS_S, dur_ns / SECOND), minlength=len(_BUCKETS_S))
        self._histograms[key] = (counts + added, total_s + float(dur_ns.sum()) / SECOND)

    def publish(self, update: Update) -> None:
        job, causes = self._job(update.job), update.incident.causes
        if update.state == "open":
            self._incidents.labels(job, causes[0].cause).inc(not update.is_worse)
            self._open[update.incident.id] = (job, causes[0].cause)
            return
        self._open.pop(update.incident.id, None)
        self.interference.note(update.job, update.incident)
        for cause in causes:
            lost_s = max(cause.excess_ms or 0, 0) / 1000
            self._lost.labels(job, cause.cause).inc(lost_s)

    def collect(self) -> Iterable[Metric]:
        latency = HistogramMetricFamily(
            "tailcause_span_seconds", "Spans' durations.", labels=["workload", "name"]
        )
        for key, (counts, total_s) in self._histograms.copy().items():
            edges = (f"{edge:g}".replace("inf", "+Inf") for edge in _BUCKETS_S)
            latency.add_metric(
                key, list(zip(edges, counts.cumsum().tolist(), strict=True)), total_s
            )
        ongoing = GaugeMetricFamily(
            "tailcause_open_incidents", "Incidents that go on.", labels=["workload", "cause"]
        )
        keys = list(self._open.copy().values())
        for key in set(keys):
            ongoing.add_metric(key, keys.count(key))
        return [latency, ongoing, *self._interference()]

    def _interference(self) -> Iterator[Metric]:
        text = "The share of five minutes that the worst-hit job lost to neighbours or hardware."
        yield GaugeMetricFamily("tailcause_node_interference", text, self.interference.level())
        by_gpu = GaugeMetricFamily("tailcause_gpu_interference", text, labels=["gpu_uuid"])
        for uuid in self.gpus:
            by_gpu.add_metric([uuid], self.interference.level(uuid))
        yield by_gpu


def serve(metrics: Metrics, address: str, is_healthy: Callable[[], bool]) -> Server:
    class Routes(Handler):
        def do_GET(self) -> None:
            if self.path == "/metrics":
                self.reply(200, CONTENT_TYPE_LATEST, generate_latest(metrics.registry))
            elif self.path != "/healthz":
                self.reply(404, "text/plain", b"try /metrics or /healthz\n")
            elif is_healthy():
                self.reply(200, "text/plain", b"ok\n")
            else:
                self.reply(503, "text/plain", b"collection has stalled\n")

    return Server(address, Routes)
