"""How soon, and how often, `watch` gave the right verdict in sessions that ran it."""

import json
import math
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tailcause.lab.rig import Rig, Unavailable
from tailcause.lab.trials import Trial

LINES = "live.json"


def start_watch(rig: Rig, pid: int) -> Callable[[Path], None]:
    """Returns a function that stops it, and saves its lines with the times at which they came."""
    agent = rig.start([sys.executable, "-m", "tailcause", "watch", "--json", "--pid", str(pid)])
    while "Watching" not in agent.errors.read_text():
        if agent.popen.poll() is not None:
            raise Unavailable(f"watch did not start: {agent.last_error()}")
        time.sleep(0.05)
    lines: list[dict[str, Any]] = []

    def read() -> None:
        for line in agent.popen.stdout or ():
            lines.append(json.loads(line) | {"received": time.time()})

    thread = threading.Thread(target=read, daemon=True)
    thread.start()

    def stop(folder: Path) -> None:
        agent.popen.terminate()
        thread.join(60)
        (folder / LINES).write_text(json.dumps(lines))

    return stop


def verdict(folder: Path, trial: Trial, truth: str) -> dict[str, Any] | None:
    """`first` and `final` are of the costliest incident, as it opened and as it closed."""
    if not (folder / LINES).exists():
        return None
    lines = json.loads((folder / LINES).read_text())
    during = [x for x in lines if x["start"] <= trial.end and x["end"] >= trial.start]
    worst = max(
        during, key=lambda line: (line["state"] == "closed", line["excess_ms"]), default=None
    )
    own = [line["causes"][0]["cause"] for line in lines if worst and line["id"] == worst["id"]]
    right = [x["received"] - trial.start for x in during if x["causes"][0]["cause"] == truth]
    return {
        "first": own[:1] == [truth],
        "final": own[-1:] == [truth],
        "delay_s": min(right, default=None),
    }


def delay_quantile_s(verdicts: list[dict[str, Any]], share: float) -> float | None:
    """A fault that never got the right verdict counts as the slowest. None if it decides."""
    delays = [math.inf if one["delay_s"] is None else one["delay_s"] for one in verdicts]
    found = float(np.quantile(delays, share, method="inverted_cdf"))
    return found if math.isfinite(found) else None
