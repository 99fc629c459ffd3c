"""`tailcause status`."""

import gc
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailcause.cli.options import AsJson
from tailcause.cli.output import print_json
from tailcause.model.errors import InputError


def status(
    recording: Annotated[
        Path | None, Argument(metavar="[REC]", help="The folder that `tailcause run` is writing.")
    ] = None,
    pid: Annotated[
        int | None,
        Option("--pid", metavar="PID", help="Inspect this process and its descendants instead."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what each process of a running job is doing now."""
    from tailcause.pipeline import now
    from tailcause.report.whereabouts import show

    gc.disable()  # it would go through every rank's position again and again
    if pid is not None and recording is None:
        from tailcause.agent import glance

        found = glance.at(pid)
    elif recording is not None and pid is None:
        found = now.of_folder(recording, time.time())
    else:
        raise InputError("Give the folder that `tailcause run` is writing, or --pid, but not both.")
    if as_json:
        print_json(found.to_dict())
    else:
        show(found, sys.stdout)
