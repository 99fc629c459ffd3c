"""The job waited longer for its GPU."""

from dataclasses import dataclass, replace

import numpy as np

from tailcause.diagnosis.case import Case, Suspect
from tailcause.diagnosis.causes.share import LIKELY, MEASURED, PLAUSIBLE, Share, unknown
from tailcause.diagnosis.window import Window
from tailcause.model.notes import GpuFault
from tailcause.model.signals import THROTTLE_REASONS, Signal
from tailcause.model.tables import FIRST_COLLECTIVE, MS, SECOND, GpuFunction, State, Use
from tailcause.model.telemetry import Telemetry
from tailcause.model.units import duration, size

_VIOLATIONS = {"power": Signal.GPU_POWER_VIOLATION, "heat": Signal.GPU_THERMAL_VIOLATION}
_BUSY_PCIE_BYTES_PER_S = 1e9
_SENSOR_LAG_NS = 100 * MS
_APPLICATION_XIDS = (13, 31, 43, 45, 68, 109)


def fault_share(telemetry: Telemetry, fault: GpuFault, excess_ns: float) -> Share:
    evidence = "the GPU was lost" if fault.xid is None else f"the driver reported Xid {fault.xid}"
    advice = (
        "this Xid usually means a bug in a kernel; run compute-sanitizer"
        if fault.xid in _APPLICATION_XIDS
        else ""
    )
    uuid = telemetry.label("gpu", fault.gpu)
    return Share("gpu_fault", excess_ns, MEASURED, [evidence], advice=advice, gpu_uuid=uuid)


@dataclass(frozen=True)
class _Gpu:
    case: Case
    number: int

    @property
    def uuid(self) -> str:
        return self.case.telemetry.label("gpu", self.number)

    @property
    def slow(self) -> Window:
        return self.case.slow.padded(0, _SENSOR_LAG_NS)

    def levels(self, signal: Signal, bits: int = 0) -> tuple[float, float] | None:
        """The slow and the normal mean; with `bits`, the share of time that any of them is set."""
        samples = self.case.telemetry.series(signal).get(self.uuid)
        values = (
            samples["value"].astype(np.int64) & bits > 0 if bits and samples is not None else None
        )
        slow, normal = self.slow.mean(samples, values), self.case.normal.mean(samples, values)
        return None if slow is None or normal is None else (slow, normal)

    def neighbour(self, kind: Use) -> Suspect | None:
        rows = self.case.usage(kind)
        rows = rows[rows["resource"] == self.number]
        # With no pid of ours in the list, the job itself may be any of these.
        is_job = np.isin(rows["pid"], list(self.case.telemetry.target_pids))
        listed = self.case.usage(Use.GPU_MEMORY)
        if not np.isin(listed["pid"], list(self.case.telemetry.target_pids)).any():
            return None
        is_own = is_job & np.isin(rows["pid"], self.case.pids(State.GPU, State.RUNNING))
        rows = rows[~is_own]
        level = rows["amount"] if kind == Use.GPU_BUSY else 100
        seconds = (rows["end_ns"] - rows["start_ns"]) / SECOND
        return self.case.suspect(self.case.rise_by_pid(rows, level * seconds))


def explain(case: Case) -> list[Share]:
    excess_ns = case.excess_ns(State.GPU)
    if not excess_ns:
        return []
    waited = f"{duration(excess_ns)} waiting for the GPU"
    return outside_causes(case, excess_ns, waited) or [_own_work(case, excess_ns, waited)]


def outside_causes(case: Case, excess_ns: float, waited: str) -> list[Share]:
    """Each rule says how much it could explain. The most exact ones claim their part first."""
    gpus = [_Gpu(case, number) for number in case.scene.gpus]
    for fault in case.telemetry.all(GpuFault):
        if (
            fault.gpu in case.scene.gpus
            and case.slow.start_ns - SECOND <= fault.t_ns <= case.slow.end_ns + SECOND
        ):
            return [fault_share(case.telemetry, fault, excess_ns)]
    shares: list[Share] = []
    left_ns = excess_ns
    for rule in (_throttling, _contention, _pcie):
        found = [
            replace(share, gpu_uuid=gpu.uuid) for gpu in gpus if (share := rule(gpu, excess_ns))
        ]
        if found and left_ns > 0.2 * excess_ns:
            best = max(found, key=lambda share: (share.strength, share.excess_ns))
            shares.append(
                replace(
                    best, excess_ns=min(best.excess_ns, left_ns), evidence=[waited, *best.evidence]
                )
            )
            left_ns -= shares[-1].excess_ns
    # The sensors are coarse, so a cause that explains a good part gets the rest too.
    if shares and left_ns < 0.65 * excess_ns:
        scale = excess_ns / (excess_ns - left_ns)
        return [replace(share, excess_ns=share.excess_ns * scale) for share in shares]
    return [*shares, _own_work(case, left_ns, waited)] if shares else []


def _throttling(gpu: _Gpu, excess_ns: float) -> Share | None:
    clock = gpu.levels(Signal.GPU_SM_CLOCK)
    if clock is None or clock[0] > 0.96 * clock[1]:
        return None
    drop = 1 - clock[0] / clock[1]
    found = []
    for reason, bits in THROTTLE_REASONS.items():
        seen = [gpu.levels(Signal.GPU_REASONS, bits)]
        seen += [gpu.levels(_VIOLATIONS[reason])] if reason in _VIOLATIONS else []
        is_new = any(slow > normal + 0.1 for slow, normal in filter(None, seen))
        # A busy GPU sits at its power cap all day. Only a deep drop under it is news.
        is_deeper = drop > 0.15 and any(slow > 0.5 for slow, _ in filter(None, seen))
        if is_new or is_deeper:
            evidence = [
                f"its clock fell to {clock[0]:.0f} MHz (normally {clock[1]:.0f}) for {reason}"
            ]
            strength = MEASURED if is_new else PLAUSIBLE
            found.append(Share("gpu_throttling", gpu.case.slow_ns * drop, strength, evidence))
    return max(found, key=lambda share: share.strength, default=None)


def _contention(gpu: _Gpu, excess_ns: float) -> Share | None:
    suspect = gpu.neighbour(Use.GPU_BUSY)
    if suspect is None:
        return None
    # Use is averaged over a second or so, which thins out a shorter burst.
    busy = suspect.amount / 100 * max((gpu.case.slow.length_s + 1) / gpu.case.slow.length_s, 1)
    if busy * gpu.case.slow_ns < 0.2 * excess_ns:
        return None
    evidence = [f"{suspect} used {suspect.amount:.0f}% more of it than normally"]
    return Share("gpu_contention", excess_ns, MEASURED, evidence, suspect)


def _pcie(gpu: _Gpu, excess_ns: float) -> Share | None:
    for signal, unit in ((Signal.PCIE_WIDTH, "lanes"), (Signal.PCIE_GENERATION, "generation")):
        link, use = gpu.levels(signal), gpu.levels(Signal.GPU_UTIL)
        # An idle GPU lowers its link to save power.
        if link and link[0] < 0.9 * link[1] and not (use and use[0] < use[1] / 2):
            evidence = [f"its PCIe link dropped ({unit}: {link[0]:.1f}, normally {link[1]:.0f})"]
            return Share(
                "pcie_pressure", excess_ns, LIKELY, evidence, advice="reseat the GPU or its riser"
            )
    if (replays := gpu.levels(Signal.PCIE_REPLAYS)) and replays[0] > 3 * replays[1] + 10:
        evidence = [f"its PCIe link replayed {replays[0]:,.0f} packets a second"]
        return Share(
            "pcie_pressure", excess_ns, LIKELY, evidence, advice="reseat the GPU or its riser"
        )
    rates = list(filter(None, map(gpu.levels, (Signal.PCIE_TX, Signal.PCIE_RX))))
    slow, normal = (sum(rate[side] for rate in rates) for side in (0, 1))
    calls = gpu.case.telemetry["gpu_calls"]
    copies = calls[calls["function"] == GpuFunction.COPY]
    own_rise = gpu.case.slow.rate(copies, "bytes") - gpu.case.normal.rate(copies, "bytes")
    if slow - max(own_rise, 0) < max(1.3 * normal, normal + _BUSY_PCIE_BYTES_PER_S):
        return None
    evidence = [f"its PCIe link carried {size(slow)}/s (normally {size(normal)}/s)"]
    suspect = gpu.neighbour(Use.GPU_MEMORY)
    evidence += [f"{suspect} had just come onto that GPU"] if suspect else []
    in_copies = gpu.case.excess_by("what", State.GPU).get(GpuFunction.COPY, 0) > excess_ns / 2
    return Share(
        "pcie_pressure", excess_ns, MEASURED if in_copies else PLAUSIBLE, evidence, suspect
    )


def _own_work(case: Case, excess_ns: float, waited: str) -> Share:
    """The job's kernels are to blame only if nothing else could have gone unseen."""
    gpus = [_Gpu(case, number) for number in case.scene.gpus]
    needed = (Signal.GPU_SM_CLOCK, Signal.GPU_UTIL)
    if not gpus or not all(gpu.levels(signal) for gpu in gpus for signal in needed):
        return unknown(excess_ns, f"{waited}, whose clocks and use were not observed")
    calls = case.telemetry["gpu_calls"]
    collectives = calls["start_ns"][calls["function"] >= FIRST_COLLECTIVE]
    if case.slow.overlap_ns(collectives, collectives + 1).any():
        evidence = f"{waited} with collectives in flight: a late rank, the fabric or longer kernels"
        return unknown(excess_ns, evidence, advice="record the other ranks too")
    if "per-process" in case.telemetry.unobserved.get("GPU fields", ""):
        for gpu in gpus:
            if newcomer := gpu.neighbour(Use.GPU_MEMORY):
                return unknown(
                    excess_ns, waited, f"{newcomer} came onto it, but its use is not reported"
                )
    evidence = f"{waited}, with no throttling, other user or PCIe trouble to explain it"
    is_brief = case.slow.length_s < 0.3  # three samples of the clock
    return Share("application", excess_ns, PLAUSIBLE if is_brief else LIKELY, [evidence])
