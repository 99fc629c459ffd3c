"""A long recording keeps only sums of its calm time, and must give the same answers."""

import errno
import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, WALL_NS, WORK, Story
from support import ROOT

import tailcause
from tailcause.agent import retention
from tailcause.agent.recorder import Recorder
from tailcause.collect.options import Options
from tailcause.collect.procfs.targets import Targets
from tailcause.model.errors import InputError
from tailcause.model.notes import Rank
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import (
    GPU_CALLS,
    MS,
    SECOND,
    SPANS,
    SUMMED,
    SpanSource,
    convert,
    lengths_ns,
    sums,
    table,
)
from tailcause.model.telemetry import Telemetry
from tailcause.store import folder, reader, shrinking, writer
from tailcause.store.sums import summed

USUAL = (State.RUNNING, 7), (State.NETWORK, 3)
HOGGED = (*USUAL, (State.RUNNABLE, 20, NEIGHBOUR))


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(writer, "_CHUNKS_PER_SEGMENT", 60)
    monkeypatch.setattr(folder, "HELD_WHOLE_BYTES", 0)
    monkeypatch.setattr(shrinking, "_REST_S", 0)


def told(*phases):
    """Chunks of about a second, from phases of (chunks, steps in each, their parts)."""
    story = Story()
    return [
        story.steps(steps, *parts).telemetry()
        for count, steps, parts in phases
        for _ in range(count)
    ]


def written(path, chunks, find_calm=retention.stretches):
    out = writer.Files(path, find_calm)
    for chunk in chunks:
        out.write(chunk)
    out.finish()
    return path


def both(tmp_path, chunks):
    return written(tmp_path / "summed", chunks), written(tmp_path / "whole", chunks, None)


def size_bytes(path, segment):
    return sum(file.stat().st_size for file in path.glob(f"{segment:06d}.*"))


def said(findings):
    return [
        (x.start, x.slow_spans, x.ruled_out, x.causes[0].cause, x.causes[0].culprit)
        for x in findings.incidents
    ]


@pytest.mark.parametrize("name", ["server/ebpf.rec", "loop-with-procfs/procfs.rec"])
def test_no_time_or_count_is_lost_and_the_rest_is_untouched(name):
    seen = reader.read(ROOT / "tests/sessions" / name)
    first_ns = seen["clock"]["t_ns"][0]
    start_ns = first_ns + np.arange(2, 30, 4) * SECOND + 123 * MS
    stretches = table(SUMMED, len(start_ns), start_ns=start_ns, end_ns=start_ns + 3 * SECOND)
    ledger, usage, signals = (summed(x, seen[x], stretches) for x in ("ledger", "usage", "signals"))

    def by_state(rows):
        return sums(rows["tid"].astype(int) * 100 + rows["state"], rows["dur_ns"])

    def between(rows):
        is_in = (rows["end_ns"] > start_ns[0] + 3 * SECOND) & (rows["start_ns"] < start_ns[1])
        return sorted(rows[is_in].tolist())

    assert len(ledger) < len(seen["ledger"]) and by_state(ledger) == by_state(seen["ledger"])
    assert between(ledger) == between(seen["ledger"]) != []
    for tid in np.unique(ledger["tid"]):
        edges_ns = np.unique(ledger[ledger["tid"] == tid][["start_ns", "end_ns"]])
        assert (edges_ns["start_ns"][1:] >= edges_ns["end_ns"][:-1]).all()
    for column in ("amount", "count"):
        assert sums(usage["kind"], usage[column]) == sums(
            seen["usage"]["kind"], seen["usage"][column]
        )
    assert set(signals["series"]) == set(seen["signals"]["series"])


def test_an_incident_and_the_profile_are_as_with_all_detail(tmp_path):
    chunks = told((150, 100, USUAL), (2, 30, HOGGED), (100, 100, USUAL))
    small, whole = both(tmp_path, chunks)
    assert size_bytes(small, 1) < size_bytes(whole, 1) / 2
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
    calm_ns = reader.read(small)["summed"]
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
    """Sockets and traces tell of a request only when it has ended."""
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
        chunks.append(story.telemetry())
    small = written(tmp_path / "r", chunks)
    assert reader.read(small)["summed"]["start_ns"].min() < start_ns
    cause = max(tailcause.diagnose(small).incidents, key=lambda x: x.excess_ms).causes[0]
    assert (cause.cause, cause.culprit.comm) == ("cpu_contention", "neighbour")


def test_correlation_draws_nothing_from_sums(tmp_path):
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


def test_a_reader_does_not_take_for_detail_what_was_summed_after_it_began(tmp_path):
    small, whole = both(tmp_path, told((190, 100, USUAL)))
    opened = folder.open_recording([whole])
    for name in ("summed", "ledger"):
        shutil.copy(small / f"000001.{name}.arrows", whole)
    with pytest.raises(InputError, match="while it was read; try again"):
        opened.read(["ledger"])
    assert len(folder.open_recording([whole]).read(["ledger"])["ledger"])


def test_only_a_recording_with_sums_needs_a_newer_reader(tmp_path):
    paths = both(tmp_path, told((130, 100, USUAL)))
    assert [json.loads((x / "tailcause.json").read_text())["version"] for x in paths] == [2, 1]


def test_time_between_requests_is_not_taken_for_theirs(tmp_path):
    """A sum mixes the two, and the idle wait for the network would look like the cause."""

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
    stretches = reader.read(small)["summed"]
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
    seen = Telemetry.join(told((60, 100, USUAL)))
    last_ns = seen["clock"]["t_ns"][-1]

    def calm_s(**tables):
        return lengths_ns(retention.stretches(Telemetry(seen.tables | tables))).sum() / SECOND

    assert calm_s() > 45
    assert calm_s(spans=seen["spans"][:0]) == 0
    served = convert(seen["spans"], SPANS, source=SpanSource.SOCKET)
    assert calm_s(spans=served) > 45 and calm_s(spans=served, gpu_calls=table(GPU_CALLS, 1)) == 0
    hung = table(SPANS, 1, start_ns=last_ns - 40 * SECOND, end_ns=last_ns, name=7)
    assert 10 < calm_s(open_spans=hung) < 20
    assert 10 < calm_s(spans=np.concatenate([seen["spans"], hung])) < 20
    assert 10 < calm_s(spans=seen["spans"][:2300]) < 20
    first = table(SPANS, 1, start_ns=last_ns + SECOND, end_ns=last_ns + 2 * SECOND, is_first=1)
    assert calm_s(spans=np.concatenate([seen["spans"], first])) == 0


def test_a_full_disk_leaves_the_segment_as_it_was(tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", fail)
    small, whole = both(tmp_path, told((130, 100, USUAL)))
    assert {x.name: x.read_bytes() for x in small.iterdir()} == {
        x.name: x.read_bytes() for x in whole.iterdir()
    }


def test_damage_is_not_hidden_by_writing_the_file_again(tmp_path):
    def damage_first(seen):
        data = bytearray((file := tmp_path / "r/000001.ledger.arrows").read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
        return retention.stretches(seen)

    written(tmp_path / "r", told((130, 100, USUAL)), damage_first)
    assert "000001.ledger" in reader.read(tmp_path / "r").unobserved["recording"]


@pytest.mark.parametrize("case", ["default", "all detail", "a rank"])
def test_the_recorder_sums_unless_asked_not_to_or_there_are_ranks(tmp_path, case):
    options = Options(use_ebpf=False, keeps_all_detail=case == "all detail")
    recorder, chunks = Recorder(tmp_path / "r", Targets(), print, options), told((130, 100, USUAL))
    chunks[0].notes.append(Rank(JOB, 0, 2 if case == "a rank" else 1))
    for chunk in chunks:
        recorder._store(chunk)
    recorder.finish()
    assert bool(len(reader.read(tmp_path / "r")["summed"])) == (case == "default")
