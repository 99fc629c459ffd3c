"""A wait that nothing on the host explains, while an RDMA port was congested."""

from dataclasses import replace

from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes.share import LIKELY, PLAUSIBLE, Share
from tailcause.model.signals import Signal
from tailcause.model.tables import SECOND, State

# The least rise that counts, and how to word it.
_SIGNS = {
    Signal.RDMA_WAIT: (1e5, "ticks with data held back"),
    Signal.RDMA_CONGESTION: (100, "congestion notices"),
    Signal.RDMA_RETRIES: (1, "lost, late or reordered packets"),
}
_TIMES_NORMAL = 5  # a busy fabric always shows some
_WAITS = (State.GPU, State.NETWORK, State.ASLEEP, State.THREAD, State.DEVICE)
_ADVICE = "look for other traffic or a bad link on this port's path through the fabric"


def with_congestion(case: Case, shares: list[Share]) -> list[Share]:
    signs = _signs(case)
    if not signs or case.excess_ns(*_WAITS) < case.total_ns / 2:
        return shares
    # The counters are the whole port's, so they show no more than a coincidence.
    strength = LIKELY if len(signs) > 1 else (LIKELY + PLAUSIBLE) / 2
    return [
        replace(
            share,
            cause="network_contention",
            strength=strength,
            evidence=[*share.evidence[:1], *signs],
            advice=_ADVICE,
        )
        if share.cause in ("unknown", "peer") and share.suspect is None
        else share
        for share in shares
    ]


def _signs(case: Case) -> list[str]:
    found = []
    for signal, (least, text) in _SIGNS.items():
        for port, samples in case.telemetry.series(signal).items():
            slow, normal = case.slow.padded(0, SECOND // 2).mean(samples), case.normal.mean(samples)
            if slow is not None and normal is not None and slow > _TIMES_NORMAL * normal + least:
                found.append(f"{port} counted {slow:,.0f} {text} a second (normally {normal:,.0f})")
    return found
