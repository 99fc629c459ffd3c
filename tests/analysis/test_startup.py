"""When a process's start-up counts towards its first call."""

import pytest
from made_up import JOB, WORK, Story, facts

from tailcause.model.notes import Task
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND


@pytest.mark.parametrize(("early_ms", "is_seen"), [(-5, True), (9, True), (50, False)])
def test_a_start_that_was_rounded_to_before_the_recording_counts(early_ms, is_seen):
    story = Story()
    started_ns = -early_ms * MS
    story.sink.note(
        Task(1, JOB, JOB, "job", "job", inner_tid=JOB, is_target=True, started_ns=started_ns)
    )
    story.book(JOB, 0, SECOND, State.RUNNING)
    story.book(JOB, SECOND, 2 * SECOND, State.DISK)
    story.sink.add_span("step", SECOND, 2 * SECOND, pid=JOB, tid=JOB, is_first=True)
    story.now_ns = 2 * SECOND
    found = facts(story.steps(100, WORK).first_part())
    assert ("process_start" in found, "start_unseen" in found) == (is_seen, not is_seen)
