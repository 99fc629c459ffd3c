"""Finds out what can be seen here by recording a small process of our own."""

import subprocess
import sys
import time
from dataclasses import dataclass, replace

from tailcause.collect.bpf import loader, parts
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
_PROBES, _READ = "eBPF: ", "read"
_PROBES_FIX = "use Linux 5.15 or later, built with BTF and BPF events"
_ALL_PROBES = (
    "exact waits and who caused them, other users' disk traffic, network queues, lock holders, "
    "CUDA and NCCL calls, and requests on a server's sockets"
)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str | None = None
    unmeasured: str | None = None


def examine() -> list[Check]:
    with subprocess.Popen([sys.executable, "-c", _PATIENT]) as patient:
        try:
            collector = Collector(Targets([patient.pid]))
            collector.nvml.started.wait(5)
            for _ in range(5):
                collector.poll()
                time.sleep(0.25)
            uprobe_problem = collector.uprobes.try_on(patient.pid) if collector.uprobes else ""
            seen = collector.close()
        finally:
            patient.kill()
    loaded = collector.probes.loaded if collector.probes else None
    return [*_probe_checks(seen, loaded, uprobe_problem), *_file_checks(seen), *_gpu_checks(seen)]


def summary(checks: list[Check]) -> list[Check]:
    """For a person: what works, and then each problem once, with all that it costs."""
    groups: dict[tuple[bool, str, str | None], list[Check]] = {}
    for check in sorted(checks, key=lambda check: not check.ok):
        groups.setdefault((check.ok, check.detail, check.fix), []).append(check)
    return [_merged(group) for group in groups.values()]


def _merged(checks: list[Check]) -> Check:
    first = checks[0]
    names = ", ".join(check.name.removeprefix(_PROBES) for check in checks)
    lost = ", ".join(filter(None, (check.unmeasured for check in checks))) or None
    if not first.name.startswith(_PROBES):
        if first.detail == _READ:
            return replace(first, name="read from /proc and /sys", detail=names)
        return replace(first, name=names)
    if first.ok:
        return replace(first, name="eBPF probes", detail=names)
    if len(checks) == len(loader.GROUPS):
        return replace(first, name="eBPF probes", unmeasured=_ALL_PROBES)
    return replace(first, name=f"eBPF probes for {names}", unmeasured=lost)


def _probe_checks(
    seen: Telemetry, loaded: loader.Loaded | None, uprobe_problem: str
) -> list[Check]:
    checks = []
    for topic in loader.GROUPS:
        problem = loaded.failures.get(topic) if loaded else seen.unobserved["eBPF"]
        if topic == parts.SCHEDULER and not problem and not len(seen["ledger"]):
            problem = "the probes loaded but saw nothing; mount /proc for this PID namespace"
        if topic == parts.GPU_CALLS:
            problem = problem or uprobe_problem
        if not problem:
            checks.append(Check(_PROBES + topic, True, "loaded and attached"))
            continue
        # Sources word their problems as "what is wrong; what to do".
        detail, _, fix = problem.partition(". ")[0].partition("; ")
        everything = ", ".join(part.measures for part in parts.PARTS if part.topic == topic)
        lost = (loaded and loaded.unmeasured(topic)) or everything
        checks.append(Check(_PROBES + topic, False, detail, fix or _PROBES_FIX, lost))
    return checks


def _file_checks(seen: Telemetry) -> list[Check]:
    found = {
        "spans": (
            len(seen["spans"]),
            "each step and request of your own jobs is timed",
            "allow memfd_create and reading /proc/PID/fd, or diagnose the job's log with "
            "`tailcause diagnose FILE`",
        ),
        "run queues": (
            "run queues" not in seen.unobserved,
            _READ,
            "use a kernel built with CONFIG_SCHED_INFO",
        ),
        "CPU quota counters": (
            seen.series(Signal.THROTTLED),
            _READ,
            "mount /sys/fs/cgroup with the cpu controller on",
        ),
        "pressure stalls": (seen.series(Signal.CPU_PRESSURE), _READ, "boot with psi=1"),
        "steal": (seen.series(Signal.PROC_STEAL), _READ, "make /proc/stat readable"),
    }
    if seen.origin.ledger_source != "ebpf":
        found["waits"] = (
            len(seen["ledger"]),
            "time spent running, waiting for a CPU and asleep is sampled from /proc",
            "mount /proc for this PID namespace",
        )
    return [
        Check(name, True, detail) if was_read else Check(name, False, "not readable", fix)
        for name, (was_read, detail, fix) in found.items()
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
