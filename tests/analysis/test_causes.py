"""Each rule on made-up telemetry, with the case that must not trigger it beside it."""

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, WORK, WORKER, Story, diagnosed, episode, facts

from tailcause import pipeline
from tailcause.model.notes import GpuFault, Loss, Uses
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import HIDDEN_ID, SECOND, Use
from tailcause.model.verdicts import Basis, Fact

LINK, DISK = 7, 8


def top(story):
    cause = story.incident().causes[0]
    return cause.cause, cause.culprit and cause.culprit.pid


def test_the_parts_add_up_to_the_latency_lost():
    slow = [WORK, (State.RUNNABLE, 20, NEIGHBOUR), (State.THROTTLED, 10), (State.TIMER, 1)]
    incident = episode([WORK, (State.TIMER, 4)], slow).incident()
    assert [cause.cause for cause in incident.causes[:2]] == ["cpu_contention", "cpu_throttling"]
    assert incident.excess_ms == pytest.approx(60 * 27, rel=0.02)
    assert sum(cause.excess_ms for cause in incident.causes) == pytest.approx(
        incident.excess_ms, abs=0.5
    )
    assert "io_pressure" in incident.ruled_out


def test_steal_is_confirmed_only_when_proc_stat_agrees():
    def part(*counted):
        return episode([WORK], [WORK, (State.STOLEN, 20)], {}, {"usage": counted}).first_part()

    agreed, alone = part((Use.PROC_STEAL, 0, 0, 0, 6_600_000, 1)), part()
    assert agreed.cause == alone.cause == "cpu_steal"
    assert (agreed.kind.basis, alone.kind.basis) == (Basis.CONFIRMED, Basis.INFERRED)
    assert agreed.confidence >= 0.9 > alone.confidence


@pytest.mark.parametrize(("stolen_cpu", "cause"), [(0, "cpu_steal"), (1, "application")])
def test_a_late_timer_is_steal_only_if_the_jobs_own_cpu_was_stolen(stolen_cpu, cause):
    stolen = {
        "usage": [(Use.STEAL, stolen_cpu, 0, 0, 6_000_000, 1)],
        "signals": {Signal.STEAL: 0.6},
    }
    story = episode([WORK, (State.TIMER, 2)], [WORK, (State.TIMER, 20)], {}, stolen)
    assert top(story) == (cause, None)


def test_a_culprit_outside_our_pid_namespace_has_a_name_but_no_pid():
    story = Story()
    story.task(HIDDEN_ID | 5, "outsider")
    culprit = (
        episode([WORK], [WORK, (State.RUNNABLE, 20, HIDDEN_ID | 5)], story=story)
        .incident()
        .causes[0]
        .culprit
    )
    assert (culprit.pid, culprit.comm) == (None, "outsider")


def waiting_for_network(*slow_usage, speed=""):
    story = Story()
    story.sink.label("link", LINK, "eth0", speed)
    own = (Use.LINK_TX, LINK, JOB, 0, 20_000, 14)
    waits = [[WORK, (State.NETWORK, ms)] for ms in (1, 30)]
    return episode(*waits, {"usage": [own]}, {"usage": [own, *slow_usage]}, story)


FLOOD = (Use.LINK_TX, LINK, NEIGHBOUR, 0, 500_000, 300)
INCOMING = (Use.LINK_RX, LINK, 0, 0, 1_200_000, 800)


@pytest.mark.parametrize(
    ("usage", "speed", "expected"),
    [
        (
            [FLOOD, (Use.LINK_QUEUE, LINK, 0, 0, 300 * 10**6, 300)],
            "",
            ("network_contention", NEIGHBOUR),
        ),
        ([FLOOD, (Use.LINK_QUEUE, LINK, 0, 0, 300 * 1500, 300)], "", ("peer", None)),
        (
            [
                (Use.LINK_TX, 9, NEIGHBOUR, 0, 500_000, 300),
                (Use.LINK_QUEUE, 9, 0, 0, 300 * 10**6, 300),
            ],
            "",
            ("peer", None),
        ),
        ([(Use.RETRANSMIT, 0, JOB, 0, 1, 1)], "", ("network_contention", None)),
        ([(Use.RETRANSMIT, 0, NEIGHBOUR, 0, 1, 1)], "", ("peer", None)),
        ([INCOMING], "1000", ("network_contention", None)),
        ([INCOMING], "100000", ("peer", None)),
        ([INCOMING], "", ("unknown", None)),
    ],
)
def test_network_waits(usage, speed, expected):
    assert top(waiting_for_network(*usage, speed=speed)) == expected


def test_a_peer_is_not_blamed_when_the_path_was_not_seen():
    story = waiting_for_network()
    story.sink.unobserved("network queues", "refused")
    assert top(story) == ("unknown", None)


@pytest.mark.parametrize(
    ("cpu", "expected"), [(0, ("network_contention", NEIGHBOUR)), (1, ("unknown", None))]
)
def test_packet_processing_is_the_doing_of_a_sender_whose_packets_came_to_that_cpu(cpu, expected):
    flood, story = {"usage": [(Use.LINK_RX, LINK, NEIGHBOUR, 0, 10**6, 5000)]}, Story()
    story.on_cpu = cpu
    assert top(episode([WORK], [WORK, (State.SOFTIRQ_NET, 20)], {}, flood, story)) == expected


def test_a_flood_on_a_link_that_was_already_busy_names_the_newcomer():
    story, steady = Story(), (Use.LINK_TX, LINK, 300, 0, 400_000, 270)
    story.task(300, "replicator")
    own, queue = (Use.LINK_TX, LINK, JOB, 0, 20_000, 14), (Use.LINK_QUEUE, LINK, 0, 0)
    normal = {"usage": [own, steady, (*queue, 300 * 20_000, 300)]}
    slow = {"usage": [own, steady, FLOOD, (*queue, 300 * 10**6, 300)]}
    waits = [[WORK, (State.NETWORK, ms)] for ms in (1, 30)]
    assert top(episode(*waits, normal, slow, story)) == ("network_contention", NEIGHBOUR)


@pytest.mark.parametrize(
    ("heavy", "expected"),
    [
        ((Use.DISK_SUBMIT, DISK, NEIGHBOUR, 0, 10**7, 10), ("io_pressure", NEIGHBOUR)),
        ((Use.DISK_SUBMIT, DISK + 1, NEIGHBOUR, 0, 10**7, 10), ("io_pressure", None)),
        ((Use.DISK_SUBMIT, DISK, JOB, 0, 10**7, 10), ("application", None)),
    ],
)
def test_disk_waits(heavy, expected):
    own = (Use.DISK_SUBMIT, DISK, JOB, 0, 4096, 1)
    waits = [[WORK, (State.DISK, ms)] for ms in (1, 30)]
    assert top(episode(*waits, {"usage": [own]}, {"usage": [own, heavy]})) == expected


@pytest.mark.parametrize(
    ("below", "culprit"), [("sdb", NEIGHBOUR), ("sdb sdc", NEIGHBOUR), ("sdc", None)]
)
def test_a_neighbour_on_another_volume_counts_only_if_they_share_a_disk(below, culprit):
    story, volume, theirs, path = Story(), 1, 2, 3
    story.sink.label("disk", volume, "dm-0", "nvme0n1 sdb")
    story.sink.label("disk", theirs, "dm-1", below)
    story.sink.label("disk", path, "nvme0n1")
    own = [(Use.DISK_SUBMIT, volume, JOB, 0, 4096, 1), (Use.DISK_DONE, path, 0, 0, 10**6, 1)]
    flood = [*own, (Use.DISK_SUBMIT, theirs, NEIGHBOUR, 0, 10**7, 10)]
    waits = [[WORK, (State.DISK, ms)] for ms in (1, 30)]
    cause = episode(*waits, {"usage": own}, {"usage": flood}, story).first_part()
    assert facts(cause)["disk_latency"]["disks"] == ["nvme0n1"]
    assert (cause.cause, cause.culprit and cause.culprit.pid) == ("io_pressure", culprit)


def test_a_network_file_system_is_named_and_the_busy_disk_is_not():
    story = Story()
    story.sink.label("mount", 44, "/lustre", "lustre")
    flood = {"usage": [(Use.DISK_SUBMIT, DISK, NEIGHBOUR, 0, 10**7, 10)]}
    cause = episode([WORK], [WORK, (State.DISK, 30, 0, 44)], {}, flood, story).first_part()
    assert (cause.cause, cause.culprit) == ("io_pressure", None)
    assert facts(cause)["mount_wait"]["mount"].text == "/lustre"


def test_a_wait_goes_on_in_the_other_threads_ledger():
    story = Story()
    story.task(WORKER, "worker", is_target=True)
    extras = {"other": (WORKER, State.TIMER)}, {"other": (WORKER, State.RUNNABLE, NEIGHBOUR)}
    assert top(episode([WORK], [WORK, (State.THREAD, 30, WORKER)], *extras, story)) == (
        "cpu_contention",
        NEIGHBOUR,
    )


def test_time_that_was_not_seen_is_unknown_and_rules_nothing_out():
    incident = episode([WORK], [WORK, (State.ASLEEP, 30)], story=Story("procfs")).incident()
    assert incident.causes[0].cause == "unknown"
    assert incident.ruled_out == ()


def test_lost_events_lower_confidence_and_are_reported():
    story = episode([WORK], [WORK, (State.RUNNABLE, 20, NEIGHBOUR)])
    story.sink.note(Loss(5 * SECOND, 6 * SECOND, "thread wait records", 212))
    result = pipeline.explain([story.telemetry()]).result
    assert result.slowdowns[0].parts[0].confidence < 0.9
    assert result.slowdowns[0].ruled_out == ()
    assert result.unobserved == [
        (Fact("lost_events", what="thread wait records", count=212), "node")
    ]


def test_each_span_name_has_its_own_baseline():
    story = Story().steps(300, WORK, name="train").steps(100, (State.RUNNING, 80), name="eval")
    assert diagnosed(story.telemetry()).incidents == ()


@pytest.mark.parametrize(("pace_ns", "causes"), [(200, ["application"]), (340, [])])
def test_a_slower_core_is_not_blamed_on_the_job(pace_ns, causes):
    story = episode([(State.RUNNING, 10, 200)], [(State.RUNNING, 19, pace_ns)])
    result = pipeline.explain([story.telemetry()]).result
    assert [found.parts[0].cause for found in result.slowdowns] == causes
    assert [fact.key for fact, _ in result.unobserved] == ["cpu_speed"] * (not causes)


def test_a_long_spell_on_a_slower_core_is_an_incident():
    story = Story().steps(600, (State.RUNNING, 10, 200)).steps(400, (State.RUNNING, 19, 340))
    part = story.first_part()
    assert (part.cause, part.facts[0].key) == ("unknown", "slow_core")


def test_correlation_ranks_the_metric_that_moved_with_latency():
    extras = [
        {"signals": {Signal.RUNQ_DELAY: delay, Signal.NET_RX_RATE: 5000}} for delay in (0.01, 0.7)
    ]
    incident = episode([WORK], [WORK, (State.RUNNABLE, 20)], *extras).incident("correlation")
    assert incident.method == "correlation"
    assert [(cause.cause, cause.excess_ms) for cause in incident.causes] == [
        ("cpu_contention", None)
    ]


def on_gpu(normal, slow, faulty=None):
    """Levels are (clock, reasons) of the job's GPU 0. GPU 1 is someone else's and overheats."""
    story = Story()

    def extras(levels, other_levels):
        signals = {}
        for uuid, (clock, reasons) in (("GPU-0", levels), ("GPU-1", other_levels)):
            values = {Signal.GPU_SM_CLOCK: clock, Signal.GPU_REASONS: reasons, Signal.GPU_UTIL: 90}
            signals |= {(signal, uuid): value for signal, value in values.items()}
        return {"signals": signals, "usage": [(Use.GPU_MEMORY, 0, JOB, 0, 10**9, 1)]}

    for number in (0, 1):
        story.sink.label("gpu", number, f"GPU-{number}")
    if faulty is not None:
        story.sink.note(GpuFault(int(5.5 * SECOND), faulty, 79))
    waits = [[(State.RUNNING, 1), (State.GPU, ms)] for ms in (9, 19)]
    return episode(*waits, extras(normal, (1800, 0)), extras(slow, (600, 0x40)), story)


@pytest.mark.parametrize(
    ("normal", "slow", "cause"),
    [
        ((1800, 0), (900, 0x20), "gpu_throttling"),
        ((1800, 0), (900, 0x4), "gpu_throttling"),
        ((1700, 0x4), (1690, 0x4), "application"),
        ((1800, 0), (1800, 0x4), "application"),
        ((1800, 0), (1800, 0), "application"),
    ],
)
def test_throttling_needs_a_clock_drop_with_a_reason_on_the_jobs_gpu(normal, slow, cause):
    found = on_gpu(normal, slow).incident().causes[0]
    assert found.cause == cause
    assert found.gpu_uuid == ("GPU-0" if cause == "gpu_throttling" else None)


@pytest.mark.parametrize(("faulty", "cause"), [(0, "gpu_fault"), (1, "application")])
def test_an_xid_counts_only_on_the_jobs_gpu(faulty, cause):
    assert top(on_gpu((1800, 0), (1800, 0), faulty)) == (cause, None)


def test_a_gpu_wait_with_no_sensors_is_unknown():
    assert top(episode([(State.GPU, 10)], [(State.GPU, 30)])) == ("unknown", None)


def test_one_trouble_that_follows_another_at_once_is_an_incident_of_its_own():
    story = Story().steps(400, WORK)
    story.steps(60, WORK, (State.RUNNABLE, 20, NEIGHBOUR)).steps(30, WORK, (State.THROTTLED, 20))
    incidents = diagnosed(story.steps(200, WORK).telemetry()).incidents
    assert [(i.causes[0].cause, i.slow_spans) for i in incidents] == [
        ("cpu_contention", 60),
        ("cpu_throttling", 30),
    ]


def test_paging_takes_its_cpu_time_along_but_not_far_more_work():
    def causes(extra_ms):
        slow = ((State.RUNNING, 10 + extra_ms), (State.MEMORY, 6))
        short = {"signals": {(Signal.MEMORY_LIMIT_HITS, "/job"): 5000}}
        return [c.cause for c in episode([WORK], slow, None, short).incident().causes]

    assert causes(9)[0] == "memory_pressure"
    assert causes(40)[:2] == ["application", "memory_pressure"]


@pytest.mark.parametrize(("helper", "cause"), [(State.DISK, "io_pressure"), (State.TIMER, "peer")])
def test_an_event_loop_that_awaits_its_helper_blames_no_peer(helper, cause):
    story, traffic = Story(), {"usage": [(Use.LINK_TX, LINK, JOB, 0, 1000, 1)]}
    story.task(WORKER, "job", pid=JOB, is_target=True)
    normal, slow = ([WORK, (State.NETWORK, ms, NEIGHBOUR)] for ms in (2, 40))
    seen = episode(normal, slow, traffic, traffic | {"other": (WORKER, helper)}, story).telemetry()
    seen.tables["spans"] = seen["spans"].repeat(2)  # two requests at a time on one thread
    assert diagnosed(seen).incidents[0].causes[0].cause == cause


def test_correlation_finds_a_quota_between_two_reads_of_its_counter():
    story = episode([WORK], [WORK, (State.THROTTLED, 20)])
    assert story.incident("correlation").causes[0].cause == "cpu_throttling"


@pytest.mark.parametrize(
    ("source", "missing", "ruled_out"),
    [
        ("ebpf", "", {"cpu_throttling", "cpu_steal", "network_contention", "memory_pressure"}),
        ("ebpf", "memory reclaim", {"cpu_throttling", "cpu_steal", "network_contention"}),
        ("ebpf", "network queues", {"cpu_throttling", "cpu_steal", "memory_pressure"}),
        ("procfs", "", set()),
    ],
)
def test_only_what_was_observed_is_ruled_out(source, missing, ruled_out):
    story = episode([WORK], [(State.RUNNING, 40)], story=Story(source))
    story.sink.unobserved(missing, "refused")
    assert set(story.incident().ruled_out) == ruled_out | {"cpu_contention", "io_pressure"} | (
        {"paused"} if source == "ebpf" else set()
    )


@pytest.mark.parametrize("is_sampled_meanwhile", [True, False])
def test_a_gpu_cause_is_ruled_out_only_if_its_sensor_was_read_at_that_time(is_sampled_meanwhile):
    story, listed = Story(), {"usage": [(Use.GPU_MEMORY, 0, JOB, 0, 10**9, 1)]}
    story.sink.label("gpu", 0, "GPU-0")
    sampled = listed | {"signals": {(Signal.GPU_SM_CLOCK, "GPU-0"): 1800}}
    story.steps(400, WORK, (State.GPU, 5), **sampled).steps(300, WORK, (State.GPU, 5), **listed)
    story.steps(
        60, (State.RUNNING, 40), (State.GPU, 5), **sampled if is_sampled_meanwhile else listed
    )
    on_gpu = {name for name in story.incident().ruled_out if name.startswith(("gpu", "pcie"))}
    assert on_gpu == ({"gpu_throttling"} if is_sampled_meanwhile else set())


@pytest.mark.parametrize(
    ("cgroup", "cause"), [("/job", "memory_pressure"), ("/other", "application")]
)
def test_more_reads_are_paging_only_if_the_jobs_own_cgroup_refaulted(cgroup, cause):
    story = Story("procfs")
    story.sink.note(Uses(JOB, "cgroup", ["/", "/job"]))
    usual = {"usage": [(Use.DISK_SUBMIT, DISK, JOB, 0, 4096, 1)]}
    slow = {
        "usage": [(Use.DISK_SUBMIT, DISK, JOB, 0, 10**6, 9)],
        "signals": {(Signal.REFAULTS, cgroup): 1e8},
    }
    assert top(episode([WORK], [WORK, (State.DISK, 20)], usual, slow, story)) == (cause, None)


@pytest.mark.parametrize(
    ("holder", "expected"),
    [(WORKER, ("unknown", None)), (NEIGHBOUR, ("cpu_contention", NEIGHBOUR))],
)
def test_without_probes_a_busy_process_of_the_job_is_no_contention(holder, expected):
    story, busy = Story("procfs"), {"usage": [(Use.CPU, 0, holder, 0, 6_600_000, 1)]}
    story.task(WORKER, "loader", parent_pid=JOB, is_target=True)
    assert top(episode([WORK], [WORK, (State.RUNNABLE, 20)], {}, busy, story)) == expected


@pytest.mark.parametrize(("parent", "cause"), [(JOB, "cpu_contention"), (1, "unknown")])
def test_without_probes_a_sleep_is_only_put_down_to_the_jobs_own_helpers(parent, cause):
    story = Story("procfs")
    story.task(WORKER, "other", parent_pid=parent, is_target=True)
    usual = {"other": (WORKER, State.ASLEEP)}
    starved = {"other": (WORKER, State.RUNNABLE), "usage": [(Use.CPU, 0, NEIGHBOUR, 0, 10**7, 1)]}
    assert top(episode([WORK], [WORK, (State.ASLEEP, 30)], usual, starved, story))[0] == cause


def test_without_probes_a_quota_stops_every_span_in_flight():
    story = Story("procfs")
    story.sink.note(Uses(JOB, "cgroup", ["/", "/job"]))
    free, busy = (
        {"signals": {(Signal.THROTTLED, "/job"): 0}},
        [(Use.CPU, 0, NEIGHBOUR, 0, 10**7, 1)],
    )
    stopped = {"signals": {(Signal.THROTTLED, "/job"): 0.75}, "usage": busy}
    seen = episode([WORK], [WORK, (State.RUNNABLE, 30)], free, stopped, story).telemetry()
    seen["spans"]["start_ns"][3:] = seen["spans"]["start_ns"][:-3].copy()  # four at a time
    (incident,) = diagnosed(seen).incidents
    assert [one.cause for one in incident.causes if one.excess_ms > 100] == ["cpu_throttling"]


def test_scraped_means_get_what_befell_the_job_and_not_the_host():
    busy_host = {"signals": {Signal.RUNQ_DELAY: 5}}
    seen = episode(
        [WORK], [WORK, (State.DISK, 20)], {"signals": {Signal.RUNQ_DELAY: 0}}, busy_host
    ).telemetry()
    seen["spans"]["count"], seen["spans"]["tid"] = 1, 0  # as scraped from a server
    (incident,) = diagnosed(seen).incidents
    assert [(c.cause, c.confidence) for c in incident.causes if c.excess_ms > 10] == [
        ("io_pressure", 0.5)
    ]
    assert [c.cause for c in diagnosed(seen, "correlation").incidents[0].causes] == [
        "cpu_contention"
    ]


def test_two_hogs_with_a_calm_between_them_are_each_named():
    story = Story().steps(400, WORK)
    story.task(300, "second")
    story.steps(40, WORK, (State.RUNNABLE, 20, NEIGHBOUR)).steps(60, WORK)
    story.steps(30, WORK, (State.RUNNABLE, 20, 300)).steps(200, WORK)
    assert [i.causes[0].culprit.pid for i in diagnosed(story.telemetry()).incidents] == [
        NEIGHBOUR,
        300,
    ]


def test_a_flooder_is_named_on_the_disk_that_the_job_only_waits_for():
    story, flood = Story(), {"usage": [(Use.DISK_SUBMIT, DISK, NEIGHBOUR, 0, 10**7, 10)]}
    story.sink.label("disk", DISK, "sda")
    assert top(episode([WORK], [WORK, (State.DISK, 30, 0, DISK)], {}, flood, story)) == (
        "io_pressure",
        NEIGHBOUR,
    )


def test_nothing_is_ruled_out_from_queue_times_alone():
    seen = Story().steps(300, WORK).telemetry()
    seen["spans"]["queue_ns"] = np.linspace(0.1, 9, 300) * SECOND
    seen["spans"]["start_ns"] -= seen["spans"]["queue_ns"] // 2
    seen["spans"]["end_ns"] += seen["spans"]["queue_ns"] // 2
    seen["spans"]["pid"] = seen["spans"]["tid"] = 999
    (incident,) = diagnosed(seen).incidents
    assert (incident.method, incident.ruled_out) == ("queue_times", ())


def test_nothing_is_ruled_out_while_the_job_may_be_spinning_in_a_collective():
    story, listed = Story(), {"usage": [(Use.GPU_MEMORY, 0, JOB, 0, 10**9, 1)]}
    story.sink.label("gpu", 0, "GPU-0")
    incident = episode([WORK], [(State.RUNNING, 40)], listed, listed, story).incident()
    assert (incident.causes[0].cause, incident.ruled_out) == ("unknown", ())
