"""What a server's own queue times say, with no ledger and perhaps no healthy baseline."""

import numpy as np

from tailcause.diagnosis.causes.share import LIKELY
from tailcause.diagnosis.detect import Detection
from tailcause.diagnosis.incidents import Extent, extent, requests, unknown_cause
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.window import Window
from tailcause.model.advice import ADVICE
from tailcause.model.findings import Cause
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, Ints, Table
from tailcause.model.units import duration

_SERVER_SIGNALS = {
    Signal.REQUESTS_WAITING: "{:.0f} requests were waiting on average",
    Signal.PREEMPTIONS: "{:.2g} requests a second were preempted",
    Signal.KV_CACHE_USED: "the KV cache was {:.0%} full",
}


def causes(scene: Scene, spans: Table, detection: Detection, rows: Ints) -> list[Cause]:
    """Nothing, unless the queue grew by most of what the incident lost."""
    total_ns = extent(spans, detection, rows).excess_ns
    grown_ns = spans["queue_ns"][rows] - spans["queue_ns"][detection.is_normal].mean()
    queued_ns = min(float(grown_ns @ requests(spans[rows])), total_ns)
    if queued_ns < total_ns / 2:
        return []
    rest = unknown_cause(total_ns - queued_ns, "the requests also took longer to serve")
    return [_queueing(scene, spans[rows], queued_ns), *([rest] if rest.excess_ms else [])]


def overload(scene: Scene, spans: Table) -> tuple[Extent, Cause] | None:
    if (rows := _overloaded(spans)) is None:
        return None
    spans = spans[rows]
    dur_ns = spans["end_ns"] - spans["start_ns"]
    size = Extent(
        start_ns=int(spans["start_ns"].min()),
        end_ns=int(spans["end_ns"].max()),
        slow_spans=int(requests(spans).sum()),
        excess_ns=float(spans["queue_ns"].astype(float) @ requests(spans)),
        normal_ns=float((dur_ns - spans["queue_ns"]).mean()),
        worst_ns=float(dur_ns.max()),
    )
    return size, _queueing(scene, spans, size.excess_ns)


def _overloaded(spans: Table) -> Ints | None:
    """The last stretch of requests, if the queue is most of their latency and keeps growing."""
    order = np.argsort(spans["start_ns"], kind="stable")
    queue_ns = spans["queue_ns"][order].astype(float)
    lead_ns = 2 * queue_ns - (spans["end_ns"] - spans["start_ns"])[order]
    # It starts where the requests from then on have most in favour of the queue.
    rows = np.arange(int(np.argmax(np.cumsum(np.sign(lead_ns)[::-1])[::-1])), len(order))
    if len(rows) < max(6, len(order) // 10) or lead_ns[rows].sum() <= 0:
        return None
    first, _, last = (float(np.median(third)) for third in np.array_split(queue_ns[rows], 3))
    return np.sort(order[rows]) if last > max(1.3 * first, first + 100 * MS) else None


def _queueing(scene: Scene, spans: Table, excess_ns: float) -> Cause:
    share = spans["queue_ns"].sum() / max((spans["end_ns"] - spans["start_ns"]).sum(), 1)
    evidence = [
        f"the queue was {share:.0%} of the latency, "
        f"and the longest wait {duration(spans['queue_ns'].max())}"
    ]
    window = Window(spans["start_ns"], spans["end_ns"])
    scene = scene.around(max(window.start_ns, window.end_ns - 600_000 * MS), window.end_ns)
    for signal, text in _SERVER_SIGNALS.items():
        levels = (window.mean(samples) for samples in scene.telemetry.series(signal).values())
        evidence += [text.format(level) for level in levels if level]
    return Cause(
        cause="queueing",
        excess_ms=round(excess_ns / MS, 1),
        confidence=LIKELY,
        evidence=tuple(evidence),
        advice=ADVICE["queueing"],
    )
