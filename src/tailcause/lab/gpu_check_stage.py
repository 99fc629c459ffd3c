"""One stage of `tailcause lab gpu`, in a process of its own. It prints its result as JSON."""

import faulthandler
import json
import signal
import sys
from pathlib import Path
from typing import Any

import numpy as np

import tailcause
from tailcause.analysis.breakdown import cuda_steps
from tailcause.collect.gpu import activity, fields
from tailcause.lab import gpu_campaign, gpu_cost, gpu_score, gpu_truth, runner
from tailcause.lab.gpu_stage import Device, Loop
from tailcause.lab.score import incident_during
from tailcause.lab.trials import Trial
from tailcause.model.errors import TailcauseError
from tailcause.model.tables import GpuFunction, Use
from tailcause.store import reader

Json = dict[str, Any]
_FAULTS = ["slow_loader", "longer_kernel", "long_kernel", "real_gpu_tenant"]
_NEIGHBOURS = ["real_pcie_hog", "cpu_hog", "real_power_hog"]
_COST_ROUNDS, _COST_S, _HEALTHY_S = 2, 4, 4


def _run(name: str, folder: Path, device: Device) -> Json:
    if name == "nvml":
        return gpu_cost.of_nvml(folder, device)
    if name == "cost":
        return {
            "cost": gpu_cost.of_recording(folder, Loop("every1"), device, _COST_ROUNDS, _COST_S)
        }
    if name == "kernels":
        return _kernels(folder, device)
    if name == "nccl":
        gpu_campaign.record(folder, Loop("ddp"), device, [], _HEALTHY_S)
    else:
        loop, faults = ("every1", _NEIGHBOURS) if name == "neighbours" else (name, _FAULTS)
        trials = [gpu_campaign.trial(fault) for fault in faults]
        gpu_campaign.record(folder, Loop(loop), device, trials, also_without_ebpf=True)
    return {"sessions": gpu_score.score_session(folder)} | _signals(folder)


def _signals(folder: Path) -> Json:
    seen = reader.read(folder / runner.WITH_EBPF)
    calls, usage = seen["gpu_calls"], seen["usage"]
    is_listed = (usage["kind"] == Use.GPU_MEMORY) & np.isin(usage["pid"], list(seen.target_pids))
    signals = (*fields.FIELDS, *(one for one, _ in activity.METRICS.values()))
    samples = {x.value: sum(map(len, seen.series(x).values())) for x in signals}
    samples["job_in_process_list"] = int(is_listed.sum())
    samples["per_process_use"] = int((usage["kind"] == Use.GPU_BUSY).sum())
    return {
        "gpus": [label.detail for label in seen.labels.values() if label.kind == "gpu"],
        "probe_hits": {x.name.lower(): int((calls["function"] == x).sum()) for x in GpuFunction},
        "nvml_samples": samples,
        "steps": {
            "logged": len(gpu_truth.read(gpu_truth.path(folder, 0)).ms),
            "hooked": len(seen["spans"]),
            "inferred": len(cuda_steps.infer(seen)["spans"]),
        },
    }


def _kernels(folder: Path, device: Device) -> Json:
    trial = Trial(["longer_kernel"], 4, 1, quiet_s=4)
    gpu_campaign.record(folder, Loop("every1"), device, [trial], options=["--kernels"])
    found = incident_during(tailcause.diagnose(folder / runner.WITH_EBPF), trial)
    site = found and found.causes[0].site
    return {"kernel": {"expected": "sin", "named": site and site.object}}


if __name__ == "__main__":
    name, folder, python = sys.argv[1:]
    faulthandler.register(signal.SIGUSR1)
    device = Device(Path(python) if python else None, logs_events=True)
    try:
        print(json.dumps(_run(name, Path(folder), device)))
    except TailcauseError as error:
        sys.exit(str(error))
