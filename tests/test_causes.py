"""Each rule on made-up telemetry, with the case that must not trigger it beside it."""

import pytest
from made_up import JOB, NEIGHBOUR, WORK, WORKER, Story, episode

from tailcause.diagnosis import pipeline
from tailcause.model.notes import GpuFault, Loss
from tailcause.model.signals import Signal
from tailcause.model.tables import HIDDEN_ID, SECOND, State, Use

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


def test_steal_is_confident_only_when_proc_stat_agrees():
    def cause(counted):
        extras = [{"signals": {Signal.PROC_STEAL: share}} for share in (0, counted)]
        return episode([WORK], [WORK, (State.STOLEN, 20)], *extras).incident().causes[0]

    assert cause(0.66).cause == cause(0).cause == "cpu_steal"
    assert cause(0.66).confidence >= 0.9 > cause(0).confidence


@pytest.mark.parametrize(("steal", "cause"), [(0.6, "cpu_steal"), (0, "application")])
def test_a_late_timer_is_steal_only_if_the_cpu_was_stolen(steal, cause):
    extras = [{"signals": {Signal.STEAL: share}} for share in (0, steal)]
    assert top(episode([WORK, (State.TIMER, 2)], [WORK, (State.TIMER, 20)], *extras)) == (
        cause,
        None,
    )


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


def test_packet_processing_is_the_senders_doing():
    flood = {"usage": [(Use.LINK_RX, LINK, NEIGHBOUR, 0, 10**6, 5000)]}
    assert top(episode([WORK], [WORK, (State.SOFTIRQ_NET, 20)], {}, flood)) == (
        "network_contention",
        NEIGHBOUR,
    )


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


def test_a_network_file_system_is_named_and_the_busy_disk_is_not():
    story = Story()
    story.sink.label("mount", 44, "/lustre", "lustre")
    flood = {"usage": [(Use.DISK_SUBMIT, DISK, NEIGHBOUR, 0, 10**7, 10)]}
    cause = episode([WORK], [WORK, (State.DISK, 30, 0, 44)], {}, flood, story).incident().causes[0]
    assert (cause.cause, cause.culprit) == ("io_pressure", None)
    assert "/lustre" in cause.evidence[0]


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
    story.sink.note(Loss(5 * SECOND, 6 * SECOND, "ledger rows", 212))
    findings = pipeline.diagnose(story.telemetry())
    assert findings.incidents[0].causes[0].confidence < 0.9
    assert "lost events: 212 ledger rows" in findings.unobserved


def test_each_span_name_has_its_own_baseline():
    story = Story().steps(300, WORK, name="train").steps(100, (State.RUNNING, 80), name="eval")
    assert pipeline.diagnose(story.telemetry()).incidents == ()


@pytest.mark.parametrize(("pace_ns", "causes"), [(200, ["application"]), (340, [])])
def test_a_slower_core_is_not_blamed_on_the_job(pace_ns, causes):
    findings = pipeline.diagnose(
        episode([(State.RUNNING, 10, 200)], [(State.RUNNING, 19, pace_ns)]).telemetry()
    )
    assert [incident.causes[0].cause for incident in findings.incidents] == causes
    assert any(text.startswith("CPU speed") for text in findings.unobserved) == (not causes)


def test_a_long_spell_on_a_slower_core_is_an_incident():
    story = Story().steps(600, (State.RUNNING, 10, 200)).steps(400, (State.RUNNING, 19, 340))
    cause = story.incident().causes[0]
    assert cause.cause == "unknown"
    assert "hyperthread" in cause.evidence[0]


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
    incidents = pipeline.diagnose(story.steps(200, WORK).telemetry()).incidents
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
    assert pipeline.diagnose(seen).incidents[0].causes[0].cause == cause


def test_correlation_finds_a_quota_between_two_reads_of_its_counter():
    story = episode([WORK], [WORK, (State.THROTTLED, 20)])
    assert story.incident("correlation").causes[0].cause == "cpu_throttling"
