"""Puts incidents together."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tailcause.diagnosis.detect import Detection
from tailcause.diagnosis.scene import Scene
from tailcause.model.advice import ADVICE
from tailcause.model.clock import Clock
from tailcause.model.findings import Cause, CauseName, Incident
from tailcause.model.tables import MS, SECOND, Ints, Table


@dataclass(frozen=True)
class Extent:
    """When an incident was, and what it cost. An event has only its time."""

    start_ns: int
    end_ns: int
    slow_spans: int = 0
    excess_ns: float = 0
    normal_ns: float = 0
    worst_ns: float = 0


def requests(spans: Table) -> Ints:
    """How many each row stands for."""
    return np.asarray(np.maximum(spans["count"], 1), np.int64)


def extent(spans: Table, detection: Detection, rows: Ints) -> Extent:
    slow, expected_ns = spans[rows], detection.expected_ns[rows]
    return Extent(
        start_ns=int(slow["start_ns"].min()),
        end_ns=int(slow["end_ns"].max()),
        slow_spans=int(requests(slow)[detection.is_slow[rows]].sum()),
        excess_ns=float((detection.dur_ns[rows] - expected_ns) @ requests(slow)),
        normal_ns=float(expected_ns.mean()),
        worst_ns=float((slow["end_ns"] - slow["start_ns"]).max()),
    )


def unknown_cause(excess_ns: float, evidence: str, advice: str = ADVICE["unknown"]) -> Cause:
    excess_ms = round(excess_ns / MS, 1)
    return Cause(
        cause="unknown", excess_ms=excess_ms, confidence=0, evidence=(evidence,), advice=advice
    )


def incident(
    scene: Scene,
    name: str,
    size: Extent,
    method: str,
    causes: Sequence[Cause],
    ruled_out: Sequence[CauseName] = (),
) -> Incident:
    host = scene.telemetry.origin.host
    start = Clock(scene.telemetry["clock"]).unix_seconds(size.start_ns)
    identity = f"{host} {name} {size.start_ns}".encode(errors="replace")
    return Incident(
        id=hashlib.blake2s(identity, digest_size=5).hexdigest(),
        name=name,
        host=host,
        start=round(start, 6),
        end=round(start + (size.end_ns - size.start_ns) / SECOND, 6),
        slow_spans=size.slow_spans,
        excess_ms=round(size.excess_ns / MS, 1),
        normal_ms=round(size.normal_ns / MS, 3),
        worst_ms=round(size.worst_ns / MS, 3),
        method=method,
        ruled_out=tuple(ruled_out),
        causes=tuple(causes),
    )
