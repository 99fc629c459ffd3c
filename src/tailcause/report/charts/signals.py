"""The signals that a report shows as evidence, in the units that people read."""

from collections.abc import Iterable, Iterator

import numpy as np

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.compare.scope import Scope
from tailcause.model.causes import CauseName
from tailcause.model.rows import groups, is_in, split
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, SECOND, Held, Ints, Use
from tailcause.model.units import size
from tailcause.report.charts import Envelope
from tailcause.report.charts.envelope import extremes

_MAX_SAMPLE_AGE_NS = 30 * SECOND
_GPU: tuple[CauseName, ...] = ("gpu_contention", "gpu_throttling", "gpu_fault")

# Title, unit, the factor to that unit, and the causes that it is evidence for.
_SHOWN: dict[Signal, tuple[str, str, float, tuple[CauseName, ...]]] = {
    Signal.RUNQ_DELAY: ("Tasks waiting for a CPU", "tasks", 1, ("cpu_contention",)),
    Signal.CPU_PRESSURE: ("CPU pressure", "%", 100, ("cpu_contention",)),
    Signal.SWITCHES: ("Context switches", "/s", 1, ("cpu_contention", "lock_contention")),
    Signal.THROTTLED: ("Time throttled", "%", 100, ("cpu_throttling",)),
    Signal.STEAL: ("Steal", "% of a CPU", 100, ("cpu_steal",)),
    Signal.PROC_STEAL: ("Steal in /proc/stat", "% of a CPU", 100, ("cpu_steal",)),
    Signal.NET_RX_RATE: ("NET_RX softirqs", "/s", 1, ("network_contention",)),
    Signal.NET_RX_SHARE: ("Packet processing", "% of a CPU", 100, ("network_contention", "peer")),
    Signal.DISK_BYTES: ("Disk throughput", "MB/s", 1e-6, ("io_pressure",)),
    Signal.IO_PRESSURE: ("I/O pressure", "%", 100, ("io_pressure",)),
    Signal.MEMORY_PRESSURE: ("Memory pressure", "%", 100, ("memory_pressure",)),
    Signal.MEMORY_LIMIT_HITS: ("Memory limit hits", "/s", 1, ("memory_pressure",)),
    Signal.REFAULTS: ("Evicted pages read back", "MB/s", 1e-6, ("memory_pressure",)),
    Signal.REQUESTS_WAITING: ("Requests waiting", "requests", 1, ("queueing",)),
    Signal.REQUESTS_RUNNING: ("Requests being served", "requests", 1, ("queueing",)),
    Signal.PREEMPTIONS: ("Preemptions", "/s", 1, ("queueing",)),
    Signal.KV_CACHE_USED: ("KV cache in use", "%", 100, ("queueing",)),
    Signal.GPU_SM_CLOCK: ("GPU SM clock", "MHz", 1, ("gpu_throttling",)),
    Signal.GPU_UTIL: ("GPU utilisation", "%", 1, (*_GPU, "input_pipeline")),
    Signal.GPU_SM_ACTIVE: ("GPU SMs active", "%", 1, _GPU),
    Signal.GPU_TENSOR_ACTIVE: ("GPU tensor cores active", "%", 1, _GPU),
    Signal.GPU_MEMORY_ACTIVE: ("GPU memory bandwidth in use", "%", 1, _GPU),
    Signal.GPU_NVLINK_TX: ("NVLink traffic from the GPU", "GB/s", 1e-9, ("peer",)),
    Signal.GPU_NVLINK_RX: ("NVLink traffic to the GPU", "GB/s", 1e-9, ("peer",)),
    Signal.GPU_POWER: ("GPU power", "W", 1, ("gpu_throttling",)),
    Signal.GPU_TEMPERATURE: ("GPU temperature", "°C", 1, ("gpu_throttling",)),
    Signal.GPU_MEMORY_USED: ("GPU memory in use", "GB", 1e-9, ("gpu_contention",)),
    Signal.PCIE_RX: ("PCIe traffic to the GPU", "GB/s", 1e-9, ("pcie_pressure",)),
    Signal.PCIE_TX: ("PCIe traffic from the GPU", "GB/s", 1e-9, ("pcie_pressure",)),
}
_HELD = {
    Held.PROCESS: "Memory of the process",
    Held.HELPERS: "Memory of the workers",
    Held.CGROUP: "Memory of the cgroup",
    Held.SHARED: "Shared memory",
    Held.GPU: "Tensors on the GPU",
}
_LEAST_BYTES = 50e6


def signals(scope: Scope, edges_ns: Ints) -> list[Envelope]:
    found = [*_queues(scope, edges_ns), *_sampled(scope, edges_ns)]
    return [one for one in found if np.isfinite(one.high).any()]


def memories(job: Job, edges_ns: Ints) -> Iterator[Envelope]:
    """Of its largest process, where they are large enough to matter."""
    rows = job.outline["memory"]
    rows = rows.compress(is_in(rows["pid"], job.id.pids)) if job.id.pids else rows
    rows = rows.compress(rows["pid"] == rows["pid"][rows["bytes"].argmax()]) if len(rows) else rows
    for kind, own in split(rows, "kind").items():
        if kind in _HELD and (kind == Held.PROCESS or own["bytes"].max() > _LEAST_BYTES):
            t_ns, title = own["t_ns"], f"{_HELD[Held(kind)]}, of {size(own['limit_bytes'][-1])}"
            until_ns = np.r_[t_ns[1:], t_ns[-1] + SECOND]
            yield Envelope(title, "MB", *extremes(edges_ns, t_ns, until_ns, own["bytes"] / 1e6))


def in_order(found: Iterable[Envelope]) -> list[Envelope]:
    """As they would be for the whole time at once."""
    titles = [title for title, *_ in _SHOWN.values()]
    places = {title: place for place, title in enumerate(("Send queue", "Disk latency", *titles))}
    return sorted(found, key=lambda one: places[one.title.partition(", ")[0]])


def _sampled(scope: Scope, edges_ns: Ints) -> Iterator[Envelope]:
    for signal, (title, unit, factor, causes) in _SHOWN.items():
        for resource, samples in scope.series(signal).items():
            first, last = np.searchsorted(samples["t_ns"], edges_ns[[0, -1]] + [0, 1])
            samples = samples[max(first - 1, 0) : last + 1]
            t_ns = samples["t_ns"]
            since_ns = np.maximum(np.r_[t_ns[:1], t_ns[:-1]], t_ns - _MAX_SAMPLE_AGE_NS)
            low, high = extremes(edges_ns, since_ns, t_ns, samples["value"] * factor)
            yield Envelope(f"{title}, {resource}" if resource else title, unit, low, high, causes)


def _queues(scope: Scope, edges_ns: Ints) -> Iterator[Envelope]:
    rows = scope.usage(Use.LINK_QUEUE)
    for link, numbers in groups(rows["resource"]).items():
        own = rows[numbers]
        low, high = extremes(edges_ns, own["start_ns"], own["end_ns"], own["peak"])
        title = f"Send queue, {scope.label('link', link)}"
        yield Envelope(title, "packets", low, high, ("network_contention", "peer"))
    rows = scope.usage(Use.DISK_DONE)
    for disk, numbers in groups(rows["resource"]).items():
        own = rows[numbers]
        each_ms = own["amount"] / np.maximum(own["count"], 1) / MS
        low, high = extremes(edges_ns, own["start_ns"], own["end_ns"], each_ms)
        yield Envelope(
            f"Disk latency, {scope.label('disk', disk)}", "ms", low, high, ("io_pressure",)
        )
