"""Prometheus metrics and a health check. Every label has a bounded set of values."""

import time
from collections import Counter as Tally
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
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tailcause._http import Handler, Server
from tailcause.model import routes
from tailcause.model.causes import CAUSES
from tailcause.model.tables import SECOND, Floats
from tailcause.model.updates import Update
from tailcause.report.interference import Interference

_MAX_JOBS, _MAX_SERIES, _MAX_SERIES_A_JOB, _OTHER = 100, 200, 50, "(other)"
_STEPS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)  # so a quantile is at most a third off
_BUCKETS_S = np.r_[np.outer(10.0 ** np.arange(-3, 2), _STEPS).ravel().round(6), 100, np.inf]
_IDLE_S, _STALE_S, _HIDDEN = 900, 20, "(hidden)"
_UTILISATION, _BURN = "tailcause_utilisation", "tailcause_slo_burn_rate"
_GAUGES = {
    _UTILISATION: ("Utilisation of the server's bottleneck resource, from 0 to 1.", ["workload"]),
    _BURN: ("Error budget burn rate; 1 uses up exactly the budget.", ["workload", "window"]),
}


class Metrics(Collector):
    def __init__(self, *, shows_names: bool = True) -> None:
        self._shows_names = shows_names
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="tailcause", registry=registry)
        labels = ["workload", "cause"]  # Prometheus keeps `job` for the scrape target
        self._incidents = Counter(
            "tailcause_incidents",
            "Incidents, by the cause first reported.",
            labels,
            registry=registry,
        )
        self._lost = Counter(
            "tailcause_lost_seconds", "Latency lost in closed incidents.", labels, registry=registry
        )
        self.dropped = Counter(
            "tailcause_dropped_events",
            "Events that tailcause dropped.",
            ["what"],
            registry=registry,
        )
        self.gpus: list[str] = []
        self._jobs: dict[str, float] = {}  # when each was last heard of
        self._histograms: dict[tuple[str, str], tuple[Floats, float, int]] = {}
        # Each value with when it was set.
        self._gauges: dict[str, dict[tuple[str, ...], tuple[float, float]]] = {
            name: {} for name in _GAUGES
        }
        self._progress: dict[str, float] = {}
        self.interference = Interference()
        self._open: dict[str, tuple[str, str, str]] = {}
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
        for name, values in self._gauges.items():
            self._gauges[name] = {
                k: v for k, v in values.items() if time.monotonic() - v[1] < _STALE_S
            }
        for job in [j for j, heard in self._jobs.items() if time.monotonic() - heard > _IDLE_S]:
            del self._jobs[job]
            self._progress.pop(job, None)
            self._histograms = {k: v for k, v in self._histograms.items() if k[0] != job}
            for counter, cause in product((self._incidents, self._lost), CAUSES):
                with suppress(KeyError):
                    counter.remove(job, cause)

    def observe(self, job: str, name: str, dur_ns: Floats, failed: int = 0) -> None:
        key = (self._job(job), name if self._shows_names else _HIDDEN)
        if key not in self._histograms:
            if sum(known == key[0] for known, _ in self._histograms) >= _MAX_SERIES_A_JOB:
                key = (key[0], _OTHER)
            if key not in self._histograms and len(self._histograms) >= _MAX_SERIES:
                key = (_OTHER, _OTHER)
        if failed < len(dur_ns) and not routes.is_check(name):
            self._progress[self._job(job)] = time.monotonic()
        counts, total_s, failures = self._histograms.get(key, (np.zeros(len(_BUCKETS_S)), 0, 0))
        added = np.bincount(np.searchsorted(_BUCKETS_S, dur_ns / SECOND), minlength=len(_BUCKETS_S))
        total_s += float(dur_ns.sum()) / SECOND
        self._histograms[key] = (counts + added, total_s, failures + failed)

    def set_utilisation(self, job: str, share: float | None) -> None:
        self._set(_UTILISATION, (job,), share)

    def set_burn(self, job: str, rates: dict[str, float]) -> None:
        for window, rate in rates.items():
            self._set(_BURN, (job, window), rate)

    def _set(self, gauge: str, key: tuple[str, ...], value: float | None) -> None:
        if value is not None:
            self._gauges[gauge][key] = value, time.monotonic()

    def publish(self, update: Update) -> None:
        job, causes = self._job(update.job), update.incident.causes
        if update.state == "open":
            self._incidents.labels(job, causes[0].cause).inc(not update.is_worse)
            self._open[update.incident.id] = (job, causes[0].cause, update.incident.method)
            return
        self._open.pop(update.incident.id, None)
        self.interference.note(update.job, update.incident)
        for cause in causes:
            lost_s = max(cause.excess_ms or 0, 0) / 1000
            self._lost.labels(job, cause.cause).inc(lost_s)

    def collect(self) -> Iterable[Metric]:
        latency = HistogramMetricFamily(
            "tailcause_span_seconds",
            "Durations of steps and requests.",
            labels=["workload", "name"],
        )
        failed = CounterMetricFamily(
            "tailcause_spans_failed", "Steps and requests that failed.", labels=["workload", "name"]
        )
        for key, (counts, total_s, failures) in self._histograms.copy().items():
            failed.add_metric(key, failures)
            edges = (f"{edge:g}".replace("inf", "+Inf") for edge in _BUCKETS_S)
            latency.add_metric(
                key, list(zip(edges, counts.cumsum().tolist(), strict=True)), total_s
            )
        ongoing = GaugeMetricFamily(
            "tailcause_open_incidents", "Incidents still open.", labels=["workload", "cause"]
        )
        outages = GaugeMetricFamily(
            "tailcause_open_outages", "Outages still open.", labels=["workload", "kind"]
        )
        still = list(self._open.copy().values())
        for (job, cause), count in Tally(one[:2] for one in still).items():
            ongoing.add_metric((job, cause), count)
        for (job, method), count in Tally(one[::2] for one in still).items():
            if method in ("hang", "failures", "exit"):
                outages.add_metric((job, method), count)
        text = "Seconds since a step or request last succeeded."
        progress = GaugeMetricFamily("tailcause_seconds_since_progress", text, labels=["workload"])
        for job, ended_s in self._progress.copy().items():
            progress.add_metric([job], time.monotonic() - ended_s)
        return [latency, failed, ongoing, outages, progress, *self._levels(), *self._interference()]

    def _levels(self) -> Iterator[Metric]:
        """Jobs that share a label show their highest."""
        for name, (text, labels) in _GAUGES.items():
            highest: dict[tuple[str, ...], float] = {}
            for (job, *rest), (value, _) in self._gauges[name].copy().items():
                shown = job if job in self._jobs else _OTHER if self._shows_names else _HIDDEN
                highest[(shown, *rest)] = max(value, highest.get((shown, *rest), 0))
            family = GaugeMetricFamily(name, text, labels=labels)
            for key, value in highest.items():
                family.add_metric(key, value)
            yield family

    def _interference(self) -> Iterator[Metric]:
        text = (
            "Fraction of the last five minutes that the worst-hit job lost to other processes or "
            "hardware."
        )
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
