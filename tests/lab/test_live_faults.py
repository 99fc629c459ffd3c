"""Real probes and real faults, on this kernel."""

import pytest
from support import experiment, undisturbed

import tailcause
from tailcause.lab.faults import FAULTS
from tailcause.lab.trials import Trial

pytestmark = pytest.mark.live

MAIN = ["cpu_hog", "quota", "bridged_flood", "disk_reader", "more_work"]
MORE = ["incoming_flood", "buffered_writer", "slow_mount", "slow_peer", "memory_hog"]


def trials(*names):
    return {name: Trial(name.split("+"), length_s=1.5, strength=0.9, quiet_s=2.2) for name in names}


def check(result, name, *, culprit=True):
    incident = result.incident(name)
    cause = incident.causes[0]
    assert (incident.method, cause.cause) == ("ledger", FAULTS[name].cause), incident
    assert cause.excess_ms > 0
    assert cause.evidence
    assert cause.advice
    if culprit:
        # Every culprit but the two services had exited before the diagnosis.
        assert (cause.culprit and cause.culprit.pid) == result.trials[name].culprits[0], incident


@pytest.fixture(scope="module")
def plain(ebpf, tmp_path_factory):
    planned = trials(*MAIN, *MORE)
    # The quota must lie below the share that the hog leaves, or it never runs out.
    planned["both"] = Trial(["quota", "cpu_hog"], 2, strength=0.95, second_strength=0.5)
    planned["bystanders"] = Trial([], 2, bystanders=["other_link_flood", "other_core_hog"])
    return undisturbed(experiment)(
        tmp_path_factory.mktemp("plain"), "loop", planned, with_mount=True
    )


@pytest.fixture(scope="module")
def crowded(ebpf, tmp_path_factory):
    return undisturbed(experiment)(
        tmp_path_factory.mktemp("crowded"), "loop", trials(*MAIN), from_log=True, in_crowd=True
    )


@pytest.fixture(scope="module")
def without_ebpf(ebpf, tmp_path_factory):
    planned = trials("cpu_hog", "quota", "disk_reader", "more_work", "bridged_flood")
    return undisturbed(experiment)(
        tmp_path_factory.mktemp("procfs"), "loop", planned, flags=["--no-ebpf"]
    )


@pytest.mark.parametrize("name", MAIN + MORE)
def test_cause_and_culprit(plain, name):
    check(plain, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN)
def test_among_idle_and_busy_threads_from_a_log_with_no_tid(crowded, name):
    assert len(crowded.telemetry["spans"]) == 0
    check(crowded, name)


def test_a_quota_and_a_hog_together_are_both_found(plain):
    causes = {cause.cause: cause for cause in plain.incident("both").causes[:2]}
    assert causes.keys() == {"cpu_throttling", "cpu_contention"}
    assert causes["cpu_contention"].culprit.pid == plain.trials["both"].culprits[1]


def test_bystanders_are_never_named(plain):
    named = {
        c.culprit.pid for incident in plain.findings.incidents for c in incident.causes if c.culprit
    }
    assert named
    assert not named & set(plain.trials["bystanders"].innocents)


@pytest.mark.parametrize("name", ["cpu_hog", "bridged_flood", "disk_reader"])
def test_the_papers_method_sees_the_fault_in_the_host_signals(plain, name):
    findings, trial = tailcause.diagnose(plain.recording, method="correlation"), plain.trials[name]
    during = [i for i in findings.incidents if i.start < trial.end and i.end > trial.start]
    assert FAULTS[name].cause in {cause.cause for incident in during for cause in incident.causes}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu_hog", "quota", "disk_reader", "more_work"])
def test_without_ebpf(without_ebpf, name):
    check(without_ebpf, name)


@pytest.mark.slow
def test_without_ebpf_a_network_wait_is_unknown_and_the_gap_is_stated(without_ebpf):
    assert without_ebpf.incident("bridged_flood").causes[0].cause == "unknown"
    assert any(text.startswith("eBPF") for text in without_ebpf.findings.unobserved)


@pytest.mark.slow
def test_a_gloo_all_reduce_is_followed_through_its_threads_to_the_link(ebpf, tmp_path):
    result = experiment(tmp_path, "all_reduce", trials("bridged_flood", "slow_peer"))
    check(result, "bridged_flood")
    check(result, "slow_peer")
