"""`tailcause lab gpu`: what only a real GPU can show."""

import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tailcause.analysis import cuda_steps
from tailcause.analysis.thresholds import MIN_SPANS
from tailcause.lab import harm, runner
from tailcause.lab.faults import SIMULATED
from tailcause.lab.plan import Session
from tailcause.lab.rig import Unavailable, open_rig
from tailcause.lab.score import score
from tailcause.lab.stage import Stage
from tailcause.lab.summary import top_cause
from tailcause.lab.trials import Trial
from tailcause.model.tables import SECOND, GpuFunction, Use
from tailcause.sources import nvml
from tailcause.sources.sink import Sink
from tailcause.store import reader

_REAL_FAULTS = ["real_gpu_tenant", "real_pcie_hog", "real_power_hog", "cpu_hog"]
_SIMULATED_FAULTS = ["gpu_tenant", "pcie_hog", "gpu_power", "cpu_hog"]
_BLOCK_S = 1.0


def require_gpu(simulated: bool) -> None:
    sink = Sink()
    source = nvml.Nvml(sink)
    source.started.wait(30)
    source.close()
    if not simulated and (problem := sink.blind_spots.get("GPU")):
        raise Unavailable(
            f"There is no GPU ({problem}); run this on a GPU host, or add --simulated."
        )


def run(
    folder: Path, simulated: bool, say: Callable[[str], None], rounds: int = 2
) -> dict[str, Any]:
    workload = SIMULATED if simulated else "gpu"
    faults = (_SIMULATED_FAULTS if simulated else _REAL_FAULTS) * rounds
    say(f"[1/2] Injecting {len(faults)} faults beside the workload.")
    session = folder / "faults"
    runner.run_session(
        Session(
            workload,
            [
                Trial([name], 2 if simulated else 3, quiet_s=2 if simulated else 4)
                for name in faults
            ],
        ),
        session,
        say,
    )
    say("[2/2] Measuring what NVML polling costs the job.")
    cost = _polling_cost(workload, folder, pairs=rounds * (3 if simulated else 15))

    telemetry = reader.read(session / runner.WITH_EBPF)
    calls, usage = telemetry["gpu_calls"], telemetry["usage"]
    inferred = cuda_steps.infer(telemetry)["spans"]
    logged, wall_ns = harm.read_log(session / runner.LOG), telemetry["clock"]["wall_ns"]
    is_listed = (usage["kind"] == Use.GPU_MEMORY) & np.isin(
        usage["pid"], list(telemetry.target_pids)
    )
    result = {
        "schema": 1,
        "simulated": simulated,
        "gpus": [label.detail for label in telemetry.labels.values() if label.kind == "gpu"],
        "probe_hits": {
            kind.name.lower(): int((calls["function"] == kind).sum()) for kind in GpuFunction
        },
        "nvml_samples": {
            field.value: sum(map(len, telemetry.series(field).values())) for field in nvml.FIELDS
        }
        | {
            "job_in_process_list": int(is_listed.sum()),
            "per_process_use": int((usage["kind"] == Use.GPU_BUSY).sum()),
        },
        "steps_inferred": len(inferred),
        "steps_logged": int(
            ((logged["start_ns"] > wall_ns[0]) & (logged["end_ns"] < wall_ns[-1])).sum()
        ),
        "faults": [],
        "nvml_polling_slowdown": cost,
        "unobserved": [f"{topic}: {text}" for topic, text in telemetry.unobserved.items()],
    }
    if len(inferred) >= MIN_SPANS:
        result["faults"] = [
            {
                "fault": o.trial.faults[0],
                "expected": o.truth[0],
                "hurt": o.hurt,
                "diagnosed": top_cause(o, "default"),
            }
            for o in score([session]).outcomes
        ]
    return result


def _polling_cost(workload: str, folder: Path, pairs: int) -> dict[str, float]:
    """Blocks with polling on and off take turns, and each pair gives one ratio of mean steps."""
    blocks = []
    with open_rig(2 * pairs * _BLOCK_S + 180) as rig:
        stage = Stage(rig, workload)
        poller = rig.program("poller.nvml", {}).await_pause()
        for number in [signal.SIGCONT, signal.SIGSTOP] * pairs:
            poller.signal(number)
            blocks.append(time.time())
            time.sleep(_BLOCK_S)
        stage.job.end()
        spans = harm.read_log(Path(shutil.copy(stage.log, folder / "polling.csv")))
    block = np.searchsorted(np.array(blocks) * SECOND, spans["end_ns"])
    dur_ns = spans["end_ns"] - spans["start_ns"]
    means = np.array([dur_ns[block == number + 1].mean() for number in range(len(blocks))])
    slowdown = means[::2] / means[1::2] - 1
    margin = 2 * float(slowdown.std(ddof=1)) / np.sqrt(pairs)
    return {"mean": float(slowdown.mean()), "margin_95": margin, "pairs": pairs}


def text(result: dict[str, Any]) -> str:
    cost = result["nvml_polling_slowdown"]
    lines = [
        f"GPUs: {', '.join(result['gpus'])}"
        + (" (all results are simulated)" if result["simulated"] else "")
    ]
    lines += [
        "",
        "Probes:",
        *(f"  {name}: {hits or 'never fired'}" for name, hits in result["probe_hits"].items()),
    ]
    lines += [
        "",
        "NVML samples:",
        *(f"  {name}: {count or 'missing'}" for name, count in result["nvml_samples"].items()),
    ]
    lines += [
        "",
        f"Steps: {result['steps_inferred']} inferred, {result['steps_logged']} logged by the job",
        "",
        "Faults:",
    ]
    lines += [
        f"  {fault['fault']}: expected {fault['expected']}, diagnosed {fault['diagnosed']}"
        + ("" if fault["hurt"] else " (it did no harm)")
        for fault in result["faults"]
    ]
    lines += [
        "",
        f"NVML polling slows a step by {cost['mean']:+.2%} (within {cost['margin_95']:.2%}, "
        f"{cost['pairs']} pairs)",
    ]
    return "\n".join(lines + [f"not observed: {text}" for text in result["unobserved"]])
