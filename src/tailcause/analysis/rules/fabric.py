"""A wait that nothing on the host explains, while one of the job's RDMA ports was congested."""

from collections.abc import Iterator

from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.losses import Losses
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.verdicts import Basis, Fact

_SIGNS = {
    Signal.RDMA_WAIT: ("rdma_waits", T.RDMA_WAITS_PER_S),
    Signal.RDMA_CONGESTION: ("rdma_notices", T.RDMA_NOTICES_PER_S),
    Signal.RDMA_RETRIES: ("rdma_retries", T.RDMA_RETRIES_PER_S),
}


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    waits = lost.of(State.GPU, State.NETWORK, State.ASLEEP, State.THREAD, State.DEVICE)
    window = c.slow.window.padded(0, T.RDMA_LAG_NS)
    signs = [
        Fact(key, port=port, rate=rate, usual=usual)
        for signal, (key, least) in _SIGNS.items()
        for port, (rate, usual) in c.levels(signal, window).items()
        if usual is not None and rate > T.RDMA_TIMES * usual + least
    ]
    # The counters are the whole port's, so they show no more than a coincidence.
    if signs and waits.ns >= T.MOST_SHARE * c.lost_ns:
        facts, advice = [Fact("fabric_wait"), *signs], Fact("try_fabric")
        yield Claim(
            "network_contention",
            waits,
            Basis.INFERRED,
            facts,
            order=Order.COINCIDENT,
            advice=advice,
        )
