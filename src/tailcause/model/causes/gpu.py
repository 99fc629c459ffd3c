"""Causes in the GPU and its link."""

from tailcause.model.causes.entry import CauseName, Entry
from tailcause.model.coverage import Sensor
from tailcause.model.states import State

ENTRIES: dict[CauseName, Entry] = {
    "gpu_throttling": Entry(
        title="GPU throttling",
        rules=("gpu",),
        advice="check the GPU's cooling and power limit (nvidia-smi -q -d PERFORMANCE)",
        colour="#c44536",
        states=(State.GPU,),
        needs=(Sensor.GPU_WAITS, Sensor.GPU_CLOCK),
        is_interference=True,
        phrases={
            "gpu_wait": "{ns:t} waiting for the GPU",
            "gpu_longer": "{ns:t} more on the GPU",
            "gpu_phase": "{ns:t} more on the GPU, mostly in the step's {phase} phase",
            "in_collectives": "{ns:t} more in collectives after the backward pass",
            "gpu_spin": "{ns:t} more on the CPU, possibly busy-waiting for the GPU (GPU waits "
            "were not traced)",
            "gpu_disguised": "{ns:t} waiting for the GPU outside any synchronize call (polling, "
            "or a full launch queue)",
            "clock_fell": "the GPU's {clock} fell to {mhz:.0f} MHz (normally {usual:.0f}) because "
            "of {reason}",
            "limit_fell": "the GPU's power limit fell to {watts:.0f} W (normally {usual:.0f})",
            "clock_idled": "the GPU's clock also fell, but that may be because the GPU had less "
            "work",
            "try_clocks": "check whether someone set the GPU's clocks (nvidia-smi -q -d CLOCK)",
        },
    ),
    "gpu_contention": Entry(
        title="GPU contention",
        rules=("gpu",),
        advice="give the job the GPU to itself, or split it with MIG",
        colour="#4c956c",
        states=(State.GPU,),
        needs=(Sensor.GPU_WAITS, Sensor.GPU_USERS),
        is_interference=True,
        phrases={"gpu_user": "{who} used {percent:.0f}% more of the GPU than usual"},
    ),
    "pcie_pressure": Entry(
        title="PCIe pressure",
        rules=("gpu",),
        advice="keep other host-device copies off this link, and check the link's width",
        colour="#5c8001",
        states=(State.GPU,),
        needs=(Sensor.GPU_WAITS, Sensor.PCIE),
        is_interference=True,
        phrases={
            "pcie_lanes": "the GPU's PCIe link was downgraded (lanes: {level:.1f}, normally "
            "{usual:.0f})",
            "pcie_generation": "the GPU's PCIe link was downgraded (generation: {level:.1f}, "
            "normally {usual:.0f})",
            "pcie_replays": "the GPU's PCIe link replayed {rate:,.0f} packets a second",
            "pcie_traffic": "the GPU's PCIe link carried {rate:b}/s (normally {usual:b}/s)",
            "gpu_newcomer": "{who} had just started using that GPU",
            "try_reseating": "reseat the GPU or its riser",
        },
    ),
    "gpu_fault": Entry(
        title="a GPU fault",
        rules=("gpu",),
        advice="look up the Xid in dmesg, and drain the node if it is a hardware error",
        colour="#9d0208",
        phrases={
            "xid": "the driver reported Xid {xid}",
            "gpu_lost": "the driver lost contact with the GPU",
            "try_sanitizer": "this Xid usually means a bug in a CUDA kernel; run compute-sanitizer",
        },
    ),
}
