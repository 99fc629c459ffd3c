"""The budget: where all of a training job's wall-clock time went."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tailcause.analysis.breakdown.series import Series, span_keys
from tailcause.analysis.limits import MAX_BUDGET_STEPS
from tailcause.analysis.queries.budget.advice import Adviser
from tailcause.analysis.queries.budget.plans import Plan
from tailcause.analysis.queries.budget.run import Run
from tailcause.analysis.queries.budget.steps import Steps
from tailcause.model import thresholds as T
from tailcause.model.budgets import Budget, Item
from tailcause.model.rows import is_in
from tailcause.model.store import EARLIEST_NS, LATEST_NS
from tailcause.model.tables import ACTIVITIES, Floats, Mask, Table
from tailcause.model.verdicts import Fact, Slowdown

_MEANT = ("startup", "gpu", "unknown", "communication")  # nothing says how these could be less


def during(
    steps: Series,
    named: dict[str, Table],
    planned: Sequence[Plan],
    incidents: Sequence[Slowdown],
    since_ns: int,
    until_ns: int,
) -> list[Budget]:
    """For a part of the run, it reaches from the first whole step in that to the last."""
    if (since_ns, until_ns) == (EARLIEST_NS, LATEST_NS):
        fits = len(steps) <= MAX_BUDGET_STEPS
        return [_of(steps, named, planned, incidents, is_whole=True)] if fits else []

    def are_inside(spans: Table) -> Mask:
        return np.asarray((spans["start_ns"] >= since_ns) & (spans["end_ns"] <= until_ns))

    if not T.MIN_SPANS <= (is_inside := are_inside(steps.spans)).sum() <= MAX_BUDGET_STEPS:
        return []
    named = {name: spans.compress(are_inside(spans)) for name, spans in named.items()}
    planned = [
        replace(x, rows=x.rows[own] - is_inside.argmax(), excess_ns=x.excess_ns[own])
        for x in planned
        if (own := is_inside[x.rows]).any()
    ]
    return [_of(steps[is_inside], named, planned, incidents, is_whole=False)]


def _of(
    steps: Series,
    named: dict[str, Table],
    planned: Sequence[Plan],
    incidents: Sequence[Slowdown],
    *,
    is_whole: bool,
) -> Budget:
    extra_ns = np.zeros(len(steps))
    for plan in (plan for plan in planned if plan.part):
        extra_ns[plan.rows] += plan.excess_ns
    run = Run(steps, named, extra_ns, is_whole=is_whole)
    keys = np.concatenate([np.zeros(0, np.int64), *(one.span_keys for one in incidents)])
    is_odd = is_in(span_keys(steps.spans["start_ns"], steps.spans["end_ns"]), keys)
    for plan in (plan for plan in planned if not plan.part):
        is_odd[plan.rows] = True
    # The rest of a step that holds other work is taken to be like any step.
    is_plain, own_ns = run.is_plain, run.own_ns
    is_odd &= is_plain
    inside = Steps(
        (run.steps[is_plain & ~is_odd], own_ns[~is_odd].sum()),
        (run.steps[is_odd], own_ns[is_odd].sum()),
    )
    inside.by_part_ns.update({"input_pipeline": run.loading_in_gaps_ns, "unknown": run.unseen_ns})
    adviser, items = Adviser(steps, run.loading, run.aside_batches), list(run.startup())
    least_ns = T.CLOSE_SHARE * (run.wall_ns - sum(item.ns for item in items))
    for item in _merged(
        adviser.less_often(item, every, own_ns.sum()) if item.ns > least_ns else item
        for item, every in (*run.phases(), *run.gaps(), *map(_planned, planned))
    ):
        frame = item.place.frame if item.place and item.ns > least_ns else None
        items.append(
            replace(item, advice=Fact("shorten", frame=frame))
            if frame and not item.advice
            else item
        )
    for part, ns in inside.by_part_ns.items():
        item, block = Item(part, ns), inside.showing(part)
        if block and ns > least_ns / 2 and part not in _MEANT:
            item = replace(item, place=block.place(part))
            item = adviser.in_steps(item, block) if ns > least_ns else item
        items.append(item)
    drift_ns = _drift_share(own_ns[is_plain & ~is_odd]) * own_ns.sum()
    items = sorted(
        (_with_doubt(item, drift_ns) for item in items if item.ns >= 1), key=lambda x: -x.ns
    )
    last, samples = int(steps.spans["step"][-1]), run.samples()
    shown = inside.showing("gpu")
    return Budget(
        job=steps.job.id,
        host=steps.job.outline.host,
        name=steps.name,
        wall_ns=run.wall_ns,
        items=tuple(items),
        steps=run.count,
        last_step=last - 1 if last else None,
        samples=samples,
        is_gpu_timed=bool(shown and shown.contrast.slow.is_gpu_timed),
    )


def incident_adviser(steps: Series) -> Callable[[Slowdown], Slowdown]:
    return Adviser(steps, np.zeros(0, ACTIVITIES)).for_training


def _drift_share(each_ns: Floats) -> float:
    """Two runs differ by about as much as the parts of one do."""
    if len(each_ns) < T.MIN_SPANS:
        return 0
    levels_ns = [part.mean() for part in np.array_split(each_ns, T.MIN_REPEATS)]
    return float(2 * np.std(levels_ns) / max(np.mean(levels_ns), 1))


def _with_doubt(item: Item, drift_ns: float) -> Item:
    """There is no prediction where the drift could hide all of the saving."""
    if not item.saving_ns:
        return item
    least_ns, most_ns = item.saving_ns
    doubt_ns = float(np.hypot(T.CLOSE_SHARE * (least_ns + most_ns) / 2, drift_ns))
    saving_ns = least_ns - doubt_ns, most_ns + doubt_ns
    return replace(item, saving_ns=saving_ns if saving_ns[0] > 0 else None)


def _planned(plan: Plan) -> tuple[Item, int]:
    facts = (Fact("every", every=plan.every),)
    ns = float(plan.excess_ns.sum()) if plan.part else 0
    return Item(plan.part or "between_steps", ns, len(plan.rows), plan.place, facts), plan.every


def _merged(found: Iterable[Item]) -> Iterator[Item]:
    """One for each part. The largest that has advice, or else a site, speaks for it."""
    every = sorted(found, key=lambda item: (not item.advice, not item.place, -item.ns))
    for part in dict.fromkeys(item.part for item in every):
        own = [item for item in every if item.part == part]
        ns = sum(item.ns for item in own)
        facts = tuple(x for item in own if item.ns > T.MINOR_SHARE * ns for x in item.facts)
        yield replace(own[0], ns=ns, facts=tuple(sorted(facts, key=lambda x: x.key != "every")))
