"""Whatever keeps `run` from recording, the job runs, and it keeps within its limits."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import TAILCAUSE, cli, wait_for

import tailcause
from tailcause.agent import headroom
from tailcause.collect import procfs
from tailcause.collect.procfs import cgroups
from tailcause.collect.spans import rings
from tailcause.model import launch
from tailcause.store import places, reader, writer

RUN = "run", "--no-ebpf"
# It also fails if it finds a child that it did not start.
JOB = "sh", "-c", 'read kids < /proc/$$/task/$$/children; echo "ran$kids"; exit 7'


def ran(result):
    assert (result.returncode, result.stdout) == (7, "ran\n"), result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_a_second_run_records_beside_the_first_and_despite_a_busy_port(tmp_path):
    writer.create(old := tmp_path / "train.rec")
    before = contents(old)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        said = ran(cli(*RUN, "-o", old, "--otlp-http", busy.getsockname()[1], "--", *JOB))
    assert contents(old) == before
    assert "train.run2.rec" in said
    assert "the server's traces and metrics" in reader.read(tmp_path / "train.run2.rec").unobserved


def test_every_node_of_a_requeued_job_chooses_the_same_new_place(tmp_path):
    writer.create(tmp_path / "out")
    (tmp_path / "out.run2").write_text("a file")
    found = [places.claim(tmp_path / "out", host, is_shared=True) for host in "aba"]
    assert {folder.name for folder, _ in found} == {"out.run3"}
    assert [path.name for _, path in found] == ["a.rec", "b.rec", "a.2.rec"]
    first = {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0"}
    assert launch.job_id(first) != launch.job_id(first | {"SLURM_RESTART_COUNT": "1"})


def test_with_a_read_only_folder_it_records_in_the_temporary_one(tmp_path):
    said = ran(cli(*RUN, "--", *JOB, cwd="/proc", env=os.environ | {"TMPDIR": str(tmp_path)}))
    (path,) = tmp_path.iterdir()
    assert f"Saved {path}" in said


@pytest.mark.parametrize(
    "damage",
    [
        "sys.modules['numpy'] = None",
        "import tailcause.agent.footprint as x; x.prepare = lambda: os._exit(1)",
        f"def fork(): raise OSError({errno.EAGAIN}, 'no room')\nos.fork = fork",
    ],
    ids=["an import fails", "the recorder dies", "no fork"],
)
def test_after_a_failure_of_ours_the_job_runs_unrecorded(tmp_path, damage):
    code = f"import os, sys\n{damage}\nfrom tailcause.cli.main import main; main()"
    command = [sys.executable, "-c", code, *RUN, "--", *JOB]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "unrecorded" in ran(result)


def after(setup):
    return ["bash", "-c", f'{setup}; exec "$@"', "bash"]


def test_a_script_with_no_shebang_runs_and_not_its_namesake_later_on_the_path(tmp_path):
    (tmp_path / "true").write_text('echo "$1"; exit 7')
    (tmp_path / "true").chmod(0o755)
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}}
    assert "Saved" in ran(cli(*RUN, "--", "true", "ran", **options))
    code = "from tailcause.agent.launcher import become; become(['true', 'ran'], {})"
    ran(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options))


def test_the_jobs_modules_hide_none_of_ours_and_its_own_path_is_named(tmp_path):
    for name in ("typer", "numpy", "random", "dataclasses", "json", "subprocess"):
        (tmp_path / f"{name}.py").write_text("print('ran'); raise SystemExit(7)")
    job = "sh", "-c", f"cd /; PYTHONPATH=${{PYTHONPATH##*:}} {sys.executable} -c 'import typer'"
    said = ran(cli(*RUN, "--", *job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}))
    assert "append to PYTHONPATH" in " ".join(said.split())


@pytest.mark.parametrize("is_replaced", [False, True])
def test_one_python_that_lost_our_path_is_noticed(is_replaced):
    given = {"TAILCAUSE_SOCKET": "none", "PYTHONPATH": "." if is_replaced else rings._INJECT}
    command = [sys.executable, "-Sc", "import sys; print(flush=True); sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=given) as job:
        job.stdout.readline()
        assert rings._is_python_without_hooks(job.pid) == is_replaced


def test_output_that_cannot_be_written_is_reported(tmp_path):
    job = "--step-pattern", "step", "--", "sh", "-c", "echo step 1"
    result = cli(*RUN, *job, prefix=after("exec >/dev/full"), cwd=tmp_path)
    assert (result.returncode, result.stderr.count("No space left on device")) == (1, 1)


def test_output_and_errors_for_one_place_keep_their_order(tmp_path):
    job = "sh", "-c", "for n in $(seq 50); do echo o$n; echo e$n >&2; done"
    result = cli(
        *RUN, "--step-pattern", "step", "--", *job, prefix=after("exec 2>&1"), cwd=tmp_path
    )
    assert result.stdout.startswith("".join(f"o{n}\ne{n}\n" for n in range(1, 51)))


def test_a_descriptor_above_the_limit_is_the_jobs_alone(tmp_path):
    # The reader ends only when no process of ours holds the pipe either.
    setup = "exec 251> >(cat; touch closed); ulimit -n 100"
    wait = "for n in $(seq 400); do [ -e closed ] && exit 7; sleep 0.02; done"
    job = "bash", "-c", f"echo ran >/proc/self/fd/251; exec 251>&-; {wait}"
    assert "Saved" in ran(cli(*RUN, "--", *job, prefix=after(setup), cwd=tmp_path))


def old_pythons():
    found = [
        *Path.home().glob(".pyenv/versions/2.7.*/bin/python"),
        *Path.home().glob(".pyenv/versions/3.[67].*/bin/python"),
    ]
    return found or [*filter(None, [shutil.which("python2", path=os.defpath)])]


@pytest.mark.parametrize("has_own", [False, True])
def test_a_python_too_old_for_the_hooks_is_left_as_it_is(tmp_path, has_own):
    if not (pythons := old_pythons()):
        pytest.skip("needs a Python before 3.8")
    if has_own:
        (tmp_path / "sitecustomize.py").write_text("print('own')")
    code = "import sys; print(sys.path, sorted(sys.modules), len(sys.meta_path))"
    for python in pythons:
        plain, under_run = (
            subprocess.check_output(
                [python, "-Bc", code], env={"PYTHONPATH": path}, stderr=subprocess.STDOUT
            )
            for path in (str(tmp_path), f"{rings._INJECT}:{tmp_path}")
        )
        assert under_run == plain
        assert plain.startswith(b"own") == has_own


def limited(rig, controller, limit, *command):
    group = rig.cgroup(controller)
    name = "limit_in_bytes" if controller == "memory" and not group.is_v2 else "max"
    (group.folder / f"{controller}.{name}").write_text(limit)
    run = [*TAILCAUSE, "run", "-o", str(rig.scratch / "r"), "--", *command]
    return group, rig.start(run, groups=[group.folder], cpus=rig.allowed_cpus)


@pytest.mark.parametrize("most", ["1", "8"])
def test_a_low_pids_max_is_left_to_the_job(rig, most):
    _, job = limited(rig, "pids", most, *JOB)
    assert (job.popen.wait(60), job.popen.stdout.read()) == (7, b"ran\n")


@pytest.mark.live
@pytest.mark.parametrize(
    ("limit", "taken_mb"), [("300M", 260), pytest.param("1000M", 980, marks=pytest.mark.slow)]
)
def test_a_job_that_suddenly_takes_nearly_all_its_memory_survives(rig, limit, taken_mb):
    code = f"import time; time.sleep(0.3); data = b'x' * ({taken_mb} << 20); exit(7)"
    group, job = limited(rig, "memory", limit, sys.executable, "-c", code)
    assert job.popen.wait(60) == 7
    events = "memory.events" if group.is_v2 else "memory.oom_control"
    assert "oom_kill 0" in (group.folder / events).read_text()
    assert "of its memory limit" in job.errors.read_text()


def test_a_slow_leak_lets_the_recorder_finish(tmp_path):
    (tmp_path / "memory.max").write_text(str(1000 << 20))
    (tmp_path / "memory.stat").write_text(f"anon {930 << 20}\nfile {60 << 20}\nshmem {10 << 20}\n")
    limits = headroom.Limits()
    limits._memory, limits._tasks = [cgroups.Cgroup("/job", tmp_path, True)], []
    guard = headroom.Guard(limits, pytest.fail, has_probes=False)
    wait_for(lambda: guard.shortage)
    guard.stop()
    assert "60 MB" in guard.shortage


SPANS = "import tailcause\nfor _ in range(50):\n  with tailcause.span('s'): pass\n"
EXECS = f"""
import os, sys, time
{SPANS}
time.sleep(float(sys.argv[2]))
if left := int(sys.argv[1]):
    os.execv(sys.executable, [sys.executable, __file__, str(left - 1), sys.argv[2]])
"""


def test_spans_are_kept_across_every_exec(tmp_path):
    (tmp_path / "job.py").write_text(EXECS)
    cli(*RUN, "-o", "r", "--", sys.executable, "job.py", 6, 0, cwd=tmp_path)
    assert tailcause.diagnose(tmp_path / "r").spans == 7 * 50


@pytest.mark.live
@pytest.mark.slow
def test_record_finds_the_spans_that_follow_an_exec(rig, tmp_path):
    (tmp_path / "job.py").write_text(EXECS)
    wait = f"until [ -e {tmp_path}/r/000000.clock.arrows ]; do sleep 0.05; done"
    job = rig.start(["sh", "-c", f"{wait}; exec {sys.executable} {tmp_path}/job.py 1 3.5"])
    cli("record", "--no-ebpf", "--pid", job.pid, "-o", tmp_path / "r")
    assert tailcause.diagnose(tmp_path / "r").spans == 2 * 50


MANY = f"""
import os, sys, time, tailcause
COUNT = int(sys.argv[1])
def work():
    exec({SPANS!r})
for _ in range(COUNT):
    if not os.fork():
        work(), time.sleep(0.7), work()
        os._exit(0)
for _ in range(COUNT):
    os.wait()
"""


@pytest.mark.live
@pytest.mark.parametrize(
    ("most_files", "count"), [(100, 60), pytest.param(256, 200, marks=pytest.mark.slow)]
)
def test_more_processes_than_descriptors_are_all_recorded(tmp_path, most_files, count):
    limit = ["sh", "-c", f'ulimit -n {most_files}; exec "$@"', "sh"]
    # With a second recording there, it leaves the diagnosis for later.
    (tmp_path / "r/other.rec").mkdir(parents=True)
    job = sys.executable, "-c", MANY, count
    as_rank = os.environ | {"RANK": "0", "WORLD_SIZE": "2"}
    result = cli("run", "-o", "r", "--", *job, prefix=limit, cwd=tmp_path, env=as_rank)
    assert f" {100 * count:,} spans" in result.stderr
    assert "Traceback" not in result.stderr


def test_hooks_need_no_temporary_folder_and_sigkill_leaves_none(rig, tmp_path):
    code = "import sys; print('_tailcause_run' in sys.modules, flush=True); input()"
    command = [*TAILCAUSE, *RUN, "--kernels", "-o", rig.scratch / "r", "--", sys.executable]
    with subprocess.Popen(
        [*command, "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
    ) as run:
        has_hooks, helpers = run.stdout.readline(), procfs.children(run.pid)
        for pid in (*helpers, run.pid):
            os.kill(pid, signal.SIGKILL)
    assert (has_hooks, list(tmp_path.iterdir())) == (b"True\n", [])
