"""Slowdowns with no spike: against another run, of many steps, and on crowded CPUs."""

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown import sizes
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series, by_name, span_keys
from tailcause.analysis.compare import Contrast
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.detect.detector import detect
from tailcause.analysis.limits import MAX_USUAL_SPANS
from tailcause.analysis.queries.two_runs import LEAST_CHANGE_SHARE
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.result import Result
from tailcause.model.rows import is_in, lengths_ns, sums, total_ns
from tailcause.model.signals import Signal
from tailcause.model.states import State
from tailcause.model.tables import Table
from tailcause.model.verdicts import Fact, Slowdown


def against_baseline(job: Job, baseline: Job) -> Result:
    """An incident for each name that is slower all along, and remarks on the others."""
    ours, theirs = (one.outline.origin.ledger_source for one in (job, baseline))
    if ours != theirs:
        return Result(remarks=[Fact("baseline_differs", ours=ours, theirs=theirs)])
    result, past = Result(), by_name(baseline)
    for name, spans in by_name(job).items():
        if len(spans) < T.MIN_SPANS:
            continue
        if len(past.get(name, ())) < T.MIN_SPANS:
            result.remarks.append(Fact("baseline_lacks", name=name))
            continue
        c = Contrast(slow := _calm(job, name, spans), before := _calm(baseline, name, past[name]))
        least_ns = max(LEAST_CHANGE_SHARE * c.expected_ns.sum(), T.MIN_EXCESS_NS)
        found = verdict.judge(c, "baseline") if c.lost_ns >= least_ns else None
        if (
            found
            and found.excess_ns - sum(part.ns_of("slow_core") for part in found.parts) >= least_ns
        ):
            result.slowdowns.append(found)
        else:
            means = {"ns": slow.dur_ns.mean(), "before_ns": before.dur_ns.mean()}
            result.remarks.append(Fact("no_slower", name=name, **means))
    return result


def _calm(job: Job, name: str, spans: Table) -> Series:
    """Spikes are incidents of their own."""
    series, is_calm = Series.of(job, name, spans), np.ones(len(spans), bool)
    for rows in detect(spans, series.dur_ns).incidents:
        is_calm[rows] = False
    return series[is_calm]


def frequent_stalls(steps: Series, incidents: list[Slowdown]) -> list[Fact]:
    """Stalls that come all the time are a job's normal. A recording shows them in the budget, but
    a log would show them nowhere."""
    if steps.has_parts or not len(steps) or not total_ns(spans := steps.spans):
        return []
    each_ns = lengths_ns(spans) / (counts := sizes.counts_of(spans))
    usual_ns = float(np.median(each_ns))
    rows = np.flatnonzero(each_ns > T.LARGE_RISE_TIMES * usual_ns)
    told = np.concatenate([rows[:0], *(one.span_keys for one in incidents)])
    rows = rows[~is_in(span_keys(spans["start_ns"][rows], spans["end_ns"][rows]), told)]
    lost_ns = float((each_ns[rows] - usual_ns) @ counts[rows])
    if (share := lost_ns / total_ns(spans)) < T.NOTABLE_SHARE or not usual_ns:
        return []
    found = {"count": int(counts[rows].sum()), "usual_ns": usual_ns, "share": share}
    return [Fact("frequent_stalls", times=T.LARGE_RISE_TIMES, ns=lost_ns, **found)]


def crowding(series: Series) -> list[Fact]:
    """Says so if the job's threads keep queueing behind each other, and there are CPUs to spare."""
    is_kept = series.job.has_detail(series.spans)
    series = series[is_kept] if is_kept.any() else series
    first = max((len(series) - MAX_USUAL_SPANS) // 2, 0)
    window = Window.of((sample := series[first : first + MAX_USUAL_SPANS]).spans)
    host = series.job.read(window.start_ns, window.end_ns).telemetry
    idle_cpus = window.mean(host.series(Signal.CPU_IDLE).get(""))
    if idle_cpus is None or idle_cpus < T.DOMINANT_SHARE:
        return []
    side = SpanSet.unweighted(sample)
    queued = side.in_state(State.RUNNABLE)
    if (share := queued["dur_ns"].sum() / max(side.sum_ns, 1)) < T.NOTABLE_SHARE:
        return []
    by_cpu = sums(queued["resource"], queued["dur_ns"])
    cpus = [cpu for cpu, ns in by_cpu.items() if ns >= T.MINOR_SHARE * max(by_cpu.values())]
    ran = side.scope.time_in(State.RUNNING, side.scope.threads(side.scope.own_pids))
    ran = window.touching(ran.compress(is_in(ran["what"], cpus)))
    threads, busy_cpus = len(np.unique(ran["tid"])), window.total(ran, "dur_ns") / window.length_ns
    if threads <= len(cpus) or busy_cpus < T.DOMINANT_SHARE * len(cpus):
        return []
    found = {"share": share, "threads": threads, "cpus": cpus, "idle_cpus": idle_cpus}
    return [Fact("crowded", name=series.name, rank=series.job.id.rank, **found)]
