import sys
from collections import defaultdict

import pytest
from made_up import JOB, NEIGHBOUR, WALL_NS, WORK, Story, diagnosed, episode
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos
from support import ROOT

from tailcause.model.errors import InputError, TailcauseError
from tailcause.model.findings import Findings
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import MS, SECOND
from tailcause.report import perfetto
from tailcause.store import reader

NOTHING = Findings(spans=0)


def exported(tmp_path, telemetry, findings=NOTHING):
    """Slices and counter values by track name. No slice may begin while its track has one open."""
    perfetto.write(telemetry, findings, tmp_path / "trace")
    names, found, began, now_ns = {0: ""}, defaultdict(list), {}, defaultdict(int)
    for packet in protos.Trace.FromString((tmp_path / "trace").read_bytes()).packet:
        if packet.HasField("track_descriptor"):
            assert packet.track_descriptor.parent_uuid in names
            names[packet.track_descriptor.uuid] = packet.track_descriptor.name
        if not packet.HasField("track_event"):
            continue
        event, t_ns, track = packet.track_event, packet.timestamp, packet.track_event.track_uuid
        assert t_ns >= now_ns[track]
        now_ns[track] = t_ns
        if event.type == event.TYPE_SLICE_BEGIN:
            assert track not in began
            began[track] = (event.name, t_ns)
        elif event.type == event.TYPE_SLICE_END:
            found[names[track]].append((*began.pop(track), t_ns))
        elif event.type == event.TYPE_COUNTER:
            found[names[track]].append((t_ns, event.double_counter_value))
    assert not began
    return found


def test_incidents_spans_states_and_counters_share_one_clock(tmp_path):
    extras = {"signals": {Signal.RUNQ_DELAY: 0.5}}
    telemetry = episode([WORK], [WORK, (State.RUNNABLE, 20, NEIGHBOUR)], None, extras).telemetry()
    findings = diagnosed(telemetry)
    tracks = exported(tmp_path, telemetry, findings)
    ((name, start_ns, end_ns),) = tracks["Incidents"]
    assert name == "step: cpu_contention from neighbour"
    assert start_ns == pytest.approx(findings.incidents[0].start * SECOND - WALL_NS, abs=MS)
    assert len(tracks["Spans: step"]) == 660
    assert start_ns == pytest.approx(tracks["Spans: step"][400][1], abs=MS)
    waits = [a for state, a, _ in tracks["job 100: state"] if state == "waiting for a CPU"]
    times, values = zip(*tracks["run_queue_delay_share"], strict=True)
    assert (len(waits), set(values)) == (60, {0.5})
    assert all(start_ns < t_ns < end_ns for t_ns in (*waits, *times))


def test_overlapping_spans_keep_their_own_ends_and_odd_names_are_spelled_out(tmp_path):
    story, intervals = Story(), [(10, 50), (20, 70), (30, 40), (50, 90)]
    for start_ns, end_ns in intervals:
        story.sink.add_span("a\x1b\udc80", start_ns, end_ns, pid=JOB, tid=JOB)
    slices = exported(tmp_path, story.telemetry())[r"Spans: a\x1b\udc80"]
    assert sorted(one[1:] for one in slices) == intervals


def test_states_that_share_an_interval_are_laid_end_to_end(tmp_path):
    story = Story()
    story.sink.add_row("ledger", 100, 200, 30, JOB, 0, 0, State.DISK)
    story.sink.add_row("ledger", 100, 200, 70, JOB, 0, 0, State.RUNNING)
    story.book(JOB, 200, 260, State.TIMER)
    assert exported(tmp_path, story.telemetry())["job 100: state"] == [
        ("running", 100, 170),
        ("waiting for disk", 170, 200),
        ("asleep on a timer", 200, 260),
    ]


def test_a_real_recording_loses_no_thread_time(tmp_path):
    telemetry = reader.read(ROOT / "tests/sessions/simulated_gpu/ebpf.rec")
    tracks = exported(tmp_path, telemetry)
    states = [one for name, slices in tracks.items() if name.endswith("state") for one in slices]
    total_ns = sum(end_ns - start_ns for _, start_ns, end_ns in states)
    assert total_ns == pytest.approx(telemetry["ledger"]["dur_ns"].sum(), rel=0.001)
    assert any(name.endswith("GPU calls") for name in tracks)


def test_a_missing_package_or_folder_gets_a_next_step(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Cannot write"):
        perfetto.write(Story().telemetry(), NOTHING, tmp_path / "no/trace")
    monkeypatch.setitem(sys.modules, protos.__name__, None)
    with pytest.raises(TailcauseError, match=r"tailcause\[perfetto\]"):
        perfetto.write(Story().telemetry(), NOTHING, tmp_path / "trace")
    assert not (tmp_path / "trace").exists()
