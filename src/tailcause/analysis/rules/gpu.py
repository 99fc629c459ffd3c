"""The job waited longer for its GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tailcause.analysis import gpu_phases, gpu_waits
from tailcause.analysis import thresholds as T
from tailcause.analysis.claims import Claim, Order, unknown
from tailcause.analysis.comparison import Comparison
from tailcause.analysis.gpu_faults import fault_facts
from tailcause.analysis.losses import Losses
from tailcause.analysis.usage import Usage
from tailcause.model.causes import CauseName
from tailcause.model.coverage import Sensor
from tailcause.model.signals import (
    CLOCK_REASONS,
    IDLE_REASON,
    NO_REASON,
    THROTTLE_REASONS,
    VIOLATIONS,
    Signal,
)
from tailcause.model.states import State
from tailcause.model.tables import COPIES, SECOND, Phase, Table, Use, is_in, lengths_ns
from tailcause.model.verdicts import Basis, Fact, Suspect

_CLOCKS = {Signal.GPU_SM_CLOCK: "clock", Signal.GPU_MEMORY_CLOCK: "memory clock"}


def claims(c: Comparison, lost: Losses) -> Iterator[Claim]:
    waits, waited, running = lost.of(State.GPU), Fact("gpu_wait"), lost.of(State.RUNNING)
    # Unless its own GPU was in trouble, a rank's collectives waited for another or the network.
    if exposed := lost.held(State.GPU, Phase.COMMUNICATION):
        yield unknown(exposed, Fact("in_collectives"), advice=Fact("try_ranks"))
    # A job that polls its GPU, or whose waits we cannot probe, only seems to be computing.
    if may_spin := running.ns > T.SPIN_SHARE * c.lost_ns and gpu_waits.may_spin(c):
        waits, waited = waits.plus(running), Fact("gpu_spin")
    elif waits.ns > 2 * c.excess_ns(State.GPU):
        waited = Fact("gpu_disguised")
    elif c.slow.is_gpu_timed:
        phase, ns = gpu_phases.most_grown(c.slow, c.reference)
        waited = Fact("gpu_longer")
        if ns > T.DOMINANT_SHARE * waits.ns and phase != Phase.COMMUNICATION:
            waited = Fact("gpu_phase", phase=phase.name.lower())
    if not waits:
        return
    for fault in c.scope.gpu_faults:
        window = c.slow.window.padded(T.GPU_FAULT_SLACK_NS, T.GPU_FAULT_SLACK_NS)
        if window.start_ns <= fault.t_ns <= window.end_ns:
            (fact, advice), uuid = fault_facts(fault), c.scope.gpus[fault.gpu]
            yield Claim("gpu_fault", waits, Basis.CONFIRMED, [fact], advice=advice, gpu_uuid=uuid)
    gpus = [_Gpu(c, number, waits, waited) for number in c.scope.gpus]
    clocks = [claim for gpu in gpus for claim in gpu.throttling()]
    clocks = sorted(clocks, key=lambda claim: (claim.basis != Basis.CONFIRMED, -claim.most_ns))[:1]
    yield from clocks
    yield from (claim for gpu in gpus for claim in gpu.contention())
    yield from (claim for gpu in gpus for claim in gpu.pcie())
    for claim in clocks:
        # Heavier kernels of the job's own also lower the clock under a standing power cap.
        share = T.CLOCK_EXPLAINS_SHARE if claim.basis == Basis.CONFIRMED else T.MOST_SHARE
        if claim.most_ns > share * waits.ns:
            yield replace(claim, most_ns=np.inf)
    if may_spin:
        yield unknown(waits, waited, order=Order.COINCIDENT)
    else:
        yield _own_work(c, waits, waited, gpus)


@dataclass(frozen=True)
class _Gpu:
    c: Comparison
    number: int
    waits: Losses
    waited: Fact

    def _claim(self, cause: CauseName, basis: Basis, *facts: Fact) -> Claim:
        uuid = self.c.scope.gpus[self.number]
        return Claim(cause, self.waits, basis, [self.waited, *facts], gpu_uuid=uuid)

    def _levels(self, signal: Signal | None, bits: int = 0) -> tuple[float, float] | None:
        window = self.c.slow.window.padded(0, T.GPU_SENSOR_LAG_NS)
        found = self.c.levels(signal, window, bits) if signal else {}
        level, usual = found.get(self.c.scope.gpus[self.number], (0, None))
        return None if usual is None else (level, usual)

    def neighbour(self, kind: Use) -> Suspect | None:
        def percent_seconds(rows: Table) -> Table:
            level = rows["amount"] if kind == Use.GPU_BUSY else T.FULL_PERCENT
            return np.asarray(level * lengths_ns(rows) / SECOND)

        # With no pid of ours in the list, the job itself may be any of these.
        if self.c.scope.own_pids.isdisjoint(self.c.scope.usage(Use.GPU_MEMORY)["pid"].tolist()):
            return None
        others = Usage.of(self.c, kind).on("gpu", self.number).split(State.GPU, State.RUNNING)[1]
        return self.c.suspect(others.rise_by_pid(percent_seconds))

    def _drop(self, signal: Signal) -> float:
        """The share by which it fell, if that is more than noise."""
        level, usual = self._levels(signal) or (1, 1)
        drop = 1 - level / usual if usual else 0
        return drop if drop >= T.CLOCK_DROP_SHARE else 0

    @property
    def clock_drop(self) -> float:
        return max(map(self._drop, _CLOCKS))

    def _reason(self) -> tuple[str, Basis, list[Fact]] | None:
        """Why the clock fell. None if that may be for lack of work."""
        new, standing = [], []
        for reason, bits in CLOCK_REASONS.items():
            levels = (self._levels(Signal.GPU_REASONS, bits), self._levels(VIOLATIONS.get(reason)))
            seen = list(filter(None, levels))
            if any(share > usual + T.NEW_REASON_SHARE for share, usual in seen):
                new.append(reason)
            elif any(share > T.MOST_SHARE for share, _ in seen):
                standing.append(reason)
        if self._drop(Signal.GPU_POWER_LIMIT) and "power" in new + standing:
            watts, usual = self._levels(Signal.GPU_POWER_LIMIT) or (0, 0)
            return "power", Basis.CONFIRMED, [Fact("limit_fell", watts=watts, usual=usual)]
        if new:
            return new[0], Basis.CONFIRMED, []
        if not THROTTLE_REASONS.keys().isdisjoint(standing) or self._had_work():
            return next(iter(standing), NO_REASON), Basis.INFERRED, []
        return None

    def _had_work(self) -> bool:
        use, idle = self._levels(Signal.GPU_UTIL), self._levels(Signal.GPU_REASONS, IDLE_REASON)
        if idle and idle[0] > idle[1] + T.CLOCK_DROP_SHARE:
            return False
        return bool(use and use[0] > T.BUSY_GPU_SHARE * use[1])

    def throttling(self) -> Iterator[Claim]:
        if (drop := self.clock_drop) and (why := self._reason()):
            (reason, basis, more), signal = why, max(_CLOCKS, key=self._drop)
            mhz, usual = self._levels(signal) or (0, 0)
            fact = Fact("clock_fell", clock=_CLOCKS[signal], mhz=mhz, usual=usual, reason=reason)
            claim = self._claim("gpu_throttling", basis, fact, *more)
            advice = None if reason in THROTTLE_REASONS else Fact("try_clocks")
            yield replace(claim, most_ns=self.c.slow.sum_ns * drop, advice=advice)

    def contention(self) -> Iterator[Claim]:
        if who := self.neighbour(Use.GPU_BUSY):
            # The average thins out a shorter burst.
            thinning = 1 + T.GPU_USE_PERIOD_NS / self.c.slow.window.length_ns
            used_ns = who.amount / T.FULL_PERCENT * thinning * self.c.slow.sum_ns
            if used_ns >= T.USER_EXPLAINS_SHARE * self.waits.ns:
                fact = Fact("gpu_user", who=who, percent=who.amount)
                yield replace(self._claim("gpu_contention", Basis.CONFIRMED, fact), suspect=who)

    def pcie(self) -> Iterator[Claim]:
        c, use, faults = self.c, self._levels(Signal.GPU_UTIL), []
        is_idle = use and use[0] < T.MOST_SHARE * use[1]  # it then lowers its link to save power
        for signal, key in (
            (Signal.PCIE_WIDTH, "pcie_lanes"),
            (Signal.PCIE_GENERATION, "pcie_generation"),
        ):
            link = self._levels(signal)
            if link and link[0] < (1 - T.LINK_DROP_SHARE) * link[1] and not is_idle:
                faults.append(Fact(key, level=link[0], usual=link[1]))
        replays = self._levels(Signal.PCIE_REPLAYS)
        if replays and replays[0] > T.FAR_MORE_TIMES * replays[1] + T.REPLAYS_PER_S:
            faults.append(Fact("pcie_replays", rate=replays[0]))
        if faults:
            claim = self._claim("pcie_pressure", Basis.MEASURED, *faults)
            yield replace(claim, advice=Fact("try_reseating"))
        rates = filter(None, map(self._levels, (Signal.PCIE_TX, Signal.PCIE_RX)))
        rate, usual = np.sum([(0, 0), *rates], axis=0)
        own, own_usual = (
            side.window.rate(
                (calls := side.scope.gpu_calls)[is_in(calls["function"], COPIES)], "bytes"
            )
            for side in (c.slow, c.reference)
        )
        if rate - max(own - own_usual, 0) >= max(
            T.BUSY_PCIE_TIMES * usual, usual + T.BUSY_PCIE_BYTES_PER_S
        ):
            who = self.neighbour(Use.GPU_MEMORY)
            facts = [
                Fact("pcie_traffic", rate=rate, usual=usual),
                *[Fact("gpu_newcomer", who=who)] * bool(who),
            ]
            by_call = c.excess_by(State.GPU, "what", "function")
            copying_ns = sum(by_call.get(function, 0) for function in (*COPIES, Phase.COPY))
            basis = Basis.CONFIRMED if copying_ns > T.MOST_SHARE * self.waits.ns else Basis.INFERRED
            yield replace(self._claim("pcie_pressure", basis, *facts), suspect=who)


def _own_work(c: Comparison, waits: Losses, waited: Fact, gpus: list[_Gpu]) -> Claim:
    """The job's kernels are to blame only if nothing else could have gone unseen."""
    facts = [waited, Fact("own_kernels")]
    if not c.observed >= {Sensor.GPU_CLOCK, Sensor.GPU_USE}:
        return unknown(waits, waited, Fact("gpu_unseen"))
    if any(gpu.clock_drop and not any(gpu.throttling()) for gpu in gpus):
        return unknown(waits, waited, Fact("clock_idled"))
    if c.scope.has_peers:
        # A collective that waits for a peer counts as use of the GPU, but leaves most SMs idle.
        if not gpu_waits.kept_busy(c, Signal.GPU_SM_ACTIVE):
            return unknown(waits, waited, Fact("collectives"), advice=Fact("try_ranks"))
        facts.append(Fact("sms_busy"))
    for gpu in gpus if Sensor.GPU_USERS not in c.observed else ():
        if who := gpu.neighbour(Use.GPU_MEMORY):
            return unknown(waits, waited, Fact("gpu_users_unseen", who=who))
    basis = Basis.INFERRED if c.slow.window.length_ns < T.BRIEF_GPU_NS else Basis.MEASURED
    return Claim(
        "application", waits, basis, facts, order=Order.FALLBACK, advice=Fact("try_kernels")
    )
