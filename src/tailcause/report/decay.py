"""Hangs and trends, as the terminal and the page head them."""

from collections.abc import Sequence

from tailcause.model import units
from tailcause.model.findings import Findings, Hang, Incident, Straggler, Trend
from tailcause.model.tables import SECOND

_WHAT = {"duration": "", "memory": "Memory", "gpu_memory": "GPU memory"}


def hang_headline(hang: Hang, *, is_live: bool = False) -> str:
    length = "" if hang.seconds is None else f" for {units.long_duration(hang.seconds * SECOND)}"
    what = f"The job has made no progress{length}" if is_live else f"The job hung{length}"
    if hang.recovered:
        what = f"The job stalled{length}, and then recovered"
    ranks = hang.ranks_at_fault
    return f"{what}: {units.ranks(ranks)} held up the others." if ranks else f"{what}."


def trend_headline(trend: Trend) -> str:
    what = _WHAT[trend.of] or f"The duration of {trend.name}"
    where = "" if trend.rank is None else f" on rank {trend.rank}"
    return f"{what} grew steadily{where}."


def worst_hangs(findings: Findings) -> list[Hang]:
    """Those that no remark tells of."""
    told = (one for one in findings.hangs if not one._has_remark)
    return sorted(told, key=lambda one: (one.recovered, -(one.seconds or 0)))


def is_of_hang(one: Incident | Straggler, hangs: Sequence[Hang]) -> bool:
    """Whether it only tells one of those again."""
    evidence = one.evidence if isinstance(one, Straggler) else one.causes[0].evidence
    return any(hang.evidence[:1] == evidence[:1] for hang in hangs)


def leading_trends(trends: Sequence[Trend]) -> list[tuple[Trend, int]]:
    """One of each kind, with how many more there are. All ranks slow down when one does."""

    def order(one: Trend) -> tuple[bool, float]:
        return one.cause in ("peer", "unknown"), one.limit_in_s or 0

    kinds = ([one for one in trends if one.of == of] for of in ("memory", "gpu_memory", "duration"))
    return [(min(same, key=order), len(same) - 1) for same in kinds if same]
