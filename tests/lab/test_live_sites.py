"""Real stalls of each kind, and the thing to change that each verdict must name."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import ROOT, TAILCAUSE, cannot_run, cli, undisturbed

import tailcause
from tailcause.lab.rig import open_rig
from tailcause.lab.stage import start_recorder, stop_recorder
from tailcause.store import reader

pytestmark = pytest.mark.live

JOB = ROOT / "tests/jobs/stall_kinds.py"
# Cause, state, and patterns for the call, the object, the stack, and the rest of the verdict.
KINDS = {
    "record_lock": ("lock_contention", "lock", "fcntl", "/index.db$", "^record_lock", "next-door"),
    "mutex": ("lock_contention", "lock", "futex", "", "^mutex", "flusher, was in write_back"),
    "gil": ("lock_contention", "lock", "futex", "GIL", "scan_logs", "holder, scanner"),
    "marker_file": ("peer", "sleep", "stat", "/ready.flag$", "^marker_file", "sleep-and-retry"),
    "spin": ("peer", "spin", "", "", "^spin", "why reducer"),
    "full_pipe": ("peer", "pipe", "write", "/log.fifo$", "^full_pipe", "next-door"),
    "command": ("application", "child", "wait4", "^sleep$", "command", "run sleep less often"),
    "fresh_pages": ("application", "kernel", "page fault", "", "^fresh_pages", ""),
    "system_call": ("application", "kernel", "getrandom", "", "^system_call", ""),
    "library": ("application", "cpu", "", "", r"^\S+ \(libz.*library", "do less in library"),
    "synced_writes": ("application", "disk", "write", "/journal$", "^synced_writes", ""),
    "nagle": ("network_contention", "network", "recv", "127.0.0.1:", "^nagle", "TCP_NODELAY"),
    "backlog": ("peer", "network", "connect", "127.0.0.1:", "backlog", "listen backlog"),
    "slow_reply": ("peer", "network", "epoll", "127.0.0.1:", "look_up", "next-door"),
    "loader": ("input_pipeline", "cpu", "", "", "augment", ""),
    "stopped": ("paused", "stopped", "", "", "", "stopped by next-door"),
    "affinity": ("cpu_contention", "runnable", "", "", "", r"shrunk to 1 CPU.*changed between"),
}


@dataclass
class Run:
    recording: Path
    findings: tailcause.Findings

    def cause(self, name):
        incidents = [one for one in self.findings.incidents if one.name == name]
        assert incidents, self.findings
        return max(incidents, key=lambda one: one.excess_ms).causes[0]


def run_kinds(folder, kinds, *flags, python=sys.executable, **options):
    with open_rig(life_s=150) as rig:
        rig.start([sys.executable, str(JOB), str(rig.folder), "neighbour"]).await_ready()
        os.sched_setaffinity(0, [rig.job_cpu, rig.other_cpu])  # some kinds need both
        job = (python, JOB, rig.folder, *kinds)
        done = cli("run", *flags, "-o", folder / "r", "--", *job, **options)
    assert done.returncode == 0, done.stderr
    return Run(folder / "r", tailcause.diagnose(folder / "r"))


@pytest.fixture(scope="module")
def every_kind(ebpf, tmp_path_factory):
    return undisturbed(run_kinds)(tmp_path_factory.mktemp("kinds"), KINDS)


def check(found, kind):
    cause, state, *patterns = KINDS[kind]
    assert (found.cause, found.site.state) == (cause, state), found
    site, words = found.site, " ".join([*found.evidence, found.advice])
    texts = (site.call, site.object, " ".join(site.stack or ()), words)
    for pattern, text in zip(patterns, texts, strict=True):
        assert re.search(pattern, text or ""), found


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_verdict_names_the_thing_to_change(every_kind, kind):
    check(every_kind.cause(kind), kind)


@pytest.mark.slow
def test_the_terminal_the_page_and_the_export_show_it(every_kind, tmp_path):
    import pyarrow.parquet as pq

    text = cli("diagnose", every_kind.recording, "--html", tmp_path / "page.html").stdout
    assert re.search(r"where: .*\(stall_kinds\.py:\d+\)", text)
    assert re.search(r'class=grown[^>]*title="library \(', (tmp_path / "page.html").read_text())
    cli("export", every_kind.recording, "--format", "parquet", "-o", tmp_path / "out")
    assert "getrandom" in pq.read_table(tmp_path / "out/causes.parquet")["site_call"].to_pylist()
    assert "getrandom" in pq.read_table(tmp_path / "out/samples.parquet")["call"].to_pylist()


def test_without_ebpf_a_site_is_smaller(tmp_path):
    run = run_kinds(tmp_path, ["library", "record_lock"], "--no-ebpf")
    assert run.cause("library").site.stack[0].startswith("library (stall_kinds.py:")
    check(run.cause("record_lock"), "record_lock")


@pytest.mark.slow
def test_no_paths_leaves_out_files_and_addresses(ebpf, tmp_path):
    run = run_kinds(tmp_path, ["record_lock", "slow_reply"], "--no-paths")
    assert not re.search(
        r"index\.db|127\.0\.0\.1|/tmp|/sys/", str(reader.read(run.recording).notes)
    )
    site = run.cause("record_lock").site
    assert (site.state, site.call, site.object) == ("lock", "fcntl", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "version", ["3.12", *(pytest.param(x, marks=pytest.mark.long) for x in ("3.10", "3.13"))]
)
def test_stacks_on_other_pythons(ebpf, tmp_path, version):
    if not shutil.which("micromamba"):
        cannot_run("micromamba is not installed")
    create = ["micromamba", "create", "-qy", "-p", tmp_path / "env", "-c", "conda-forge"]
    subprocess.run([*create, f"python={version}"], check=True)
    kinds, python = ["mutex", "spin", "slow_reply", "loader"], tmp_path / "env/bin/python"
    run = run_kinds(tmp_path, kinds, python=python, env=os.environ | {"PYTHONPATH": f"{ROOT}/src"})
    for kind in kinds:
        check(run.cause(kind), kind)


SERVER = """
import http.server, time
def render_everything(): time.sleep(0.1)
class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_): pass
    def do_GET(self):
        render_everything() if self.path == "/all" else time.sleep(0.01)
        self.send_response(204); self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
open(__file__ + ".port", "w").write(str(server.server_port))
print(flush=True)
server.serve_forever()
"""


@pytest.mark.slow
def test_watch_reads_the_stacks_of_a_job_that_it_joined_late(ebpf, rig):
    from urllib.request import ProxyHandler, build_opener

    (script := rig.scratch / "app.py").write_text(SERVER)
    server = rig.start([sys.executable, str(script)]).await_ready()
    url, opener = (
        f"http://127.0.0.1:{Path(f'{script}.port').read_text()}",
        build_opener(ProxyHandler({})),
    )
    command = [*TAILCAUSE, "watch", "--json", "--pid", str(server.pid)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        watch.stderr.readline()
        for path, length_s in (("/one", 3), ("/all", 3.5), ("/one", 2)):
            until = time.monotonic() + length_s
            while time.monotonic() < until:
                opener.open(url + path).close()
        watch.terminate()
        lines = list(map(json.loads, watch.communicate()[0].splitlines()))
    site = max(reversed(lines), key=lambda line: line["excess_ms"])["causes"][0]["site"]
    assert (site["state"], site["stack"][0]) == ("sleep", "render_everything (app.py:3)")


def test_a_fork_is_named_with_its_line(ebpf, tmp_path):
    code = """
import mmap, os, time, tailcause
heap = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
heap.madvise(mmap.MADV_NOHUGEPAGE); heap[::4096] = bytes(len(heap) // 4096)
def snapshot(): os.fork() or os._exit(0)
for step in range(330):
    with tailcause.span("step"):
        time.sleep(0.004)
        if 200 < step < 300: snapshot()
"""
    cli("run", "-o", tmp_path / "r", "--", sys.executable, "-c", code)
    cause = Run(tmp_path, tailcause.diagnose(tmp_path / "r")).cause("step")
    assert (cause.cause, cause.site.call) == ("application", "clone"), cause
    assert cause.site.stack[0] == "snapshot (<string>:5)"


@pytest.fixture
def busy_job(rig):
    code = (
        "import tailcause\nprint(flush=True)\n"
        "while True:\n with tailcause.span('s'): sum(range(400_000))"
    )

    def record(group, settings):
        job = rig.start([sys.executable, "-c", code], groups=[group.folder]).await_ready()
        recorder = start_recorder(rig, job.pid, rig.scratch / "r")
        time.sleep(1.5)
        for file, value, length_s in settings:
            (group.folder / file).write_text(value)
            time.sleep(length_s)
        stop_recorder(recorder)
        return Run(rig.scratch, tailcause.diagnose(rig.scratch / "r")).cause("s")

    return record


def test_a_busy_job_that_is_frozen_was_paused(ebpf, rig, busy_job):
    group = rig.cgroup("freezer")
    file, values = (
        ("cgroup.freeze", "10") if group.is_v2 else ("freezer.state", ("FROZEN", "THAWED"))
    )
    cause = busy_job(group, [(file, values[0], 1.2), (file, values[1], 0.5)])
    assert (cause.cause, cause.site.state) == ("paused", "stopped")
    assert cause.culprit.pid == os.getpid()


@pytest.mark.slow
def test_a_quota_is_named_with_its_value_and_when_it_was_set(ebpf, rig, busy_job):
    group = rig.cgroup("cpu")
    file, values = (
        ("cpu.max", ("30000", "max")) if group.is_v2 else ("cpu.cfs_quota_us", ("30000", "-1"))
    )
    cause = busy_job(group, [(file, values[0], 2), (file, values[1], 0.5)])
    assert cause.cause == "cpu_throttling"
    assert re.search(r"limit is 0\.3 cores.*changed between", " ".join(cause.evidence)), cause
