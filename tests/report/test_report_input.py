"""The page under a mouse, a finger and the keyboard, on a phone and on paper."""

import re
import time
from dataclasses import replace

import numpy as np
import pypdfium2
import pytest
from browsers import PHONE_PX
from made_up import NEIGHBOUR, WORK, Story
from made_up_stacks import add_stacks

from tailcause import pipeline
from tailcause.analysis.node import Options
from tailcause.analysis.queries.singles import Wanted
from tailcause.model.ranks import RankGrid
from tailcause.model.states import State
from tailcause.report import html

CHART = "#overview .u-over"
LONG_NAME = "POST /v1/organisations/{organisation}/projects/{project}/completions"


@pytest.fixture(scope="module")
def page():
    """Twenty incidents. The worst is long, and the last lies inside it."""
    story = Story(has_sites=True)
    for steps in (200, *range(48, 30, -1)):
        story.steps(250, WORK, name=LONG_NAME)
        since_ns = story.now_ns
        story.steps(steps, WORK, (State.RUNNABLE, 30, NEIGHBOUR), name=LONG_NAME)
        add_stacks(story, since_ns, "preprocess_request (tokenisation.py:41)")
    telemetry = story.steps(250, WORK, name=LONG_NAME).telemetry()
    found = pipeline.explain([telemetry], Options(wanted=Wanted(3)), wants_charts=True)
    worst = found.findings.incidents[0]
    inner = replace(worst, id="inner", start=worst.start + 1, end=worst.start + 3, excess_ms=1)
    findings = replace(found.findings, incidents=(*found.findings.incidents, inner))
    assert len(findings.incidents) == 20
    late_ms = np.zeros((4, 50))
    late_ms[2, 30] = 250
    found.result.grid = RankGrid(np.arange(4), np.arange(50), late_ms)
    return html.render(findings, found.charts, found.result)


def view(tab):
    """Which every chart must show."""
    (shown,) = set(tab.each("#overview .timeline", "one.dataset.shown"))
    return np.array(shown.split(), float)


def on_incident(tab, number, share=0.5):
    ((start, end),) = tab.each("#data", f"JSON.parse(one.textContent).marks[{number - 1}].at")
    first, last = view(tab)
    return tab.point(CHART, (start + share * (end - start) - first) / (last - first))


def wait_until_open(tab, number):
    tab.wait_for(f"location.hash === '#incident-{number}'")
    assert re.findall(r"^Incident (\d+):", tab.text("article"), re.MULTILINE) == [str(number)]


def test_a_reload_opens_the_incident_that_was_clicked(visit_each, page):
    tab = visit_each(page)
    tab.click("nav a:nth-child(2)")
    tab.strokes([on_incident(tab, 5)])
    wait_until_open(tab, 5)
    tab.reload()
    wait_until_open(tab, 5)
    assert "Incident 5 is shaded" in tab.text("#evidence")
    tab.js("history.back()")
    tab.wait_for("!document.querySelector('#incident-2.closed')")


def test_each_of_two_overlapping_incidents_can_be_clicked(visit_each, page):
    tab = visit_each(page)
    tab.strokes([on_incident(tab, 20)])
    wait_until_open(tab, 20)
    tab.strokes([on_incident(tab, 1, 0.8)])
    wait_until_open(tab, 1)
    tab.click(".numbers a[href='#incident-20']")
    wait_until_open(tab, 20)


def test_a_chart_zooms_pans_and_resets_on_an_incident(visit_each, page):
    tab = visit_each(page)
    whole = view(tab)
    tab.drag(CHART, 0.2, 0.4)
    zoomed, length = view(tab), np.ptp(whole)
    assert (zoomed - whole[0]) / length == pytest.approx([0.2, 0.4], abs=0.005)
    tab.drag(CHART, 0.75, 0.25, y=1.1)  # on the time axis
    assert (view(tab) - zoomed) / length == pytest.approx([0.1, 0.1], abs=0.005)
    for _ in range(4):
        tab.click("#overview [data-view=earlier]")
    assert view(tab) == pytest.approx(whole[0] + [0, np.ptp(zoomed)])
    point = on_incident(tab, 1, 0.8)
    scrolled = tab.js("scrollY")
    tab.strokes([point], [point])
    time.sleep(0.5)  # a single click would have opened it by now
    assert (view(tab).tolist(), tab.js("[scrollY, location.hash]")) == ([*whole], [scrolled, ""])


CUT_OFF = """(() => {
  const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode());) {
    const parent = node.parentElement, range = document.createRange();
    if (!parent.checkVisibility() || parent.closest(".flame div, svg")) continue;
    const cell = parent.closest("td, th, output, body").getBoundingClientRect();
    for (const word of node.data.matchAll(/[\\w.%]+/g)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const boxes = [...range.getClientRects()].filter((box) => box.width);
      const isOutside = boxes.some((box) => box.right > cell.right + 1 || box.left < cell.left - 1);
      if (boxes.length > 1 || isOutside) found.push(word[0]);
    }
  }
  return found;
})()"""


def test_on_a_phone_a_finger_zooms_and_no_word_or_value_is_cut(visit_each, page):
    tab = visit_each(page, width_px=PHONE_PX)
    assert tab.js("innerWidth") == PHONE_PX
    whole = view(tab)
    tab.drag(CHART, 0.1, 0.5, by_finger=True)
    assert (view(tab) - whole[0]) / np.ptp(whole) == pytest.approx([0.1, 0.5], abs=0.01)
    tab.strokes([on_incident(tab, 2)], by_finger=True)
    wait_until_open(tab, 2)
    assert re.search(r"\d ms · incident 2: CPU contention from", tab.text("#overview output"))
    tab.each("details", "one.open = true")
    assert tab.js(CUT_OFF) == []
    assert tab.js("document.documentElement.scrollWidth") <= PHONE_PX


def focus(tab, selector):
    """By the Tab key, from what comes after it."""
    tab.js(f"document.querySelector({selector!r}).focus()")
    tab.press("Tab", "Shift+Tab")
    assert tab.js(f"document.activeElement.matches({selector!r})")


def test_every_chart_can_be_read_by_keyboard(visit_each, page):
    tab = visit_each(page)
    whole = view(tab)
    focus(tab, "#overview .timeline")
    highest = tab.text("#overview figure:first-child output")
    assert re.search(r"4[01](\.\d)? ms · incident \d+", highest)
    tab.press("ArrowRight")
    assert tab.text("#overview figure:first-child output") > highest  # a later time
    tab.press("Home", "+", "+")
    assert "incident" not in tab.text("#overview output")
    before = view(tab)
    assert np.ptp(before) == pytest.approx(np.ptp(whole) / 4)
    tab.press("Shift+ArrowRight")
    assert view(tab) - before == pytest.approx([np.ptp(before) / 4] * 2)
    tab.press("0", "ArrowUp", "Enter")
    wait_until_open(tab, int(re.search(r"incident (\d+)", highest)[1]))
    assert view(tab) == pytest.approx(whole)

    focus(tab, "#heat")
    assert tab.text("#heat-value") == "Rank 2, step 30: 250 ms late"
    tab.press("ArrowUp", "ArrowLeft")
    assert tab.text("#heat-value") == "Rank 1, step 29: 0 ms late"
    focus(tab, ".profile .readable")
    tab.press("End")
    assert re.match(r"\d+ from 4\d ms to 4\d ms", tab.text(".profile output"))
    focus(tab, "article:not(.closed) .flame")
    tab.press("ArrowDown")
    assert "preprocess_request (tokenisation.py:41): 4" in tab.text("article output")


def test_paper_has_every_incident_in_light_colours(visit_each, page):
    tab = visit_each(page, is_dark=True)
    paper = "getComputedStyle(document.body).backgroundColor"
    dark = tab.js(paper)
    assert dark != "rgb(255, 255, 255)"
    sheets = list(pypdfium2.PdfDocument(tab.pdf()))
    texts = [" ".join(sheet.get_textpage().get_text_range().split()) for sheet in sheets]
    text = " ".join(texts)
    assert re.findall(r"Incident (\d+): POST", text) == [str(n) for n in range(1, 21)]
    assert len(re.findall(r"\d+ CPU contention from neighbour \d\d:", text)) == 20  # the list
    assert text.count("Spans like this one normally take") == 3  # folded on a screen
    assert "CPU contention from neighbour 20 " in text  # a row of the table of causes, unbroken
    charted = [sheet for sheet, text in zip(sheets, texts, strict=True) if "Latency of" in text]
    for sheet in charted:
        pixels = sheet.render(scale=1.5).to_numpy()[..., :3].reshape(-1, 3).astype(int)
        assert np.median(pixels) > 240
        # The dark theme's mark and grid, as the renderer orders the channels.
        for colour in ((0x66, 0xB0, 0xFF), (0x3C, 0x34, 0x2E)):
            assert (np.abs(pixels - colour).max(axis=1) < 2).sum() < 100
    assert charted
    tab.wait_for(f"{paper} === {dark!r} && !document.querySelector('#profiles details[open]')")
