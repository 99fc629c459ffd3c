"""A spin is a wait, and for whom depends on the library that spins."""

import pytest
from made_up import JOB, NEIGHBOUR, WORK, Story

from tailcause.model.rows import table
from tailcause.model.sites import NAME, Doing
from tailcause.model.states import State
from tailcause.model.tables import MS, SAMPLES

SIBLING = JOB + 7


@pytest.mark.parametrize(
    ("library", "sibling_does", "cause"),
    [
        ("libgomp.so.1", State.RUNNABLE, "cpu_contention"),
        ("libgomp.so.1", State.TIMER, "unknown"),
        ("libmpi.so.40", State.TIMER, "peer"),
    ],
)
def test_openmp_spins_for_its_own_threads(library, sibling_does, cause):
    story = Story(has_sites=True)
    story.task(SIBLING, "job", pid=JOB, is_target=True)
    usual = {"other": (SIBLING, State.TIMER, 0)}
    spin = {"tid": JOB, "state": State.RUNNING, "doing": Doing.SPINNING, "dur_ns": 10 * MS}
    spin["library"] = story.sink.site_labels.number(NAME, library)
    story.steps(400, WORK, **usual)
    for _ in range(60):
        story.steps(1, WORK, (State.RUNNING, 30), other=(SIBLING, sibling_does, NEIGHBOUR))
        for end_ns in range(story.now_ns - 21 * MS, story.now_ns, 10 * MS):
            story.sink.add("samples", table(SAMPLES, 1, start_ns=end_ns - 1, end_ns=end_ns, **spin))
    part = story.steps(200, WORK, **usual).first_part()
    assert (part.cause, part.place.state) == (cause, "spin")
