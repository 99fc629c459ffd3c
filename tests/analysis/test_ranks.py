"""Who was late, on generated recordings whose nodes all have different clocks."""

import io
import json
import mmap
import os
import re
import shutil
import sys
from dataclasses import replace

import generated
import numpy as np
import pyarrow.parquet as pq
import pytest
from generated import Delay, GeneratedJob, save
from made_up import JOB, NEIGHBOUR, WORK, Story, by_key, episode
from support import cli, diagnosis, free_port

import tailcause
from tailcause.collect.procfs.rdma import Rdma
from tailcause.collect.procfs.targets import Targets
from tailcause.collect.sink import Sink
from tailcause.model.launch import rank_of
from tailcause.model.notes import Label, Uses
from tailcause.model.rows import convert, table
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import CLOCK, LEDGER, SECOND, Call, Use
from tailcause.model.telemetry import Telemetry
from tailcause.model.verdicts import Fact
from tailcause.report import summary, terminal

STEPS = 300
EPISODE = np.where(np.arange(STEPS) // 50 == 3, 30.0, 0)


def on(ranks, ms, state=State.RUNNABLE):
    return Delay(state, lambda rank: ms * (rank in ranks))


def analyse(folder, *delays, ranks=8, per_node=2, change=lambda node: node, **options):
    job = GeneratedJob(ranks, STEPS, per_node, list(delays), **options)
    return diagnosis(save([change(node) for node in job.nodes()], folder))


def diagnose(*arguments, **options):
    return analyse(*arguments, **options).findings


def named(findings):
    return [(one.rank, one.cause, one.scope) for one in findings.stragglers]


def test_the_late_rank_has_its_cause_and_the_others_wait_for_it(tmp_path):
    found = analyse(tmp_path, on([5], EPISODE))
    findings = found.findings
    (straggler,) = findings.stragglers
    assert named(findings) == [(5, "cpu_contention", "rank")]
    assert (straggler.culprit.pid, straggler.host) == (generated.NEIGHBOUR, "node002")
    assert straggler.excess_ms == pytest.approx(1500, rel=0.06)
    tops = {one.job.rank: one.parts[0] for one in found.result.slowdowns}
    assert tops.pop(5).cause == "cpu_contention"
    waited = Fact("rank_wait", rank=5, host="node002")
    assert [(part.cause, part.facts) for part in tops.values()] == 7 * [("peer", (waited,))]
    assert "clock" in by_key(found.result.remarks)


def test_the_first_screen_is_of_the_late_rank_and_counts_its_delay_once(tmp_path):
    findings = analyse(tmp_path, on([5], EPISODE)).findings
    terminal.show(findings, shown := io.StringIO())
    lost_s = re.search(r"8 incidents, .*, ([\d.]+) s lost", shown.getvalue())[1]
    assert float(lost_s) == pytest.approx(1.5, rel=0.1)
    assert summary.worst_first(findings.incidents)[0].rank == 5


def test_the_late_rank_is_found_when_the_others_spin_while_they_wait(tmp_path):
    def spin(node):
        node["ledger"]["state"][node["ledger"]["state"] == State.NETWORK] = State.RUNNING
        return node

    findings = diagnose(tmp_path, on([5], EPISODE), change=spin)
    assert named(findings) == [(5, "cpu_contention", "rank")]
    assert {one.causes[0].cause for one in findings.incidents if one.rank != 5} == {"peer"}


@pytest.mark.parametrize("holds_wait", [False, True])
def test_marked_collective_is_believed_only_if_it_held_the_wait(tmp_path, holds_wait):
    """The mark that only queues is beside a GPU wait. The other is around a spin."""

    def mark(node):
        ledger = node["ledger"]
        is_wait = ledger["state"] == State.NETWORK
        waits = ledger[is_wait]
        ledger["state"][is_wait] = State.RUNNING if holds_wait else State.GPU
        ledger["state"][ledger["state"] == State.DISK] = State.GPU
        end_ns = waits["end_ns"] if holds_wait else waits["start_ns"] + 40_000
        marks = convert(waits, node["spans"].dtype, name=1, pid=waits["tid"], end_ns=end_ns)
        marks["size"] = np.nan
        return Telemetry.join([node, Telemetry({"spans": marks}, [Label("span", 1, "all_reduce")])])

    findings = diagnose(tmp_path, on([2], 12, State.TIMER), ranks=4, change=mark)
    assert named(findings) == [(2, "application", "rank")]


def test_a_job_with_no_fault_names_nobody(tmp_path):
    findings = diagnose(tmp_path)
    assert (findings.stragglers, findings.incidents, findings.spans) == ((), (), 8 * STEPS)


@pytest.mark.parametrize(
    ("state", "cause"), [(State.DISK, "io_pressure"), (State.RUNNABLE, "cpu_contention")]
)
def test_a_rank_that_is_always_slow_is_compared_with_the_others(tmp_path, state, cause):
    findings = diagnose(tmp_path, on([2], 12, state))
    assert (named(findings), findings.incidents) == ([(2, cause, "rank")], ())


def test_a_slow_node_is_told_from_a_slow_rank(tmp_path):
    assert sorted(named(diagnose(tmp_path, on([4, 5], EPISODE, State.DISK)))) == [
        (4, "io_pressure", "node"),
        (5, "io_pressure", "node"),
    ]


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_stage_that_is_slower_by_design_is_not_blamed(tmp_path, is_declared):
    def group(rank):
        return str(rank % 4) * is_declared

    result = analyse(tmp_path, on([3, 7], 25, State.RUNNING), group=group).result
    remarks = by_key(result.remarks)
    assert result.late_ranks == []
    assert (
        remarks["by_design"]["group"] == "3"
        if is_declared
        else sorted(remarks["stage"]["ranks"]) == [3, 7]
    )


@pytest.mark.parametrize("block", [1, 10])
def test_a_delay_that_moves_blames_nobody(tmp_path, block):
    turn = np.random.default_rng(1).permutation(np.arange(STEPS // block) % 8).repeat(block)
    result = analyse(tmp_path, Delay(State.RUNNING, lambda rank: (turn == rank) * 30.0)).result
    assert result.late_ranks == []
    assert by_key(result.remarks)["moving"]["ranks"] == 8


def test_nodes_that_start_late_lose_steps_or_are_missing_leave_the_rest_diagnosed(tmp_path):
    def damage(node):
        keep = {"node002": np.s_[37:], "node003": np.r_[:60, 64:STEPS], "node005": np.s_[:120]}
        spans = node["spans"][keep.get(node.origin.host, np.s_[:])]
        return Telemetry(node.tables | {"spans": spans}, node.notes)

    diagnose(tmp_path, on([2], EPISODE), per_node=1, change=damage)
    shutil.rmtree(tmp_path / "node006.rec")
    (tmp_path / "node005.rec/finished").unlink()
    (tmp_path / "node007.rec/tailcause.json").write_text("{")
    (tmp_path / "node007.rec/000000.clock.arrows").unlink()
    findings = tailcause.diagnose(tmp_path)
    assert named(findings) == [(2, "cpu_contention", "rank")]
    assert findings.stragglers[0].excess_ms == pytest.approx(1500, rel=0.06)
    notes = "\n".join(findings.unobserved)
    assert "no steps were recorded for ranks 6-7" in notes
    assert "was cut off, so its last seconds may be missing (on node005)" in notes
    assert "node007.rec is not a recording" in notes


@pytest.mark.parametrize(("absent", "expected"), [(3, [(3, "io_pressure", "rank")]), (None, [])])
def test_a_hung_job_names_the_rank_that_never_came(tmp_path, absent, expected):
    def hang(node):
        last, clock = node["spans"][-1:], node["clock"][-1:]
        edges = {"start_ns": last["end_ns"], "end_ns": last["end_ns"] + 20 * SECOND}
        is_absent = node.origin.host == f"node00{absent}"
        state, what = (State.DISK, 0) if is_absent else (State.ASLEEP, Call.FUTEX)
        more = {
            "open_spans": convert(last, last.dtype, **edges),
            "ledger": convert(last, LEDGER, **edges, dur_ns=20 * SECOND, state=state, what=what),
            "clock": table(CLOCK, 1, **{n: clock[n] + 20 * SECOND for n in CLOCK.names}),
        }
        return Telemetry.join([node, Telemetry(more)])

    found = analyse(tmp_path, ranks=4, per_node=1, change=hang)
    findings, remarks = found.findings, by_key(found.result.remarks)
    assert named(findings) == expected
    hung = {one.rank for one in findings.incidents if one.method == "hang"}
    assert hung == ({3} if absent else {0, 1, 2, 3})
    assert remarks["hung_on" if absent else "hung"]["ns"] == pytest.approx(20e9, abs=1e7)
    assert sum(one.causes[0].cause == "peer" for one in findings.incidents) == 3 * len(expected)


def test_a_long_checkpoint_and_a_barrier_at_the_end_are_no_hang(tmp_path):
    def finish(node):
        last, clock = node["spans"][-1:], node["clock"][-1:]
        edges = {"start_ns": last["end_ns"], "end_ns": last["end_ns"] + 20 * SECOND}
        state = State.DISK if node.origin.host == "node000" else State.ASLEEP
        more = {
            "spans": convert(last, last.dtype, name=1, **edges),
            "ledger": convert(last, LEDGER, **edges, dur_ns=20 * SECOND, state=state),
            "clock": table(CLOCK, 1, **{n: clock[n] + 20 * SECOND for n in CLOCK.names}),
        }
        return Telemetry.join([node, Telemetry(more, [Label("span", 1, "barrier")])])

    result = analyse(tmp_path, ranks=4, per_node=1, change=finish).result
    assert result.late_ranks == []
    assert not by_key(result.remarks).keys() & {"hung", "hung_on"}


def test_a_dask_cluster_gives_the_same_findings(tmp_path, rig):
    local = diagnose(tmp_path, on([5], EPISODE), on([2], 12, State.DISK))
    address, dask = f"tcp://127.0.0.1:{free_port()}", [sys.executable, "-m", "dask"]
    quiet = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    rig.start([*dask, "scheduler", "--host", address, *quiet], cpus=rig.allowed_cpus)
    for _ in range(2):
        worker = ["worker", address, "--host", "127.0.0.1", "--no-nanny", "--nthreads", "1"]
        rig.start([*dask, *worker, *quiet], cpus=rig.allowed_cpus)
    from distributed import Client

    with Client(address, timeout=60) as client:
        client.wait_for_workers(2, timeout=60)
        assert tailcause.diagnose(tmp_path, cluster=address) == local
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
    assert len(local.stragglers) == 2


def test_parquet_holds_every_node_and_the_findings(tmp_path):
    findings = diagnose(tmp_path / "job", on([5], EPISODE))
    command = ["export", tmp_path / "job", "--format", "parquet", "-o", tmp_path / "out"]
    assert cli(*command).returncode == 0
    spans, rows, late = (
        pq.read_table(tmp_path / f"out/{name}.parquet")
        for name in ("spans", "ledger", "stragglers")
    )
    assert (len(spans), len(spans["host"].unique())) == (findings.spans, 4)
    assert spans["start"][0].as_py().year == 2027
    assert set(rows["state"].to_pylist()) == {"disk", "running", "runnable", "network"}
    assert late.select(["rank", "culprit_comm"]).to_pylist() == [
        {"rank": 5, "culprit_comm": "neighbour"}
    ]
    assert "already exists" in cli(*command).stderr


def test_a_baseline_explains_a_run_that_is_slow_all_along(tmp_path):
    def record(name, *extra, host="node"):
        telemetry = Story().steps(300, WORK, *extra).telemetry()
        origin = replace(telemetry.origin, host=host)
        return save([Telemetry(telemetry.tables, [origin, *telemetry.notes[1:]])], tmp_path / name)

    good, slow = record("good", host="other"), record("slow", (State.RUNNABLE, 4, NEIGHBOUR))
    assert tailcause.diagnose(slow).incidents == ()
    (incident,) = json.loads(cli("diagnose", slow, "--baseline", good, "--json").stdout)[
        "incidents"
    ]
    assert (incident["method"], incident["causes"][0]["culprit"]["pid"]) == ("baseline", NEIGHBOUR)
    assert incident["causes"][0]["excess_ms"] == pytest.approx(1200, rel=0.03)
    same = diagnosis(good, baseline=slow).result
    assert (same.slowdowns, [fact.key for fact in same.remarks]) == ([], ["no_slower"])


@pytest.mark.parametrize(
    ("state", "kind", "expected"),
    [(State.RUNNABLE, Use.CPU, "cpu_contention"), (State.DISK, Use.DISK_SUBMIT, "io_pressure")],
)
def test_a_baseline_from_another_host_is_matched_by_names_and_not_by_ids(
    tmp_path, state, kind, expected
):
    def record(name, old, new, disk, extra_ms):
        """The old neighbour is as busy in both, and has the new one's pid in the baseline."""
        story = Story()
        story.task(old, "old"), story.task(new, "new")
        usage = [(kind, disk, JOB, 0, 4096, 1), (kind, disk, old, 0, 10**7, 9)]
        usage += [(kind, disk, new, 0, 4 * 10**6, 4)] * bool(extra_ms)
        waits = [(state, 6, old * (state == State.RUNNABLE)), (state, extra_ms, new)]
        return save(
            [story.steps(300, WORK, *waits[: 1 + bool(extra_ms)], usage=usage).telemetry()],
            tmp_path / name,
        )

    good, slow = record("good", 301, 302, 8, 0), record("slow", 302, 301, 16, 4)
    (incident,) = tailcause.diagnose(slow, baseline=good).incidents
    assert (incident.causes[0].cause, incident.causes[0].culprit.comm) == (expected, "new")
    assert incident.causes[0].excess_ms == pytest.approx(1200, rel=0.03)


@pytest.mark.parametrize(("idle_cpus", "is_crowded"), [(7, True), (0.1, False)])
def test_threads_crowded_onto_one_cpu_are_news_only_while_others_idle(
    tmp_path, idle_cpus, is_crowded
):
    story = Story()
    story.task(101, "worker", pid=100, is_target=True)
    for _ in range(100):
        story.steps(1, WORK, (State.RUNNABLE, 10, 101), signals={Signal.CPU_IDLE: idle_cpus})
        story.book(101, story.now_ns - 10**7, story.now_ns, State.RUNNING)
    remarks = diagnosis(save([story.telemetry()], tmp_path)).result.remarks
    assert [(x.key, x.values["threads"], x.values["cpus"]) for x in remarks] == [
        ("crowded", 2, [0])
    ] * is_crowded


@pytest.mark.parametrize(("notices", "cause"), [(9000, "network_contention"), (60, "unknown")])
def test_a_congested_rdma_port_explains_a_wait(notices, cause):
    def port(per_s):
        return {"signals": {(Signal.RDMA_CONGESTION, "mlx5_0/1"): per_s}}

    story = episode([WORK], [WORK, (State.ASLEEP, 30)], port(50), port(notices))
    assert story.incident().causes[0].cause == cause


def test_rdma_counters_are_scaled_and_a_full_one_is_not_read_as_calm(tmp_path):
    root = tmp_path / "ib"
    port, sink = root / "mlx5_0/ports/1", Sink()
    (port / "counters").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    (port / "counters/port_xmit_wait").write_text(f"{2**32 - 1}\n")
    shutil.copytree(port, root / "mlx5_1/ports/1")  # another tenant's
    (tmp_path / "ib_verbs/uverbs3").mkdir(parents=True)
    (tmp_path / "ib_verbs/uverbs3/ibdev").write_text("mlx5_0\n")
    doorbell = tmp_path / "dev/infiniband/uverbs3"
    doorbell.parent.mkdir(parents=True)
    doorbell.write_bytes(bytes(4096))
    with open(doorbell, "rb") as file:
        _held = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    source = Rdma(sink, Targets([os.getpid()]), root)
    for second, words in enumerate((100, 350)):
        for counters in root.glob("*/ports/1/counters"):
            (counters / "port_xmit_data").write_text(f"{words}\n")
        source.poll(second * SECOND)
    seen = sink.take()
    assert seen.series(Signal.RDMA_TX)["mlx5_0/1"]["value"].tolist() == [1000]
    assert seen.series(Signal.RDMA_TX).keys() == {"mlx5_0/1"}
    assert seen.all(Uses) == [Uses(os.getpid(), "rdma", ["mlx5_0/1"])]
    assert not seen.series(Signal.RDMA_WAIT)
    assert "is full" in seen.unobserved["RDMA"]


def test_torchrun_outranks_slurm_and_a_batch_script_is_no_rank():
    slurm = {"SLURM_PROCID": "1", "SLURM_JOB_ID": "7", "SLURM_NTASKS": "2"}
    step = slurm | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}
    assert rank_of(1, slurm) is None
    assert (rank_of(1, step).rank, rank_of(1, step).job) == (1, "7.0")
    assert rank_of(1, step | {"RANK": "11", "WORLD_SIZE": "16"}).rank == 11
