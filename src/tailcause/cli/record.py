"""`tailcause run` and `tailcause record`."""

import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tailcause.cli.options import (
    AllDetail,
    Cgroups,
    NoEbpf,
    NoPaths,
    OtlpGrpc,
    OtlpHttp,
    Pids,
    Scrape,
    ScrapeMetric,
)
from tailcause.cli.output import say
from tailcause.model.errors import InputError, TailcauseError

_MAX_AUTOMATIC_BYTES = 100 << 20
_MAX_DISK_MB = 1000
MaxDiskMb = Annotated[
    int,
    Option(
        min=1,
        metavar="MB",
        help="Size limit of the recording. Periods with the fewest slow spans are dropped first.",
    ),
]


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND")],
    output: Annotated[
        Path | None,
        Option(
            "-o", "--output", metavar="REC", help="Where to record. Default: a new folder here."
        ),
    ] = None,
    step_pattern: Annotated[
        str | None,
        Option(
            metavar="REGEX",
            help="Treat each output line that matches as the end of a step. Use `megatron` for "
            "Megatron-LM.",
        ),
    ] = None,
    kernels: Annotated[
        bool,
        Option(
            "--kernels", help="Profile a few PyTorch steps, to find which GPU kernel got slower."
        ),
    ] = False,
    no_ebpf: NoEbpf = False,
    no_paths: NoPaths = False,
    all_detail: AllDetail = False,
    max_disk_mb: MaxDiskMb = _MAX_DISK_MB,
    otlp_http: OtlpHttp = None,
    otlp_grpc: OtlpGrpc = None,
    scrape: Scrape = None,
    scrape_metric: ScrapeMetric = None,
) -> None:
    """Run, record and diagnose a command. The findings go to standard error."""
    from tailcause.agent import launcher, rendezvous, start
    from tailcause.model import launch

    if shutil.which(command[0]) is None:
        raise InputError(f"Cannot run {command[0]}; check that it exists and is executable.")
    pattern = None if step_pattern is None else _checked_pattern(step_pattern)
    is_shared = rendezvous.is_one_of_many(command)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    job = re.sub(r"[^\w.-]", "_", launch.job_id(os.environ)) if is_shared else ""
    wanted = output or Path(f"tailcause-{job or stamp}.rec")

    def record_beside(link: launcher.Link, marks_fd: int | None) -> None:
        try:
            from tailcause.agent import footprint, headroom

            footprint.go_first()
            (limits := headroom.Limits()).require_room()
            ebpf_problem = limits.ebpf_problem()
            footprint.prepare()
            from tailcause.agent.sidecar import Sidecar
            from tailcause.collect.options import Options

            sources = not no_ebpf, otlp_http, otlp_grpc, scrape, scrape_metric
            options = Options(
                *sources, not no_paths, all_detail, kernels, ebpf_problem=ebpf_problem
            )
            folder, path = _place(wanted, is_shared)
            sidecar = Sidecar(
                path, options, max_disk_mb * 10**6, link, marks_fd, listener, say, folder
            )
        except Exception as error:
            link.send({"problem": _problem(error)})
            return
        if sidecar.record():
            del sidecar
            _show_findings(folder, path)
        link.send(launcher.DONE)

    try:
        # Whichever rank prints the steps needs a recorder on its own output.
        met = rendezvous.meet(wanted) if is_shared and pattern is None else None
        if isinstance(met, dict):
            launcher.become(command, met)
        listener = met
        start.beside_recorder(command, pattern, record_beside, listener)
    except Exception as error:
        say(f"{_problem(error)} The job runs unrecorded.")
    launcher.become(command, {})


def _problem(error: Exception) -> str:
    if isinstance(error, TailcauseError):
        return str(error)
    return f"The recorder could not start ({error!r})."


def _checked_pattern(text: str) -> str:
    from tailcause.model.launch import MEGATRON_STEP

    try:
        return re.compile(MEGATRON_STEP if text == "megatron" else text).pattern
    except re.error as error:
        raise InputError(
            f"--step-pattern is not a regular expression ({error}); fix it or use `megatron`."
        ) from None


def _place(wanted: Path, is_shared: bool) -> tuple[Path, Path]:
    """The folder to diagnose, and this node's recording."""
    from tailcause.collect.collector import host_name
    from tailcause.store import places

    try:
        folder, path = places.claim(wanted, host_name(), is_shared=is_shared)
    except InputError as error:
        try:
            elsewhere = Path(tempfile.gettempdir(), f"tailcause-{os.urandom(4).hex()}.rec")
            folder, path = places.claim(elsewhere, host_name(), is_shared=False)
        except (InputError, OSError):
            raise error from None
        say(f"{error} Recording to {path} instead.")
        return folder, path
    if folder != wanted:
        say(f"{wanted} already exists and was left untouched. Recording to {folder}.")
    return folder, path


def _show_findings(folder: Path, path: Path) -> None:
    from tailcause._api import diagnose
    from tailcause.agent import footprint
    from tailcause.report.terminal import show

    later = f"run `tailcause diagnose {folder}`"
    try:
        if path != folder and any(other != path for other in folder.iterdir()):
            say(f"When every node has finished, {later}.")
        # Running out of allotted time here would fail a job that succeeded.
        elif sum(file.stat().st_size for file in path.iterdir()) > _MAX_AUTOMATIC_BYTES:
            say(f"The recording is too large to diagnose automatically; {later}.")
        else:
            footprint.stay_within_limit()
            show(diagnose(path), sys.stderr)
    except TailcauseError as error:
        say(str(error))
    except MemoryError:
        say(f"The job's memory limit is too low to run the diagnosis here; {later} elsewhere.")
    except Exception as error:
        say(f"The diagnosis failed ({error!r}); `tailcause diagnose {folder}` shows more.")


def record(
    output: Annotated[
        Path,
        Option("-o", "--output", metavar="REC", help="The folder to create for the recording."),
    ],
    pid: Pids = None,
    cgroup: Cgroups = None,
    duration: Annotated[
        float | None,
        Option(
            metavar="SECONDS", help="How long to record. Default: until Ctrl-C or the target exits."
        ),
    ] = None,
    no_ebpf: NoEbpf = False,
    no_paths: NoPaths = False,
    all_detail: AllDetail = False,
    max_disk_mb: MaxDiskMb = _MAX_DISK_MB,
    otlp_http: OtlpHttp = None,
    otlp_grpc: OtlpGrpc = None,
    scrape: Scrape = None,
    scrape_metric: ScrapeMetric = None,
) -> None:
    """Record processes that are already running."""
    from tailcause.agent import footprint

    footprint.prepare()
    from tailcause.agent import recorder
    from tailcause.collect.options import Options
    from tailcause.collect.procfs.targets import Targets

    if not pid and not cgroup:
        raise InputError("There is nothing to record; give --pid or --cgroup.")
    if duration is not None and not 0 < duration < 1e9:
        raise InputError(f"--duration is {duration:g}; give a positive number of seconds.")
    sources = not no_ebpf, otlp_http, otlp_grpc, scrape, scrape_metric
    options = Options(*sources, not no_paths, all_detail)
    targets = Targets(pid or (), cgroup or ())
    recorder.record(output, targets, duration, say, options, max_disk_mb * 10**6)
