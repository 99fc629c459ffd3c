"""Runs `watch` through faults and many short-lived targets, then kills it.

Run as root: python benchmarks/soak.py [MINUTES]
"""

import ctypes
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import tailcause
from tailcause.collect import procfs
from tailcause.lab.rig import Rig, open_rig
from tailcause.lab.stage import Stage
from tailcause.lab.trials import Trial, inject

CAP_MB, TARGETS_PER_MINUTE, MAX_RESIDENT_MB = 10, 40, 150
FAULTS = ("cpu_hog", "more_work", "bridged_flood", "quota", "disk_reader", "gc")
BRIEF = """
import time, tailcause
for _ in range(30):
    with tailcause.span("invoke"):
        time.sleep(0.02)
"""
LIBBPF = ctypes.CDLL("libbpf.so.1")


def ids(pid: int, key: str) -> set[int]:
    found = (procfs.read(str(path)) for path in Path(f"/proc/{pid}/fdinfo").iterdir())
    return {number for text in found if (number := procfs.number(text, key))}


def hash_entries(pid: int) -> int:
    """In the maps that can fill up. The others are arrays and rings, or drop their oldest."""
    total = 0
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        if procfs.number(text := procfs.read(str(path)), "map_type:") == 1:
            fd = LIBBPF.bpf_map_get_fd_by_id(procfs.number(text, "map_id:"))
            keys, values, token = (ctypes.create_string_buffer(n) for n in (1 << 20, 8 << 20, 8))
            count = ctypes.c_uint32(16384)
            LIBBPF.bpf_map_lookup_batch(fd, None, token, keys, values, ctypes.byref(count), None)
            os.close(fd)
            total += count.value
    return total


def brief_targets(rig: Rig, parent: Path, stop: threading.Event, done: list[int]) -> None:
    """Each in a new cgroup, like a container."""
    while not stop.wait(60 / TARGETS_PER_MINUTE - 0.7):
        (group := parent / f"brief-{len(done)}").mkdir()
        try:
            process = rig.start([sys.executable, "-c", BRIEF], groups=[group])
            process.popen.wait()
            process.end()
        finally:
            group.rmdir()
        done.append(process.pid)


def sample(pid: int, kept: Path) -> tuple[float, int, int, float]:
    resident_mb = (procfs.number(procfs.read(f"/proc/{pid}/status"), "VmRSS:") or 0) * 1024 / 1e6
    disk_bytes = sum(os.path.getsize(f) for f in kept.glob("*/*") if f.exists())
    return resident_mb, len(os.listdir(f"/proc/{pid}/fd")), hash_entries(pid), disk_bytes / 1e6


def main(minutes: float) -> None:
    with open_rig(minutes * 60 + 200) as rig:
        stage, kept = Stage(rig, "loop"), rig.scratch / "kept"
        group, lines = stage.cgroup("cpu").folder, rig.scratch / "lines"
        watch = [
            sys.executable,
            "-m",
            "tailcause",
            "watch",
            "--cgroup",
            str(group),
            "-o",
            str(kept),
        ]
        redirect = ["sh", "-c", f'exec "$@" > {lines}', "sh"]
        agent = rig.start([*redirect, *watch, "--max-disk-mb", str(CAP_MB)])
        stop, done, samples = threading.Event(), [], []
        spawner = threading.Thread(target=brief_targets, args=[rig, group, stop, done])
        spawner.start()
        rig.cleanup.callback(spawner.join)
        rig.cleanup.callback(stop.set)
        end = time.monotonic() + minutes * 60
        for fault in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(FAULTS)):
            inject(stage, Trial([fault], 1.5, 0.6, quiet_s=18))
            samples.append(sample(agent.pid, kept))
            print(
                "{:.0f} MB, {} descriptors, {} entries, {:.1f} MB kept".format(*samples[-1]),
                file=sys.stderr,
            )
        peak_kb = procfs.number(procfs.read(f"/proc/{agent.pid}/status"), "VmHWM:") or 0
        programs = ids(agent.pid, "prog_id:")
        agent.signal(signal.SIGKILL)
        steps = stage.log.stat().st_size
        time.sleep(3)
        checks = {
            f"memory stayed under {MAX_RESIDENT_MB} MB": peak_kb * 1024 < MAX_RESIDENT_MB * 1e6,
            f"the recording stayed under {CAP_MB} MB": max(s[3] for s in samples) <= CAP_MB,
            "the job runs on": stage.log.stat().st_size > steps,
            "no probe is left": bool(programs)
            and all(LIBBPF.bpf_prog_get_fd_by_id(n) < 0 for n in programs),
            "the recording opens": tailcause.diagnose(kept).spans > 0,
        }
        opened = lines.read_text().count(" open ")
    print(
        f"{minutes:g} minutes, {len(samples)} faults, {len(done)} brief targets, {opened} incidents"
    )
    third = max(len(samples) // 3, 1)
    for column, name in enumerate(("resident MB", "descriptors", "map entries", "MB on disk")):
        parts = (sorted(s[column] for s in samples[n * third :][:third]) for n in range(3))
        print(f"{name}, median of each third:", *(f"{p[len(p) // 2]:.0f}" for p in parts))
    print(f"resident MB at the peak: {peak_kb * 1024 / 1e6:.0f}")
    for text, holds in checks.items():
        print("ok    " if holds else "FAILED", text)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 30)
