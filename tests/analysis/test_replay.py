"""Predictions, against made-up runs that are then made again without the part."""

import heapq
from dataclasses import replace

import numpy as np
import pytest
from generated import Delay, GeneratedJob
from made_up import JOB, NEIGHBOUR, WORK, Story, diagnosed

from tailcause import pipeline
from tailcause.analysis.replay import collectives, queue
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND


def part_of(story, name):
    (profile,) = diagnosed(story.telemetry()).profiles
    return profile, next(one for one in profile.typical if one.part == name)


def server(parts, *, workers=1, gap_ms=12, clients=0, count=700, seed=0):
    """`parts` gives each request's (state, ms). Its workers take requests from one queue."""
    story, dice = Story(), np.random.default_rng(seed)
    free = [(0, JOB + 10 + n) for n in range(workers)]
    for _, tid in free:
        story.task(tid, "worker", is_target=True)
    came = (
        (SECOND + np.cumsum(dice.exponential(gap_ms * MS, clients or count))).astype(int).tolist()
    )
    for number in range(count):
        arrived_ns, (free_ns, tid) = heapq.heappop(came), heapq.heappop(free)
        taken_ns = now_ns = max(arrived_ns, free_ns)
        for state, ms in parts(number):
            story.book(tid, now_ns, now_ns := now_ns + int(ms * MS * dice.uniform(0.9, 1.1)), state)
        columns = {"pid": tid, "tid": tid, "queue_ns": taken_ns - arrived_ns}
        story.sink.add_span("request", arrived_ns, now_ns, **columns)
        story.now_ns = max(story.now_ns, now_ns)
        heapq.heappush(free, (now_ns, tid))
        if clients:
            heapq.heappush(came, now_ns + MS // 10)
    return story


def profile_of(story):
    return diagnosed(story.telemetry()).profiles[0]


def test_requests_share_the_cores_and_wait_for_a_slot():
    came = queue.Arrivals(np.zeros(3), 0, np.zeros(0))
    alone, shared = np.full(3, 10.0), np.full(3, 2.0)
    assert queue.served(came, alone, shared, 3, 3).tolist() == [12, 12, 12]
    assert queue.served(came, alone, shared, 3, 1).tolist() == [16, 16, 16]
    assert queue.served(came, alone, shared, 2, 1).tolist() == [14, 14, 26]


def test_a_fixed_number_of_clients_still_queue_for_a_quicker_server():
    _, sleep = part_of(
        server(lambda _: [(State.RUNNING, 2), (State.TIMER, 10)], clients=4), "sleep"
    )
    measured_ms = profile_of(server(lambda _: [(State.RUNNING, 2)], clients=4)).p50_ms
    assert measured_ms > 7
    assert sleep.p50_without_ms == pytest.approx(measured_ms, rel=0.03)


def test_without_the_queue_each_request_takes_its_own_time():
    slow, queued = part_of(server(lambda _: [(State.TIMER, 22)], workers=2), "queueing")
    low_ms, high_ms = queued.without_range_ms
    assert slow.p50_ms > 35
    assert 21 < low_ms < 22 < high_ms < 23


def test_the_p99_loses_every_collection_and_the_queue_behind_it():
    def parts(number):
        return [(State.RUNNING, 5)] + [(State.GC, 25 if number % 200 else 200)] * (number % 50 == 0)

    slow = profile_of(server(parts))
    cause = next(one for one in slow.tail if one.cause == "python_gc")
    measured_ms = profile_of(server(lambda _: [(State.RUNNING, 5)], seed=1)).p99_ms
    assert slow.p99_ms > 5 * measured_ms
    assert cause.without_range_ms[0] < measured_ms < cause.without_range_ms[1] < 2 * measured_ms


def test_a_queue_that_does_not_replay_has_no_prediction():
    """The newest request is always served first."""
    story, now_ns = Story(), SECOND
    for _ in range(40):
        arrivals_ns = [now_ns + n * 4 * MS for n in range(9)]
        waiting = []
        while arrivals_ns or waiting:
            while arrivals_ns and arrivals_ns[0] <= now_ns:
                waiting.append(arrivals_ns.pop(0))
            arrived_ns = waiting.pop()
            story.book(JOB, now_ns, end_ns := now_ns + 10 * MS, State.TIMER)
            columns = {"pid": JOB, "tid": JOB, "queue_ns": now_ns - arrived_ns}
            story.sink.add_span("request", arrived_ns, end_ns, **columns)
            story.now_ns = now_ns = end_ns
        now_ns += 50 * MS
    assert part_of(story, "sleep")[1].without_range_ms is None


@pytest.mark.parametrize(("fast_ns", "low_ms"), [(1500, 9.9), (1000, 5.4)])
def test_the_interval_holds_the_fastest_core_that_the_run_had(fast_ns, low_ms):
    story = Story()
    for number in range(200):
        is_fast, start_ns = number < 8, story.now_ns
        ran_ns = int(10 * MS * (fast_ns / 1500) ** (1.5 * is_fast))
        story.book(JOB, start_ns, start_ns + ran_ns, State.RUNNING)
        story.book(JOB, start_ns + ran_ns, end_ns := start_ns + ran_ns + 15 * MS, State.TIMER)
        pace_ns, story.now_ns = fast_ns if is_fast else 1500, end_ns
        story.sink.add_span("step", start_ns, end_ns, pid=JOB, tid=JOB, pace_ns=pace_ns)
    sleep = part_of(story, "sleep")[1]
    assert sleep.p50_without_ms == pytest.approx(10)
    assert sleep.without_range_ms == pytest.approx((low_ms, 10), abs=0.15)


def test_a_run_that_varies_has_a_wider_interval():
    steady, varying = Story(), Story()
    for number in range(10):
        steady.steps(40, WORK, (State.RUNNABLE, 20, NEIGHBOUR))
        varying.steps(40, (State.RUNNING, 8 + number / 2), (State.RUNNABLE, 20, NEIGHBOUR))
    narrow, wide = (
        np.ptp(part_of(x, "cpu_contention")[1].without_range_ms) for x in (steady, varying)
    )
    assert narrow < 0.5 and wide > 2


@pytest.mark.parametrize(("next_ms", "saved_ms"), [(0, 30), (20, 10)])
def test_a_late_rank_gains_only_until_another_is_the_slowest(next_ms, saved_ms):
    delays = [
        Delay(State.TIMER, lambda rank: 30 * (rank == 1)),
        Delay(State.THROTTLED, lambda rank: next_ms * (rank == 2)),
    ]
    alone = pipeline.explain(list(GeneratedJob(3, 60, delays=delays).nodes())).result.profiles
    found = collectives.together(alone, {one.job for one in alone}, 3)
    late = next(one for one in found if one.job.rank == 1)
    sleep = next(one for one in late.typical if one.part == "sleep")
    assert (late.percentiles.p50_ns - sleep.p50_without_ns) / MS == pytest.approx(saved_ms, abs=2)


def test_no_gain_is_predicted_beside_a_rank_that_could_not_be_replayed():
    delays = [Delay(State.TIMER, lambda rank: 30 + 3 * rank)]
    first, late = pipeline.explain(list(GeneratedJob(2, 60, delays=delays).nodes())).result.profiles

    late = replace(late, typical=tuple(replace(x, p50_without_ns=None) for x in late.typical))

    def without_ns(first):
        late_one = collectives.together([first, late], {first.job, late.job}, 2)[1]
        return next(one for one in late_one.typical if one.part == "sleep").p50_without_ns

    assert (late.percentiles.p50_ns - without_ns(first)) / MS == pytest.approx(33, abs=2)
    unplayed = tuple(replace(one, if_alone=None) for one in first.typical)
    assert without_ns(replace(first, typical=unplayed)) is None
