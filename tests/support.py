"""Helpers that several test files use."""

import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import tailcause
from tailcause.lab.rig import open_rig
from tailcause.lab.score import incident_during
from tailcause.lab.stage import Stage, stop_recorder
from tailcause.lab.trials import inject
from tailcause.store import reader

ROOT = Path(__file__).parent.parent
TAILCAUSE = [sys.executable, "-m", "tailcause"]
NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def cannot_run(reason):
    if os.environ.get("CI"):
        pytest.fail(f"this must run in CI: {reason}", pytrace=False)
    pytest.skip(reason)


def sample(name):
    path = ROOT.parent / "shared/samples" / name
    if not path.exists():
        pytest.skip("the shared samples are not beside this checkout")
    return path


def cli(*arguments, prefix=(), **options):
    command = [*prefix, *TAILCAUSE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


@dataclass
class Experiment:
    recording: Path
    log: Path
    job_pid: int
    trials: dict
    findings: tailcause.Findings

    @property
    def telemetry(self):
        return reader.read(self.recording)

    def incident(self, name):
        incident = incident_during(self.findings, self.trials[name])
        assert incident, f"no incident during {name}: {self.findings}"
        return incident


def experiment(folder, workload, trials, *, flags=(), from_log=False, tail_s=1.5, **options):
    """Records a lab workload through the named trials, and diagnoses it."""
    with open_rig(life_s=240) as rig:
        stage = Stage(rig, workload, **options)
        recorder = stage.record(rig.scratch / "rec", *flags)
        for trial in trials.values():
            inject(stage, trial)
        time.sleep(tail_s)
        stop_recorder(recorder)
        stage.job.end()
        recording, log = (Path(shutil.move(p, folder)) for p in (rig.scratch / "rec", stage.log))
    findings = tailcause.diagnose(recording, latency=[log] * from_log)
    return Experiment(recording, log, stage.job.pid, trials, findings)
