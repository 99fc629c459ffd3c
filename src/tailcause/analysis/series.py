"""Sorts a job's spans into series that each have a baseline of their own."""

from dataclasses import dataclass, field, replace

import numpy as np

from tailcause.analysis import oversize, richest, stuck
from tailcause.analysis import thresholds as T
from tailcause.analysis.job import Job
from tailcause.analysis.timelines import pace, span_threads
from tailcause.analysis.window import Window
from tailcause.model.columns import as_slice, chosen, constant, is_constant
from tailcause.model.notes import LOGGED, Task
from tailcause.model.servers import BETWEEN_TOKENS, FIRST_TOKEN, NOT_STREAMED, whole_requests
from tailcause.model.states import State
from tailcause.model.store import TIMELINES
from tailcause.model.tables import (
    SPANS,
    Activity,
    Call,
    Floats,
    Ints,
    Mask,
    SpanSource,
    Table,
    Work,
    by_end,
    convert,
    distinct,
    groups,
    is_in,
    joined,
    lengths_ns,
    picked,
    split,
)
from tailcause.model.telemetry import Telemetry
from tailcause.model.verdicts import Fact


@dataclass(frozen=True)
class Series:
    """Spans in the order in which they ended, each with its thread, or 0."""

    job: Job
    name: str
    spans: Table
    tids: Ints
    slowed_ns: Floats | None  # what a slower core added, if its speed was measured
    whole: Table  # the spans that these were taken from
    thread_fact: Fact | None = None  # how the threads were inferred, if they were
    big: Table = field(default_factory=lambda: np.zeros(0, oversize.BIG))  # that may delay them

    @staticmethod
    def of(job: Job, name: str, spans: Table, named_by: Table | None = None) -> "Series":
        """The threads are those of `named_by`, where that is the same spans as they were marked."""
        period_ns = int(spans["start_ns"].min()), int(spans["end_ns"].max())
        tids, fact = span_threads.resolve(
            spans if named_by is None else named_by,
            job.outline,
            job.is_summed(spans),
            lambda: job.read(*period_ns, TIMELINES).timelines,
        )
        spans = _past_standstills(spans, tids, job)
        slowed_ns = pace.slowed_ns(spans, _measures(job, spans, tids))
        return Series(job, name, spans, tids, slowed_ns, spans, fact)

    @staticmethod
    def together(one: "Series", other: "Series") -> tuple["Series", "Series"]:
        """With one yardstick for both, as one run may have had a slower core all along."""
        each = zip(*(_measures(x.job, x.spans, x.tids) for x in (one, other)), strict=True)
        spans = joined([one.spans, other.spans])
        found = pace.slowed_ns(spans, [np.concatenate(both) for both in each])
        first, second = (None, None) if found is None else np.split(found, [len(one)])
        return replace(one, slowed_ns=first), replace(other, slowed_ns=second)

    def without_threads(self) -> "Series":
        return replace(self, tids=constant(0, len(self)), slowed_ns=None, thread_fact=None)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: Ints | Mask | slice) -> "Series":
        rows = as_slice(rows)
        slowed_ns = None if self.slowed_ns is None else self.slowed_ns[rows]
        own = picked(self.spans, rows), chosen(self.tids, rows), slowed_ns
        return Series(self.job, self.name, *own, self.whole, self.thread_fact, self.big)

    @property
    def dur_ns(self) -> Floats:
        return self.durations_ns(slice(None))

    def durations_ns(self, rows: Ints | slice) -> Floats:
        """Less what a slower core added."""
        start_ns, end_ns = self.spans["start_ns"][rows], self.spans["end_ns"][rows]
        dur_ns = np.subtract(end_ns, start_ns, np.empty(len(end_ns)))
        if self.slowed_ns is not None:
            dur_ns -= self.slowed_ns[rows]
        return np.asarray(np.maximum(dur_ns, 1, out=dur_ns))

    @property
    def is_requests(self) -> bool:
        """Spans that were marked by hand or logged may be too, but do not say so."""
        return self.spans["source"][0] in richest.REQUESTS

    @property
    def window(self) -> Window:
        return Window.of(self.spans)


def detailed(job: Job, spans: Table) -> Mask:
    """Those of these spans that have their detail, and are a fair sample. One between two that
    were summed was kept for being slow."""
    if not (is_summed := job.is_summed(spans)).any():
        return constant(True, len(spans))
    is_alone = np.r_[True, is_summed[:-1]] & np.r_[is_summed[1:], True]
    return np.asarray(is_fair if (is_fair := ~is_summed & ~is_alone).any() else ~is_summed)


def _measures(job: Job, spans: Table, tids: Ints) -> list[Floats]:
    threads = tuple(filter(None, distinct(tids)))
    run_ns, queued_ns, paces = pace.measure(
        spans, tids, lambda start, end: job.read(start, end, TIMELINES, threads).timelines
    )
    # A sum also holds the time between spans, so those in one are taken to be like the others.
    if tids.any() and (is_summed := job.is_summed(spans)).any():
        dur_ns, is_like = lengths_ns(spans).clip(1), detailed(job, spans)
        for column in (run_ns, queued_ns):
            share = np.median(column[is_like] / dur_ns[is_like]) if is_like.any() else 0
            column[is_summed] = dur_ns[is_summed] * share
    return [run_ns, queued_ns, paces]


def _past_standstills(spans: Table, tids: Ints, job: Job) -> Table:
    """A request that waited while its process finished none was not behind a crowd. Its thread's
    time says what held it up, so that wait no longer counts as a queue."""
    is_long = (spans["queue_ns"] > T.STANDSTILL_NS // 2) & ((tids > 0) | (spans["failed"] > 0))
    if not is_long.any() or spans["source"][0] not in (SpanSource.REQUEST_HOOK, SpanSource.SOCKET):
        return spans
    served_ns = np.median(lengths_ns(spans) - spans["queue_ns"])
    # A client that gives up is no sign of life, and the standstill may never have ended.
    done = job.requests.compress((job.requests["failed"] == 0) | (job.requests["reply_bytes"] > 0))
    last_ns = max(spans["end_ns"].max(), done["end_ns"].max(initial=0))
    least_ns = max(T.STANDSTILL_NS, T.STANDSTILL_TIMES * served_ns)
    queued_ns = spans["queue_ns"].copy()
    long_rows = np.flatnonzero(is_long)
    for pid, at in groups(spans["pid"][long_rows]).items():
        rows, end_ns = long_rows[at], np.r_[done["end_ns"][done["pid"] == pid], last_ns]
        if len(gaps := np.flatnonzero(np.diff(end_ns) > least_ns)):
            start_ns, queue_ns = spans["start_ns"][rows], spans["queue_ns"][rows]
            still_ns = Window(end_ns[gaps], end_ns[gaps + 1]).overlap_ns(
                start_ns, start_ns + queue_ns
            )
            queued_ns[rows[still_ns > T.MOST_SHARE * queue_ns]] = 0
    return convert(spans, SPANS, queue_ns=queued_ns)


def requests(spans: Table) -> Ints:
    """How many each row stands for."""
    if is_constant(counts := spans["count"]):
        return constant(max(counts[0], 1), len(counts), np.int64)
    return np.asarray(np.maximum(counts, 1), np.int64)


def span_keys(spans: Table) -> Ints:
    return keys_of(spans["start_ns"], spans["end_ns"])


def keys_of(start_ns: Ints, end_ns: Ints) -> Ints:
    """They tell spans apart, also where a log's times are coarse."""
    return np.asarray(end_ns ^ (end_ns - start_ns) * T.KEY_PRIME)


def totals(seen: Telemetry) -> tuple[int, int]:
    """How many spans there were, and scraped intervals. A request's tokens are no requests."""
    spans = seen["spans"]
    scraped = spans[spans["count"] > 0]
    counted = int(whole_requests(seen)[spans["count"] > 0].sum())
    unanswered = np.count_nonzero(stuck.overdue(seen)["failed"])
    # Single spans beside a scrape are the same requests, or a sample of them.
    more = np.nansum(
        spans["size"][spans["source"] == SpanSource.LINE].clip(1, T.MAX_STEPS_A_LINE) - 1
    )
    singles = len(spans) - len(scraped) + int(more) + int(unanswered)
    return max(singles, counted), len(np.unique(scraped["end_ns"]))


def by_name(job: Job) -> dict[str, Table]:
    spans, overdue = job.outline["spans"], stuck.overdue(job.outline)
    spans = by_end(joined([spans, overdue]) if len(overdue) else spans)
    if (is_left_out := _were_frozen(spans, job) | were_profiled(spans, job.outline)).any():
        spans = spans.compress(~is_left_out)
    found: dict[str, Table] = {}
    for number, named in split(spans, "name").items():
        is_logged = (LOGGED, number) in job.outline.labels
        found |= _by_kind(job.outline.label("span", number), named, is_logged)
    return {name: _with_usual_sizes(rows) for name, rows in found.items()}


def _with_usual_sizes(spans: Table) -> Table:
    """A size includes the reply. Requests that got none would be a class that is normally slow."""
    if not spans["failed"].any() or not spans["reply_bytes"].any():
        return spans
    is_failed = spans["failed"] > 0
    if not len(sizes := spans["size"][~is_failed & np.isfinite(spans["size"])]):
        return spans
    usual = np.quantile(sizes, T.MOST_SHARE, method="lower")
    # A larger request is still larger.
    return convert(
        spans, SPANS, size=np.where(is_failed, np.fmax(spans["size"], usual), spans["size"])
    )


def _by_kind(name: str, spans: Table, is_logged: bool) -> dict[str, Table]:
    """The wait for a first token grows with the prompt, and the rest with the answer."""
    streams = np.count_nonzero(spans["first_token_ns"])
    are_most = streams >= T.MOST_SHARE * np.count_nonzero(spans["failed"] == 0)
    if not streams or (streams < T.MIN_SPANS and not are_most):
        return {name: spans}
    # One that failed before any token is taken to be of the commoner kind.
    is_stream = (spans["first_token_ns"] > 0) | ((spans["failed"] > 0) & are_most)
    is_judged = spans["first_token_ns"] > 0 if is_logged else is_stream  # as in `failures.apart`
    whole, spans = spans.compress(~is_stream), spans.compress(is_judged)
    wait_ns = np.where(spans["first_token_ns"], spans["first_token_ns"], lengths_ns(spans))
    first_ns, queue_ns = spans["start_ns"] + wait_ns, np.minimum(spans["queue_ns"], wait_ns)
    waits = convert(spans, SPANS, end_ns=first_ns, queue_ns=queue_ns)
    rest = convert(
        spans, SPANS, start_ns=first_ns, queue_ns=0, first_token_ns=0, size=spans["tokens"]
    )
    found = {
        f"{name} ({FIRST_TOKEN})": by_end(waits),
        f"{name} ({BETWEEN_TOKENS})": rest[(spans["tokens"] > 1) & (spans["first_token_ns"] > 0)],
    }
    if len(whole):
        found[f"{name} ({NOT_STREAMED})"] = whole
    return found


def big_ones(named: dict[str, Table]) -> dict[str, Table]:
    """For each series, its own. Requests also share their process with those of other names."""
    own = {name: oversize.among(spans) for name, spans in named.items()}
    every = np.concatenate([np.zeros(0, oversize.BIG), *own.values()])
    served = every[is_in(every["source"], richest.REQUESTS)]
    return {
        name: served[is_in(served["pid"], distinct(spans["pid"]))]
        if is_in(spans["source"][:1], richest.REQUESTS).any()
        else own[name]
        for name, spans in named.items()
    }


def were_profiled(spans: Table, seen: Telemetry) -> Mask:
    """Our own capture slowed these, which is no incident."""
    found, rows = np.zeros(len(spans), bool), seen["kernels"]
    for capture in rows[rows["kind"] >= Work.USUAL_CAPTURE]:
        # Of any process, as the other ranks wait for the one that is being profiled.
        found |= (spans["end_ns"] > capture["start_ns"]) & (spans["start_ns"] < capture["end_ns"])
    return found


def _were_frozen(spans: Table, job: Job) -> Mask:
    """Platforms freeze idle containers on purpose, so a span left open meanwhile is no spike."""
    marks, rows = job.outline["activities"], job.outline["ledger"]
    frozen = rows.compress((rows["state"] == State.STOPPED) & (rows["what"] == Call.FREEZER))
    tasks = (job.outline.task(tid, t_ns) for tid, t_ns in frozen[["tid", "end_ns"]].tolist())
    frozen = frozen[[task is None or task.is_target for task in tasks]]
    marks = marks.compress(marks["kind"] == Activity.FROZEN)
    marks = marks[is_in(marks["pid"], [0, *job.outline.target_pids])]
    t_ns = np.sort(np.r_[marks["end_ns"], (frozen["start_ns"] + frozen["end_ns"]) // 2])
    if not len(t_ns):
        return np.zeros(len(spans), bool)
    was_frozen = np.searchsorted(t_ns, spans["start_ns"]) < np.searchsorted(t_ns, spans["end_ns"])
    was_parked = was_frozen & (lengths_ns(spans) >= T.PARKED_NS)
    starts_ns = spans["start_ns"][was_parked][: T.MAX_THREADS].tolist()
    is_idle = not starts_ns or np.median([_busy(job, t) for t in starts_ns]) < T.IDLE_BUSY_SHARE
    return np.asarray(was_parked & is_idle)


def _busy(job: Job, until_ns: int) -> float:
    """How many CPUs it had kept busy."""
    window = Window(np.array([until_ns - T.PARKED_NS]), np.array([until_ns]))
    rows = job.read(window.start_ns, until_ns).telemetry["ledger"]
    own = [task.tid for task in job.outline.all(Task) if task.is_target]
    rows = rows.compress((rows["state"] == State.RUNNING) & is_in(rows["tid"], own))
    return window.total(rows, "dur_ns") / T.PARKED_NS
