"""One run of `diagnose`, from paths to findings."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tailcause._api import fleet, inputs
from tailcause._api.fleet import Analysis, Report
from tailcause._api.inputs import Node
from tailcause._api.node import Order, Summary
from tailcause._api.workers import workers
from tailcause.diagnosis.ranks import tables
from tailcause.diagnosis.series import Method
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings
from tailcause.model.tables import SECOND
from tailcause.sources.files import gpu_log, layouts
from tailcause.sources.files.gpu_log import GpuLog
from tailcause.sources.files.latency import LatencyLog
from tailcause.sources.files.values import Hints


@dataclass(frozen=True)
class Request:
    recordings: list[Path]
    latency: list[Path] = field(default_factory=list)
    gpu: list[Path] = field(default_factory=list)
    baseline: Path | None = None
    hints: Hints = field(default_factory=Hints)
    method: Method = "auto"
    slo_ms: float = 0
    cluster: str | None = None
    wants_pictures: bool = False


def analyse(request: Request, report: Report = lambda _: None) -> Analysis:
    if not (request.recordings or request.latency or request.gpu):
        raise InputError("There is nothing to diagnose; give a recording or --latency FILE.")
    if request.baseline and not request.recordings:
        raise InputError("--baseline compares two ledgers; also give this run's recording.")
    nodes, problems = inputs.nodes(request.recordings)
    report("Reading the layouts...")
    logs, rank_tables, samples = layouts.read(request.latency, request.hints)
    samples = [] if nodes or logs else samples[:1]
    logs += samples
    gpu_logs = [gpu_log.read(path, request.hints) for path in request.gpu]
    result, parts = Analysis(Findings(spans=0)), [Findings(spans=0, unobserved=tuple(problems))]
    is_covered = False
    if nodes or logs:
        orders = _orders(request, nodes, logs, gpu_logs)
        with workers(request.cluster) as run:
            summaries = fleet.summarise(orders, run, report)
            _check_overlaps(summaries, logs, gpu_logs)
            is_covered = any(summary.findings for summary in summaries)
            if not is_covered and not rank_tables:
                raise InputError(summaries[0].problem)
            report("Comparing the ranks...")
            result = fleet.join(orders, summaries, run)
    if rank_tables:
        found, grid = tables.compare(rank_tables)
        known = {one.rank for one in result.findings.stragglers}
        stragglers = tuple(one for one in found.stragglers if one.rank not in known)
        spans = found.spans - is_covered * sum(len(log.spans) for log in samples)
        parts.append(replace(found, spans=spans, stragglers=stragglers))
        result.grid = result.grid or grid
    parts += [_on_gpu_log(log, result.findings, is_covered) for log in gpu_logs]
    result.findings = fleet.merged([result.findings, *parts])
    return result


def _orders(
    request: Request, nodes: list[Node], logs: list[LatencyLog], gpu_logs: list[GpuLog]
) -> list[Order]:
    for log in logs if nodes or gpu_logs else ():
        if log.is_relative:
            raise InputError(
                f"{log.path} has no dates to line it up by; give when it began with --start-time."
            )
    for gpus in gpu_logs:
        gpus.require_times()
    if (logs or gpu_logs) and len(hosts := sorted({node.host for node in nodes})) > 1:
        raise InputError(
            f"A log belongs to one host, and the recordings are of {units.some(hosts)}; "
            "give it with that host's recording alone."
        )
    baselines = inputs.nodes([request.baseline])[0] if request.baseline else []
    by_host = {node.host: node for node in baselines}
    return [
        Order(
            replace(node, logs=tuple(logs), gpu_logs=tuple(gpu_logs)),
            request.method,
            request.slo_ms,
            by_host.get(node.host, baselines[number % len(baselines)]) if baselines else None,
            request.wants_pictures,
        )
        for number, node in enumerate(nodes or [Node(())])
    ]


def _check_overlaps(
    summaries: list[Summary], logs: list[LatencyLog], gpu_logs: list[GpuLog]
) -> None:
    recorded = [summary.wall_ns for summary in summaries if summary.wall_ns]
    logged = [(int(log.spans["start_ns"].min()), int(log.spans["end_ns"].max())) for log in logs]
    for log in logs if recorded else ():
        inputs.check_overlap(log.path, log.spans["end_ns"], recorded, "the recording")
    for gpus in gpu_logs if recorded or logged else ():
        what = "the recording" if recorded else "the latency log"
        inputs.check_overlap(gpus.path, gpus.require_times(), recorded or logged, what)


def _on_gpu_log(log: GpuLog, findings: Findings, has_spans: bool) -> Findings:
    remarks = [*log.remarks, *([log.no_times] if log.no_times else [])]
    if not has_spans:
        remarks.append("with no --latency or recording, there are no slow spans to explain")
    elif period_ns := log.period_ns():
        lengths_ns = np.array([(i.end - i.start) * SECOND for i in findings.incidents])
        if brief := int((lengths_ns < period_ns).sum()):
            remarks.append(
                f"its samples are {units.duration(period_ns)} apart, too coarse for "
                f"{units.counted(brief, 'shorter incident')}; sample with `nvidia-smi -lms 100`"
            )
    unobserved = tuple(f"{log.path}: {text}" for text in remarks)
    return Findings(spans=0, unobserved=unobserved, remarks=tuple(log.overview()))
