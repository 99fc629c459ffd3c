"""`tailcause watch`."""

import io
import os
import sys
from contextlib import closing
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import Annotated, TextIO

from typer import Exit, Option

from tailcause.cli import settings as settings_file
from tailcause.cli.options import (
    AllDetail,
    Cgroups,
    MinLossMs,
    NoEbpf,
    NoPaths,
    OtlpGrpc,
    OtlpHttp,
    Pids,
    Scrape,
    ScrapeMetric,
    SloMs,
)
from tailcause.cli.output import say
from tailcause.model.errors import InputError

_HEADER_VARIABLE, _SLO_VARIABLE, _CRASHED = "TAILCAUSE_WEBHOOK_HEADER", "TAILCAUSE_SLO", 3


class WebhookFormat(str, Enum):
    json = "json"
    slack = "slack"
    alertmanager = "alertmanager"


def watch(
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            is_eager=True,
            callback=settings_file.load,
            help="Read these options from a TOML file.",
        ),
    ] = None,
    pid: Pids = None,
    cgroup: Cgroups = None,
    as_json: Annotated[
        bool, Option("--json", envvar="TAILCAUSE_JSON", help="Print JSON lines.")
    ] = False,
    listen: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Serve /metrics and /healthz.")
    ] = None,
    anonymous_metrics: Annotated[
        bool, Option("--anonymous-metrics", help="Leave job and span names out of /metrics.")
    ] = False,
    webhook: Annotated[
        str | None, Option(metavar="URL", help="POST each incident update to URL.")
    ] = None,
    webhook_format: Annotated[
        WebhookFormat, Option(help="The payload format of the webhook.")
    ] = WebhookFormat.json,
    webhook_header: Annotated[
        list[str] | None,
        Option(metavar='"NAME: VALUE"', help="Add this header to each webhook request."),
    ] = None,
    slo: Annotated[
        list[str] | None,
        Option(
            metavar='"99% < 500ms"',
            help="Post to the webhook only when this SLO's error budget is burning fast, or a "
            "--pid target crashes.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="DIR", help="Keep a rolling recording in DIR."),
    ] = None,
    otlp_logs: Annotated[
        str | None, Option(metavar="URL", help="Send each incident update to URL as an OTLP log.")
    ] = None,
    max_disk_mb: Annotated[
        int, Option(min=1, metavar="MB", help="Size limit of the rolling recording.")
    ] = 1000,
    slo_ms: SloMs = 0,
    min_loss_ms: MinLossMs = None,
    no_ebpf: NoEbpf = False,
    no_paths: NoPaths = False,
    all_detail: AllDetail = False,
    otlp_http: OtlpHttp = None,
    otlp_grpc: OtlpGrpc = None,
    scrape: Scrape = None,
    scrape_metric: ScrapeMetric = None,
) -> None:
    """Report incidents as they happen. With no --pid or --cgroup, watch all GPU processes."""
    from tailcause.agent import footprint

    footprint.prepare()
    footprint.take_name()
    from tailcause.agent import watcher
    from tailcause.collect.options import Options
    from tailcause.collect.procfs.targets import Targets
    from tailcause.model.objective import Objective
    from tailcause.report import lines

    targets = Targets(pid or (), cgroup or ()) if pid or cgroup else None
    servers = otlp_http, otlp_grpc, scrape, scrape_metric
    sources = Options(not no_ebpf, *servers, not no_paths, all_detail)
    settings = watcher.Settings(
        listen, webhook, otlp_logs, output, max_disk_mb * 10**6, slo_ms, min_loss_ms, sources
    )
    settings = replace(
        settings,
        shows_metric_names=not anonymous_metrics,
        objective=Objective.of(_one_slo(slo)) if slo else None,
        webhook_format=webhook_format.value,
        webhook_headers=_headers(webhook_header or []),
    )
    if not webhook and (webhook_header or webhook_format != WebhookFormat.json):
        raise InputError("A webhook's format or header was given, but no URL; add --webhook URL.")
    sys.stdout, sys.stderr = map(_unbuffered, (sys.stdout, sys.stderr))
    if as_json or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        line = lines.as_json if as_json else lines.as_text
        has_crashed = watcher.watch(
            targets, settings, lambda x: sys.stdout.write(f"{line(x)}\n"), say
        )
    else:
        from tailcause.report.screen import Screen

        with closing(Screen(sys.stdout)) as screen:
            settings = replace(settings, show_status=screen.show)
            has_crashed = watcher.watch(targets, settings, screen.publish, say)
    if has_crashed:
        raise Exit(_CRASHED)


def _one_slo(texts: list[str]) -> str:
    """The flag is a list only to catch a second one, so its variable comes split at spaces."""
    if texts == os.environ.get(_SLO_VARIABLE, "").split():
        return " ".join(texts)
    if len(texts) > 1:
        raise InputError("--slo was given more than once; give one, or run a `watch` for each.")
    return texts[0]


def _headers(texts: list[str]) -> dict[str, str]:
    """The variable has one on each line, but comes to us split at every space."""
    from tailcause._http import parse_header

    variable = os.environ.get(_HEADER_VARIABLE, "")
    return dict(
        map(parse_header, variable.strip().splitlines() if texts == variable.split() else texts)
    )


def _unbuffered(stream: TextIO | None) -> TextIO:
    """A thread that is stuck in a buffer holds its lock, and Python could then not exit."""
    if stream is None:  # it was closed
        return open(os.devnull, "w")
    raw = io.FileIO(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", write_through=True)
