"""Gives a program an environment of its own, which is kept for the next run."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path

from tailcause.lab.real.catalog import Program
from tailcause.lab.rig import Unavailable

_TIMEOUT_S = 1800


def kept(place: str, wanted: str, install: Callable[[Path], None]) -> Path:
    """A folder in the user's cache, which `install` fills unless it has what is wanted."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "tailcause" / place
    receipt = folder / "installed.txt"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not receipt.exists() or receipt.read_text() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            receipt.write_text(wanted)
    return folder


def environment(name: str, program: Program, say: Callable[[str], None]) -> Path:
    def install(folder: Path) -> None:
        say(f"Installing {name} in {folder}.")
        (_from_conda_forge if program.conda else _from_pypi)(folder, program)

    wanted = " ".join([*program.conda, *program.pypi, program.pypi_without_torch])
    return kept(f"programs/{name}", wanted, install)


def _from_conda_forge(folder: Path, program: Program) -> None:
    if shutil.which("micromamba") is None:
        raise Unavailable("it comes from conda-forge; install micromamba")
    output("micromamba", "create", "--yes", "--prefix", folder, "-c", "conda-forge", *program.conda)


def _from_pypi(folder: Path, program: Program) -> None:
    output(sys.executable, "-m", "venv", folder)
    install, needs = (folder / "bin/pip", "install"), list[str]()
    if program.pypi_without_torch:
        output(*install, "--no-deps", program.pypi_without_torch)
        (package,) = distributions(
            name=program.pypi_without_torch.partition("=")[0],
            path=[str(path) for path in folder.glob("lib/*/site-packages")],
        )
        needs = [need for need in package.requires or () if not need.startswith("torch")]
    output(*install, *program.pypi, *needs)


def output(*command: str | Path, failure: str = "it could not be installed ({})") -> str:
    """The reason goes in `failure`."""
    try:
        return subprocess.check_output(
            command, stderr=subprocess.PIPE, text=True, timeout=_TIMEOUT_S
        )
    except subprocess.CalledProcessError as error:
        problem = (error.stderr.strip().splitlines() or ["no message"])[-1]
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    raise Unavailable(failure.format(problem))
