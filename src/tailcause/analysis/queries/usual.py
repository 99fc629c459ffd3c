"""The usual span: a run of spans that is like the whole, with each row labelled as a part."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tailcause.analysis.breakdown.series import Series
from tailcause.analysis.breakdown.table import by_span
from tailcause.analysis.compare import Contrast, gpu_phases, kernels
from tailcause.analysis.limits import MAX_USUAL_SPANS, READ_BLOCK_NS
from tailcause.analysis.queries import parts
from tailcause.analysis.queries.parts import LOADER, PARTS
from tailcause.analysis.replay.excerpt import Excerpt
from tailcause.analysis.replay.median import Medians
from tailcause.model import thresholds as T
from tailcause.model.profiles import PhaseShare, Share
from tailcause.model.rows import is_in, sums
from tailcause.model.sites import Place
from tailcause.model.states import State
from tailcause.model.tables import KERNEL_PHASES, Activity, Ints, Mask, Phase, Table

LEAST_LISTED_SHARE = 0.005  # of a median span
_NEEDED = ("cpu", "gpu", "unknown")  # no span is left without these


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
        self._claimed = parts.Claimed.of(self._calm)
        self._labels = parts.labelled(self._calm, self._rows, self._claimed)
        self._parts = _with_loading(self._rows, self._labels)
        by_part_ns = by_span(self._rows, self._parts, (len(dur_ns), len(PARTS)))
        self._by_part_ns = by_part_ns * (dur_ns / by_part_ns.sum(axis=1).clip(1))[:, None]

    @cached_property
    def _calm(self) -> Contrast:
        """Without an incident's spans, where those would outweigh the usual ones."""
        dur_ns = self.series.dur_ns
        is_calm = dur_ns <= T.LARGE_RISE_TIMES * np.median(dur_ns)
        if dur_ns[~is_calm].sum() < T.MINOR_SHARE * dur_ns.sum():
            return self._contrast
        return Contrast.with_nothing(self.series[is_calm])

    def parts_ns(self) -> dict[str, float]:
        """They add up to the median. Empty if only the durations are known."""
        found = self._by_part_ns[self._is_middle].sum(axis=0)
        if found[:-1].sum() <= T.NOISE_SHARE * found.sum():
            return {}
        return dict(zip(PARTS, (found * self._p50_ns / found.sum()).tolist(), strict=True))

    def shares(self) -> tuple[Share, ...]:
        """Largest first, each with the median that there would be without it."""
        found = []
        for part, ns in sorted(self.parts_ns().items(), key=lambda item: -item[1]):
            if ns >= T.NOISE_SHARE * self._p50_ns:
                share = Share(
                    part, ns, self.place(part), advice=self._claimed.advice(self._calm, part)
                )
                found.append(self._with_prediction(share))
            elif ns >= LEAST_LISTED_SHARE * self._p50_ns:
                found.append(Share(part, ns))
        return tuple(found)

    @cached_property
    def _replay(self) -> tuple[Medians, Ints]:
        excerpt = Excerpt(self.series)
        labels = parts.labelled(self._calm, excerpt.rows, self._claimed)
        return Medians(excerpt, self._whole, self._p50_ns), _with_loading(excerpt.rows, labels)

    def _with_prediction(self, share: Share) -> Share:
        if share.part in _NEEDED:
            return share
        medians, labels = self._replay
        if not (found := medians.without(share.part, labels == PARTS.index(share.part))):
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
        rows = self._rows.compress(self._parts == PARTS.index(part))
        return parts.place(c, part, rows, is_growth=reference is not None)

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
                cause = PARTS[max(by_part, key=by_part.__getitem__)]
            if phase == Phase.DATA and cause in ("cpu", "sleep", "unknown"):
                cause = LOADER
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


def _with_loading(rows: Table, labels: Ints) -> Ints:
    return np.where(rows["activity"] == Activity.LOADING, PARTS.index(LOADER), labels)


def _representative(series: Series) -> Series:
    """The excerpt whose median is nearest to that of all, short enough to be read."""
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
