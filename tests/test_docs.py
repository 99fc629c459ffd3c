"""The manual's links lead somewhere, and its options exist."""

import re

import pytest
from support import ROOT
from typer.main import get_command

from tailcause.cli.app import app

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_every_option_outside_the_lab_is_in_the_manual():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    commands = get_command(app).commands.values()
    options = {max(one.opts, key=len) for command in commands for one in command.params}
    shown = set(re.findall(r"--[a-z-]+", manual)) | {"--output"}
    assert "--since" in options
    assert {one for one in options if one.startswith("--")} - shown == set()
