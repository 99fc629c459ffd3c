"""The job's Python may be older than ours, and a hook is imported only when its framework is."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

INSTRUMENT = ROOT / "src/tailcause/instrument"
FOLDERS = [Path.home() / ".pyenv/versions", *os.environ.get("MORE_PYTHONS", "").split()]
OLDER = [x for folder in FOLDERS for x in sorted(Path(folder).glob("*/bin/python3.[89]"))]


@pytest.mark.parametrize("python", [Path(sys.executable), *OLDER], ids=lambda path: path.name)
def test_every_hook_can_be_imported(python):
    files = (path.relative_to(INSTRUMENT) for path in INSTRUMENT.glob("frameworks/**/[!_]*.py"))
    names = (".".join(path.with_suffix("").parts) for path in files)
    code = "\n".join(f"import _tailcause_run.instrument.{name}" for name in names)
    assert "serving.asgi" in code
    environment = {"PYTHONPATH": str(INSTRUMENT / "inject"), "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run([python, "-c", code], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
