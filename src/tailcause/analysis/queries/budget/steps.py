"""The time within some steps, by part."""

from collections import Counter
from functools import cached_property

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.compare import Contrast, gpu_phases
from tailcause.analysis.queries import parts
from tailcause.model import thresholds as T
from tailcause.model.rows import sums
from tailcause.model.sites import Place
from tailcause.model.tables import Activity, Phase
from tailcause.model.verdicts import Part


class StepBlock:
    """Steps whose ledger is read at once."""

    def __init__(self, steps: Series) -> None:
        self.steps, self.contrast = steps, Contrast.with_nothing(steps)
        side = self.contrast.slow
        self.rows = side.rows
        if side.is_gpu_timed:
            dur_ns = side.sample.dur_ns
            is_usual = dur_ns < T.RISE_TIMES * np.median(dur_ns)
            self.rows = gpu_phases.with_launches_settled(side, is_usual)
        self.parts = np.array(parts.PARTS, object)[parts.labelled(self.contrast, self.rows)]
        is_for_ranks = self.rows["phase"] == Phase.COMMUNICATION
        if steps.job.id.rank is not None:
            is_for_ranks |= (self.parts == "peer") | (self.parts == "network")
        self.parts[is_for_ranks] = "communication"
        self.parts[self.rows["activity"] == Activity.LOADING] = "input_pipeline"
        self.parts[self.rows["activity"] == Activity.COMPILING] = "cold_start"
        names, numbers = np.unique(self.parts.astype(str), return_inverse=True)
        self.by_part_ns = {
            str(names[number]): ns for number, ns in sums(numbers, self.rows["dur_ns"]).items()
        }
        self.ns = sum(self.by_part_ns.values())

    def place(self, part: str) -> Place | None:
        return parts.place(self.contrast, part, self.rows.compress(self.parts == part))

    @cached_property
    def verdicts(self) -> dict[str, Part]:
        return {part.cause: part for part in verdict.explain(self.contrast).parts}


class Steps:
    """Of a long run, a few blocks that lie evenly in its time stand for all."""

    def __init__(self, *kinds: tuple[Series, float]) -> None:
        """Each kind of steps comes with the time that it is to add up to."""
        self.by_part_ns: Counter[str] = Counter()
        self._best: dict[str, tuple[float, StepBlock]] = {}
        for series, whole_ns in kinds:
            if not (len(series) and series.has_parts):
                self.by_part_ns.update({"unknown": whole_ns})
                continue
            blocks = series.blocks()
            each_ns = np.array([series[rows].dur_ns.sum() for rows in blocks])
            if len(blocks) > T.MIN_REPEATS:
                marks_ns = (np.arange(T.MIN_REPEATS) + 0.5) / T.MIN_REPEATS * each_ns.sum()
                each_ns = np.bincount(np.searchsorted(np.cumsum(each_ns), marks_ns))
            for at in np.flatnonzero(each_ns):
                self._add(StepBlock(series[blocks[at]]), whole_ns * each_ns[at] / each_ns.sum())

    def _add(self, block: StepBlock, whole_ns: float) -> None:
        for part, ns in block.by_part_ns.items():
            self.by_part_ns.update({part: (ns := ns * whole_ns / block.ns)})
            # Only a block with samples can name a line.
            weight = ns * (block.contrast.slow.detail_share + T.NOISE_SHARE)
            if weight > self._best.get(part, (0,))[0]:
                self._best[part] = weight, block

    def showing(self, part: str) -> StepBlock | None:
        return self._best[part][1] if part in self._best else None
