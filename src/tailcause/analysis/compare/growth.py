"""What samples of the slow side show more of than those of the reference, beyond chance."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tailcause.model import thresholds as T

_SITE_SIGMAS = 2.5  # of a count of samples: about one chance in a hundred

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


class Amount(NamedTuple):
    """Weighted as the side's spans are. A wait that was timed counts as many samples."""

    ns: float
    samples: float


@dataclass(frozen=True)
class Growth(Generic[_Item]):
    """`unseen_ns` is the reference's time that has no sample, and so could be anything's."""

    slow: dict[_Item, Amount]
    usual: dict[_Item, Amount]
    unseen_ns: float = 0

    def where(self, keep: Callable[[_Item], object]) -> "Growth[_Item]":
        slow, usual = ({x: n for x, n in s.items() if keep(x)} for s in (self.slow, self.usual))
        return Growth(slow, usual, self.unseen_ns)

    @property
    def ns(self) -> float:
        return max(_total(self.slow).ns - _total(self.usual).ns - self.unseen_ns, 0)

    def by(self, keys: Callable[[_Item], Iterable[_Key]]) -> dict[_Key, float]:
        """An item may count for several keys, or for none."""
        slow, usual = _summed(self.slow, keys), _summed(self.usual, keys)
        whole, (usual_ns, usual_samples) = _total(self.slow), _total(self.usual)
        # What the reference's samples happened to miss may still take as long as one of them.
        missed_ns = self.unseen_ns + usual_ns / max(usual_samples, 1)
        grown = {}
        for key, (ns, samples) in slow.items():
            before_ns = usual[key][0]
            chance = min((before_ns + missed_ns) / max(whole.ns, 1), 1)
            expected = chance * whole.samples
            spread = (expected * (1 - chance)) ** (1 / 2)
            if samples > expected + _SITE_SIGMAS * spread + 1 / 2:
                grown[key] = ns - before_ns - self.unseen_ns
        return {key: ns for key, ns in grown.items() if ns > 0}

    def of_those(self, keep: Callable[[_Item], object]) -> float:
        """What they grew by together, or 0 if that may be chance."""
        return self.by(lambda item: [bool(keep(item))]).get(True, 0)

    def leader(self, key: Callable[[_Item], _Key]) -> _Key | None:
        """An empty key is not known, and leads nothing."""
        grown = self.by(lambda item: filter(None, [key(item)]))
        best = max(grown, key=grown.__getitem__, default=None)
        return best if best is not None and grown[best] >= T.LEADER_SHARE * self.ns else None


def _total(amounts: dict[_Item, Amount]) -> Amount:
    return Amount(sum(x.ns for x in amounts.values()), sum(x.samples for x in amounts.values()))


def _summed(
    amounts: dict[_Item, Amount], keys: Callable[[_Item], Iterable[_Key]]
) -> dict[_Key, list[float]]:
    sums: dict[_Key, list[float]] = defaultdict(lambda: [0, 0])
    for item, (ns, samples) in amounts.items():
        for key in keys(item):
            total = sums[key]
            total[0], total[1] = total[0] + ns, total[1] + samples
    return sums
