"""Applies the advice for faults in real programs, and sets the saving against the predicted one.

    python benchmarks/predictions.py record FOLDER [--seed N] [CASE...]    # as root
    python benchmarks/predictions.py score FOLDER

A program runs with a fault and is diagnosed. It then runs again with the change that the advice
asks for, and with other arrivals. The seed picks those, and each fault's strength.
"""

import argparse
import json
import random
import re
import shutil
from pathlib import Path
from statistics import median
from typing import NamedTuple

from advised import stage
from advised.cases import CASES, Case

import tailcause
from tailcause.lab.runner import hardware

HELPS_FROM_SHARE = 0.05


class Told(NamedTuple):
    ms: float
    advice: str
    without_ms: tuple[float, float] | None


def told(recording: Path, case: Case) -> Told:
    """Of several ranks, the one that has most of the part."""
    profiles, found = tailcause.diagnose(recording).profiles, []
    most = max(profiles, key=lambda one: one.count)
    for profile in (one for one in profiles if one.name == most.name):
        if case.figure == "p50":
            found += [(x.ms, x) for x in profile.typical if x.part == case.part]
        else:
            found += [(x.excess_ms, x) for x in profile.tail if x.cause == case.part]
    ms = getattr(most, f"{case.figure}_ms")
    if not found:
        return Told(ms, "", None)
    part = max(found, key=lambda pair: pair[0])[1]
    return Told(ms, part.advice or "", part.without_range_ms)


def record(folder: Path, name: str, seed: int) -> None:
    case, dice = CASES[name], random.Random(f"{name} {seed}")
    settings = case.fault(dice.uniform(0.85, 1.15))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    stage.record(case.program, settings, dice.getrandbits(32), folder / "before")
    advice = told(folder / "before", case).advice
    if fitting := re.search(case.advice, advice):
        settings |= case.change(*fitting.groups())
        stage.record(case.program, settings, dice.getrandbits(32), folder / "after")
    (folder / "applied.json").write_text(json.dumps({"advice": advice, "settings": settings}))
    print(f"{name}: {'' if fitting else 'NOT APPLIED: '}{advice}", flush=True)


def score(folder: Path) -> None:
    """Advice that could not be applied did not help, and no prediction is a miss."""
    names = [name for name in CASES if (folder / name).exists()]
    helped, inside, errors = 0, 0, []
    print("| Case | Figure | Before, ms | Saved, ms | Predicted, ms | Middle's error |")
    for name in names:
        case = CASES[name]
        before = told(folder / name / "before", case)
        saved, predicted, error = "advice not applied", "none", ""
        if before.without_ms:
            most_ms, least_ms = (before.ms - ms for ms in before.without_ms)
            predicted = f"{least_ms:.1f} to {most_ms:.1f}"
        if (folder / name / "after/finished").exists():
            saved_ms = before.ms - told(folder / name / "after", case).ms
            saved, helped = f"{saved_ms:.1f}", helped + (saved_ms > HELPS_FROM_SHARE * before.ms)
            if before.without_ms:
                inside += (is_inside := least_ms <= saved_ms <= most_ms)
                errors.append((least_ms + most_ms) / 2 / saved_ms - 1)
                error = f"{errors[-1]:+.0%}{'' if is_inside else ', outside'}"
        print(f"| {name} | {case.figure} | {before.ms:.1f} | {saved} | {predicted} | {error} |")
    print(
        f"Of {len(names)}, the advice helped in {helped}, and {len(errors)} had a prediction to "
        f"test. The saving was inside it in {inside}, and the median error of its middle was "
        f"{median(map(abs, errors or [float('nan')])):.1%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "score"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_intermixed_args()
    if given.action == "score":
        score(given.folder)
    else:
        print(hardware())
        for chosen in given.cases or CASES:
            record(given.folder.absolute() / chosen, chosen, given.seed)
