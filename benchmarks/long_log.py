"""Diagnoses generated latency logs with an incident in every 500 rows.

Run: python benchmarks/long_log.py [--steps] [ROWS...]

With --steps, the log has a step counter and a clock, and no durations.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import usage

SIZES = (100_000, 1_000_000, 10_000_000)
ROWS_APART, SLOW_ROWS, BLOCK_ROWS = 500, 10, 100_000
_READ = """
import sys, pathlib
from tailcause.importers import layouts, values
print(len(layouts.read(values.Hints(), spans=[pathlib.Path(sys.argv[1])]).logs))
"""


def write(rows: int, path: Path, has_counter: bool) -> None:
    """Steps of 20 ms, end to end. Those of an incident take five times as long."""
    chance, end_s = np.random.default_rng(0), np.array([1_800_000_000.0])
    is_slow = (np.arange(BLOCK_ROWS) - ROWS_APART // 2) % ROWS_APART < SLOW_ROWS
    with open(path, "w") as file:
        file.write("timestamp,step\n" if has_counter else "timestamp,latency_ms\n")
        for first in range(0, rows, BLOCK_ROWS):
            took_ms = np.where(is_slow, 100, 20) * chance.lognormal(0, 0.05, BLOCK_ROWS)
            end_s = end_s[-1] + np.cumsum(took_ms / 1000)
            other = range(first, first + BLOCK_ROWS) if has_counter else took_ms.round(3).tolist()
            file.writelines(map("{:.6f},{}\n".format, end_s.tolist(), other))


def measure(rows: int, has_counter: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write(rows, path := Path(folder, "steps.csv"), has_counter)
        cost = usage.of_tailcause("diagnose", "--json", path)
        reading = usage.of_python("-c", _READ, path)
    if (found := len(json.loads(cost.output)["incidents"])) != rows // ROWS_APART:
        sys.exit(f"There are {rows // ROWS_APART} incidents, and the diagnosis found {found}.")
    print(f"{rows:,} rows, {found:,} incidents: {cost}. Reading alone: {reading}.", flush=True)
    return cost.cpu_s


if __name__ == "__main__":
    sizes = [int(word) for word in sys.argv[1:] if word != "--steps"] or SIZES
    cpu_s = np.array([measure(rows, "--steps" in sys.argv) for rows in sizes])
    if ratios := ", ".join(f"{x:.1f}" for x in cpu_s[1:] / cpu_s[:-1]):
        print(f"Each took {ratios} times the CPU time of the one before.")
