import io
import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
from made_up import NEIGHBOUR, WALL_NS, WORK, Story, episode
from support import NO_CAPABILITIES, TAILCAUSE, cli, sample, wait_for

import tailcause
from tailcause.model.states import State
from tailcause.report import terminal
from tailcause.store import reader, writer

HOSTILE = "\x1b[2J[bold]x\n"


def save(story, path):
    out = writer.Writer(path)
    out.append(story.telemetry())
    out.close()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    story = Story()
    story.task(NEIGHBOUR, HOSTILE, cgroup="/slurm/uid_1/job_8", owner="Slurm job 8")
    save(episode([WORK], [WORK, (State.RUNNABLE, 20, NEIGHBOUR)], story=story), folder / "good")
    save(Story().steps(3, WORK), folder / "few")
    save(Story(), folder / "no-spans")
    writer.create(folder / "empty")
    (folder / "old.csv").write_text(f"start,duration\n{WALL_NS // 10**9 - 9000},1\n")
    return folder


def test_json_has_the_contracts_fields_and_equals_the_python_result(files):
    result = cli("diagnose", files / "good", "--json")
    findings = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert findings == tailcause.diagnose(files / "good").to_dict()
    assert (findings["schema"], findings["spans"], findings["stragglers"]) == (1, 660, [])
    (incident,) = findings["incidents"]
    assert {"id", "end", "excess_ms", "ruled_out"} <= incident.keys()
    assert [incident[key] for key in ("name", "host", "slow_spans", "method")] == [
        "step",
        "node",
        60,
        "ledger",
    ]
    assert incident["start"] == pytest.approx(WALL_NS / 1e9 + 5, abs=0.1)
    cause = incident["causes"][0]
    assert cause.keys() == {
        "cause",
        "excess_ms",
        "confidence",
        "culprit",
        "site",
        "evidence",
        "advice",
    }
    assert cause["culprit"] == {
        "pid": NEIGHBOUR,
        "comm": HOSTILE,
        "cgroup": "/slurm/uid_1/job_8",
        "owner": "Slurm job 8",
    }


def test_names_stay_text_in_the_terminal(files):
    stream = io.StringIO()
    terminal.show(tailcause.diagnose(files / "good"), stream)
    assert "\x1b" not in stream.getvalue()
    assert r"held by \x1b[2J[bold]x\n (pid 200, Slurm job 8)" in stream.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record --pid 4194000 -o new", "no running process 4194000"),
        ("record --cgroup /no/such -o new", "no cgroup"),
        ("record -o new", "--pid or --cgroup"),
        ("record --pid 1 --duration -1 -o new", "positive"),
        ("export good --format parquet -o good", "already exists"),
        ("run -o new -- no-such-program", "Cannot run"),
        ("run -o new --step-pattern ( -- true", "regular expression"),
        ("diagnose", "nothing to diagnose"),
        ("diagnose absent", "does not exist"),
        ("diagnose old.csv", "A diagnosis needs 8 spans"),
        ("diagnose empty", "is empty"),
        ("diagnose few", "3 spans"),
        ("diagnose no-spans", "no spans"),
        ("diagnose good --latency old.csv", "does not overlap"),
        ("diagnose good --latency absent.csv", "Cannot read"),
        ("lab score good", "no lab sessions"),
    ],
)
def test_bad_input_gets_one_sentence_and_status_2(files, arguments, message):
    result = cli(*arguments.split(), cwd=files)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert message in line
    assert not (files / "new").exists()


@pytest.mark.live
@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("kill -KILL $$", -9)])
def test_run_leaves_the_streams_and_status_to_its_command(tmp_path, script, status):
    result = cli("run", "--", "sh", "-c", f"cat; {script}", input="hello", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "hello")
    assert "no spans" in result.stderr


@pytest.mark.live
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_run_passes_signals_on(rig, tmp_path, number):
    script = f"trap 'exit 9' {int(number)}; echo; while :; do sleep 0.05; done"
    run = rig.start(
        [*TAILCAUSE, "run", "-o", str(tmp_path / "r"), "--", "sh", "-c", script]
    ).await_ready()
    os.kill(run.pid, number)
    assert run.popen.wait(30) == 9


@pytest.mark.live
def test_record_stops_when_its_target_exits(rig, tmp_path):
    job = rig.start(
        ["sh", "-c", f"until [ -e {tmp_path}/r/000000.clock.arrows ]; do sleep 0.1; done"]
    )
    result = cli("record", "--pid", job.pid, "-o", tmp_path / "r")
    assert result.returncode == 0
    assert "has exited" in result.stderr


@pytest.mark.live
def test_doctor_loads_the_probes(ebpf):
    checks = json.loads(cli("doctor", "--json").stdout)["checks"]
    assert [check["ok"] for check in checks if check["name"].startswith("eBPF")] == [True] * 12


@pytest.mark.live
def test_doctor_gives_a_fix_for_all_that_is_missing():
    checks = {
        c["name"]: c
        for c in json.loads(cli("doctor", "--json", prefix=NO_CAPABILITIES).stdout)["checks"]
    }
    assert "CAP_BPF" in checks["eBPF: scheduler"]["detail"]
    assert checks["spans"]["ok"]
    assert all(check["fix"] for check in checks.values() if not check["ok"])


def step_lines(tmp_path, pattern, code):
    command = [
        *TAILCAUSE,
        "run",
        "-o",
        tmp_path / "r",
        "--step-pattern",
        pattern,
        "--",
        sys.executable,
        "-c",
        code,
    ]
    result = subprocess.run(command, capture_output=True, timeout=60)
    spans = reader.read(tmp_path / "r")["spans"]
    return result, (spans["end_ns"] - spans["start_ns"]) / 1e6


@pytest.mark.live
def test_step_pattern_times_lines_and_passes_bytes_on_unchanged(tmp_path):
    code = r"""
import sys, time
for n in range(30):
    time.sleep(0.5 if n == 20 else 0.02)
    sys.stdout.buffer.write(b"\xff\x1b[1m noise\r\nloss %d\n" % n)
sys.stderr.write("on stderr\n"); print("no newline", end="")
"""
    result, dur_ms = step_lines(tmp_path, r"^loss \d+", code)
    assert (
        result.stdout
        == b"".join(b"\xff\x1b[1m noise\r\nloss %d\n" % n for n in range(30)) + b"no newline"
    )
    assert b"on stderr\n" in result.stderr
    assert (len(dur_ms), dur_ms.argmax()) == (29, 19)
    assert b"application" in result.stderr


@pytest.mark.live
def test_step_pattern_keeps_the_jobs_step_numbers(tmp_path):
    code = "import time\nfor n in range(100, 130): time.sleep(0.02); print('iter', n)"
    job = "--step-pattern", r"iter (?P<step>\d+)", "--", sys.executable, "-c", code
    cli("run", "--no-ebpf", "-o", "rec", *job, cwd=tmp_path)
    (span,) = tailcause.diagnose(tmp_path / "rec", step=110).slowest
    assert (span.first_step, span.last_step) == (110, 110)


def test_version():
    assert cli("--version").stdout == f"tailcause {version('tailcause')}\n"


@pytest.mark.live
def test_megatron_preset_reads_a_real_log(tmp_path):
    code = f"print(open({str(sample('training-logs/megatron_deepspeed.log'))!r}).read())"
    dur_ms = step_lines(tmp_path, "megatron", code)[1]
    assert len(dur_ms) == 5
    assert (dur_ms.min(), dur_ms.max()) == pytest.approx((74_494.9, 76_015.3))


@pytest.mark.live
def test_the_jobs_output_outlives_a_killed_recorder(rig, tmp_path):
    script = f"echo step; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo step; echo end"
    run = rig.start(
        [
            *TAILCAUSE,
            "run",
            "-o",
            str(tmp_path / "r"),
            "--step-pattern",
            "step",
            "--",
            "sh",
            "-c",
            script,
        ]
    )
    run.await_ready()
    os.kill(run.pid, signal.SIGKILL)
    wait_for(lambda: os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    (tmp_path / "go").touch()
    assert run.popen.stdout.read() == b"step\nend\n"
