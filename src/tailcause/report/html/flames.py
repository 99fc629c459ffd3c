"""Python stacks as two flame graphs on one scale: a slow span's, and a normal one's."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tailcause.model.verdicts import StateTimes

_MIN_SHARE, _MAX_DEPTH, _GROWN_TIMES = 0.02, 24, 1.5

Stacks = Mapping[tuple[str, ...], float]


@dataclass(frozen=True)
class Box:
    """`left` and `width` are shares of the graph's width, and times are for one span."""

    frame: str
    depth: int
    left: float
    width: float
    ms: float
    has_grown: bool


def graphs(ledger: StateTimes) -> dict[str, list[Box]]:
    slow, normal = _paths(ledger.slow_stacks_ms), _paths(ledger.normal_stacks_ms)
    whole_ms = max(sum(ledger.slow_stacks_ms.values()), sum(ledger.normal_stacks_ms.values()))
    if not slow:
        return {}
    return {
        "Slow": _boxes(slow, normal, whole_ms, ledger.spans),
        "Normal": _boxes(normal, normal, whole_ms, ledger.spans),
    }


def _paths(stacks: Stacks) -> Stacks:
    """The time under each path from the outermost frame."""
    found: dict[tuple[str, ...], float] = defaultdict(float)
    for frames, ms in stacks.items():
        for depth in range(min(len(frames), _MAX_DEPTH)):
            found[frames[::-1][: depth + 1]] += ms
    return found


def _boxes(paths: Stacks, normal: Stacks, whole_ms: float, spans: int) -> list[Box]:
    boxes, next_left = [], {(): 0.0} | dict[tuple[str, ...], float]()
    for path in sorted(path for path, ms in paths.items() if ms >= _MIN_SHARE * whole_ms):
        left, width = next_left[path[:-1]], paths[path] / whole_ms
        next_left[path], next_left[path[:-1]] = left, left + width
        has_grown = paths[path] > _GROWN_TIMES * normal.get(path, 0)
        boxes.append(Box(path[-1], len(path) - 1, left, width, paths[path] / spans, has_grown))
    return boxes
