"""`compare`, its gate, and the MCP server."""

import asyncio
import io
import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from generated import save
from made_up import JOB, NEIGHBOUR, WORK, Story
from support import cli

import tailcause
from tailcause.model.notes import Loss
from tailcause.model.rows import table
from tailcause.model.states import State
from tailcause.model.tables import MS, SPANS
from tailcause.report.changes import gate, show
from tailcause.report.html import render_comparison
from tailcause.store import reader
from tailcause.store.format import FINISHED


def recorded(folder, *runs, name="step"):
    story = Story()
    for count, *parts in runs:
        story.steps(count, *parts, name=name)
    return save([story.telemetry()], folder)


def logged(path, dur_ms, name="step"):
    path.write_text("name,duration_ms\n" + "".join(f"{name},{ms}\n" for ms in dur_ms))
    return path


def test_the_change_has_intervals_and_parts(tmp_path):
    before = recorded(tmp_path / "a", (600, WORK, (State.DISK, 10)))
    after = recorded(tmp_path / "b", (600, WORK, (State.DISK, 4)), name="renamed")
    done = cli("compare", before, after, "--json", "--fail-above", 10)
    (change,) = json.loads(done.stdout)["changes"]
    assert (done.returncode, change["verdict"], change["before"]["count"]) == (0, "faster", 600)
    assert change["p50_change"] == pytest.approx([-0.3, -0.3], abs=0.01)
    assert (change["parts"][0]["part"], round(change["parts"][0]["change_ms"])) == ("disk", -6)
    assert json.loads(done.stdout) == tailcause.compare(before, after).to_dict()
    back = cli("compare", after, before, "--fail-above", 10)
    assert (back.returncode, "disk, in a median span" in back.stdout) == (3, True)


def test_a_worse_tail_is_split_by_its_causes(tmp_path):
    before = recorded(tmp_path / "a", (1000, WORK))
    after = recorded(tmp_path / "b", *[(24, WORK), (1, WORK, (State.RUNNABLE, 30, NEIGHBOUR))] * 40)
    (change,) = (found := tailcause.compare(before, after)).changes
    assert (change.verdict, change.parts_of, gate(found, 0.1)[0]) == ("slower", "tail", 3)
    assert (change.parts[0].part, round(change.parts[0].change_ms)) == ("cpu_contention", 30)


def test_intervals_allow_for_spans_that_are_alike_for_a_while(tmp_path):
    chance, covered = np.random.default_rng(0), 0
    for _ in range(40):
        runs = [np.repeat(chance.lognormal(3, 0.2, 40), 50) for _ in "ab"]
        paths = [logged(tmp_path / f"{n}.csv", run) for n, run in enumerate(runs)]
        low, high = tailcause.compare(*paths).changes[0].p50_change
        covered += low <= 0 <= high
    assert covered >= 36


def test_one_burst_does_not_fail_the_gate(tmp_path):
    calm = np.random.default_rng(0).normal(10, 0.2, 1000)
    burst = np.r_[calm[:510], calm[510:540] * 5, calm[540:]]
    found = tailcause.compare(logged(tmp_path / "a.csv", calm), logged(tmp_path / "b.csv", burst))
    assert (gate(found, 0.1)[0], found.changes[0].parts) == (0, ())


def with_failures(path, failing, name="get"):
    rows = (
        f"{name},30000,504\n" if n in failing else f"get,{100 + n % 10 * 10},200\n"
        for n in range(1000)
    )
    path.write_text("name,duration_ms,status\n" + "".join(rows))
    return path


def test_new_failures_fail_the_gate_in_every_output(tmp_path):
    before = with_failures(tmp_path / "a.csv", ())
    after = with_failures(tmp_path / "b.csv", [n for n in range(1000) if n % 10 > 6])  # the slowest
    done = cli("compare", before, after, "--fail-above", 10, "--html", page := tmp_path / "c.html")
    assert done.returncode == 3
    for shown in (done.stdout, page.read_text()):
        assert "get fails more often" in shown
        assert "30%" in shown
    (change,) = tailcause.compare(before, after).to_dict()["changes"]
    assert change["verdict"] == "inconclusive"
    assert change["failed_change"] == pytest.approx([0.272, 0.329], abs=0.001)


@pytest.mark.parametrize(
    ("before", "after", "name", "status"),
    [
        ((), (), "get", 0),
        (range(0, 1000, 101), range(0, 1000, 84), "get", 0),
        (range(0, 1000, 3), (), "get", 0),
        (range(30), range(500, 560), "get", 0),  # as in any two runs of a job that fails in bursts
        ((), (5, 400, 800), "get", 4),
        ((), range(300, 400), "get", 3),
        ((), range(1000), "get", 3),
        ((), range(0, 1000, 7), "no-upstream", 3),
    ],
)
def test_the_gate_weighs_failures(tmp_path, before, after, name, status):
    paths = with_failures(tmp_path / "a", before), with_failures(tmp_path / "b", after, name)
    assert gate(tailcause.compare(*paths), 0.2)[0] == status


def test_a_name_that_all_but_stopped_does_not_pass_the_gate(tmp_path):
    paths = tmp_path / "a.csv", tmp_path / "b.csv"
    for path, orders in zip(paths, (200, 3), strict=True):
        path.write_text("name,duration_ms\n" + "list,5\n" * 200 + "order,9\n" * orders)
    status, reason = gate(tailcause.compare(*paths), 0.1)
    assert (status, reason.split()[0]) == (4, "order")


def test_too_few_spans_or_nothing_in_common_is_no_verdict(tmp_path):
    few = cli(
        "compare", *(logged(tmp_path / f"{n}.csv", [n] * 9) for n in (1, 9)), "--fail-above", 5
    )
    assert (few.returncode, "needs 20 spans in each run" in few.stdout) == (4, True)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, names in zip(paths, ("ab", "cd"), strict=True):
        path.write_text("name,duration_ms\n" + "".join(f"{name},5\n" for name in names * 50))
    apart = cli("compare", *paths, "--fail-above", 5)
    assert (apart.returncode, "no step or request name in common" in apart.stdout) == (4, True)
    assert cli("compare", *paths).returncode == 0
    assert cli("compare", paths[0], tmp_path / "missing").returncode == 2


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the SDK needs 3.11")
def test_mcp_answers_from_its_folder_and_from_nowhere_else(tmp_path):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    root = tmp_path / "served"
    recorded(root / "a", (300, WORK), (20, WORK, (State.RUNNABLE, 30, NEIGHBOUR)), (99, WORK))
    outside = logged(tmp_path / "other.csv", [1] * 50)
    (root / "link.csv").symlink_to(outside)
    (root / "logs").mkdir()
    (root / "logs/link.csv").symlink_to(outside)
    before = sorted(tmp_path.rglob("*"))

    async def ask():
        server = StdioServerParameters(
            command=sys.executable, args=["-m", "tailcause", "mcp", str(root)]
        )
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            await session.initialize()

            async def answer(tool, **arguments):
                return json.loads((await session.call_tool(tool, arguments)).content[0].text)

            assert all(
                tool.annotations.read_only_hint for tool in (await session.list_tools()).tools
            )
            (listed,) = (await answer("list_recordings"))["recordings"]
            path = listed["path"]
            assert (await answer("diagnose", path=path))["profiles"][0]["count"] == 419
            (span,) = (await answer("explain_span", path=path))["slowest"]
            assert span["causes"][0]["cause"] == "cpu_contention"
            (change,) = (await answer("compare", before=path, after=path))["changes"]
            assert change["before"] == change["after"]
            for path in ("../other.csv", str(outside), "link.csv", "logs"):
                refusal = await session.call_tool("compare", {"before": path, "after": path})
                assert refusal.is_error
                assert "folder" in refusal.content[0].text or "link" in refusal.content[0].text

    asyncio.run(ask())
    assert sorted(tmp_path.rglob("*")) == before


def told(found):
    """What the terminal and the page both say."""
    show(found, text := io.StringIO())
    page = render_comparison(replace(found, changes=()), [], ("a", "b"))
    return [x for x in ("incomplete", "hung") if x in text.getvalue() and x in page]


@pytest.mark.parametrize("harm", ["cut", "damaged", "left", "lost"])
def test_an_incomplete_run_does_not_pass(tmp_path, harm):
    story = Story()
    story.steps(100, WORK, name="step")
    if harm == "left":
        story.sink.unobserved("the end", "recording stopped early")
    if harm == "lost":
        story.sink.note(Loss(0, story.now_ns, "spans", 7))
    whole, part = recorded(tmp_path / "a", (100, WORK)), save([story.telemetry()], tmp_path / "b")
    (segment,) = reader.find(part)
    if harm == "cut":
        (segment / FINISHED).unlink()
    if harm == "damaged":
        (segment / FINISHED).write_text("")
    for found in (tailcause.compare(whole, part), tailcause.compare(part, whole)):
        assert (gate(found, 0.5)[0], told(found)) == (4, ["incomplete"])
        assert str(part) in found.to_dict()["incomplete"][0]
    slower = recorded(tmp_path / "c", (100, WORK, (State.DISK, 50)))
    assert gate(tailcause.compare(part, slower), 0.5)[0] == 3


@pytest.mark.parametrize(("open_ms", "status"), [(20, 0), (900, 4), (5000, 3)])
def test_a_run_that_hung_does_not_pass(tmp_path, open_ms, status):
    runs = (50, WORK), (1, WORK, (State.DISK, 800)), (50, WORK)  # with a checkpoint
    story = Story()
    for count, *parts in runs:
        story.steps(count, *parts, name="step")
    row = {"start_ns": story.now_ns, "end_ns": story.now_ns + open_ms * MS, "pid": JOB, "tid": JOB}
    story.sink.add("open_spans", table(SPANS, 1, name=story.sink.number("span", "step"), **row))
    story.now_ns += open_ms * MS
    good, bad = recorded(tmp_path / "a", *runs), save([story.telemetry()], tmp_path / "b")
    found = tailcause.compare(good, bad)
    assert (gate(found, 0.5)[0], told(found)) == (status, ["hung"] * bool(status))
    assert [x["side"] for x in found.to_dict()["never_ended"]] == ["after"] * bool(status)
    assert gate(tailcause.compare(bad, good), 0.5)[0] == 0


@pytest.mark.parametrize(
    ("good", "bad", "unknown"),
    [
        ("200 404 101", "0 000 -1 503 DEADLINE_EXCEEDED UNAVAILABLE cancelled", ""),
        ("OK StatusCode.OK no_error", "StatusCode.NOT_FOUND ResourceExhausted ReadTimeout", ""),
        ("0", "1 14 137 -9", ""),
        ("200 purple", "error", "purple"),
        ("0 0", "", "0"),
    ],
)
def test_which_statuses_are_failures(tmp_path, good, bad, unknown):
    rows = "".join(f"10,{status}\n" for status in f"{good} {bad}".split())
    (path := tmp_path / "a.csv").write_text("duration_ms,status\n" + rows)
    found = tailcause.compare(path, path)
    assert found.changes[0].after.failed == len(bad.split())
    doubts = re.findall(r"whose status is (\w+) were counted as successes", found.remarks[-1])
    assert doubts == unknown.split()
