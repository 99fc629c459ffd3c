"""One host's telemetry, indexed for the many questions that incidents ask of it."""

from collections.abc import Iterator, Mapping

import numpy as np

from tailcause.diagnosis.timeline import Timelines
from tailcause.model.notes import Loss
from tailcause.model.tables import SECOND, Ints, Table, Use, groups
from tailcause.model.telemetry import Telemetry

_MARGIN_NS, _RUN_NS = 3 * SECOND, 60 * SECOND


class Scene:
    def __init__(self, telemetry: Telemetry) -> None:
        self.telemetry = telemetry
        self.timelines = Timelines(telemetry)
        self.has_probes = telemetry.origin.ledger_source == "ebpf"
        self.gpus = gpus_of_job(telemetry)
        self.told_ns: Mapping[str, int] = {}
        self.losses = telemetry.all(Loss)
        self._usage: dict[Use, tuple[Table, int]] = {}  # in order, with the longest row's length

    def around(self, start_ns: int, end_ns: int) -> "Scene":
        """A scene with everything between the two times, which a long recording's lacks."""
        detail = self.telemetry.detail
        return Scene(detail(start_ns - _MARGIN_NS, end_ns + _MARGIN_NS, ())) if detail else self

    def timelines_for(self, spans: Table, tids: Ints) -> Iterator[tuple[Ints, Timelines]]:
        """Runs of the spans' row numbers, each with timelines that cover it."""
        if not (detail := self.telemetry.detail):
            yield np.arange(len(spans)), self.timelines
            return
        threads = tuple(np.unique(tids).tolist())
        for run in groups(spans["end_ns"] // _RUN_NS).values():
            first_ns, last_ns = int(spans["start_ns"][run].min()), int(spans["end_ns"][run].max())
            yield run, Timelines(detail(first_ns - SECOND, last_ns + SECOND, threads))

    def usage(self, kind: Use, start_ns: int, end_ns: int) -> Table:
        if kind not in self._usage:
            usage = self.telemetry["usage"]
            chosen = np.flatnonzero(usage["kind"] == kind)
            rows = usage.take(chosen[np.argsort(usage["start_ns"][chosen], kind="stable")])
            self._usage[kind] = rows, int((rows["end_ns"] - rows["start_ns"]).max(initial=0))
        rows, longest_ns = self._usage[kind]
        first, last = np.searchsorted(rows["start_ns"], [start_ns - longest_ns, end_ns])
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
