"""Steps from the pattern of CUDA and NCCL calls, and waits that are in no call."""

import numpy as np
import pytest
from made_up import JOB, WORK, Story, diagnosed, episode

from tailcause import InputError
from tailcause.model.notes import Unprobed
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND, Use
from tailcause.model.tables import GpuFunction as F


class Caller(Story):
    """Each call is (function, ms of host work before it, ms in it, bytes)."""

    def __init__(self):
        super().__init__(has_sites=True)

    def calls(self, *calls):
        for function, before_ms, took_ms, size_bytes in calls:
            self.spend(State.RUNNING, before_ms)
            start_ns = self.now_ns
            self.spend(State.RUNNING, took_ms)
            self.sink.add_row("gpu_calls", start_ns, self.now_ns, JOB, function, size_bytes, 0)
        return self

    def spend(self, state, ms):
        end_ns = self.now_ns + int(ms * MS * self._noise.uniform(0.97, 1.03))
        self.book(JOB, self.now_ns, end_ns, state)
        self.now_ns = end_ns


WAIT = (F.STREAM_WAIT, 0.1, 10, 0)
LAYER = [(F.ALL_GATHER, 0.1, 0, 1 << 20), (F.REDUCE_SCATTER, 0.1, 0, 1 << 20)]
STEPS = {
    "one wait": [(F.EVENT_WAIT, 1, 10, 0)],
    "waits of one kind": [(F.STREAM_WAIT, a, b, 0) for a, b in ((2, 1), (0.2, 6), (0.2, 2))],
    "buckets": [*((F.ALL_REDUCE, 0.5, 0, n << 20) for n in (8, 9, 10, 11)), WAIT],
    "a wait in a copy": [(F.COPY_OUT, 3, 10, 4), (F.STREAM_WAIT, 0.01, 0.003, 0)],
    "a callback": [(F.COPY_IN, 10, 0.01, 4096), (F.CALLBACK, 0.2, 0, 0)],
    "301 calls": [*[(F.ALL_REDUCE, 0.05, 0, 4096)] * 300, WAIT],
    "3,001 calls": [*LAYER * 1500, WAIT],
    "layers that wait": [
        (F.COPY_IN, 20, 0.01, 4096),
        *[(F.COPY_OUT, 0.3, 0.2, 8), (F.ALL_TO_ALL, 0.1, 0, 4096)] * 200,
        (F.STREAM_WAIT, 15, 30, 0),
    ],
}


@pytest.mark.parametrize("shape", STEPS)
def test_steps_are_counted_with_an_extra_call_now_and_then(shape):
    story, count = Caller(), 60 if len(STEPS[shape]) > 100 else 300
    for number in range(count):
        story.calls(*STEPS[shape], *[(F.DEVICE_WAIT, 0.01, 0.01, 0)] * (number % 25 == 0))
    findings = diagnosed(story.telemetry())
    assert findings.spans == pytest.approx(count, abs=2)
    assert findings.incidents == ()


def test_a_stall_between_two_lone_collectives_is_in_a_step():
    story = Caller()
    for number in range(600):
        story.spend(State.TIMER, 300 * (number % 100 == 99))
        story.calls((F.ALL_REDUCE, 0.3, 0, 1 << 20), (F.STREAM_WAIT, 0.01, 30, 0))
    incidents = diagnosed(story.telemetry()).incidents
    assert [round(one.excess_ms, -2) for one in incidents] == [300] * 6


def test_a_little_more_work_in_steps_that_touch_is_no_queue():
    incident = episode([WORK], [(State.RUNNING, 14)]).incident()
    assert incident.causes[0].cause == "application"


def test_calls_with_no_period_give_no_steps_and_say_so():
    story, chance = Caller(), np.random.default_rng(1)
    for function in chance.choice([F.STREAM_WAIT, F.EVENT_WAIT, F.COPY_OUT], 2000):
        story.calls((function, *np.exp(chance.uniform(-2, 3, 2)), 0))
    with pytest.raises(InputError, match="no regular pattern"):
        diagnosed(story.telemetry())


def engine(has_sizes, slow=range(0), stall=None):
    """Each request's prompt makes a long step. Between requests it is idle."""
    story, chance = Caller(), np.random.default_rng(2)
    for request in range(60):
        story.spend(State.NETWORK, chance.exponential(400))
        for number, tokens in enumerate([int(chance.uniform(100, 900)), *[1] * 30]):
            if stall and (request, number) == (30, 10):
                story.spend(stall, 600)
            story.calls(*[(F.COPY_IN, 0.5, 0.01, 8 * tokens)] * has_sizes)
            story.calls((F.EVENT_WAIT, 0.5, (7 + tokens / 20) * (1 + 2 * (request in slow)), 0))
    return diagnosed(story.telemetry())


@pytest.mark.parametrize("has_sizes", [True, False])
def test_a_servers_prompts_and_idle_time_are_no_incidents(has_sizes):
    healthy = engine(has_sizes)
    assert (healthy.incidents, healthy.spans) == ((), pytest.approx(60 * 31, rel=0.01))
    assert any("batch sizes are unknown" in text for text in healthy.unobserved) != has_sizes
    assert [x.causes[0].cause for x in engine(has_sizes, stall=State.DISK).incidents] == [
        "io_pressure"
    ]
    assert {x.causes[0].site.state for x in engine(has_sizes, range(30, 33)).incidents} == {"gpu"}


def test_a_sleep_in_each_step_is_not_idle_time_when_requests_pile_up_behind_it():
    story = Caller()
    for number in range(1200):
        is_slow, has_prompt = 600 <= number < 650, number % 40 == 0
        story.spend(State.NETWORK, 300 * (has_prompt and not is_slow))
        story.spend(State.TIMER, 40 * is_slow)
        tokens = 200 if has_prompt else 5 if is_slow or number % 200 > 160 else 1
        story.calls((F.COPY_IN, 0.5, 0.01, 8 * tokens), (F.EVENT_WAIT, 0.5, 7 + tokens / 20, 0))
    (incident,) = diagnosed(story.telemetry()).incidents
    assert incident.excess_ms == pytest.approx(50 * 40, rel=0.1)


def test_the_time_in_which_the_probe_was_off_is_no_step():
    story = Caller().calls(*[WAIT] * 300)
    story.sink.note(Unprobed(story.now_ns, story.now_ns + 30 * SECOND, JOB, F.STREAM_WAIT))
    story.spend(State.RUNNING, 29_000)
    assert diagnosed(story.calls(*[WAIT] * 300).telemetry()).incidents == ()


def hidden(state, slow_percent, usual=((State.GPU, 0.01),)):
    """A step's 10 ms become 30, in no wait that was probed. The GPU was 80% busy."""
    story = Story()
    story.sink.label("gpu", 0, "GPU-0")

    def extras(percent):
        signals = {(Signal.GPU_SM_CLOCK, "GPU-0"): 1800}
        signals |= {(Signal.GPU_UTIL, "GPU-0"): percent} if slow_percent else {}
        return {"signals": signals, "usage": [(Use.GPU_MEMORY, 0, JOB, 0, 10**9, 1)]}

    normal = [WORK, *usual]
    return episode(normal, [*normal, (state, 20)], extras(80), extras(slow_percent), story)


@pytest.mark.parametrize("state", [State.RUNNING, State.TIMER, State.DEVICE])
def test_a_wait_in_disguise_is_known_by_the_gpu_staying_busy(state):
    part = hidden(state, 93).first_part()
    assert (part.place.state, part.place.call, part.facts[0].key) == ("gpu", None, "gpu_disguised")


def test_a_slow_host_leaves_the_gpu_idle():
    incident = hidden(State.RUNNING, 27).incident()
    assert incident.causes[0].cause == "application"
    assert "gpu_throttling" in incident.ruled_out


def test_a_busy_gpu_does_not_overrule_waits_that_were_seen():
    assert hidden(State.RUNNING, 93, [(State.GPU, 5)]).first_part().place.state == "cpu"


def test_with_nothing_to_tell_them_apart_no_one_is_blamed_and_nothing_cleared():
    incident = hidden(State.RUNNING, None).incident()
    assert incident.causes[0].cause == "unknown"
    assert not any(name.startswith(("gpu", "pcie")) for name in incident.ruled_out)
