"""Turns what the user asks about single spans into times, and says why nothing matched."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from tailcause.analysis.node import Options
from tailcause.analysis.queries.singles import Wanted
from tailcause.importers.values import Hints
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.result import Result
from tailcause.model.tables import SECOND, TABLES
from tailcause.pipeline.inputs import Recording
from tailcause.store import reader

MAX_SLOWEST = 1000
_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::(\d\d(?:\.\d+)?))?")
_FROM_START = re.compile(r"\+?(\d{1,8}(?:\.\d*)?) ?s?")


def wanted(slowest: int, id: str | None) -> Wanted:
    if not 0 <= slowest <= MAX_SLOWEST:
        raise InputError(f"--slowest is {slowest}; give a number from 1 to {MAX_SLOWEST}.")
    return Wanted(slowest, None, None if id is None else str(id).strip())


def with_time(
    options: Options, text: str | None, sources: Sequence[Recording], hints: Hints
) -> Options:
    """A time stands for all that would be printed as it: 14:02:11.4 lasts a tenth of a second."""
    if text is None or not sources:
        return options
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
        is_next_day = (
            moment.timestamp() + length_s < first_s
            and (moment + timedelta(1)).timestamp() <= last_s
        )
        at_s = (moment + timedelta(is_next_day)).timestamp()
    elif offset := _FROM_START.fullmatch(text):
        at_s = float(offset[1]) + (first_s if first_s >= units.RELATIVE_BELOW_S else 0)
    else:
        try:
            at_s = (replace(hints, start_time=text).start_ns or 0) / SECOND
        except InputError:
            raise InputError(
                f"--at is {text!r}; give a time such as 14:02:11.4, 2026-01-31T14:02:11Z, Unix "
                f"seconds, or +12.3 from the start. {_covered(sources)}"
            ) from None
    return replace(options, wanted=replace(options.wanted, at=(at_s, at_s + length_s)))


def check_found(
    asked: Wanted, at: str | None, result: Result, sources: Sequence[Recording]
) -> None:
    if at is not None and not any(one.has_the_time for one in result.singles):
        raise InputError(
            f"No span was in progress at {at}. {_covered(sources)} Give a time in a span, or "
            "use --slowest."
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
        return "Tables of ranks have no single spans."
    first, last = (
        f"+{t:.1f} s"
        if t < units.RELATIVE_BELOW_S
        else f"{datetime.fromtimestamp(t).astimezone():%F %T %Z}"
        for t in _period(sources)
    )
    return f"The {'recording' if sources[0].parts else 'log'} covers {first} to {last}."
