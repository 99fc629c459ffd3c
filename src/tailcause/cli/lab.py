"""`tailcause lab`."""

import json
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tailcause.cli.options import AsJson, NoEbpf
from tailcause.cli.output import print_json, progress, say
from tailcause.model.errors import InputError, as_input_error

app = typer.Typer(
    help="Measure the accuracy of tailcause on injected faults.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Output = Annotated[
    Path | None,
    Option(
        "-o",
        "--output",
        metavar="DIR",
        help="Where to save the results. Default: a new folder here.",
    ),
]


def _new_folder(output: Path | None) -> Path:
    folder = output or Path(f"lab-{time.strftime('%Y%m%d-%H%M%S')}")
    with as_input_error(f"Cannot create {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            return folder
    raise InputError(f"{folder} is not empty; choose another path or remove it.")


def _check(given: list[str] | None, known: Collection[str]) -> None:
    if unknown := set(given or ()) - set(known):
        raise InputError(
            f"The lab has no {min(unknown)!r}; choose from {', '.join(sorted(known))}."
        )


@app.command()
def run(
    output: Output = None,
    seed: Annotated[
        int, Option(help="Random seed for each fault's onset, length and strength.")
    ] = 1,
    trials: Annotated[int, Option(min=0, help="Trials with a harmful fault, per cause.")] = 17,
    pairs: Annotated[int, Option(min=0, help="Trials with two faults at once.")] = 17,
    control_minutes: Annotated[
        float,
        Option(
            min=0,
            max=600,
            help="Minutes with no fault: half quiet, half with harmless background load.",
        ),
    ] = 20,
    workload: Annotated[list[str] | None, Option(help="Only these workloads.")] = None,
    cause: Annotated[list[str] | None, Option(help="Only these causes.")] = None,
    trace: Annotated[
        list[Path] | None,
        Option(exists=True, dir_okay=False, help="A profiler's trace for simulated_gpu to replay."),
    ] = None,
    live: Annotated[
        bool, Option("--live", help="Also run `watch`, and measure how soon it reports each fault.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Inject faults, save the recordings, and score them. Needs root for most faults."""
    from tailcause.lab.campaign import Campaign
    from tailcause.lab.faults import FAULTS, WORKLOADS

    causes = {str(fault.cause) for fault in FAULTS.values() if fault.cause}
    _check(workload, WORKLOADS)
    _check(cause, causes)
    folder = _new_folder(output)
    Campaign(folder, seed, say, live, trace or ()).run(
        workload or list(WORKLOADS), cause or [], trials, pairs, control_minutes * 60
    )
    score([folder], as_json)


@app.command()
def real(
    output: Output = None,
    seed: Annotated[
        int, Option(help="Random seed for each fault's onset, length and strength.")
    ] = 1,
    trials: Annotated[int, Option(min=0, max=200, help="Trials per program.")] = 20,
    control_minutes: Annotated[
        float, Option(min=0, max=600, help="Total minutes with no fault.")
    ] = 0,
    program: Annotated[list[str] | None, Option(help="Only these programs.")] = None,
    load: Annotated[
        float, Option(min=0.1, max=4, help="Multiplier for each server's usual request rate.")
    ] = 1,
    as_json: AsJson = False,
) -> None:
    """Install third-party programs, inject faults, and score the diagnoses. Needs root."""
    from tailcause.lab.real import campaign
    from tailcause.lab.real.catalog import PROGRAMS

    _check(program, PROGRAMS)
    if os.geteuid():
        raise InputError("The programs run in a test network, which needs root; use sudo.")
    folder = _new_folder(output)
    names = list(dict.fromkeys(program or PROGRAMS))
    campaign.run(folder, names, seed, trials, say, control_minutes * 60, load)
    score([folder], as_json)


@app.command()
def score(folders: Annotated[list[Path], Argument(metavar="DIR")], as_json: AsJson = False) -> None:
    """Score saved recordings again. Writes results.json and accuracy.png into the first DIR."""
    from tailcause.lab import gpu_campaign, gpu_score, hangs, ranks, score, summary, tables

    if any(folders[0].rglob(gpu_campaign.LABELS)):
        with progress() as show:
            result = gpu_score.score(folders, show)
        print(json.dumps(result, indent=2) if as_json else gpu_score.text(result))
        return
    if (folders[0] / hangs.LABELS).exists():
        rows = hangs.score(folders[0])
        print(json.dumps(rows, indent=2) if as_json else hangs.text(rows))
        return
    if (folders[0] / ranks.LABELS).exists():
        found = ranks.score(folders[0])
        text = tables.ranks_markdown(found, ranks.CLOCKS)
        print(json.dumps(found, indent=2) if as_json else text)
        return
    figures = summary.summarise(score.score(folders))
    if as_json:
        print_json(figures)
    else:
        print(tables.markdown(figures))
    try:
        (folders[0] / "results.json").write_text(json.dumps(figures))
        if figures["real"]["harmless"] or figures["simulated"]["harmless"]:
            tables.plot(figures, folders[0] / "accuracy.png")
    except ImportError:
        say("There is no plot, as matplotlib is missing; install the `lab` extra.")
    except OSError as error:
        say(f"The results were not saved in {folders[0]} ({error.strerror}).")


@app.command()
def ranks(
    output: Output = None,
    seed: Annotated[
        int, Option(help="Random seed for each fault's rank, length and strength.")
    ] = 1,
    trials: Annotated[int, Option(min=0, max=100, help="Trials for each of the four faults.")] = 10,
    controls: Annotated[int, Option(min=0, max=100, help="Trials with no fault.")] = 10,
    no_ebpf: NoEbpf = False,
    as_json: AsJson = False,
) -> None:
    """Inject a CPU, disk, link or GC fault on one of four ranks. Needs root."""
    from tailcause.lab import ranks

    folder = _new_folder(output)
    ranks.run(folder, seed, trials, controls, ["--no-ebpf"] if no_ebpf else [], say)
    score([folder], as_json)


@app.command()
def hangs(
    output: Output = None,
    seed: Annotated[int, Option(help="Random seed for each fault's rank and step.")] = 1,
    kind: Annotated[list[str] | None, Option(help="Only these faults.")] = None,
    backend: Annotated[list[str] | None, Option(help="gloo, or the simulated nccl.")] = None,
    no_ebpf: NoEbpf = False,
    as_json: AsJson = False,
) -> None:
    """Hang one of three torchrun ranks, and score what `status` and `diagnose` say."""
    from tailcause.lab import hangs

    _check(kind, hangs.KINDS)
    _check(backend, hangs.BACKENDS)
    kinds, backends = dict.fromkeys(kind or hangs.KINDS), dict.fromkeys(backend or hangs.BACKENDS)
    folder = _new_folder(output)
    hangs.run(folder, seed, list(kinds), list(backends), say, uses_ebpf=not no_ebpf)
    score([folder], as_json)


@app.command()
def loops(
    output: Output = None,
    seed: Annotated[
        int, Option(help="Random seed for each fault's kind, length and strength.")
    ] = 1,
    faults: Annotated[int, Option(min=0, max=1000, help="Total number of faults.")] = 66,
    control_minutes: Annotated[
        float, Option(min=0, max=600, help="Total minutes with no fault.")
    ] = 0,
    loop: Annotated[list[str] | None, Option(help="Only these loops.")] = None,
    as_json: AsJson = False,
) -> None:
    """Inject faults into PyTorch loops on the simulated GPU, and score the diagnoses."""
    from tailcause.lab import gpu_campaign
    from tailcause.lab.gpu_stage import Device
    from tailcause.lab.simgpu import pytorch

    _check(loop, gpu_campaign.LOOPS + gpu_campaign.OTHER_LOOPS)
    device, names = Device(pytorch.python(say)), list(dict.fromkeys(loop or gpu_campaign.LOOPS))
    folder = _new_folder(output)
    gpu_campaign.run(folder, device, names, seed, faults, control_minutes * 60, say)
    score([folder], as_json)


@app.command()
def gpu(
    output: Output = None,
    simulated: Annotated[
        bool, Option("--simulated", help="Do a dry run on the simulated GPU.")
    ] = False,
    stage: Annotated[list[str] | None, Option(help="Only these stages.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the diagnosis and its overhead on a real GPU in under 8 minutes. Changes no setting."""
    from tailcause.lab import gpu_check

    _check(stage, gpu_check.LIMITS_S)
    device = gpu_check.find_device(simulated, say)
    folder = _new_folder(output)
    result = gpu_check.run(folder, device, list(dict.fromkeys(stage or gpu_check.LIMITS_S)), say)
    if as_json:
        print_json(result)
    else:
        print(gpu_check.text(result))


@app.command("stand-in", context_settings={"allow_interspersed_args": False})
def stand_in(
    command: Annotated[list[str], Argument(metavar="-- COMMAND")],
    gpus: Annotated[int, Option(min=1, max=8, help="Number of simulated GPUs.")] = 1,
    log: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="Where to write the simulated GPU's log.",
        ),
    ] = None,
) -> None:
    """Run a command on simulated GPUs. Its `python` has PyTorch's real CUDA build."""
    from tailcause.lab.simgpu import session

    raise typer.Exit(session.run(command, gpus, log, say))
