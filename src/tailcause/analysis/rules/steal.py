"""The hypervisor took one of the job's CPUs."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.analysis.usage import Usage
from tailcause.model.states import State
from tailcause.model.tables import Table, Use
from tailcause.model.verdicts import Basis, Fact

_WAITS = (State.TIMER, State.NETWORK, State.THREAD, State.DEVICE, State.ASLEEP)


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    stolen, counted_ns = lost.of(State.STOLEN), _stolen_ns(c, Use.PROC_STEAL, T.COUNTER_LAG_NS)
    if counted_ns >= T.AGREEING_SHARE * stolen.ns:
        facts = [Fact("stolen"), Fact("proc_steal", counted_ns=counted_ns)]
        yield Claim("cpu_steal", stolen, Basis.CONFIRMED, facts)
    yield Claim("cpu_steal", stolen, Basis.INFERRED, [Fact("stolen")])
    # A stolen CPU also delays timers and wake-ups, where the ledger shows only a longer wait.
    stolen_ns = _stolen_ns(c, Use.STEAL, T.STEAL_LAG_NS) if c.scope.has_probes else counted_ns
    waits, spare_ns = lost.of(*_WAITS).plus(lost.held(State.RUNNABLE, 0)), stolen_ns - stolen.ns
    if spare_ns >= T.STOLEN_WAIT_SHARE * waits.ns:
        facts = [Fact("woken_late", stolen_ns=stolen_ns)]
        yield Claim(
            "cpu_steal", waits, Basis.INFERRED, facts, order=Order.COINCIDENT, most_ns=spare_ns
        )


def _stolen_ns(c: Comparison, kind: Use, lag_ns: int) -> float:
    """A wait hangs on one CPU at a time, so each counts by how much the job used it."""

    def weighted(rows: Table) -> Table:
        cpus, at = np.unique(rows["resource"], return_inverse=True)
        shares = c.scope.cpus | c.reference.scope.cpus
        return np.asarray(rows["amount"] * np.array([shares[cpu] for cpu in cpus.tolist()])[at])

    return Usage.of(c, kind, lag_ns, lag_ns).extra(weighted)
