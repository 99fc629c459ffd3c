"""A recording keeps the waits of little of its calm time, and must give the same answers."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from generated import Delay, GeneratedJob
from made_up import JOB, NEIGHBOUR, WALL_NS, WORK, Story, with_levels

import tailcause
from tailcause.agent import retention
from tailcause.model.errors import InputError
from tailcause.model.rows import convert, lengths_ns, table
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import GPU_CALLS, MS, SECOND, SPANS, Level, Reason, SpanSource
from tailcause.model.telemetry import Telemetry
from tailcause.store import folder, reader, writer

USUAL = (State.RUNNING, 7), (State.NETWORK, 3)
HOGGED = (*USUAL, (State.RUNNABLE, 20, NEIGHBOUR))


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(writer, "_CHUNKS_PER_SEGMENT", 60)
    monkeypatch.setattr(folder, "HELD_WHOLE_BYTES", 0)
    monkeypatch.setattr(retention, "_FIRST_NS", SECOND)


def told(*phases):
    """Chunks of about a second, from phases of (chunks, steps in each, their parts)."""
    story = Story()
    return [
        story.steps(steps, *parts).telemetry()
        for count, steps, parts in phases
        for _ in range(count)
    ]


def written(path, chunks, keeps_all=False, is_killed=False):
    out, kept = writer.Files(path), retention.Retention(keeps_all=keeps_all)
    for chunk in with_levels(chunks, keeps_all):
        out.write(kept.add(chunk))
    if not is_killed:
        out.write(kept.add(Telemetry(), is_last=True))
        out.finish()
    return path


def both(tmp_path, chunks):
    return written(tmp_path / "small", chunks), written(tmp_path / "whole", chunks, True)


def gaps(path):
    return reader.read(path).without(Level.WAITS)


def size_bytes(path):
    return sum(file.stat().st_size for file in path.glob("*.ledger.*"))


def said(findings):
    return [
        (x.start, x.slow_spans, x.ruled_out, x.causes[0].cause, x.causes[0].culprit)
        for x in findings.incidents
    ]


def test_what_is_said_to_be_kept_is_whole_and_all_detail_keeps_everything(tmp_path):
    chunks = told((100, 100, USUAL), (2, 30, HOGGED), (60, 100, USUAL))
    small, whole = map(reader.read, both(tmp_path, chunks))
    assert len(whole["ledger"]) == sum(len(x["ledger"]) for x in chunks) > 3 * len(small["ledger"])
    assert not len(whole.without(Level.DETAIL))
    assert small["spans"].tobytes() == whole["spans"].tobytes()
    for start_ns, end_ns, *_ in small["levels"].tolist():
        ours, theirs = (
            rows[(rows["end_ns"] > start_ns) & (rows["start_ns"] < end_ns)].tolist()
            for rows in (small["ledger"], whole["ledger"])
        )
        assert sorted(ours) == sorted(theirs)


def test_an_incident_and_the_profile_are_as_with_all_detail(tmp_path):
    chunks = told((150, 100, USUAL), (2, 30, HOGGED), (100, 100, USUAL))
    small, whole = both(tmp_path, chunks)
    assert size_bytes(small) < size_bytes(whole) / 4
    ours, theirs = (tailcause.diagnose(path) for path in (small, whole))
    assert said(ours) == said(theirs) and said(ours)[0][3] == "cpu_contention"
    assert ours.incidents[0].excess_ms == pytest.approx(theirs.incidents[0].excess_ms)
    assert ours.unobserved == theirs.unobserved
    (one,), (other,) = ours.profiles, theirs.profiles
    assert (one.count, one.p50_ms, one.p99_ms) == (other.count, other.p50_ms, other.p99_ms)
    assert {x.part: x.ms for x in one.typical} == pytest.approx(
        {x.part: x.ms for x in other.typical}, rel=0.02
    )
    assert one.tail[0].cause == "cpu_contention"


def test_a_slowdown_that_fills_whole_segments_is_explained_from_their_sample(tmp_path):
    small, whole = both(tmp_path, told((120, 100, USUAL), (120, 33, HOGGED), (130, 100, USUAL)))
    calm_ns = gaps(small)
    (ours,), (theirs,) = (tailcause.diagnose(path).incidents for path in (small, whole))
    first_ns, last_ns = (t * SECOND - WALL_NS for t in (ours.start, ours.end))
    during = calm_ns[(calm_ns["start_ns"] > first_ns) & (calm_ns["end_ns"] < last_ns)]
    assert lengths_ns(during).sum() > 60 * SECOND
    assert (ours.causes[0].cause, ours.causes[0].culprit.comm) == ("cpu_contention", "neighbour")
    assert ours.causes[0].excess_ms == pytest.approx(theirs.causes[0].excess_ms, rel=0.02)


def test_a_stall_inside_a_long_slowdown_stands_for_itself_alone(tmp_path):
    slower, stall = (*USUAL, (State.RUNNABLE, 6, NEIGHBOUR)), (*USUAL, (State.DISK, 9000))
    chunks = told(
        (120, 100, USUAL), (90, 62, slower), (1, 1, stall), (90, 62, slower), (130, 100, USUAL)
    )
    ours, theirs = (
        Counter(
            {c.cause: c.excess_ms for x in tailcause.diagnose(path).incidents for c in x.causes}
        )
        for path in both(tmp_path, chunks)
    )
    assert [x["io_pressure"] for x in (ours, theirs)] == pytest.approx([9000, 9000], rel=0.05)
    assert ours["cpu_contention"] == pytest.approx(theirs["cpu_contention"], rel=0.05)


@pytest.mark.parametrize("others_go_on", [False, True])
def test_a_stall_that_ends_in_the_next_segment_keeps_its_detail(tmp_path, others_go_on):
    """Traces tell of a request only when it has ended."""
    story, chunks, stuck = Story(), [], 102
    story.task(stuck, "job", pid=JOB, is_target=True)
    for number in range(250):
        if number == 100:
            start_ns = story.now_ns
        if others_go_on or not 100 <= number < 140:
            story.steps(100, *USUAL)
        else:
            story.now_ns += SECOND
        if 100 <= number < 140:
            for t_ns in range(chunks[-1]["clock"]["t_ns"][-1], story.now_ns - 10 * MS, 10 * MS):
                story.book(stuck, t_ns, t_ns + 10 * MS, State.RUNNABLE, NEIGHBOUR)
        if number == 139:
            story.sink.add_span("step", start_ns, story.now_ns, pid=JOB, tid=stuck)
        chunks.append(chunk := story.telemetry())
        if others_go_on:
            chunk["spans"]["source"] = SpanSource.TRACE
    small = written(tmp_path / "r", chunks)
    assert gaps(small)["start_ns"].min() < start_ns
    cause = max(tailcause.diagnose(small).incidents, key=lambda x: x.excess_ms).causes[0]
    assert (cause.cause, cause.culprit.comm) == ("cpu_contention", "neighbour")


def test_correlation_draws_nothing_from_time_that_was_not_kept(tmp_path):
    story = Story()
    rises = [5e8 if 70 <= number < 74 else 0 for number in range(190)]
    chunks = [story.steps(100, *USUAL, signals={Signal.DISK_BYTES: x}).telemetry() for x in rises]
    spans = Telemetry.join(chunks)["spans"]
    logged = np.r_[spans[:7000], spans[7000:7400:4], spans[7400:]]
    logged["end_ns"][7000:7100] += 30 * MS
    lines = (f"{WALL_NS + a},{WALL_NS + b}" for a, b in logged[["start_ns", "end_ns"]])
    (log := tmp_path / "log.csv").write_text("\n".join(["start_ns,end_ns", *lines]))
    ours, theirs = (
        tailcause.diagnose(path, latency=log, method="correlation").incidents[0].causes[0]
        for path in both(tmp_path, chunks)
    )
    assert theirs.cause == "io_pressure"
    assert ours.cause == "unknown" and "--all-detail" in ours.advice


def test_a_reader_does_not_miss_that_a_segment_was_dropped_after_it_began(tmp_path):
    whole = written(tmp_path / "r", told((190, 100, USUAL)), True)
    opened = folder.open_recording([whole])
    for name in ("levels", "ledger"):
        (whole / f"000001.{name}.arrows").unlink()
    with pytest.raises(InputError, match="while it was being read; try again"):
        opened.read(["ledger"])
    assert len(folder.open_recording([whole]).read(["ledger"])["ledger"])


def test_what_a_killed_recorder_still_held_is_not_taken_for_recorded(tmp_path):
    path = written(tmp_path / "r", told((100, 100, USUAL), (1, 20, HOGGED)), is_killed=True)
    (incident,) = tailcause.diagnose(path).incidents
    assert [x.cause for x in incident.causes] == ["unknown"] and not incident.ruled_out
    assert "diagnose again" in incident.causes[0].advice


def test_a_hang_is_stored_at_once(tmp_path):
    kept = retention.Retention()
    *calm, last = with_levels(told((20, 100, USUAL)))
    for chunk in calm:
        kept.add(chunk)
    last["levels"]["reason"] = Reason.SLOW
    stored = kept.add(replace(last, tables=last.tables | {"open_spans": last["spans"][-1:]}))
    assert stored["ledger"]["end_ns"].max() == last["ledger"]["end_ns"].max()


def test_a_rank_that_is_always_late_is_found_from_the_turns(tmp_path):
    job = GeneratedJob(4, 4000, 2, [Delay(State.RUNNABLE, lambda rank: 8 * (rank == 3))])
    for node in job.nodes():
        edges_ns = np.arange(node["clock"]["t_ns"][0], node["clock"]["t_ns"][-1] + SECOND, SECOND)
        chunks = [
            Telemetry(
                {
                    name: rows[np.searchsorted(edges_ns, rows[edge]) == number]
                    for name, rows in node.tables.items()
                    for edge in ["t_ns" if "t_ns" in rows.dtype.names else "end_ns"]
                },
                [] if number else node.notes,
            )
            for number in range(len(edges_ns) + 1)
        ]
        path = written(tmp_path / f"{node.host}.rec", [x for x in chunks if x.size_bytes])
        assert lengths_ns(gaps(path)).sum() > 0.5 * np.ptp(edges_ns)
    findings = tailcause.diagnose(tmp_path)
    assert [(one.rank, one.cause) for one in findings.stragglers] == [(3, "cpu_contention")]


def test_time_between_requests_is_not_taken_for_theirs(tmp_path):
    def chunk(story, *parts):
        for _ in range(20):
            story.steps(1, *parts)
            story.book(JOB, story.now_ns, story.now_ns + 40 * MS, State.NETWORK)
            story.now_ns += 40 * MS
        return story.telemetry()

    story, slow = Story(), (WORK, (State.TIMER, 10))
    chunks = [chunk(story, *(slow if 120 <= n < 180 else [WORK])) for n in range(310)]
    small, whole = both(tmp_path, chunks)
    ours, theirs = (tailcause.diagnose(path) for path in (small, whole))
    assert said(ours) == said(theirs)
    assert [cause.cause for cause in ours.incidents[0].causes] == ["application"]
    assert [part.part for part in ours.profiles[0].typical] == ["cpu"]
    assert {part.part for part in tailcause.compare(whole, small).changes[0].parts} == set()


def test_a_slow_span_that_only_a_log_saw_gets_no_guess(tmp_path):
    chunks = told((190, 100, USUAL))
    small, _ = both(tmp_path, chunks)
    stretches = gaps(small)
    at_ns = stretches["start_ns"][lengths_ns(stretches).argmax()] + 100 * MS
    spans = Telemetry.join(chunks)["spans"]
    row = np.searchsorted(spans["start_ns"], at_ns)
    spans["end_ns"][row] += 900 * MS
    lines = (f"{WALL_NS + a},{WALL_NS + b},{JOB},{JOB}" for a, b in spans[["start_ns", "end_ns"]])
    (log := tmp_path / "log.csv").write_text("\n".join(["start_ns,end_ns,pid,tid", *lines]))
    (incident,) = tailcause.diagnose(small, latency=log).incidents
    (cause,) = incident.causes
    assert cause.cause == "unknown" and "--all-detail" in cause.advice and not incident.ruled_out


def test_the_slowest_spans_keep_their_detail_outside_any_incident(tmp_path):
    blip = (*USUAL, (State.DISK, 15))
    small, whole = both(tmp_path, told((88, 100, USUAL), (1, 1, blip), (100, 100, USUAL)))
    findings = tailcause.diagnose(small, slowest=1)
    assert not findings.incidents
    assert findings.slowest == tailcause.diagnose(whole, slowest=1).slowest
    assert findings.slowest[0].causes[0].cause != "unknown"


def test_what_must_stay_whole():
    chunks = list(with_levels(told((60, 100, USUAL))))

    def calm_s(change):
        kept = retention.Retention()
        changed = (replace(x, tables=x.tables | change(n, x)) for n, x in enumerate(chunks))
        stored = [*map(kept.add, changed), kept.add(Telemetry(), is_last=True)]
        return lengths_ns(Telemetry.join(stored).without(Level.WAITS)).sum() / SECOND

    def served(chunk):
        return {"spans": convert(chunk["spans"], SPANS, source=SpanSource.SOCKET)}

    assert calm_s(lambda *_: {}) > 45 and calm_s(lambda _, x: served(x)) > 45
    assert calm_s(lambda _, x: {"spans": x["spans"][:0]}) == 0
    assert calm_s(lambda _, x: served(x) | {"gpu_calls": table(GPU_CALLS, 1)}) == 0
    assert calm_s(lambda _, x: {"spans": convert(x["spans"], SPANS, failed=1)}) == 0
    hung = chunks[20]["spans"][:1].copy()
    hung["start_ns"] += 1
    assert 10 < calm_s(lambda n, _: {"open_spans": hung[: n > 20]}) < 20
    assert 10 < calm_s(lambda n, x: {"spans": x["spans"][: 0 if n > 20 else None]}) < 20

    def started_at(number):
        return lambda n, x: {"spans": convert(x["spans"], SPANS, is_first=n == number)}

    assert calm_s(started_at(12)) < calm_s(started_at(None)) - 8
