"""The one process that joins the nodes' results, at sizes whose nodes would take long here.

Four generated nodes are diagnosed, and the others get copies of the last three's results.
Run: python benchmarks/joining.py RANKS STEPS
"""

import json
import os
import pickle
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from tailcause.analysis import node
from tailcause.model.states import State
from tailcause.pipeline import explain

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from generated import Delay, GeneratedJob

REAL_NODES, RANKS_PER_NODE, PLANTED = 4, 8, 5


def measure(ranks: int, steps: int) -> None:
    episode_ms = np.where(np.arange(steps) // (steps // 20) == 12, 30.0, 0)
    delay = Delay(State.RUNNABLE, lambda rank: episode_ms * (rank == PLANTED))
    job = GeneratedJob(REAL_NODES * RANKS_PER_NODE, steps, RANKS_PER_NODE, [delay])
    real, results = [], []
    for number, source in enumerate(job.nodes()):
        results.append(pickle.dumps(node.analyse(node.Node(number, source, node.Options()))))
        real += [source] * (number == 0)  # only the straggler's is asked again

    def copy(number: int) -> object:
        found, summaries = pickle.loads(results[number and 1 + number % (REAL_NODES - 1)])
        places = enumerate(summaries, number * RANKS_PER_NODE)
        return found, [replace(x, rank=replace(x.rank, rank=n, size=ranks)) for n, x in places]

    def run(function, items):
        return map(copy, range(len(items))) if function is node.analyse else map(function, items)

    started_s = time.process_time()
    findings = explain(real * (ranks // RANKS_PER_NODE), run=run).findings
    with open(os.devnull, "w") as nowhere:
        json.dump(findings.to_dict(), nowhere, indent=2)
    if (named := [one.rank for one in findings.stragglers]) != [PLANTED]:
        sys.exit(f"The straggler is rank {PLANTED}, and the diagnosis said {named}.")
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{time.process_time() - started_s:.1f} s of CPU, {peak_mb:.0f} MB")


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:]))
