"""The demo, as a new user gets it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, TAILCAUSE, wait_for

from tailcause.collect import procfs
from tailcause.collect.procfs import cgroups

pytestmark = pytest.mark.live


@pytest.mark.slow
def test_the_demo_works_when_installed_from_a_git_url_with_no_compiler(ebpf, tmp_path):
    repository, programs = tmp_path / "repository", tmp_path / "bin"
    listed = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(lambda name: (ROOT / name).exists(), listed.splitlines()):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    commit = (
        "git init -q && git add -A && git -c user.name=test -c "
        "user.email=test@example.org commit -qm copy"
    )
    subprocess.run(commit, shell=True, cwd=repository, check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    programs.mkdir()
    (programs / "git").symlink_to(shutil.which("git"))
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": str(programs)}, "check": True}
    subprocess.run(
        [tmp_path / "env/bin/pip", "install", "-q", f"git+file://{repository}"], **options
    )
    demo = subprocess.run(
        [tmp_path / "env/bin/tailcause", "demo"], capture_output=True, text=True, **options
    )
    assert "5 of 5 injected faults were diagnosed correctly" in demo.stdout, (
        demo.stdout + demo.stderr
    )
    assert re.search(
        r"respect_rate_limit \(shop.py:12\); without it, median [\d.]+ ms", demo.stdout
    )


def leftovers():
    own = cgroups.memberships(os.getpid())
    parents = [cgroups.Hierarchy().lineage(own, name)[0].folder for name in ("cpu", "memory")]
    return {
        path
        for parent in [*parents, Path("/var/tmp"), Path("/dev/shm")]
        for path in parent.glob("tailcause-lab-*")
    }


def test_ctrl_c_leaves_nothing_behind(ebpf):
    before = leftovers()
    with subprocess.Popen([*TAILCAUSE, "demo"], stderr=subprocess.PIPE, text=True) as demo:
        assert any("[1/5]" in line for line in demo.stderr)
        children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()
        assert children
        assert leftovers() > before
        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == 130
    assert leftovers() == before
    wait_for(lambda: not any(procfs.is_alive(int(pid)) for pid in children))
