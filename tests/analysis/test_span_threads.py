"""Spans that name no thread, over a ledger that was sampled every 20 ms."""

import pytest
from made_up import JOB, WORKER, Story

from tailcause import pipeline
from tailcause.model.states import State
from tailcause.model.tables import MS


def sampled(story, tid, start_ns, end_ns, run_ns):
    for state, dur_ns in ((State.RUNNING, run_ns), (State.TIMER, end_ns - start_ns - run_ns)):
        if dur_ns:
            story.sink.add_row("ledger", start_ns, end_ns, dur_ns, tid, 0, 0, state)


def slowdown(runs_in_slice):
    """Short steps that mostly sleep, but for a few in which the threads compute."""
    story = Story("procfs")
    story.task(WORKER, "worker", pid=JOB, is_target=True)
    for number in range(60):
        is_slow, start_ns = 30 <= number < 45, story.now_ns
        step_ns, count = (100 * MS, 1) if is_slow else (5 * MS, 4)
        for _ in range(count):
            story.sink.add_span("step", story.now_ns, story.now_ns + step_ns)
            story.now_ns += step_ns
        for tid in (JOB, WORKER):
            run_ns = (95 * MS if is_slow else MS // 10) * runs_in_slice(tid, number)
            sampled(story, tid, start_ns, story.now_ns, run_ns)
    (found,) = pipeline.explain([story.telemetry()]).result.slowdowns
    return found


def test_the_only_thread_that_ran_at_every_end_took_the_steps():
    found = slowdown(lambda tid, _: tid == JOB)
    assert (found.method, found.parts[0].cause) == ("ledger", "application")


@pytest.mark.parametrize(
    "runs_in_slice",
    [lambda tid, number: True, lambda tid, number: tid == JOB and number % 5 != 0],
    ids=["two threads ran", "it slept through some ends"],
)
def test_no_thread_is_guessed(runs_in_slice):
    assert slowdown(runs_in_slice).method == "correlation"
