"""A long recording is read a stretch at a time, and gives the rows that it would give whole."""

import numpy as np
import pytest
from made_up import WORK, Story
from support import ROOT

from tailcause.model.tables import SECOND
from tailcause.model.telemetry import Telemetry
from tailcause.store import folder, reader, writer


@pytest.fixture
def steady(tmp_path):
    story, out = Story(), writer.Files(tmp_path / "rec")
    for _ in range(20):
        out.write(story.steps(1000, WORK).telemetry())
    out.finish()
    return tmp_path / "rec"


def during(rows, start_ns, end_ns):
    starts_ns, ends_ns = folder._edges_ns(rows)
    return sorted(rows[(ends_ns >= start_ns) & (starts_ns <= end_ns)].tolist())


def test_decoded_size_decides_what_is_held_whole(steady, monkeypatch):
    disk_bytes = sum(file.stat().st_size for file in steady.iterdir())
    decoded_bytes = reader.read(steady).size_bytes
    assert decoded_bytes > 10 * disk_bytes
    monkeypatch.setattr(folder, "HELD_WHOLE_BYTES", 2 * decoded_bytes)
    assert isinstance(folder.open_recording([steady]), Telemetry)
    monkeypatch.setattr(folder, "HELD_WHOLE_BYTES", decoded_bytes // 2)
    assert not isinstance(folder.open_recording([steady]), Telemetry)


def test_only_the_ledger_that_is_asked_for_is_decoded(steady, monkeypatch):
    monkeypatch.setattr(folder, "HELD_WHOLE_BYTES", 0)
    monkeypatch.setattr(folder, "_RUN_BYTES", 1)
    store, decode, runs = folder.open_recording([steady]), reader.decode, []
    monkeypatch.setattr(reader, "decode", lambda *args: runs.extend(args[0]) or decode(*args))
    t_ns = int(np.median(store.read(())["spans"]["end_ns"]))
    assert len(store.read(["ledger"], t_ns, t_ns + SECOND)["ledger"])
    assert 1 <= len(runs) <= 2


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/sessions/*/*.rec")), ids=lambda path: path.parent.name
)
def test_any_stretch_in_any_order(path, monkeypatch):
    monkeypatch.setattr(folder, "HELD_WHOLE_BYTES", 0)
    monkeypatch.setattr(folder, "_RUN_BYTES", 1)
    whole, store = reader.read(path), folder.open_recording([path])
    for start_ns in np.random.default_rng(0).choice(whole["clock"]["t_ns"], 5).tolist():
        period = start_ns, start_ns + SECOND // 2
        part = Telemetry.join([store.read(folder._STREAMED, *period)])
        for name in folder._STREAMED:
            assert during(part[name], *period) == during(whole[name], *period)
