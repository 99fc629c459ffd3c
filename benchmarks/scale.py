"""The cost at the usual size, and at ten times that. Run as root: python benchmarks/scale.py"""

import sys
import time

from agent import TAILCAUSE, cpu_ns

from tailcause.collect import procfs
from tailcause.lab.rig import open_rig
from tailcause.lab.stage import stop_recorder
from tailcause.model.notes import Loss
from tailcause.model.tables import SECOND
from tailcause.store import reader

THREADS_PER_TARGET, WARM_S, LENGTH_S = 40, 10, 12
SIZES = ((5, 1000), (50, 1000))  # targets, and the spans a second of each
TARGET = """
import sys, threading, time, tailcause
def tick():
    while True:
        time.sleep(1)
for _ in range(int(sys.argv[1]) - 1):
    threading.Thread(target=tick, daemon=True).start()
print(flush=True)
while True:
    for _ in range(int(sys.argv[2]) // 5):
        with tailcause.span("request"):
            pass
    time.sleep(0.2 - time.monotonic() % 0.2)
"""


def measure(targets: int, spans_per_s: int) -> dict[str, float]:
    with open_rig(200) as rig:
        command = [sys.executable, "-c", TARGET, str(THREADS_PER_TARGET), str(spans_per_s)]
        jobs = [rig.start(command, cpus=[rig.job_cpu]).await_ready() for _ in range(targets)]
        flags = [word for job in jobs for word in ("--pid", str(job.pid))]
        agents = {
            "record": rig.start([*TAILCAUSE, "record", *flags, "-o", str(rig.scratch / "rec")]),
            "watch": rig.start([*TAILCAUSE, "watch", *flags]),
        }
        time.sleep(WARM_S)
        before = {name: cpu_ns(agent.pid) for name, agent in agents.items()}
        time.sleep(LENGTH_S)
        shares = {n: (cpu_ns(a.pid) - before[n]) / LENGTH_S / SECOND for n, a in agents.items()}
        peak_kb = procfs.number(procfs.read(f"/proc/{agents['watch'].pid}/status"), "VmHWM:") or 0
        stop_recorder(agents["record"])
        seen = reader.read(rig.scratch / "rec")
    per_s = len(seen["spans"]) / (seen["clock"]["t_ns"][-1] - seen["clock"]["t_ns"][0]) * SECOND
    print(
        f"{targets} targets, {targets * THREADS_PER_TARGET} threads, {per_s:,.0f} spans a second: "
        f"record {shares['record']:.1%}, {sum(loss.count for loss in seen.all(Loss))} events lost; "
        f"watch {shares['watch']:.1%} and {peak_kb * 1024 / 1e6:.0f} MB",
        flush=True,
    )
    return shares


if __name__ == "__main__":
    usual, large = (measure(*size) for size in SIZES)
    for name in usual:
        print(f"{name} costs {large[name] / usual[name]:.1f} times as much for ten times the work")
