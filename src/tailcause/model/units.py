"""Quantities as people read them."""

from tailcause.model.tables import MS, SECOND


def duration(ns: float) -> str:
    if abs(ns) >= SECOND:
        return f"{ns / SECOND:.2f} s"
    return f"{ns / MS:.0f} ms" if abs(ns) >= 10 * MS else f"{ns / MS:.2g} ms"


def size(count_bytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count_bytes >= factor:
            return f"{count_bytes / factor:.1f} {unit}"
    return f"{count_bytes:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
