import io
from dataclasses import replace

import pytest

from tailcause.model.findings import Cause, Culprit, Findings, Incident, Straggler
from tailcause.report import terminal


def incident(cause, excess_ms, comm=None, pid=1, **changes):
    culprit = comm and Culprit(pid=pid, comm=comm)
    base = Incident(
        id="a",
        name="step",
        host="node1",
        start=1.8e9 + pid,
        end=1.8e9 + pid + 1,
        slow_spans=3,
        excess_ms=excess_ms,
        normal_ms=10,
        worst_ms=50,
        method="ledger",
        ruled_out=(),
        causes=(Cause(cause=cause, excess_ms=excess_ms, confidence=0.9, culprit=culprit),),
    )
    return replace(base, **changes)


def shown(*incidents, stream=None, shows_all=False, **fields):
    stream = stream or io.StringIO()
    terminal.show(Findings(spans=900, incidents=incidents, **fields), stream, shows_all=shows_all)
    return stream.getvalue()


def test_repeats_are_grouped_and_their_sum_outranks_a_larger_single_incident():
    repeats = [incident("cpu_contention", 100, "ffmpeg", pid) for pid in range(38)]
    others = [incident("io_pressure", 900), incident("python_gc", 50), incident("python_gc", 60)]
    text = shown(*others, *repeats)
    assert text.startswith("41 incidents, 38 from the same process (ffmpeg), 4.81 s lost")
    assert text.index("cpu_contention") < text.index("io_pressure") < text.index("python_gc")
    assert text.count("3 spans took") == 3
    assert "and 37 more like it, 3.70 s lost" in text


def test_different_culprits_stay_apart_and_the_overflow_is_counted():
    hogs = [incident("cpu_contention", 100 + n, f"hog{n}") for n in range(13)]
    text = shown(*hogs)
    assert "from the same" not in text
    assert f"{13 - text.count('3 spans took')} more incidents not shown; --all" in text
    assert len(text.splitlines()) < 30
    assert shown(*hogs, shows_all=True).count("3 spans took") == 13


@pytest.mark.parametrize("method", ["event", "hang"])
def test_a_fault_or_hang_comes_before_any_loss(method):
    urgent = incident("gpu_fault", 0, method=method, slow_spans=0)
    text = shown(incident("io_pressure", 9000), urgent)
    assert text.index("gpu_fault") < text.index("io_pressure")


def test_stragglers_and_remarks_come_first():
    late = Straggler(rank=5, excess_ms=290, cause="unknown", host="node7")
    text = shown(incident("peer", 300), stragglers=(late,), remarks=("the delay moves",))
    assert text.splitlines()[:2] == [
        "Rank 5 on node7 made the others wait 290 ms: cause unknown",
        "the delay moves",
    ]


def test_the_rank_is_shown_and_the_host_only_among_several():
    one = incident("peer", 300, rank=0, start=12.34, end=13.34)
    assert "+12.3 s  step  rank 0  for 1.00 s, 3 spans took" in shown(one)
    assert "step  node1  rank 0" in shown(one, incident("io_pressure", 50, host="node2"))


class Tty(io.StringIO):
    def isatty(self):
        return True


def test_colour_needs_a_terminal_and_no_no_color(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    one, red = incident("peer", 300), "31m"
    assert red in shown(one, stream=Tty())
    assert "\x1b" not in shown(one)
    monkeypatch.setenv("NO_COLOR", "1")
    assert red not in shown(one, stream=Tty())
