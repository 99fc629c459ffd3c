"""A process made its first call, or a warm one imported or compiled something."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tailcause.analysis.compare import (
    Claim,
    Contrast,
    Focus,
    Losses,
    Order,
    View,
    lifetimes,
    sites,
    startup,
)
from tailcause.model.rows import lengths_ns, sums
from tailcause.model.sites import STACK, Place
from tailcause.model.states import State
from tailcause.model.tables import MS, Activity
from tailcause.model.verdicts import Basis, Fact

_claim = partial(Claim, "cold_start")


def claims(c: Contrast, lost: Losses) -> Iterator[Claim]:
    is_first = c.slow.spans["is_first"].all() and not c.reference.spans["is_first"].any()
    if is_first and (task := c.scope.task(int(c.slow.series.tids[-1]))):
        phases = startup.phases(c.slow, float(c.expected_ns.sum()))
        facts = [Fact("first_call", task=task)]
        facts += [Fact(phase, ns=ns) for phase, ns in phases.items() if ns >= MS] + _compiled(c)
        if len(c.slow.spans) == 1:
            facts.append(Fact("start_unseen"))
        basis = Basis.CONFIRMED if phases["first_work"] < 0.5 * c.lost_ns else Basis.MEASURED
        yield _claim(
            lost, basis, facts, Order.FIRST_CALL, advice=lifetimes.advice(c.slow.series.job)
        )
    if starting := lost.during(Activity.STARTING):
        rows = c.slow.rows.compress(c.slow.rows["activity"] == Activity.STARTING)
        facts = [Fact("new_worker", count=len(c.scope.pids_of(np.unique(rows["waiter"]).tolist())))]
        if imports_ns := starting.of(State.IMPORT).ns:
            facts.append(Fact("imports", ns=imports_ns))
        advice = lifetimes.advice(c.slow.series.job) or Fact("try_lasting_workers")
        state = max(State, key=lambda state: starting.of(state).ns)
        place = sites.of(c, Focus((state,), activity=Activity.STARTING))
        yield _claim(starting, Basis.CONFIRMED, facts, Order.FIRST_CALL, advice=advice, place=place)
    warm_up = Fact("try_warm_up")
    if compiling := lost.during(Activity.COMPILING):
        facts = [Fact("compiling_again"), *_compiled(c)]
        yield _claim(compiling, Basis.CONFIRMED, facts, Order.FIRST_CALL, advice=warm_up)
    # A compiler's own reads count too, unless a neighbour slowed them: it is loaded on first use.
    for state, order in ((State.HELPER, Order.SPECIFIC), (State.DISK, Order.COINCIDENT)):
        waited_ns = c.excess_by(state, "tid")
        tasks = filter(None, map(c.scope.task, waited_ns))
        if compilers := {t.tid: waited_ns[t.tid] for t in tasks if t.comm in startup.COMPILERS}:
            who, stack = c.suspects(compilers)[0][0], c.stacks(Focus((State.HELPER,), View.WAITER))
            losses = lost.held(state, *compilers) if state == State.HELPER else lost.of(state)
            place = Place(state="child", object=who.task.comm, stack=sites.stack(stack))
            claim = _claim(losses, Basis.CONFIRMED, [Fact("compiler_wait", who=who)], order)
            yield replace(claim, most_ns=sum(compilers.values()), advice=warm_up, place=place)
    imports, running = lost.of(State.IMPORT), lost.of(State.RUNNING)
    # The import hook cannot time one long native import, but the stack shows it.
    found = running and sites.stack(c.stacks(Focus((State.RUNNING,))))
    if found and any("importlib" in frame for frame in found.innermost):
        imports = imports.plus(running)
    yield _claim(imports, Basis.CONFIRMED, [Fact("imports")], advice=Fact("try_early_import"))


def _compiled(c: Contrast) -> list[Fact]:
    """What a framework said that it compiled, dearest first."""
    rows = c.slow.activities(Activity.COMPILING)
    took_ns = sums(rows["value"], lengths_ns(rows))
    labels = (c.scope.labels.get((STACK, n)) for n in sorted(took_ns, key=lambda n: -took_ns[n]))
    named = [label.text for label in labels if label and label.text]
    return [Fact("compiled", what=named)] if named else []
