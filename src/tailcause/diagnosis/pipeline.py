"""From one host's telemetry to findings."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tailcause.diagnosis import steps
from tailcause.diagnosis.causes.gpu import fault_share
from tailcause.diagnosis.detect import MIN_SPANS
from tailcause.diagnosis.incidents import Extent, incident, requests
from tailcause.diagnosis.picture import Sketch, draw
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.series import Method, Series
from tailcause.diagnosis.split import split
from tailcause.model.advice import ADVICE
from tailcause.model.errors import InputError
from tailcause.model.findings import Cause, Findings, Incident
from tailcause.model.notes import GpuFault
from tailcause.model.picture import Picture
from tailcause.model.tables import Table
from tailcause.model.telemetry import Telemetry
from tailcause.model.units import counted


def diagnose(
    telemetry: Telemetry,
    method: Method = "auto",
    slo_ms: float = 0,
    told_ns: Mapping[str, int] | None = None,
) -> Findings:
    """`told_ns` has, by span name, the time up to which incidents need no explaining."""
    scene, series = _prepare(telemetry)
    scene.told_ns = told_ns or {}
    return _findings(scene, series, method, slo_ms, None)


def illustrate(
    telemetry: Telemetry, method: Method = "auto", slo_ms: float = 0
) -> tuple[Findings, Picture]:
    """The findings of `diagnose`, and what a report draws beside them."""
    scene, series = _prepare(telemetry)
    sketch = Sketch()
    findings = _findings(scene, series, method, slo_ms, sketch)
    return findings, draw(scene, series, findings.incidents, sketch)


def _prepare(telemetry: Telemetry) -> tuple[Scene, dict[str, Table]]:
    if not len(telemetry["spans"]):
        telemetry = Telemetry.join([telemetry, steps.infer(telemetry)])
    spans = telemetry["spans"].take(np.argsort(telemetry["spans"]["end_ns"], kind="stable"))
    return Scene(telemetry), split(spans, telemetry)


def _findings(
    scene: Scene, series: dict[str, Table], method: Method, slo_ms: float, sketch: Sketch | None
) -> Findings:
    telemetry, spans = scene.telemetry, scene.telemetry["spans"]
    sparse = [name for name, rows in series.items() if len(rows) < MIN_SPANS]
    found = [
        Series(scene, name, rows, sketch) for name, rows in series.items() if name not in sparse
    ]
    incidents = [
        incident
        for one in found
        for incident in one.incidents(method)
        if incident.worst_ms > slo_ms
    ]
    incidents += _gpu_faults(scene, incidents)
    if len(sparse) == len(series) and not incidents:
        raise InputError(_too_few(len(spans)))
    unobserved = [f"{topic}: {text}" for topic, text in telemetry.unobserved.items()]
    lost: Counter[str] = Counter()
    for loss in scene.losses:
        lost[loss.what] += loss.count
    unobserved += [f"lost events: {count:,} {what}" for what, count in lost.items()]
    unobserved += [remark for one in found if (remark := one.pace_remark())]
    if sparse:
        names = ", ".join(sparse[:5]) + (f" and {len(sparse) - 5} more" if sparse[5:] else "")
        unobserved.append(f"spans: fewer than {MIN_SPANS}, too few for a baseline, of {names}")
    return Findings(
        spans=int(requests(spans).sum()),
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
    return (
        f"A baseline needs {MIN_SPANS} spans of one name and there are "
        f"{counted(count, 'span')} in all; record for longer."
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
            incidents.append(
                incident(scene, "gpu", Extent(fault.t_ns, fault.t_ns), "event", [cause])
            )
    return incidents
