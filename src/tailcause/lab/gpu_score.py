"""Diagnoses the sessions of `gpu_campaign` blind, and compares that with the device's log."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tailcause import pipeline
from tailcause.lab import gpu_truth, harm, runner
from tailcause.lab.blind import blind
from tailcause.lab.faults import FAULTS
from tailcause.lab.gpu_campaign import LABELS
from tailcause.lab.gpu_stage import Loop
from tailcause.lab.trials import Trial
from tailcause.model.findings import Findings
from tailcause.store import reader

Json = dict[str, Any]
RECORDINGS = {"ebpf": runner.WITH_EBPF, "no_ebpf": runner.WITHOUT_EBPF}
# A figure is right within a tenth of itself. A small part has a hundredth of the step.
_WITHIN, _OF_STEP = 0.1, 0.01
_HIDDEN_COPIES = ("accelerate", "trainer")  # made where the loop can put no event of its own
_QUEUE_S = 1  # by then the device has done what was queued during a fault


def score(folders: list[Path], say: Callable[[str], None] = lambda _: None) -> Json:
    sessions, skipped = [], []
    for folder in folders:
        for labels in sorted(folder.rglob(LABELS)):
            say(f"Scoring {labels.parent.name}.")
            sessions += score_session(labels.parent)
        for path in folder.rglob(runner.SKIPPED):
            skipped += path.read_text().splitlines()
    totals = {x: _totals([one for one in sessions if one["recorder"] == x]) for x in RECORDINGS}
    result = {"schema": 1, "simulated": any(one["simulated"] for one in sessions)}
    return result | {"totals": totals, "sessions": sessions, "skipped": skipped}


def score_session(folder: Path) -> list[Json]:
    """One result for each of its recordings."""
    present = {recorder: folder / x for recorder, x in RECORDINGS.items() if (folder / x).exists()}
    found = {recorder: _diagnose(path) for recorder, path in present.items()}
    session = _Session(folder)
    return [{"recorder": recorder} | session.judge(one) for recorder, one in found.items()]


def _diagnose(recording: Path) -> Json:
    """A refusal or a crash gets every question wrong, and the other sessions are still scored."""
    try:
        return pipeline.explain([blind(reader.read(recording))]).findings.to_dict()
    except Exception as error:
        return Findings(spans=0).to_dict() | {"error": repr(error)}


class _Session:
    def __init__(self, folder: Path) -> None:
        self._name, self._labels = folder.name, json.loads((folder / LABELS).read_text())
        self._loop = loop = Loop(**self._labels["loop"])
        self._trials = [Trial(**fields) for fields in self._labels["trials"]]
        gpus = (gpu_truth.gpu_of(x, loop.late_rank, loop.ranks) for x in range(loop.ranks))
        self._steps = [gpu_truth.read(gpu_truth.path(folder, gpu)) for gpu in gpus]

    def judge(self, findings: Json) -> Json:
        start, end = self._labels["period"]
        incidents = [x for x in findings["incidents"] if x["end"] > start and x["start"] < end]
        faults = [self._fault(trial, incidents) for trial in self._trials]
        return {
            "session": self._name,
            "simulated": self._labels["simulated"],
            "hardware": self._labels["hardware"],
            "error": findings.get("error"),
            "faults": faults,
            "figures": [
                x for rank in range(self._loop.ranks) for x in self._figures(rank, findings)
            ],
            "healthy_s": 0 if self._trials else end - start,
            "other_incidents": [
                {"cause": x["causes"][0]["cause"], "after_s": round(x["start"] - start, 1)}
                | {"excess_ms": x["excess_ms"], "lost_ms": self._lost_ms(x["start"], x["end"])[0]}
                for x in incidents
                if not any(_is_during(x, trial) for trial in self._trials)
            ],
            "late_rank": self._loop.late_rank if self._loop.ranks > 1 and faults else None,
            "stragglers": sorted({x["rank"] for x in findings["stragglers"]}),
            "unobserved": findings["unobserved"],
        }

    def _lost_ms(self, start: float, end: float) -> tuple[float, float]:
        offset_s = self._labels["unix_less_monotonic_s"]
        return self._steps[self._loop.late_rank].lost_ms(start - offset_s, end - offset_s)

    def _fault(self, trial: Trial, incidents: list[Json]) -> Json:
        lost_ms, expected_ms = self._lost_ms(trial.start, trial.end)
        firsts = []  # each rank's costliest incident, which is what a user would read first
        for rank in range(self._loop.ranks):
            own = (x for x in incidents if (x["rank"] or 0) == rank and _is_during(x, trial))
            firsts.append(max(own, key=lambda x: x["excess_ms"], default=None))
        first = firsts.pop(self._loop.late_rank)
        return {
            "fault": trial.faults[0],
            "expected": FAULTS[trial.faults[0]].cause,
            "diagnosed": first and first["causes"][0]["cause"],
            "lost_ms": lost_ms,
            "excess_ms": first and first["excess_ms"],
            "hurt": lost_ms >= max(harm.MIN_SLOWDOWN * expected_ms, harm.MIN_LOST_MS),
            "waiting_ranks_blamed_for": [
                x["causes"][0]["cause"]
                for x in firsts
                if x and x["causes"][0]["cause"] not in ("peer", "unknown")
            ],
        }

    def _figures(self, rank: int, findings: Json) -> list[Json]:
        steps = self._steps[rank]
        own = (x for x in findings["profiles"] if (x["rank"] or 0) == rank)
        profile: Json = max(own, key=lambda x: x["count"], default={})
        true = {"step": steps.median_ms} | {k: steps.usual(x) for k, x in steps.parts_ms.items()}
        found = {"step": profile.get("p50_ms"), "idle": profile.get("gpu_idle_ms")}
        if phases := profile.get("phases"):  # one that is not listed took no time
            found |= dict.fromkeys(steps.parts_ms, 0) | {x["phase"]: x["ms"] for x in phases}
        if "idle" in steps.device_ms:
            true["idle"] = steps.usual(steps.device_ms["idle"])
        elif self._loop.name in _HIDDEN_COPIES:
            del true["copy"]
        figures = []
        for name, true_ms in true.items():
            found_ms, room_ms = found.get(name), max(_WITHIN * true_ms, _OF_STEP * true["step"])
            is_right = found_ms is not None and abs(found_ms - true_ms) <= room_ms
            figures.append(
                {"rank": rank, "of": name, "true_ms": true_ms, "ms": found_ms, "right": is_right}
            )
        return figures


def _is_during(incident: Json, trial: Trial) -> bool:
    return bool(incident["start"] <= trial.end + _QUEUE_S and incident["end"] >= trial.start)


def _totals(sessions: list[Json]) -> Json:
    def count(outcomes: list[bool]) -> tuple[int, int]:
        return sum(outcomes), len(outcomes)

    faults = [x for one in sessions for x in one["faults"]]
    figures = [x for one in sessions for x in one["figures"]]
    with_late = [one for one in sessions if one["late_rank"] is not None]
    healthy = [one for one in sessions if one["healthy_s"]]
    return {
        "failed_diagnoses": sum(bool(one["error"]) for one in sessions),
        "first_cause": count([x["diagnosed"] == x["expected"] for x in faults if x["hurt"]]),
        "harmless_faults": sum(not x["hurt"] for x in faults),
        "median_step": count([x["right"] for x in figures if x["of"] == "step"]),
        "parts": count([x["right"] for x in figures if x["of"] not in ("step", "idle")]),
        "idle_time": count([x["right"] for x in figures if x["of"] == "idle"]),
        "healthy_s": round(sum(one["healthy_s"] for one in healthy)),
        "healthy_incidents": sum(len(one["other_incidents"]) for one in healthy),
        "incidents_between_faults": sum(len(x["other_incidents"]) for x in sessions if x["faults"]),
        "late_rank_named": count([one["late_rank"] in one["stragglers"] for one in with_late]),
        "other_ranks_named": sum(len(set(x["stragglers"]) - {x["late_rank"]}) for x in sessions),
        "waiting_ranks_blamed": sum(len(x["waiting_ranks_blamed_for"]) for x in faults),
    }


def describe(session: Json, *, only_wrong: bool) -> list[str]:
    lines = [f"the diagnosis failed: {session['error']}"] if session["error"] else []
    for x in session["figures"]:
        if not (only_wrong and x["right"]):
            found = "not given" if x["ms"] is None else f"{x['ms']:.2f} ms"
            rank = f"rank {x['rank']}: " if x["rank"] else ""
            lines.append(f"{rank}{x['of']} {found}, actually {x['true_ms']:.2f} ms")
    for x in session["faults"]:
        name = f"{x['fault']} ({x['lost_ms']:.0f} ms lost)"
        if not x["hurt"]:
            lines.append(f"{name} did too little harm to count")
        elif not (only_wrong and x["diagnosed"] == x["expected"]):
            lines.append(
                f"{name}: expected {x['expected']}, diagnosed {x['diagnosed'] or 'nothing'}"
            )
        if causes := x["waiting_ranks_blamed_for"]:
            lines.append(f"{name}: waiting ranks were blamed for {', '.join(causes)}")
    lines += [
        f"with no fault, {x['after_s']} s in: {x['cause']} of {x['excess_ms']:.0f} ms, "
        f"where the device lost {x['lost_ms']:.0f} ms"
        for x in session["other_incidents"]
    ]
    late = [] if session["late_rank"] is None else [session["late_rank"]]
    if session["stragglers"] != late:
        lines.append(f"late ranks {session['stragglers']}, actually {late}")
    return lines


def text(result: Json) -> str:
    lines = ["The GPU is simulated.", ""] if result["simulated"] else []
    for session in result["sessions"]:
        if wrong := describe(session, only_wrong=True):
            lines += [f"{session['session']}, {session['recorder']}:", *(f"  {x}" for x in wrong)]
    lines += ["", "| | With eBPF | Without |", "|---|---|---|"]
    for key in result["totals"]["ebpf"]:
        cells = (totals[key] for totals in result["totals"].values())
        row = (str(x) if isinstance(x, int) else "{} of {}".format(*x) for x in cells)
        lines.append(f"| {key.replace('_', ' ')} | {' | '.join(row)} |")
    return "\n".join(lines + [f"skipped: {x}" for x in result["skipped"]])
