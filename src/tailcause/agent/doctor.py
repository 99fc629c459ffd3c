"""Finds out what can be seen here by recording a small process of our own."""

import subprocess
import sys
import time
from dataclasses import dataclass

from tailcause.collect.bpf import loader
from tailcause.collect.collector import Collector
from tailcause.collect.procfs.targets import Targets
from tailcause.model.notes import Label
from tailcause.model.signals import Signal
from tailcause.model.telemetry import Telemetry

_PATIENT = """
import time, tailcause
for _ in range(2000):
    with tailcause.span("doctor"):
        time.sleep(0.005)
"""
_NO_GPU_FIX = "install the NVIDIA driver, or start the container with the `utility` capability"


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def examine() -> list[Check]:
    with subprocess.Popen([sys.executable, "-c", _PATIENT]) as patient:
        try:
            collector = Collector(Targets([patient.pid]))
            collector.nvml.started.wait(5)
            for _ in range(5):
                collector.poll()
                time.sleep(0.25)
            uprobe_problem = collector.uprobes.try_on(patient.pid) if collector.uprobes else ""
            failures = collector.probes.loaded.failures if collector.probes else {}
            seen = collector.close()
        finally:
            patient.kill()
    return [*_probe_checks(seen, failures, uprobe_problem), *_file_checks(seen), *_gpu_checks(seen)]


def _missing(name: str, problem: str, default_fix: str) -> Check:
    """Sources word their problems as "what is wrong; what to do"."""
    detail, _, fix = problem.partition(". ")[0].partition("; ")
    return Check(name, False, detail, fix or default_fix)


def _probe_checks(seen: Telemetry, failures: dict[str, str], uprobe_problem: str) -> list[Check]:
    checks = []
    for group in loader.GROUPS:
        problem = seen.unobserved.get("eBPF") or failures.get(group)
        if group == loader.SCHEDULER and not problem and not len(seen["ledger"]):
            problem = "the probes loaded but saw nothing; mount /proc for this PID namespace"
        if group == loader.GPU_CALLS:
            problem = problem or uprobe_problem
        name = f"eBPF: {group}"
        fix = "use Linux 5.15 or later, built with BTF and BPF events"
        checks.append(
            _missing(name, problem, fix) if problem else Check(name, True, "loaded and attached")
        )
    return checks


def _file_checks(seen: Telemetry) -> list[Check]:
    found = {
        "spans": (
            len(seen["spans"]),
            "allow memfd_create and reading /proc/PID/fd, or use --latency",
        ),
        "run queues": (
            "run queues" not in seen.unobserved,
            "use a kernel built with CONFIG_SCHED_INFO",
        ),
        "CPU quota counters": (
            seen.series(Signal.THROTTLED),
            "mount /sys/fs/cgroup with the cpu controller on",
        ),
        "pressure stalls": (seen.series(Signal.CPU_PRESSURE), "boot with psi=1"),
        "steal": (seen.series(Signal.PROC_STEAL), "make /proc/stat readable"),
    }
    return [
        Check(name, True, "read") if was_read else Check(name, False, "not readable", fix)
        for name, (was_read, fix) in found.items()
    ]


def _gpu_checks(seen: Telemetry) -> list[Check]:
    gpus = [label.detail for label in seen.all(Label) if label.kind == "gpu"]
    if not gpus:
        return [Check("GPU", False, seen.unobserved.get("GPU", "NVML did not answer"), _NO_GPU_FIX)]
    problems = {
        topic: text
        for topic, text in seen.unobserved.items()
        if topic.startswith(("GPU ", "NVML", "Xid"))
    }
    fix = "upgrade the driver; MIG and vGPU never report some fields"
    return [
        Check("GPU", True, ", ".join(gpus)),
        *(Check(topic, False, text, fix) for topic, text in problems.items()),
    ]
