"""The HTML report, as text and in a browser."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from made_up import JOB, NEIGHBOUR, WORK, Story, drawn_for, episode
from support import ROOT, cli, diagnosis

from tailcause.model.findings import Findings, Straggler
from tailcause.model.notes import GpuFault, Label, Origin
from tailcause.model.ranks import RankGrid
from tailcause.model.result import Result
from tailcause.model.rows import table
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import LEDGER, MS, SECOND, SPANS, Use
from tailcause.model.telemetry import Telemetry
from tailcause.report import html
from tailcause.store import reader

HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J\u202e<!--\udc80"
SPELLED_OUT = r"</script><img src=x onerror=alert(1)>\x1b[2J\u202e<!--\udc80"
CONTENDED = [WORK, (State.RUNNABLE, 20, NEIGHBOUR)]


def data_of(text):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


@pytest.fixture(scope="module")
def contended():
    return drawn_for(episode([WORK], CONTENDED).telemetry())


@pytest.fixture(scope="module")
def hour():
    """360,000 steps, 400 stalls and every signal. One sample of each is 77, and one is 1."""
    story, noise = Story(), np.random.default_rng(0)
    own_ns = (noise.uniform(9.7, 10.3, 360_000) * MS).astype(np.int64)
    wait_ns = np.zeros_like(own_ns)
    wait_ns[450::900] = 100 * MS
    wait_ns[200_250] = 890 * MS
    end_ns = SECOND + np.cumsum(own_ns + wait_ns)
    start_ns, ran_ns = end_ns - own_ns - wait_ns, end_ns - wait_ns
    name = story.sink.number("span", "step")
    columns = {"start_ns": start_ns, "end_ns": end_ns, "name": name, "pid": JOB, "tid": JOB}
    story.sink.add("spans", table(SPANS, len(end_ns), size=np.nan, **columns))
    for state, a_ns, b_ns in ((State.RUNNING, start_ns, ran_ns), (State.RUNNABLE, ran_ns, end_ns)):
        columns = {"start_ns": a_ns, "end_ns": b_ns, "dur_ns": b_ns - a_ns, "state": state}
        rows = table(LEDGER, len(a_ns), tid=JOB, who=NEIGHBOUR * (state > 0), **columns)
        story.sink.add("ledger", rows[rows["dur_ns"] > 0])
    for signal in Signal:
        values = noise.uniform(20, 40, 36_000)
        values[[12_345, 23_456]] = 77, 1
        story.sink.gauges(signal, end_ns[::10], values)
    story.now_ns = int(end_ns[-1])
    return drawn_for(story.telemetry())


@pytest.mark.parametrize("hosts", [1, 128])
def test_an_hour_stays_under_5_mb_and_keeps_its_spikes(hour, hosts):
    findings, drawn = hour
    text = html.render(findings, [drawn] * hosts, None)
    assert len(findings.incidents) == 400
    assert len(text.encode()) < 5e6
    assert "100 smaller incidents not listed" in text
    drawn = data_of(text)["jobs"]
    assert len(drawn) == hosts
    for one in drawn:
        assert max(one["latencies"][0]["high"]) == 900
        signal = one["signals"][0]
        assert (min(filter(None, signal["low"])), max(filter(None, signal["high"]))) == (1, 77)


def test_a_dropped_incident_leaves_no_ledger_or_mark(contended):
    findings, drawn = contended
    row = "<td>waiting for a CPU</td>"
    assert row in html.render(findings, [drawn], None)
    other = replace(findings.incidents[0], id="other", method="baseline")
    text = html.render(replace(findings, incidents=(other,)), [drawn], None)
    assert row not in text
    assert [mark["drawn"] for mark in data_of(text)["marks"]] == [0]


@pytest.fixture
def visit(visit):
    def open_report(findings, jobs=(), grid=None, result=None):
        return visit(html.render(findings, jobs, result or Result(grid=grid))).page

    return open_report


def views(page, stack):
    return page.evaluate(f"{stack}.plots.map(plot => [plot.scales.x.min, plot.scales.x.max])")


def test_the_page_has_the_distribution_and_a_slow_span_has_its_own_breakdown(visit):
    found = diagnosis(ROOT / "tests/sessions/loop/ebpf.rec", wants_charts=True)
    page = visit(found.findings, found.charts, result=found.result)
    assert "Causes in the slowest 1%" in page.inner_text("#profiles .tail")
    assert page.locator("#span-1").is_hidden()
    page.click(".histogram a[href='#span-1'] circle")
    assert "Time in this" in page.inner_text("#span-1")
    page.click("details:has(#span-2) summary")
    assert page.locator("#span-2").is_visible()


def test_two_runs_stand_side_by_side(chromium, tmp_path):
    for name, ms in (("a", 10), ("b", 15)):
        rows = "".join(f"<img src=x>,{ms + n % 3}\n" for n in range(100_000))
        (tmp_path / f"{name}.csv").write_text("name,duration_ms\n" + rows)
    cli("compare", tmp_path / "a.csv", tmp_path / "b.csv", "--html", path := tmp_path / "c.html")
    chromium.open(path)
    page = chromium.page
    assert page.inner_text("h1") == "<img src=x> is slower."
    left, right = (one.bounding_box() for one in page.locator(".histogram").all())
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)
    assert path.stat().st_size < 50_000


def test_a_reader_selects_an_incident_and_zooms_all_its_charts(visit):
    findings, drawn = drawn_for(reader.read(ROOT / "tests/sessions/simulated_gpu/ebpf.rec"))
    first, second = sorted(findings.incidents, key=lambda one: -one.excess_ms)[:2]
    page = visit(findings, [drawn])
    assert "simulated" in page.inner_text("header .banner")
    page.click("nav a:nth-child(2)")
    assert second.id in page.inner_text("article:visible")
    assert "PCIe traffic" in page.inner_text("#evidence")
    before = views(page, "evidence")

    chart = page.locator("#evidence .u-over").nth(1)
    chart.hover(position={"x": 200, "y": 20})
    page.mouse.down()
    chart.hover(position={"x": 300, "y": 20})
    page.mouse.up()
    after = views(page, "evidence")
    assert len(after) > 2
    assert after == [after[0]] * len(after)
    assert before[0][0] < after[0][0] < after[0][1] < before[0][1]
    chart.dblclick()
    assert views(page, "evidence") == before

    share = ((first.start + first.end) / 2 - drawn.edges_s[0]) / np.ptp(drawn.edges_s)
    chart = page.locator("#overview .u-over")
    chart.click(position={"x": share * chart.bounding_box()["width"], "y": 30})
    page.wait_for_url("**#incident-1")
    assert first.id in page.inner_text("article:visible")
    page.set_viewport_size({"width": 380, "height": 800})
    page.click("#evidence .more")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_names_stay_text(visit):
    story = Story()
    story.task(NEIGHBOUR, HOSTILE, cgroup=HOSTILE, owner=HOSTILE)
    story.task(JOB, HOSTILE, is_target=True)
    story.sink.unobserved(HOSTILE, HOSTILE)
    signals = {(Signal.THROTTLED, HOSTILE): 0}
    story.steps(400, WORK, name=HOSTILE, signals=signals).steps(60, *CONTENDED, name=HOSTILE)
    telemetry = story.telemetry()
    telemetry.notes.insert(0, Origin(HOSTILE, "ebpf", 2))
    findings, drawn = drawn_for(telemetry)
    page = visit(replace(findings, remarks=(HOSTILE,)), [drawn])
    page.click("#evidence .more")
    assert page.locator("img").count() == 0
    for part in ("h1", ".remark", "option", "#overview figure", "article", "#unobserved"):
        assert SPELLED_OUT in page.text_content(part)
    assert page.inner_text("#evidence").count(SPELLED_OUT) == 3


def test_a_log_with_relative_times_shows_seconds_and_no_ledger(visit):
    spans = episode([WORK], CONTENDED).telemetry()["spans"]
    spans["pid"] = spans["tid"] = 0
    findings, drawn = drawn_for(Telemetry({"spans": spans}, [Label("span", 0, "step")]))
    page = visit(findings, [drawn])
    page.hover("#overview .u-over")
    assert re.match(r"\d\.\d\d s ", page.inner_text("#overview figcaption output"))
    assert "step at +5.0 s" in page.inner_text("article")
    assert "1970" not in page.inner_text("body")
    assert page.locator(".ledger").count() == 0


def test_the_heat_map_keeps_one_late_step_among_millions(visit, contended):
    late_ms = np.zeros((1024, 10_000))
    late_ms[517, 5003], late_ms[:8] = 250, np.nan
    grid = RankGrid(np.arange(1024), np.arange(10_000), late_ms)
    late = Straggler(rank=517, excess_ms=250, cause="unknown")
    page = visit(replace(contended[0], stragglers=(late,)), [], grid)
    assert "was not recorded" in page.inner_text("#evidence")
    width = page.locator("#heat").bounding_box()["width"] - 88
    page.hover("#heat", position={"x": 80 + width / 2, "y": 6 + 64.5 * 3})
    assert page.inner_text("#heat-value") == "Rank 512 to 519, step 4992 to 5023: 250 ms late"
    page.hover("#heat", position={"x": 200, "y": 7})
    assert "not seen" in page.inner_text("#heat-value")


def test_a_quiet_run_has_a_chart_for_each_host_and_no_list(visit, contended):
    quiet = drawn_for(Story().steps(50, WORK, name="calm").telemetry())[1]
    page = visit(Findings(spans=50), [contended[1], replace(quiet, host="other")])
    page.select_option("#overview select", "other")
    assert "Latency of calm" in page.inner_text("#overview")
    assert page.locator("#incidents").count() == 0


def test_a_fault_with_no_spans_and_a_hang_past_the_end_can_be_opened(visit):
    story = Story()
    story.sink.label("gpu", 0, "GPU-0")
    story.sink.add_row("usage", 0, SECOND, Use.GPU_MEMORY, 0, JOB, 0, 1, 1, 1, 0)
    story.sink.note(GpuFault(SECOND, 0, 79))
    findings, drawn = drawn_for(story.telemetry())
    (fault,) = findings.incidents
    hang = replace(fault, id="hang", method="hang", end=fault.end + 600, rank=3)
    page = visit(replace(findings, incidents=(fault, hang)), [drawn])
    assert "Xid 79" in page.inner_text("article:visible")
    page.click("nav a:nth-child(2)")
    assert "rank 3" in page.inner_text("article:visible")
