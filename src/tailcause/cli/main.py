"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import io
import os
import sys
import time
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tailcause.cli import lab
from tailcause.cli import settings as settings_file
from tailcause.cli.output import print_json, say
from tailcause.model.errors import InputError, TailcauseError

app = typer.Typer(
    help="Says why a GPU job's slow steps or requests were slow, and who caused it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(lab.app, name="lab")

_MAX_AUTOMATIC_BYTES = 100 << 20

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
NoEbpf = Annotated[bool, Option("--no-ebpf", help="Use only /proc and cgroup files.")]


OtlpHttp = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Receive OTLP traces over HTTP.")
]
OtlpGrpc = Annotated[
    str | None, Option(metavar="[HOST:]PORT", help="Receive OTLP traces over gRPC.")
]
Scrape = Annotated[str | None, Option(metavar="URL", help="A server's Prometheus metrics.")]
ScrapeMetric = Annotated[
    str | None, Option(metavar="NAME", help="Its latency histogram, if not vLLM, SGLang or Triton.")
]


SloMs = Annotated[
    float, Option(min=0, metavar="MS", help="Hide incidents in which no span took longer.")
]
Pids = Annotated[
    list[int] | None, Option("--pid", metavar="PID", help="A process, with its descendants.")
]
Cgroups = Annotated[list[str] | None, Option(metavar="PATH", help="A cgroup, with those below it.")]


class Method(str, Enum):
    auto = "auto"
    correlation = "correlation"


@app.command()
def demo() -> None:
    """Inject real faults beside a small workload, and show what is diagnosed."""
    from tailcause.lab.demo import run_demo

    run_demo(say, sys.stdout)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Load the probes, and give the fix for each signal that is missing."""
    from dataclasses import asdict

    from tailcause.agent.doctor import examine
    from tailcause.report.terminal import Page

    checks = examine()
    if as_json:
        print_json({"schema": 1, "checks": [asdict(check) for check in checks]})
        return
    page = Page(sys.stdout)
    for check in checks:
        page.line(
            ("ok      ", "green") if check.ok else ("missing ", "red"),
            f"{check.name}: {check.detail}",
        )
        if check.fix:
            page.line(f"fix: {check.fix}", indent=8)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    output: Annotated[
        Path | None,
        Option(
            "-o", "--output", metavar="REC", help="Where to record. Default: a new folder here."
        ),
    ] = None,
    step_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="An output line that ends a step, or `megatron`.")
    ] = None,
    no_ebpf: NoEbpf = False,
    otlp_http: OtlpHttp = None,
    otlp_grpc: OtlpGrpc = None,
    scrape: Scrape = None,
    scrape_metric: ScrapeMetric = None,
) -> None:
    """Run a command, record it, and print the findings on standard error."""
    from tailcause._api import diagnose
    from tailcause.agent import launcher
    from tailcause.collect.options import Options
    from tailcause.report.terminal import show

    path = output or Path(f"tailcause-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.rec")
    options = Options(not no_ebpf, otlp_http, otlp_grpc, scrape, scrape_metric)
    status = launcher.run(path, command, step_pattern, say, options)
    try:
        # Running out of memory or of allotted time here would fail a job that succeeded.
        if sum(file.stat().st_size for file in path.iterdir()) > _MAX_AUTOMATIC_BYTES:
            say(f"The recording is large, so run `tailcause diagnose {path}` when it suits you.")
        else:
            show(diagnose(path), sys.stderr)
    except KeyboardInterrupt:
        pass
    except TailcauseError as error:
        say(str(error))
    except Exception as error:  # the job's status matters more than our findings
        say(f"The diagnosis failed ({error!r}); `tailcause diagnose {path}` shows more.")
    raise typer.Exit(status)


@app.command()
def record(
    output: Annotated[Path, Option("-o", "--output", metavar="REC", help="A new folder.")],
    pid: Pids = None,
    cgroup: Cgroups = None,
    duration: Annotated[
        float | None, Option(metavar="SECONDS", help="Default: until Ctrl-C or the target exits.")
    ] = None,
    no_ebpf: NoEbpf = False,
    otlp_http: OtlpHttp = None,
    otlp_grpc: OtlpGrpc = None,
    scrape: Scrape = None,
    scrape_metric: ScrapeMetric = None,
) -> None:
    """Record processes that are already running."""
    from tailcause.agent import recorder
    from tailcause.collect.options import Options
    from tailcause.collect.targets import Targets

    if not pid and not cgroup:
        raise InputError("There is nothing to record; give --pid or --cgroup.")
    if duration is not None and not 0 < duration < 1e9:
        raise InputError(f"--duration is {duration:g}; give a positive number of seconds.")
    options = Options(not no_ebpf, otlp_http, otlp_grpc, scrape, scrape_metric)
    recorder.record(output, Targets(pid or (), cgroup or ()), duration, say, options)


@app.command()
def diagnose(
    recordings: Annotated[list[Path] | None, Argument(metavar="[REC]...")] = None,
    latency: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A log with one row for each span.")
    ] = None,
    method: Annotated[
        Method, Option(help="`auto` uses the ledger where there is one.")
    ] = Method.auto,
    as_json: AsJson = False,
    slo_ms: SloMs = 0,
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="Name a log's column, as in duration=took_ms."),
    ] = None,
    unit: Annotated[
        str | None, Option(metavar="s|ms|us|ns", help="The unit of a log's durations.")
    ] = None,
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="For dates with no zone. Default: this host's.")
    ] = None,
) -> None:
    """Find the slow spans, and say why they were slow."""
    from tailcause import _api
    from tailcause.report.terminal import show

    findings = _api.diagnose(
        *recordings or (),
        latency=latency or (),
        method=method.value,
        columns=dict(text.partition("=")[::2] for text in column or ()),
        slo_ms=slo_ms,
        unit=unit,
        timezone=timezone,
    )
    if as_json:
        print_json(findings.to_dict())
    else:
        show(findings, sys.stdout)


@app.command(context_settings={"auto_envvar_prefix": "TAILCAUSE"})
def watch(
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            is_eager=True,
            callback=settings_file.load,
            help="A TOML file of these options.",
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
    webhook: Annotated[
        str | None, Option(metavar="URL", help="Post each line there, as JSON.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="DIR", help="Keep a rolling recording.")
    ] = None,
    otlp_logs: Annotated[
        str | None, Option(metavar="URL", help="Post each line there, as an OTLP log.")
    ] = None,
    max_disk_mb: Annotated[
        int, Option(min=1, metavar="MB", help="The most that it may take.")
    ] = 1000,
    slo_ms: SloMs = 0,
    no_ebpf: NoEbpf = False,
) -> None:
    """Report incidents as they happen. With no target, follow every process that uses a GPU."""
    from tailcause.agent import watcher
    from tailcause.collect.targets import Targets
    from tailcause.report import lines

    line = lines.as_json if as_json else lines.as_text
    targets = Targets(pid or (), cgroup or ()) if pid or cgroup else None
    settings = watcher.Settings(
        listen, webhook, otlp_logs, output, max_disk_mb * 10**6, slo_ms, not no_ebpf
    )
    watcher.watch(targets, settings, lambda update: print(line(update), flush=True), say)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the locale
    try:
        app(prog_name="tailcause")
    except TailcauseError as error:
        say(str(error))
        sys.exit(error.exit_status)
