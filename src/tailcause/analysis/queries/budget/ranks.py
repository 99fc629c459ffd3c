"""A rank that evaluates or saves alone is late by plan, which is a line of its budget."""

from dataclasses import replace

from tailcause.model import thresholds as T
from tailcause.model.budgets import PHASES, Budget
from tailcause.model.result import Result
from tailcause.model.verdicts import Fact, JobId


def without_planned_lateness(result: Result, jobs: set[JobId]) -> None:
    """`jobs` are the ranks of one launch."""
    budgets = [one for one in result.budgets if one.job in jobs]

    def part_ns(budget: Budget, part: str) -> float:
        return sum(item.ns for item in budget.items if item.part == part)

    for own in budgets:
        alone_ns = {x: part_ns(own, x) - min(part_ns(b, x) for b in budgets) for x in PHASES}
        late = [x for x in result.late_ranks if (x.rank, x.host) == (own.job.rank, own.host)]
        if not late or late[0].part.cause not in ("application", "unknown"):
            continue
        if sum(alone_ns.values()) > (1 - T.CLOSE_SHARE) * late[0].excess_ns:
            result.late_ranks = [one for one in result.late_ranks if one is not late[0]]
            items = tuple(
                replace(item, facts=(*item.facts, Fact("others_wait")))
                if alone_ns.get(item.part, 0) > 0.5 * item.ns
                else item
                for item in own.items
            )
            result.budgets = [replace(x, items=items) if x is own else x for x in result.budgets]
