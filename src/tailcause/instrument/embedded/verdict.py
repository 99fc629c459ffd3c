"""Splits one slow call's excess among causes, from totals read before and after it."""

from __future__ import annotations

from typing import NamedTuple

from tailcause.instrument.embedded.meters import Own, Shared
from tailcause.model.causes import CAUSES, CauseName
from tailcause.model.findings import Cause

_MS = 10**6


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


def spent(before: Own, after: Own, queued_ns: float, in_flight: int, pace_ns: int) -> Spent:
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


def cause(name: CauseName, excess_ns: float, confidence: float, *evidence: str) -> Cause:
    advice = (
        "record it from outside with `tailcause run`, which sees more"
        if name == "unknown"
        else CAUSES[name].advice
    )
    return Cause(
        cause=name,
        excess_ms=round(excess_ns / _MS, 1),
        confidence=confidence,
        evidence=evidence,
        advice=advice,
    )


def _grown(before: int | None, after: int | None) -> int:
    return 0 if before is None or after is None else max(after - before, 0)


class _Account:
    """Hands out the excess, and never more than there is."""

    def __init__(self, excess_ns: float) -> None:
        self.left_ns = self._total_ns = excess_ns
        self.causes: list[Cause] = []

    def claim(self, name: CauseName, amount_ns: float, confidence: float, evidence: str) -> float:
        amount_ns = min(amount_ns, self.left_ns)
        if amount_ns < 0.05 * self._total_ns:
            return 0
        self.left_ns -= amount_ns
        confidence = round(confidence * min(0.5 + amount_ns / self._total_ns, 1), 2)
        self.causes.append(
            cause(name, amount_ns, confidence, f"{amount_ns / _MS:.0f} ms {evidence}")
        )
        return amount_ns


def causes(
    call: Spent,
    usual: Spent,
    before: Shared,
    after: Shared,
    gc_pause: str,
    gpu_throttling: str | None,
) -> list[Cause]:
    more = Spent(*(now - normally for now, normally in zip(call, usual, strict=True)))
    account = _Account(more.wall_ns)
    not_running_ns = more.wall_ns - more.cpu_ns
    # A quota or steal may show as run-queue time or as no time at all, depending on the kernel.
    throttled_ns = min(_grown(before.throttled_ns, after.throttled_ns), not_running_ns)
    throttled_ns = account.claim("cpu_throttling", throttled_ns, 0.95, "stopped by a CPU quota")
    queued_ns = more.queued_ns - max(throttled_ns - max(not_running_ns - more.queued_ns, 0), 0)
    is_crowded = call.in_flight >= max(2 * usual.in_flight, usual.in_flight + 2)
    crowd = (
        f"behind other requests: {call.in_flight:.0f} were in flight "
        f"(normally {usual.in_flight:.0f})"
    )
    own_ns = account.claim(
        "python_gc",
        min(more.gc_ns, max(more.cpu_ns, 0) + max(more.siblings_cpu_ns, 0)),
        0.98,
        f"in garbage collection{gc_pause}",
    )
    own_ns += account.claim("cold_start", more.import_ns, 0.9, "in imports and library loading")
    if gpu_throttling:
        account.claim(
            "gpu_throttling", account.left_ns - max(queued_ns, 0), 0.6, f"while {gpu_throttling}"
        )
    if is_crowded and more.cpu_ns + more.siblings_cpu_ns > account.left_ns / 2:
        account.claim("queueing", account.left_ns, 0.75, crowd)
    account.claim("cpu_contention", min(queued_ns, not_running_ns), 0.9, "waiting for a CPU")
    others_ns = max(more.overtaken_by, 0) * usual.cpu_ns * 1.5  # on the same event loop, say
    slower_core_ns = usual.cpu_ns * min(max(call.pace_ns / usual.pace_ns - 1, 0), 1.3)
    account.claim(
        "application", more.cpu_ns - own_ns - slower_core_ns - others_ns, 0.9, "more on the CPU"
    )
    stalled_ns = _grown(before.io_stall_ns, after.io_stall_ns)
    if call.blocks and stalled_ns > account.left_ns / 3:
        if call.blocks > 4 * usual.blocks + 2048:
            account.claim(
                "application",
                account.left_ns,
                0.7,
                f"waiting for {call.blocks * 512 / 1e6:.0f} MB of its own I/O",
            )
        account.claim(
            "io_pressure",
            account.left_ns,
            0.75,
            "asleep in a call that used the disk, while disk stalls rose",
        )
    if more.siblings_cpu_ns - others_ns > account.left_ns / 2:
        account.claim(
            "lock_contention",
            more.siblings_cpu_ns,
            0.65,
            "asleep while other threads of the process ran",
        )
    if (stolen_ns := _grown(before.stolen_ns, after.stolen_ns)) > account.left_ns / 2:
        account.claim("cpu_steal", stolen_ns, 0.65, "taken by the hypervisor, going by /proc/stat")
    if account.left_ns >= _MS / 10:
        account.causes.append(
            cause(
                "unknown",
                account.left_ns,
                0,
                f"{account.left_ns / _MS:.0f} ms that the sandbox's counters do not explain",
            )
        )
    return sorted(account.causes, key=lambda found: -(found.excess_ms or 0))
