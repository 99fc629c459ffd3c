"""The published method: rank metrics by their spike and their lagged correlation with latency."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tailcause.diagnosis.detect import Detection
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.window import Window
from tailcause.model.advice import ADVICE
from tailcause.model.findings import Cause, CauseName
from tailcause.model.signals import THROTTLE_REASONS, Signal
from tailcause.model.tables import BIN_NS, MS, SECOND, Floats, Ints, Mask, State, Table, Use

_WINDOW_NS, _BASELINE_NS, _MAX_LAG_NS = 5 * SECOND, 30 * SECOND, 200 * MS
_SIGMAS, _MIN_CORRELATION = 3, 0.3
_SMOOTHING_NS = 100 * MS
_MAX_POINTS = 20_000
_MAX_SAMPLE_AGE_NS = 30 * SECOND


@dataclass(frozen=True)
class _Metric:
    """`noise` is the least spread to assume: a flat baseline would make any blip a spike."""

    cause: CauseName
    text: str
    noise: float
    falls: bool = False


_SIGNALS = {
    Signal.SWITCHES: _Metric("cpu_contention", "context switches", 200),
    Signal.RUNQ_DELAY: _Metric("cpu_contention", "run-queue delay", 0.02),
    Signal.CPU_PRESSURE: _Metric("cpu_contention", "CPU pressure", 0.02),
    Signal.THROTTLED: _Metric("cpu_throttling", "throttled time", 0.005),
    Signal.STEAL: _Metric("cpu_steal", "steal", 0.03),
    Signal.NET_RX_RATE: _Metric("network_contention", "NET_RX softirqs", 100),
    Signal.NET_RX_SHARE: _Metric("network_contention", "NET_RX time", 0.005),
    Signal.RDMA_WAIT: _Metric("network_contention", "RDMA transmit waits", 3e4),
    Signal.RDMA_CONGESTION: _Metric("network_contention", "RDMA congestion notices", 30),
    Signal.DISK_BYTES: _Metric("io_pressure", "disk throughput", 2e6),
    Signal.IO_PRESSURE: _Metric("io_pressure", "I/O pressure", 0.02),
    Signal.MEMORY_PRESSURE: _Metric("memory_pressure", "memory pressure", 0.005),
    Signal.REQUESTS_WAITING: _Metric("queueing", "the number of waiting requests", 0.5),
    Signal.PREEMPTIONS: _Metric("queueing", "preemptions", 0.1),
    Signal.GPU_SM_CLOCK: _Metric("gpu_throttling", "the SM clock", 15, falls=True),
    Signal.GPU_TEMPERATURE: _Metric("gpu_throttling", "GPU temperature", 2),
    Signal.GPU_MEMORY_USED: _Metric("gpu_contention", "GPU memory in use", 5e7),
    Signal.GPU_UTIL: _Metric("gpu_contention", "GPU utilisation", 5),
    Signal.PCIE_TX: _Metric("pcie_pressure", "PCIe traffic from the GPU", 2e8),
    Signal.PCIE_RX: _Metric("pcie_pressure", "PCIe traffic to the GPU", 2e8),
}
_USAGE = [
    (Use.LINK_QUEUE, "peak", _Metric("network_contention", "NIC queue length", 50)),
    (Use.DISK_SUBMIT, "amount", _Metric("io_pressure", "block I/O", 2e6)),
    (Use.DISK_DONE, "amount", _Metric("io_pressure", "the disk queue", 0.05 * SECOND)),
]


def correlate(scene: Scene, spans: Table, detection: Detection, rows: Ints) -> list[Cause]:
    # A mean of many requests stands for all the time since the one before.
    since_ns = np.where(
        spans["count"][rows] > 0, spans["end_ns"][np.maximum(rows - 1, 0)], spans["end_ns"][rows]
    )
    slow = Window(np.minimum(spans["start_ns"][rows], since_ns), spans["end_ns"][rows])
    first_ns = max(slow.start_ns - _BASELINE_NS, int(spans["start_ns"].min()))
    last_ns = min(slow.end_ns + _BASELINE_NS // 3, int(spans["end_ns"].max()))
    scene = scene.around(first_ns, last_ns)
    step_ns = max(BIN_NS, (last_ns - first_ns) // _MAX_POINTS)
    edges_ns = np.arange(first_ns, last_ns + step_ns, step_ns)
    t_ns = edges_ns[1:] - step_ns // 2
    # Each instant belongs to the next span to end.
    span = np.searchsorted(spans["end_ns"], t_ns).clip(0, len(spans) - 1)
    dur_ns = spans["end_ns"][span] - spans["start_ns"][span]
    latency = np.log(np.maximum(dur_ns / detection.expected_ns[span], 1))
    width = max(_SMOOTHING_NS // step_ns, 1)
    latency = _smooth(latency, width)
    is_slow = slow.overlap_ns(edges_ns[:-1], edges_ns[1:]) > 0
    in_window = (t_ns > slow.start_ns - _WINDOW_NS // 2) & (t_ns < slow.end_ns + _WINDOW_NS // 2)

    best: dict[CauseName, Cause] = {}
    for metric, resource, raw in _metrics(scene, edges_ns):
        if scene.telemetry.origin.ledger_source == "none" and not _could_show(
            scene, metric, resource, slow
        ):
            continue
        values = _smooth(-raw if metric.falls else raw, width)
        sigmas = _spike(values, is_slow, detection.is_normal[span], metric.noise)
        if sigmas < _SIGMAS:
            continue
        correlation, lag = _lagged(latency[in_window], values[in_window], _MAX_LAG_NS // step_ns)
        confidence = round((sigmas / (sigmas + _SIGMAS) + correlation) / 2, 2)
        if correlation >= _MIN_CORRELATION and (
            metric.cause not in best or confidence > best[metric.cause].confidence
        ):
            evidence = (
                f"{metric.text} {'fell' if metric.falls else 'rose'} by {sigmas:.0f} sigma, and "
                f"correlates {correlation:.2f} with latency at a lag of {lag * step_ns // MS} ms"
            )
            best[metric.cause] = Cause(
                cause=metric.cause,
                excess_ms=None,
                confidence=confidence,
                evidence=(evidence,),
                advice=ADVICE[metric.cause],
                gpu_uuid=resource if metric.cause.startswith(("gpu", "pcie")) else None,
            )
    nothing = ("no recorded metric rose with the latency",)
    return sorted(best.values(), key=lambda cause: -cause.confidence) or [
        Cause(
            cause="unknown",
            excess_ms=None,
            confidence=0,
            evidence=nothing,
            advice=ADVICE["unknown"],
        )
    ]


def _could_show(scene: Scene, metric: _Metric, gpu: str, slow: Window) -> bool:
    """Guards for nvidia-smi's logs, which are coarse and have no ledger to correct them."""
    signals = (Signal.GPU_REASONS, Signal.GPU_UTIL, Signal.GPU_SM_CLOCK, Signal.GPU_MEMORY_USED)
    reasons, use, *_ = found = [scene.telemetry.series(signal).get(gpu) for signal in signals]
    gaps_ns = [np.median(np.diff(s["t_ns"])) for s in found if s is not None and len(s) > 1]
    if gaps_ns and min(gaps_ns) > slow.end_ns - slow.start_ns:
        return False
    if metric.cause != "gpu_throttling":
        return True
    # A GPU that waits for its host lowers its clock too.
    if reasons is not None:
        is_throttled = reasons["value"].astype(np.int64) & sum(THROTTLE_REASONS.values()) > 0
        return (slow.mean(reasons, is_throttled) or 0) > 0.1
    during = slow.mean(use)
    return use is None or during is None or during > 0.7 * float(np.median(use["value"]))


def _metrics(scene: Scene, edges_ns: Ints) -> Iterator[tuple[_Metric, str, Floats]]:
    """Each metric on the grid, with NaN where it was not measured."""
    telemetry = scene.telemetry
    t_ns = (edges_ns[1:] + edges_ns[:-1]) // 2
    idle_gpus = {
        label.text
        for label in telemetry.labels.values()
        if label.kind == "gpu" and telemetry.target_pids and label.id not in scene.gpus
    }
    for signal, metric in _SIGNALS.items():
        for resource, samples in telemetry.series(signal).items():
            if resource not in idle_gpus:
                at = np.searchsorted(samples["t_ns"], t_ns).clip(0, len(samples) - 1)
                is_near = np.abs(samples["t_ns"][at] - t_ns) < _MAX_SAMPLE_AGE_NS
                yield metric, resource, np.where(is_near, samples["value"][at], np.nan)
    for kind, column, metric in _USAGE if scene.has_probes else ():
        rows = scene.usage(kind, int(edges_ns[0]), int(edges_ns[-1]))
        totals = np.histogram(rows["start_ns"], edges_ns, weights=rows[column].astype(float))[0]
        yield metric, "", totals / (np.diff(edges_ns) / SECOND)
    # A resting recorder reads cpu.stat too rarely for a correlation.
    if (is_throttled := telemetry["ledger"]["state"] == State.THROTTLED).any():
        rows = telemetry["ledger"].compress(is_throttled)
        stopped_ns = Window(rows["start_ns"], rows["end_ns"]).overlap_ns(
            edges_ns[:-1], edges_ns[1:]
        )
        yield _SIGNALS[Signal.THROTTLED], "", stopped_ns / np.diff(edges_ns)


def _smooth(values: Floats, width: int) -> Floats:
    padded = np.pad(values, (width // 2, (width - 1) // 2), "edge")
    return np.asarray(np.convolve(padded, np.full(width, 1 / width), "valid"), float)


def _spike(values: Floats, is_slow: Mask, is_normal: Mask, noise: float) -> float:
    during, baseline = (values[mask & np.isfinite(values)] for mask in (is_slow, is_normal))
    if not len(during) or len(baseline) < 3:
        return 0
    # Trimmed, as a neighbour may have been busy earlier without hurting.
    baseline = np.clip(baseline, *np.quantile(baseline, [0.1, 0.9]))
    return float((np.quantile(during, 0.8) - baseline.mean()) / max(baseline.std(), noise))


def _lagged(latency: Floats, values: Floats, max_lag: int) -> tuple[float, int]:
    """The highest correlation, and by how many points the metric leads there."""
    latency, values = latency - latency.mean(), np.nan_to_num(values - np.nanmean(values))
    norm = float(np.sqrt((latency @ latency) * (values @ values)))
    if not norm:
        return 0, 0
    by_lag = np.correlate(np.pad(latency, max_lag), values, "valid") / norm
    return float(by_lag.max()), int(by_lag.argmax()) - max_lag
