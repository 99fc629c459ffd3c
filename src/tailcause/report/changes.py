"""A comparison of two runs as text, and whether it passes a gate."""

from collections.abc import Iterator
from typing import TextIO

from tailcause.model.findings import Change, Comparison, NeverEnded
from tailcause.model.kinds import Interval
from tailcause.report import profiles
from tailcause.report.page import Page
from tailcause.report.profiles import ms

PASSED, WORSE, CANNOT_TELL = 0, 3, 4
NOTHING_IN_COMMON = "The two runs have no step or request name in common, so nothing was compared."
_VERDICTS = {
    "slower": "is slower",
    "faster": "is faster",
    "same": "takes the same time",
    "inconclusive": "may or may not have changed",
}
_STYLES = {"slower": "bold red", "faster": "bold green"}
_MAX_PARTS = 4
_LIKELY_TIMES = 5  # as much of an interval lies above zero as below
_LARGE_RISE_SHARE = 0.1  # of all spans: too much to pass over, even where failures come in bursts


def _rose(failed_change: Interval | None) -> bool:
    return failed_change is not None and failed_change[0] > 0


def _may_have_risen(failed_change: Interval | None, before: int, after: int) -> bool:
    """Any share may have, so more must have failed than chance usually gives."""
    if failed_change is None or after <= before:
        return False
    low, high = failed_change
    return high > -_LIKELY_TIMES * low or (low + high) / 2 > _LARGE_RISE_SHARE


def _fails_more(change: Change) -> str:
    """Empty unless it does, or may."""
    if _rose(change.failed_change):
        return "fails more often"
    is_likely = _may_have_risen(change.failed_change, change.before.failed, change.after.failed)
    return "may fail more often" if is_likely else ""


def title(change: Change) -> str:
    if not (fails := _fails_more(change)):
        return f"{change.name} {_VERDICTS[change.verdict]}"
    return f"{change.name} {fails}{', and is slower' if change.verdict == 'slower' else ''}"


def worst_first(change: Change) -> tuple[bool, bool, bool, bool, int]:
    """A key to sort by. Failures that surely rose come before any change in time."""
    more_failed = change.after.failed - change.before.failed if _fails_more(change) else 0
    is_slower, is_faster = (change.verdict == one for one in _STYLES)
    return (
        not _rose(change.failed_change),
        not is_slower,
        not more_failed,
        not is_faster,
        -more_failed,
    )


def _never_ended(one: NeverEnded) -> str:
    run = "first" if one.side == "before" else "second"
    what = "hung" if one.is_hang else "may have hung"
    took = ms(one.seconds * 1000)
    return f"The {run} run {what}: a span named {one.name} had not ended after {took}."


def warnings(comparison: Comparison) -> list[str]:
    """What the figures leave out."""
    gaps = (f"{text.removesuffix('.')}." for text in comparison.incomplete)
    return [*map(_never_ended, comparison.never_ended), *gaps]


def headline(comparison: Comparison) -> str:
    if any(one.side == "after" and one.is_hang for one in comparison.never_ended):
        return "The second run hung."
    return _of_figures(comparison) + (" A run is incomplete." if comparison.incomplete else "")


def _of_figures(comparison: Comparison) -> str:
    worst = min(comparison.changes, key=worst_first, default=None)
    if _rose(comparison.failed_change) and not (worst and _rose(worst.failed_change)):
        return f"More spans fail overall ({_points(comparison.failed_change)})."
    if worst and _fails_more(worst) and (shares := failures(worst)):
        return f"{title(worst)}: {shares[1]} failed ({shares[0]} before)."
    return f"{title(worst)}." if worst else NOTHING_IN_COMMON


def failures(change: Change) -> tuple[str, str, str] | None:
    """The shares that failed before and after, and the change in words, if any did."""
    if not (change.failed_change and change.before.failed + change.after.failed):
        return None
    old, new = (f"{100 * x.failed / x.count:.3g}%" for x in (change.before, change.after))
    return old, new, _points(change.failed_change)


def _points(interval: Interval | None) -> str:
    low, high = interval or (0, 0)
    return f"95%: {100 * low:+.3g} to {100 * high:+.3g} points"


def figures(change: Change) -> Iterator[tuple[str, float | None, float | None, str]]:
    """The median and the p99: each one's name, before, after, and change in words."""
    before, after = change.before, change.after
    for name, old, new, interval in (
        ("median", before.p50_ms, after.p50_ms, change.p50_change),
        ("p99", before.p99_ms, after.p99_ms, change.p99_change),
    ):
        is_known = interval and old and new
        point = f"{new / old - 1:+.0%} " if old and new else ""
        yield (
            name,
            old,
            new,
            f"{point}({_range(interval)})" if is_known else "too few spans to tell",
        )


def _range(interval: Interval | None) -> str:
    return "95%: {:+.0%} to {:+.0%}".format(*interval) if interval else ""


def show(comparison: Comparison, stream: TextIO) -> None:
    page = Page(stream)
    if comparison.simulated:
        page.line(("The GPU in these recordings is simulated.", "bold yellow"))
    for text in warnings(comparison):
        page.line((text, "bold red"))
    is_told = any(_rose(one.failed_change) for one in comparison.changes)
    if _rose(comparison.failed_change) and not is_told:
        page.line((_of_figures(comparison), "bold red"))
    if not comparison.changes:
        page.line((NOTHING_IN_COMMON, "bold"))
    for change in comparison.changes:
        before, after = change.before, change.after
        failed = ""
        if before.failed or after.failed:
            failed = f"; {before.failed:,} and {after.failed:,} failed"
        style = "bold red" if _rose(change.failed_change) else _STYLES.get(change.verdict, "bold")
        page.line(
            (title(change), style),
            f"  ({before.count:,} spans before, {after.count:,} after{failed})",
        )
        for name, old, new, words in figures(change):
            page.line(f"{name:7}{ms(old):>9} -> {ms(new):<9}{words}", indent=2)
        if shares := failures(change):
            page.line("failed {:>9} -> {:<9}{}".format(*shares), indent=2)
        what = "one of the slowest" if change.parts_of == "tail" else "a median span"
        # A trace has parts, though too few steps for a verdict.
        has_parts = change.verdict in _STYLES or change.p50_change is None
        for part in change.parts[:_MAX_PARTS] if has_parts else ():
            amount, where = ms(part.change_ms, "+"), profiles.where(part.site)
            text = f"{amount:>9}  {profiles.title(part.part)}, in {what}{where and ': '}{where}"
            page.line(text, indent=9)
    for text in comparison.remarks:
        page.line((text, "dim"))
    for text in comparison.unobserved:
        page.line((f"not observed: {text}", "dim"))


def gate(comparison: Comparison, most_share: float) -> tuple[int, str]:
    """The exit status and its reason. Rare names and a p99's wide interval do not block it."""
    limit, doubts = f"{most_share * 100:g}%", []
    stuck = [one for one in comparison.never_ended if one.side == "after"]
    hung_before = {x.name for x in comparison.never_ended if x.side == "before" and x.is_hang}
    if hangs := [one for one in stuck if one.is_hang and one.name not in hung_before]:
        return WORSE, _never_ended(hangs[0])
    failed = [(one.name, one.failed_change) for one in comparison.changes]
    for name, interval in [*failed, ("all spans", comparison.failed_change)]:
        if _rose(interval):
            return WORSE, f"The failure rate of {name} rose ({_points(interval)})."
    for change in comparison.changes:
        p50, p99 = change.p50_change, change.p99_change
        for name, interval in (("median", p50), ("p99", p99)):
            if interval and interval[0] > most_share:
                return WORSE, f"The {name} of {change.name} is worse by more than {limit}."
        is_p99_worse = p99 and p99[0] > 0 and sum(p99) / 2 > most_share
        before, after = (side.count - side.failed for side in (change.before, change.after))
        has_dwindled = not p50 and 2 * after < before
        if (p50 and p50[1] > most_share) or is_p99_worse or has_dwindled:
            doubts.append(change.name)
    if comparison.incomplete:
        return CANNOT_TELL, f"{comparison.incomplete[0].removesuffix('.')}. Record it again."
    if stuck:
        return CANNOT_TELL, _never_ended(stuck[0])
    if not comparison.changes:
        return CANNOT_TELL, "Nothing was compared; give two runs of the same job."
    if not any(change.p50_change for change in comparison.changes):
        return CANNOT_TELL, "The runs have too few spans in common to tell; run both for longer."
    if doubts:
        return CANNOT_TELL, f"{doubts[0]} may or may not be worse by over {limit}; run for longer."
    for one in comparison.changes:
        if _may_have_risen(one.failed_change, one.before.failed, one.after.failed):
            return CANNOT_TELL, f"The failure rate of {one.name} may have risen; run for longer."
    return (
        PASSED,
        f"No median or p99 is measurably worse by more than {limit}, and failures did not "
        "measurably rise.",
    )
