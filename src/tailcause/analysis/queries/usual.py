"""The usual span: a run of spans that is like the whole, with each row labelled as a part."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tailcause.analysis import verdict
from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.breakdown.table import by_span
from tailcause.analysis.compare import Claim, Contrast, Focus, View, gpu_phases, kernels, sites
from tailcause.analysis.compare.losses import Losses, losses
from tailcause.analysis.limits import MAX_USUAL_SPANS, READ_BLOCK_NS
from tailcause.analysis.replay.median import Medians
from tailcause.analysis.replay.stretch import Stretch
from tailcause.model import thresholds as T
from tailcause.model.profiles import PhaseShare, Share
from tailcause.model.rows import is_in, lengths_ns, sums
from tailcause.model.sites import Place
from tailcause.model.states import State
from tailcause.model.tables import KERNEL_PHASES, Activity, Ints, Mask, Phase, Table
from tailcause.model.verdicts import Basis, Fact

LEAST_LISTED_SHARE = 0.005  # of a median span
_LOADER = "input_pipeline"
_BY_STATE = {
    State.RUNNING: "cpu",
    State.HOST: "cpu",
    State.IMPORT: "cold_start",
    State.GC: "python_gc",
    State.GPU: "gpu",
    State.DISK: "disk",
    State.NETWORK: "network",
    State.SOFTIRQ_NET: "network",
    State.TIMER: "sleep",
    State.RUNNABLE: "cpu_contention",
    State.SOFTIRQ_OTHER: "cpu_contention",
    State.THROTTLED: "cpu_throttling",
    State.STOLEN: "cpu_steal",
    State.MEMORY: "memory_pressure",
    State.STOPPED: "paused",
    State.QUEUED: "queueing",
}
_BY_RULE = (_LOADER, "lock_contention", "peer")  # for the waits that may be any of these
_PARTS = [*dict.fromkeys(_BY_STATE.values()), *_BY_RULE, "unknown"]
_NEEDED = ("cpu", "gpu", "unknown")  # no span is left without these
_NOWHERE = ("queueing", "unknown", "cpu_contention", "cpu_throttling", "cpu_steal", "paused")


class Usual:
    def __init__(self, series: Series, p50_ns: float) -> None:
        self._whole, self.series, self._p50_ns = series, _representative(series), p50_ns
        self._contrast = c = Contrast.with_nothing(self.series)
        off_ns = np.abs(
            (dur_ns := c.slow.sample.dur_ns) - np.median(series.dur_ns, overwrite_input=True)
        )
        # Their parts are scaled to the median, so they must be near it.
        near_ns = max(T.NOTABLE_SHARE * p50_ns, np.sort(off_ns)[: T.MIN_SAMPLES][-1])
        self._is_middle: Mask = off_ns <= min(np.quantile(off_ns, T.LEADER_SHARE), near_ns) + 1
        self._rows = c.slow.rows
        if c.slow.is_gpu_timed:
            self._rows = gpu_phases.with_launches_settled(c.slow, self._is_middle)
        self._labels = self._labelled(self._rows)
        self._parts = _with_loading(self._rows, self._labels)
        by_part_ns = by_span(self._rows, self._parts, (len(dur_ns), len(_PARTS)))
        self._by_part_ns = by_part_ns * (dur_ns / by_part_ns.sum(axis=1).clip(1))[:, None]

    @cached_property
    def _calm(self) -> Contrast:
        """Without an incident's spans, where those would outweigh the usual ones."""
        dur_ns = self.series.dur_ns
        is_calm = dur_ns <= T.LARGE_RISE_TIMES * np.median(dur_ns)
        if dur_ns[~is_calm].sum() < T.MINOR_SHARE * dur_ns.sum():
            return self._contrast
        return Contrast.with_nothing(self.series[is_calm])

    @cached_property
    def _claims(self) -> tuple[list[Claim], Losses]:
        lost = losses(self._calm)
        return [grant.claim for grant in verdict.grants(self._calm, lost)], lost

    def _labelled(self, rows: Table) -> Ints:
        """Each row's part, were it not for a loader's hook."""
        numbers = np.array([_PARTS.index(_BY_STATE.get(state, "unknown")) for state in State])
        found = numbers[np.where(rows["hops"], rows["thread_state"], rows["state"])]
        claims, lost = self._claims
        for claim in claims:
            if claim.cause not in _BY_RULE or claim.basis == Basis.INFERRED:
                continue
            for wait, ns in claim.losses.of(State.HELPER, State.ASLEEP, State.TIMER).items():
                is_it = (rows["state"] == wait.state) & (rows["activity"] == wait.activity)
                if wait.holder:
                    is_it &= rows["holder"] == wait.holder
                if ns > 0.5 * lost[wait]:
                    found[is_it] = _PARTS.index(claim.cause)
        return np.asarray(found)

    def parts_ns(self) -> dict[str, float]:
        """They add up to the median. Empty if only the durations are known."""
        found = self._by_part_ns[self._is_middle].sum(axis=0)
        if found[:-1].sum() <= T.NOISE_SHARE * found.sum():
            return {}
        return dict(zip(_PARTS, (found * self._p50_ns / found.sum()).tolist(), strict=True))

    def shares(self) -> tuple[Share, ...]:
        """Largest first, each with the median that there would be without it."""
        found = []
        for part, ns in sorted(self.parts_ns().items(), key=lambda item: -item[1]):
            if ns >= T.NOISE_SHARE * self._p50_ns:
                share = Share(part, ns, self.place(part), advice=self._advice(part))
                found.append(self._with_prediction(share))
            elif ns >= LEAST_LISTED_SHARE * self._p50_ns:
                found.append(Share(part, ns))
        return tuple(found)

    def _advice(self, part: str) -> Fact | None:
        own = (claim for claim in self._claims[0] if claim.cause == part)
        largest = max(own, key=lambda claim: claim.losses.ns, default=None)
        return largest.advice if largest else None

    @cached_property
    def _replay(self) -> tuple[Medians, Ints]:
        stretch = Stretch(self.series)
        parts = _with_loading(stretch.rows, self._labelled(stretch.rows))
        return Medians(stretch, self._whole, self._p50_ns), parts

    def _with_prediction(self, share: Share) -> Share:
        if share.part in _NEEDED:
            return share
        medians, parts = self._replay
        if not (found := medians.without(share.part, parts == _PARTS.index(share.part))):
            return share
        if self.series.job.id.rank is not None:
            return replace(share, if_alone=found)
        return replace(share, p50_without_ns=found.ns, without_range_ns=found.range_ns)

    def place(self, part: str, reference: "Usual | None" = None) -> Place | None:
        """With a reference, where it has more than that."""
        c = (
            Contrast(self._calm.slow.series, reference._calm.slow.series)
            if reference
            else self._calm
        )
        rows = self._rows.compress(self._parts == _PARTS.index(part))
        is_traced = self.series.job.is_traced
        if part in _NOWHERE or not len(rows) or not (is_traced or c.scope.has_sites):
            return None
        if rows["activity"][0] == Activity.LOADING:
            return sites.in_loader(c)
        state = State(int(np.bincount(rows["state"], rows["dur_ns"]).argmax()))
        rows = rows.compress(rows["state"] == state)
        if state != State.HELPER:
            place = sites.of(c, Focus((state,), activity=0))
            # Short states share a slice, so a stack from there may be of any of them.
            purity = np.average(rows["dur_ns"] / lengths_ns(rows).clip(1), weights=rows["dur_ns"])
            is_clear = purity > 0.5 or (reference and part == "cpu")
            return place if is_clear else replace(place, stack=None)
        tids = tuple(np.unique(rows["tid"]).tolist())
        if part == "peer":
            return sites.of(c, Focus((State.HELPER,), View.WAITER, tids))
        place = sites.in_helpers(c, tids)
        return replace(place, state="lock") if part == "lock_contention" else place

    def phases(self) -> tuple[PhaseShare, ...]:
        """How long the GPU was idle in each, and for what, if its events timed the steps."""
        rows, found = self._rows, []
        dur_ns = rows["dur_ns"] * self._is_middle[rows["span"]]
        dur_ns *= self._p50_ns / max(dur_ns.sum(), 1)
        phases = np.where(rows["phase"], rows["phase"], Phase.OTHER)
        is_unknown = (rows["state"] == State.UNSEEN) & is_in(phases, (*KERNEL_PHASES, Phase.COPY))
        is_idle, least_ns = (
            (rows["state"] != State.GPU) & ~is_unknown,
            LEAST_LISTED_SHARE * self._p50_ns,
        )
        for phase, ns in sums(phases, dur_ns).items() if self._contrast.slow.is_gpu_timed else ():
            is_own = phases == phase
            by_part = sums(self._labels[is_own & is_idle], dur_ns[is_own & is_idle])
            idle_ns, cause = sum(by_part.values()), None
            if idle_ns >= least_ns:
                cause = _PARTS[max(by_part, key=by_part.__getitem__)]
            if phase == Phase.DATA and cause in ("cpu", "sleep", "unknown"):
                cause = _LOADER
            is_known = dur_ns[is_own & is_unknown].sum() < least_ns
            found.append(PhaseShare(Phase(phase), ns, idle_ns if is_known else None, cause))
        return tuple(one for one in found if one.ns)

    def gpu_time(self) -> tuple[Share, ...]:
        """Of a profiler's mean step."""
        rows, seen, found = self._rows, self.series.job.outline, []
        is_gpu, is_copy = rows["state"] == State.GPU, rows["resource"] == Phase.COPY
        kinds = {
            "kernels": is_gpu & ~is_copy,
            "communication": rows["state"] == State.NETWORK,
            "copies": is_copy,
            "idle": rows["state"] == State.HOST,
        }
        for name, is_own in kinds.items() if self.series.job.is_traced and is_gpu.any() else ():
            own = rows.compress(is_own)
            by_site_ns = sums(own["site"], own["dur_ns"] / len(self.series))
            place = kernels.place(seen, own["state"][0], by_site_ns) if len(own) else None
            found.append(Share(name, sum(by_site_ns.values()), place))
        return tuple(found)


def _with_loading(rows: Table, parts: Ints) -> Ints:
    return np.where(rows["activity"] == Activity.LOADING, _PARTS.index(_LOADER), parts)


def _representative(series: Series) -> Series:
    """The stretch whose median is nearest to that of all, short enough to be read."""
    p50_ns, end_ns = np.median(series.dur_ns, overwrite_input=True), series.spans["end_ns"]
    is_kept, dur_ns, kept = series.job.has_detail(series.spans), series.dur_ns, None
    if not is_kept.all() and is_kept.sum() >= T.MIN_SPANS:
        kept, dur_ns = np.flatnonzero(is_kept), dur_ns[is_kept]
    count = max(len(dur_ns) // MAX_USUAL_SPANS, int((end_ns[-1] - end_ns[0]) // READ_BLOCK_NS))
    count = max(min(count, len(dur_ns) // T.MIN_SPANS), 1)
    width = len(dur_ns) // count
    medians_ns = np.median(dur_ns[: width * count].reshape(count, width), 1, overwrite_input=True)
    first = int(np.abs(medians_ns - p50_ns).argmin()) * width
    return series[slice(first, first + width) if kept is None else kept[first : first + width]]
