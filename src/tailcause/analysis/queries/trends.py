"""What grows steadily through a run: its steps' time, or its memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.compare import Contrast
from tailcause.analysis.limits import MAX_SAMPLED_SPANS
from tailcause.analysis.queries import incidents
from tailcause.model import thresholds as T
from tailcause.model.hangs import Trend
from tailcause.model.notes import Hoard
from tailcause.model.rows import is_in, pairs
from tailcause.model.servers import are_intervals
from tailcause.model.sites import Place, Stack
from tailcause.model.tables import SECOND, Floats, Held, SpanSource, Table
from tailcause.model.verdicts import Basis, EvidenceKind, Fact, JobId, Part, Slowdown

_BLOCKS, _LEAST_NS, _LEAST_BYTES = 12, 8 * SECOND, 32e6
_WHOSE = {
    Held.PROCESS: "own_memory",
    Held.HELPERS: "helpers_memory",
    Held.CGROUP: "cgroup_memory",
    Held.SHARED: "shared_memory",
    Held.GPU: "gpu_memory",
}


class Line(NamedTuple):
    """Through the medians of equal times, and out to both ends."""

    t_ns: Floats
    levels: Floats

    @property
    def rise(self) -> float:
        return float(self.levels[-1] - self.levels[0])

    def period(self, job: Job) -> tuple[float, float]:
        return job.clock.unix_seconds(int(self.t_ns[0])), job.clock.unix_seconds(int(self.t_ns[-1]))

    def slope(self, share: float) -> float:
        """For each nanosecond, over the last so much of it."""
        first = min(round((1 - share) * len(self.t_ns)), len(self.t_ns) - T.MIN_SAMPLES)
        return float(np.polyfit(self.t_ns[first:] - self.t_ns[0], self.levels[first:], 1)[0])


def _steady_rise(t_ns: Table, values: Table) -> Line | None:
    """Over all of the time, or else its second half. A jump or two are no trend."""
    for since_ns in (t_ns[0], (t_ns[0] + t_ns[-1]) // 2):
        firsts = np.unique(np.searchsorted(t_ns, np.linspace(since_ns, t_ns[-1], _BLOCKS, False)))
        if t_ns[-1] - since_ns < _LEAST_NS or len(firsts) < T.MIN_SPANS:
            break
        times, levels = (
            np.array([np.median(x) for x in np.split(y, firsts)[1:]]) for y in (t_ns, values)
        )
        order = np.sign(np.subtract.outer(levels, levels))[np.tril_indices(len(levels), -1)]
        is_even = np.diff(levels).max() < T.LEADER_SHARE * (levels[-1] - levels[0])
        if is_even and order.mean() > T.DOMINANT_SHARE:
            ends_ns, near = (
                (t_ns[firsts[0]], t_ns[-1]),
                (np.s_[: T.MIN_SAMPLES], np.s_[-T.MIN_SAMPLES :]),
            )
            first, last = (
                np.polyfit(times[rows] - end_ns, levels[rows], 1)[1]
                for end_ns, rows in zip(ends_ns, near, strict=True)
            )
            return Line(np.r_[ends_ns[0], times, ends_ns[1]], np.r_[first, levels, last])
    return None


def of_steps(series: Series) -> tuple[Trend, list[Slowdown]] | None:
    """With the incidents that stand out from it. A queue that grows is an incident of its own."""
    spans = series.spans
    if series.is_requests or len(spans) < T.MIN_REPEATS * _BLOCKS or are_intervals(spans):
        return None
    some = series[:: max(len(series) // (_BLOCKS * MAX_SAMPLED_SPANS), 1)]
    if (
        np.mean(some.spans["start_ns"][1:] < some.spans["start_ns"][:-1] + some.dur_ns[:-1] / 2)
        > T.NOISE_SHARE
    ):
        return None
    line = _steady_rise(some.spans["end_ns"], some.on_fast_core_ns) or _by_size(some)
    if not line or line.rise < T.NOTABLE_SHARE * line.levels[1]:
        return None
    edges = np.searchsorted(spans["end_ns"], line.t_ns[[0, T.MIN_SAMPLES, -1 - T.MIN_SAMPLES]])
    early, late = series[edges[0] : edges[1] + 1], series[edges[2] :]
    first_ns, last_ns = float(line.levels[0].clip(line.levels[1] / 2)), float(line.levels[-1])
    lost_ns = (np.interp(spans["end_ns"][edges[0] :], *line) - first_ns).sum()
    grew = Fact(
        "time_grew", first_ns=first_ns, last_ns=last_ns, count=len(spans) - edges[0], ns=lost_ns
    )
    part = _larger_inputs(early, late) or verdict.explain(Contrast(late, early)).parts[0]
    if part.facts and part.facts[0].key == "slow_core":
        return None
    if part.cause == "unknown":
        part = replace(part, facts=(), advice=Fact("try_what_piles_up"))
    elif part.cause != "larger_input":
        part = replace(part, facts=(Fact("in_late_steps", what=part.facts[0]), *part.facts[1:]))
    part = replace(part, excess_ns=float(lost_ns), facts=(grew, *part.facts))
    job, unix = series.job, line.period(series.job)
    trend = Trend(job.id, job.outline.host, series.name, "duration", *unix, first_ns, last_ns, part)
    return trend, list(_spikes(series, line))


def _by_size(series: Series) -> Line | None:
    """Sizes have no noise, and show a rise that a busy host hides in the times."""
    size = series.spans["size"]
    if not (np.isfinite(size).all() and (line := _steady_rise(series.spans["end_ns"], size))):
        return None
    fit = np.polyfit(size, series.on_fast_core_ns, 1)
    return Line(line.t_ns, np.polyval(fit, line.levels).astype(float))


def _larger_inputs(early: Series, late: Series) -> Part | None:
    """Attention takes time by the square of a length, so work may outgrow its size."""
    first, last = (float(np.median(one.spans["size"])) for one in (early, late))
    longer = np.median(late.on_fast_core_ns) / np.median(early.on_fast_core_ns)
    if not (first > 0 and last > (1 + T.CLOSE_SHARE) * first and longer < (last / first) ** 2):
        return None
    facts = (Fact("size_grew", first=first, last=last),)
    return Part(
        "larger_input",
        None,
        EvidenceKind(Basis.MEASURED, is_clear=True),
        facts,
        advice=Fact("try_shuffling"),
    )


def _spikes(series: Series, line: Line) -> Iterator[Slowdown]:
    """Each stretch is short enough to have a usual step of its own."""
    end_ns = series.spans["end_ns"]
    count = int(np.clip(len(series) // (T.MIN_REPEATS * _BLOCKS), 1, _BLOCKS))
    for rows in np.array_split(np.arange(len(series)), count):
        for one in incidents.by_contrast(series[rows[0] : rows[-1] + 1], int(end_ns[0]) - 2**62):
            own = series[(end_ns > one.start_ns) & (end_ns <= one.end_ns)]
            on_line_ns = np.interp(own.spans["end_ns"], *line).sum()
            if not len(own) or own.dur_ns.sum() > (1 + T.NOTABLE_SHARE) * on_line_ns:
                yield one


def of_memory(host: Job, jobs: Sequence[JobId]) -> Iterator[Trend]:
    """While steps were taken. A server's caches fill for hours, so it has none."""
    seen = host.outline
    rows, spans = seen["memory"].compress(seen["memory"]["step"] > 0), seen["spans"]
    if not len(rows) or np.any(spans["source"] == SpanSource.REQUEST_HOOK):
        return
    growing: dict[tuple[int, int], tuple[Table, Line]] = {}
    for key, at in pairs(rows["pid"], rows["kind"]).items():
        own = rows.take(at)
        own = own[: np.searchsorted(own["step"], own["step"].max()) + 1]
        if (line := _steady_rise(own["t_ns"], own["bytes"])) and _is_leak(line):
            growing[key] = own, line
    hoards = seen.all(Hoard)
    for pid, kind in list(growing):
        # A fork starts with its parent's memory, and a cgroup counts that of all.
        is_inherited = kind == Held.HELPERS and (pid, Held.PROCESS) in growing
        is_inherited &= not any(x.leader_pid == pid != x.pid for x in hoards)
        is_sum = kind == Held.CGROUP and any(x != (pid, kind) and x[1] != Held.GPU for x in growing)
        if is_inherited or is_sum:
            del growing[pid, kind]
    for (pid, kind), (own, line) in growing.items():
        sharing = [
            x
            for (_, k), (_, x) in growing.items()
            if (k == Held.SHARED) == (kind == Held.SHARED) and k != Held.GPU
        ]
        slope = sum(one.slope(0.5) for one in ([line] if kind == Held.GPU else sharing))
        own_hoards = [
            x for x in hoards if x.leader_pid == pid and (x.pid != pid) == (kind == Held.HELPERS)
        ]
        yield _memory_trend(host, jobs, own, line, own_hoards, own["free_bytes"][-1] / slope)


def _is_leak(line: Line) -> bool:
    """A cache that fills slows down, and then stops."""
    is_large = line.rise > max(_LEAST_BYTES, T.NOISE_SHARE * line.levels[0])
    mean = line.rise / (line.t_ns[-1] - line.t_ns[0])
    return is_large and min(line.slope(0.5), line.slope(T.NOTABLE_SHARE)) > 0.5 * mean


def _memory_trend(
    host: Job, jobs: Sequence[JobId], rows: Table, line: Line, hoards: list[Hoard], left_ns: float
) -> Trend:
    seen, pid, kind = host.outline, int(rows["pid"][0]), Held(rows["kind"][0])
    steps = np.ptp(np.interp(line.t_ns[[0, -1]], rows["t_ns"], rows["step"]))
    first, last = max(float(line.levels[0]), 0), float(line.levels[-1])
    facts = [
        Fact(
            "memory_grew",
            whose=Fact(_WHOSE[kind]),
            first=first,
            last=last,
            each=line.rise / max(steps, 1),
        ),
        Fact("limit_ahead", limit=rows["limit_bytes"][-1], ns=left_ns),
    ]
    latest = {(one.name, one.frame): one for one in hoards if one.t_ns > line.t_ns[0]}
    found = sorted(latest.values(), key=lambda one: -one.length)[: T.MIN_SAMPLES]
    for one in found:
        where = Fact("at_frame", frame=one.frame) if one.frame else ""
        facts.append(Fact("hoard", name=one.name, count=one.length, holds=one.holds, place=where))
    part = Part(
        "unknown", None, EvidenceKind(Basis.NONE), tuple(facts), advice=Fact("try_detaching")
    )
    if found:
        frames = tuple(one.frame for one in found if one.frame and len(found) == 1)
        part = replace(
            part,
            cause="application",
            kind=EvidenceKind(Basis.INFERRED, is_clear=True),
            advice=Fact("try_keeping_less", names=[one.name for one in found]),
            place=Place(stack=Stack(frames)) if frames else None,
        )
    own = seen["spans"].compress(is_in(seen["spans"]["pid"], [pid]))
    name = seen.label("span", int(np.bincount(own["name"]).argmax())) if len(own) else ""
    job = next((one for one in jobs if pid in (one.pids or ())), host.id)
    unix = line.period(host)
    of = "gpu_memory" if kind == Held.GPU else "memory"
    return Trend(job, seen.host, name, of, *unix, first, last, part, float(left_ns))  # type: ignore[arg-type]
