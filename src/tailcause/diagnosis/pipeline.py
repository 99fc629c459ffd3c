"""From one host's telemetry to findings."""

import hashlib
from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np

from tailcause.diagnosis import steps, threads
from tailcause.diagnosis.advice import ADVICE
from tailcause.diagnosis.attribute import attribute
from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes.gpu import fault_share
from tailcause.diagnosis.correlate import correlate
from tailcause.diagnosis.detect import MIN_SPANS, detect
from tailcause.diagnosis.scene import Scene
from tailcause.model.clock import Clock
from tailcause.model.errors import InputError
from tailcause.model.findings import Cause, CauseName, Findings, Incident
from tailcause.model.notes import GpuFault
from tailcause.model.tables import MS, SECOND, Table, groups
from tailcause.model.telemetry import Telemetry
from tailcause.model.units import counted

Method = Literal["auto", "correlation"]


def diagnose(telemetry: Telemetry, method: Method = "auto") -> Findings:
    if not len(telemetry["spans"]):
        telemetry = Telemetry.join([telemetry, steps.infer(telemetry)])
    scene = Scene(telemetry)
    spans = telemetry["spans"][np.argsort(telemetry["spans"]["end_ns"], kind="stable")]
    series = {telemetry.label("span", name): rows for name, rows in groups(spans["name"]).items()}
    sparse = [name for name, rows in series.items() if len(rows) < MIN_SPANS]
    incidents = [
        incident
        for name, rows in series.items()
        if len(rows) >= MIN_SPANS
        for incident in _diagnose_series(scene, name, spans[rows], method)
    ]
    incidents += _gpu_faults(scene, incidents)
    if len(sparse) == len(series) and not incidents:
        raise InputError(_too_few(len(spans)))
    unobserved = [f"{topic}: {text}" for topic, text in telemetry.unobserved.items()]
    lost: Counter[str] = Counter()
    for loss in scene.losses:
        lost[loss.what] += loss.count
    unobserved += [f"lost events: {count:,} {what}" for what, count in lost.items()]
    if sparse:
        names = ", ".join(sparse[:5]) + (f" and {len(sparse) - 5} more" if sparse[5:] else "")
        unobserved.append(f"spans: fewer than {MIN_SPANS}, too few for a baseline, of {names}")
    return Findings(
        spans=len(spans),
        incidents=tuple(sorted(incidents, key=lambda incident: incident.start)),
        unobserved=tuple(unobserved),
        simulated=any(
            label.kind == "gpu" and "simulated" in label.detail.lower()
            for label in telemetry.labels.values()
        ),
    )


def _too_few(count: int) -> str:
    if not count:
        return (
            "There are no spans to diagnose; mark steps with tailcause.span(), "
            "give a log with --latency, or use `run --step-pattern`."
        )
    return f"A baseline needs {MIN_SPANS} spans of one name and there are {counted(count, 'span')} in all; record for longer."


def _diagnose_series(scene: Scene, name: str, spans: Table, method: Method) -> list[Incident]:
    detection = detect(spans)
    tids, remark = np.zeros(len(spans), np.int64), ""
    if method == "auto" and detection.incidents:
        tids, remark = threads.resolve(spans, scene.telemetry, scene.timelines)
    dur_ns = spans["end_ns"] - spans["start_ns"]
    incidents = []
    for rows in detection.incidents:
        has_ledger = np.mean(tids[rows] > 0) >= 0.5
        ruled_out: list[CauseName] = []
        if has_ledger:
            causes, ruled_out = attribute(Case(scene, spans, tids, detection, rows))
            if remark:
                causes[0] = replace(causes[0], evidence=(*causes[0].evidence, remark))
        else:
            causes = correlate(scene, spans, detection, rows)
        incident = _incident(
            scene,
            name,
            int(spans["start_ns"][rows].min()),
            int(spans["end_ns"][rows].max()),
            causes,
        )
        incidents.append(
            replace(
                incident,
                slow_spans=int(detection.is_slow[rows].sum()),
                excess_ms=round(float((dur_ns[rows] - detection.expected_ns[rows]).sum()) / MS, 1),
                normal_ms=round(float(detection.expected_ns[rows].mean()) / MS, 3),
                worst_ms=round(float(dur_ns[rows].max()) / MS, 3),
                method="ledger" if has_ledger else "correlation",
                ruled_out=tuple(ruled_out),
            )
        )
    return incidents


def _incident(scene: Scene, name: str, start_ns: int, end_ns: int, causes: list[Cause]) -> Incident:
    host, start = (
        scene.telemetry.origin.host,
        Clock(scene.telemetry["clock"]).unix_seconds(start_ns),
    )
    identity = f"{host} {name} {start_ns}".encode(errors="replace")
    return Incident(
        id=hashlib.blake2s(identity, digest_size=5).hexdigest(),
        name=name,
        host=host,
        start=round(start, 6),
        end=round(start + (end_ns - start_ns) / SECOND, 6),
        slow_spans=0,
        excess_ms=0,
        normal_ms=0,
        worst_ms=0,
        method="event",
        ruled_out=(),
        causes=tuple(causes),
    )


def _gpu_faults(scene: Scene, known: list[Incident]) -> list[Incident]:
    """A fault that kills the job leaves no slow span behind, yet is the news."""
    reported = {(cause.gpu_uuid, cause.evidence) for incident in known for cause in incident.causes}
    incidents = []
    for fault in scene.telemetry.all(GpuFault):
        share = fault_share(scene.telemetry, fault, 0)
        if fault.gpu in scene.gpus and (share.gpu_uuid, tuple(share.evidence)) not in reported:
            reported.add((share.gpu_uuid, tuple(share.evidence)))
            cause = Cause(
                cause=share.cause,
                excess_ms=None,
                confidence=share.strength,
                evidence=tuple(share.evidence),
                advice=share.advice or ADVICE[share.cause],
                gpu_uuid=share.gpu_uuid,
            )
            incidents.append(_incident(scene, "gpu", fault.t_ns, fault.t_ns, [cause]))
    return incidents
