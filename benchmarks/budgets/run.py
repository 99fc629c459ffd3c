"""Holds budgets against the jobs' own timers, and applies the first advice as it is printed.

Runs that are in FOLDER already are only scored again. The GPU is the lab's simulated one.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

import tailcause
from tailcause.report import lead

JOB, TAILCAUSE = Path(__file__).with_name("job.py"), Path(sys.executable).with_name("tailcause")
PHASES = "eval_every=50 eval_batches=80 save_every=60"
CASES = {
    "plain": f"{PHASES} epoch=100 between_ms=300 pixels=96",
    "trainer": f"loop=trainer {PHASES} pixels=96",
    "lightning": "loop=lightning eval_every=50 eval_batches=120",
    "jax": "loop=jax steps=600 eval_every=100 eval_batches=150 save_every=120",
    "gpu_plain": "device=cuda eval_every=50 eval_batches=60 save_every=60",
    "gpu_trainer": "device=cuda loop=trainer steps=200 eval_every=40 eval_batches=60",
    "gpu_lightning": "device=cuda loop=lightning steps=200 eval_every=40 eval_batches=60",
    "healthy": "",
    "decoding": "pixels=160",
    "remote_data": "steps=200 fetch_us=900",
    "few_workers": "steps=200 fetch_us=900 num_workers=1",
    "trainer_remote_data": "loop=trainer steps=200 fetch_us=700",
    "gpu_remote_data": "device=cuda steps=150 fetch_us=1500",
    "worker_start": "epoch=40 steps=320 num_workers=1 worker_start_ms=300",
    "sync": "device=cuda steps=200 host_ms=10",
    "recompiles": "warmup=7",
    "sleep": "sleep_ms=6",
    "reports": "report_every=50 between_ms=400",
    "threads": "steps=100 OMP_NUM_THREADS=2 cpus=1",
}
EVERY = {"evaluate": "eval_every", "save": "save_every", "run": "report_every"}


def applied(advice: str) -> dict[str, str]:
    """The job's options that do what the words say."""
    found = dict(re.findall(r"\b(num_workers|OMP_NUM_THREADS)=(\d+)", advice.partition(":")[0]))
    found |= dict.fromkeys(re.findall(r"(\w+)=True", advice), "1")
    if often := re.match(r"(evaluate|save|run).* every ([\d,]+) steps, not", advice):
        found[EVERY[often[1]]] = often[2].replace(",", "")
    if read := re.search(r"read results every (\d+) steps", advice):
        found["read_every"] = read[1]
    fixed = {"remove the sleep": {"sleep_ms": "0"}, "as a tensor": {"tensor_scale": "1"}}
    return found | next((options for words, options in fixed.items() if words in advice), {})


def played(folder: Path, options: dict[str, str]) -> dict:
    if not (folder / "timers.json").exists():
        folder.mkdir(parents=True)
        options, python = dict(options), [sys.executable]
        variables = os.environ | {"OMP_NUM_THREADS": options.pop("OMP_NUM_THREADS", "1")}
        launcher = ["taskset", "-c", "0"] * bool(options.pop("cpus", None))
        command = [TAILCAUSE, "run", "-o", "job.rec", "--"]
        if options.get("device") == "cuda":
            command, python = [TAILCAUSE, "lab", "stand-in", "--", *command], ["python"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        with open(folder / "output.log", "w") as log:
            how = {"cwd": folder, "env": variables, "stdout": log, "stderr": log, "timeout": 120}
            subprocess.run([*command, *launcher, *python, JOB, *flags], check=True, **how)
    return json.loads((folder / "timers.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seed", default="0")
    parser.add_argument("--no-advice", action="store_true", help="only check the budgets")
    given, errors, savings = parser.parse_args(), [], []
    for name in given.cases:
        options = dict(x.split("=") for x in CASES[name].split()) | {"seed": given.seed}
        before = played(folder := given.folder.absolute() / name, options)
        findings = tailcause.diagnose(folder / "job.rec")
        (budget,) = findings.budgets
        seconds = {part.part: part.seconds for part in budget.parts}
        print(f"{name}: {len(findings.incidents)} incidents; the parts are", end=" ")
        print(f"{sum(seconds.values()) / budget.wall_s:.1%} of {budget.wall_s:.1f} s")
        if "between_steps" in seconds:  # the job cannot time its own exit
            lived_s = before["parts"]["startup"] + before["after_start_s"]
            seconds["between_steps"] -= max(budget.wall_s - lived_s, 0)
        for part, own_s in before["parts"].items():
            errors.append(seconds.get(part, 0) / own_s - 1)
            print(f"  {part}: {seconds.get(part, 0):.2f} s for {own_s:.2f} s, {errors[-1]:+.0%}")
        for advice in lead.changes(budget)[:1]:
            print(f"  {advice}")
            if given.no_advice or not (change := applied(advice)):
                continue
            suffix = "-".join(f"{key}={value}" for key, value in change.items())
            after = played(folder.with_name(f"{name}-{suffix}"), options | change)
            saved_s = before["after_start_s"] - after["after_start_s"]
            part = next(x for x in budget.parts if x.advice and advice.startswith(x.advice))
            savings.append((saved_s, before["after_start_s"], part.saving_range_s))
            print(f"  {change} saved {saved_s:.2f} s of {before['after_start_s']:.2f} s")
    print(f"{sum(abs(x) <= 0.1 for x in errors)} of {len(errors)} parts are within 10%.")
    if told := [(saved_s, range_s) for saved_s, _, range_s in savings if range_s]:
        helped = sum(saved_s > 0.02 * whole_s for saved_s, whole_s, _ in savings)
        inside = sum(least <= saved_s <= most for saved_s, (least, most) in told)
        off = median(abs(sum(range_s) / 2 / saved_s - 1) for saved_s, range_s in told)
        print(f"The advice helped in {helped} of {len(savings)}. {inside} of {len(told)} savings")
        print(f"are inside their intervals, whose middle is {off:.0%} off in the median.")


if __name__ == "__main__":
    main()
