"""Finds the JSON objects in a text: one on each line, one after another, or in arrays."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from tailcause.model.errors import InputError

Record = dict[str, Any]
# Gives the rows that an object holds, or their columns.
Expand = Callable[[Record], Iterable[Record] | dict[str, list[Any]]]
_COMMENT = r"(?:#|//|```).*"
_FIRST = re.compile(rf"(?:\s*{_COMMENT}\n){{0,50}}\s*(?=\{{|\[\s*(?:\[\s*)?\{{)")
_BETWEEN = re.compile(rf"[\s,\]]*(?:(?:{_COMMENT}|\[(?=\s*[\[\]{{]))[\s,\]]*){{0,1000}}")
_BATCH_CHARS = 1 << 19


@dataclass
class Batch:
    """Some objects with their lines, and the lines that hold none."""

    records: list[Record] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    other_lines: list[int] = field(default_factory=list)
    cut_line: int = 0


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
        raise InputError(f"{path} is nested too deeply to be a trace; check the file.") from None
    except ValueError as error:
        raise InputError(f"{path} is not whole JSON ({error}); write it again.") from None
    return found


def batches(path: Path, text: str, line: int = 1) -> Iterator[Batch]:
    """A program's other output may be among the objects, and the last may be cut."""
    decode, skip = json.JSONDecoder(strict=False).raw_decode, _BETWEEN.match
    is_first, at = line == 1, 0
    for batch, at, line in _slices(text, line):  # noqa: B007, B020
        is_first = False
        yield batch
    batch, counted_to, full_at = Batch(), at, at + _BATCH_CHARS
    while (gap := skip(text, at)) and (begin := gap.end()) < len(text):
        line, counted_to = line + text.count("\n", counted_to, begin), begin
        if begin > full_at:
            yield batch
            batch, full_at = Batch(), begin + _BATCH_CHARS
        if text[begin] != "{":
            if begin == at or not skip(text, begin)[0]:  # type: ignore[index]
                batch.other_lines.append(line)
                begin = text.find("\n", begin) + 1 or len(text)
            at = begin
            continue
        try:
            record, at = decode(text, begin)
        except (ValueError, RecursionError) as error:
            is_deep = isinstance(error, RecursionError)
            stop = getattr(error, "pos", begin)
            if is_first or is_deep or text.find("\n", stop) >= 0 or text[-1] == "\n":
                why = "it is nested too deeply" if is_deep else getattr(error, "msg", error)
                raise InputError(
                    f"{path}, line {line}: this is not a JSON object ({why}); fix or remove it."
                ) from None
            batch.cut_line = line
            break
        batch.records.append(record)
        batch.lines.append(line)
        is_first = False
    yield batch


def _slices(text: str, line: int) -> Iterator[tuple[Batch, int, int]]:
    """The quick way through a long array, for as long as its items take equally many lines. A
    slice that ends inside an item is no JSON. Also gives the place and the line after each."""
    if len(text) < 2 * _BATCH_CHARS or not (opening := re.match(r"\s*\[\s*", text)):
        return
    at, line = opening.end(), line + opening[0].count("\n")
    try:
        end = json.JSONDecoder().raw_decode(text, at)[1]
        if not (joint := re.compile(r"[}\]](\s*,\s*)[^:]{1,99}:").match(text, end - 1)):
            return
        lines_each = text.count("\n", at, joint.end(1))
        while end := text.find(joint[0], at + _BATCH_CHARS) + 1:
            items, after = json.loads(f"[{text[at:end]}]"), end + len(joint[1])
            lines = [line + lines_each * n for n in range(len(items) + 1)]
            if lines[-1] != line + text.count("\n", at, after):
                return
            at, line = after, lines.pop()
            if set(map(type, items)) == {list}:
                lines = list(chain.from_iterable(map(repeat, lines, map(len, items))))
                items = list(chain.from_iterable(items))
            if set(map(type, items)) != {dict}:
                return
            yield Batch(items, lines), at, line
    except (ValueError, RecursionError):
        return


def objects(value: Any) -> Iterable[Record]:
    """Those in what should be a list of them."""
    return [one for one in value if type(one) is dict] if type(value) is list else ()
