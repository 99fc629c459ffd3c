"""Where the command starts. It imports nothing more until the job's modules are out of the way."""

import os
import sys


def _put_jobs_folders_last() -> None:
    """`PYTHONPATH` and the working folder are the job's, and may hide a module that we need.
    They stay on the path, as some clusters provide packages only that way."""
    theirs = set(map(os.path.abspath, ["", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]))
    theirs.discard(os.path.abspath(os.path.join(__file__, "../../..")))  # where we are installed
    sys.path.sort(key=lambda entry: os.path.abspath(entry) in theirs)


def main() -> None:
    try:  # noqa: SIM105
        _put_jobs_folders_last()
    except FileNotFoundError:  # the working folder was deleted
        pass
    from tailcause.cli.app import run_command

    run_command()
