"""What the releases promised. The files in `release/` are never redone.

Those named `second_*` were recorded by 6d4a588, and `second_summed` is in format 2: its segments
were 11 s long, so that the writer summed one. Only the names in their notes were replaced.
`made_up_summed` is made up, and the rest are 6c41931's own. Beside each recording is what its
commit read in it.
"""

import inspect
import json
import os
import subprocess
import sys
from typing import get_args

import numpy as np
import pyarrow as pa
import pytest
import typer.main
from support import ROOT, cli

import tailcause
from tailcause.cli.app import app
from tailcause.lab.stage import start_recorder, stop_recorder
from tailcause.model.causes import CauseName
from tailcause.model.notes import NOTE_TYPES
from tailcause.model.tables import Activity
from tailcause.model.updates import Update
from tailcause.report.metrics import Metrics
from tailcause.store import reader

RELEASE = ROOT / "tests/release"
SURFACE = json.loads((RELEASE / "surface.json").read_text())
RECORDINGS = sorted(RELEASE.glob("*.rec"))
JOB = """
import gc, os, time, tailcause
assert not hasattr(tailcause, "instrument") and tailcause.__file__.startswith({folder!r})
heap = [[n] for n in range(500_000)]
print(flush=True)
while not os.path.exists({clock!r}):  # however long a late recorder takes to start
    with tailcause.span("step", size=7, queued_s=0.001): time.sleep(0.005)
for step in range(400):
    with tailcause.span("step", size=7, queued_s=0.001):
        time.sleep(0.005)
        if step % 200 > 190: gc.collect()
"""


def fields(value, path=""):
    """Every field of some JSON, with its type where it has a value."""
    if isinstance(value, dict):
        return {found for key in value for found in fields(value[key], f"{path}.{key}")} | {path}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")} | {path}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return {path} if value is None else {path, f"{path}: {kind}"}


def digest(column):
    if column.dtype.kind == "S":
        return sum(map(sum, column.tolist()))
    return np.nan_to_num(column).astype(np.int64).sum() % 10**9


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_every_row_of_its_recordings_is_read(path):
    expected, read = json.loads(path.with_suffix(".json").read_text()), reader.read(path)
    assert {name for name, rows in read.tables.items() if len(rows)} == expected["tables"].keys()
    for name, held in expected["tables"].items():
        sums = {column: digest(read[name][column]) for column in held["sums"]}
        assert (len(read[name]), sums) == (held["rows"], held["sums"]), name


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_every_field_of_their_notes_is_read(path):
    files = sorted(path.glob("*.notes.arrows"))
    stored = [row for file in files for row in pa.ipc.open_stream(file).read_all().to_pylist()]
    assert len(stored) == json.loads(path.with_suffix(".json").read_text())["notes"]
    for row, note in zip(stored, reader.read(path).notes, strict=True):
        values = json.loads(row["json"])
        assert type(note) is NOTE_TYPES[row["kind"]]
        assert {key: getattr(note, key) for key in values} == values


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_its_recordings_keep_their_verdicts(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    cause = max(tailcause.diagnose(path).incidents, key=lambda one: one.excess_ms).causes[0]
    assert (cause.cause, cause.culprit and cause.culprit.pid) == (
        expected["cause"],
        expected["culprit"],
    )


@pytest.mark.parametrize("words", SURFACE["commands"])
def test_its_commands_keep_their_flags(words):
    command = typer.main.get_command(app)
    for word in words.split():
        command = command.commands[word]
    assert {flag for one in command.params for flag in one.opts} >= set(SURFACE["commands"][words])


def test_its_variables_still_set_the_options_of_watch():
    text = " ".join(cli("watch", "--help").stdout.split())
    for flag in (flag for flag in SURFACE["commands"]["watch"] if flag.startswith("--")):
        variable = f"TAILCAUSE_{flag[2:].upper().replace('-', '_')}"
        assert f"[env var: {variable}" in text


def test_its_variables_still_name_the_host_and_the_group_and_turn_stacks_off(tmp_path):
    variables = {"TAILCAUSE_HOST": "n7", "TAILCAUSE_GROUP": "g2", "TAILCAUSE_STACKS": "0"}
    code = "import time, tailcause\nfor _ in range(9):\n with tailcause.span('s'): time.sleep(.15)"
    environment = os.environ | variables | {"RANK": "0", "WORLD_SIZE": "1"}
    cli("run", "-o", tmp_path / "r", "--", sys.executable, "-c", code, env=environment)
    seen = reader.read(tmp_path / "r")
    assert (seen.origin.host, len(seen["spans"])) == ("n7", 9)
    assert {note.group for note in seen.notes if hasattr(note, "group")} == {"g2"}
    assert Activity.STACK not in seen["activities"]["kind"]


@pytest.mark.parametrize("name", SURFACE["python"])
def test_its_python_names_take_the_same_arguments(name):
    assert name in tailcause.__all__
    if released := SURFACE["python"][name]:
        now = inspect.signature(getattr(tailcause, name)).parameters
        assert [[known, now[known].kind.name] for known, _ in released] == released
        added = now.keys() - dict(released).keys()
        assert all(now[one].default is not inspect.Parameter.empty for one in added)


def test_its_json_fields_cause_names_and_metrics_are_all_there():
    released = json.loads((RELEASE / "findings.json").read_text())
    found = tailcause.diagnose(RELEASE / "ebpf.rec")
    late = tailcause.Straggler(
        rank=1, excess_ms=5, cause="peer", culprit=tailcause.Culprit(pid=1, comm="a")
    )
    now = found.to_dict() | tailcause.Findings(spans=0, stragglers=(late,)).to_dict()
    assert fields(found.to_dict()) | fields(now) >= fields(released)
    assert Update("job", "open", found.incidents[0]).to_dict().keys() >= {*SURFACE["watch_line"]}
    assert set(get_args(CauseName)) >= set(SURFACE["causes"])
    assert {one.name for one in Metrics().registry.collect()} >= set(SURFACE["metrics"])


@pytest.fixture(scope="module")
def released_package(tmp_path_factory):
    """The part of it that runs inside a job."""
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xzf", RELEASE / "in_job.tar.gz", "-C", folder], check=True)
    return str(folder)


@pytest.mark.live
@pytest.mark.parametrize("is_attached_late", [False, True])
def test_a_job_that_imports_it_is_recorded(rig, released_package, is_attached_late):
    path = rig.scratch / "r"
    code = f"import sys; sys.path.insert(0, {released_package!r})" + JOB.format(
        folder=released_package, clock=str(path / "000000.clock.arrows")
    )
    if is_attached_late:
        job = rig.start([sys.executable, "-c", code], cpus=[rig.job_cpu]).await_ready()
        recorder = start_recorder(rig, job.pid, path)
        assert job.popen.wait() == 0
        stop_recorder(recorder)
    else:
        assert cli("run", "-o", path, "--", sys.executable, "-c", code).returncode == 0
    seen = reader.read(path)
    assert len(seen["spans"]) >= 400
    assert set(seen["spans"][["size", "name"]].tolist()) == {(7, 0)}
    assert seen["spans"]["queue_ns"] == pytest.approx(10**6, rel=0.01)
    assert "python_gc" in {one.causes[0].cause for one in tailcause.diagnose(path).incidents}
