from itertools import count

import browsers
import pytest

from tailcause.report import html


@pytest.fixture(scope="module")
def chromium():
    with browsers.chromium() as tab:
        yield tab


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    with browsers.firefox(tmp_path_factory.mktemp("firefox")) as tab:
        yield tab


def _opener(tab, folder):
    """Takes a diagnosis or a page's text. An error in the page's script fails the test."""
    numbers = count()

    def visit(found, **looks):
        is_text = isinstance(found, str)
        text = found if is_text else html.render(found.findings, found.charts, found.result)
        (path := folder / f"{next(numbers)}.html").write_text(text, "utf-8")
        tab.open(path, **looks)
        return tab

    yield visit
    assert not tab.take_trouble()


@pytest.fixture
def visit(chromium, tmp_path):
    yield from _opener(chromium, tmp_path)


@pytest.fixture(params=["chromium", "firefox"])
def visit_each(request, tmp_path):
    """For layout, input and printing, in which browsers differ."""
    yield from _opener(request.getfixturevalue(request.param), tmp_path)
