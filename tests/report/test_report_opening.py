"""The page's first screen: what comes first, and that it agrees with the terminal."""

import io
import re
from dataclasses import replace

import pytest
from browsers import HEIGHT_PX
from made_up import NEIGHBOUR, WORK, Story
from made_up_server import Server

from tailcause import pipeline
from tailcause.model.findings import Budget, BudgetPart, Cause, Ending, Straggler
from tailcause.model.states import State
from tailcause.report import html, terminal


@pytest.fixture(scope="module")
def found():
    """A neighbour's three incidents together cost more than the worst, which is the disk's."""
    story = Story().steps(400, WORK).steps(70, WORK, (State.DISK, 30))
    for _ in range(3):
        story.steps(400, WORK).steps(50, WORK, (State.RUNNABLE, 25, NEIGHBOUR))
    return pipeline.explain([story.steps(300, WORK).telemetry()], wants_charts=True)


def headlines(tab):
    return tab.text("header :is(h1, h2)").splitlines()


def test_the_first_screen_has_the_worst_incidents_cause_and_advice(visit, found):
    worst, *others = found.findings.incidents
    assert [one.causes[0].cause for one in others] == 3 * ["cpu_contention"]
    assert worst.excess_ms < sum(one.excess_ms for one in others)
    tab = visit(found)
    assert re.fullmatch("Disk .* caused the worst slowdown.", headlines(tab)[-1])
    assert tab.text("header .try").count(worst.causes[0].advice) == 1
    tab.click("nav a:nth-child(3)")
    tab.click("header .point a")
    tab.wait_for("!document.querySelector('#incident-1.closed')")
    assert worst.id in tab.text("article")


def test_an_incident_of_an_undated_log_is_named_by_its_rows(visit, found):
    undated = replace(found.findings.incidents[0], _rows="rows 401 to 470")
    tab = visit(html.render(replace(found.findings, incidents=(undated,)), [], None))
    assert all("rows 401 to 470" in tab.text(part) for part in ("header", "nav", "article"))


def test_the_headline_is_the_worst_news(found):
    slow = found.findings.incidents[1]

    def instead(cause, **changes):
        causes = (Cause(cause=cause, excess_ms=None, confidence=0.5),)
        return replace(slow, causes=causes, **changes)

    fault = instead("gpu_fault", method="event", excess_ms=0, slow_spans=0)
    hang = instead("unknown", method="hang", excess_ms=1, rank=0)
    late = Straggler(rank=5, excess_ms=290, cause="gpu_throttling", host="n7")
    unseen = dict.fromkeys(("rank", "signal", "out_of_memory", "replaced_by", "no_worker_s"))
    crash = Ending(pid=1, comm="a", time=slow.end, status=1, failed_spans=0, _text="a", **unseen)
    for changes, words in [
        ({"incidents": (slow,)}, "CPU contention from neighbour caused the one incident."),
        ({"incidents": (slow, fault)}, "A GPU fault was reported on node."),
        ({"incidents": (slow, hang)}, "The job hung at rank 0 on node."),
        (
            {"incidents": (instead("io_pressure", method="correlation"),)},
            "based on correlation only",
        ),
        ({"incidents": (instead("unknown", method="baseline"),)}, "does not explain"),
        ({"incidents": ()}, "No group of spans was slower"),
        ({"stragglers": (late,)}, "Rank 5 on n7 made the others wait 290 ms, because of GPU thr"),
        ({"endings": (crash,)}, "A process of the job failed."),
        ({"endings": (replace(crash, out_of_memory=True),)}, "The job ran out of memory."),
    ]:
        findings = replace(found.findings, budgets=(), **changes)
        assert words in re.search("<h1>(.*)</h1>", html.render(findings, [], None))[1]


def test_a_training_job_opens_on_its_budget_and_what_to_change(visit, found):
    parts = (
        BudgetPart(part="gpu", seconds=2160),
        BudgetPart(part="input_pipeline", seconds=900, advice="set num_workers=4, not 0"),
        BudgetPart(part="evaluation", seconds=540, count=24),
    )
    whole = {"wall_s": 3600, "steps": 900, "last_step": 900, "samples_per_s": 128, "parts": parts}
    findings = replace(found.findings, budgets=(Budget(name="step", host="", rank=None, **whole),))
    tab = visit(html.render(findings, found.charts, found.result))
    terminal.show(findings, printed := io.StringIO())
    first, then = headlines(tab)
    assert (first, "128 samples a second" in first) == (printed.getvalue().splitlines()[0], True)
    assert then.endswith("the worst slowdown.")
    assert re.findall(r"\d+%", tab.text(".budget")) == ["60%", "25%", "15%"]
    assert tab.text("header .try").startswith("Change first: set num_workers=4, not 0\nTry:")
    assert tab.js("document.querySelector('header').getBoundingClientRect().bottom") < HEIGHT_PX


def test_a_server_opens_on_its_outage_and_gives_lengths_and_counts(visit):
    server = Server().serve(15).serve(4, (State.RUNNABLE, 25, NEIGHBOUR)).serve(15)
    found = pipeline.explain([server.serve(3, errors=1).serve(5).telemetry()], wants_charts=True)
    slow, outage = found.findings.incidents
    assert slow.excess_ms > 100_000  # in a recording of 42 s
    tab = visit(found)
    urgent, state, worst = headlines(tab)
    assert urgent.startswith(f"{outage.failed_spans} requests in a row failed")
    assert re.match(rf"[\d,]+ requests, {outage.failed_spans} failed .* p99", state)
    assert worst == "CPU contention from neighbour caused the worst slowdown."
    assert "capacity is about" in tab.text("header")
    tab.click("nav a:nth-child(2)")
    assert f"{slow.end - slow.start:.1f} s\n{slow.slow_spans} requests" in tab.text("nav")
    share = slow.causes[0].excess_ms / slow.excess_ms
    assert f"CPU contention: {share:.0%}" in tab.text("article")
    assert not re.search(r"s lost|Lost", tab.text("body"))
