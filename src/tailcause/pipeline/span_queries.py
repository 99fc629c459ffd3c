"""Turns the spans and periods that a user asks about into times, and says why nothing matched."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np

from tailcause.analysis.node import Options
from tailcause.analysis.queries.singles import Wanted
from tailcause.importers.values import Hints
from tailcause.model import units
from tailcause.model.clock import ALL_TIME, Period
from tailcause.model.errors import InputError
from tailcause.model.result import Result
from tailcause.model.tables import SECOND, TABLES
from tailcause.pipeline.inputs import Recording
from tailcause.store import reader

MAX_SLOWEST = 1000
_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::(\d\d(?:\.\d+)?))?")
_FROM_EDGE = re.compile(r"([-+]?)(\d{1,8}(?:\.\d*)?) ?([smh]?)")
_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600}


def wanted(slowest: int, id: str | None, step: int | None = None) -> Wanted:
    if not 0 <= slowest <= MAX_SLOWEST:
        raise InputError(f"--slowest is {slowest}; give a number from 1 to {MAX_SLOWEST}.")
    return Wanted(slowest, None, None if id is None else str(id).strip(), step)


def with_time(
    options: Options, text: str | None, sources: Sequence[Recording], hints: Hints
) -> Options:
    if text is None or not sources:
        return options
    return replace(
        options, wanted=replace(options.wanted, at=_moment("--at", text, sources, hints))
    )


def period(
    since: str | None, until: str | None, sources: Sequence[Recording], hints: Hints
) -> Period:
    if since is None and until is None:
        return ALL_TIME
    if not sources:
        raise InputError("--since and --until need a recording or a log; leave them out.")
    first_s, last_s = _period(sources)
    since_s = None if since is None else _moment("--since", since, sources, hints)[0]
    until_s = None if until is None else _moment("--until", until, sources, hints)[0]
    if max(since_s or first_s, first_s) >= min(last_s if until_s is None else until_s, last_s):
        raise InputError(
            f"There is no data between --since and --until. {_covered(sources)} Give times in "
            "that range."
        )
    return since_s, until_s


def _moment(
    flag: str, text: str, sources: Sequence[Recording], hints: Hints
) -> tuple[float, float]:
    """A time stands for all that would be printed as it: 14:02:11.4 lasts a tenth of a second."""
    text, (first_s, last_s) = text.strip(), _period(sources)
    decimals = re.search(r"\d[.,](\d+)\D*(?:[+-]\d\d:?\d\d)?$", text)
    length_s = 10 ** -len(decimals[1]) if decimals else 0 if re.fullmatch(r"\d{12,}", text) else 1
    if clock := _TIME_OF_DAY.fullmatch(text):
        hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        length_s = length_s if clock[3] else 60
        day = datetime.fromtimestamp(first_s, hints.zone).replace(
            hour=0, minute=0, second=0, microsecond=0
        )
        moment = day + timedelta(hours=hours, minutes=minutes, seconds=seconds)
        # On the day on which it is nearest to the recording.
        times_s = ((moment + timedelta(days)).timestamp() for days in (0, 1))
        at_s = min(times_s, key=lambda t: max(first_s - t - length_s, t - last_s, 0))
    elif offset := _FROM_EDGE.fullmatch(text):
        offset_s = float(offset[2]) * _UNITS_S[offset[3]]
        origin_s = first_s if first_s >= units.RELATIVE_BELOW_S else 0
        at_s = last_s - offset_s if offset[1] == "-" else origin_s + offset_s
    else:
        try:
            at_s = (replace(hints, start_time=text).start_ns or 0) / SECOND
        except InputError:
            raise InputError(
                f"{flag} is {text!r}; give a time such as 14:02:11.4, 2026-01-31T14:02:11Z, Unix "
                f"seconds, +12.3 from the start, or -10m from the end. {_covered(sources)}"
            ) from None
    return at_s, at_s + length_s


def check_found(
    asked: Wanted, at: str | None, result: Result, sources: Sequence[Recording]
) -> None:
    if at is not None and not any(one.has_the_time for one in result.singles):
        raise InputError(
            f"No span was in progress at {at}. {_covered(sources)} Give another time, or use "
            "--slowest N."
        )
    if asked.step is not None and not any(
        x.has_the_id and x.slowdown.steps for x in result.singles
    ):
        steps = [one.open().read(["spans"])["spans"]["step"] for one in sources]
        edges = [int(pick(x[x > 0])) - 1 for x in steps if x.any() for pick in (np.min, np.max)]
        raise InputError(
            f"There is no step {asked.step}; give one from {min(edges)} to {max(edges)}."
            if edges
            else "These spans have no step numbers; use --at or --slowest."
        )
    if asked.id is not None and not any(one.has_the_id for one in result.singles):
        ids = [one.open().read(["ids"])["ids"]["id"] for one in sources]
        example = next((own[0].decode(errors="replace") for own in ids if len(own)), None)
        known = f"It has {units.counted(sum(map(len, ids)), 'id')}, such as {example!r}."
        none = "It has no ids; give them with span(id=), traces, or a log's --column id=NAME."
        raise InputError(
            f"No span has the id {asked.id!r}. {_covered(sources)} {known if example else none}"
        )


def _period(sources: Sequence[Recording]) -> tuple[float, float]:
    others = TABLES.keys() - {"clock"}
    times = [reader.read(part, others)["clock"]["wall_ns"] for x in sources for part in x.parts]
    logs = (log for one in sources for log in one.logs)
    times = times or [log.spans[edge] for log in logs for edge in ("start_ns", "end_ns")]
    return min(int(x.min()) for x in times) / SECOND, max(int(x.max()) for x in times) / SECOND


def _covered(sources: Sequence[Recording]) -> str:
    if not sources:
        return "A rank table has no individual spans."
    first, last = (
        f"+{t:.1f} s"
        if t < units.RELATIVE_BELOW_S
        else f"{datetime.fromtimestamp(t).astimezone():%F %T %Z}"
        for t in _period(sources)
    )
    return f"The {'recording' if sources[0].parts else 'log'} covers {first} to {last}."
