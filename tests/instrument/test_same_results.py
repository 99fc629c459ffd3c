"""Awkward programs give the same output, exceptions, status and pickles bare and under `run`."""

import subprocess
import sys

import pytest
from support import ROOT, TAILCAUSE

import tailcause

PLAIN = "interpreter", "finalizers", "alarms", "children", "pickles", "ending"


def both(folder, *programs):
    """The status and the two streams, having found them the same."""
    job, found = [sys.executable, ROOT / "tests/jobs/awkward.py", *programs], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder}
    with (
        subprocess.Popen(job, **pipes) as bare,
        subprocess.Popen([*TAILCAUSE, "run", "-o", "r", "--", *job], **pipes) as recorded,
    ):
        try:
            for process in (bare, recorded):
                output, errors = process.communicate(timeout=120)
                own = errors.partition("tailcause: Saved")[0].splitlines()
                own = [line for line in own if not line.startswith("tailcause: No eBPF")]
                found.append((process.returncode, output.splitlines(), own))
        finally:
            bare.kill()
            recorded.terminate()
    assert found[0] == found[1]
    return found[0]


def names(folder):
    return {profile.name for profile in tailcause.diagnose(folder / "r").profiles}


def test_plain_python(tmp_path):
    status, output, errors = both(tmp_path, *PLAIN)
    assert (
        status,
        output[-1],
    ) == (1, "at exit")
    assert "ValueError: uncaught" in errors
    assert "{True} 1" in output  # every finalizer ran on the only thread
    assert "step" in names(tmp_path)


@pytest.mark.slow
def test_pytorch(tmp_path):
    status, output, errors = both(tmp_path, "pytorch")
    assert status == 0, errors
    assert "'lr'" in output[-1]  # from a process that has no hooks
    assert "train_step" in names(tmp_path)
