"""Diagnoses saved sessions blind, and only then compares the findings with the labels."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tailcause import pipeline
from tailcause.analysis.node import Method, Options
from tailcause.importers.log import LatencyLog
from tailcause.lab import harm, live, runner, sites
from tailcause.lab.blind import Aliases
from tailcause.lab.faults import FAULTS, SIMULATED
from tailcause.lab.real import agreement
from tailcause.lab.trials import Trial
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings, Incident
from tailcause.model.notes import Series, Task
from tailcause.model.states import State
from tailcause.model.tables import SECOND, Table, Use
from tailcause.model.telemetry import Telemetry
from tailcause.model.verdicts import EvidenceKind, Part
from tailcause.pipeline import Diagnosis
from tailcause.report.findings import incident_id
from tailcause.store import reader

METHODS = ("default", "all_detail", "paper", "gpu_only", "no_ebpf")


@dataclass(frozen=True)
class Verdict:
    """`culprit_is_right` also holds when there is none and none is named."""

    causes: list[str]
    confidence: float
    culprit_is_right: bool
    kinds: list[EvidenceKind]
    accuses_bystander: bool = False
    site: sites.Mark = "none"
    where: str = ""  # the site, with its real names


@dataclass(frozen=True)
class Outcome:
    session: str
    workload: str
    trial: Trial
    truth: list[str]
    lost_ms: float
    hurt: bool
    verdicts: dict[str, Verdict | None]  # None: no incident was found
    live: dict[str, Any] | None = None

    @property
    def is_simulated(self) -> bool:
        return self.workload == SIMULATED


@dataclass
class Results:
    outcomes: list[Outcome] = field(default_factory=list)
    control_s: float = 0
    # For each method, the top cause of every incident in the controls, and whom they accused.
    control_causes: dict[str, list[str]] = field(default_factory=lambda: {m: [] for m in METHODS})
    accusations: dict[str, list[str]] = field(default_factory=lambda: {m: [] for m in METHODS})
    # The workload, the method and the first part of each of those incidents.
    alarms: list[tuple[str, str, Part]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    hardware: set[str] = field(default_factory=set)
    agreements: list[agreement.Agreement] = field(default_factory=list)


def incident_during(findings: Findings, trial: Trial) -> Incident | None:
    """The costliest one, which is what a user would read first."""
    overlapping = (i for i in findings.incidents if i.start <= trial.end and i.end >= trial.start)
    return max(overlapping, key=lambda incident: incident.excess_ms, default=None)


def score(
    folders: list[Path],
    say: Callable[[str], None] = lambda _: None,
    methods: Collection[str] = METHODS,
) -> Results:
    sessions = sorted(path.parent for folder in folders for path in folder.rglob(runner.LABELS))
    if not sessions:
        raise InputError(
            "There are no lab sessions there; give a folder that `tailcause lab run` wrote."
        )
    results = Results()
    for path in (path for folder in folders for path in folder.rglob(runner.SKIPPED)):
        results.skipped += path.read_text().splitlines()
    for number, folder in enumerate(sessions, 1):
        say(f"[{number}/{len(sessions)}] Scoring {folder.name}.")
        _score_session(folder, results, methods)
    return results


def diagnose_blind(
    folder: Path, log: Table, aliases: Aliases, methods: Collection[str] = METHODS
) -> tuple[dict[str, Diagnosis], Telemetry]:
    probed = aliases.hide(reader.read(folder / runner.WITH_EBPF))
    inputs: dict[str, tuple[Telemetry, Method]] = {"default": (probed, "auto")}
    whole = probed  # the baselines collect all the time, so they get all that there is
    if (folder / runner.ALL_DETAIL).exists():
        whole = aliases.hide(reader.read(folder / runner.ALL_DETAIL))
        inputs["all_detail"] = whole, "auto"
    inputs["paper"] = whole, "correlation"
    inputs["gpu_only"] = _gpu_metrics_only(whole), "correlation"
    if (folder / runner.WITHOUT_EBPF).exists():
        inputs["no_ebpf"] = (
            _with_spans(aliases.hide(reader.read(folder / runner.WITHOUT_EBPF)), log),
            "auto",
        )
    return {
        name: pipeline.explain([x], Options(how, has_profiles=False))
        for name, (x, how) in inputs.items()
        if name in methods
    }, probed


def _gpu_metrics_only(telemetry: Telemetry) -> Telemetry:
    notes = [
        n
        for n in telemetry.notes
        if not isinstance(n, Series) or n.signal.startswith(("gpu", "pcie"))
    ]
    usage, ledger = telemetry["usage"], telemetry["ledger"]
    tables = {
        "usage": usage[np.isin(usage["kind"], (Use.GPU_MEMORY, Use.GPU_BUSY))],
        "ledger": ledger[ledger["state"] != State.THROTTLED],  # the detector needs the rest
    }
    return Telemetry(telemetry.tables | tables, notes)


def _with_spans(telemetry: Telemetry, log: Table) -> Telemetry:
    """Without eBPF, a job that marks no spans is diagnosed from its log."""
    if len(telemetry["spans"]):
        return telemetry
    spans = LatencyLog(Path(), log, [], ("start", "end"), []).during(telemetry["clock"])
    return Telemetry(telemetry.tables | {"spans": spans}, telemetry.notes)


def _score_session(folder: Path, results: Results, methods: Collection[str]) -> None:
    log = harm.read_log(next(folder.glob(f"{runner.LOG}*")))
    aliases = Aliases()
    found, telemetry = diagnose_blind(folder, log, aliases, methods)

    labels, trials = runner.read_labels(folder)
    results.skipped += labels["skipped"]
    results.hardware.add(labels["hardware"])
    if period := labels.get("counted"):
        program = labels.get("program", labels["workload"])
        results.agreements.append(agreement.measure(program, telemetry, log, period))
    parents = {task.pid: task.parent_pid for task in telemetry.all(Task)}
    for trial in (trial for trial in trials if trial.faults):
        truth = [str(FAULTS[fault].cause) for fault in trial.faults]
        verdicts = {name: _verdict(one, trial, parents, aliases) for name, one in found.items()}
        lost_ms, hurt = harm.lost_ms(log, trial, trials)
        results.outcomes.append(
            Outcome(
                folder.name,
                labels["workload"],
                trial,
                truth,
                round(lost_ms),
                hurt,
                verdicts,
                live.verdict(folder, trial, truth[0]),
            )
        )
    if any(trial.faults for trial in trials):
        return
    results.control_s += float(np.ptp(telemetry["clock"]["t_ns"])) / SECOND
    for name, diagnosis in found.items():
        results.alarms += [
            (labels["workload"], name, x.parts[0]) for x in diagnosis.result.slowdowns
        ]
        for incident in diagnosis.findings.incidents:
            results.control_causes[name].append(incident.causes[0].cause)
            results.accusations[name] += [
                f"{folder.name}: {cause.cause}, pid {cause.culprit.pid}"
                for cause in incident.causes
                if cause.culprit and cause.culprit.pid not in telemetry.target_pids
            ]


def _verdict(
    found: Diagnosis, trial: Trial, parents: dict[int, int], aliases: Aliases
) -> Verdict | None:
    if (incident := incident_during(found.findings, trial)) is None:
        return None
    top = incident.causes[0]
    named = top.culprit.pid if top.culprit else None
    # stress-ng does its work in children.
    is_right = named == trial.culprits[0] or (
        named is not None and parents.get(named, 0) == trial.culprits[0]
    )
    parts = next(one.parts for one in found.result.slowdowns if incident_id(one) == incident.id)
    accuses = any(part.culprit and part.culprit.pid in trial.innocents for part in parts)
    causes, kinds = [str(part.cause) for part in parts], [part.kind for part in parts]
    site = sites.mark(top.site, trial.faults[0], aliases.reveal)
    where = aliases.reveal(str(top.site or ""))
    return Verdict(causes, top.confidence, is_right, kinds, accuses, site, where)
