import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import WORK, Story
from support import TAILCAUSE, cannot_run, cli, wait_for

import tailcause
from tailcause import InputError
from tailcause.model.notes import Loss, Task
from tailcause.model.states import State
from tailcause.model.telemetry import Telemetry
from tailcause.store import reader, writer

STEPPER = (
    "import time, tailcause\nfor _ in range({}):\n  with tailcause.span('s'): time.sleep(.002)"
)


def write(path, chunks=5):
    story, out = Story(), writer.Writer(path)
    parts = [story.steps(20, WORK).telemetry() for _ in range(chunks)]
    for part in parts:
        out.append(part)
    out.close()
    written = Telemetry.join(parts)
    rows = written["ledger"]
    for edge in ("start_ns", "end_ns"):  # the ledger is stored in microseconds
        rows[edge] -= rows[edge] % 1000
    rows["dur_ns"] = rows["end_ns"] - rows["start_ns"]
    return written


def test_what_is_written_is_read_back_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_CHUNKS_PER_SEGMENT", 2)
    written = write(tmp_path / "r")
    read = reader.read(tmp_path / "r")
    assert read.notes == written.notes
    assert {k: str(v.tolist()) for k, v in read.tables.items()} == {
        k: str(v.tolist()) for k, v in written.tables.items()
    }
    assert pa.ipc.open_stream(tmp_path / "r/000001.spans.arrows").read_all().num_rows == 40


def test_a_recording_is_private_and_never_overwritten(tmp_path):
    write(tmp_path / "r")
    before = {path: path.read_bytes() for path in (tmp_path / "r").iterdir()}
    with pytest.raises(InputError, match="already exists"):
        writer.Writer(tmp_path / "r")
    assert before == {path: path.read_bytes() for path in (tmp_path / "r").iterdir()}
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "r", *before])


@settings(max_examples=40, deadline=None)
@given(share=st.floats(0, 0.99), zeros=st.sampled_from([0, 4096]))
def test_a_cut_file_keeps_its_whole_batches(tmp_path_factory, share, zeros):
    path = tmp_path_factory.mktemp("cut") / "r"
    written = write(path)["ledger"]
    file = path / "000000.ledger.arrows"
    data = file.read_bytes()
    file.write_bytes(data[: int(len(data) * share)] + bytes(zeros))
    read = reader.read(path)
    assert len(read["ledger"]) >= 20 * (int(share * 5) - 1)
    assert np.array_equal(read["ledger"], written[: len(read["ledger"])])
    assert "damaged" in read.unobserved["recording"]


def test_a_newer_format_is_refused_with_the_fix(tmp_path):
    write(tmp_path / "r")
    (tmp_path / "r/tailcause.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(InputError, match="upgrade"):
        reader.read(tmp_path / "r")


def test_a_stuck_disk_drops_and_counts_chunks_but_keeps_names(tmp_path, monkeypatch):
    disk_is_back, real_write = threading.Event(), writer.Files.write
    monkeypatch.setattr(
        writer.Files, "write", lambda *args: disk_is_back.wait() and real_write(*args)
    )
    monkeypatch.setattr(writer, "_MAX_PENDING_BYTES", 3000)
    story, out = Story(), writer.Writer(tmp_path / "r")
    for number in range(10):
        story.task(900 + number, "late")
        out.append(story.steps(20, WORK).telemetry())
    disk_is_back.set()
    out.close()
    read = reader.read(tmp_path / "r")
    assert len(read.all(Loss)) == out.dropped_chunks == 10 - len(read["spans"]) // 20 > 0
    assert sum(task.comm == "late" for task in read.all(Task)) == 10


@pytest.mark.live
def test_after_sigkill_all_but_the_last_second_opens(rig, tmp_path):
    job = rig.start([sys.executable, "-c", STEPPER.format(10**5)])
    recorder = rig.start([*TAILCAUSE, "record", "--pid", str(job.pid), "-o", str(tmp_path / "r")])
    wait_for(lambda: any((tmp_path / "r").glob("*.spans.*")))
    time.sleep(1.5)
    killed_ns = time.monotonic_ns()
    recorder.signal(signal.SIGKILL)
    recorder.popen.wait()
    read = reader.read(tmp_path / "r")
    assert killed_ns - read["spans"]["end_ns"].max() < 1.5e9
    assert "cut off" in read.unobserved["recording"]
    assert job.popen.poll() is None


@pytest.mark.live
def test_a_full_disk_ends_the_recording_but_not_the_job(tmp_path):
    if os.geteuid():
        cannot_run("mounting a small disk needs root")
    (tmp_path / "disk").mkdir()
    fill = "import os; os.system('cat /dev/zero >disk/checkpoint 2>/dev/null')"
    job = "\n".join([STEPPER.format(800), fill, STEPPER.format(1700), "print('done'); exit(7)"])
    script = f"""mount -t tmpfs -o size=4m none disk
        {" ".join(TAILCAUSE)} run -o disk/r -- {sys.executable} -c "$0"; echo $?; cp -r disk/r r"""
    result = subprocess.run(
        ["unshare", "-m", "sh", "-c", script, job], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.split() == ["done", "7"]
    assert "Writing disk/r failed" in result.stderr
    assert "Traceback" not in result.stderr
    assert 0 < json.loads(cli("diagnose", tmp_path / "r", "--json").stdout)["spans"] < 2500


@pytest.mark.parametrize("name", ["ledger", "spans", "clock"])
def test_a_flipped_bit_costs_its_block_alone_and_is_reported(tmp_path, name):
    whole = set(map(str, write(tmp_path / "r")[name].tolist()))
    data, lost = (file := tmp_path / f"r/000000.{name}.arrows").read_bytes(), set()
    for at in range(0, len(data), 41):
        file.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        read = reader.read(tmp_path / "r")
        rows = set(map(str, read[name].tolist()))
        assert rows <= whole
        assert rows == whole or file.name in read.unobserved["recording"]
        lost.add(1 - len(rows) / len(whole))
    assert 0 < max(lost) < 0.35


@pytest.mark.live
@pytest.mark.slow
def test_millions_of_spans_under_a_memory_limit_kill_nothing(rig):
    group = rig.cgroup("memory")
    limit, events = ("max", "events") if group.is_v2 else ("limit_in_bytes", "oom_control")
    (group.folder / f"memory.{limit}").write_text("260M")
    code = "import tailcause\nfor _ in range(2_000_000):\n  with tailcause.span('s'): pass\nexit(7)"
    command = [*TAILCAUSE, "run", "-o", str(rig.scratch / "r"), "--", sys.executable, "-c", code]
    job = rig.start(command, groups=[group.folder], cpus=rig.allowed_cpus)
    assert job.popen.wait(120) == 7
    assert "oom_kill 0" in (group.folder / f"memory.{events}").read_text()
    assert "Saved" in (said := job.errors.read_text())
    assert "Traceback" not in said


def test_a_missing_file_is_reported_and_clears_no_cause(tmp_path):
    story, out = Story(), writer.Files(tmp_path / "r")
    out.write(
        story.steps(200, WORK).steps(50, WORK, (State.TIMER, 40)).steps(200, WORK).telemetry()
    )
    out.finish()
    assert tailcause.diagnose(tmp_path / "r").incidents[0].ruled_out
    (tmp_path / "r/000000.ledger.arrows").unlink()
    findings = tailcause.diagnose(tmp_path / "r")
    assert "000000.ledger.arrows" in str(findings.unobserved)
    assert findings.incidents[0].ruled_out == ()
