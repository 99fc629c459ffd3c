"""Cuts a run's time into start-up, phases, steps and what lies between them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tailcause.analysis.breakdown import open_spans, sizes
from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.compare import Contrast, sites, startup
from tailcause.analysis.compare.losses import losses
from tailcause.analysis.compare.span_set import SpanSet
from tailcause.analysis.limits import READ_BLOCK_NS
from tailcause.analysis.queries.budget import plans
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.budgets import PHASES, Item
from tailcause.model.notes import DROPPED, Exit, Loss, Position
from tailcause.model.rows import by_end, convert, is_in, joined, lengths_ns, table
from tailcause.model.sites import Place
from tailcause.model.tables import (
    ACTIVITIES,
    BIN_NS,
    SPANS,
    SUMMED,
    Activity,
    Fetched,
    Floats,
    Ints,
    Table,
)
from tailcause.model.verdicts import Fact


class Run:
    def __init__(
        self, steps: Series, named: dict[str, Table], planned_ns: Floats, *, is_whole: bool
    ) -> None:
        self.steps, self._seen, spans = (
            replace(steps, slowed_ns=None),
            steps.job.outline,
            steps.spans,
        )
        self._phases = {
            part: by_end(joined(found))
            for part, words in PHASES.items()
            if (found := [np.asarray(x) for name, x in named.items() if words.search(name)])
        }
        self._phases = {part: rows for part, rows in self._phases.items() if len(rows)}
        every = [spans, *self._phases.values()]
        self._last_ns = max(int(x["end_ns"].max()) for x in every)
        self._start_ns, self._end_ns = min(int(x["start_ns"].min()) for x in every), self._last_ns
        if is_whole and steps.job.has_ledger:
            self._start_ns = min(self._start_ns, self._launch_ns())
            exits = (x.t_ns for x in self._seen.all(Exit) if x.pid == spans["pid"][-1])
            self._end_ns = max(self._last_ns, next(exits, int(self._seen["clock"]["t_ns"][-1])))
        counts = sizes.counts_of(spans)
        # A log may time only one step in every few.
        unlogged = (np.r_[0, np.diff(spans["step"]) * (spans["step"][:-1] > 0)] - counts).clip(0)
        self._done = np.r_[0, np.cumsum(counts + unlogged)]  # steps, before each row
        self.count = int(self._done[-1])
        self.wall_ns = float(self._end_ns - self._start_ns)
        marks = self._marks()
        self.loading = marks.compress(marks["kind"] == Activity.LOADING)
        self._aside = _window(*self._phases.values())
        is_aside = self._aside.shares(self.loading) >= 0.5
        self.aside_batches = int((self.loading["value"][is_aside] >= Fetched.BATCH).sum())
        self.loading = self.loading.compress(~is_aside)
        self.own_ns = steps.dur_ns - self._aside.overlap_ns(spans["start_ns"], spans["end_ns"])
        self.is_plain = (planned_ns == 0) & (self.own_ns >= (1 - T.NOISE_SHARE) * steps.dur_ns)
        self.own_ns = (self.own_ns - planned_ns).clip(0)
        self._cold_ns = self._take_cold(marks.compress(marks["kind"] == Activity.COMPILING))
        start_ns, end_ns = _window(*every).intervals()
        self._gaps = table(
            SUMMED,
            len(start_ns) + 1,
            start_ns=np.r_[self._start_ns, end_ns],
            end_ns=np.r_[start_ns, self._end_ns],
        )
        following = np.searchsorted(spans["end_ns"], self._gaps["end_ns"], "right")
        self._following = following.clip(max=len(spans) - 1)
        is_again = np.r_[False, np.diff(spans["step"]) < 0] & (spans["step"] > 0)
        self._is_start = is_again | (spans["is_first"] > 0)
        self._is_startup = np.r_[self._is_start, False][following]
        is_skip = np.r_[unlogged > 0, False][following]
        self._is_unseen = (self._is_lost() | is_skip) & ~self._is_startup
        self.unseen_ns = float(lengths_ns(self._gaps)[self._is_unseen].sum())
        is_between = ~self._is_startup & ~self._is_unseen
        loading_ns = _window(self.loading).shares(self._gaps) * lengths_ns(self._gaps) * is_between
        self._between_ns = lengths_ns(self._gaps) * is_between - loading_ns
        self.loading_in_gaps_ns = float(loading_ns.sum())

    def _launch_ns(self) -> int:
        """When the job began, with its launcher, if that was recorded."""
        first, since_ns = self.steps.spans[0], int(self._seen["clock"]["t_ns"][0])
        found_ns, pid = int(first["start_ns"]), int(first["pid"])
        while first["is_first"] and (task := self._seen.task(pid, found_ns)):
            if not since_ns - BIN_NS <= task.started_ns < found_ns:
                break
            found_ns, pid = task.started_ns, task.parent_pid
        return found_ns

    def _marks(self) -> Table:
        found, job = [np.zeros(0, ACTIVITIES)], self.steps.job
        threads = np.unique(self.steps.spans["tid"])
        edges_ns = range(self._start_ns, self._end_ns, READ_BLOCK_NS) if job.has_ledger else ()
        for at_ns in edges_ns:
            rows = job.store.read(["activities"], at_ns, at_ns + READ_BLOCK_NS)["activities"]
            is_now = (rows["end_ns"] > at_ns) & (rows["end_ns"] <= at_ns + READ_BLOCK_NS)
            is_own = is_in(rows["kind"], (Activity.LOADING, Activity.COMPILING))
            found.append(rows.compress(is_now & is_own & is_in(rows["tid"], threads)))
        rows = joined(found)
        return by_end(rows.compress(is_in(rows["pid"], np.unique(self.steps.spans["pid"]))))

    def _take_cold(self, compiling: Table) -> float:
        """What a first step took beyond a usual one, and the next few if they compiled."""
        spans = self.steps.spans
        firsts = plans.firsts(self.steps)
        early = firsts[:, None] + np.arange(T.MIN_SPANS)
        early = np.unique(early.clip(max=len(spans) - 1))
        own, counts = np.asarray(spans[early]), sizes.counts_of(spans)
        cold = early[is_in(early, firsts) | (_window(compiling).shares(own) > 0)]
        excess_ns = (self.own_ns[cold] - np.median(self.own_ns / counts) * counts[cold]).clip(0)
        self.own_ns[cold] -= excess_ns
        return float(excess_ns.sum())

    def _is_lost(self) -> Table:
        """The gaps in which steps went unrecorded, or the job stood still to its end."""
        losses = [
            (x.start_ns, x.end_ns) for x in self._seen.all(Loss) if x.what in (DROPPED, "spans")
        ]
        found = Window(*np.array([(0, 1), *losses]).T).shares(self._gaps) > 0
        latest = {one.pid: one for one in self._seen.all(Position)}
        last = latest.get(int(self.steps.spans["pid"][-1]))
        found[-1] |= bool(len(open_spans.overdue(self._seen)) or (last and last.since_ns))
        return found

    def _as_series(self, rows: Ints) -> Series:
        """Gaps, each on the thread of the step after it."""
        like, gaps = self.steps[self._following[rows]], self._gaps[rows]
        times = {"start_ns": gaps["start_ns"], "end_ns": gaps["end_ns"], "queue_ns": 0}
        spans = convert(np.asarray(like.spans), SPANS, is_first=0, size=np.nan, **times)
        return replace(like, spans=spans, whole=spans)

    def _place(self, rows: Ints) -> Place | None:
        if not (len(rows) and self.steps.tids.any()):
            return None
        c = Contrast.with_nothing(plans.near_longest(self._as_series(rows)))
        return sites.locate(c, losses(c), is_own_work=True)

    def startup(self) -> Iterator[Item]:
        rows = np.flatnonzero(self._is_startup & (lengths_ns(self._gaps) > 0))
        ns, starts = (
            float(lengths_ns(self._gaps)[rows].sum()),
            int(self._is_start.sum()),
        )
        facts = []
        if len(rows) and self.steps.tids.any():
            before, first = self._as_series(rows[:1]), self.steps[self._following[rows[:1]]]
            spans = np.r_[convert(before.spans, SPANS, is_first=1), first.spans]
            both = replace(first, spans=spans, tids=first.tids.repeat(2))
            found = startup.phases(SpanSet.unweighted(both), float(np.median(self.own_ns)))
            least_ns = T.MINOR_SHARE * (ns + self._cold_ns)
            facts = [Fact("starting", phase=x, ns=n) for x, n in found.items() if n > least_ns]
        yield Item(
            "startup", ns + self._cold_ns, starts if starts > 1 else None, facts=tuple(facts)
        )

    def phases(self) -> Iterator[tuple[Item, int]]:
        """Each with the steps from one to the next. One may be saved within the other."""
        told, done = _window(), self._done
        for part, rows in self._phases.items():
            own = Window.of(rows)
            ns = own.length_ns - told.overlap_ns(*own.intervals()).sum()
            # All that come after one step are one, as are the passes over several sets of data.
            after = np.unique(done[np.searchsorted(self.steps.spans["end_ns"], rows["end_ns"])])
            every = int(np.median(np.diff(after))) if len(after) > 1 else 0
            facts = (Fact("every", every=every),) if every else ()
            yield Item(part, float(ns), len(after), facts=facts), every
            told = own

    def gaps(self) -> Iterator[tuple[Item, int]]:
        inner_ns, last_ns = self._between_ns[:-1], float(self._between_ns[-1])
        rows = np.flatnonzero(inner_ns > T.MINOR_SHARE * inner_ns.max())
        place = self._place(rows) if inner_ns.sum() > T.NOISE_SHARE * self.wall_ns else None
        apart = np.diff(self._done[self._following[rows]])
        is_even = len(apart) > 1 and np.ptp(apart) <= 1 < apart[0]
        facts = (Fact("every", every=int(apart.max())),) if is_even else ()
        yield Item("between_steps", float(inner_ns.sum()), len(rows) or None, place, facts), 0
        is_long = last_ns > T.NOTABLE_SHARE * self.wall_ns
        place = self._place(np.array([len(inner_ns)])) if is_long else None
        yield Item("between_steps", last_ns, None, place, (Fact("after_last", ns=last_ns),)), 0

    def samples(self) -> int | None:
        """In the batches that the steps took. None unless all of them were counted."""
        counts = self.loading["value"].astype(int) - Fetched.BATCH
        counts = counts[counts >= 0]
        is_all = counts.all() and len(counts) >= (1 - T.NOISE_SHARE) * len(self.steps)
        return int(counts.sum()) if is_all and not self.unseen_ns else None


def _window(*tables: Table) -> Window:
    """It may be empty."""
    found = [rows for rows in tables if len(rows)] or [np.zeros(1, SPANS)]
    return Window(
        *(np.concatenate([rows[edge] for rows in found]) for edge in ("start_ns", "end_ns"))
    )
