"""A usual step's phases on the GPU, how long the GPU was idle in each, and for what."""

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.profiles.stretch import LOADER, PARTS, Stretch
from tailcause.model.profiles import PhaseShare
from tailcause.model.states import State
from tailcause.model.tables import KERNEL_PHASES, Phase, is_in, sums

_LOADERS_OWN = ("cpu", "sleep", "unknown")


def of(stretch: Stretch, p50_ns: float) -> tuple[PhaseShare, ...]:
    """They add up to the median. Empty unless the GPU's events timed the steps."""
    side, pieces = stretch.side, stretch.side.pieces
    if not side.is_gpu_timed:
        return ()
    dur_ns = pieces["dur_ns"] * stretch.middle(p50_ns)[pieces["span"]]
    dur_ns *= p50_ns / max(dur_ns.sum(), 1)
    phases = np.where(side.phases, side.phases, Phase.OTHER)
    is_unknown = (pieces["state"] == State.UNSEEN) & is_in(phases, (*KERNEL_PHASES, Phase.COPY))
    is_idle, found = (pieces["state"] != State.GPU) & ~is_unknown, []
    for number, ns in sums(phases, dur_ns).items():
        is_own, phase = phases == number, Phase(number)
        by_part = sums(stretch.labels[is_own & is_idle], dur_ns[is_own & is_idle])
        idle_ns, cause = sum(by_part.values()), None
        if idle_ns >= T.MIN_TYPICAL_SHARE * p50_ns:
            cause = PARTS[max(by_part, key=by_part.__getitem__)]
            cause = LOADER if phase == Phase.DATA and cause in _LOADERS_OWN else cause
        is_known = dur_ns[is_own & is_unknown].sum() < T.MIN_TYPICAL_SHARE * p50_ns
        if ns:
            found.append(PhaseShare(phase, ns, idle_ns if is_known else None, cause))
    return tuple(found)
