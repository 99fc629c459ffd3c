"""Profiles in words, for the terminal and the page."""

from collections.abc import Sequence

from tailcause.model.causes import CAUSES
from tailcause.model.findings import (
    Findings,
    Incident,
    Load,
    Profile,
    Site,
    TailCause,
    TokenGaps,
    TypicalPart,
)
from tailcause.model.kinds import Interval
from tailcause.model.tables import MS
from tailcause.model.units import counted, duration
from tailcause.report.page import Page
from tailcause.report.summary import is_urgent, named, shown_name

_TITLES = {
    "cpu": "own code",
    "gpu": "GPU",
    "disk": "disk",
    "network": "network",
    "sleep": "asleep",
    "input_pipeline": "waiting for data",
    "cpu_contention": "waiting for a CPU",
    "queueing": "queued",
    "peer": "waiting for another process",
    "unknown": "unknown",
}
_WORK = ("cpu", "gpu", "unknown", "sleep")  # the job may well mean to spend these
_LEAST_SHARE, _BOUND_SHARE, _MAX_CAUSES = 0.05, 0.3, 3
_LONG_TAIL_MS = 40
_LEAST_PHASE_SHARE, _LEAST_TAIL_SHARE = 0.01, 0.25  # of the median


def ms(value_ms: float | None, sign: str = "") -> str:
    if value_ms is None:
        return "-"
    text = f"{round(value_ms, 3):.3g} ms" if abs(value_ms) < 100 else duration(value_ms * MS)
    return sign + text if value_ms > 0 else text


def between(range_ms: Interval) -> str:
    return " to ".join(dict.fromkeys(map(ms, range_ms)))


def title(part: str) -> str:
    return _TITLES.get(part) or next(e.title for name, e in CAUSES.items() if name == part)


def where(site: Site | None) -> str:
    if site is None:
        return ""
    what = " on ".join(filter(None, (site.call, site.object)))
    return ", in ".join(filter(None, (what, site._frame)))


def costliest(profiles: Sequence[Profile]) -> list[Profile]:
    """Ranks do the same work, so the one that waits most stands for the others."""

    def rank_order(one: Profile) -> tuple[bool, float, int]:
        own = (part.ms for part in one.typical if part.part not in (*_WORK, "network", "peer"))
        is_waiting = (wait_ms := max(own, default=0)) > _BOUND_SHARE * (one.p50_ms or 0)
        return not one.typical, -wait_ms if is_waiting else 0, one.rank or 0

    ranked: dict[str, Profile] = {}
    for one in sorted((one for one in profiles if one.rank is not None), key=rank_order):
        ranked.setdefault(one.name, one)
    every = [*(one for one in profiles if one.rank is None), *ranked.values()]
    return sorted(every, key=lambda one: -one.count * (one.p50_ms or 0))


def main_wait(profile: Profile) -> TypicalPart | None:
    """The largest part of a usual span that is not its work."""
    waits = (one for one in profile.typical if one.part not in _WORK)
    return next((one for one in waits if one.ms >= _LEAST_SHARE * (profile.p50_ms or 0)), None)


def steady_loss(findings: Findings) -> tuple[Profile, TypicalPart] | None:
    """The wait in every span, where it is large and costs more than all incidents together."""
    waits = [(one, wait) for one in costliest(findings.profiles) if (wait := main_wait(one))]
    if not waits or findings.stragglers or any(map(is_urgent, findings.incidents)):
        return None
    profile, wait = max(waits, key=lambda pair: pair[0].count * pair[1].ms)
    # A start-up comes once, however long the job runs.
    own = (x for x in findings.incidents if x.rank == profile.rank and not _is_start_up(x))
    is_more = profile.count * wait.ms > sum(one.excess_ms for one in own)
    return (profile, wait) if is_more and wait.ms > _BOUND_SHARE * (profile.p50_ms or 0) else None


def _is_start_up(incident: Incident) -> bool:
    return incident.slow_spans == 1 and incident.causes[0].cause == "cold_start"


def headline(profile: Profile, wait: TypicalPart) -> str:
    share = f"{wait.ms / (profile.p50_ms or wait.ms):.0%}"
    if wait.part == "input_pipeline":
        spent = f"{share} of a usual {profile._noun} is spent waiting for data"
        return f"{profile.name} is input-bound: {spent}."
    return (
        f"{share} of a usual {shown_name(profile.name)} is spent on one wait: {title(wait.part)}."
    )


def figures(profile: Profile) -> str:
    count = counted(profile.count, profile._noun)
    if profile.failed:
        count += f", {profile.failed:,} failed"
    if profile.p50_ms is None:
        is_scraped = profile.source == "metrics"
        return f"{count}, with no percentiles from scraped metrics" if is_scraped else count
    p50, p99, most = map(ms, (profile.p50_ms, profile.p99_ms, profile.max_ms))
    return f"{count}   median {p50}   p99 {p99}   max {most}"


def gpu_shares(profile: Profile) -> str:
    parts = profile.gpu_time or ()
    whole_ms = sum(one.ms for one in parts) or 1
    return "   ".join(f"{one.ms / whole_ms:.0%} {one.part}" for one in parts)


def phase_times(profile: Profile) -> str:
    least_ms = _LEAST_PHASE_SHARE * (profile.p50_ms or 0)
    return "   ".join(f"{ms(x.ms)} {x.phase}" for x in profile.phases or () if x.ms >= least_ms)


def gpu_idling(profile: Profile) -> str:
    if profile.gpu_idle_ms is None:
        return "unknown; it needs NVML utilisation data for at least 1 s of normal steps"
    whole_ms = profile.p50_ms or 1
    idle = [(x.gpu_idle_ms or 0, x.phase, x.cause) for x in profile.phases or () if x.cause]
    is_partial = any(one.gpu_idle_ms is None for one in profile.phases or ())
    share = f"{'at least ' if is_partial else ''}{profile.gpu_idle_ms / whole_ms:.0%}"
    reasons = ", ".join(
        f"{ms(idle_ms)} in {phase} ({title(cause)})"
        for idle_ms, phase, cause in sorted(idle, reverse=True)[:_MAX_CAUSES]
        if idle_ms
    )
    return f"{share} of a usual step{reasons and ': '}{reasons}"


def part_words(part: TypicalPart) -> str:
    gain = f"without it, median {between(part.without_range_ms)}" if part.without_range_ms else ""
    return "; ".join(filter(None, (where(part.site), gain)))


def tail_words(cause: TailCause) -> str:
    who = f"from {named(cause.culprit)}" if cause.culprit else ""
    gain = f"without it, p99 {between(cause.without_range_ms)}" if cause.without_range_ms else ""
    why = cause.evidence[0] if cause.cause == "unknown" and cause.evidence else ""
    is_total = "ms" in why or why[:1].isdigit()  # of all the spans, beside a figure for each
    return "; ".join(filter(None, (who, where(cause.site), gain, "" if is_total else why)))


def load_words(load: Load) -> str:
    words = f"{load.per_s:,.{0 if load.per_s >= 10 else 2}f} requests a second"
    if load.utilisation is None or load.capacity_per_s is None:
        return words
    place = f" (mostly in {frame})" if (frame := load.site and load.site._frame) else ""
    doubt = "" if load._is_main_part else ", unless a pool or a dependency saturates first"
    most = f"{load.capacity_per_s:,.{0 if load.capacity_per_s >= 10 else 1}f}"
    used = f"{load.utilisation:.0%} of {load.bottleneck}{place}"
    return f"{words} use {used}; capacity is about {most} a second{doubt}"


def gap_words(gaps: TokenGaps) -> str:
    words = f"usually {ms(gaps.usual_ms)}"
    words += "" if gaps.longest_ms is None else f", the longest {ms(gaps.longest_ms)}"
    if gaps.stalled:
        words += f"; {gaps.stalled:,} of {counted(gaps.answers, 'response')} stalled"
        words += f", for about {ms(gaps.stall_ms)}"
    return words


def _is_long_sleep(part: TypicalPart, profile: Profile) -> bool:
    return part.part == "sleep" and part.ms > _BOUND_SHARE * (profile.p50_ms or 0)


def show(
    page: Page,
    profile: Profile,
    *,
    with_host: bool = False,
    is_brief: bool = False,
    shows_all: bool = False,
    with_advice: bool = False,
) -> None:
    place = [profile.host] if with_host else []
    if profile.rank is not None:
        place.append(f"rank {profile.rank}")
    page.line(
        (shown_name(profile.name), "bold"), *(f"  {text}" for text in (*place, figures(profile)))
    )
    if profile.token_gaps:
        page.line(("token gaps      ", "dim"), gap_words(profile.token_gaps), indent=2)
    if is_brief:
        return
    large = [one for one in profile.typical if one.ms >= _LEAST_SHARE * (profile.p50_ms or 0)]
    if large:
        parts = "   ".join(f"{ms(one.ms)} {title(one.part)}" for one in large)
        page.line((f"a usual {profile._noun:8}", "dim"), parts, indent=2)
        first = main_wait(profile) or large[0]
        # A sleep may be meant, but when it is much of a span its line is worth knowing.
        for part in (one for one in large if one is first or _is_long_sleep(one, profile)):
            if words := part_words(part):
                page.line(f"{title(part.part)}: {words}", indent=18)
            is_large = part.part != "unknown" and part.ms > _BOUND_SHARE * (profile.p50_ms or 0)
            if with_advice and part.advice and is_large:
                page.line(("try: ", "dim"), part.advice, indent=18)
    if profile.phases:
        page.line(("step phases     ", "dim"), phase_times(profile), indent=2)
        page.line(("GPU idle        ", "dim"), gpu_idling(profile), indent=2)
    if profile.gpu_time:
        page.line(("on the GPU      ", "dim"), gpu_shares(profile), indent=2)
    least_ms = 0 if shows_all else _LEAST_TAIL_SHARE * (profile.p50_ms or 0)
    tail = [cause for cause in profile.tail if (cause.excess_ms or 0) >= least_ms]
    for number, cause in enumerate(tail[:_MAX_CAUSES]):
        words = tail_words(cause)
        page.line(
            ("the slowest 1%  " if not number else " " * 16, "dim"),
            f"{ms(cause.excess_ms, '+')}  ",
            (cause.cause, "bold red"),
            f"{words and ': '}{words}",
            indent=2,
        )
    if with_advice and tail and tail[0].cause != "unknown" and _has_long_tail(profile):
        page.line(("try: ", "dim"), tail[0].advice, indent=18)


def _has_long_tail(profile: Profile) -> bool:
    return (profile.tail[0].excess_ms or 0) > max(_LONG_TAIL_MS, 2 * (profile.p50_ms or 0))
