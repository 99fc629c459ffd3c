"""Takes the named numbers out of any lines of text, such as `step 10, time: 0.45s`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from tailcause.importers import text_rows
from tailcause.importers.sheet import OTHER_TEXT, Column, Sheet, Skip, heading

_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_DAY = r"\d\d[-/]\d\d|[IWE]\d{4}|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d\d?"
DATE = rf"\d{{4}}[-/]\d\d[-/]\d\d[ T]{_TIME}(?:Z|[-+]\d\d:?\d\d\b)?"
RANK = r"^.{0,60}?\[(?:rank ?|default)(?P<rank>\d{1,6})\]"
_STAMP = re.compile(
    rf"(?P<date>{DATE}|\d\d[-/.]\d\d[-/.]\d{{4}} {_TIME})"
    rf"|(?:^\W{{0,3}}|(?<![\d:])(?:{_DAY}) )(?P<time_of_day>{_TIME})"
)
_NOISE = re.compile(r"\b(?:INFO|DEBUG|WARNING)\b|\d+/\d+ \[[\d:]+<.*")  # a level, or a bar
_WORD, _NUMBER = r"[A-Za-z_][\w/.]{0,40}", r"\d{1,3}(?:,\d{3})+(?!\d)|\d+(?:[.:]\d+)*(?:e[-+]?\d+)?"
_PER = r"(?:ms|s|secs?|seconds)/(?:step|it|iter|batch)|(?:it|iters?|steps?|batch(?:es)?)/s(?:ec)?"
_FIELD = re.compile(
    rf"(?:\b(?<!=)(?P<key>{_WORD}(?: {_WORD}){{0,2}}(?: ?\([a-z/]{{1,8}}\))?)['\"\s:=#\[(]{{1,20}}"
    r"|(?<![\w/.]))"
    rf"(?P<value>{_NUMBER}|nan\b)(?: ?/ *(?P<of>{_NUMBER})(?![/.]))?"
    rf"(?: ?(?P<per>{_PER})\b(?![ :=]*\d)"
    r"|(?P<unit>m ?[\d.]+s| ?(?:ms|s|secs?|seconds|min|m|h))\b(?!/|[:=] ?\d))?"
    r"(?P<mean>(?:,? [\d. ]+/s)? +\( *[\d.]+s?[,)])?"
)
_COUNTED = re.compile(r"(?:^|_)((?:global_)?(?:step|iter|iteration|batch|epoch))$")
_OTHER_WORK = re.compile(r"(?:^|_)(?:e?val|valid|validation|evaluation|test|testing)(?:_|$)")
_NO_COUNT = re.compile(r"sav|checkpoint|max|total|warm|best|num|per|(?:^|_)(?:ms|s|sec|time)_")
_MAX_LINE_CHARS = 2000


def sheets(path: Path, blocks: Iterable[str], needed: str) -> Iterator[Sheet]:
    """Of the lines in which that pattern is found."""
    line, is_wanted = 1, re.compile(needed, re.IGNORECASE).search
    for block in blocks:
        lines, others = list[int](), 0
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for number, text in enumerate(texts := text_rows.plain(block).split("\n"), line):
            if is_wanted(text) and (row := _fields(text[:_MAX_LINE_CHARS])):
                for name, value in row.items():
                    found[name][len(lines)] = value
                lines.append(number)
            elif text.strip():
                others += 1
        columns = {name: cache(partial(_column, found[name], len(lines))) for name in found}
        columns[text_rows.FOLLOWS] = cache(
            partial(text_rows.announced, texts, [n - line for n in lines])
        )
        skipped = (Skip(OTHER_TEXT, others, line),) if others else ()
        yield Sheet(path, columns, np.array(lines, np.int64), skipped)
        line += block.count("\n")


def _column(by_row: dict[int, str], count: int) -> Column:
    return pa.array(list(map(by_row.get, range(count))), pa.string())


def _fields(text: str) -> dict[str, str]:
    row: dict[str, str] = {}
    if rank := re.match(RANK, text):
        row["rank"] = rank[1]
    if stamp := _STAMP.search(text):
        row[stamp.lastgroup or ""] = stamp[stamp.lastindex or 0].replace(",", ".")
        text = f"{text[: stamp.start()]}|{text[stamp.end() :]}"
    for at, one in enumerate(_FIELD.finditer(_NOISE.sub("|", text))):
        name = heading(one["per"]) if one["per"] else _name(one["key"] or "")
        name = name or ("progress" if one["of"] else "")
        if _OTHER_WORK.search(name) and (one["of"] or (at < 3 and "epoch" in name)):
            row["mode"] = "validation"
        if name and name not in row:
            row[name] = one["value"].replace(",", "") + (one["unit"] or "")
            if one["of"] and "epoch" not in name:
                row.setdefault("of", one["of"].replace(",", ""))
            if one["mean"] and "time" in name:  # so the number before it is one step's
                row["is_sample"] = "1"
    return row


@lru_cache(maxsize=4096)
def _name(key: str) -> str:
    """A counter's word may end a sentence."""
    counted = _COUNTED.search(name := heading(key))
    is_own = not (_OTHER_WORK.search(name) or _NO_COUNT.search(name))
    return counted[1] if counted and is_own else name
