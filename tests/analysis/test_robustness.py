"""Whatever the spans and the ledger hold, a diagnosis ends in findings or a clear error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import JOB, NEIGHBOUR, Story, diagnosed

from tailcause import InputError
from tailcause.model.states import State
from tailcause.model.tables import MS

LENGTHS_NS = st.sampled_from([0, 1, MS, 10 * MS, 300 * MS, 60_000 * MS])
STRETCH = st.fixed_dictionaries(
    {
        "count": st.sampled_from([1, 3, 9, 60]),
        "dur_ns": LENGTHS_NS,
        "overlap": st.sampled_from([0, 0.5, 1]),
        "state": st.sampled_from(list(State)),
        "who": st.sampled_from([0, JOB, NEIGHBOUR, 999]),
        "tid": st.sampled_from([0, JOB]),
        "size": st.sampled_from([float("nan"), float("inf"), 0, -1, 7, 1e30]),
        "queue": st.sampled_from([0, 0.9, 1]),
        "tokens": st.sampled_from([0, 20]),
        "is_first": st.booleans(),
    }
)


@pytest.mark.filterwarnings("error")
@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(STRETCH, max_size=5),
    st.sampled_from(["ebpf", "procfs"]),
    st.sampled_from(["auto", "correlation"]),
)
def test_any_story(stretches, source, method):
    story = Story(source)
    for one in stretches:
        for _ in range(one["count"]):
            start_ns, story.now_ns = story.now_ns, story.now_ns + one["dur_ns"]
            story.book(JOB, start_ns, story.now_ns, one["state"], one["who"])
            columns = {key: one[key] for key in ("tid", "tokens", "is_first")}
            columns["queue_ns"] = int(one["dur_ns"] * one["queue"])
            columns["first_token_ns"] = one["dur_ns"] // 2 if one["tokens"] else 0
            start_ns -= int(one["dur_ns"] * one["overlap"])
            story.sink.add_span("s", start_ns, story.now_ns, one["size"], pid=JOB, **columns)
    try:
        findings = diagnosed(story.telemetry(), method)
    except InputError as error:
        assert "spans" in str(error)
        return
    json.dumps(findings.to_dict(), allow_nan=False)
    for incident in findings.incidents:
        assert incident.causes
        if incident.method == "ledger":
            total_ms = sum(cause.excess_ms for cause in incident.causes)
            assert total_ms == pytest.approx(incident.excess_ms, rel=0.001, abs=1)
