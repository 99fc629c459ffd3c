"""The cheap test for "slow", alone and as the recorder uses it."""

import random

import numpy as np
import pytest

from tailcause.collect.slow_processes import SlowProcesses
from tailcause.instrument.trigger import Trigger
from tailcause.model.tables import MS, SECOND

PID = 7


def trained(durations, times=1.5, **options):
    trigger = Trigger(times, **options)
    for duration in durations:
        trigger.learn(duration)
    return trigger


def test_nothing_is_slow_without_a_baseline():
    trigger = Trigger(1.5, patience=100)
    assert not trigger.is_slow(10**12)
    assert [trigger.judge(ns) for ns in [10] * 7 + [100, 100]] == [False] * 8 + [True]


def test_durations_must_be_long_enough_and_lose_enough():
    trigger = trained([10] * 20, least_lost_ns=100)
    assert (trigger.is_slow(110), trigger.is_slow(111)) == (False, True)
    assert (trigger.is_slow(200, 10), trigger.is_slow(201, 10)) == (False, True)
    assert (trigger.is_slow(1500, 100), trigger.is_slow(1501, 100)) == (False, True)


def test_a_wide_spread_raises_the_limit():
    durations = random.Random(1).choices([10, 10, 10, 30], k=300)
    assert trained(durations).is_slow(30)
    wide = trained(durations, spreads=3)
    assert (wide.is_slow(70), wide.is_slow(71)) == (False, True)


def test_a_slowdown_becomes_usual_only_after_the_patience():
    trigger = trained([10] * 300, patience=500)
    assert all(trigger.judge(50) for _ in range(500))
    assert trigger.usual_ns == 10
    assert not any(trigger.judge(50) for _ in range(300))
    assert trigger.usual_ns == 50
    assert trigger.judge(100)


def chunk(ended_ms=(), open_ms=()):
    def table(lengths_ms):
        fields = ["start_ns", "end_ns", "pid", "tid", "name"]
        rows = [(0, ms * MS, PID, PID, 1) for ms in lengths_ms]
        return np.array(rows, [(field, np.int64) for field in fields])

    return {"spans": table(ended_ms), "open_spans": table(open_ms)}


@pytest.mark.parametrize(
    ("ended_ms", "open_ms", "pids"),
    [
        ([12] * 80, [], set()),
        ([10] * 85 + [150], [], set()),
        ([50] * 20, [], {PID}),
        ([], [900], {PID}),
    ],
)
def test_one_calm_chunk_is_a_baseline_for_the_recorder(ended_ms, open_ms, pids):
    slow = SlowProcesses()
    slow.see(chunk([10] * 100), SECOND)
    slow.see(chunk(ended_ms, open_ms), 2 * SECOND)
    assert slow.pids(2 * SECOND) == pids
    assert not slow.pids(5 * SECOND)


def test_rare_long_requests_are_usual_for_the_recorder():
    slow = SlowProcesses()
    for second in range(50):
        slow.see(chunk([1] * 95 + [100] * 5), second * SECOND)
        assert not slow.pids(second * SECOND)
