"""The incidents among the spans of one name."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from tailcause.diagnosis import cold, pace, threads
from tailcause.diagnosis.attribute import attribute
from tailcause.diagnosis.case import Case
from tailcause.diagnosis.causes import queueing
from tailcause.diagnosis.correlate import correlate
from tailcause.diagnosis.detect import MIN_SPANS, Detection, detect
from tailcause.diagnosis.scene import Scene
from tailcause.model.advice import ADVICE
from tailcause.model.clock import Clock
from tailcause.model.findings import Cause, Incident
from tailcause.model.tables import MS, SECOND, Floats, Ints, Mask, Table
from tailcause.model.units import duration

Method = Literal["auto", "correlation"]

# On shared hosts a core's speed changes all the time. Only a long spell is an incident.
_SLOW_CORE_SPELL_NS = 5 * SECOND
_SLOW_CORE = "the core ran the same work more slowly, as with a busy hyperthread or a lower clock"


class Series:
    def __init__(self, scene: Scene, name: str, spans: Table) -> None:
        self._scene, self._name, self._spans = scene, name, spans

    @cached_property
    def _threads(self) -> tuple[Ints, str]:
        return threads.resolve(self._spans, self._scene.telemetry, self._scene.timelines)

    @cached_property
    def _slowed_ns(self) -> Floats | None:
        return pace.slowed_ns(self._spans, self._threads[0], self._scene.timelines)

    def incidents(self, method: Method, cold_ns: Sequence[int] = ()) -> list[Incident]:
        if method == "correlation":
            detection = detect(self._spans, self._slowed_ns)
            return [self._correlated(detection, rows) for rows in detection.incidents]
        is_cold = self._spans["is_first"] > 0
        if is_cold.any() and not is_cold.all() and (~is_cold).sum() >= MIN_SPANS:
            warm = Series(self._scene, self._name, self._spans[~is_cold])
            return self._cold_starts(is_cold) + warm.incidents(
                method, self._spans["end_ns"][is_cold].tolist()
            )
        detection = detect(self._spans, self._slowed_ns)
        found = [self._attributed(detection, rows) for rows in detection.incidents]
        return self._with_overload(found) + self._slow_core_spells(detection, cold_ns)

    def _cold_starts(self, is_cold: Mask) -> list[Incident]:
        """Cold calls are reported against warm ones, and diagnosed against each other."""
        expected_ns, found = detect(self._spans).expected_ns, []
        for row in np.flatnonzero(is_cold):
            span = self._spans[row : row + 1]
            start = cold.explain(
                self._scene,
                span,
                int(self._threads[0][row]),
                expected_ns[row],
                is_one_of_many=is_cold.sum() > 1,
            )
            if start:
                start_ns, end_ns, cause = start.start_ns, int(span["end_ns"][0]), start.cause
                incident = new_incident(self._scene, self._name, start_ns, end_ns, [cause])
                times = {
                    "normal_ms": round(expected_ns[row] / MS, 3),
                    "worst_ms": round((end_ns - start_ns) / MS, 3),
                }
                found.append(
                    replace(
                        incident,
                        slow_spans=1,
                        excess_ms=cause.excess_ms or 0,
                        method="ledger",
                        normal_ms=times["normal_ms"],
                        worst_ms=times["worst_ms"],
                    )
                )
        if is_cold.sum() >= MIN_SPANS:
            found += Series(self._scene, f"{self._name} (cold)", self._spans[is_cold]).incidents(
                "auto"
            )
        return found

    def _with_overload(self, found: list[Incident]) -> list[Incident]:
        """An overloaded server may never have been healthy, so this needs no baseline."""
        rows = queueing.overloaded(self._spans)
        if rows is None:
            return found
        spans = self._spans[rows]
        dur_ns = (spans["end_ns"] - spans["start_ns"]).astype(float)
        cause = queueing.from_times(
            self._scene, spans, float(spans["queue_ns"] @ np.maximum(spans["count"], 1))
        )
        incident = replace(
            new_incident(
                self._scene,
                self._name,
                int(spans["start_ns"].min()),
                int(spans["end_ns"].max()),
                [cause],
            ),
            slow_spans=int(np.maximum(spans["count"], 1).sum()),
            excess_ms=cause.excess_ms or 0,
            normal_ms=round(float((dur_ns - spans["queue_ns"]).mean()) / MS, 3),
            worst_ms=round(float(dur_ns.max()) / MS, 3),
            method="queue_times",
        )
        during = [other for other in found if other.end >= incident.start]
        # The ledger may know why the server fell behind.
        if (
            sum(other.excess_ms for other in during if other.method == "ledger")
            > incident.excess_ms / 2
        ):
            return found
        return [other for other in found if other not in during] + [incident]

    def pace_remark(self) -> str:
        slowed_ns = 0 if self._slowed_ns is None else float(self._slowed_ns.sum())
        share = slowed_ns / max(int((self._spans["end_ns"] - self._spans["start_ns"]).sum()), 1)
        if share < 0.03:
            return ""
        return (
            f"CPU speed: apart from incidents, {self._name} lost {duration(slowed_ns)} "
            f"({share:.0%}) while {_SLOW_CORE}"
        )

    def _correlated(self, detection: Detection, rows: Ints) -> Incident:
        causes = correlate(self._scene, self._spans, detection, rows)
        return self._incident(detection, rows, "correlation", causes)

    def _from_queue_times(self, detection: Detection, rows: Ints) -> Incident | None:
        queue_ns, counts = self._spans["queue_ns"], np.maximum(self._spans["count"][rows], 1)
        usual_ns = queue_ns[detection.is_normal].mean()
        total_ns = float((detection.dur_ns - detection.expected_ns)[rows] @ counts)
        excess_ns = min(float((queue_ns[rows] - usual_ns) @ counts), total_ns)
        if excess_ns < total_ns / 2:
            return None
        rest = Cause(
            cause="unknown",
            excess_ms=round((total_ns - excess_ns) / MS, 1),
            confidence=0,
            evidence=("the requests also took longer to serve",),
            advice=ADVICE["unknown"],
        )
        causes = [
            queueing.from_times(self._scene, self._spans[rows], excess_ns),
            *([rest] if rest.excess_ms else []),
        ]
        return self._incident(detection, rows, "queue_times", causes)

    def _attributed(self, detection: Detection, rows: Ints) -> Incident:
        tids, remark = self._threads
        if np.mean(tids[rows] > 0) < 0.5 or self._spans["count"].any():
            return self._from_queue_times(detection, rows) or self._correlated(detection, rows)
        causes, ruled_out = attribute(Case(self._scene, self._spans, tids, detection, rows))
        if remark:
            causes[0] = replace(causes[0], evidence=(*causes[0].evidence, remark))
        return replace(
            self._incident(detection, rows, "ledger", causes), ruled_out=tuple(ruled_out)
        )

    def _slow_core_spells(self, explained: Detection, cold_ns: Sequence[int]) -> list[Incident]:
        if self._slowed_ns is None or not self._slowed_ns.any():
            return []
        detection, found = detect(self._spans), []
        end_ns = self._spans["end_ns"]
        edges_ns = np.sort(
            [
                *(end_ns[rows[at]] for rows in explained.incidents for at in (0, -1)),
                *cold_ns,
                *cold_ns,
            ]
        )
        for rows in detection.incidents:
            # Odd numbers lie inside the other incidents, and even ones between them.
            before, after = (
                np.searchsorted(edges_ns, end_ns[rows] + shift) for shift in (-SECOND, SECOND)
            )
            for gap in np.unique(before[(before == after) & (before % 2 == 0)]):
                spell = rows[(before == gap) & (after == gap)]
                excess_ns = float((detection.dur_ns - detection.expected_ns)[spell].sum())
                is_long = detection.dur_ns[spell].sum() >= _SLOW_CORE_SPELL_NS
                if is_long and self._slowed_ns[spell].sum() > excess_ns / 2 > 0:
                    cause = Cause(
                        cause="unknown",
                        excess_ms=round(excess_ns / MS, 1),
                        confidence=0,
                        evidence=(_SLOW_CORE,),
                        advice="give the job whole cores, or a dedicated host",
                    )
                    found.append(self._incident(detection, spell, "ledger", [cause]))
        return found

    def _incident(
        self, detection: Detection, rows: Ints, method: str, causes: list[Cause]
    ) -> Incident:
        start_ns, end_ns = self._spans["start_ns"][rows], self._spans["end_ns"][rows]
        counts = np.maximum(self._spans["count"][rows], 1)
        return replace(
            new_incident(self._scene, self._name, int(start_ns.min()), int(end_ns.max()), causes),
            slow_spans=int(counts[detection.is_slow[rows]].sum()),
            excess_ms=round(
                float((detection.dur_ns - detection.expected_ns)[rows] @ counts) / MS, 1
            ),
            normal_ms=round(float(detection.expected_ns[rows].mean()) / MS, 3),
            worst_ms=round(float((end_ns - start_ns).max()) / MS, 3),
            method=method,
        )


def new_incident(
    scene: Scene, name: str, start_ns: int, end_ns: int, causes: list[Cause]
) -> Incident:
    """An event with no slow spans."""
    host = scene.telemetry.origin.host
    start = Clock(scene.telemetry["clock"]).unix_seconds(start_ns)
    identity = f"{host} {name} {start_ns}".encode(errors="replace")
    return Incident(
        id=hashlib.blake2s(identity, digest_size=5).hexdigest(),
        name=name,
        host=host,
        start=round(start, 6),
        end=round(start + (end_ns - start_ns) / SECOND, 6),
        slow_spans=0,
        excess_ms=0,
        normal_ms=0,
        worst_ms=0,
        method="event",
        ruled_out=(),
        causes=tuple(causes),
    )
