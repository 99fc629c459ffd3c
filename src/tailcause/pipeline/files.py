"""A diagnosis of the recordings and files that a user names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailcause.analysis.node import Options
from tailcause.analysis.queries.singles import Wanted
from tailcause.importers import flight_recorder
from tailcause.importers.roles import GPU_ROLES
from tailcause.importers.values import Hints
from tailcause.model import units
from tailcause.model.columns import compact
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings
from tailcause.model.tables import SECOND
from tailcause.pipeline import Diagnosis, explain, inputs, log_rows, span_queries
from tailcause.pipeline.workers import workers

if TYPE_CHECKING:
    from tailcause.importers.gpu_log import GpuLog

Report = Callable[[str], None]
_ON_PAGE, _MAX_SAID = 10, 3


@dataclass(frozen=True)
class Request:
    recordings: list[Path]  # or files of any kind
    latency: list[Path] = field(default_factory=list)
    gpu: list[Path] = field(default_factory=list)
    baseline: Path | None = None
    hints: Hints = field(default_factory=Hints)
    options: Options = field(default_factory=Options)
    cluster: str | None = None
    wants_charts: bool = False
    # As the user wrote them.
    at: str | None = None
    since: str | None = None
    until: str | None = None


def diagnose(request: Request, report: Report = lambda _: None) -> Diagnosis:
    if not (request.recordings or request.latency or request.gpu):
        raise InputError("There is nothing to diagnose; give a recording or a log.")
    dumps = {path: flight_recorder.find(path) for path in (*request.recordings, *request.latency)}
    paths, latency = (
        [x for x in one if not dumps[x]] for one in (request.recordings, request.latency)
    )
    others = [path for path in paths if not inputs.is_recorded(path)]
    recordings, unread = inputs.recordings([path for path in paths if path not in others])
    if request.baseline and not recordings:
        raise InputError("--baseline compares two recordings; also give this run's recording.")
    report("Reading the files...")
    logs, rank_tables, samples, gpu_logs, skipped = [], [], [], [], []
    if others or latency or request.gpu:
        from tailcause.importers import layouts  # the parsers take long to load

        _check_roles(request.hints, bool(others or latency), bool(others or request.gpu))
        wants_ids = request.wants_charts or bool(request.at) or request.options.wanted != Wanted()
        hints = replace(request.hints, wants_ids=wants_ids)
        files = layouts.read(hints, spans=latency, gpus=request.gpu, any_kind=others)
        logs = [replace(log, spans=compact(log.spans)) for log in files.logs]
        samples = [] if recordings or logs else files.samples
        rank_tables, gpu_logs, skipped = files.rank_tables, files.gpu_logs, files.unread
        del files
    sources = inputs.of_traces(samples, gpu_logs)
    if not (are_traces := bool(sources)):
        sources = inputs.with_files(recordings, logs + (samples := samples[:1]), gpu_logs)
    options = span_queries.with_time(request.options, request.at, sources, request.hints)
    period = span_queries.period(request.since, request.until, sources, request.hints)
    options = replace(options, period=period)
    asked = options.wanted
    if request.wants_charts:  # the page lets one look into each of the slowest
        options = replace(options, wanted=replace(asked, slowest=max(asked.slowest, _ON_PAGE)))
    report(f"Diagnosing {units.counted(len(sources), 'recording')}...")
    took = [text for log in logs for text in log.remarks] + [log.summary for log in gpu_logs]
    with _saying(took), workers(request.cluster if sources else None) as run:

        def reporting(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
            for number, result in enumerate(run(function, items), 1):
                report(f"Diagnosing: {number} of {len(items)} nodes are done...")
                yield result

        found = explain(
            sources,
            options,
            baselines=inputs.recordings([request.baseline] if request.baseline else [])[0],
            rank_tables=rank_tables,
            dumps=flight_recorder.read([file for files in dumps.values() for file in files]),
            wants_charts=request.wants_charts,
            run=reporting,
        )
    span_queries.check_found(asked, request.at, found.result, sources)
    count = sum(one.is_asked_for for one in found.result.singles)
    slowest = found.findings.slowest[: count + asked.slowest if asked != options.wanted else None]
    findings, has_spans = found.findings, bool(found.result.jobs)
    blind = [f"{log.path}: {text}" for log in gpu_logs for text in _gaps(log, findings, has_spans)]
    blind += [f"not read: {error}".rstrip(".") for error in skipped[:_MAX_SAID]]
    if more := len(skipped[_MAX_SAID:]):
        blind.append(f"not read: {units.counted(more, 'more file')}")
    sampled = sum(len(log.spans) for log in samples) if has_spans else 0
    findings = replace(
        findings,
        slowest=slowest,
        spans=sampled if are_traces else findings.spans - sampled,
        unobserved=(*findings.unobserved, *(f"recording: {error}" for error in unread), *blind),
        remarks=(*findings.remarks, *took, *(text for x in gpu_logs for text in x.overview())),
        incidents=tuple(log_rows.with_rows(one, logs) for one in findings.incidents),
    )
    return replace(found, findings=findings)


def _check_roles(hints: Hints, has_latency: bool, has_gpu: bool) -> None:
    for role in hints.columns:
        kind, is_given = ("GPU", has_gpu) if role in GPU_ROLES else ("latency", has_latency)
        if not is_given:
            raise InputError(
                f"--column {role}=... needs a {kind} log, and none was given; add one. The roles "
                f"for a GPU log are {', '.join(GPU_ROLES)}."
            )


@contextmanager
def _saying(took: list[str]) -> Iterator[None]:
    """Too few spans may come of how a file was read."""
    try:
        yield
    except InputError as error:
        raise InputError(" ".join([str(error), *took[:_MAX_SAID]])) from None


def _gaps(log: "GpuLog", findings: Findings, has_spans: bool) -> Iterator[str]:
    yield from filter(None, (*log.losses, log.no_times))
    if not has_spans:
        yield "with no latency log or recording, there are no slow spans to explain"
    elif brief := sum((i.end - i.start) * SECOND < log.period_ns() for i in findings.incidents):
        yield (
            f"its samples are {units.duration(log.period_ns())} apart, too coarse for "
            f"{units.counted(brief, 'shorter incident')}; sample with `nvidia-smi -lms 100`"
        )
