"""Sorts a job's spans into series that each have a baseline of their own.

This is the door: what a source means is settled here, and `Series.rows` gives the same table for
all of them.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from tailcause.analysis.breakdown import (
    logged_loading,
    open_spans,
    span_sources,
    span_threads,
    table,
)
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.timelines import Timelines
from tailcause.analysis.limits import MAX_MAIN_THREADS, READ_BLOCK_NS
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.columns import as_slice, chosen
from tailcause.model.kinds import SourceName
from tailcause.model.notes import LOGGED, Task
from tailcause.model.rows import (
    by_end,
    convert,
    float_lengths_ns,
    groups,
    is_in,
    joined,
    lengths_ns,
    picked,
    split,
)
from tailcause.model.servers import BETWEEN_TOKENS, FIRST_TOKEN, NOT_STREAMED
from tailcause.model.states import BEFALLING, State
from tailcause.model.tables import (
    ACTIVITIES,
    FIRST_INFERRED_NAME,
    MS,
    SECOND,
    SPANS,
    Activity,
    Call,
    Floats,
    Ints,
    Mask,
    SpanSource,
    Table,
    Work,
)
from tailcause.model.verdicts import Fact

_STANDSTILL_NS, _STANDSTILL_TIMES = 100 * MS, 10  # with no reply; of the time that one takes
_PARKED_NS = SECOND  # platforms park an idle container for longer
_SOURCES: dict[int, SourceName] = {
    SpanSource.LINE: "log",
    SpanSource.TRACE: "trace",
    SpanSource.STEP_HOOK: "framework",
    SpanSource.REQUEST_HOOK: "framework",
    SpanSource.SOCKET: "socket",
}


@dataclass(frozen=True)
class Series:
    """Spans in the order in which they ended, each with its thread, or 0."""

    job: Job
    name: str
    spans: Table
    tids: Ints
    whole: Table  # the spans that these were taken from
    thread_fact: Fact | None = None  # how the threads were inferred, if they were
    large: Table = field(default_factory=lambda: np.zeros(0))  # inputs that may delay them
    slowed_ns: Floats | None = None  # what a slower core is known to have added
    is_drawn: bool = True  # then its incidents need all their stacks
    min_loss_ns: float | None = None  # as the user gave it

    @staticmethod
    def of(job: Job, name: str, spans: Table) -> "Series":
        tids, fact = span_threads.resolve(job, spans)
        return Series(job, name, spans, tids, spans, fact)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: Ints | Mask | slice) -> "Series":
        rows = as_slice(rows)
        spans, tids = picked(self.spans, rows), chosen(self.tids, rows)
        slowed_ns = None if self.slowed_ns is None else self.slowed_ns[rows]
        return replace(self, spans=spans, tids=tids, slowed_ns=slowed_ns)

    def without_threads(self) -> "Series":
        return replace(self, tids=np.zeros(len(self), int), thread_fact=None, slowed_ns=None)

    @property
    def dur_ns(self) -> Floats:
        return np.asarray(np.maximum(dur_ns := float_lengths_ns(self.spans), 1, out=dur_ns))

    @property
    def on_fast_core_ns(self) -> Floats:
        dur_ns = self.dur_ns
        if self.slowed_ns is not None:
            dur_ns -= self.slowed_ns
        return np.asarray(np.maximum(dur_ns, 1, out=dur_ns))

    @property
    def is_requests(self) -> bool:
        """Spans that were marked by hand or logged may be too, but do not say so."""
        return self.spans["source"][0] in span_sources.REQUESTS

    @property
    def company(self) -> Table:
        """All the spans that may have kept these waiting, in the order in which they ended."""
        return self.job.requests if self.is_requests and len(self.job.requests) else self.whole

    @property
    def is_hooked(self) -> bool:
        """Steps whose hooks also mark the waits for a loader."""
        return bool(self.spans["source"][0] == SpanSource.STEP_HOOK)

    @property
    def is_guessed(self) -> bool:
        """No thread fits the spans, so the job's busiest stands in."""
        return self.thread_fact is not None and self.thread_fact.key == "busiest_thread"

    @property
    def has_parts(self) -> bool:
        """Whether more is known than the durations."""
        is_split = self.job.is_traced or len(logged_loading.marks(self.job))
        return bool(is_split or self.tids.any() or self.spans["queue_ns"].any())

    def blocks(self) -> list[slice]:
        """Stretches whose ledger can be read at once."""
        end_ns = self.spans["end_ns"]
        firsts = np.unique(
            np.searchsorted(end_ns, np.arange(end_ns[0], end_ns[-1] + 1, READ_BLOCK_NS))
        )
        return [slice(*edges) for edges in pairwise([*firsts, len(self)])]

    def rows(self, timelines: Timelines) -> Table:
        """The breakdown. Its column `span` has the spans' places in this series."""
        if self.job.is_traced:
            return table.from_trace(self.spans, self.job.outline["kernels"])
        # A few rows or sums may be there all the same, and would mislead.
        rows = table.unsplit(self.spans, np.where(self.job.lacks_waits(self.spans), 0, self.tids))
        if self.job.has_ledger:
            rows = table.from_ledger(self._past_standstills(rows), timelines)
        elif len(loading := logged_loading.marks(self.job)):
            rows = logged_loading.split(rows, loading)
        if self.is_guessed:
            is_unsure = ~is_in(rows["state"], (*BEFALLING, State.QUEUED))
            states = np.where(rows["is_queued"][is_unsure], State.QUEUED, State.UNSEEN)
            rows["state"][is_unsure] = rows["thread_state"][is_unsure] = states
        return rows

    def _past_standstills(self, rows: Table) -> Table:
        """A request that waited while its process finished none was not behind a crowd. Its
        thread's time says what held it up."""
        is_long = (rows["state"] == State.QUEUED) & (rows["dur_ns"] > _STANDSTILL_NS / 2)
        is_long &= (rows["tid"] > 0) | (self.spans["failed"][rows["span"]] > 0)
        is_long &= self.spans["count"][rows["span"]] == 0  # a mean does not say when any ended
        if not is_long.any():
            return rows
        done = span_sources.around(self.company, rows["start_ns"].min(), rows["end_ns"].max())
        # A client that gives up is no sign of life, and the standstill may never have ended.
        done = done.compress((done["failed"] == 0) | (done["reply_bytes"] > 0))
        served_ns = np.median(lengths_ns(done) - done["queue_ns"]) if len(done) else 0
        found, waits = [rows.compress(~is_long)], rows.compress(is_long)
        for pid, at in groups(self.spans["pid"][waits["span"]]).items():
            own = waits.take(at)
            ended = done.compress(done["pid"] == pid)
            end_ns = np.sort(np.r_[own["start_ns"].min(), ended["end_ns"], own["end_ns"].max()])
            gaps = np.zeros(len(end_ns) - 1, ACTIVITIES)
            gaps["start_ns"], gaps["end_ns"], gaps["value"] = end_ns[:-1], end_ns[1:], 1
            least_ns = max(_STANDSTILL_NS, _STANDSTILL_TIMES * served_ns)
            own, is_still = table.marked(own, gaps[lengths_ns(gaps) > least_ns])
            own["state"] = own["thread_state"] = np.where(is_still, State.UNSEEN, State.QUEUED)
            own["holder"] = own["tid"] * is_still
            if len(ended) and ended["is_first"][0]:
                own["activity"][own["end_ns"] <= ended["end_ns"][0]] = Activity.STARTING
            found.append(own)
        return joined(found)


def source_name(job: Job, spans: Table) -> SourceName:
    first = spans[0]
    if job.is_traced:
        return "trace"
    if is_logged(job, spans):
        return "log"
    if first["name"] >= FIRST_INFERRED_NAME:
        return "cuda"
    return "metrics" if first["count"] else _SOURCES.get(int(first["source"]), "span")


def span_keys(start_ns: Ints, end_ns: Ints) -> Ints:
    """They tell spans apart, also where a log's times are coarse."""
    return np.asarray(end_ns ^ (end_ns - start_ns) * (SECOND + 1))


def is_logged(job: Job, spans: Table) -> bool:
    return (LOGGED, int(spans["name"][0])) in job.outline.labels


def by_name(job: Job) -> dict[str, Table]:
    """Also the spans that never ended, up to when they were last seen."""
    spans, overdue = job.outline["spans"], open_spans.overdue(job.outline)
    spans = by_end(joined([spans, overdue]) if len(overdue) else spans)
    if (is_left_out := _were_parked(spans, job) | were_profiled(spans, job)).any():
        spans = spans.compress(~is_left_out)
    found: dict[str, Table] = {}
    for number, named in split(spans, "name").items():
        found |= _by_kind(job.outline.label("span", number), named, is_logged(job, named))
    return {name: _with_usual_sizes(rows) for name, rows in found.items()}


def with_whole_streams(job: Job, named: dict[str, Table]) -> dict[str, Table]:
    """A stream is judged in two parts, and counted as one."""
    spans = job.outline["spans"]
    if not spans["first_token_ns"].any():
        return named
    if len(overdue := open_spans.overdue(job.outline)):
        spans = joined([spans, overdue])
    wholes = {job.outline.label("span", n): rows for n, rows in split(spans, "name").items()}
    return {name: rows for name, rows in wholes.items() if name not in named} | named


def _with_usual_sizes(spans: Table) -> Table:
    """A size includes the reply. Requests that got none would be a class that is normally slow."""
    if not spans["failed"].any() or not spans["reply_bytes"].any():
        return spans
    is_failed = spans["failed"] > 0
    if not len(sizes := spans["size"][~is_failed & np.isfinite(spans["size"])]):
        return spans
    usual = np.quantile(sizes, 0.5, method="lower")
    # A larger request is still larger.
    return convert(
        spans, SPANS, size=np.where(is_failed, np.fmax(spans["size"], usual), spans["size"])
    )


def _by_kind(name: str, spans: Table, is_logged: bool) -> dict[str, Table]:
    """The wait for a first token grows with the prompt, and the rest with the answer."""
    streams = np.count_nonzero(spans["first_token_ns"])
    are_most = streams >= 0.5 * np.count_nonzero(spans["failed"] == 0)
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


def were_profiled(spans: Table, job: Job) -> Mask:
    """Our own capture slowed these, which is no incident."""
    found, rows = np.zeros(len(spans), bool), job.outline["kernels"]
    for capture in rows[rows["kind"] >= Work.USUAL_CAPTURE]:
        # Of any process, as the other ranks wait for the one that is being profiled.
        found |= (spans["end_ns"] > capture["start_ns"]) & (spans["start_ns"] < capture["end_ns"])
    return found


def _were_parked(spans: Table, job: Job) -> Mask:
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
    was_parked = was_frozen & (lengths_ns(spans) >= _PARKED_NS)
    starts_ns = spans["start_ns"][was_parked][:MAX_MAIN_THREADS].tolist()
    is_idle = not starts_ns or np.median([_busy(job, t) for t in starts_ns]) < T.NOISE_SHARE
    return np.asarray(was_parked & is_idle)


def _busy(job: Job, until_ns: int) -> float:
    """How many CPUs it had kept busy."""
    window = Window(np.array([until_ns - _PARKED_NS]), np.array([until_ns]))
    rows = job.read(window.start_ns, until_ns).telemetry["ledger"]
    own = [task.tid for task in job.outline.all(Task) if task.is_target]
    rows = rows.compress((rows["state"] == State.RUNNING) & is_in(rows["tid"], own))
    return window.total(rows, "dur_ns") / _PARKED_NS
