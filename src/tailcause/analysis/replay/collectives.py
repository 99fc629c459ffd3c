"""Ranks end each step together, so a step is as long as the slowest one's own time, and then the
collective. A part is gained only if it goes on that rank, and only until another is the slowest."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from tailcause.model import thresholds as T
from tailcause.model.profiles import Prediction, Share, SpanProfile
from tailcause.model.tables import Floats, Phase
from tailcause.model.verdicts import JobId

_FOR_OTHERS = ("network", "peer")


def together(
    profiles: Sequence[SpanProfile], jobs: Collection[JobId], size: int
) -> list[SpanProfile]:
    """Gives the profiles of those `size` ranks the median without each part on all of them."""
    by_name, found = defaultdict(list), list(profiles)
    for at, one in enumerate(profiles):
        if one.job in jobs and one.typical:
            by_name[one.name].append(at)
    for places in by_name.values():
        ranks = [profiles[at] for at in places]
        p50s_ns = [_p50_ns(one) for one in ranks]
        # A rank that was not examined may be the next slowest.
        if len(ranks) == size and np.ptp(p50s_ns) < T.CLOSE_SHARE * max(p50s_ns):
            for at, one in zip(places, ranks, strict=True):
                found[at] = replace(one, typical=tuple(_replayed(x, ranks) for x in one.typical))
    return found


def _replayed(share: Share, ranks: list[SpanProfile]) -> Share:
    if share.if_alone is None or share.part in _FOR_OTHERS:
        return share
    alike = (one for rank in ranks for one in rank.typical if one.part == share.part)
    if any(one.if_alone is None and one.ns > T.MINOR_SHARE * share.ns for one in alike):
        return share  # that rank could not be replayed, and would gain too
    waits_ns = np.array([_wait_ns(one) for one in ranks])
    own_ns = np.array([_without_ns(one, share.part) for one in ranks]) - waits_ns[:, None]
    # The rank that comes last waits only for the collective itself.
    ns, low_ns, high_ns = (own_ns.max(axis=0) + waits_ns.min()).tolist()
    if not Prediction(ns, (low_ns, high_ns)).is_gain(min(map(_p50_ns, ranks))):
        return share
    return replace(share, p50_without_ns=ns, without_range_ns=(low_ns, high_ns))


def _p50_ns(rank: SpanProfile) -> float:
    return rank.percentiles.p50_ns if rank.percentiles else 0


def _wait_ns(rank: SpanProfile) -> float:
    on_gpu_ns = sum(one.ns for one in rank.phases if one.phase == Phase.COMMUNICATION)
    return max(on_gpu_ns, sum(one.ns for one in rank.typical if one.part in _FOR_OTHERS))


def _without_ns(rank: SpanProfile, part: str) -> Floats:
    """The likeliest, the least and the most. A rank that lacks the part varies all the same."""
    for share in sorted(rank.typical, key=lambda one: one.part != part):
        if (own := share.if_alone) and share.part in (part, *_FOR_OTHERS):
            kept_ns = share.ns if share.part != part else 0
            return np.array([ns + kept_ns for ns in (own.ns, *own.range_ns)])
    return np.array([p50_ns := _p50_ns(rank), p50_ns, p50_ns])
