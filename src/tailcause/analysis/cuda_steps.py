"""Infers spans from the pattern of a job's CUDA waits and collectives."""

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.model.notes import Label, Note
from tailcause.model.tables import (
    FIRST_COLLECTIVE,
    FIRST_INFERRED_NAME,
    SPANS,
    Floats,
    GpuFunction,
    Ints,
    Table,
    groups,
    table,
)
from tailcause.model.telemetry import Telemetry


def infer(telemetry: Telemetry) -> Telemetry:
    """One series for each process, from the thread that waits for the GPU most."""
    calls = telemetry["gpu_calls"][np.argsort(telemetry["gpu_calls"]["start_ns"], kind="stable")]
    calls = calls[calls["function"] != GpuFunction.INIT]
    by_process: dict[int, list[Ints]] = {}
    for tid, rows in groups(calls["tid"]).items():
        if task := telemetry.task(tid, int(calls["start_ns"][rows[0]])):
            by_process.setdefault(task.pid, []).append(rows)
    found = [np.zeros(0, SPANS)]
    for pid, threads in by_process.items():
        main = max(threads, key=lambda rows: _waiting(calls[rows]))
        own = calls[np.sort(np.concatenate(threads))]
        tid = int(calls["tid"][main[0]])
        task = telemetry.task(tid, int(own["start_ns"][0]))
        spans = _lone_collectives(own[(own["tid"] == tid) | (own["function"] >= FIRST_COLLECTIVE)])
        spans = _steps(calls[main]) if spans is None else spans
        spans["pid"], spans["tid"] = pid, task.inner_tid if task else tid
        found.append(spans)
    names = {FIRST_INFERRED_NAME: "step"} | {
        FIRST_INFERRED_NAME + f: f.name.lower() for f in GpuFunction if f >= FIRST_COLLECTIVE
    }
    labels: list[Note] = [Label("span", number, text) for number, text in names.items()]
    return Telemetry({"spans": np.concatenate(found)}, labels)


def _waiting(calls: Table) -> tuple[int, int]:
    is_wait = calls["function"] < FIRST_COLLECTIVE
    return int((calls["end_ns"] - calls["start_ns"]).sum()), int(is_wait.sum())


def _lone_collectives(calls: Table) -> Table | None:
    """A collective only enqueues. It can be timed where a wait follows it and nothing else."""
    is_collective = calls["function"] >= FIRST_COLLECTIVE
    is_wait = (calls["function"] < GpuFunction.COPY) & (calls["end_ns"] > calls["start_ns"])
    on_other_stream = (calls["function"][1:] == GpuFunction.STREAM_WAIT) & (
        calls["stream"][1:] != calls["stream"][:-1]
    )
    is_lone = (
        is_collective[:-1] & is_wait[1:] & ~np.r_[False, is_collective[:-2]] & ~on_other_stream
    )
    lone = np.flatnonzero(is_lone)
    if len(lone) < max(T.MIN_SPANS, T.LONE_COLLECTIVE_SHARE * is_collective.sum()):
        return None
    start_ns, end_ns = calls["start_ns"][lone], calls["end_ns"][lone + 1]
    # A training step with one all-reduce looks alike, but has its own work in between.
    is_tight = np.median(start_ns[1:] - end_ns[:-1]) < max(
        T.TIGHT_GAP_SHARE * np.median(end_ns - start_ns), T.CALL_NOISE_NS
    )
    if not is_tight and len(np.unique(calls["bytes"][lone])) < 2:
        return None
    name = calls["function"][lone].astype(int) + FIRST_INFERRED_NAME
    return table(
        SPANS, len(lone), start_ns=start_ns, end_ns=end_ns, name=name, size=calls["bytes"][lone]
    )


def _steps(calls: Table) -> Table:
    if len(calls) < T.MIN_SPANS:
        return np.zeros(0, SPANS)
    features = _features(calls)
    middle = max((len(calls) - T.PERIOD_SAMPLE_CALLS) // 2, 0)
    sample = features[middle : middle + T.PERIOD_SAMPLE_CALLS]
    period = _period(sample)
    if period is None:
        return np.zeros(0, SPANS)
    edges_ns = calls["end_ns"][_boundaries(features, _template(sample, period))]
    count = max(len(edges_ns) - 1, 0)
    return table(
        SPANS,
        count,
        start_ns=edges_ns[:-1],
        end_ns=edges_ns[1:],
        name=FIRST_INFERRED_NAME,
        size=np.nan,
    )


def _features(calls: Table) -> Floats:
    """For each call: what it is, and how long it and the gap before it took, as logarithms.
    A copy's size is left out, as it follows the batch."""
    is_collective = calls["function"] >= FIRST_COLLECTIVE
    identity = np.column_stack([calls["function"], calls["bytes"] * is_collective])
    kind = np.unique(identity, axis=0, return_inverse=True)[1].ravel()
    gap_ns = np.maximum(calls["start_ns"] - np.r_[calls["start_ns"][0], calls["end_ns"][:-1]], 0)
    dur_ns = calls["end_ns"] - calls["start_ns"]
    return np.column_stack(
        [kind, np.log(dur_ns + T.CALL_NOISE_NS), np.log(gap_ns + T.CALL_NOISE_NS)]
    )


def _distance(left: Floats, right: Floats) -> Floats:
    apart = np.minimum(np.abs(left - right), 1)
    return np.asarray(2 * apart[..., 0] + apart[..., 1] + apart[..., 2])


def _period(features: Floats) -> int | None:
    """The shortest shift that lays the calls on themselves nearly as well as any.

    Long calls count for more. "Nearly" keeps a call on every 25th step from making 25 steps one.
    """
    weights = np.exp(features[:, 1:]).sum(axis=1)
    weights = np.minimum(weights, np.quantile(weights, T.CALL_WEIGHT_QUANTILE))
    shifts = range(1, min(T.MAX_PERIOD_CALLS, len(features) // T.MIN_PERIODS) + 1)
    misfit = np.array(
        [
            np.average(_distance(features[shift:], features[:-shift]), weights=weights[shift:])
            for shift in shifts
        ]
    )
    if misfit.min() > T.MAX_MISFIT:
        return None
    near = max(
        T.NEAR_BEST_TIMES * misfit.min() + T.MISFIT_SLACK, np.median(misfit) / T.BELOW_MEDIAN_TIMES
    )
    return int(np.argmax(misfit <= near)) + 1


def _template(features: Floats, period: int) -> Floats:
    """A typical step's calls, ending with its longest wait."""
    windows = features[: len(features) // period * period].reshape(-1, period, features.shape[1])
    windows = windows[: T.TEMPLATE_STEPS]
    misfit = np.median(_distance(windows[:, None], windows[None]).mean(axis=2), axis=1)
    typical: Floats = windows[int(misfit.argmin())]
    return np.roll(
        typical, -1 - int(np.argmax(typical[:, 1] + T.GAP_TIE_SHARE * typical[:, 2])), axis=0
    )


def _boundaries(features: Floats, template: Floats) -> Ints:
    """The last call of each step. An extra call now and then, for logging say, is stepped over."""
    period = len(template)
    count = len(features) - period + 1
    misfit = (
        sum(_distance(features[at : at + count], template[at]) for at in range(period)) / period
    )
    costs: list[float] = np.asarray(misfit).tolist()
    at = int(np.argmin(costs[:period]))
    found = []
    while at < count:
        found.append(at + period - 1)
        regular = at + period
        if regular >= count:
            break
        best = min(range(at + period // 2 + 1, min(regular + period, count)), key=costs.__getitem__)
        at = best if costs[best] < T.SKIP_TIMES * costs[regular] - T.SKIP_SLACK else regular
    return np.array(found, np.int64)
