"""A side's time by the phase that its GPU was in, for steps that the GPU's events timed.

While a thread is still queueing the phase that the GPU is in, events cannot tell whether the GPU
keeps up or waits. That time is the host's in the ledger. Here, other evidence gives some back.
"""

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.side import Side
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import KERNEL_PHASES, Floats, Phase, convert, joined, lengths_ns

_COUNT = max(Phase) + 1


def by_phase(side: Side, weights: Floats | float = 1) -> tuple[Floats, Floats]:
    """The GPU's time and the host's, indexed by Phase."""
    dur_ns, is_gpu = side.pieces["dur_ns"] * weights, side.pieces["state"] == State.GPU
    gpu_ns, host_ns = (np.bincount(side.phases, dur_ns * x, _COUNT) for x in (is_gpu, ~is_gpu))
    return gpu_ns.astype(float), host_ns.astype(float)


def discount_overlap(slow: Side, reference: Side) -> None:
    """A host that has lost its lead launches while the GPU works. Only what makes a phase longer
    than it usually is can be the host's doing."""
    (gpu_ns, host_ns), (usual_gpu_ns, usual_host_ns) = by_phase(slow), by_phase(reference)
    hidden_ns = np.minimum(usual_gpu_ns - gpu_ns, host_ns - usual_host_ns).clip(0)
    hidden_ns[: min(Phase)] = 0
    _move(slow, hidden_ns / host_ns.clip(1), State.GPU)


def most_grown(slow: Side, reference: Side) -> tuple[Phase, float]:
    """The phase in which the GPU's time grew most, and by how much."""
    grown_ns = by_phase(slow)[0] - by_phase(reference)[0]
    return (phase := max(Phase, key=lambda one: grown_ns[one])), float(grown_ns[phase])


def settle_launches(side: Side, is_usual: Floats) -> None:
    """The GPU's utilisation says how much of the launching it worked through. Without it, that
    time is no one's. `is_usual` has an entry for each sampled span."""
    gpu_ns, host_ns = by_phase(side, is_usual[side.pieces["span"]])
    shares = np.zeros(_COUNT)
    if (use := _usual_use(side)) is None:
        shares[list(KERNEL_PHASES)] = 1
        _move(side, shares, State.UNSEEN)
        return
    # The utilisation counts kernels, and no copies.
    left_ns = use * (gpu_ns.sum() + host_ns.sum()) - gpu_ns.sum() + gpu_ns[Phase.COPY]
    for phases in (list(KERNEL_PHASES), [Phase.OTHER], [Phase.COPY]):
        shares[phases] = np.clip(left_ns / max(host_ns[phases].sum(), 1), 0, 1)
        left_ns -= host_ns[phases].sum()
    _move(side, shares, State.GPU)
    if not side.scope.has_probes:  # a thread spins through a blocking copy, which looks like work
        is_copying = (side.phases == Phase.COPY) & (side.pieces["state"] == State.RUNNING)
        side.pieces["state"][is_copying] = State.UNSEEN
        side.replace_pieces(side.pieces)


def _usual_use(side: Side) -> float | None:
    """Of the job's busiest GPU. The sensor gives an average, so only those readings count that
    follow steps of the usual length, with nothing between them."""
    end_ns, usual_ns, levels = side.spans["end_ns"], np.median(lengths_ns(side.spans)), []
    for rows in side.scope.series(Signal.GPU_UTIL).values():
        before = np.searchsorted(end_ns, rows["t_ns"] - T.GPU_USE_PERIOD_NS) - 1
        last = np.searchsorted(end_ns, rows["t_ns"])
        each_ns = (end_ns.take(last, mode="clip") - end_ns[before]) / (last - before)
        is_usual = np.abs(each_ns - usual_ns) < T.USUAL_PACE_SHARE * usual_ns
        if len(values := rows["value"][is_usual & (before >= 0) & (last < len(end_ns))]):
            levels.append(float(np.median(values)) / T.FULL_PERCENT)
    return max(levels, default=None)


def _move(side: Side, shares: Floats, state: State) -> None:
    """Gives that share of the host's time in each phase another state."""
    pieces = side.pieces
    moved_ns = pieces["dur_ns"] * shares[side.phases] * (pieces["state"] != State.GPU)
    own = {"tid": side.waiters, "who": 0, "what": side.phases, "hops": 0, "first_call": 0}
    moved = convert(pieces, pieces.dtype, dur_ns=moved_ns, state=state, **own)
    left = convert(pieces, pieces.dtype, dur_ns=pieces["dur_ns"] - moved_ns)
    both = joined([left, moved])
    side.replace_pieces(both.compress(both["dur_ns"] > 0))
