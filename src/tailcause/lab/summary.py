"""The lab's figures. A harmful fault with no incident counts as wrong."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from statistics import fmean
from typing import Any

from tailcause.lab import calibration
from tailcause.lab.live import delay_quantile_s
from tailcause.lab.score import METHODS, Outcome, Results
from tailcause.lab.sites import TRUTHS

_Z_95 = 1.96
_CONFIDENCE_BANDS = {"below 0.7": (0, 0.7), "0.7 to 0.9": (0.7, 0.9), "0.9 or more": (0.9, 1.01)}
# What /proc and the interpreter can show.
_UNPRIVILEGED = ("cpu_contention", "cpu_throttling", "io_pressure", "python_gc", "application")
MISSED = "missed"


def proportion(hits: Iterable[bool]) -> dict[str, Any]:
    """With Wilson's 95% interval, which holds near 100% and for few trials."""
    values = list(hits)
    right, count = sum(values), len(values)
    if not count:
        return {"right": 0, "of": 0, "share": None, "low": None, "high": None}
    share, pull = right / count, _Z_95**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return {
        "right": right,
        "of": count,
        "share": share,
        "low": centre - half,
        "high": centre + half,
    }


def top_cause(outcome: Outcome, method: str) -> str:
    verdict = outcome.verdicts[method]
    return verdict.causes[0] if verdict else MISSED


def is_right(outcome: Outcome, method: str) -> bool:
    return top_cause(outcome, method) == outcome.truth[0]


def _has_right_site(outcome: Outcome, method: str) -> bool:
    verdict = outcome.verdicts[method]
    return verdict is not None and verdict.site == "right" and is_right(outcome, method)


def summarise(results: Results) -> dict[str, Any]:
    singles = [outcome for outcome in results.outcomes if len(outcome.truth) == 1]
    pairs = [outcome for outcome in results.outcomes if len(outcome.truth) == 2]
    methods = [m for m in METHODS if all(m in outcome.verdicts for outcome in results.outcomes)]
    hours = results.control_s / 3600
    return {
        "schema": 1,
        "hardware": sorted(results.hardware),
        "methods": methods,
        "real": _faults([outcome for outcome in singles if not outcome.is_simulated], methods),
        "simulated": _faults([outcome for outcome in singles if outcome.is_simulated], methods),
        "two_faults": {
            "harmless": sum(not outcome.hurt for outcome in pairs),
            "both_lead": {
                m: proportion(_both_lead(o, m) for o in pairs if o.hurt) for m in methods
            },
        },
        "controls": {
            "minutes": results.control_s / 60,
            "incidents": {m: dict(Counter(results.control_causes[m])) for m in methods},
            "accusations": {m: results.accusations[m] for m in methods},
            "accusations_per_hour": {
                m: len(results.accusations[m]) / hours if hours else None for m in methods
            },
        },
        "evidence": _by_evidence(judged := calibration.judged(results)),
        "bands": _by_band(calibration.as_stated(judged)),
        "bands_set_aside": _by_band(calibration.set_aside(judged)),
        "live": _live([o for o in singles if o.hurt and o.live and not o.is_simulated]),
        "spans": [asdict(one) for one in results.agreements],
        "skipped": results.skipped,
        "trials": [asdict(outcome) for outcome in results.outcomes],
    }


def _by_evidence(judged: list[calibration.Judged]) -> list[dict[str, Any]]:
    """What `model.confidence` is set from."""
    kinds = sorted({one.kind for one in judged})
    return [
        x._asdict() | proportion(one.is_right for one in judged if one.kind == x) for x in kinds
    ]


def _by_band(stated: list[tuple[float, bool]]) -> list[dict[str, Any]]:
    found = []
    for band, (low, high) in _CONFIDENCE_BANDS.items():
        if own := [one for one in stated if low <= one[0] < high]:
            mean = fmean(confidence for confidence, _ in own)
            found.append({"band": band, "mean": mean} | proportion(hit for _, hit in own))
    return found


def _live(harmful: list[Outcome]) -> dict[str, Any] | None:
    verdicts = [outcome.live for outcome in harmful if outcome.live]
    if not verdicts:
        return None
    return {
        "offline": proportion(is_right(outcome, "default") for outcome in harmful),
        **{when: proportion(one[when] for one in verdicts) for when in ("first", "final")},
        "median_s": delay_quantile_s(verdicts, 0.5),
        "p95_s": delay_quantile_s(verdicts, 0.95),
    }


def _both_lead(outcome: Outcome, method: str) -> bool:
    verdict = outcome.verdicts[method]
    return verdict is not None and set(verdict.causes[:2]) == set(outcome.truth)


def _faults(outcomes: list[Outcome], methods: list[str]) -> dict[str, Any]:
    harmful = [outcome for outcome in outcomes if outcome.hurt]
    causes = sorted({outcome.truth[0] for outcome in outcomes})
    return {
        "harmless": {c: sum(not o.hurt for o in outcomes if o.truth[0] == c) for c in causes},
        "by_method": {method: _method(harmful, causes, method) for method in methods},
    }


def _method(harmful: list[Outcome], causes: list[str], method: str) -> dict[str, Any]:
    def top_1(chosen: Iterable[Outcome]) -> dict[str, Any]:
        return proportion(is_right(outcome, method) for outcome in chosen)

    judged = [(o, verdict) for o in harmful if (verdict := o.verdicts[method])]
    bands = {
        band: [(o, v) for o, v in judged if low <= v.confidence < high and v.causes[0] != "unknown"]
        for band, (low, high) in _CONFIDENCE_BANDS.items()
    }
    right_culprit = [o for o, verdict in judged if is_right(o, method) and verdict.culprit_is_right]
    return {
        "detected": proportion(o.verdicts[method] is not None for o in harmful),
        "top_1": top_1(harmful),
        "by_cause": {c: top_1(o for o in harmful if o.truth[0] == c) for c in causes},
        "by_workload": {
            w: top_1(o for o in harmful if o.workload == w)
            for w in sorted({o.workload for o in harmful})
        },
        "unprivileged_causes": top_1(o for o in harmful if o.truth[0] in _UNPRIVILEGED),
        "alone": top_1(o for o in harmful if not o.trial.bystanders),
        "with_bystander": top_1(o for o in harmful if o.trial.bystanders),
        "culprit": proportion(o in right_culprit for o in harmful if o.trial.culprits[0]),
        "site": proportion(
            _has_right_site(o, method) for o in harmful if o.trial.faults[0] in TRUTHS
        ),
        "site_wrong": proportion(v.site == "wrong" for _, v in judged if v.site != "none"),
        "bystander_accused": proportion(
            v.accuses_bystander for o, v in judged if o.trial.bystanders
        ),
        "confident": proportion(verdict.confidence >= 0.9 for _, verdict in judged),
        "confidently_wrong": proportion(
            verdict.confidence >= 0.7 and not is_right(o, method) for o, verdict in judged
        ),
        "calibration": {band: top_1(o for o, _ in found) for band, found in bands.items()},
        "mean_confidence": {
            band: fmean(verdict.confidence for _, verdict in found) if found else None
            for band, found in bands.items()
        },
        "confusion": {
            c: dict(Counter(top_cause(o, method) for o in harmful if o.truth[0] == c))
            for c in causes
        },
    }
