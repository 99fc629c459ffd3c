"""`tailcause lab hangs`: one rank of a torchrun job goes wrong, and the job is then killed."""

import json
import os
import random
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tailcause._api import diagnose
from tailcause.collect.procfs.targets import Targets
from tailcause.lab.rig import Process, Rig, open_rig
from tailcause.lab.simgpu import SimulatedGpus, pytorch, session
from tailcause.model.errors import InputError
from tailcause.model.findings import as_json
from tailcause.pipeline import now

LABELS = "hangs.json"
_PROGRAM = Path(__file__).parent / "programs/unedited/hanging.py"
LINES = {
    found[1]: number
    for number, line in enumerate(_PROGRAM.read_text().splitlines(), 1)
    if (found := re.search(r"# fault: (\w+)", line))
}
KINDS, BACKENDS = (*LINES, "exit"), ("gloo", "nccl")
_ONLY_NCCL = ("hung_gpu", "exit")  # gloo fails at once when a rank is gone
_RANKS, _AT_ONCE, _START_S, _PATIENCE_S, _IN_TIME_S = 3, 2, 150, 25, 15
_NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
_starting = threading.Lock()  # the rig is made for one thread


@dataclass
class Trial:
    kind: str
    backend: str
    rank: int
    step: int
    delay_s: float | None = None  # until `status` told of a hang
    told: Any = None  # what it told


def run(
    folder: Path,
    seed: int,
    kinds: Sequence[str],
    backends: Sequence[str],
    say: Callable[[str], None],
    *,
    uses_ebpf: bool,
) -> None:
    chance = random.Random(seed)
    trials = [
        Trial(kind, backend, chance.randrange(_RANKS), chance.randrange(20, 60))
        for backend in backends
        for kind in kinds
        if backend == "nccl" or kind not in _ONLY_NCCL
    ]
    python = pytorch.python(say) if "nccl" in backends else None
    with (
        open_rig(len(trials) * (_START_S + _PATIENCE_S)) as rig,
        ThreadPoolExecutor(_AT_ONCE) as pool,
    ):
        for trial in pool.map(lambda one: _play(rig, one, folder, python, uses_ebpf), trials):
            say(f"Ran {trial.kind} with {trial.backend}.")
    (folder / LABELS).write_text(json.dumps(list(map(asdict, trials))))


def _play(rig: Rig, trial: Trial, folder: Path, cuda_python: Path | None, uses_ebpf: bool) -> Trial:
    name, python, variables = f"{trial.backend}-{trial.kind}", Path(sys.executable), {}
    (scratch := rig.folder / name).mkdir()
    if trial.backend == "nccl" and cuda_python:
        gpus, python = SimulatedGpus(scratch, scratch, _RANKS, cuda_python), cuda_python
        variables = session.environment(gpus, python, None)
    arguments = trial.backend, trial.kind, trial.rank, trial.step, scratch
    command: list[object] = ["env", "GLOO_SOCKET_IFNAME=lo", *map("=".join, variables.items())]
    command += [] if uses_ebpf or os.geteuid() else _NO_CAPABILITIES
    command += sys.executable, "-m", "tailcause", "run", "-o", folder / name, "--", python
    command += "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    command += "--nproc-per-node", _RANKS, _PROGRAM, *arguments
    with _starting:
        job = rig.start(list(map(str, command)), is_chatty=True, cpus=rig.allowed_cpus)
    try:
        _await_verdict(job, trial, folder / name, scratch)
        time.sleep(1)
    finally:
        _kill(job)
        (folder / f"{name}.log").write_bytes(job.errors.read_bytes())
    return trial


def _await_verdict(job: Process, trial: Trial, recording: Path, scratch: Path) -> None:
    until = time.time() + _START_S
    while time.time() < until and job.popen.poll() is None:
        time.sleep(0.25)
        if len(marks := list(scratch.glob("stalled-*"))) == _RANKS:
            until = (stalled := max(mark.stat().st_mtime for mark in marks)) + _PATIENCE_S
            with suppress(InputError):
                if hangs := now.of_folder(recording, time.time()).to_dict()["hangs"]:
                    trial.delay_s, trial.told = time.time() - stalled, hangs[0]
                    return


def _kill(job: Process) -> None:
    """As a scheduler does, with the recorder first. torchrun's ranks leave its process group."""
    with suppress(InputError):
        (family := Targets([job.pid])).refresh()
        for pid in sorted(family.pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    job.end()


def score(folder: Path) -> list[dict[str, Any]]:
    rows = []
    for trial in (Trial(**one) for one in json.loads((folder / LABELS).read_text())):
        hangs = []
        with suppress(InputError):
            hangs = as_json(diagnose(folder / f"{trial.backend}-{trial.kind}").hangs)
        in_time = trial.delay_s is not None and trial.delay_s <= _IN_TIME_S
        named = {
            rank for one in filter(None, [trial.told, *hangs]) for rank in one["ranks_at_fault"]
        }
        row = {
            "kind": trial.kind,
            "backend": trial.backend,
            "delay_s": trial.delay_s,
            "live": in_time and _is_right(trial, trial.told),
            "afterwards": len(hangs) == 1 and _is_right(trial, hangs[0]),
            "innocent": sorted(named - {trial.rank}),
        }
        rows.append(row)
    return rows


def _is_right(trial: Trial, hang: Any) -> bool:
    """On a GPU, a collective's line is long past when its rank waits, so evidence has it."""
    frames = (hang["groups"][0]["site"] or {}).get("stack") or ()
    own = next((frame for frame in frames if _PROGRAM.name in frame), "")
    said = " ".join(hang["evidence"]) if trial.kind == "other_collective" else own
    has_line = trial.kind not in LINES or f"{_PROGRAM.name}:{LINES[trial.kind]})" in said
    return has_line and hang["ranks_at_fault"] == [trial.rank]


def text(rows: list[dict[str, Any]]) -> str:
    lines = [
        "| Fault | Backend | Reported after | Right, live | Right, afterwards | Innocent ranks |"
    ]
    lines.append("|---|---|---|---|---|---|")
    for row in rows:
        delay = "never" if row["delay_s"] is None else f"{row['delay_s']:.1f} s"
        backend = "simulated NCCL" if row["backend"] == "nccl" else row["backend"]
        marks = ("yes" if row[key] else "NO" for key in ("live", "afterwards"))
        cells = row["kind"], backend, delay, *marks, str(len(row["innocent"]))
        lines.append(f"| {' | '.join(cells)} |")
    right = (f"{sum(row[key] for row in rows)}/{len(rows)}" for key in ("live", "afterwards"))
    lines.append(f"| all | | | {' | '.join(right)} | {sum(len(x['innocent']) for x in rows)} |")
    return "\n".join(lines)
