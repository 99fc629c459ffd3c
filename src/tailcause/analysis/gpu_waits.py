"""Waits for the GPU that are in no call that we probe: polling, a full launch queue, a callback.

They look like the host's own work or sleep. But a slow host leaves its GPU idle, and these do not.
"""

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.sampled import Focus
from tailcause.analysis.window import Window
from tailcause.model.signals import Signal
from tailcause.model.sites import CUDA_LIBRARY
from tailcause.model.states import State
from tailcause.model.tables import Activity, lengths_ns

_DISGUISES = (State.RUNNING, State.TIMER, State.HELPER, State.THREAD, State.DEVICE, State.ASLEEP)


def are_disguised(c: Comparison) -> bool:
    if not (c.scope.gpus or len(c.scope.gpu_calls)):
        return False
    if (ns := sum(host_ns(c).values())) < T.SPIN_SHARE * c.lost_ns:
        return False
    if (is_busy := _was_at_work(c)) is False:
        return False
    # Another process can keep the GPU busy too, so waits that were seen are believed.
    return _in_driver_ns(c) >= T.MOST_SHARE * ns or bool(is_busy and not _are_seen(c))


def may_spin(c: Comparison) -> bool:
    """Whether nothing tells if more time on the CPU was work or such a wait."""
    return bool(c.scope.gpus) and not _are_seen(c) and _was_at_work(c) is None


def host_ns(c: Comparison) -> dict[State, float]:
    """The losses that may be such a wait. What a hook saw in the loader is none."""
    loading = c.slow.time_during(Activity.LOADING) - c.reference.time_during(Activity.LOADING)
    return {x: max(c.excess_ns(x) - max(float(loading[x]), 0), 0) for x in _DISGUISES}


def kept_busy(c: Comparison, signal: Signal) -> bool | None:
    """Whether that measure of the GPU's use went on through the time that was lost."""
    if c.slow.overlaps:
        return None
    # The sensor lags, so the time after the spans counts too.
    around = Window.of(c.slow.nearby)
    end_ns = min(c.slow.window.end_ns + T.GPU_USE_PERIOD_NS, around.end_ns)
    edges_ns = np.array([c.slow.window.start_ns]), np.array([end_ns])
    window = Window(*edges_ns)
    lost = c.lost_ns / window.length_ns
    is_steady = around.overlap_ns(*edges_ns)[0] > T.BUSY_COVER_SHARE * window.length_ns
    levels = c.levels(signal, window).values()
    known = [(level, usual) for level, usual in levels if usual]
    if not known or lost < T.BUSY_LOSS_SHARE or not is_steady:
        return None
    # Had the GPU been idle for that time, its use would be the usual for the rest only.
    return any(
        level - usual * (1 - lost) > T.MOST_SHARE * lost * max(usual, T.MOST_SHARE * T.FULL_PERCENT)
        for level, usual in known
    )


def _was_at_work(c: Comparison) -> bool | None:
    """A GPU also runs no kernel while it awaits a copy over a busier or narrower link."""
    if (is_busy := kept_busy(c, Signal.GPU_UTIL)) is not False:
        return is_busy
    rates, lanes = (
        c.levels(x, c.slow.window).values() for x in (Signal.PCIE_RX, Signal.PCIE_WIDTH)
    )
    is_busier = any(usual and rate > T.BUSY_PCIE_TIMES * usual for rate, usual in rates)
    is_narrower = any(usual and now < (1 - T.LINK_DROP_SHARE) * usual for now, usual in lanes)
    return None if is_busier or is_narrower else False


def _are_seen(c: Comparison) -> bool:
    if c.reference.is_gpu_timed:  # events miss a wait in the middle of a phase, and probes do not
        return bool(lengths_ns(c.reference.scope.gpu_calls).any())
    usual = c.reference.pieces["dur_ns"].sum()
    return bool(c.reference.in_state(State.GPU)["dur_ns"].sum() > T.SEEN_WAIT_SHARE * usual)


def _in_driver_ns(c: Comparison) -> float:
    def grown_ns(focus: Focus) -> float:
        grown = c.samples(focus).by(lambda one: [1] * bool(CUDA_LIBRARY.match(one.library)))
        return sum(grown.values())

    # The backward pass launches from a thread of its own.
    return grown_ns(Focus((State.RUNNING,))) + grown_ns(Focus((State.HELPER,), state=State.RUNNING))
