"""Finds the JSON objects in a text: one on each line, one after another, or in arrays."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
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
    batch, is_first, at, counted_to, full_at = Batch(), line == 1, 0, 0, _BATCH_CHARS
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


def objects(value: Any) -> Iterable[Record]:
    """Those in what should be a list of them."""
    return [one for one in value if type(one) is dict] if type(value) is list else ()
