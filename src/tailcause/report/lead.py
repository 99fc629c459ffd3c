"""What the first screen opens with: a training job's budget, or a server's state."""

from typing import NamedTuple

from tailcause.model.findings import Budget, BudgetPart, Findings, Profile
from tailcause.model.servers import BETWEEN_TOKENS, FIRST_TOKEN, NOT_STREAMED
from tailcause.model.tables import SECOND
from tailcause.model.units import counted, long_duration
from tailcause.report import profiles
from tailcause.report.summary import named

_TITLES = {
    "startup": "start-up",
    "evaluation": "evaluation",
    "checkpoint": "checkpoints",
    "between_steps": "outside the steps",
    "communication": "communication between ranks",
    "cold_start": "compiling or importing, after start-up",
    "cpu": "steps on the CPU",
    "gpu": "steps on the GPU",
    "unknown": "steps, with no breakdown",
}
_LEAST_SHARE, _MAX_LINES, _MAX_CHANGES = 0.03, 7, 2
_OF_STREAMS = tuple(f" ({words})" for words in (FIRST_TOKEN, BETWEEN_TOKENS, NOT_STREAMED))


class Line(NamedTuple):
    """Small parts share the last one, which has no `part`."""

    share: float
    seconds: float
    title: str
    details: str
    part: str | None


def budget_of(findings: Findings) -> Budget | None:
    """A straggler, or the rank that waits least, sets the pace. Mere durations are no budget."""

    def waited_s(budget: Budget) -> float:
        return sum(part.seconds for part in budget.parts if part.part == "communication")

    if any(not hang.recovered for hang in findings.hangs):  # which is all that matters then
        return None
    known = [
        one
        for one in findings.budgets
        if sum(x.seconds for x in one.parts if x.part != "unknown") > _LEAST_SHARE * one.wall_s
    ]
    late = [one.rank for one in findings.stragglers[:1]]
    known = [one for one in known if one.rank in late] or known
    return min(known, key=lambda one: (-round(one.steps, -1), waited_s(one)), default=None)


def budget_headline(budget: Budget) -> str:
    who = "The job" if budget.rank is None else f"Rank {budget.rank}"
    steps = counted(budget.steps, "step")
    if budget.last_step is not None and abs(budget.last_step - budget.steps) > 1:
        steps += f" up to step {budget.last_step:,}"
    rate, unit = budget.samples_per_s or budget.steps / budget.wall_s, "samples"
    unit = unit if budget.samples_per_s else "steps"
    pace = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    return f"{who} ran {long_duration(budget.wall_s * SECOND)}: {steps}, {pace} {unit} a second."


def title(part: str, budget: Budget) -> str:
    if part == "cpu" and budget._is_gpu_timed:
        return "the host, while the GPU is idle"
    return _TITLES.get(part) or profiles.title(part)


def budget_lines(budget: Budget) -> list[Line]:
    """Largest first. Their shares add up to one."""
    least_s, lines = _LEAST_SHARE * budget.wall_s, []
    large = [part for part in budget.parts if part.seconds >= least_s][:_MAX_LINES]
    for part in large:
        times = [counted(part.count, "time")] if part.count and part.count > 1 else []
        who = f"from {named(part.culprit)}" if part.culprit else ""
        where = profiles.where(part.site)
        where = f"in {where}" if part.site and where == part.site._frame else where
        details = ", ".join(filter(None, (where, *times, *part.evidence, who)))
        share = part.seconds / budget.wall_s
        lines.append(Line(share, part.seconds, title(part.part, budget), details, part.part))
    rest = budget.parts[len(large) :]
    if (rest_s := sum(part.seconds for part in rest)) >= 0.005 * budget.wall_s:
        names = [title(x.part, budget) for x in rest if x.seconds > 0.1 * rest_s][:3]
        lines.append(Line(rest_s / budget.wall_s, rest_s, "the rest", "; ".join(names), None))
    return lines


def changes(budget: Budget) -> list[str]:
    """What is most worth changing comes first. With no replay, half of a part is assumed."""

    def worth_s(part: BudgetPart) -> float:
        return sum(part.saving_range_s or (0, part.seconds)) / 2

    advised = sorted((part for part in budget.parts if part.advice), key=worth_s, reverse=True)
    return [f"{part.advice}{_saving(part)}" for part in advised[:_MAX_CHANGES]]


def _saving(part: BudgetPart) -> str:
    if not part.saving_range_s:
        return ""
    least, most = (long_duration(s * SECOND) for s in part.saving_range_s)
    if least.split()[1] == most.split()[1]:
        least = least.split()[0]
    return f" (saves {least} to {most})"


def server_lines(findings: Findings) -> list[str]:
    """Failures and latency, then each server's load and headroom. Empty for any other job."""
    served = [one for one in findings.profiles if one.load]
    whole = [one for one in served if not one.name.endswith(_OF_STREAMS)] or served
    if not whole:
        return []
    count, failed = sum(one.count for one in whole), sum(one.failed for one in whole)
    failures = f"{failed:,} failed ({failed / count:.1%})" if failed else "none failed"
    loads = dict.fromkeys(profiles.load_words(one.load) for one in served if one.load)
    main = max(whole, key=lambda one: one.count)
    return [
        f"{counted(count, 'request')}, {failures}.{_latency(main, is_alone=len(whole) == 1)}",
        *(f"Load: {words}." for words in list(loads)[:_MAX_LINES]),
    ]


def _latency(profile: Profile, *, is_alone: bool) -> str:
    if profile.p50_ms is None:
        return ""
    of = "Latency" if is_alone else f"Latency of {profile.name}, the busiest route"
    return f" {of}: median {profiles.ms(profile.p50_ms)}, p99 {profiles.ms(profile.p99_ms)}."
