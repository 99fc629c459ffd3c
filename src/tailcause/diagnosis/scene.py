"""One host's telemetry, indexed for the many questions that incidents ask of it."""

from collections.abc import Mapping

import numpy as np

from tailcause.diagnosis.timeline import Timelines
from tailcause.model.notes import Loss
from tailcause.model.tables import SECOND, Table, Use, groups
from tailcause.model.telemetry import Telemetry

_MARGIN_NS = 3 * SECOND


class Scene:
    def __init__(self, telemetry: Telemetry) -> None:
        self.telemetry = telemetry
        self.timelines = Timelines(telemetry)
        self.has_probes = telemetry.origin.ledger_source == "ebpf"
        self.gpus = gpus_of_job(telemetry)
        self.told_ns: Mapping[str, int] = {}
        self.losses = telemetry.all(Loss)
        usage = telemetry["usage"].take(np.argsort(telemetry["usage"]["start_ns"], kind="stable"))
        self._usage = {kind: usage.take(rows) for kind, rows in groups(usage["kind"]).items()}
        self._longest_ns = int((usage["end_ns"] - usage["start_ns"]).max(initial=0))

    def around(self, start_ns: int, end_ns: int, margin_ns: int = _MARGIN_NS) -> "Scene":
        """A scene with everything between the two times, which a long recording's lacks."""
        detail = self.telemetry.detail
        return Scene(detail(start_ns - margin_ns, end_ns + margin_ns)) if detail else self

    def usage(self, kind: Use, start_ns: int, end_ns: int) -> Table:
        rows = self._usage.get(kind, self.telemetry["usage"][:0])
        first, last = np.searchsorted(rows["start_ns"], [start_ns - self._longest_ns, end_ns])
        return rows[first:last]

    def sees(self, topic: str) -> bool:
        return self.has_probes and topic not in self.telemetry.unobserved


def gpus_of_job(telemetry: Telemetry) -> list[int]:
    """The GPUs that list one of the job's processes."""
    usage = telemetry["usage"]
    is_listed = (usage["kind"] == Use.GPU_MEMORY) & np.isin(
        usage["pid"], list(telemetry.target_pids)
    )
    gpus = [number for kind, number in telemetry.labels if kind == "gpu"]
    # Inside a container the driver's pids are not ours, but the only GPU must be the one.
    if not is_listed.any() and len(gpus) == 1 and len(telemetry["gpu_calls"]):
        return gpus
    return [int(gpu) for gpu in np.unique(usage["resource"][is_listed])]
