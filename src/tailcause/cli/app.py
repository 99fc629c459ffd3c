"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from tailcause.cli import compare, diagnose, lab, record, status, watch
from tailcause.cli.options import AsJson
from tailcause.cli.output import print_json, say
from tailcause.model.errors import TailcauseError

app = typer.Typer(
    help="Find out why a GPU job's steps or requests were slow, and what caused it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"tailcause {version('tailcause')}")
        raise typer.Exit


@app.callback()
def _before(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo() -> None:
    """Inject real faults into a small workload, and diagnose them."""
    from tailcause.lab.demo import run_demo

    run_demo(say, sys.stdout)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check what can be measured on this machine. Says how to fix what is missing."""
    from dataclasses import asdict

    from tailcause.agent.doctor import examine, summary
    from tailcause.report.page import Page

    checks = examine()
    if as_json:
        print_json({"schema": 1, "checks": [asdict(check) for check in checks]})
        return
    page = Page(sys.stdout)
    for check in summary(checks):
        page.line(
            ("ok      ", "green") if check.ok else ("missing ", "red"),
            f"{check.name}: {check.detail}",
        )
        if check.unmeasured:
            page.line(f"not measured: {check.unmeasured}", indent=8)
        if check.fix:
            page.line(f"fix: {check.fix}", indent=8)


def mcp(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="The folder of recordings. Nothing outside it is read."),
    ],
) -> None:
    """Serve a folder of recordings to an AI assistant. Uses MCP on stdio."""
    from tailcause.agent.mcp_server import serve

    serve(folder)


app.command(context_settings={"allow_interspersed_args": False})(record.run)
app.command()(record.record)
app.command()(status.status)
app.command()(diagnose.diagnose)
app.command()(compare.compare)
app.command(context_settings={"auto_envvar_prefix": "TAILCAUSE"})(watch.watch)
app.command()(diagnose.export)
app.command()(mcp)
app.add_typer(lab.app, name="lab")


def run_command() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the locale
    try:
        app(prog_name="tailcause")
    except TailcauseError as error:
        say(str(error))
        sys.exit(error.exit_status)
