"""Finds a job's training steps, and the work in them that comes by plan."""

import re
from dataclasses import dataclass, replace

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown import sizes
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series, span_keys
from tailcause.analysis.compare import Contrast
from tailcause.analysis.limits import MAX_BUDGET_STEPS, MAX_USUAL_SPANS, READ_BLOCK_NS
from tailcause.model import thresholds as T
from tailcause.model.budgets import ANNOUNCED, phase_in
from tailcause.model.rows import is_in
from tailcause.model.sites import Place
from tailcause.model.tables import Floats, Ints, SpanSource, Table
from tailcause.model.verdicts import Slowdown

TRAIN_STEP = "train_step"
_STEPS = re.compile(r"(?<![a-z])(step|iter)|train", re.IGNORECASE)
_SERVING = re.compile(r"infer|engine|decode|prefill", re.IGNORECASE)
_OWN_WORK, _OWN_WAITS = ("application", "unknown"), ("input_pipeline", "peer")


@dataclass(frozen=True)
class Plan:
    """Extra work in one of every so many steps. With no `part`, the steps' own rows tell it."""

    rows: Ints
    excess_ns: Floats
    every: int
    part: str | None
    place: Place | None


def steps_name(job: Job, named: dict[str, Table]) -> str | None:
    """Of the steps that follow one another in a job that serves no requests."""
    names = [
        name
        for name, spans in named.items()
        if name == TRAIN_STEP
        or (
            not len(job.users_requests)
            and len(spans)
            and (spans["source"][0] == SpanSource.LINE or _STEPS.search(name))
            and not (_SERVING.search(name) or phase_in(name))
        )
    ]
    name = max(names, key=lambda x: (x == TRAIN_STEP, len(named[x])), default=None)
    if name is None or len(spans := named[name]) < T.MIN_SPANS or spans["count"].any():
        return None
    spans = spans[:MAX_BUDGET_STEPS]
    middle_ns = spans["start_ns"][:-1] // 2 + spans["end_ns"][:-1] // 2
    return name if np.mean(spans["start_ns"][1:] < middle_ns) < T.NOISE_SHARE else None


def firsts(steps: Series) -> Ints:
    """The rows of each process's first step. A log's is step 0 or 1."""
    rows, first = np.flatnonzero(steps.spans["is_first"]), steps.spans[0]
    is_logged = first["source"] == SpanSource.LINE and first["step"] in (1, 2)
    return np.union1d(rows, np.zeros(int(is_logged), int))


def without_startup(steps: Series, found: list[Slowdown]) -> list[Slowdown]:
    """A training job starts once, and its first evaluation is part of that."""
    if "train" not in steps.name.lower() and steps.spans["source"][0] != SpanSource.LINE:
        return found  # other steps may be a service's, which starts often
    rows, spans = firsts(steps), steps.job.outline["spans"]
    early = (rows[:, None] + np.arange(T.MIN_SPANS)).ravel().clip(max=len(steps) - 1)
    first, cold = (
        np.concatenate([span_keys(x["start_ns"], x["end_ns"]) for x in tables])
        for tables in ([steps.spans[rows]], [steps.spans[early], spans[spans["is_first"] > 0]])
    )

    def is_start_up(one: Slowdown) -> bool:
        keys = {"cold_start": cold, "unknown": first}.get(one.parts[0].cause, first[:0])
        return bool(len(one.span_keys) and is_in(one.span_keys, keys).all())

    return [one for one in found if not is_start_up(one)]


def routine(
    steps: Series | None, named: dict[str, Table], plans: list[Plan], incidents: list[Slowdown]
) -> Ints:
    """The keys of the spans that are long by plan, and in no incident."""
    if steps is None:
        return np.zeros(0, np.int64)
    long = [spans for name, spans in named.items() if phase_in(name)]
    long += [steps.spans[plan.rows] for plan in plans]
    if steps.name == TRAIN_STEP:
        long.append(steps.spans.compress(steps.spans["is_first"] > 0))
    keys = np.concatenate([[0], *(span_keys(x["start_ns"], x["end_ns"]) for x in long)])
    return np.setdiff1d(keys, np.concatenate([[0], *(one.span_keys for one in incidents)]))


def of(steps: Series) -> list[Plan]:
    """A neighbour keeps to the clock, if to anything. Only the job keeps to its count of steps."""
    if len(steps) > MAX_BUDGET_STEPS:
        return []
    counts = sizes.counts_of(steps.spans)
    numbers = steps.spans["step"] if steps.spans["step"].all() else np.cumsum(counts)
    usual_ns = np.median(steps.dur_ns / counts) * counts
    left_ns, found = (steps.dur_ns - usual_ns) * (steps.spans["is_first"] == 0), list[Plan]()
    least_ns = np.maximum(T.NOTABLE_SHARE * usual_ns, T.MIN_EXCESS_NS)
    while len(found) < T.MIN_SAMPLES and (period := _period(numbers, left_ns, least_ns)):
        every, rows = period
        typical_ns = np.median(left_ns[rows])
        # One that takes far longer than the others holds a second plan, or an incident.
        is_like = left_ns[rows] < 2 * typical_ns
        excess_ns = np.where(is_like, left_ns[rows], typical_ns).clip(0)
        left_ns[rows] -= excess_ns
        found.append(Plan(rows, excess_ns, every, None, None))
    is_calm = left_ns < least_ns
    for plan in found:
        is_calm[plan.rows] = False
    judged = (_judged(steps, plan, np.flatnonzero(is_calm)) for plan in found if is_calm.any())
    return [plan for plan in judged if plan]


def unplanned(steps: Series, plans: list[Plan]) -> Series:
    """Less the steps that were slow by plan alone."""
    if not plans:
        return steps
    left_ns, is_planned = steps.dur_ns - np.median(steps.dur_ns), np.zeros(len(steps), bool)
    for plan in plans:
        left_ns[plan.rows] -= plan.excess_ns
        is_planned[plan.rows] = True
    return steps[~is_planned | (left_ns > T.MIN_EXCESS_NS)]


def _period(numbers: Ints, left_ns: Floats, least_ns: Floats) -> tuple[int, Ints] | None:
    """The bar is doubled until one shows, as a noisy host has many lesser slow steps."""
    is_slow, best = left_ns > least_ns, None
    while is_slow.sum() >= T.MIN_SAMPLES and best is None:
        slow = numbers[is_slow]
        gaps, times = np.unique(np.diff(slow), return_counts=True)
        for every in gaps[np.argsort(-times, kind="stable")][: T.MIN_SAMPLES].tolist():
            if every >= T.MIN_SPANS and best is None:
                rows = np.flatnonzero(numbers % every == np.bincount(slow % every).argmax())
                rows = rows[is_slow[rows] | ((rows > 0) & (rows < len(numbers) - 1))]
                # Where slow steps are common, some lie evenly by chance.
                chance = len(slow) ** 2 * is_slow.mean() ** max(is_slow[rows].sum() - 2, 0)
                is_even = len(rows) and is_slow[rows].mean() > 1 - T.MINOR_SHARE
                best = (every, rows) if is_even and chance < T.NOTABLE_SHARE else None
        is_slow &= left_ns > 2 * left_ns[is_slow].min()
    return best


def _judged(steps: Series, plan: Plan, calm: Ints) -> Plan | None:
    """Garbage collection also keeps to a count, and nobody planned it."""
    marks, starts_ns = steps.job.outline["activities"], steps.spans["start_ns"][plan.rows]
    for phase, kind in ANNOUNCED.items():
        if is_in(starts_ns, marks["start_ns"][marks["kind"] == kind]).mean() > T.DOMINANT_SHARE:
            return replace(plan, part=phase)
    if not steps.has_parts:
        return replace(plan, part="between_steps")
    own = near_longest(steps[plan.rows])
    at = np.searchsorted(steps.spans["end_ns"][calm], own.spans["end_ns"][0])
    like = steps[calm[max(at - MAX_USUAL_SPANS // 2, 0) :][:MAX_USUAL_SPANS]]
    first = next(iter(verdict.explain(Contrast(own, like)).parts), None)
    if first is None or first.cause not in _OWN_WORK:
        return plan if first and first.cause in _OWN_WAITS else None
    frames = " ".join(first.place.frames) if first.place else ""
    functions = " ".join(re.findall(r"(\w+) \(", frames))
    return replace(plan, part=phase_in(functions) or "between_steps", place=first.place)


def near_longest(series: Series) -> Series:
    """Few enough to be read at once, around the one with the most time in detail."""
    seen_ns = series.dur_ns * (series.job.detail_shares(series.spans) + T.NOISE_SHARE)
    end_ns = series.spans["end_ns"]
    return series[np.abs(end_ns - end_ns[seen_ns.argmax()]) < READ_BLOCK_NS // 2]
