"""What we write belongs to the user, stays small, and replaces nothing of theirs."""

import os
from types import SimpleNamespace

import pytest
from generated import Delay, GeneratedJob, save
from made_up import NEIGHBOUR, WORK, Story, with_levels
from support import ROOT, cannot_run

import tailcause
from tailcause import InputError
from tailcause.analysis.breakdown import cuda_steps
from tailcause.cli import output
from tailcause.model.notes import DROPPED, Loss
from tailcause.model.rows import lengths_ns
from tailcause.model.states import State
from tailcause.model.tables import SECOND
from tailcause.model.telemetry import Telemetry
from tailcause.pipeline import export, files
from tailcause.report import html
from tailcause.store import cap, folder, reader, rolling, writer

NOBODY = 65534
HOGGED = WORK, (State.RUNNABLE, 20, NEIGHBOUR)


def chunks(*phases):
    story = Story()
    return [story.steps(100, *parts).telemetry() for n, parts in phases for _ in range(n)]


def written(path, parts, cap_bytes=None):
    out = writer.Writer(path, cap_bytes)
    for part in with_levels(parts, keeps_all=True):
        out.append(part)
    out.close()
    return out


def size_bytes(path):
    return sum(file.stat().st_size for file in path.iterdir())


@pytest.mark.parametrize("held_whole_bytes", [0, pytest.param(10**9, marks=pytest.mark.slow)])
def test_a_capped_recording_keeps_its_start_its_incident_and_its_end(
    tmp_path, monkeypatch, held_whole_bytes
):
    monkeypatch.setattr(folder, "HELD_WHOLE_BYTES", held_whole_bytes)
    parts = chunks((100, [WORK]), (1, HOGGED), (200, [WORK]))
    out = written(tmp_path / "r", parts, 300_000)
    assert out.error is None and size_bytes(tmp_path / "r") < 320_000
    spans = reader.read(tmp_path / "r")["spans"]
    assert len(spans) < 30_100
    assert spans["start_ns"][0] == parts[0]["spans"]["start_ns"][0]
    assert spans["end_ns"][-1] == parts[-1]["spans"]["end_ns"][-1]
    findings = tailcause.diagnose(tmp_path / "r")
    (incident,) = findings.incidents
    assert (incident.slow_spans, incident.causes[0].culprit.pid) == (100, NEIGHBOUR)
    assert out.dropped in str(findings.unobserved) and "--max-disk-mb" in out.dropped
    assert f"{30_100 - len(spans):,} {DROPPED}" in str(findings.unobserved)


def test_a_recording_takes_a_tenth_of_the_free_space_and_stops_if_it_must(tmp_path, monkeypatch):
    disk = SimpleNamespace(f_blocks=1, f_frsize=1, f_bavail=1_000_000)
    monkeypatch.setattr(cap.os, "statvfs", lambda _: disk)
    out = written(tmp_path / "r", chunks((100, [WORK])), 10**9)
    assert "free space" in out.dropped and size_bytes(tmp_path / "r") < 130_000
    disk.f_bavail = 0
    assert "no longer fits" in written(tmp_path / "full", chunks((9, [WORK])), 10**9).error


def test_no_step_is_inferred_across_dropped_time():
    seen = reader.read(ROOT / "tests/sessions/simulated_gpu/ebpf.rec")
    calls, first_ns = seen["gpu_calls"], int(seen["gpu_calls"]["start_ns"].min()) + 3 * SECOND
    is_kept = (calls["end_ns"] < first_ns) | (calls["end_ns"] > first_ns + 5 * SECOND)
    loss = Loss(first_ns, first_ns + 5 * SECOND, DROPPED, 0)
    found = cuda_steps.infer(
        Telemetry(seen.tables | {"gpu_calls": calls[is_kept]}, [*seen.notes, loss])
    )
    assert 0 < lengths_ns(found["spans"]).max() < SECOND


def test_a_late_rank_keeps_its_cause_across_dropped_time(tmp_path):
    def thinned(node):
        start_ns, end_ns = node["clock"]["t_ns"][[5, 20]].tolist()
        kept = {
            name: node[name][(node[name]["end_ns"] < start_ns) | (node[name]["end_ns"] > end_ns)]
            for name in ("spans", "ledger")
        }
        return Telemetry(node.tables | kept, [*node.notes, Loss(start_ns, end_ns, DROPPED, 1)])

    job = GeneratedJob(4, 300, 2, [Delay(State.RUNNABLE, lambda rank: 8 * (rank == 3))])
    findings = tailcause.diagnose(save(list(map(thinned, job.nodes())), tmp_path))
    assert [(one.rank, one.cause) for one in findings.stragglers] == [(3, "cpu_contention")]


def test_the_writer_reports_any_error(tmp_path, monkeypatch):
    monkeypatch.setattr(writer.Files, "write", lambda *_: {}["column"])
    assert "KeyError" in written(tmp_path / "r", chunks((1, [WORK]))).error


def test_an_earlier_recording_points_to_the_later_runs(tmp_path):
    for name in ("a.rec", "a.run2.rec"):
        written(tmp_path / name, chunks((1, [WORK])))
    assert "a.run2.rec" in str(tailcause.diagnose(tmp_path / "a.rec").unobserved)


def test_only_our_own_page_is_replaced(tmp_path):
    written(tmp_path / "r", chunks((1, [WORK])))
    found = files.diagnose(files.Request([tmp_path / "r"], wants_charts=True))
    report, page = html.render(found.findings, found.charts, found.result), tmp_path / "a.html"
    for text in (report, report[:2000]):
        output.check_writable(page)
        output.write_private(page, text)
        assert page.read_text() == text
    page.write_text(theirs := "<!doctype html>\n<title>tailcause: my notes</title>\n")
    for attempt in (output.check_writable, lambda path: output.write_private(path, report)):
        with pytest.raises(InputError, match="not a tailcause report"):
            attempt(page)
    assert page.read_text() == theirs


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The folder of a user who runs us with sudo."""
    if os.geteuid():
        cannot_run("giving files away needs root")
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    monkeypatch.setenv("SUDO_GID", str(NOBODY))
    (tmp_path / "home").mkdir()
    os.chown(tmp_path / "home", NOBODY, NOBODY)
    return tmp_path / "home"


def test_under_sudo_every_output_is_the_users(home, monkeypatch):
    monkeypatch.setattr(writer, "_CHUNKS_PER_SEGMENT", 20)
    written(home / "new/r", parts := chunks((65, [WORK])))
    export.parquet(home / "new/r", home / "tables", print)
    export.perfetto(home / "new/r", home / "trace", print)
    output.write_private(home / "a.html", "page")
    out = rolling.Rolling(home / "watched", 10**7, list, pytest.fail)
    out.keep()
    out.append(parts[0])
    out.close()
    assert list(home.glob("watched/*/incident"))
    assert {path.stat().st_uid for path in home.rglob("*")} == {NOBODY}


def test_under_sudo_no_link_is_followed_and_roots_folders_stay_roots(home, tmp_path):
    (roots := tmp_path / "roots").mkdir()
    (roots / "empty").mkdir()
    (roots / "file").touch()
    for name in ("empty", "file", "absent"):
        (home / name).symlink_to(roots / name)
        for attempt in (writer.create, lambda path: output.write_private(path, "page")):
            with pytest.raises(InputError):
                attempt(home / name)
    out = writer.Files(home / "r")
    (home / "r").rename(home / "moved")
    (home / "r").symlink_to(roots / "empty")
    out.write(*chunks((1, [WORK])))
    out.finish()
    assert len(reader.read(home / "moved")["spans"]) == 100
    assert sorted(path.name for path in roots.rglob("*")) == ["empty", "file"]
    assert not (roots / "file").read_bytes()
    written(roots / "r", chunks((1, [WORK])))
    assert {path.stat().st_uid for path in roots.rglob("*")} == {0}
