"""A service level objective: the share of requests that must succeed within some time."""

import re
from dataclasses import dataclass

from tailcause.model.errors import InputError
from tailcause.model.tables import MS, SECOND

_TEXT = re.compile(r"\s*(\d+(?:\.\d+)?)\s*%\s*(?:<=?|≤)\s*(\d+(?:\.\d+)?)\s*(ms|s)\s*", re.I)


@dataclass(frozen=True)
class Objective:
    percent: float
    limit_ns: float

    @staticmethod
    def of(text: str) -> "Objective":
        found = _TEXT.fullmatch(text)
        if not (found and 0 < float(found[1]) < 100 and float(found[2]) > 0):
            raise InputError(
                f'--slo is {text!r}; give a percentage under 100% and a latency, as in "99% < '
                '500ms".'
            )
        return Objective(float(found[1]), float(found[2]) * (MS if found[3][1:] else SECOND))

    @property
    def budget(self) -> float:
        """The share that may miss it."""
        return 1 - self.percent / 100

    def __str__(self) -> str:
        return f"{self.percent:g}% < {self.limit_ns / MS:g}ms"
