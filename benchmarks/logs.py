"""How long each layout of log takes to read, against only parsing it.

    python benchmarks/logs.py [ROWS [LAYOUT...]]

The yardstick is Arrow, on one thread as our reader is, for CSV and for flat JSON Lines; `json` for
the other JSON; and `re`, with the layout's own patterns, for text. Each is timed in a process of
its own, in CPU seconds, and the memory is our reader's peak.
"""

import json
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow.csv
import pyarrow.json

from tailcause.importers import latency, opening, raw
from tailcause.importers.values import Hints

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from tool_logs import REQUESTS, STEPS, T0, Row

HINTS = Hints(timezone="UTC", wants_ids=False)
ROWS_EACH = {"k6 csv": 2, "k6 json": 2, "otlp": 2, "jaeger": 2, "zipkin": 2, "torchtitan": 2}


def write(path, kind, count):
    rows = range(count // ROWS_EACH.get(kind, 1))
    has_failures = kind in REQUESTS
    story = (Row(n, T0 + n / 100, 90 + n * 7919 % 23, has_failures and n % 97 == 5) for n in rows)
    path.write_text((REQUESTS | STEPS)[kind](story))


def parse(path, layout):
    with open(path) as file:
        first = file.read(1000)
    if layout.lines:
        patterns = list(map(re.compile, layout.lines))
        with open(path) as file:
            return [[m.groups() for p in patterns if (m := p.search(line))] for line in file]
    if first[0] not in "[{" and '{"' not in first:
        options = pyarrow.csv.ParseOptions(newlines_in_values=True)
        return pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False), options)
    if first[0] == "{" and not layout.rows:
        return pyarrow.json.read_json(path, pyarrow.json.ReadOptions(use_threads=False))
    with open(path) as file:
        if "}\n" not in first:
            return json.load(file)
        return [json.loads(line) for line in file if line[0] == "{"]


def timed(path, is_ours):
    layout = None if is_ours else opening.open_file(raw.File(path), HINTS).layout
    before_s = time.process_time()
    found = latency.read(path, HINTS) if is_ours else parse(path, layout)
    took_s = time.process_time() - before_s
    assert len(found.spans if is_ours else found)
    return took_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def alone(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    print(f"{'layout':22}{'file MB':>8}{'parse s':>9}{'read s':>8}{'ratio':>7}{'peak MB':>9}")
    for kind in sys.argv[2:] or REQUESTS | STEPS:
        with tempfile.TemporaryDirectory() as folder:
            alone(write, path := Path(folder, "log"), kind, count)
            (parse_s, _), (read_s, peak_mb) = (alone(timed, path, x) for x in (False, True))
            figures = f"{parse_s:9.2f}{read_s:8.2f}{read_s / parse_s:7.1f}{peak_mb:9.0f}"
            print(f"{kind:22}{path.stat().st_size / 1e6:8.0f}{figures}", flush=True)


if __name__ == "__main__":
    main()
