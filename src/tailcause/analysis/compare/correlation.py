"""The published method: rank metrics by their spike and their lagged correlation with latency.

As published, it reads the whole host's signals. For spans with no thread, as beside a GPU log, it
reads the job's scope. Its paper gives no settings, so these are ours.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.compare.scope import Scope
from tailcause.analysis.detect.detector import Detection
from tailcause.analysis.window import Window, time_until_ns
from tailcause.model import thresholds as T
from tailcause.model.causes import CauseName
from tailcause.model.rows import table
from tailcause.model.signals import GPU_SIGNALS, IDLE_REASON, THROTTLE_REASONS, Signal
from tailcause.model.states import State
from tailcause.model.tables import BIN_NS, MS, SECOND, SUMMED, Floats, Ints, Mask, Use
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, Part

_NEAR_NS, _MAX_LAG_NS = 2500 * MS, 200 * MS  # each side of an incident; a slow sensor's lag
_BEFORE_NS, _AFTER_NS = 30 * SECOND, 10 * SECOND  # the baseline; a GPU log can be that coarse
_SMOOTHING_NS, _MAX_POINTS = 100 * MS, 20_000
_MIN_CORRELATION = 0.3
_TRIM_QUANTILE = 0.1  # a neighbour may have been busy earlier without hurting
_SPIKE_QUANTILE = 0.8  # an incident in bursts is high for only part of its time
_PRESSURE, _BRIEF_SHARE, _DISK_BYTES, _PCIE_BYTES = 0.02, 0.005, 2e6, 2e8


class _Metric(NamedTuple):
    cause: CauseName
    noise: float  # the least spread to assume, as a flat baseline makes any blip a spike
    falls: bool = False


_SIGNALS = {
    Signal.SWITCHES: _Metric("cpu_contention", 200),
    Signal.RUNQ_DELAY: _Metric("cpu_contention", _PRESSURE),
    Signal.CPU_PRESSURE: _Metric("cpu_contention", _PRESSURE),
    Signal.THROTTLED: _Metric("cpu_throttling", _BRIEF_SHARE),
    Signal.STEAL: _Metric("cpu_steal", 0.03),
    Signal.NET_RX_RATE: _Metric("network_contention", 100),
    Signal.NET_RX_SHARE: _Metric("network_contention", _BRIEF_SHARE),
    Signal.RDMA_WAIT: _Metric("network_contention", 3e4),
    Signal.RDMA_CONGESTION: _Metric("network_contention", 30),
    Signal.DISK_BYTES: _Metric("io_pressure", _DISK_BYTES),
    Signal.IO_PRESSURE: _Metric("io_pressure", _PRESSURE),
    Signal.MEMORY_PRESSURE: _Metric("memory_pressure", _BRIEF_SHARE),
    Signal.REQUESTS_WAITING: _Metric("queueing", 0.5),
    Signal.PREEMPTIONS: _Metric("queueing", 0.1),
    Signal.GPU_SM_CLOCK: _Metric("gpu_throttling", 15, falls=True),
    Signal.GPU_TEMPERATURE: _Metric("gpu_throttling", 2),
    Signal.GPU_MEMORY_USED: _Metric("gpu_contention", 5e7),
    Signal.GPU_UTIL: _Metric("gpu_contention", 5),
    Signal.PCIE_TX: _Metric("pcie_pressure", _PCIE_BYTES),
    Signal.PCIE_RX: _Metric("pcie_pressure", _PCIE_BYTES),
}
_USAGE = {
    Use.LINK_QUEUE: ("peak", _Metric("network_contention", 50)),
    Use.DISK_SUBMIT: ("amount", _Metric("io_pressure", _DISK_BYTES)),
    Use.DISK_DONE: ("amount", _Metric("io_pressure", T.NOISE_SHARE * SECOND)),
}
_NOTHING = Part("unknown", None, EvidenceKind(Basis.NONE), (Fact("nothing_rose"),))
_Measured = tuple[Signal | Use | State, _Metric, str, Floats]


def correlate(
    series: Series, detection: Detection, rows: Ints, *, is_host_wide: bool
) -> list[Part]:
    spans = series.spans
    if series.job.has_only_spans:
        return [replace(_NOTHING, facts=(Fact("only_durations"),))]
    # A mean of many requests stands for all the time since the one before.
    since_ns = spans["end_ns"][np.maximum(rows - (spans["count"][rows] > 0), 0)]
    slow = Window(np.minimum(spans["start_ns"][rows], since_ns), spans["end_ns"][rows])
    first_ns = max(slow.start_ns - _BEFORE_NS, detection.period_ns[0])
    last_ns = min(slow.end_ns + _AFTER_NS, detection.period_ns[1])
    scope = Scope(series.job, first_ns, last_ns, is_host_wide=is_host_wide)
    step_ns = max(BIN_NS, (last_ns - first_ns) // _MAX_POINTS)
    edges_ns = np.arange(first_ns, last_ns + step_ns, step_ns)
    t_ns, width = edges_ns[1:] - step_ns // 2, max(_SMOOTHING_NS // step_ns, 1)
    # Each instant belongs to the next span to end.
    span = np.searchsorted(spans["end_ns"], t_ns).clip(0, len(spans) - 1)
    ratio = (spans["end_ns"][span] - spans["start_ns"][span]) / detection.expected_ns[span]
    latency = _smooth(np.log(np.maximum(ratio, 1)), width)
    is_slow, is_normal = (
        slow.overlap_ns(edges_ns[:-1], edges_ns[1:]) > 0,
        detection.is_normal(span),
    )
    is_near = (t_ns > slow.start_ns - _NEAR_NS) & (t_ns < slow.end_ns + _NEAR_NS)
    # A sample now and then would look like pulses, or like a baseline with no noise.
    is_left_out = series.job.lacks_waits(
        table(SUMMED, len(t_ns), start_ns=edges_ns[:-1], end_ns=edges_ns[1:])
    )
    if (left_out_ns := np.sum(is_left_out & is_slow) * step_ns) > 0.5 * slow.length_ns:
        facts = (Fact("not_kept", ns=float(left_out_ns)),)
        return [replace(_NOTHING, facts=facts, advice=Fact("try_all_detail"))]
    found = []
    for what, metric, resource, raw in _metrics(scope, edges_ns):
        if not scope.has_ledger and not _could_show(scope, metric, resource, slow):
            continue
        values = _smooth(np.where(is_left_out, np.nan, -raw if metric.falls else raw), width)
        if (sigmas := _spike(values, is_slow, is_normal, metric.noise)) < T.CHANCE_SIGMAS:
            continue
        strength, lag = _lagged(latency[is_near], values[is_near], _MAX_LAG_NS // step_ns)
        if strength >= _MIN_CORRELATION:
            score = round((sigmas / (sigmas + T.CHANCE_SIGMAS) + strength) / 2, 2)
            key = "fell_with" if metric.falls else "rose_with"
            fact = Fact(key, metric=what, sigmas=sigmas, strength=strength, lag_ns=lag * step_ns)
            uuid = resource if what in GPU_SIGNALS else None
            kind = EvidenceKind(Basis.CORRELATED)
            found.append(Part(metric.cause, None, kind, (fact,), gpu_uuid=uuid, score=score))
    best: dict[CauseName, Part] = {}
    for part in sorted(found, key=lambda part: -part.confidence):
        best.setdefault(part.cause, part)
    return list(best.values()) or [_NOTHING]


def _could_show(scope: Scope, metric: _Metric, gpu: str, slow: Window) -> bool:
    """Guards for nvidia-smi's logs, which are coarse and have no ledger to correct them."""
    signals = (Signal.GPU_REASONS, Signal.GPU_UTIL, Signal.GPU_SM_CLOCK, Signal.GPU_MEMORY_USED)
    reasons, use, *_ = found = [scope.series(signal).get(gpu) for signal in signals]
    gaps_ns = [
        np.median(np.diff(x["t_ns"][:_MAX_POINTS])) for x in found if x is not None and x[1:].size
    ]
    if gaps_ns and min(gaps_ns) > slow.end_ns - slow.start_ns:
        return False
    if metric.cause != "gpu_throttling":
        return True
    # A GPU that waits for its host lowers its clock too.
    if reasons is not None:
        if (slow.mean(reasons, sum(THROTTLE_REASONS.values())) or 0) > T.CLOSE_SHARE:
            return True
        if not metric.falls or use is None or slow.mean(reasons, IDLE_REASON):
            return False
    if use is None or (during := slow.mean(use)) is None:
        return True
    return bool(during > T.DOMINANT_SHARE * np.median(use["value"][:: len(use) // _MAX_POINTS + 1]))


def _metrics(scope: Scope, edges_ns: Ints) -> Iterator[_Measured]:
    """Each metric on the grid, with NaN where it was not measured."""
    t_ns, step_ns = (edges_ns[1:] + edges_ns[:-1]) // 2, np.diff(edges_ns)
    for signal, metric in _SIGNALS.items():
        for resource, samples in scope.series(signal).items():
            at = np.searchsorted(samples["t_ns"], t_ns).clip(0, len(samples) - 1)
            is_near = np.abs(samples["t_ns"][at] - t_ns) < _BEFORE_NS
            yield signal, metric, resource, np.where(is_near, samples["value"][at], np.nan)
    for kind, (column, metric) in _USAGE.items() if scope.has_probes else ():
        rows = scope.usage(kind)
        totals = np.histogram(rows["start_ns"], edges_ns, weights=rows[column].astype(float))[0]
        yield kind, metric, "", totals / step_ns * SECOND
    # A resting recorder reads cpu.stat too rarely, so the quota's time is the ledger's.
    if scope.is_host_wide and len(rows := scope.time_in(State.THROTTLED)):
        shares = np.diff(time_until_ns(rows, edges_ns)) / step_ns
        yield State.THROTTLED, _SIGNALS[Signal.THROTTLED], "", shares


def _smooth(values: Floats, width: int) -> Floats:
    padded = np.pad(values, (width // 2, (width - 1) // 2), "edge")
    return np.asarray(np.convolve(padded, np.full(width, 1 / width), "valid"), float)


def _spike(values: Floats, is_slow: Mask, is_normal: Mask, noise: float) -> float:
    during, baseline = (values[mask & np.isfinite(values)] for mask in (is_slow, is_normal))
    if not len(during) or len(baseline) < T.MIN_SAMPLES:
        return 0
    baseline = np.clip(baseline, *np.quantile(baseline, [_TRIM_QUANTILE, 1 - _TRIM_QUANTILE]))
    rise = np.quantile(during, _SPIKE_QUANTILE) - baseline.mean()
    return float(rise / max(baseline.std(), noise))


def _lagged(latency: Floats, values: Floats, max_lag: int) -> tuple[float, int]:
    """The highest correlation, and by how many points the metric leads there."""
    latency, values = latency - latency.mean(), np.nan_to_num(values - np.nanmean(values))
    norm = float(np.sqrt((latency @ latency) * (values @ values)))
    if not norm:
        return 0, 0
    by_lag = np.correlate(np.pad(latency, max_lag), values, "valid") / norm
    return float(by_lag.max()), int(by_lag.argmax()) - max_lag
