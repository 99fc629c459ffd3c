"""Spans that name no thread, over a ledger that was sampled every 20 ms."""

import numpy as np
import pytest
from made_up import JOB, WORKER, Story

from tailcause import pipeline
from tailcause.analysis.breakdown import span_threads
from tailcause.analysis.breakdown.job import Job
from tailcause.model.states import State
from tailcause.model.tables import MS
from tailcause.model.verdicts import JobId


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
    (part,) = slowdown(runs_in_slice).parts
    assert (part.cause, part.facts[-1].key) == ("unknown", "busiest_thread")


def test_threads_too_brief_to_be_recorded_are_not_looked_for(monkeypatch):
    story = Story().steps(300, (State.RUNNING, 5))
    seen = story.telemetry()
    seen["spans"]["tid"][::2] = 1000 + np.arange(150)
    job = Job(seen, JobId())
    spans = job.outline["spans"]
    monkeypatch.delattr(Job, "read")
    assert span_threads.resolve(job, spans)[0].tolist() == [0, JOB] * 150
