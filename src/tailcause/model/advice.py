"""The one thing to try for each cause, unless the evidence suggests something more exact."""

from tailcause.model.findings import CauseName

ADVICE: dict[CauseName, str] = {
    "cpu_contention": "give the job cores of its own (taskset, cpuset, or static CPU policy)",
    "cpu_throttling": "raise the CPU limit, or run fewer threads than it allows",
    "cpu_steal": "move to a dedicated or larger instance, or to another host",
    "network_contention": (
        "limit the other traffic, or use a fair queue such as fq_codel on the link"
    ),
    "io_pressure": "limit the other I/O (io.max, ionice), or move the job's data to another disk",
    "memory_pressure": "raise the memory limit, or free memory on the host",
    "pcie_pressure": "keep other host-device copies off this link, and check the link's width",
    "gpu_throttling": "check the GPU's cooling and power limit (nvidia-smi -q -d PERFORMANCE)",
    "gpu_contention": "give the job the GPU to itself, or split it with MIG",
    "gpu_fault": "look up the Xid in dmesg, and drain the node if it is a hardware error",
    "peer": "record the other side at the same time",
    "python_gc": "call gc.freeze() after start-up, or raise gc.set_threshold()",
    "lock_contention": "move that thread's work to another process, or out of the lock",
    "input_pipeline": "add loader workers or prefetch, or do less work for each item",
    "cold_start": "keep an instance warm, and cache weights and compiled kernels",
    "queueing": "add capacity or shed load",
    "application": "profile the job at these times, and pass size= to span() if its work varies",
    "unknown": "run `tailcause doctor`, and record again with what it lists as missing",
}
