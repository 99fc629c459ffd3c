"""What a longer wait for the GPU is blamed on, given NVML's samples."""

import numpy as np
import pytest
from made_up import JOB, Story, episode, facts

from tailcause import pipeline
from tailcause.model.notes import Rank
from tailcause.model.rows import convert, lengths_ns
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import ACTIVITIES, Activity, Use
from tailcause.model.telemetry import Telemetry
from tailcause.model.verdicts import Basis

SIGNALS = {
    "mhz": Signal.GPU_SM_CLOCK,
    "memory_mhz": Signal.GPU_MEMORY_CLOCK,
    "reasons": Signal.GPU_REASONS,
    "use": Signal.GPU_UTIL,
    "limit": Signal.GPU_POWER_LIMIT,
    "sms": Signal.GPU_SM_ACTIVE,
    "nvlink": Signal.GPU_NVLINK_RX,
}
HEALTHY = {"mhz": 1800, "memory_mhz": 1600, "reasons": 0, "use": 95, "limit": 400}


def on_gpu(usual, changed, slow_ms=40, story=None, gpus=1):
    def extras(levels):
        return {
            "signals": {
                (SIGNALS[name], f"GPU-{gpu}"): level
                for name, level in levels.items()
                for gpu in range(gpus)
                if level is not None
            },
            "usage": [(Use.GPU_MEMORY, gpu, JOB, 0, 10**9, 1) for gpu in range(gpus)],
        }

    story = story or Story()
    for gpu in range(gpus):
        story.sink.label("gpu", gpu, f"GPU-{gpu}")
    waits = [[(State.RUNNING, 1), (State.GPU, ms)] for ms in (20, slow_ms)]
    return episode(*waits, extras(HEALTHY | usual), extras(HEALTHY | usual | changed), story)


@pytest.mark.parametrize(
    ("usual", "changed", "reason", "basis"),
    [
        ({}, {"reasons": 0x2}, "a clock setting", Basis.CONFIRMED),
        ({"reasons": 0x2}, {}, "a clock setting", Basis.INFERRED),
        ({"reasons": 0x4}, {"reasons": 0x10}, "its sync boost group", Basis.CONFIRMED),
        ({}, {}, "an unreported limit", Basis.INFERRED),
        ({"reasons": None}, {}, "an unreported limit", Basis.INFERRED),
        ({"reasons": 0x4}, {"limit": 250}, "power", Basis.CONFIRMED),
    ],
)
def test_fallen_clock_is_throttling_whatever_its_reason(usual, changed, reason, basis):
    part = on_gpu(usual, {"mhz": 900} | changed).first_part()
    assert (part.cause, part.kind.basis) == ("gpu_throttling", basis)
    assert facts(part)["clock_fell"]["reason"] == reason
    assert ("limit_fell" in facts(part)) == ("limit" in changed)


def test_fallen_memory_clock_is_throttling():
    part = on_gpu({}, {"memory_mhz": 800}).first_part()
    assert (part.cause, facts(part)["clock_fell"]["clock"]) == ("gpu_throttling", "memory clock")


def test_small_fall_under_a_power_cap_gets_what_it_explains():
    def shares(slow_ms):
        incident = on_gpu({"reasons": 0x4}, {"mhz": 1550}, slow_ms).incident()
        return {one.cause: one.excess_ms / incident.excess_ms for one in incident.causes}

    assert shares(26) == pytest.approx({"gpu_throttling": 0.6, "unknown": 0.4}, abs=0.03)
    assert shares(60) == pytest.approx({"application": 0.8, "gpu_throttling": 0.2}, abs=0.03)


@pytest.mark.parametrize("changed", [{"reasons": 0x1}, {"use": 30}])
def test_clock_that_fell_for_lack_of_work_blames_nothing(changed):
    assert on_gpu({"reasons": 0x2}, {"mhz": 900} | changed).first_part().cause == "unknown"


@pytest.mark.parametrize("source", ["ebpf", "procfs"])
@pytest.mark.parametrize("sign", ["rank", "thread", "nvlink", "gpus", None])
def test_waiting_rank_is_not_blamed_when_its_collectives_are_unseen(source, sign):
    story = Story(source)
    story.sink.note(Rank(JOB, 0, 8 if sign == "rank" else 1))
    story.task(150, "pt_nccl_watchdg" if sign == "thread" else "worker", JOB, is_target=True)
    usual = {"nvlink": 1e9 * (sign == "nvlink")}
    part = on_gpu(usual, {"use": 100}, story=story, gpus=1 + (sign == "gpus")).first_part()
    assert part.cause == ("unknown" if sign else "application")


@pytest.mark.parametrize(("sms", "cause"), [(80, "application"), (42, "unknown")])
def test_rank_is_blamed_only_if_its_sms_stayed_busy(sms, cause):
    story = Story()
    story.sink.note(Rank(JOB, 0, 8))
    assert on_gpu({"sms": 80}, {"sms": sms}, story=story).first_part().cause == cause


def with_activity(story, kind, steps, value=0, share=1):
    """Over the last `share` of each of those steps."""
    telemetry = story.telemetry()
    spans = telemetry["spans"][steps]
    start_ns = spans["end_ns"] - (share * lengths_ns(spans)).astype(int)
    rows = convert(spans, ACTIVITIES, start_ns=start_ns, kind=kind, value=value)
    joined = Telemetry.join([telemetry, Telemetry({"activities": rows})])
    (found,) = pipeline.explain([joined]).result.slowdowns
    return found.parts[0]


@pytest.mark.parametrize(
    ("steps", "is_named"), [(np.s_[400:460], True), (np.s_[:], False), (np.s_[410:420], False)]
)
def test_allocator_flushes_are_named_only_for_the_time_that_came_with_them(steps, is_named):
    story = episode([(State.RUNNING, 20)], [(State.RUNNING, 60)])
    part = with_activity(story, Activity.FLUSHING, steps, value=2)
    assert facts(part).get("cache_flushed", {}).get("count") == (120 if is_named else None)


@pytest.mark.parametrize(
    ("kind", "wait"), [(Activity.AWAITING_GPU, "gpu_wait"), (Activity.AWAITING_WORKERS, "asleep")]
)
def test_spin_in_a_marked_wait_is_not_own_code(kind, wait):
    story = episode([(State.RUNNING, 20)], [(State.RUNNING, 60)], story=Story("procfs"))
    part = with_activity(story, kind, np.s_[:], share=0.95)
    assert (part.cause, part.facts[0].key) == ("unknown", wait)
