"""Two agents watch one job through faults, and only one of them has troubles.

Run as root: python benchmarks/shared_node.py [MINUTES]

That one also watches a tenant that floods it with spans. Its output is a full pipe, its webhook
never answers, and its disk is full. Its wall clock is stepped by an hour, forth and back; the
steps are simulated inside that process, as the host's clock is not ours to set.
"""

import fcntl
import itertools
import json
import os
import re
import socket
import statistics
import sys
import time
import urllib.request
from typing import Any

from tailcause._http import Handler, Server
from tailcause.collect import procfs
from tailcause.lab.rig import Rig, open_rig
from tailcause.lab.stage import Stage
from tailcause.lab.trials import Trial, inject

FAULTS, MAX_RESIDENT_MB, STEP_EVERY_S = ("cpu_hog", "more_work", "quota", "gc"), 150, 131
FLOOD = """
import itertools, time, tailcause
open("/proc/self/comm", "w").write("flooder")
for burst in itertools.count():
    for _ in range(2000):
        with tailcause.span(f"junk {burst % 300}"): pass
    with tailcause.span("erratic"): time.sleep(0.3 if burst % 200 == 0 else 0.015)
"""
STEPPED = f"""
import time
real_ns = time.time_ns
time.time_ns = lambda: real_ns() + int(time.monotonic() / {STEP_EVERY_S}) % 2 * 3600 * 10**9
from tailcause.cli.main import main
main()
"""
FULL_DISK = 'mount -t tmpfs -o size=64k none "$0" && head -c 64k /dev/zero > "$0/full"'


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def collector(rig: Rig, heard: list[dict[str, Any]]) -> list[str]:
    """The one output that works."""

    class Logs(Handler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            record = body["resourceLogs"][0]["scopeLogs"][0]["logRecords"][0]
            line = {x["key"][10:]: next(iter(x["value"].values())) for x in record["attributes"]}
            start = int(record["timeUnixNano"]) / 1e9
            if not line["job"].startswith("flooder"):
                heard.append(line | {"start": start - 3600 * (start > time.time() + 60)})
            self.reply(200, "text/plain")

    rig.cleanup.callback(Server(str(port := free_port()), Logs).close)
    return ["--otlp-logs", f"http://127.0.0.1:{port}/v1/logs"]


def verdict(heard: list[dict[str, Any]], trial: Trial) -> tuple[str, float]:
    """The cause of the largest incident that began with the fault, and its milliseconds."""
    found = [x for x in heard if x["state"] == "closed" and -2 < x["start"] - trial.start < 2]
    worst = max(found, key=lambda line: line["excess_ms"], default=None)
    return (worst["cause"], worst["excess_ms"]) if worst else ("none", 0)


def resident_mb(pid: int, key: str = "VmRSS:") -> float:
    return (procfs.number(procfs.read(f"/proc/{pid}/status"), key) or 0) * 1024 / 1e6


def main(minutes: float) -> None:
    calm, troubled, trials, samples = [], [], [], []
    with open_rig(minutes * 60 + 200) as rig:
        stage, flooder = Stage(rig, "loop"), rig.start([sys.executable, "-c", FLOOD])
        watch = ["watch", "--pid", str(stage.job.pid)]
        command = [sys.executable, "-m", "tailcause", *watch, *collector(rig, calm)]
        rig.start(command, is_chatty=True)
        os.mkfifo(pipe := rig.scratch / "pipe")
        rig.cleanup.callback(os.close, fd := os.open(pipe, os.O_RDWR))
        os.write(fd, bytes(fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)))
        deaf = rig.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        (disk := rig.scratch / "disk").mkdir()
        watch += ["--pid", str(flooder.pid), "-o", f"{disk}/kept", *collector(rig, troubled)]
        watch += ["--webhook", f"http://127.0.0.1:{deaf.getsockname()[1]}/"]
        watch += ["--listen", str(port := free_port())]
        setting = ["unshare", "-m", "sh", "-c", f'{FULL_DISK} && exec "$@" > {pipe}', str(disk)]
        agent = rig.start([*setting, sys.executable, "-c", STEPPED, *watch])
        end = time.monotonic() + minutes * 60
        for fault in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(FAULTS)):
            inject(stage, trial := Trial([fault], 1.5, 0.8, quiet_s=18))
            trials.append(trial)
            samples.append(resident_mb(agent.pid))
            print(f"{samples[-1]:.0f} MB", file=sys.stderr)
        time.sleep(10)
        peak_mb = resident_mb(agent.pid, "VmHWM:")
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            print(*re.findall(r"dropped_events_total(.*)", reply.read().decode()), sep="\n")
    pairs = [(verdict(calm, trial), verdict(troubled, trial)) for trial in trials]
    for trial, (one, other) in zip(trials, pairs, strict=True):
        if one[0] != other[0]:
            print(f"{trial.faults[0]}: {one} without the troubles, {other} with them")
    same = [(one[1], other[1]) for one, other in pairs if one[0] == other[0]]
    off = statistics.median(abs(other_ms / ms - 1) for ms, other_ms in same if ms)
    print(f"{len(same)} of {len(trials)} faults got the same cause; losses differ by {off:.1%}")
    print(f"of those, {sum(not ms for ms, _ in same)} began no incident for either")
    counts = (sum(line["state"] == "closed" for line in heard) for heard in (calm, troubled))
    print("incidents in all: {} without the troubles, {} with them".format(*counts))
    third = max(len(samples) // 3, 1)
    medians = (statistics.median(samples[n * third :][:third]) for n in range(3))
    print("resident MB, median of each third:", *map(round, medians), f"; peak {peak_mb:.0f}")
    sys.exit(len(same) < len(trials) or peak_mb > MAX_RESIDENT_MB)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 30)
