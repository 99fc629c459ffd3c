"""Slowdowns with no spike: against another run, and from threads crowded onto few CPUs."""

import numpy as np

from tailcause.diagnosis import ledger, pace, threads
from tailcause.diagnosis.attribute import attribute
from tailcause.diagnosis.case import Case
from tailcause.diagnosis.detect import MIN_EXCESS_NS, MIN_SPANS, against, detect
from tailcause.diagnosis.graft import Graft, later
from tailcause.diagnosis.incidents import Extent, incident
from tailcause.diagnosis.scene import Scene
from tailcause.diagnosis.split import split
from tailcause.diagnosis.window import Window
from tailcause.model.findings import Incident
from tailcause.model.signals import Signal
from tailcause.model.tables import Ints, State, Table
from tailcause.model.telemetry import Telemetry
from tailcause.model.units import counted, duration

_MIN_SLOWDOWN = 0.03
_MIN_CROWDED_SHARE, _MIN_IDLE_CPUS, _SAMPLE_SPANS = 0.25, 0.7, 1000


def _series(telemetry: Telemetry) -> dict[str, Table]:
    spans = telemetry["spans"].take(np.argsort(telemetry["spans"]["end_ns"], kind="stable"))
    return {name: rows for name, rows in split(spans, telemetry).items() if len(rows) >= MIN_SPANS}


def _calm(scene: Scene, spans: Table) -> tuple[Table, Ints]:
    """Spikes are incidents of their own."""
    tids = threads.resolve(spans, scene.telemetry, scene.timelines)[0]
    is_calm = np.ones(len(spans), bool)
    for rows in detect(spans).incidents:
        is_calm[rows] = False
    return spans[is_calm], tids[is_calm]


def against_baseline(run: Telemetry, baseline: Telemetry) -> tuple[list[Incident], list[str]]:
    """An incident for each name that is slower all along, and remarks on the others."""
    scene, past_scene, past_series = Scene(run), Scene(baseline), _series(baseline)
    graft = Graft(run, baseline)
    both = Scene(graft.telemetry)
    incidents, remarks = [], []
    for name, series in _series(run).items():
        if name not in past_series:
            remarks.append(f"The baseline has too few spans named {name} to compare.")
            continue
        (own, own_tids), (past, past_tids) = (
            _calm(scene, series),
            _calm(past_scene, past_series[name]),
        )
        spans = np.concatenate([past, later(own, graft.delay_ns)])
        tids = np.r_[graft.ids(past_tids), own_tids]
        detection = against(spans, len(past), pace.slowed_ns(spans, tids, both))
        (rows,) = detection.incidents
        normal_ns = float(detection.expected_ns[rows].mean())
        excess_ns = float(detection.dur_ns[rows].mean() - normal_ns) * len(rows)
        if excess_ns < max(_MIN_SLOWDOWN * normal_ns * len(rows), MIN_EXCESS_NS):
            took, before = (duration((s["end_ns"] - s["start_ns"]).mean()) for s in (own, past))
            remarks.append(
                f"{name} takes {took}, and {before} in the baseline: no slower, "
                "for its size and the CPU's speed."
            )
            continue
        worst_ns = float((own["end_ns"] - own["start_ns"]).max())
        edges_ns = int(own["start_ns"].min()), int(own["end_ns"].max())
        size = Extent(*edges_ns, len(own), excess_ns, normal_ns, worst_ns)
        causes, ruled_out = attribute(Case(both, spans, tids, detection, rows))
        incidents.append(incident(scene, name, size, "baseline", causes, ruled_out))
    return incidents, remarks


def _crowding(scene: Scene, name: str, spans: Table) -> str:
    """Says so if the job's threads keep queueing behind each other while CPUs idle."""
    spans = spans[max((len(spans) - _SAMPLE_SPANS) // 2, 0) :][:_SAMPLE_SPANS]
    window = Window(spans["start_ns"], spans["end_ns"])
    scene = scene.around(window.start_ns, window.end_ns)
    telemetry = scene.telemetry
    idle_cpus = window.mean(telemetry.series(Signal.CPU_IDLE).get(""))
    if idle_cpus is None or idle_cpus < _MIN_IDLE_CPUS:
        return ""
    tids = threads.resolve(spans, telemetry, scene.timelines)[0]
    pieces = ledger.pieces(scene.timelines, spans, tids, np.ones(len(spans)))
    queued = pieces[pieces["state"] == State.RUNNABLE]
    share = queued["dur_ns"].sum() / max(pieces["dur_ns"].sum(), 1)
    if share < _MIN_CROWDED_SHARE:
        return ""
    by_cpu = np.bincount(queued["what"], queued["dur_ns"])
    cpus = np.flatnonzero(by_cpu >= by_cpu.max() / 10)
    rows = telemetry["ledger"]
    ran = rows[(rows["state"] == State.RUNNING) & np.isin(rows["what"], cpus)]
    own = [
        tid
        for tid in np.unique(ran["tid"]).tolist()
        if (task := telemetry.task(tid, window.end_ns)) and task.is_target
    ]
    busy_cpus = window.total(ran[np.isin(ran["tid"], own)], "dur_ns") / window.length_s / 1e9
    if len(own) <= len(cpus) or busy_cpus < 0.8 * len(cpus):
        return ""
    return (
        f"{name} spends {share:.0%} of its time waiting for a CPU: the job's "
        f"{counted(len(own), 'thread')} are crowded onto CPU {', '.join(map(str, cpus))} while "
        f"{idle_cpus:.1f} CPUs idle. Allow it more (--cpus-per-task, --bind-to, taskset)."
    )


def crowded(telemetry: Telemetry) -> list[str]:
    if not telemetry.series(Signal.CPU_IDLE) and not telemetry.detail:
        return []
    scene = Scene(telemetry)
    return [text for name, s in _series(telemetry).items() if (text := _crowding(scene, name, s))]
