"""The incidents among the spans of one name."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from tailcause.diagnosis import cold, pace, phases, queue_times, slow_core, threads
from tailcause.diagnosis.attribute import attribute
from tailcause.diagnosis.case import Case
from tailcause.diagnosis.correlate import correlate
from tailcause.diagnosis.detect import MIN_EXCESS_NS, MIN_SPANS, Detection, detect
from tailcause.diagnosis.incidents import Extent, extent, incident
from tailcause.diagnosis.picture import Sketch
from tailcause.diagnosis.scene import Scene
from tailcause.model.findings import Cause, CauseName, Incident
from tailcause.model.tables import Floats, Ints, Mask, Table

Method = Literal["auto", "correlation"]
_MAX_TURNS_DEEP = 3


class Series:
    def __init__(self, scene: Scene, name: str, spans: Table, sketch: Sketch | None = None) -> None:
        self._scene, self._name, self._spans, self._sketch = scene, name, spans, sketch

    @cached_property
    def _threads(self) -> tuple[Ints, str]:
        return threads.resolve(self._spans, self._scene.telemetry, self._scene.timelines)

    @cached_property
    def _slowed_ns(self) -> Floats | None:
        return pace.slowed_ns(self._spans, self._threads[0], self._scene)

    def pace_remark(self) -> str:
        return slow_core.remark(self._name, self._spans, self._slowed_ns)

    def incidents(self, method: Method) -> list[Incident]:
        if method == "correlation":
            detection = detect(self._spans, self._slowed_ns)
            return [self._correlated(detection, rows) for rows in detection.incidents]
        is_cold = self._spans["is_first"] > 0
        if not is_cold.any() or (~is_cold).sum() < MIN_SPANS:
            return self._against_each_other()
        # Cold calls are reported against warm ones, but each kind has its own baseline.
        warm = Series(self._scene, self._name, self._spans[~is_cold], self._sketch)
        found = self._cold_starts(is_cold) + warm._against_each_other(
            self._spans["end_ns"][is_cold].tolist()
        )
        if is_cold.sum() >= MIN_SPANS:
            found += Series(
                self._scene, f"{self._name} (cold)", self._spans[is_cold], self._sketch
            )._against_each_other()
        return found

    def _against_each_other(self, cold_ns: Sequence[int] = ()) -> list[Incident]:
        detection = detect(self._spans, self._slowed_ns)
        untold = filter(len, (self._untold(detection, rows) for rows in detection.incidents))
        found = self._with_overload(
            [one for rows in untold for one in self._explained(detection, rows)]
        )
        spells = slow_core.spells(self._spans, detection, cold_ns)
        return found + [self._incident(size, "ledger", [cause]) for size, cause in spells]

    def _untold(self, detection: Detection, rows: Ints) -> Ints:
        rest = rows[self._spans["start_ns"][rows] > self._scene.told_ns.get(self._name, -1)]
        is_enough = (detection.dur_ns[rest] - detection.expected_ns[rest]).sum() >= MIN_EXCESS_NS
        return rest if is_enough or len(rest) == len(rows) else rows[:0]

    def _cold_starts(self, is_cold: Mask) -> list[Incident]:
        expected_ns, tids, are_many = (
            detect(self._spans).expected_ns,
            self._threads[0],
            is_cold.sum() > 1,
        )
        told_ns = self._scene.told_ns.get(self._name, -1)
        starts = (
            cold.explain(
                self._scene,
                self._spans[[row]],
                int(tids[row]),
                float(expected_ns[row]),
                is_one_of_many=are_many,
            )
            for row in np.flatnonzero(is_cold & (self._spans["end_ns"] > told_ns))
        )
        return [self._incident(size, "ledger", [cause]) for size, cause in filter(None, starts)]

    def _with_overload(self, found: list[Incident]) -> list[Incident]:
        if (seen := queue_times.overload(self._scene, self._spans)) is None:
            return found
        overload = self._incident(seen[0], "queue_times", [seen[1]])
        during = [other for other in found if other.end >= overload.start]
        # The ledger may know why the server fell behind.
        explained_ms = sum(other.excess_ms for other in during if other.method == "ledger")
        if explained_ms > overload.excess_ms / 2:
            return found
        return [other for other in found if other not in during] + [overload]

    def _explained(self, detection: Detection, rows: Ints) -> list[Incident]:
        if np.mean(self._threads[0][rows] > 0) >= 0.5 and not self._spans["count"][rows].any():
            return self._by_phase(detection, rows, _MAX_TURNS_DEEP)
        if causes := queue_times.causes(self._scene, self._spans, detection, rows):
            return [self._incident(extent(self._spans, detection, rows), "queue_times", causes)]
        return [self._correlated(detection, rows)]

    def _by_phase(self, detection: Detection, rows: Ints, depth: int) -> list[Incident]:
        """One incident, or several where the first cause changed on the way."""
        tids, remark = self._threads
        case = Case(self._scene, self._spans, tids, detection, rows)
        if depth and (turn := phases.turning_point(case)):
            sides = np.split(rows, [turn])
            if all(extent(self._spans, detection, s).excess_ns >= MIN_EXCESS_NS for s in sides):
                found = [one for s in sides for one in self._by_phase(detection, s, depth - 1)]
                if phases.are_distinct(found):
                    return found
        causes, ruled_out = attribute(case)
        if remark:
            causes[0] = replace(causes[0], evidence=(*causes[0].evidence, remark))
        whole = self._incident(extent(self._spans, detection, rows), "ledger", causes, ruled_out)
        if self._sketch:
            self._sketch.note(whole, case)
        return [whole]

    def _correlated(self, detection: Detection, rows: Ints) -> Incident:
        causes = correlate(self._scene, self._spans, detection, rows)
        return self._incident(extent(self._spans, detection, rows), "correlation", causes)

    def _incident(
        self, size: Extent, method: str, causes: list[Cause], ruled_out: Sequence[CauseName] = ()
    ) -> Incident:
        found = incident(self._scene, self._name, size, method, causes, ruled_out)
        if self._sketch:
            self._sketch.extents_ns[found] = size.start_ns, size.end_ns
        return found
