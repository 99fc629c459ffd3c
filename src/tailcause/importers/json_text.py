"""Finds the JSON objects in a text: one on each line, one after another, or in arrays."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tailcause.importers.sheet import CUT, Skip
from tailcause.model.errors import InputError

Record = dict[str, Any]
# Gives the rows that an object holds, or their columns.
Expand = Callable[[Record], Iterable[Record] | dict[str, list[Any]]]
_COMMENT = r"(?:#|//|```).*"
_FIRST = re.compile(rf"(?:\s*{_COMMENT}\n){{0,50}}\s*(?=\{{|\[\s*(?:\[\s*)?\{{)")
_BETWEEN = re.compile(rf"[\s,\]]*(?:(?:{_COMMENT}|\[(?=\s*[\[\]{{]))[\s,\]]*){{0,1000}}")
_BATCH_CHARS = 1 << 19


class Batch(NamedTuple):
    """Some objects with their lines."""

    records: list[Record]
    lines: list[int]
    skipped: tuple[Skip, ...] = ()


def start_of(text: str) -> int | None:
    """Where the JSON begins, below any comments or code fence. None if it is no JSON."""
    return found.end() if (found := _FIRST.match(text)) else None


def document(path: Path, text: str, hook: Callable[[Any], Any] | None = None) -> Any:
    try:
        decoder = json.JSONDecoder(strict=False, object_hook=hook)
        found, end = decoder.raw_decode(text, start_of(text) or 0)
        if (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a trace; export it again.") from None
    except ValueError as error:
        raise InputError(f"{path} is not complete JSON ({error}); export it again.") from None
    return found


def batches(path: Path, text: str, line: int = 1) -> Iterator[Batch]:
    """A program's other output may be among the objects, and the last may be cut."""
    decode, is_first, at, counted_to = json.JSONDecoder(strict=False).raw_decode, line == 1, 0, 0
    records, lines, others, full_at = list[Record](), list[int](), list[int](), _BATCH_CHARS
    cut: tuple[Skip, ...] = ()
    while (gap := _BETWEEN.match(text, at)) and (begin := gap.end()) < len(text):
        line, counted_to = line + text.count("\n", counted_to, begin), begin
        if begin > full_at:
            yield Batch(records, lines)
            records, lines, full_at = [], [], begin + _BATCH_CHARS
        if text[begin] != "{":
            if begin == at:  # or else the gap was too long for one match
                others.append(line)
                begin = text.find("\n", begin) + 1 or len(text)
            at = begin
            continue
        try:
            record, at = decode(text, begin)
        except (ValueError, RecursionError) as error:
            is_deep = isinstance(error, RecursionError)
            is_last = text.find("\n", getattr(error, "pos", begin)) < 0 and text[-1] != "\n"
            if is_first or is_deep or not is_last:
                why = "it is nested too deeply" if is_deep else getattr(error, "msg", error)
                problem = f"this is not a JSON object ({why}); correct or delete it."
                raise InputError(f"{path}, line {line}: {problem}") from None
            cut = (Skip(CUT, 1, line, True),)
            break
        records.append(record)
        lines.append(line)
        is_first = False
    lost = (Skip("lines that are not JSON", len(others), first, True) for first in others[:1])
    yield Batch(records, lines, (*lost, *cut))


def objects(value: Any) -> Iterable[Record]:
    """Those in what should be a list of them."""
    return [one for one in value if type(one) is dict] if type(value) is list else ()
