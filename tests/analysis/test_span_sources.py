"""Work that several sources saw counts once."""

import pytest
from made_up import JOB, WORK, Story, diagnosed

from tailcause.analysis.breakdown.span_sources import Tally
from tailcause.model.tables import MS, SECOND, SpanSource


def test_a_workers_restart_counts_no_request_twice_and_is_an_incident():
    story = Story()
    for number in range(100):
        queue_ns = 2 * SECOND if number == 50 else 0
        arrived_ns = story.now_ns
        story.now_ns += queue_ns + MS
        story.steps(1, WORK, name="request")
        story.now_ns += MS
        for source in (SpanSource.REQUEST_HOOK, SpanSource.SOCKET):
            columns = {"pid": JOB, "tid": JOB, "queue_ns": queue_ns, "source": source}
            story.sink.add_span("GET /", arrived_ns, story.now_ns, **columns)
    seen, tally = story.telemetry(), Tally()
    tally.add(seen["spans"], seen["spans"]["count"] == 0)
    findings = diagnosed(seen)
    assert findings.spans == tally.count_once() == 100
    assert [one.worst_ms for one in findings.incidents] == [pytest.approx(2010, abs=1)]
