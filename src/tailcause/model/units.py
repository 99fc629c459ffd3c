"""Quantities as people read them."""

from collections.abc import Iterable, Sequence

from tailcause.model.tables import MS, SECOND

RELATIVE_BELOW_S = 6e8  # earlier times come from a log that counts from its own start


def duration(ns: float) -> str:
    if ns >= 1000 * SECOND:
        return long_duration(ns)
    if abs(ns) >= SECOND:
        return f"{ns / SECOND:.2f} s"
    return f"{ns / MS:.0f} ms" if abs(ns) >= 10 * MS else f"{ns / MS:.2g} ms"


def long_duration(ns: float) -> str:
    """To about two digits, up to days."""
    seconds = ns / SECOND
    for unit, each_s in (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * each_s:
            return f"{seconds / each_s:,.{int(seconds < 10 * each_s)}f} {unit}"
    return duration(ns)


def size(count_bytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= factor:
            return f"{count_bytes / factor:.1f} {unit}"
    return f"{count_bytes:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def runs(numbers: Iterable[int]) -> list[str]:
    """As in "0-3" and "8"."""
    found: list[list[int]] = []
    for number in sorted(set(numbers)):
        if found and number == found[-1][1] + 1:
            found[-1][1] = number
        else:
            found.append([number, number])
    return [str(first) if first == last else f"{first}-{last}" for first, last in found]


def ranks(numbers: Iterable[int]) -> str:
    """As in "ranks 0-3, 8"."""
    every = set(numbers)
    return f"{'rank' if len(every) == 1 else 'ranks'} {some(runs(every), 8)}"


def some(texts: Sequence[str], most: int = 3) -> str:
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")
