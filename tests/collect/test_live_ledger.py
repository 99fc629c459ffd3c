"""The ledger against the kernel's own counters, and across namespaces."""

import json
import os
import signal
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import NO_CAPABILITIES, TAILCAUSE, cli, experiment, wait_for

import tailcause
from tailcause.analysis.breakdown.overlays import cut
from tailcause.analysis.breakdown.timelines import Timelines
from tailcause.collect import procfs
from tailcause.collect.bpf import layout
from tailcause.collect.collector import Collector
from tailcause.collect.procfs.targets import Targets
from tailcause.lab.faults import FAULTS
from tailcause.lab.stage import Stage, start_recorder, stop_recorder
from tailcause.lab.trials import Trial
from tailcause.model.notes import Loss
from tailcause.model.rows import table
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import BIN_NS, Call, Level
from tailcause.store import reader

pytestmark = pytest.mark.live

STEPPER = """
import os, time, tailcause
os.nice(5)
with tailcause.span("first"): print(flush=True)
while True:
    with tailcause.span("step"): sum(range(200_000)); time.sleep(0.001)
"""


def by_state(telemetry, tid, start_ns, end_ns):
    rows = cut(Timelines(telemetry)[tid], np.array([start_ns]), np.array([end_ns]))[1]
    return np.bincount(rows["state"], rows["dur_ns"], len(State))


def counters(pid):
    return time.monotonic_ns(), *map(int, Path(f"/proc/{pid}/schedstat").read_text().split()[:2])


def test_it_adds_up_to_wall_time_and_agrees_with_schedstat(ebpf, rig):
    stage = Stage(rig, "loop")
    hog = FAULTS["cpu_hog"].arm(stage, 0, "")
    recorder = stage.record(rig.scratch / "r")
    hog.switch(True)
    before = counters(stage.job.pid)
    time.sleep(3)
    after = counters(stage.job.pid)
    stop_recorder(recorder)
    telemetry = reader.read(rig.scratch / "r")
    wall_ns, run_ns, queued_ns = np.subtract(after, before)
    states = by_state(telemetry, stage.job.pid, before[0], after[0])
    assert states.sum() == pytest.approx(wall_ns, rel=0.02)
    assert states[[State.ASLEEP, State.UNSEEN]].sum() < 0.002 * wall_ns
    on_cpu_ns = states[[State.RUNNING, State.SOFTIRQ_NET, State.SOFTIRQ_OTHER]].sum()
    assert on_cpu_ns == pytest.approx(run_ns, rel=0.03)
    assert states[State.RUNNABLE] == pytest.approx(queued_ns, rel=0.05, abs=states[State.STOLEN])
    assert queued_ns > wall_ns / 5
    for name in (Signal.SWITCHES, Signal.RUNQ_DELAY, Signal.NET_RX_RATE):
        samples = telemetry.series(name)[""]
        assert set(np.diff(samples["t_ns"])) == {BIN_NS}
        assert samples["value"].mean() > 0


def test_an_injected_delay_is_recovered(ebpf, tmp_path):
    result = experiment(tmp_path, "loop", {"delay": Trial(["more_sleep"], 2, strength=1)})
    trial = result.trials["delay"]
    start, end = np.loadtxt(result.log, delimiter=",", skiprows=1, usecols=(0, 1), unpack=True)
    delayed = ((end > trial.start) & (start < trial.end) & (end - start > 0.04)).sum()
    assert result.incident("delay").causes[0].excess_ms == pytest.approx(40 * delayed, rel=0.2)


def test_a_wait_that_never_ends_is_in_the_ledger(ebpf, rig):
    job = rig.start([sys.executable, "-c", STEPPER]).await_ready()
    recorder = start_recorder(rig, job.pid, rig.scratch / "r")
    job.signal(signal.SIGSTOP)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    stopped_ns = time.monotonic_ns()
    time.sleep(1)
    stop_recorder(recorder)
    states = by_state(
        reader.read(rig.scratch / "r"), job.pid, stopped_ns + 2 * 10**8, stopped_ns + 9 * 10**8
    )
    assert states[State.STOPPED] == pytest.approx(7e8)


def hog_is_named(rig, recording, recorder):
    """Runs a hog that is gone by the time the recorder hears of it."""
    time.sleep(2)
    recorder.signal(signal.SIGSTOP)
    group = rig.cgroup("cpu")
    hog = rig.start(
        ["sh", "-c", "echo; while :; do :; done"], cpus=[rig.job_cpu], groups=[group.folder]
    ).await_ready()
    time.sleep(1)
    hog.end()
    recorder.signal(signal.SIGCONT)
    time.sleep(0.5)
    stop_recorder(recorder)
    incident = max(tailcause.diagnose(recording).incidents, key=lambda incident: incident.excess_ms)
    assert (incident.method, incident.causes[0].cause) == ("ledger", "cpu_contention")
    return incident.causes[0].culprit, hog.pid, group.path


@pytest.mark.slow
def test_a_late_recorder_gets_the_spans_of_a_non_root_target_in_its_own_namespaces(ebpf, rig):
    # The user changes after Python has loaded, as its files may be readable only by root.
    as_nobody = (
        "import ctypes, os, tailcause; os.setgid(65534); os.setuid(65534); "
        "ctypes.CDLL(None).prctl(4, 1)"
    )
    isolated = [
        "unshare",
        "--pid",
        "--mount-proc",
        "--net",
        "--time",
        "--monotonic=86400",
        "--fork",
        "--kill-child",
    ]
    job = rig.start(
        [*isolated, sys.executable, "-c", as_nobody + STEPPER], cpus=[rig.job_cpu]
    ).await_ready()
    time.sleep(5.5)  # until the job has stopped writing spans for no one
    inner_pid = int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text())
    assert os.stat(f"/proc/{inner_pid}").st_uid == 65534
    culprit, pid, cgroup = hog_is_named(
        rig, rig.scratch / "r", start_recorder(rig, job.pid, rig.scratch / "r")
    )
    spans = reader.read(rig.scratch / "r")["spans"]
    assert len(spans) > 100
    assert set(spans[["pid", "tid"]].tolist()) == {(inner_pid, 1)}
    assert (culprit.pid, culprit.comm, culprit.cgroup) == (pid, "sh", cgroup)


def test_a_recorder_in_a_container_names_an_outsider_but_gives_no_pid(ebpf, rig):
    job = [
        "taskset",
        "-c",
        str(rig.job_cpu),
        sys.executable,
        "-c",
        "import signal; signal.alarm(6)" + STEPPER,
    ]
    run = [*TAILCAUSE, "run", "-o", str(rig.scratch / "r"), "--", *job]
    recorder = rig.start(
        ["unshare", "--pid", "--mount-proc", "--fork", "--kill-child", *run]
    ).await_ready()
    time.sleep(2.5)
    hog = rig.start(["sh", "-c", "while :; do :; done"], cpus=[rig.job_cpu])
    time.sleep(1)
    hog.end()
    recorder.popen.wait(30)
    incident = max(
        tailcause.diagnose(rig.scratch / "r").incidents, key=lambda incident: incident.excess_ms
    )
    assert (incident.causes[0].culprit.pid, incident.causes[0].culprit.comm) == (None, "sh")


def test_a_cgroup_target_includes_processes_that_join_later(ebpf, rig):
    group = rig.cgroup("cpu")
    recorder = rig.start(
        [*TAILCAUSE, "record", "--cgroup", str(group.folder), "-o", str(rig.scratch / "r")]
    )
    wait_for(lambda: any((rig.scratch / "r").glob("*.clock.*")))
    job = rig.start([sys.executable, "-c", STEPPER], groups=[group.folder]).await_ready()
    time.sleep(1)
    stop_recorder(recorder)
    telemetry = reader.read(rig.scratch / "r")
    assert telemetry.target_pids == set(telemetry["spans"]["pid"]) == {job.pid}
    assert job.pid in telemetry["ledger"]["tid"]


def test_a_full_map_is_counted_as_loss(ebpf, rig):
    job = rig.start(["sh", "-c", "while :; do sleep 9 & sleep 0.1; done"])
    collector = Collector(Targets([job.pid]))
    collector.poll()
    threads = collector.probes.loaded.object.map("threads")
    for number in range(threads.capacity):
        threads.put(struct.pack("I", 2**31 + number), table(layout.THREAD, 1))
    wait_for(
        lambda: collector.poll() and "threads" in {loss.what for loss in collector.take().all(Loss)}
    )
    collector.close()


def test_without_privileges_run_falls_back_and_says_so(tmp_path):
    code = (
        "import time, tailcause\nfor n in range(100):\n with tailcause.span('s'): "
        "time.sleep(0.6 if n == 70 else 0.01)"
    )
    result = cli(
        "run", "-o", tmp_path / "r", "--", sys.executable, "-c", code, prefix=NO_CAPABILITIES
    )
    assert result.returncode == 0
    assert "CAP_BPF" in result.stderr
    findings = json.loads(cli("diagnose", tmp_path / "r", "--json", prefix=NO_CAPABILITIES).stdout)
    assert findings["spans"] == 100
    assert (
        max(findings["incidents"], key=lambda i: i["excess_ms"])["causes"][0]["cause"]
        == "application"
    )


# It logs each sleep, and each time that a hundred turns took far longer than they do.
QUICK_TURNS = """
import os, sys, time
there, back, log = os.pipe(), os.pipe(), open(sys.argv[1], "w", buffering=1)
if not os.fork():
    while True: os.write(back[1], os.read(there[0], 1))
print(flush=True)
now_ns = time.monotonic_ns()
while True:
    for _ in range(200):
        for _ in range(100): os.write(there[1], b"x"); os.read(back[0], 1)
        before_ns, now_ns = now_ns, time.monotonic_ns()
        if now_ns - before_ns > 10e6: log.write(f"0 {before_ns} {now_ns}\\n")
    time.sleep(0.03)
    before_ns, now_ns = now_ns, time.monotonic_ns()
    log.write(f"1 {before_ns} {now_ns}\\n")
"""


def test_turns_too_quick_to_follow_are_summed_rightly_and_a_stall_among_them_is_not(ebpf, rig):
    command = [sys.executable, "-Sc", QUICK_TURNS, str(rig.scratch / "log")]
    job = rig.start(command, cpus=[rig.job_cpu]).await_ready()
    recorder = start_recorder(rig, job.pid, rig.scratch / "r", "--all-detail")
    before = counters(job.pid)
    time.sleep(2)
    after = counters(job.pid)
    stop_recorder(recorder)
    partners = set(procfs.children(job.pid))
    job.end()
    telemetry = reader.read(rig.scratch / "r")
    wall_ns, run_ns, queued_ns = np.subtract(after, before)
    states = by_state(telemetry, job.pid, before[0], after[0])
    assert "summed" in telemetry.unobserved["rapid context switches"]
    assert states.sum() == pytest.approx(wall_ns, rel=0.02)
    assert states[State.RUNNING] == pytest.approx(run_ns, rel=0.15)
    # The kernel counts what is stolen from a queued thread as its wait.
    room_ns = 0.05 * wall_ns + states[State.STOLEN]
    assert states[State.RUNNABLE] == pytest.approx(queued_ns, abs=room_ns)
    rows = telemetry["ledger"][telemetry["ledger"]["tid"] == job.pid]
    assert set(rows["who"][rows["state"] == State.THREAD]) == partners

    log = np.loadtxt(rig.scratch / "log", np.int64)
    long = rows[rows["dur_ns"] > 25e6]
    sleeps = log[(log[:, 0] == 1) & (log[:, 1] > before[0]) & (log[:, 2] < after[0])]
    assert len(sleeps) > 2
    for _, start_ns, end_ns in sleeps:
        during = long[(long["start_ns"] < end_ns) & (long["end_ns"] > start_ns)]
        assert (State.TIMER, Call.SLEEP) in during[["state", "what"]].tolist()
    # A hypervisor can hold a thread up in any state, and report no steal. But the job sees it too.
    for row in long[(long["start_ns"] > before[0]) & (long["end_ns"] < after[0])]:
        overlaps_ns = np.minimum(log[:, 2], row["end_ns"]) - np.maximum(log[:, 1], row["start_ns"])
        assert overlaps_ns.clip(0).sum() > row["dur_ns"] / 2, row


# It stalls once, when the probes have left it alone.
STORM = """
import os, time, tailcause
there, back = os.pipe(), os.pipe()
if not os.fork():
    while True: os.write(back[1], os.read(there[0], 1))
print(flush=True)
stall_s = time.monotonic() + 5
while True:
    with tailcause.span("step"):
        for _ in range(1000): os.write(there[1], b"x"); os.read(back[0], 1)
        if time.monotonic() > stall_s: stall_s = 1e18; time.sleep(1.5)
"""


@pytest.mark.slow
def test_a_storm_is_left_alone_and_a_stall_in_it_is_still_explained(ebpf, rig):
    job = rig.start([sys.executable, "-c", STORM], cpus=[rig.job_cpu]).await_ready()
    recorder = start_recorder(rig, job.pid, rig.scratch / "r")
    time.sleep(8)
    stop_recorder(recorder)
    telemetry = reader.read(rig.scratch / "r")
    assert "--all-detail" in telemetry.unobserved["some waits"]
    for start_ns, end_ns in telemetry.without(Level.WAITS).tolist():
        ends_ns = telemetry["ledger"]["end_ns"]
        assert not ((ends_ns > start_ns + 50e6) & (ends_ns < end_ns - 50e6)).any()
    worst = max(tailcause.diagnose(rig.scratch / "r").incidents, key=lambda x: x.worst_ms)
    assert (worst.causes[0].cause, worst.causes[0].site.state) == ("application", "sleep")


def test_the_thread_that_ends_a_process_is_not_what_the_others_waited_for(ebpf, rig):
    code = "import os, threading, time\nprint(flush=True)\n"
    code += "while not os.path.exists({!r}): time.sleep(0.01)\n"
    code += "threading.Thread(target=threading.Event().wait).start(); time.sleep(0.3); os._exit(0)"
    job = rig.start([sys.executable, "-c", code.format(str(rig.scratch / "go"))]).await_ready()
    recorder = start_recorder(rig, job.pid, rig.scratch / "r")
    (rig.scratch / "go").touch()
    recorder.popen.wait(30)
    rows = reader.read(rig.scratch / "r")["ledger"]
    waits = rows[(rows["dur_ns"] > 250e6) & (rows["what"] == Call.FUTEX)]
    assert waits[["state", "who"]].tolist() == [(State.ASLEEP, 0)]
