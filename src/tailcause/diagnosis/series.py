"""The incidents among the spans of one name."""

import hashlib
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from tailcause.diagnosis import pace, threads
from tailcause.diagnosis.attribute import attribute
from tailcause.diagnosis.case import Case
from tailcause.diagnosis.correlate import correlate
from tailcause.diagnosis.detect import Detection, detect
from tailcause.diagnosis.scene import Scene
from tailcause.model.clock import Clock
from tailcause.model.findings import Cause, Incident
from tailcause.model.tables import MS, SECOND, Floats, Ints, Table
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

    def incidents(self, method: Method) -> list[Incident]:
        if method == "correlation":
            detection = detect(self._spans)
            return [self._correlated(detection, rows) for rows in detection.incidents]
        detection = detect(self._spans, self._slowed_ns)
        found = [self._attributed(detection, rows) for rows in detection.incidents]
        return found + self._slow_core_spells(detection)

    def pace_remark(self) -> str:
        slowed_ns = 0 if self._slowed_ns is None else float(self._slowed_ns.sum())
        share = slowed_ns / max(int((self._spans["end_ns"] - self._spans["start_ns"]).sum()), 1)
        if share < 0.03:
            return ""
        return f"CPU speed: apart from incidents, {self._name} lost {duration(slowed_ns)} ({share:.0%}) while {_SLOW_CORE}"

    def _correlated(self, detection: Detection, rows: Ints) -> Incident:
        causes = correlate(self._scene, self._spans, detection, rows)
        return self._incident(detection, rows, "correlation", causes)

    def _attributed(self, detection: Detection, rows: Ints) -> Incident:
        tids, remark = self._threads
        if np.mean(tids[rows] > 0) < 0.5:
            return self._correlated(detection, rows)
        causes, ruled_out = attribute(Case(self._scene, self._spans, tids, detection, rows))
        if remark:
            causes[0] = replace(causes[0], evidence=(*causes[0].evidence, remark))
        return replace(
            self._incident(detection, rows, "ledger", causes), ruled_out=tuple(ruled_out)
        )

    def _slow_core_spells(self, explained: Detection) -> list[Incident]:
        if self._slowed_ns is None or not self._slowed_ns.any():
            return []
        detection, found = detect(self._spans), []
        end_ns = self._spans["end_ns"]
        edges_ns = np.array([end_ns[rows[at]] for rows in explained.incidents for at in (0, -1)])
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
        return replace(
            new_incident(self._scene, self._name, int(start_ns.min()), int(end_ns.max()), causes),
            slow_spans=int(detection.is_slow[rows].sum()),
            excess_ms=round(float((detection.dur_ns - detection.expected_ns)[rows].sum()) / MS, 1),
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
