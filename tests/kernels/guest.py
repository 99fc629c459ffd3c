"""Runs in the guest: loads every probe, then records real faults and checks their diagnosis."""

import ctypes
import http.client
import os
import platform
import re
import signal
import struct
import sys
import time
from collections.abc import Callable

import socket_server
from devices import check_devices
from expecting import expect, failures, in_child

import tailcause
from tailcause.agent import doctor
from tailcause.collect import procfs
from tailcause.collect.bpf import btf, canary, layout, loader, parts, symbols
from tailcause.collect.bpf.maps import RingBuffer
from tailcause.collect.bpf.programs import Object
from tailcause.collect.procfs.counters import Counters
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.lab.rig import Rig, open_rig
from tailcause.lab.score import incident_during
from tailcause.lab.stage import start_recorder, stop_recorder
from tailcause.lab.trials import Trial
from tailcause.model.notes import Loss
from tailcause.model.rows import lengths_ns
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import Use
from tailcause.store import reader

QUIET_S, FAULT_S = 2.5, 1.5
CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWPID = 0x20000, 0x2000000, 0x20000000

JOB = """
import time, tailcause
with tailcause.span("first"): print(flush=True)
while True:
    with tailcause.span("step"): sum(range(30_000)); time.sleep(0.002)
"""
# It writes a file and talks to itself over TCP, once it is told to.
NEIGHBOUR = """
import os, signal, socket, sys
print(flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
with open(sys.argv[1], "wb", 0) as file:
    file.write(bytes(1 << 20))
    os.fsync(file.fileno())
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).sendall(bytes(10_000))
"""

LOCK_USER = """
import fcntl, sys, time, tailcause
print(flush=True)
while True:
    with tailcause.span("step"):
        with open(sys.argv[1], "w") as file: fcntl.flock(file, fcntl.LOCK_EX)
        time.sleep(0.02)
"""
LOCK_HOLDER = """
import fcntl, os, signal, sys, time
print(flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
with open(sys.argv[1], "w") as file: fcntl.flock(file, fcntl.LOCK_EX); time.sleep(1.4)
"""


def check_uprobes(probes: Object) -> None:
    """`getpgid` stands in for a CUDA call: it has an argument, and nothing else calls it."""
    pid, ring = os.getpid(), RingBuffer(probes.map("gpu_ring"), layout.GPU_CALL)
    entry, leaving = probes.programs["on_gpu_entry"], probes.programs["on_gpu_return"]
    cookie = int.from_bytes(struct.pack("<H6B", 7, 1, 0, 0, True, 0, 0), "little")
    [libc] = symbols.mapped_libraries(pid, re.compile(r"/libc\.so"))
    with libc.open() as file:
        where = f"/proc/{pid}/fd/{file.fileno()}", symbols.find(file, ["getpgid"])["getpgid"].offset
        links = [
            p.attach_uprobe(pid, *where, cookie, is_return=p is leaving) for p in (leaving, entry)
        ]
    os.getpgid(pid)
    for link in links:
        link.close()
    calls = ring.drain()
    seen = [(c["tid"], c["function"], c["count"], c["end_ns"] > c["start_ns"]) for c in calls]
    expect("uprobes see a call, its argument and its return", seen == [(pid, 7, pid, True)], calls)
    print(f"note: return probes are safe under seccomp: {canary.survives_seccomp(leaving)}")


def check_loading() -> None:
    trees = [mount.type for mount in procfs.mounts(os.getpid()) if "cgroup" in mount.type]
    expect("cgroup v2 is the only tree", trees == ["cgroup2"], trees)
    loaded, kernel_types = loader.load(), btf.of_kernel()
    try:
        print(*{error.log for error in loaded.missing.values()}, sep="", end="")  # the verifier's
        expect("every group of probes loads", not loaded.failures, loaded.failures)
        programs = loaded.object.programs
        spare = {old for new, old in parts.STAND_INS.items() if programs[new].is_loaded}
        absent = {name for name, one in programs.items() if one.event and not one.is_loaded} - spare
        present = {name for name in absent if programs[name].event_id(kernel_types)}
        expect(f"only probes of absent events are left out {sorted(absent)}", not present, present)
        check_uprobes(loaded.object)
    finally:
        loaded.close()


def check_loading_in_container() -> None:
    """In a PID namespace the probes translate ids, in code that the verifier has skipped so far."""
    libc = ctypes.CDLL(None)

    def inside() -> None:
        assert libc.unshare(CLONE_NEWNS) == libc.mount(b"proc", b"/proc", b"proc", 0, None) == 0
        print(f"As pid {os.getpid()} of a new PID namespace:")
        check_loading()

    def outside() -> None:
        assert libc.unshare(CLONE_NEWPID) == 0
        in_child(inside)

    in_child(outside)


def check_cgroup_namespace(rig: Rig) -> None:
    """As in a pod that has the host's tree mounted, and sees a job at /../job."""
    group, own = rig.cgroup("cpu", "limited"), rig.cgroup("cpu", "agent")
    (group.folder / "cpu.max").write_text("50000 100000")
    job = rig.start(["sh", "-c", "echo; sleep 60"], groups=[group.folder]).await_ready()

    def inside() -> None:
        (own.folder / "cgroup.procs").write_text("0")
        assert ctypes.CDLL(None).unshare(CLONE_NEWCGROUP) == 0
        Counters(sink := Sink(), Targets([job.pid]), 1, has_probes=False).poll(1)
        quotas = sink.take().series(Signal.CPU_QUOTA)
        seen = {path: rows["value"].tolist() for path, rows in quotas.items()}
        expect("a quota is read from a cgroup namespace", seen == {group.path: [0.5]}, seen)

    in_child(inside)
    job.end()


def injected(switch: Callable[[bool], object]) -> Trial:
    time.sleep(QUIET_S)
    start = time.time()
    switch(True)
    time.sleep(FAULT_S)
    switch(False)
    return Trial([], FAULT_S, start=start, end=time.time())


def check_diagnosis(rig: Rig, *, has_probes: bool = True) -> None:
    group, hog_group = rig.cgroup("cpu").folder, rig.cgroup("cpu", "hog").folder
    (hog_group / "cpu.weight").write_text("400")
    hog = rig.program("loads.cpu", {"threads": 1}, name="hog", groups=[hog_group]).await_pause()
    neighbour = rig.start([sys.executable, "-c", NEIGHBOUR, f"{rig.folder}/file"]).await_pause()
    job = rig.start([sys.executable, "-c", JOB], groups=[group]).await_ready()
    recorder = start_recorder(rig, job.pid, rig.scratch / "rec")
    contention = injected(lambda on: hog.signal(signal.SIGCONT if on else signal.SIGSTOP))
    quota = injected(lambda on: (group / "cpu.max").write_text("15000 100000" if on else "max"))
    time.sleep(1)
    neighbour.signal(signal.SIGCONT)
    neighbour.popen.wait(30)
    time.sleep(0.5)
    stop_recorder(recorder)
    job.end()

    findings = tailcause.diagnose(rig.scratch / "rec")
    for trial, cause, pid in (
        (contention, "cpu_contention", hog.pid),
        (quota, "cpu_throttling", None),
    ):
        incident = incident_during(findings, trial)
        top = incident and incident.causes[0]
        found = top and (incident.method, top.cause, top.culprit and top.culprit.pid)
        expect(f"{cause} is diagnosed, with pid {pid}", found == ("ledger", cause, pid), findings)
        if top:
            print(f"    {top.excess_ms:.0f} of {incident.excess_ms:.0f} ms: {top.evidence[0]}")

    # Diagnosis can also tell a quota from cpu.stat, which would hide a probe that cannot.
    telemetry = reader.read(rig.scratch / "rec")
    if not has_probes:
        reason = telemetry.unobserved.get("eBPF", "")
        expect("the recording says why it has no probes", "5.15 or later" in reason, reason)
        return
    ledger, usage = telemetry["ledger"], telemetry["usage"]
    rows = ledger[(ledger["tid"] == job.pid) & (ledger["state"] == State.THROTTLED)]
    probes_s = rows["dur_ns"].sum() / 1e9
    kernel_s = (procfs.number((group / "cpu.stat").read_text(), "throttled_usec ") or 0) / 1e6
    expect(
        f"the probes' {probes_s:.2f} s throttled is within 10% of cpu.stat's {kernel_s:.2f} s",
        abs(probes_s - kernel_s) < kernel_s / 10,
        rows,
    )
    kinds = set(usage["kind"][usage["pid"] == neighbour.pid].tolist())
    expect(
        "a neighbour's I/O and packets are its own",
        kinds >= {Use.DISK_SUBMIT, Use.LINK_TX, Use.LINK_RX},
        usage,
    )
    expect("the disk's latency is measured", Use.DISK_DONE in usage["kind"], usage)
    expect("nothing is lost", not telemetry.all(Loss), telemetry.all(Loss))


def check_sites(rig: Rig) -> None:
    path = rig.folder / "shared.lock"
    holder, job = (
        rig.start([sys.executable, "-c", code, str(path)]) for code in (LOCK_HOLDER, LOCK_USER)
    )
    holder.await_pause()
    recorder = start_recorder(rig, job.await_ready().pid, rig.scratch / "sites")
    trial = injected(lambda on: on and holder.signal(signal.SIGCONT))
    time.sleep(1)
    stop_recorder(recorder)
    job.end()
    incident = incident_during(tailcause.diagnose(rig.scratch / "sites"), trial)
    top = incident and incident.causes[0]
    site, culprit = top and top.site, top and top.culprit
    found = site and culprit and (site.call, site.object, culprit.pid)
    expect("a lock's file and holder are named", found == ("flock", str(path), holder.pid), top)


def check_sockets(rig: Rig) -> None:
    port = 8000
    server = rig.start(
        [sys.executable, socket_server.__file__, "127.0.0.1", str(port)]
    ).await_ready()
    recorder = start_recorder(rig, server.pid, rig.scratch / "sockets")
    client, paths = http.client.HTTPConnection("127.0.0.1", port), ("/slow", "/file", "/events")
    for path in paths:
        client.request("GET", path)
        client.getresponse().read()
    client.request("GET", "/late")
    time.sleep(0.3)
    client.close()
    time.sleep(0.3)
    stop_recorder(recorder)
    server.end()
    spans = reader.read(rig.scratch / "sockets")["spans"]
    expect("a request that was given up has failed", list(spans["failed"]) == [0, 0, 0, 1], spans)
    spans = spans[:-1]
    seen = [(s["pid"], s["tokens"], s["reply_bytes"] > socket_server.BIG_BYTES) for s in spans]
    wanted = [
        (server.pid, 0, False),
        (server.pid, 0, True),
        (server.pid, socket_server.CHUNKS, False),
    ]
    expect("a reply, a sent file and a stream are seen on a socket", seen == wanted, spans)
    served_s = (lengths_ns(spans) - spans["queue_ns"])[:1].sum() / 1e9
    expect(f"the first took {served_s:.3f} s", 1 <= served_s / socket_server.PAUSE_S < 2, spans)


def check_old_kernel() -> None:
    missing = [check for check in doctor.summary(doctor.examine()) if "eBPF" in check.name]
    details = [check.detail for check in missing]
    is_said = details == ["this kernel is too old for the probes"]
    expect("doctor says once that the kernel is too old", is_said, missing)
    with open_rig(life_s=300) as rig:
        check_diagnosis(rig, has_probes=False)


def check_probes() -> None:
    check_loading()
    check_loading_in_container()
    check_devices()
    with open_rig(life_s=300) as rig:
        check_diagnosis(rig)
        check_sites(rig)
        check_sockets(rig)
        check_cgroup_namespace(rig)


if __name__ == "__main__":
    print(f"Linux {platform.release()}")
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 15):
        check_old_kernel()
    else:
        check_probes()
    sys.exit(bool(failures))
