"""`tailcause diagnose` and `tailcause export`."""

import gc
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailcause.cli.options import (
    AsJson,
    Columns,
    DateOrder,
    Html,
    MinLossMs,
    Since,
    SloMs,
    Unit,
    Until,
)
from tailcause.cli.output import check_writable, print_json, progress, say, write_private


class Method(str, Enum):
    auto = "auto"
    correlation = "correlation"


class Format(str, Enum):
    perfetto = "perfetto"
    parquet = "parquet"


def _count(text: str) -> int:
    """As it is printed, with commas."""
    return int(text.replace(",", ""))


def diagnose(
    recordings: Annotated[
        list[Path] | None,
        Argument(
            metavar="PATH",
            help="Recordings, logs, traces, GPU logs, NCCL dumps, or folders of them.",
        ),
    ] = None,
    latency: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Read FILE as a latency log, rank table, profiler trace or NCCL log. Rarely "
            "needed: PATH takes any file.",
        ),
    ] = None,
    gpu: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Output of nvidia-smi --query-gpu or dmon.")
    ] = None,
    baseline: Annotated[
        Path | None,
        Option(
            metavar="REC",
            help="A recording of a good run, to explain a run that is slow throughout.",
        ),
    ] = None,
    method: Annotated[
        Method,
        Option(
            help="`auto` uses measured thread waits if they were recorded. `correlation` only "
            "checks which metrics rose with latency."
        ),
    ] = Method.auto,
    as_json: AsJson = False,
    html: Html = None,
    shows_all: Annotated[
        bool, Option("--all", help="Print the full report, not just one screen.")
    ] = False,
    slowest: Annotated[
        int, Option(metavar="N", help="Also explain the N slowest steps or requests.")
    ] = 0,
    at: Annotated[
        str | None, Option(metavar="TIME", help="Also explain the step or request running at TIME.")
    ] = None,
    span_id: Annotated[
        str | None,
        Option(
            "--id", metavar="ID", help="Also explain the request with this request or trace id."
        ),
    ] = None,
    step: Annotated[
        int | None,
        Option(metavar="N", parser=_count, help="Also explain step N, as the job numbers it."),
    ] = None,
    since: Since = None,
    until: Until = None,
    slo_ms: SloMs = 0,
    min_loss_ms: MinLossMs = None,
    cluster: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Analyse the nodes' recordings in parallel on this Dask scheduler.",
        ),
    ] = None,
    column: Columns = None,
    unit: Unit = None,
    timezone: Annotated[
        str | None,
        Option(
            metavar="ZONE", help="The time zone of timestamps that have none. Default: this host's."
        ),
    ] = None,
    date_order: DateOrder = None,
    start_time: Annotated[
        str | None, Option(metavar="TIME", help="The start time of files that have no dates.")
    ] = None,
    gpu_interval: Annotated[
        float | None,
        Option(metavar="SECONDS", help="The sampling interval of a GPU log with no timestamps."),
    ] = None,
    work: Annotated[
        str | None,
        Option(metavar="GLOB", help="Which names in a rank table are work, as opposed to waiting."),
    ] = None,
) -> None:
    """Explain slow steps, slow requests and stragglers."""
    from tailcause.agent import footprint

    footprint.prepare(footprint.OFFLINE_LARGE_BYTES)
    from tailcause.analysis.node import Options
    from tailcause.importers.values import Hints
    from tailcause.pipeline import files, span_queries

    gc.freeze()  # or each collection goes through all that was imported
    columns = dict(text.partition("=")[::2] for text in column or ())
    request = files.Request(
        recordings or [],
        latency or [],
        gpu or [],
        baseline,
        Hints(columns, unit, timezone, start_time, gpu_interval, work, date_order),
        Options(
            method.value,
            slo_ms,
            min_loss_ms=min_loss_ms,
            wanted=span_queries.wanted(slowest, span_id, step),
        ),
        cluster,
        wants_charts=html is not None,
        at=at,
        since=since,
        until=until,
    )
    if html:
        check_writable(html)
    with progress() as report:
        found = files.diagnose(request, report)
    if html:  # first, as the reader of the output may stop early
        from tailcause.report.html import render

        write_private(html, render(found.findings, found.charts, found.result))
    if as_json:
        print_json(found.findings.to_dict())
    else:
        from tailcause.report.terminal import show

        show(found.findings, sys.stdout, shows_all=shows_all)
    if html:
        say(f"Wrote {html}.")


def export(
    recording: Annotated[Path, Argument(metavar="REC", help="A recording, or a folder of them.")],
    form: Annotated[Format, Option("--format")],
    output: Annotated[
        Path,
        Option(
            "-o", "--output", metavar="PATH", help="The file to create, or the folder for Parquet."
        ),
    ],
) -> None:
    """Export a recording to Perfetto or Parquet."""
    from tailcause.pipeline import export

    with progress() as report:
        (export.perfetto if form == Format.perfetto else export.parquet)(recording, output, report)
    say(f"Wrote {output}.")
