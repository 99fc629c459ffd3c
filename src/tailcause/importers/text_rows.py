"""Takes rows out of lines of text. A pattern's named groups are the columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import compress, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from tailcause.importers.sheet import CUT, OTHER_TEXT, Column, Sheet, Skip
from tailcause.model.budgets import phase_in

FOLLOWS = "follows"
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|#033|\^\[|\u241b)\[[\d;]{0,30}m")
_MAX_LINE_CHARS = 20_000  # twice what proxies take by default; a pattern's work is bounded by it


def plain(block: str) -> str:
    """Without colours, and without the spaces that a web page puts in."""
    block = block.replace("\u00a0", " ")
    return _COLOUR.sub("", block) if any(x in block for x in ("[0m", "[39m", "\x1b")) else block


def has(text: str, pattern: str) -> bool:
    return any(map(re.compile(pattern).search, _lines(text)))


def sheets(
    path: Path, blocks: Iterable[str], patterns: Sequence[str], *, are_others_lost: bool
) -> Iterator[Sheet]:
    """The lines that match the first pattern. A later one adds its columns where it matches."""
    first, *more = map(re.compile, patterns)
    line = 1
    for block in blocks:
        texts = _lines(plain(block))
        matches = list(map(first.search, texts))
        is_row = np.fromiter(map(bool, matches), bool, len(texts))
        others = [n for n in np.flatnonzero(~is_row).tolist() if texts[n].strip("` \t")]
        skipped = []
        if others and others[-1] == len(texts) - 1 and are_others_lost:
            skipped.append(Skip(CUT, 1, others.pop() + line, True))
        skipped += [Skip(OTHER_TEXT, len(others), n + line, are_others_lost) for n in others[:1]]
        found = list(filter(None, matches))
        columns = {name: cache(partial(_group, found, name)) for name in first.groupindex}
        columns[FOLLOWS] = cache(partial(announced, texts, np.flatnonzero(is_row).tolist()))
        for pattern in more:
            search = cache(partial(_search, pattern, list(compress(texts, matches))))
            for name in pattern.groupindex:
                columns[name] = cache(partial(lambda get, x: _group(get(), x), search, name))
        yield Sheet(path, columns, np.flatnonzero(is_row) + line, tuple(skipped))
        line += len(texts) - 1


def announced(texts: list[str], rows: list[int]) -> Column:
    """For each row, the first evaluation or checkpoint that the other lines before it tell of."""
    gaps = (texts[before + 1 : at] for before, at in pairwise([-1, *rows]))
    found = (next(filter(None, map(phase_in, gap)), None) if gap else None for gap in gaps)
    return pa.array(list(found), pa.string())


def _lines(text: str) -> list[str]:
    lines = text.split("\n")
    is_long = max(map(len, lines)) > _MAX_LINE_CHARS
    return [one[:_MAX_LINE_CHARS] for one in lines] if is_long else lines


def _search(pattern: re.Pattern[str], texts: list[str]) -> list[re.Match[str] | None]:
    return list(map(pattern.search, texts))


def _group(matches: Sequence[re.Match[str] | None], name: str) -> Column:
    return pa.array([one and one[name] for one in matches], pa.string())
