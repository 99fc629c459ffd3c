"""What the page says of a cold start, single spans, ranks, a hang and two runs."""

import os
import re
import subprocess

import numpy as np
import pytest
from browsers import PHONE_PX
from generated import Delay, GeneratedJob
from made_up import JOB, WORK, WORKER, Story
from made_up_server import Server
from made_up_stacks import add_stacks
from support import TAILCAUSE

from tailcause import pipeline
from tailcause.analysis.node import Options
from tailcause.analysis.queries.singles import Wanted
from tailcause.importers.values import Hints
from tailcause.model.frames import describe
from tailcause.model.notes import Label, Position, Task
from tailcause.model.rows import convert, table
from tailcause.model.sites import STACK
from tailcause.model.states import State
from tailcause.model.tables import ACTIVITIES, MS, SECOND, SPANS, Activity
from tailcause.model.telemetry import Telemetry
from tailcause.model.waits import Wait
from tailcause.pipeline import runs
from tailcause.report import html

FORWARD = "forward (model.py:3)"


def explained(*nodes, slowest=0):
    return pipeline.explain(nodes, Options(wanted=Wanted(slowest)), wants_charts=True)


def sampled(story, count, *parts, frames=(FORWARD,), own=0):
    since_ns = story.now_ns
    add_stacks(story.steps(count, *parts), since_ns, *frames, own=own)
    return story


def widths(tab, flame):
    """Each frame's share of the first such graph, as it is drawn."""
    found = tab.js(
        f"[...document.querySelector('{flame} div').children].map((one) => "
        "[one.title.replace(/: [^:]*$/, ''), one.offsetWidth / one.parentNode.offsetWidth])"
    )
    return dict(found)


def test_a_cold_start_is_shown_whole_and_its_imports_are_not_the_models(visit):
    story = Story(has_sites=True)
    story.sink.note(Task(1, JOB, JOB, "job", "job", inner_tid=JOB, is_target=True, started_ns=0))
    story.book(JOB, 0, 10 * SECOND, State.RUNNING)
    story.sink.add(
        "activities",
        table(ACTIVITIES, 1, kind=Activity.IMPORT, pid=JOB, tid=JOB, end_ns=8 * SECOND),
    )
    story.book(JOB, 10 * SECOND, end_ns := 10_270 * MS, State.RUNNING)
    story.sink.add_span("step", 10 * SECOND, end_ns, pid=JOB, tid=JOB, is_first=True)
    story.now_ns = end_ns
    add_stacks(story, 10 * SECOND, FORWARD)
    found = explained(sampled(story, 200, WORK).telemetry())
    tab = visit(found)
    assert re.search(r"total\s+[\d.]+ ms\s+10\.27 s", tab.text("article .ledger"))
    shares = widths(tab, "article .flame")
    assert shares[FORWARD] == pytest.approx(0.27 / 10.27, abs=0.005)
    assert shares["importing modules (no stack sampled)"] == pytest.approx(8 / 10.27, abs=0.01)
    assert not any(FORWARD in line for line in found.findings.incidents[0].causes[0].evidence)


def test_a_wait_for_a_new_workers_imports_is_not_charged_to_the_handler(visit):
    server = Server().serve(10).end_worker(status=0).start_worker(WORKER)
    until_ns = server.now_ns + 3 * SECOND
    times = {"start_ns": server.now_ns, "end_ns": until_ns, "pid": WORKER, "tid": WORKER}
    server.sink.add("activities", table(ACTIVITIES, 1, kind=Activity.IMPORT, **times))
    server.book(WORKER, server.now_ns, until_ns, State.RUNNING)
    server.now_ns = until_ns
    add_stacks(server.serve(10), until_ns, FORWARD, pid=WORKER)
    tab = visit(explained(server.telemetry()))
    assert widths(tab, "article .flame")["importing modules (no stack sampled)"] > 0.8
    assert not tab.text(".urgent")  # its worker was replaced by plan


def test_a_single_span_has_its_own_flame_graph(visit):
    story = sampled(Story(has_sites=True), 300, WORK)
    sampled(story, 1, WORK, (State.DISK, 2000), frames=["save (store.py:7)"])
    tab = visit(explained(sampled(story, 100, WORK).telemetry(), slowest=1))
    tab.click("details:has(#span-1) summary")
    assert widths(tab, "#span-1 .flame")["save (store.py:7)"] > 0.95


def test_a_steady_wait_for_data_has_the_stacks_of_the_step_and_of_the_loader(visit):
    story = Story(has_sites=True)
    story.task(WORKER, "pt_data_worker", is_target=True, parent_pid=JOB)
    for _ in range(100):
        since_ns = story.now_ns
        story.steps(1, (State.THREAD, 120, WORKER), WORK, other=(WORKER, State.RUNNING))
        times = {"start_ns": since_ns, "end_ns": since_ns + 116 * MS, "pid": JOB, "tid": JOB}
        story.sink.add("activities", table(ACTIVITIES, 1, kind=Activity.LOADING, **times))
    add_stacks(story, SECOND, "get (queue.py:180)", own=1)
    add_stacks(story, SECOND, "decode (dataset.py:41)", pid=WORKER)
    tab = visit(explained(story.telemetry()))
    in_step, in_loader = tab.each(".profile .flame", "one.checkVisibility() && one.innerText")
    assert ("queue.py:180" in in_step, "dataset.py:41" in in_loader) == (True, True)


def test_frames_keep_their_file_and_line(visit):
    """The outermost frames of the deeper stack were not recorded."""
    callers = [(f"wrapper_of_a_long_name_{n}", "/site-packages/lib.py", n) for n in range(30)]
    story = Story(has_sites=True)
    for count, leaf in ((200, "a_function_whose_name_fills_the_box"), (100, "another_such_one")):
        inner = [("helper", "/site-packages/lib.py", 5)] * (count // 200) * 3
        text, detail = describe([*inner, (leaf, "/app/model.py", count), *callers], "t")
        since_ns = story.now_ns
        add_stacks(story.steps(count, WORK), since_ns, text=text, own=int(detail.split()[0]))
    tab = visit(explained(story.telemetry()), width_px=PHONE_PX)
    tab.click(".profile summary")
    places = dict(
        tab.each(".profile .flame i", "[one.innerText, one.scrollWidth - one.clientWidth]")
    )
    assert {"(model.py:100)", "(model.py:200)", "(lib.py:5)"} <= places.keys()
    assert set(places.values()) == {0}
    assert widths(tab, ".profile .flame")["wrapper_of_a_long_name_0 (lib.py:0)"] == 1
    assert "a_function_whose_name_fills_the_box (model.py:200)" in tab.text(".profile .lines")
    tab.click(".flame span[title^=another]")
    assert widths(tab, ".profile .flame")["another_such_one (model.py:100)"] == 1


def with_stacks(node):
    """A sample in each piece of a rank's time, named after its state."""
    rows = node["ledger"]
    middle_ns = (rows["start_ns"] + rows["end_ns"]) // 2
    times = {"start_ns": middle_ns - 40 * MS, "end_ns": middle_ns + MS // 10}
    samples = convert(rows, ACTIVITIES, kind=Activity.STACK, value=rows["state"] + 1, **times)
    samples["pid"] = samples["tid"]
    labels = [Label(STACK, x + 1, f"{x.name.lower()} (train.py:{x.value})", "0 0 t") for x in State]
    return Telemetry.join([node, Telemetry({"activities": samples}, labels)])


def test_each_rank_has_a_profile_and_a_straggler_has_a_flame_graph(visit):
    job = GeneratedJob(10, 100, 5, [Delay(State.TIMER, lambda rank: 40.0 * (rank == 9))])
    nodes = list(map(with_stacks, job.nodes()))
    for node in nodes:
        node["spans"]["step"] = 5001 + np.arange(500) % 100  # as stored, from step 5,000
    found = explained(*nodes)
    assert found.result.grid.steps[[0, -1]].tolist() == [5000, 5099]
    tab = visit(found)
    ranks = tab.each(".rank > summary", "one.innerText")
    assert [int(re.search(r"\d+", text)[0]) for text in ranks] == [9, *range(9)]
    assert ["asleep" in text for text in ranks] == [True] + 9 * [False]
    assert all("own code" in text for text in ranks[:9])
    tab.click(".rank:nth-of-type(4) > summary")
    assert "Network" in tab.text(".rank[open] .typical")
    assert tab.each(".straggler .grown", "one.querySelector('b').innerText") == ["timer"]


def hung_job():
    story = sampled(Story(has_sites=True), 100, WORK)
    since_ns, story.now_ns = story.now_ns, story.now_ns + 11 * SECOND
    edges = {"start_ns": since_ns, "end_ns": story.now_ns, "pid": JOB, "tid": JOB, "size": np.nan}
    story.sink.add("open_spans", table(SPANS, 1, name=story.sink.number("span", "step"), **edges))
    for rank, kind in enumerate(["collective", "collective", "lock", "collective"]):
        waits = [Wait(JOB + rank, "rank", kind, frames=f"{kind} (train.py:5) < main (train.py:9)")]
        place = {"rank": rank, "size": 4, "job": "1", "name": "step", "step": 100, "waits": waits}
        still = {"since_ns": since_ns, "limit_ns": 10 * SECOND, "is_training": True}
        story.sink.note(Position(story.now_ns, JOB + rank, "rank", **place, **still))
    return story.telemetry()


def test_a_hang_shows_the_stack_of_each_group_of_ranks(visit):
    tab = visit(explained(hung_job(), slowest=1))
    assert "rank 2 held up the others" in tab.text("h1")
    odd, others = tab.each(".hang .flame", "one.innerText.replace(/\\s+/g, ' ')")
    assert re.match(r"Rank 2, .*at fault.* main \(train.py:9\) lock \(train.py:5\)", odd)
    assert re.match(r"Ranks 0-1, 3, .* collective \(train.py:5\)", others)
    assert re.match(r"11\.00 s step .*: lock or GIL", tab.text("details:has(#span-1) summary"))


def test_an_outage_is_drawn_as_failures_and_not_only_as_latency(visit):
    server = Server().serve(10).serve(3, errors=1).serve(5)
    found = explained(server.telemetry())
    (failures,) = found.charts[0].failures
    failed = found.findings.profiles[0].failed
    assert np.nansum(failures.low * np.diff(found.charts[0].edges_s)) == pytest.approx(failed, 0.05)
    hung = explained(Server().serve(10).hang(8).telemetry()).charts[0]
    assert hung.failures[0].low[hung.edges_s[1:] > hung.edges_s[-1] - 6][:-150].min() > 20
    tab = visit(found)
    assert all("Failed or unanswered" in tab.text(part) for part in ("#overview", "#evidence"))


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ((), "get fails more often: 28% failed (0% before)."),
        (range(90), "get may fail more often: 28% failed (9% before)."),
    ],
)
def test_a_comparison_leads_with_new_failures(visit, tmp_path, before, words):
    for name, failing, other_ms in (("a", before, 900), ("b", range(500, 780), 500)):
        rows = (f"get,{100 + n % 9},{504 if n in failing else 200}\n" for n in range(1000))
        others = (f"put,{other_ms + n % 9},200\n" for n in range(1000))
        (tmp_path / f"{name}.csv").write_text(
            "name,duration_ms,status\n" + "".join([*others, *rows])
        )
    found = runs.compare(tmp_path / "a.csv", tmp_path / "b.csv", Hints())
    tab = visit(html.render_comparison(found.comparison, found.differences, ("a", "b")))
    assert tab.text("h1") == words
    assert tab.text("h2").startswith("get")
    assert "may or may not" not in tab.text("body")


@pytest.mark.parametrize("command", ["diagnose", "compare"])
def test_the_page_is_written_though_nobody_reads_the_output(visit, tmp_path, command):
    (log := tmp_path / "a.csv").write_text("name,duration_ms\n" + "get,10\n" * 100)
    inputs = ["--latency", log] if command == "diagnose" else [log, log]
    reader, writer = os.pipe()
    os.close(reader)  # as `head` does once it has its lines
    arguments = [*TAILCAUSE, command, *inputs, "--html", page := tmp_path / "page.html"]
    subprocess.run(arguments, stdout=writer, stderr=subprocess.DEVNULL, timeout=60)
    os.close(writer)
    assert "100 spans" in visit(page.read_text()).text("body")
