import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import JOB, NEIGHBOUR, WORK, WORKER, Story, diagnosed, drawn_for, episode
from support import ROOT

from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.report.charts.envelope import extremes
from tailcause.store import reader


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 199), st.integers(1, 200), st.integers(-9, 9))))
def test_each_bin_has_the_extremes_of_the_intervals_that_touch_it(rows):
    edges = np.array([0, 3, 4, 10, 11, 12, 40, 41, 90, 150, 151, 400])
    start, length, values = np.array(rows, np.int64).reshape(-1, 3).T
    low, high = extremes(edges, start, start + length, values)
    for at in range(len(edges) - 1):
        inside = values[(start < edges[at + 1]) & (start + length > edges[at])]
        expected = (inside.min(), inside.max()) if len(inside) else (np.nan, np.nan)
        np.testing.assert_equal((low[at], high[at]), expected)


@pytest.mark.parametrize("method", ["auto", "correlation"])
def test_drawing_changes_no_finding(method):
    telemetry = reader.read(ROOT / "tests/sessions/simulated_gpu/ebpf.rec")
    findings, drawn = drawn_for(telemetry, method, slo_ms=30)
    assert findings == diagnosed(telemetry, method, slo_ms=30)
    assert drawn.windows_s.keys() == {incident.id for incident in findings.incidents} != set()
    assert bool(drawn.ledgers) == (method == "auto")
    assert len(pickle.dumps(drawn)) < 1e6


def test_the_ledger_and_the_thread_states_show_where_the_time_went():
    story = episode([WORK], [WORK, (State.RUNNABLE, 20, NEIGHBOUR)])
    findings, drawn = drawn_for(story.telemetry())
    (incident,), (thread,) = findings.incidents, drawn.threads
    ledger = drawn.ledgers[incident.id]
    assert ledger.slow_ms == pytest.approx({State.RUNNING: 600, State.RUNNABLE: 1200}, rel=0.02)
    assert ledger.normal_ms == pytest.approx({State.RUNNING: 600}, rel=0.02)
    assert drawn.windows_s[incident.id] == pytest.approx((incident.start, incident.end), abs=1e-3)
    waited_s = thread.shares[State.RUNNABLE] * np.diff(drawn.edges_s)
    assert (thread.tid, waited_s.sum()) == (JOB, pytest.approx(1.2, rel=0.02))
    assert not waited_s[drawn.edges_s[1:] < incident.start].any()


def test_another_threads_work_is_not_drawn_as_the_spans_own():
    story = Story()
    story.task(WORKER, "loader", pid=JOB, is_target=True)
    busy = {"other": (WORKER, State.RUNNING)}
    episode([WORK], [WORK, (State.THREAD, 20, WORKER)], slow_extras=busy, story=story)
    (ledger,) = drawn_for(story.telemetry())[1].ledgers.values()
    assert ledger.slow_ms == pytest.approx({State.RUNNING: 600, State.HELPER: 1200}, rel=0.02)
    assert ledger.tids == (WORKER,)


def test_a_signal_is_blank_before_it_was_measured():
    story = Story().steps(100, WORK).steps(100, WORK, signals={Signal.IO_PRESSURE: 0.5})
    (signal,) = drawn_for(story.telemetry())[1].signals
    assert np.isnan(signal.high[:90]).all()
    assert (signal.unit, signal.high[150]) == ("%", 50)
