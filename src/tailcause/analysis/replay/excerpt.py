"""An excerpt of a run, taken apart so that it can be run again with other times."""

from bisect import bisect_left
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from tailcause.analysis.breakdown.series import Series, span_keys
from tailcause.analysis.breakdown.span_sources import around
from tailcause.analysis.compare import gpu_phases, kin
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.compare.usage import SLICE_NS
from tailcause.analysis.limits import MAX_SAMPLED_SPANS, MAX_THREADS, MAX_USUAL_SPANS
from tailcause.analysis.replay import queue
from tailcause.analysis.window import Window, time_until_ns
from tailcause.model import thresholds as T
from tailcause.model.rows import convert, groups, is_in, lengths_ns
from tailcause.model.states import ON_CPU, READY, State
from tailcause.model.tables import SPANS, Call, Floats, Ints, Mask

_WORK = (State.RUNNING, State.GC, State.IMPORT)
_NEEDS_CORE = (*ON_CPU, *READY, *_WORK, State.STOPPED, State.MEMORY)


class Needs(NamedTuple):
    """What each span would take with no other there: by itself, and of what they all share."""

    alone_ns: Floats
    shared_ns: Floats


class Excerpt:
    """Its spans are the series' and, for requests, those of other routes among them. They are in
    the order in which they came, and `own` has the place of each of the series'."""

    def __init__(self, series: Series) -> None:
        every = _with_company(series)
        order = np.argsort(every.spans["start_ns"], kind="stable")
        self.own: Ints = np.argsort(order)[: len(series)]
        self.series, self.spans = series, np.asarray(every.spans)[order]
        self.dur_ns = lengths_ns(self.spans).astype(float)
        self._start_ns = start_ns = (self.spans["start_ns"] - self.spans["start_ns"][0]) * 1.0
        end_ns = start_ns + self.dur_ns
        taken_ns = np.minimum(start_ns + self.spans["queue_ns"], end_ns)
        whole_ns = Window.of(self.spans).length_ns
        self.takes_turns = bool(self.dur_ns.sum() < (1 + T.TINY) * whole_ns + len(order))
        self.slots = 1 if self.takes_turns else queue.slots_of(start_ns, taken_ns, end_ns)
        # A request that waited beside a free slot was held up by what its thread then did.
        free_ns = queue.slot_free_ns(start_ns, taken_ns, end_ns, self.slots)
        turns = convert(self.spans, SPANS, queue_ns=free_ns - start_ns)
        self._tids = np.asarray(every.tids)[order]
        self.seen = _with_all_rows(replace(every, spans=turns, tids=self._tids))
        rows = self.seen.rows
        if self.seen.is_gpu_timed:
            rows = gpu_phases.with_launches_settled(self.seen, np.ones(len(order), bool))
        self.rows = rows.compress(rows["is_queued"] == 0)
        self._is_shared = np.zeros(len(self.rows), bool)
        self.cores, self._need_ns = 1, self.rows["dur_ns"]
        self._shares_threads = _shares_threads(self._tids, taken_ns, end_ns)
        if not self.takes_turns:
            self._share_out()

    def _share_out(self) -> None:
        """Where more requests wanted a core than there were, each row is partly a wait for the
        others. On an event loop, all but its idle wait is needed by every request."""
        rows = self.rows
        self._is_shared = is_in(rows["thread_state"], _NEEDS_CORE)
        if self._shares_threads:
            call = np.where(rows["hops"], rows["first_call"], rows["resource"])
            self._is_shared |= (call != Call.POLL) & (rows["state"] != State.UNSEEN)
        if not self._is_shared.any():
            return
        shared, self.cores = rows.compress(self._is_shared), self._most_cores()
        edges_ns = np.array([shared["start_ns"], shared["end_ns"]])
        wanted_ns, given_ns = (
            np.diff(time_until_ns(shared, edges_ns, most), axis=0)[0] for most in (inf, self.cores)
        )
        self._need_ns = rows["dur_ns"].copy()
        self._need_ns[self._is_shared] *= (given_ns / wanted_ns.clip(1)).clip(0, 1)

    def _most_cores(self) -> int:
        """That its requests were seen to use at once. An event loop that blocks is one too."""
        tids = np.unique(self.rows["tid"][self._is_shared]).tolist()
        ran = self.seen.scope.time_in(State.RUNNING, tids)
        t_ns = np.linspace(self.spans["start_ns"][0], self.spans["end_ns"].max(), self._slices + 1)
        at_once = np.diff(time_until_ns(ran, t_ns)) / np.diff(t_ns).clip(1)
        return max(round(at_once.max()), 1)

    @property
    def _slices(self) -> int:
        length_ns = self.seen.window.end_ns - self.seen.window.start_ns
        return int(np.clip(length_ns // SLICE_NS, 1, MAX_SAMPLED_SPANS * T.MIN_SPANS))

    def needs(self, shares: Floats | Mask | float = 1) -> Needs:
        """With that share of each row."""
        alone_ns, shared_ns = (
            np.bincount(self.rows["span"], self._need_ns * shares * is_kind, len(self.spans))
            for is_kind in (~self._is_shared, self._is_shared)
        )
        return Needs(alone_ns.astype(float), shared_ns.astype(float))

    def time_ns(self, shares: Floats | Mask | float = 1) -> Floats:
        return np.asarray(np.add(*self.needs(shares)))

    @cached_property
    def _came(self) -> queue.Arrivals:
        return queue.Arrivals.of(self._start_ns, self._start_ns + self.dur_ns)

    def run(self, needs: Needs, slots: float | None = None, cores: float | None = None) -> Floats:
        """The durations of the series' spans."""
        if self.takes_turns:
            return np.asarray(np.add(*needs)[self.own])
        if slots:
            return queue.served(self._came, *needs, slots, cores or self.cores)[self.own]
        return self._served(needs, self._handover_ns)[self.own]

    def _served(self, needs: Needs, handover_ns: float) -> Floats:
        held_ns = (needs.alone_ns + handover_ns).clip(0)
        took_ns = queue.served(self._came, held_ns, needs.shared_ns, self.slots, self.cores)
        return np.asarray(took_ns - held_ns + needs.alone_ns)

    @cached_property
    def _handover_ns(self) -> float:
        """A pool's slot is taken a little longer than its request needs it, or shorter. No row
        shows that, but a long queue does: it is found from the time that all requests took."""
        needs, whole_ns = self.needs(), self.dur_ns.sum()
        if abs(self._served(needs, 0).sum() - whole_ns) < T.NOISE_SHARE * whole_ns:
            return 0
        tried_ns = (
            np.linspace(-T.MINOR_SHARE, T.MINOR_SHARE, MAX_USUAL_SPANS) * self.time_ns().mean()
        )
        at = bisect_left(tried_ns[:-1], True, key=lambda x: self._served(needs, x).sum() > whole_ns)
        return float(tried_ns[at])

    @cached_property
    def _as_is_ns(self) -> Floats:
        return self.run(self.needs())

    def error_times(self, quantile: float) -> float | None:
        """The measured figure over that of a replay with nothing left out. None if they differ."""
        # An engine that batches streams serves many in the time of one.
        if self.spans["count"].any() or (self.spans["tokens"].any() and not self.takes_turns):
            return None
        measured_ns, replayed_ns = np.quantile([self.dur_ns[self.own], self._as_is_ns], quantile, 1)
        is_close = abs(replayed_ns - measured_ns) < T.CLOSE_SHARE * measured_ns
        return float(measured_ns / replayed_ns) if is_close else None

    def at_best(self, left: Floats | Mask, times: float) -> Needs:
        """With what is `left` of each row, on a core that takes `times` as long and is its own."""
        states = self.rows["thread_state"]
        return self.needs(left * np.where(is_in(states, _WORK), times, states != State.STOLEN))

    def at_worst(self, left: Floats | Mask, times: float) -> Needs:
        """While an event loop worked for others, a request may have been awaiting all the same."""
        rows = self.rows
        alone_ns, shared_ns = self.needs(
            left * np.where(is_in(rows["thread_state"], _WORK), times, 1)
        )
        behind_ns = np.bincount(rows["span"], rows["dur_ns"] - self._need_ns, len(self.spans))
        return Needs(alone_ns + np.minimum(behind_ns, alone_ns) * self._shares_threads, shared_ns)

    def held_by_others(self) -> Mask:
        """The rows of waits for a CPU that would end with the neighbours gone."""
        rows, scope = self.rows, self.seen.scope
        is_waiting = rows["thread_state"] == State.RUNNABLE
        holders = np.unique(rows["holder"][is_waiting]).tolist()
        own = [
            task.tid
            for task in filter(None, map(scope.task, holders))
            if task.pid in scope.own_pids or kin.is_of_ranks(self.series.job, task)
        ]
        return np.asarray(is_waiting & ~is_in(rows["holder"], own))

    def least_ns(self) -> Floats:
        """What the work of all the job's threads during each span takes on its CPUs. A step that
        waits behind a neighbour may be waiting behind those as well."""
        scope = self.seen.scope
        ran = scope.time_in(State.RUNNING, scope.threads(scope.own_pids)[:MAX_THREADS])
        edges_ns = np.array([self.spans["start_ns"], self.spans["end_ns"]])
        ran_ns = np.diff(time_until_ns(ran, edges_ns), axis=0)[0]
        return np.asarray(ran_ns[self.own] / max(len(np.unique(ran["what"])), 1))


def _with_company(series: Series) -> Series:
    """The series' own spans come first."""
    spans, job = np.asarray(series.spans), series.job
    first_ns, last_ns = int(spans["start_ns"].min()), int(spans["end_ns"].max())
    others = around(series.company, first_ns, last_ns)
    others = others.compress((others["end_ns"] > first_ns) & (others["start_ns"] < last_ns))
    keys, own_keys = (span_keys(x["start_ns"], x["end_ns"]) for x in (others, spans))
    others = others.compress(~is_in(keys, own_keys) & ~job.lacks_waits(others))
    if not (series.is_requests and len(others)) or not is_in(own_keys, keys).all():
        return replace(series, slowed_ns=None)
    # Of a busier route, those that met these are what matters.
    if len(others) > MAX_SAMPLED_SPANS:
        others = Window.of(spans).touching(others)[:MAX_SAMPLED_SPANS]
    tids = np.r_[series.tids, Series.of(job, series.name, others).tids if len(others) else []]
    return replace(
        series, spans=np.concatenate([spans, others]), tids=tids.astype(int), slowed_ns=None
    )


def _with_all_rows(series: Series) -> SpanSet:
    """No span may stand for another, as each has its own place in the queue."""
    found = SpanSet.unweighted(series)
    if len(found.sampled) < len(series) or not np.allclose(found.sample_weights, 1):
        found.sample = series
        found.rows = series.rows(
            series.job.read(found.window.start_ns, found.window.end_ns).timelines
        )
    return found


def _shares_threads(tids: Ints, taken_ns: Floats, end_ns: Floats) -> bool:
    served = (np.array([taken_ns[at], end_ns[at]], int) for at in groups(tids).values())
    busy_ns = sum(Window(*edges_ns).length_ns for edges_ns in served)
    return bool((end_ns - taken_ns).sum() > (1 + T.NOISE_SHARE) * busy_ns)
