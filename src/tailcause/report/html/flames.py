"""Python stacks as flame graphs, with a table of the lines that took the time."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import takewhile

from tailcause.model import units
from tailcause.model.findings import Hang
from tailcause.model.state_times import Stacks, StateTimes
from tailcause.report.html.words import capital, ms

_MIN_SHARE, _GROWN_TIMES, _MAX_LINES, _MAX_GROUPS = 0.02, 1.5, 6, 6
_LOADER_SHARE = 0.25  # of a span: a shorter wait for a batch is not worth a graph
_TRUNK_FRAMES = 3
_IMPORTS, _UNSAMPLED = "importing modules (no stack sampled)", "no stack sampled"
_FRAME = re.compile(r"(.+) (\([^()]*:\d+\))", re.DOTALL)
_LEFT_OUT = re.compile(r"\((\d+) more\)")

Path = tuple[str, ...]  # outermost first


@dataclass(frozen=True)
class Box:
    """`left` and `width` are shares of the graph's width."""

    function: str
    place: str  # its file and line, or empty where it is no frame
    depth: int
    left: float
    width: float
    amount: str
    is_marked: bool


@dataclass(frozen=True)
class Graph:
    title: str
    boxes: list[Box]


@dataclass(frozen=True)
class Line:
    """The innermost line of the user's own code. Times are for one span."""

    frame: str
    inside: str  # the library's frame that most of it was spent in, if any
    ms: float
    normal_ms: float | None


@dataclass(frozen=True)
class Flames:
    graphs: list[Graph]
    lines: list[Line]


def of_spans(times: StateTimes, title: str = "Slow") -> Flames | None:
    """What grew is marked, where there are normal spans to tell by."""
    sides = times.slow_stacks, times.normal_stacks, times.loader_stacks
    slow, normal, loader = (_by_path(one, times.spans) for one in sides)
    if sum(loader.values()) < _LOADER_SHARE * sum(times.slow_ms.values()) / times.spans:
        loader = {}
    slow, normal, loader = *_with_callers(slow, normal), *_with_callers(loader)
    if not (slow or loader):
        return None
    before = _under(normal)
    grown = {
        path
        for path, own_ms in _under(slow).items()
        if normal and own_ms > _GROWN_TIMES * before.get(path, 0) and path != (_UNSAMPLED,)
    }
    titles = title, "Normal", "A loader worker, while the step waited for a batch"
    graphs = [
        Graph(f"{text}: {ms(sum(paths.values()))}, from {_samples(side)}", _boxes(paths, marked))
        for text, side, paths, marked in zip(
            titles, sides, (slow, normal, loader), (grown, (), ()), strict=True
        )
        if paths
    ]
    return Flames(graphs, _lines(times))


def of_hang(hang: Hang) -> Flames | None:
    """A graph for each group, or one rank in a thousand would not be seen."""
    graphs = []
    for group in hang.groups[:_MAX_GROUPS]:
        if group.site and group.site.stack:
            who = units.ranks(group.ranks) if group.ranks else "the job"
            path, is_at_fault = group.site.stack[::-1], set(group.ranks) & set(hang.ranks_at_fault)
            own = [x for x in _prefixes(path) if x[-1] == group.site._frame]
            boxes = _boxes({path: 1}, own if is_at_fault or not hang.groups[1:] else (), _nothing)
            step = "" if group.step is None else f", after step {group.step:,}"
            blame = " (at fault)" if is_at_fault else ""
            graphs.append(Graph(capital(who + step + blame), boxes))
    return Flames(graphs, []) if graphs else None


def _nothing(_: float) -> str:
    return ""


def _samples(stacks: Stacks) -> str:
    return units.counted(max(round(stacks.samples), 1), "sample")


def _by_path(stacks: Stacks, spans: int) -> dict[Path, float]:
    """Empty if no stack is known."""
    found: dict[Path, float] = defaultdict(float)
    for stack, own_ms in stacks.ms.items():
        found[stack.frames[::-1] if stack else (_UNSAMPLED,)] += own_ms / spans
    if stacks.imports_ms:
        found[(_IMPORTS,)] = stacks.imports_ms / spans
        found[(_UNSAMPLED,)] -= stacks.imports_ms / spans
    return found if any(stacks.ms) else {}


def _with_callers(*sides: dict[Path, float]) -> list[dict[Path, float]]:
    """A deep stack was kept without some of its frames, and would stand apart from its like.
    Another stack that has the same frames at the same depths has them. The callers that all stacks
    share say little, so only the last few stay."""
    whole = [x for paths in sides for x in paths if not any(map(_LEFT_OUT.fullmatch, x))]
    callers = {(at, path[at : at + 2]): path[:at] for path in whole for at in range(len(path))}

    def completed(path: Path) -> Path:
        for at, cut in enumerate(map(_LEFT_OUT.fullmatch, path)):
            found = cut and callers.get((at + int(cut[1]), path[at + 1 : at + 3]))
            if found and found[:at] == path[:at]:
                return completed(found + path[at + 1 :])
        return path

    stacks = [completed(x) for paths in sides for x in paths if x[0] not in (_IMPORTS, _UNSAMPLED)]
    shared = len(list(takewhile(lambda row: len(set(row)) == 1, zip(*stacks, strict=False))))
    hidden = shared - _TRUNK_FRAMES if len(set(stacks)) > 1 and shared > 2 * _TRUNK_FRAMES else 0
    found = [defaultdict[Path, float](float) for _ in sides]
    for paths, merged in zip(sides, found, strict=True):
        for path, amount in zip(map(completed, paths), paths.values(), strict=True):
            is_cut = 0 < hidden < len(path)
            merged[(f"({hidden} more)", *path[hidden:]) if is_cut else path] += amount
    return [dict(one) for one in found]


def _prefixes(path: Path) -> list[Path]:
    return [path[: depth + 1] for depth in range(len(path))]


def _under(paths: Mapping[Path, float]) -> dict[Path, float]:
    found: dict[Path, float] = defaultdict(float)
    for path, amount in paths.items():
        for prefix in _prefixes(path):
            found[prefix] += amount
    return found


def _boxes(
    paths: Mapping[Path, float], marked: Collection[Path], words: Callable[[float], str] = ms
) -> list[Box]:
    under, whole = _under(paths), sum(paths.values()) or 1
    boxes, next_left = [], {(): 0.0} | dict[Path, float]()
    for path in sorted(path for path, amount in under.items() if amount >= _MIN_SHARE * whole):
        left, width = next_left[path[:-1]], under[path] / whole
        next_left[path], next_left[path[:-1]] = left, left + width
        found = _FRAME.fullmatch(path[-1])
        function, place = found.groups() if found else (path[-1], "")
        amount = words(under[path])
        boxes.append(Box(function, place, len(path) - 1, left, width, amount, path in marked))
    return boxes


def _lines(times: StateTimes) -> list[Line]:
    """What grew most comes first."""

    def by_line(stacks: Stacks) -> dict[str, dict[str, float]]:
        found: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for stack, own_ms in stacks.ms.items():
            if stack:
                inside = stack.frames[0] if stack.own else ""
                found[stack.frames[stack.own]][inside] += own_ms / times.spans
        return found

    slow, normal, lines = by_line(times.slow_stacks), by_line(times.normal_stacks), []
    has_normal = bool(normal)
    for frame, parts in slow.items():
        own_ms, inside = sum(parts.values()), max(parts, key=parts.__getitem__)
        normal_ms = sum(normal[frame].values()) if has_normal else None
        lines.append(Line(frame, inside if parts[inside] > own_ms / 2 else "", own_ms, normal_ms))
    least_ms = _MIN_SHARE * sum(times.slow_stacks.ms.values()) / times.spans
    large = (line for line in lines if line.ms >= least_ms)
    return sorted(large, key=lambda line: (line.normal_ms or 0) - line.ms)[:_MAX_LINES]
