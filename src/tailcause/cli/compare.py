"""`tailcause compare`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tailcause.cli.options import AsJson, Columns, DateOrder, Html, Since, Unit, Until
from tailcause.cli.output import check_writable, print_json, progress, say, write_private
from tailcause.model.errors import InputError

_RUN = "A recording, a folder of them, or a log."


def compare(
    before: Annotated[Path, Argument(help=_RUN)],
    after: Annotated[Path, Argument(help=_RUN)],
    as_json: AsJson = False,
    html: Html = None,
    fail_above: Annotated[
        float | None,
        Option(
            metavar="PERCENT",
            help="Exit with 3 if a median or p99 is more than PERCENT worse, failures rose or the "
            "job hung. Exit with 4 if the data is inconclusive or incomplete.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    column: Columns = None,
    unit: Unit = None,
    date_order: DateOrder = None,
) -> None:
    """Compare two runs. Shows how the median, p99 and failure rate changed, and why."""
    from tailcause.importers.values import Hints
    from tailcause.pipeline import runs
    from tailcause.report import changes

    if fail_above is not None and not 0 <= fail_above < float("inf"):
        raise InputError(f"--fail-above is {fail_above:g}; give a percentage, such as 10.")
    columns = dict(text.partition("=")[::2] for text in column or ())
    hints = Hints(columns, unit, date_order=date_order)
    if html:
        check_writable(html)
    with progress() as report:
        report("Comparing...")
        found = runs.compare(before, after, hints, since, until)
    if html:  # first, as the reader of the output may stop early
        from tailcause.report.html import render_comparison

        titles = str(before), str(after)
        write_private(html, render_comparison(found.comparison, found.differences, titles))
    if as_json:
        print_json(found.comparison.to_dict())
    else:
        changes.show(found.comparison, sys.stdout)
    if html:
        say(f"Wrote {html}.")
    if fail_above is not None:
        status, reason = changes.gate(found.comparison, fail_above / 100)
        say(reason)
        raise Exit(status)
