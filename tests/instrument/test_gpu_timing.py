"""The GPU's timeline, from events to verdicts, on a device and a host that run in made-up time."""

import os
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, Story, diagnosed

from tailcause.collect.spans.ring_reader import RingReader
from tailcause.instrument import ring
from tailcause.instrument.frameworks import marks
from tailcause.instrument.frameworks.training import device
from tailcause.instrument.ring import BACKWARD, COPY, DATA, FORWARD, OPTIMIZER, OTHER, Ring, holder
from tailcause.model.coverage import Topic
from tailcause.model.findings import Site
from tailcause.model.rows import lengths_ns
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, Phase, SpanSource, Use
from tailcause.report import summary


class Event:
    def __init__(self, job):
        self.job = job
        job.events += 1

    def record(self, stream):
        self.at_ns = max(self.job.free_ns, self.job.story.now_ns)

    def query(self):
        if self.job.has_failed:
            raise RuntimeError("device-side assert")
        return self.job.story.now_ns >= self.at_ns

    def elapsed_time(self, other):
        assert self.query() and other.query()
        return float(np.float32((other.at_ns - self.at_ns) * self.job.clock_rate / MS))


class Job:
    """Its phases take `launch_ms` to queue, and 10, 20 and 2 ms on the device."""

    def __init__(self, monkeypatch):
        self.story, self.free_ns, self.events, self.work = Story("procfs", True), 0, 0, []
        self.clock_rate, self.has_failed, self.is_capturing, self.done = 1, False, False, 0
        monkeypatch.setattr(device, "monotonic_ns", lambda: self.story.now_ns)
        monkeypatch.setattr(marks, "monotonic_ns", lambda: self.story.now_ns)
        monkeypatch.setattr(marks._thread, "ids", (0, JOB))
        monkeypatch.setattr(holder, "ring", ring := Ring())
        ring.header[1] = 1 << 62  # the lease
        self.reader = RingReader(os.dup(ring.fd), os.getpid(), self.story.sink, 0)
        self.reader.pid, self.reader._read_rank = JOB, lambda: None
        self.timeline = device.Timeline(lambda: Event(self), int, lambda: self.is_capturing)
        self.timeline.mark(OTHER, ("", 0, None))

    def host(self, ms, state=State.RUNNING, who=0):
        start_ns = self.story.now_ns
        self.story.now_ns += int(ms * MS)
        self.story.book(JOB, start_ns, self.story.now_ns, state, who)

    def launch(self, phase, launch_ms, device_ms):
        """As 10 kernels."""
        for _ in range(10):
            self.host(launch_ms / 10)
            start_ns = max(self.free_ns, self.story.now_ns)
            self.free_ns = start_ns + int(device_ms * MS / 10)
            self.work.append((start_ns, self.free_ns))
        if phase:
            self.timeline.mark(phase)

    def synchronize(self):
        self.host(max(self.free_ns - self.story.now_ns, 0) / MS)

    def steps(
        self, count, sync_every=1, load_ms=0.1, launch_ms=(1, 1), slower=1, other=None, copy_ms=0
    ):
        for _ in range(count):
            start_ns = self.story.now_ns
            if other:
                self.host(*other)
            self.timeline.mark(OTHER)
            self.host(load_ms)
            self.story.sink.add_row(
                "activities", self.story.now_ns - int(load_ms * MS), self.story.now_ns,
                4, 0, JOB, JOB, 0,
            )  # fmt: skip
            self.timeline.mark(DATA)
            if copy_ms:
                self.host(copy_ms)
                self.timeline.mark(COPY)
            self.launch(FORWARD, launch_ms[0], 10)
            self.launch(BACKWARD, launch_ms[1], 20 * slower)
            self.launch(None, 0.1, 2)
            self.timeline.mark(OPTIMIZER, ("train_step", start_ns, None))
            self.done += 1
            if self.done % sync_every == 0:
                self.synchronize()
        return self

    def telemetry(self, has_nvml=True):
        self.synchronize()
        self.timeline.flush()
        sink, end_ns = self.story.sink, self.story.now_ns
        self.reader.poll(end_ns)
        if has_nvml:
            sink.label("gpu", 0, "GPU-a")
            sink.add_usage(0, end_ns, Use.GPU_MEMORY, 0, JOB, 1, 1)
            edges_ns = np.ravel(self.work)
            busy_ns = np.cumsum(np.diff(edges_ns, prepend=0) * (np.arange(len(edges_ns)) % 2))
            for t_ns in range(SECOND, end_ns, 100 * MS):
                then_ns, now_ns = np.interp([t_ns - SECOND // 2, t_ns], edges_ns, busy_ns)
                sink.gauge(Signal.GPU_UTIL, t_ns, round((now_ns - then_ns) / 5 / MS), "GPU-a")
                sink.gauge(Signal.GPU_SM_CLOCK, t_ns, 1800, "GPU-a")
        return self.story.telemetry()

    def findings(self, **options):
        return diagnosed(self.telemetry(**options))


@pytest.fixture
def job(monkeypatch):
    made = Job(monkeypatch)
    yield made
    made.reader.close()


def phases(profile):
    return {one.phase: one for one in profile.phases}


def test_the_job_and_the_recording_number_the_phases_alike():
    assert {one.name: getattr(ring, one.name) for one in Phase} == Phase.__members__


@pytest.mark.parametrize("sync_every", [1, 50, 1000])
def test_a_step_is_as_long_as_on_the_device(job, sync_every):
    found = job.steps(300, sync_every).findings()
    (profile,) = found.profiles
    assert (profile.count, found.incidents) == (300, ())
    assert profile.p50_ms == pytest.approx(32, abs=0.3)
    assert profile.typical[0].part == "gpu"
    each_ms = [phases(profile)[name].ms for name in ("forward", "backward", "optimizer")]
    assert each_ms == pytest.approx([10, 20, 2], abs=0.2)


def test_events_are_used_again(job):
    events = job.steps(100, 50).events
    assert job.steps(300, 50).events == events


@pytest.mark.parametrize("rate", [1 - 1e-4, 1 + 1e-4])
def test_a_drifting_clock_moves_no_time_between_host_and_device(job, rate):
    job.clock_rate = rate
    seen = job.steps(300, load_ms=1000).telemetry()
    assert abs(seen["spans"]["end_ns"][-1] - job.free_ns) < 0.1 * MS


def test_a_device_that_was_busy_from_the_start_shows_no_stall_at_its_first_pause(monkeypatch):
    job = Job(monkeypatch)
    job.free_ns = job.story.now_ns + SECOND
    job.timeline = device.Timeline(lambda: Event(job), int, bool)
    job.timeline.mark(OTHER, ("", 0, None))
    steps_ns = lengths_ns(job.steps(200, 100).telemetry()["spans"])
    assert steps_ns[1:].max() < 33 * MS


def test_a_host_stall_that_the_queue_hides_is_no_incident(job):
    job.steps(120, 50).steps(1, 50, other=(400, State.RUNNABLE, NEIGHBOUR)).steps(100, 50)
    assert job.findings().incidents == ()


def test_a_host_stall_costs_only_what_the_device_waited(job):
    job.steps(110, 50).steps(1, 50, load_ms=800).steps(100, 50)
    waited_ms = max(after[0] - before[1] for before, after in pairwise(job.work)) / MS
    (incident,) = job.findings().incidents
    assert incident.causes[0].cause == "input_pipeline"
    assert 400 < waited_ms < 600
    assert incident.excess_ms == pytest.approx(waited_ms, rel=0.02)


def test_launching_beside_a_busy_device_is_not_blamed_with_the_loader(job):
    slow_launches = {"sync_every": 10, "launch_ms": (9, 5)}
    job.steps(200, **slow_launches).steps(40, load_ms=40, **slow_launches)
    (incident,) = job.steps(100, **slow_launches).findings().incidents
    assert incident.causes[0].cause == "input_pipeline"
    assert incident.causes[0].excess_ms > 0.95 * incident.excess_ms


@pytest.mark.parametrize("sync_every", [1, 50])
def test_longer_kernels_are_named_by_their_phase_without_probes(job, sync_every):
    job.steps(200, sync_every).steps(50, sync_every, slower=2).steps(100, sync_every)
    (incident,) = job.findings().incidents
    cause = incident.causes[0]
    assert (cause.cause, cause.site.state) == ("application", "gpu")
    assert cause.excess_ms == pytest.approx(1000, rel=0.02)
    assert "backward" in cause.evidence[0]


@pytest.mark.parametrize(("launch_ms", "idle_ms"), [((9, 5), 6), ((30, 5), 26)])
def test_the_utilisation_says_whether_the_device_kept_up_with_launches(job, launch_ms, idle_ms):
    (profile,) = job.steps(200, load_ms=5, launch_ms=launch_ms).findings().profiles
    assert profile.gpu_idle_ms == pytest.approx(idle_ms, abs=0.7)
    data = phases(profile)["data"]
    assert (data.gpu_idle_ms, data.cause) == (pytest.approx(5, abs=0.1), "input_pipeline")


def test_a_stall_does_not_make_the_usual_step_look_idle(job):
    for _ in range(3):
        job.steps(40, launch_ms=(9, 5)).steps(4, load_ms=200, launch_ms=(9, 5))
    assert phases(job.findings().profiles[0])["forward"].gpu_idle_ms < 1.5


def test_longer_kernels_and_a_sleep_are_told_as_two_causes(job):
    found = job.steps(100).steps(30, slower=2).steps(100).findings()
    (kernels,) = found.incidents
    asleep = replace(kernels.causes[0], site=Site(state="sleep", stack=("main (train.py:9)",)))
    sleep = replace(kernels, causes=(asleep,), excess_ms=2 * kernels.excess_ms)
    assert len(summary.costs([sleep, kernels])) == 2


def test_without_probes_a_blocking_copy_is_neither_idle_time_nor_own_code(job):
    (profile,) = job.steps(200, load_ms=2, copy_ms=4).findings().profiles
    assert phases(profile)["copy"].gpu_idle_ms is None
    assert profile.gpu_idle_ms == pytest.approx(2, abs=0.5)
    assert [one.part for one in profile.typical[:2]] == ["gpu", "unknown"]


def test_without_the_utilisation_idling_is_unknown(job):
    (profile,) = job.steps(200, launch_ms=(9, 5)).findings(has_nvml=False).profiles
    assert (profile.gpu_idle_ms, phases(profile)["forward"].gpu_idle_ms) == (None, None)
    assert [one.part for one in profile.typical[:2]] == ["gpu", "unknown"]


def test_a_long_step_that_ended_on_the_device_is_not_stuck(job):
    start_ns = job.steps(100, 50).steps(9, 50).story.now_ns
    job.steps(1, load_ms=2000)
    sighting = {"pid": JOB, "tid": JOB, "source": SpanSource.STEP_HOOK}
    job.story.sink.add_span("train_step", start_ns, start_ns + 1900 * MS, **sighting)
    job.story.sink._rows["open_spans"] = job.story.sink._rows.pop("spans")
    found = job.findings()
    assert (found.remarks, found.profiles[0].count) == ((), 110)


def test_a_few_steps_that_the_host_paced_need_no_measure_of_its_speed(job):
    holder.ring.pace_ns = 900
    (incident,) = job.steps(100).steps(1, load_ms=500).steps(100).findings().incidents
    assert incident.causes[0].cause == "input_pipeline"


def test_nothing_is_recorded_or_read_during_a_capture(job, monkeypatch):
    events = job.steps(10, 50).events
    job.has_failed = job.is_capturing = True
    job.steps(5, 50).timeline.flush()
    job.is_capturing = False
    monkeypatch.setattr(device, "captures", {1})  # by another thread
    job.steps(5, 50).timeline.flush()
    assert (job.events, job.timeline.is_on) == (events, True)


def test_an_error_of_the_device_is_left_to_the_job_and_noted(job):
    job.steps(20).has_failed = True
    assert not job.steps(2).timeline.is_on
    assert "event timing failed" in job.telemetry().unobserved[Topic.HOOKS]
