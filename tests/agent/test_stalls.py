"""Real jobs that stand still, work slowly, leak or die, with no privileges."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from support import NO_CAPABILITIES, ROOT, TAILCAUSE, cli, wait_for

import tailcause
from tailcause.collect.positions.code import Code
from tailcause.collect.positions.growth import Scans
from tailcause.collect.positions.threads import Inspector
from tailcause.collect.procfs.targets import Targets
from tailcause.lab import hangs
from tailcause.lab.rig import open_rig
from tailcause.pipeline import now

sys.path.append(str(ROOT / "tests/collect"))
from test_python_stacks import PYTHONS

JOB = ROOT / "tests/jobs/standing.py"
LINES = {
    found[1]: f"standing.py:{number})"
    for number, line in enumerate(JOB.read_text().splitlines(), 1)
    if (found := re.search(r"# line: (\w+)", line))
}
WORKING = ("sleeps_in_turn", "writes", "compiles", "native")


def recorded(folder, name):
    return [
        *NO_CAPABILITIES,
        *TAILCAUSE,
        "run",
        "-o",
        str(folder / name),
        "--",
        sys.executable,
        str(JOB),
        name,
    ]


def kill_all(process):
    (family := Targets([process.pid])).refresh()
    for pid in sorted(family.pids):
        os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """All at once, as they mostly wait."""
    folder, seen = tmp_path_factory.mktemp("stalls"), {}
    with open_rig(120) as rig:
        where = {"cpus": rig.allowed_cpus}
        jobs = {
            x: rig.start(recorded(folder, x), **where) for x in ("before_steps", "locked", *WORKING)
        }
        watched = rig.start([sys.executable, str(JOB), "hold"], **where)
        seen["unrecorded"] = cli("status", "--pid", watched.await_ready().pid, "--json")
        jobs["locked"].await_ready()
        wait_for(lambda: "made no progress" in jobs["locked"].errors.read_text())
        seen["status"] = now.of_folder(folder / "locked", time.time()).to_dict()
        for name in ("locked", *WORKING):
            assert jobs[name].popen.wait(60) == 0
        kill_all(jobs["before_steps"])
        return folder, seen | {name: job.errors.read_text() for name, job in jobs.items()}


@pytest.mark.live
@pytest.mark.slow
def test_a_stall_is_told_once_with_the_locks_holder_and_so_is_its_end(played):
    folder, seen = played
    notes = [line for line in seen["locked"].splitlines() if line.startswith("tailcause: The job")]
    assert len(notes) == 2
    assert LINES["holder"] in notes[0]
    assert "progress again" in notes[1]
    (process,) = seen["status"]["processes"]
    assert (process["role"], process["step"], process["site"]["state"]) == ("main", 20, "lock")
    assert 10 <= process["age_s"] < 13
    (hang,) = tailcause.diagnose(folder / "locked").hangs
    assert hang.recovered
    assert hang.groups[0].site.stack[0].endswith(LINES["holder"])


@pytest.mark.live
@pytest.mark.slow
@pytest.mark.parametrize("name", WORKING)
def test_long_work_between_steps_is_no_hang(played, name):
    assert "made no progress" not in played[1][name]
    assert "The job stalled" not in played[1][name]
    assert tailcause.diagnose(played[0] / name).hangs == ()


@pytest.mark.live
@pytest.mark.slow
def test_a_hang_before_the_first_step_survives_sigkill(played):
    findings = tailcause.diagnose(played[0] / "before_steps")
    (hang,) = findings.hangs
    assert (hang.recovered, hang.ranks_at_fault, findings.spans) == (False, (), 0)
    assert hang.groups[0].site.stack[0].endswith(LINES["before_steps"])
    assert [(x.method, x.causes[0].cause) for x in findings.incidents] == [
        ("hang", "lock_contention")
    ]


@pytest.mark.live
@pytest.mark.slow
def test_status_looks_at_a_job_that_nothing_records(played):
    (process,) = json.loads(played[1]["unrecorded"].stdout)["processes"]
    assert process["site"]["stack"][0].endswith(LINES["holder"])


@pytest.mark.live
@pytest.mark.slow
def test_a_leak_is_named_and_so_is_the_kill_that_ends_it(rig, tmp_path):
    group = rig.cgroup("memory")
    (group.folder / ("memory.max" if group.is_v2 else "memory.limit_in_bytes")).write_text("500M")
    job = rig.start(recorded(tmp_path, "leaks"), groups=[group.folder], cpus=rig.allowed_cpus)
    assert job.popen.wait(90) == -signal.SIGKILL
    assert "ran out of memory" in job.errors.read_text()
    findings = tailcause.diagnose(tmp_path / "leaks")
    (ending,), (trend,) = findings.endings, findings.trends
    assert (ending.signal, ending.out_of_memory) == (signal.SIGKILL, True)
    assert trend.site.stack[0].endswith(LINES["leak"])
    assert trend.last > 250e6


def test_the_rank_that_failed_first_is_named_without_probes(tmp_path):
    rank = "import os, sys, time; time.sleep(2.5 if os.environ['RANK'] == '1' else 3); sys.exit(3)"
    ranks = "".join(f'RANK={n} WORLD_SIZE=2 {sys.executable} -c "{rank}" & ' for n in (0, 1))
    cli("run", "--no-ebpf", "-o", tmp_path / "rec", "--", "sh", "-c", ranks + "exec sleep 3.5")
    first, second = tailcause.diagnose(tmp_path / "rec").endings
    assert [(x.rank, x.status) for x in (first, second)] == [(1, 3), (0, 3)]
    assert "the first rank to fail" in first._text


@pytest.mark.parametrize(
    "python", [sys.executable, *(pytest.param(x, marks=pytest.mark.slow) for x in PYTHONS)]
)
def test_the_gils_holder_and_a_growing_list_are_read_on_every_python(python, tmp_path):
    (script := tmp_path / "job.py").write_text("""import ctypes, threading, time
class Log:
    def __init__(self):
        self.rows = []
def main():
    log, numbers = Log(), []
    while input():
        log.rows.append((1, bytes(5000)))
        numbers.append(1.5)
        print(flush=True)
    threading.Thread(target=lambda: ctypes.PyDLL(None).sleep(30), name="keeper").start()
    time.sleep(30)
main()
""")
    inspector = Inspector(lambda pid: os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        job = stack.enter_context(subprocess.Popen([python, script], **pipes))
        stack.callback(job.kill)
        stack.callback(inspector.keep, set())
        scans = Scans(inspector, Code())
        for _ in range(2):
            job.stdin.write(b"more\n")
            job.stdout.readline()
            time.sleep(0.05)
            hoards = list(scans.hoards(0, job.pid, job.pid))
        assert [(x.name, x.length, x.frame) for x in hoards] == [("rows", 2, "main (job.py:8)")]
        assert [one.holds_gil for one in inspector.stacks(job.pid)] == [False]
        job.stdin.write(b"\n")
        wait_for(
            lambda: [x.name for x in inspector.stacks(job.pid) if x.holds_gil] == ["keeper"], 5
        )


@pytest.mark.live
@pytest.mark.slow
def test_watch_names_the_rank_that_holds_up_its_node(rig):
    program = ROOT / "src/tailcause/lab/programs/unedited/hanging.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = [str(program), "gloo", "spin", "1", "300", str(rig.scratch)]
    rig.environment = {"GLOO_SOCKET_IFNAME": "lo"}
    run = [*TAILCAUSE, "run", "--no-ebpf", "-o", str(rig.scratch / "rec"), "--"]
    job = rig.start([*run, *torchrun, "--local-addr=127.0.0.1", *arguments], cpus=rig.allowed_cpus)
    rig.cleanup.callback(kill_all, job)
    watch = rig.start([*TAILCAUSE, "watch", "--json", "--pid", str(job.pid)], is_chatty=True)

    def lines():
        return [json.loads(x) for x in watch.errors.read_text().splitlines() if x.startswith("{")]

    wait_for(lambda: any(line["method"] == "hang" for line in lines()), 90)
    hang = next(line for line in lines() if line["method"] == "hang")
    assert hang["rank"] == 1
    assert hang["causes"][0]["site"]["stack"][0].endswith(f":{hangs.LINES['spin']})")


@pytest.mark.live
@pytest.mark.slow
@pytest.mark.long
def test_the_lab_hangs_a_simulated_gpu(tmp_path):
    hangs.run(tmp_path, 1, ["hung_gpu"], ["nccl"], print, uses_ebpf=False)
    rows = hangs.score(tmp_path)
    assert [(x["afterwards"], x["innocent"]) for x in rows] == [(True, [])], rows
