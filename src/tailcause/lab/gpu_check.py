"""`tailcause lab gpu`: what only a real GPU can show, most valuable first."""

import json
import signal
import subprocess
import sys
import tarfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailcause.collect.gpu import Nvml
from tailcause.collect.sink import Sink
from tailcause.lab import gpu_score
from tailcause.lab.gpu_stage import Device
from tailcause.lab.rig import Rig, Unavailable, open_rig
from tailcause.lab.simgpu import pytorch
from tailcause.lab.stage import require

RESULTS, OTHERS = "results.json", "others"
_LOOPS = ("every1", "every50", "accelerate", "graph", "trainer")  # each has an archive of its own
LIMITS_S = dict.fromkeys(_LOOPS, 90)
LIMITS_S |= {"nvml": 50, "cost": 90, "nccl": 50, "kernels": 60, "neighbours": 80}
_ALL_S, _LEAST_S, _GRACE_S, _NVML_START_S = 440, 20, 5, 15
_MOST_BYTES = 10 << 20  # of one archive, before it is compressed
Say = Callable[[str], None]
Json = dict[str, Any]


def find_device(simulated: bool, say: Say) -> Device:
    if simulated:
        return Device(pytorch.python(say), logs_events=True)
    sink = Sink()
    source = Nvml(sink)
    source.started.wait(_NVML_START_S)
    source.close()
    if problem := sink.blind_spots.get("GPU"):
        raise Unavailable(
            f"There is no GPU ({problem}); run this on a GPU host, or add --simulated."
        )
    require("torch")
    return Device(logs_events=True)


def run(folder: Path, device: Device, names: list[str], say: Say) -> Json:
    """A stage that fails, or no longer fits in the time, is listed, and the others go on."""
    result: Json = {"schema": 1, "simulated": device.is_simulated, "stages": {}, "skipped": []}
    deadline = time.monotonic() + _ALL_S
    with open_rig(_ALL_S + 2 * _GRACE_S) as rig:
        for number, name in enumerate(names, 1):
            say(f"[{number}/{len(names)}] {name}")
            archive, start = name if name in _LOOPS else OTHERS, time.monotonic()
            place = rig.folder / archive / name
            place.mkdir(parents=True)
            try:
                found = _run_stage(rig, name, place, device, min(LIMITS_S[name], deadline - start))
                result["stages"][name] = found | {"took_s": round(time.monotonic() - start)}
            except Unavailable as error:
                result["skipped"].append(f"{name}: {error}")
                say(f"Skipped {name}: {error}")
            finally:
                result["skipped"] += _archive(place.parent, folder / f"{archive}.tar.gz")
                (folder / RESULTS).write_text(json.dumps(result, indent=1))
    return result


def _run_stage(rig: Rig, name: str, place: Path, device: Device, limit_s: float) -> Json:
    if limit_s < _LEAST_S and limit_s < LIMITS_S[name]:
        raise Unavailable("there was no time left")
    arguments = [name, str(place), str(device.python or "")]
    command = [sys.executable, "-m", "tailcause.lab.gpu_check_stage", *arguments]
    stage = rig.start(command, cpus=rig.allowed_cpus)
    try:
        printed = stage.popen.communicate(timeout=limit_s + 1)[0]
    except subprocess.TimeoutExpired:
        stage.popen.send_signal(signal.SIGUSR1)  # it then says where it is stuck
        raise Unavailable(f"it did not end within {limit_s:.0f} s") from None
    finally:
        stage.popen.terminate()  # so that it cleans up after itself
        with suppress(subprocess.TimeoutExpired):
            stage.popen.wait(_GRACE_S)
        stage.popen.kill()
        (place / "errors.txt").write_bytes(stage.errors.read_bytes())
    if stage.popen.returncode:
        raise Unavailable(stage.last_error())
    return dict(json.loads(printed))


def _archive(source: Path, path: Path) -> list[str]:
    """The smallest files first, as far as they fit. Says which did not."""
    files = sorted((x.stat().st_size, x) for x in source.rglob("*") if x.is_file())
    room_bytes, left_out = _MOST_BYTES, []
    with tarfile.open(path, "w:gz") as archive:
        for size_bytes, file in files:
            room_bytes -= size_bytes
            if room_bytes >= 0:
                archive.add(file, file.relative_to(source))
            else:
                left_out.append(f"{file.relative_to(source)} is too large to keep")
    return left_out


def text(result: Json) -> str:
    stages = result["stages"]
    gpus = sorted({gpu for stage in stages.values() for gpu in stage.get("gpus", ())})
    lines = [f"GPUs: {', '.join(gpus) or 'not read'}"]
    if result["simulated"]:
        lines[0] += " (all results are simulated)"
    for name, stage in stages.items():
        lines += ["", f"{name} ({stage['took_s']} s)", *(f"  {x}" for x in _describe(stage))]
    for title, key, none in (
        ("Probes", "probe_hits", "never fired"),
        ("NVML samples", "nvml_samples", "missing"),
    ):
        counts = Counter[str]()
        for stage in stages.values():
            counts.update(stage.get(key, {}))
        if counts:
            lines += ["", f"{title}:", *(f"  {name}: {n or none}" for name, n in counts.items())]
    sessions = [one for stage in stages.values() for one in stage.get("sessions", ())]
    unobserved = {x for one in sessions if one["recorder"] == "ebpf" for x in one["unobserved"]}
    lines += ["", *(f"not observed: {x}" for x in sorted(unobserved))]
    return "\n".join(lines + [f"skipped: {x}" for x in result["skipped"]])


def _describe(stage: Json) -> list[str]:
    lines = []
    for session in stage.get("sessions", ()):
        lines.append("With eBPF, if allowed:" if session["recorder"] == "ebpf" else "Without eBPF:")
        lines += [f"  {x}" for x in gpu_score.describe(session, only_wrong=False)]
    if steps := stage.get("steps"):
        lines.append(
            "Steps: {logged} logged, {hooked} spans from the hooks, {inferred} inferred".format(
                **steps
            )
        )
    if kernel := stage.get("kernel"):
        lines.append("Kernel: expected {expected}, named {named}".format(**kernel))
    if cost := stage.get("cost"):
        alone, run = (", ".join(f"{x:.2f}" for x in cost[k]["step_ms"]) for k in ("alone", "run"))
        lines.append(
            f"`run` slows a step by {cost['slowdown']:+.2%}: {alone} ms without, {run} with"
        )
    if cost := stage.get("nvml_polling_slowdown"):
        lines.append("Polling slows a step by {mean:+.2%} (within {margin_95:.2%})".format(**cost))
    call = "{name}: {outcome}, {count} times, median {median_ms:.3f} ms, at most {max_ms:.3f} ms"
    return lines + [call.format(**one) for one in stage.get("nvml_calls", ())]
