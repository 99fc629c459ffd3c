"""Records the replay corpus, one part at a time, in about 100 minutes. Needs root.

A part that is already there is kept, so an interrupted run can go on.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

TAILCAUSE = str(Path(sys.executable).with_name("tailcause"))
WORKLOADS = ("loop", "server", "gateway", "batcher", "training", "all_reduce")
TRAINERS = ("pytorch", "trainer", "lightning", "jax")
SERVERS = ("uvicorn", "gunicorn", "vllm", "llama_cpp", "caddy")
LOADS = (1, 1.8, 0.5)  # times the lab's usual rate, which keeps about a quarter of a CPU busy


def parts(seed: int, cases: Path | None, minutes: float) -> Iterator[tuple[str, list[str]]]:
    """Each folder, and the command that fills it once the folder is added to its end."""

    def lab(words: str) -> list[str]:
        return [TAILCAUSE, "lab", *words.split(), "--seed", str(seed), "-o"]

    workloads = " ".join(f"--workload {name}" for name in WORKLOADS)
    yield "faults/lab", lab(f"run --trials 4 --pairs 4 --control-minutes 0 {workloads}")
    if cases:
        keep = 'KEEP="$1" "$0" "$CASES/score.py" all; test -d "$1/worker_recycle"'
        yield "faults/cases", ["sh", "-c", keep, sys.executable]
    for name in (*SERVERS, *TRAINERS):
        yield f"faults/real-{name}", lab(f"real --trials 12 --program {name}")
    yield "faults/loops", lab("loops --faults 32")
    simulated = "--workload simulated_gpu --trials 3 --pairs 0 --control-minutes 0"
    yield "faults/simulated_gpu", lab(f"run {simulated}")
    healthy = f"real --trials 0 --control-minutes {minutes} --program"
    for load in LOADS:
        for name in SERVERS:
            yield f"healthy/{name}-{load}", lab(f"{healthy} {name} --load {load}")
    for name in TRAINERS:
        yield f"healthy/{name}", lab(f"{healthy} {name}")
    yield "healthy/loops", lab("loops --faults 0 --control-minutes 5 --loop accelerate --loop ddp2")
    for load in (0.3, 0.6) if cases else ():
        keep = f'"$0" "$CASES/healthy.py" --seed {seed} --load {load} --keep "$1"; test -d "$1/rec"'
        yield f"healthy/threads-{load}", ["sh", "-c", keep, sys.executable]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=Path, help="a folder with cases.py, score.py, healthy.py")
    parser.add_argument("--only", default="", help="the parts whose folder begins so")
    parser.add_argument("--minutes", type=float, default=2.7, help="of each healthy run")
    given = parser.parse_args()
    variables = os.environ | {"TAILCAUSE": TAILCAUSE, "CASES": str(given.cases)}
    for name, command in parts(given.seed, given.cases, given.minutes):
        folder, unfinished = given.corpus / name, given.corpus / "unfinished"
        if name.startswith(given.only) and not folder.exists():
            print(f"Recording {name}.", flush=True)
            shutil.rmtree(unfinished, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            # Its own score is not shown, as it would tell the misses of the programs set aside.
            subprocess.run(
                [*command, str(unfinished)], env=variables, stdout=subprocess.DEVNULL, check=True
            )
            unfinished.rename(folder)


if __name__ == "__main__":
    main()
