"""Splits one slow call's excess among causes, from totals read before and after it.

No cause gets more than its counter shows, and the rest is unknown. A claim is measured if the
counter timed that very thing, and inferred if it only rose meanwhile.
"""

from __future__ import annotations

from typing import NamedTuple

from tailcause.instrument.embedded.gpu import ClockDrop
from tailcause.instrument.embedded.meters import OwnTotals, SharedTotals
from tailcause.model import thresholds as T
from tailcause.model.causes import CAUSES, CauseName
from tailcause.model.confidence import Basis, EvidenceKind, is_clear
from tailcause.model.findings import Cause

MS = 10**6
_BLOCK_BYTES, _MANY_BLOCKS = 512, 2048  # a megabyte is more than logs and lookups move
_MIN_COLD_NS = 100 * MS  # a bare interpreter starts in less
_UNKNOWN_ADVICE = "where a second process is allowed, record with `tailcause run`, which sees more"
# For evidence that only this mode goes by. The other phrases are the registry's.
_OWN_PHRASES = {
    "own_disk_wait": "{ns:t} waiting for the process's own I/O",
    "siblings_ran": "{ns:t} asleep while other threads of the process ran",
    "uncounted": "{ns:t} that no counter explains, such as a sleep or a wait for the network",
}


class Spent(NamedTuple):
    """One call's share of each total, or the typical call's."""

    wall_ns: float
    cpu_ns: float
    siblings_cpu_ns: float
    queued_ns: float
    gc_ns: float
    import_ns: float
    blocks: float
    in_flight: float
    pace_ns: float
    overtaken_by: float  # other calls that ended meanwhile


def spent(
    before: OwnTotals, after: OwnTotals, queued_ns: float, in_flight: int, pace_ns: int
) -> Spent:
    wall_ns, cpu_ns = after.at_ns - before.at_ns, after.cpu_ns - before.cpu_ns
    return Spent(
        wall_ns,
        min(cpu_ns, wall_ns),
        after.process_cpu_ns - before.process_cpu_ns - cpu_ns,
        max(queued_ns, 0),
        after.gc_ns - before.gc_ns,
        after.import_ns - before.import_ns,
        after.blocks - before.blocks,
        in_flight,
        pace_ns,
        after.completed - before.completed,
    )


class _Duration(float):
    """Takes the `:t` of the registry's phrases."""

    def __format__(self, spec: str) -> str:
        return f"{self / MS:.0f} ms"


def _phrase(name: CauseName, key: str, ns: float) -> str:
    return (_OWN_PHRASES.get(key) or CAUSES[name].phrases[key]).format(ns=_Duration(ns))


def _cause(name: CauseName, ns: float, kind: EvidenceKind, *evidence: str) -> Cause:
    return Cause(
        cause=name,
        excess_ms=round(ns / MS, 1),
        confidence=kind.confidence,
        evidence=evidence,
        advice=_UNKNOWN_ADVICE if name == "unknown" else CAUSES[name].advice,
    )


def _grown(before: int | None, after: int | None) -> int:
    return 0 if before is None or after is None else max(after - before, 0)


class _Account:
    """Hands out the excess, and never more than there is."""

    def __init__(self, excess_ns: float) -> None:
        self._left_ns = self._total_ns = excess_ns
        self._causes: list[Cause] = []

    def claim(self, name: CauseName, ns: float, basis: Basis, phrase: str, *details: str) -> float:
        """Returns what it was granted."""
        ns = min(ns, self._left_ns)
        if ns < T.NOISE_SHARE * self._total_ns:
            return 0
        self._left_ns -= ns
        kind = EvidenceKind(basis, is_clear=is_clear(ns, self._total_ns))
        self._causes.append(_cause(name, ns, kind, _phrase(name, phrase, ns), *details))
        return ns

    def is_large(self, ns: float) -> bool:
        """A counter that covers more than this call is evidence only if it explains much."""
        return ns > T.LEADER_SHARE * self._left_ns

    def close(self) -> list[Cause]:
        if self._left_ns >= MS / 10:
            text = _phrase("unknown", "uncounted", self._left_ns)
            self._causes.append(_cause("unknown", self._left_ns, EvidenceKind(Basis.NONE), text))
        return sorted(self._causes, key=lambda found: -(found.excess_ms or 0))


def causes(
    call: Spent,
    usual: Spent,
    before: SharedTotals,
    after: SharedTotals,
    longest_pause: tuple[int, int],
    clock_drop: ClockDrop | None,
) -> list[Cause]:
    more = Spent(*(now - normally for now, normally in zip(call, usual, strict=True)))
    account = _Account(more.wall_ns)

    # A quota may show as run-queue time or as no time at all, depending on the kernel.
    off_cpu_ns = more.wall_ns - more.cpu_ns
    throttled_ns = min(_grown(before.throttled_ns, after.throttled_ns), off_cpu_ns)
    off_cpu_ns -= account.claim("cpu_throttling", throttled_ns, Basis.MEASURED, "throttled")
    queued_ns = max(min(more.queued_ns, off_cpu_ns), 0)
    asleep_ns = off_cpu_ns - queued_ns

    process_cpu_ns = max(more.cpu_ns, 0) + max(more.siblings_cpu_ns, 0)
    pause = f"the longest pause {longest_pause[0] / MS:.0f} ms, in generation {longest_pause[1]}"
    gc_ns = min(more.gc_ns, process_cpu_ns)
    # Any of these four may be time on the CPU, which is then not the job's own code.
    named_ns = account.claim("python_gc", gc_ns, Basis.MEASURED, "collecting", pause)
    named_ns += account.claim("cold_start", more.import_ns, Basis.MEASURED, "imports")
    if clock_drop:
        _, mhz, usual_mhz, reason = clock_drop
        # As if it had waited for the GPU throughout, and that was slowed in step with the clock.
        slowed_ns = min(call.wall_ns * (1 - mhz / usual_mhz), more.wall_ns - queued_ns)
        clock = f"the GPU's clock fell to {mhz} MHz (normally {usual_mhz:.0f}) because of {reason}"
        named_ns += account.claim("gpu_throttling", slowed_ns, Basis.INFERRED, "gpu_wait", clock)
    is_crowded = call.in_flight >= max(2 * usual.in_flight, usual.in_flight + 2)
    if is_crowded and account.is_large(crowd_ns := process_cpu_ns - named_ns):
        crowd = f"{call.in_flight:.0f} calls were in flight (normally {usual.in_flight:.0f})"
        named_ns += account.claim("queueing", crowd_ns, Basis.INFERRED, "behind", crowd)
    account.claim("cpu_contention", queued_ns, Basis.MEASURED, "cpu_wait")

    # The CPU clock also counts other calls on the same event loop.
    others_ns = max(more.overtaken_by, 0) * usual.cpu_ns * T.RISE_TIMES
    slow_core_times = min(max(call.pace_ns / usual.pace_ns, 1), T.MAX_SLOW_CORE_TIMES)
    own_code_ns = more.cpu_ns - named_ns - usual.cpu_ns * (slow_core_times - 1) - others_ns
    was_alone = call.in_flight == 1 and not call.overtaken_by
    basis = Basis.MEASURED if was_alone else Basis.INFERRED
    account.claim("application", own_code_ns, basis, "own_code")

    stalled_ns = min(_grown(before.io_stall_ns, after.io_stall_ns), asleep_ns)
    if call.blocks and account.is_large(stalled_ns):
        disk = (
            f"the call read or wrote {call.blocks * _BLOCK_BYTES / 1000000.0:.1f} MB, and disk "
            "stalls rose"
        )
        if call.blocks > T.LARGE_RISE_TIMES * usual.blocks + _MANY_BLOCKS:
            account.claim("application", stalled_ns, Basis.INFERRED, "own_disk_wait", disk)
        else:
            account.claim("io_pressure", stalled_ns, Basis.INFERRED, "disk_wait", disk)
        asleep_ns -= stalled_ns
    if account.is_large(held_ns := min(more.siblings_cpu_ns - others_ns, asleep_ns)):
        account.claim("lock_contention", held_ns, Basis.INFERRED, "siblings_ran")
    if account.is_large(stolen_ns := _grown(before.stolen_ns, after.stolen_ns)):
        account.claim("cpu_steal", stolen_ns, Basis.INFERRED, "stolen", "according to /proc/stat")
    return account.close()


def cold_start(call: Spent, start_ns: int, earlier_import_ns: int, children_ns: int) -> list[Cause]:
    """A first call has no baseline, so only what is known to happen once counts."""
    asleep_ns = max(call.wall_ns - call.cpu_ns - call.queued_ns, 0)
    measured = {"process_start": start_ns, "imports": earlier_import_ns + call.import_ns}
    inferred = {"compiling": min(children_ns, asleep_ns)}
    if call.blocks > _MANY_BLOCKS and call.import_ns < call.wall_ns / 2:
        inferred["weights"] = asleep_ns - inferred["compiling"]
    phases = measured | inferred
    if (total_ns := sum(phases.values())) < _MIN_COLD_NS:
        return []
    is_measured = sum(measured.values()) >= T.DOMINANT_SHARE * total_ns
    kind = EvidenceKind(Basis.MEASURED if is_measured else Basis.INFERRED, is_clear=True)
    evidence = [_phrase("cold_start", key, ns) for key, ns in phases.items() if ns >= MS]
    return [_cause("cold_start", total_ns, kind, *evidence)]
