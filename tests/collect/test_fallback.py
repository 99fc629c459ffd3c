"""A probe that the kernel refuses costs only what it measures, and the recording says what."""

import sys
import time
from contextlib import closing

import pytest
from socket_rig import ask, connect, recording, start_server
from support import wait_for

from tailcause.agent import doctor
from tailcause.collect.bpf import loader, parts
from tailcause.collect.bpf.kernel import BpfError
from tailcause.collect.bpf.programs import Builder, Link, Program
from tailcause.collect.collector import Collector
from tailcause.collect.procfs.targets import Targets
from tailcause.model.coverage import Topic
from tailcause.model.notes import Exit
from tailcause.model.signals import Signal
from tailcause.model.tables import Level, Use
from tailcause.model.telemetry import Telemetry

TALKER = """
import socket, time
link = socket.socket(type=socket.SOCK_DGRAM)
link.bind(("127.0.0.1", 0))
print(flush=True)
while True: link.sendto(b"x", link.getsockname()); link.recv(1); time.sleep(0.01)
"""


class Kernel:
    """Refuses to attach the programs in `refused`, and knows which ones are attached."""

    def __init__(self, monkeypatch):
        attach, close = Program.attach, Link.close
        self.refused, self._names = set(), {}

        def attach_or_refuse(program):
            if program.name in self.refused:
                raise BpfError("refused")
            self._names[link := attach(program)] = program.name
            return link

        monkeypatch.setattr(Program, "attach", attach_or_refuse)
        monkeypatch.setattr(Link, "close", lambda link: (self._names.pop(link, ""), close(link)))

    @property
    def attached(self):
        return set(self._names.values())


@pytest.fixture
def kernel(ebpf, monkeypatch):
    return Kernel(monkeypatch)


def record_until(collector, is_done):
    chunks = []

    def poll():
        collector.poll(everything=True)
        chunks.append(collector.take())
        return is_done(Telemetry.join(chunks))

    try:
        wait_for(poll)
    finally:
        chunks.append(collector.close())
    return Telemetry.join(chunks)


def test_half_of_a_pair_is_taken_out_and_the_other_pairs_stay(kernel):
    kernel.refused = {"on_mm_vmscan_memcg_reclaim_begin"}
    with closing(loader.load()) as loaded:
        assert "on_mm_vmscan_memcg_reclaim_end" not in kernel.attached
        assert {"on_mm_vmscan_direct_reclaim_begin", "on_switch"} <= kernel.attached
        assert loaded.failures == {Topic.RECLAIM: "refused"}
        assert loaded.unmeasured(Topic.RECLAIM) == "reclaim at a cgroup's limit"
    assert not kernel.attached


def test_an_absent_tracepoint_is_named_unless_nothing_is_lost(kernel, monkeypatch):
    has_event, absent = Builder.has_event, {"on_retransmit", "on_send"}
    monkeypatch.setattr(Builder, "has_event", lambda at, x: x not in absent and has_event(at, x))
    with closing(loader.load()) as loaded:
        reason = "the kernel has no tcp_retransmit_skb tracepoint"
        assert loaded.failures == {Topic.NETWORK_TRAFFIC: reason}
        assert loaded.unmeasured(Topic.NETWORK_TRAFFIC) == "TCP retransmits"


@pytest.mark.live
def test_the_rest_is_recorded_and_what_is_lost_is_said(kernel, rig):
    kernel.refused = {"on_receive"}
    job = rig.start([sys.executable, "-c", TALKER]).await_ready()
    collector = Collector(Targets([job.pid]))
    seen = record_until(collector, lambda seen: Use.LINK_TX in seen["usage"]["kind"])
    assert seen.origin.ledger_source == "ebpf"
    assert Use.LINK_RX not in seen["usage"]["kind"]
    assert seen.unobserved[Topic.NETWORK_TRAFFIC] == "refused. Not measured: packets received"


@pytest.mark.live
def test_without_the_scheduler_probes_waits_come_from_proc(kernel, rig):
    kernel.refused = {"on_switch"}
    job = rig.start([sys.executable, "-c", TALKER]).await_ready()
    collector = Collector(Targets([job.pid]))
    assert kernel.attached >= {*parts.PROCESSES.programs, "on_segment"}
    assert not kernel.attached & {*parts.WAITS.programs, "on_transmit", "on_bio"}
    assert collector.uprobes.try_on(job.pid) == ""

    def has_ended(seen):
        if (seen["ledger"]["tid"] == job.pid).sum() > 3:
            job.end()
        return seen.all(Exit)

    seen = record_until(collector, has_ended)
    assert seen.origin.ledger_source == "procfs"
    assert "sampled from /proc" in seen.unobserved[parts.SCHEDULER]
    assert not seen.series(Signal.RUNQ_DELAY)  # which the probes would give as zeros
    assert [one.pid for one in seen.all(Exit)] == [job.pid]


@pytest.mark.live
def test_without_the_scheduler_probes_requests_are_still_timed(kernel, rig):
    kernel.refused = {"on_softirq_entry"}
    server, port = start_server(rig)
    with recording(server.pid) as recorder, closing(connect(port)) as client:
        assert not recorder.collector.probes.has_ledger
        ask(client, "/slow")
        assert recorder.spans(port, 1)["pid"].tolist() == [server.pid]


def test_with_no_useful_probe_left_all_comes_from_proc(kernel, monkeypatch):
    def refuse(_, name):
        if name != "own_pid_level":
            raise BpfError(f"no {name}")
        load(_, name)

    load = Builder.load
    monkeypatch.setattr(Builder, "load", refuse)
    collector = Collector(Targets())
    assert collector.probes is None
    assert collector.close().unobserved["eBPF"].startswith("no on_exit. Without it")


@pytest.mark.live
def test_probes_that_cannot_be_attached_again_leave_a_gap_and_no_zeros(kernel, rig):
    collector = Collector(Targets([rig.start(["sleep", "60"]).pid]))
    collector.poll()
    collector.probes.want(Level.COUNTERS, times_sockets=False)
    collector.take()
    kernel.refused, since_ns = {"on_switch"}, time.monotonic_ns()
    collector.probes.want(Level.DETAIL, times_sockets=False)
    seen = record_until(collector, lambda _: time.monotonic_ns() - since_ns > 1e8)
    assert seen.unobserved[parts.SCHEDULER] == f"refused. Not measured: {parts.WAITS.measures}"
    assert set(seen["levels"]["level"].tolist()) == {Level.COUNTERS}
    assert not (seen["ledger"]["end_ns"] > since_ns).any()


@pytest.mark.live
def test_doctor_names_a_refused_probe_and_what_it_costs(kernel):
    kernel.refused = {"on_request_done"}
    lines = {check.name: check for check in doctor.summary(doctor.examine())}
    assert "scheduler" in lines["eBPF probes"].detail
    assert "block I/O" not in lines["eBPF probes"].detail
    missing = lines["eBPF probes for block I/O"]
    assert (missing.ok, missing.detail, missing.unmeasured) == (False, "refused", "disk latency")


@pytest.mark.live
def test_doctor_without_privileges_says_so_once_after_what_works(monkeypatch):
    monkeypatch.setattr(loader, "has_capability", lambda bit: False)
    lines = doctor.summary(doctor.examine())
    [missing] = (check for check in lines if "CAP_BPF" in check.detail)
    assert "root" in missing.fix
    assert "CUDA" in missing.unmeasured
    assert {"spans", "waits"} <= {check.name for check in lines[: lines.index(missing)] if check.ok}
    assert len(lines) < 8
