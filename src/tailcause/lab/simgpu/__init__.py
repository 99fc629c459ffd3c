"""A simulated GPU, reached through stand-in CUDA, NCCL and NVML libraries."""

from pathlib import Path

import numpy as np

from tailcause.lab.simgpu import pytorch

_LIBRARIES = {"cuda.so": "libcuda.so.1", "nvml.so": "libnvidia-ml.so.1"}
_CONTROLS = [
    "clock_drop_mhz",
    "reasons",
    "lost_lanes",
    "replays_per_s",
    "late_rank_ns",
    "xid",
    "is_lost",
    "slow_calls_hang",
    "is_mig",
    "is_old_driver",
    "fails",
    "is_mps",
    "pid_offset",
    "nvml_users",
]
_GPU = np.dtype({"names": _CONTROLS, "formats": ["i8"] * len(_CONTROLS), "itemsize": 8192})
POWER_CAP, THERMAL = 0x4, 0x20


class SimulatedGpus:
    """Processes with `environment` see them, and `controls[name][gpu]` changes them.
    With a `python`, the CUDA build of PyTorch that it has runs on them too."""

    def __init__(
        self, folder: Path, scratch: Path, count: int = 2, python: Path | None = None
    ) -> None:
        self.controls = np.memmap(scratch / "gpus", _GPU, "w+", shape=count)
        libraries = folder / "lib"
        libraries.mkdir()
        for built, name in _LIBRARIES.items():
            (libraries / name).write_bytes(Path(__file__).with_name(built).read_bytes())
        (libraries / "libnccl.so.2").symlink_to("libcuda.so.1")
        self.environment = {
            "LD_LIBRARY_PATH": str(libraries),
            "TAILCAUSE_SIMULATED_GPU": str(scratch / "gpus"),
        }
        if python:
            pytorch.add_libraries(libraries, python)
