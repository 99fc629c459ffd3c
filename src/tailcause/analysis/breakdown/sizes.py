"""How much work a row of spans stands for, and how long that much usually takes."""

import numpy as np

from tailcause.analysis.limits import MAX_STEPS_A_LINE
from tailcause.model import thresholds as T
from tailcause.model.columns import blockwise, constant, is_constant
from tailcause.model.rows import distinct
from tailcause.model.tables import Floats, Ints, Mask, SpanSource, Table

QUARTILES = (T.NOTABLE_SHARE, 1 - T.NOTABLE_SHARE)
OUTLIER_QUANTILE = 0.98  # calm spans hold a few stalls too
ROUGH_USUAL_QUANTILE = 0.35  # below the median, as slow spans are not yet left out
FEW_GROUPS, MANY_GROUPS = 12, 32  # enough for a mean or a quantile; more gain nothing
FAR_FENCE_POWER = 3  # Tukey's, on a log scale: a size beyond it is an incident by itself
MAX_SIZE = 1e15  # more is no amount of work


def requests_of(spans: Table) -> Ints:
    """How many each row stands for. A scraped row has their mean length."""
    if is_constant(counts := spans["count"]):
        return constant(max(counts[0], 1), len(counts), np.int64)
    return np.asarray(np.maximum(counts, 1), np.int64)


def steps_of(spans: Table) -> Floats | None:
    """A line of output may stand for several steps, and gives their number as its size."""
    if not len(spans) or spans["source"][0] != SpanSource.LINE:
        return None
    if is_constant(size := spans["size"]):
        return constant(np.fmax(size[0], 1).clip(max=MAX_STEPS_A_LINE), len(size), float)
    return np.asarray(np.fmax(size, 1).clip(max=MAX_STEPS_A_LINE))


def counts_of(spans: Table) -> Ints:
    """How many steps or requests each row stands for."""
    return requests_of(spans) if (steps := steps_of(spans)) is None else steps.astype(np.int64)


def pieces_of(spans: Table) -> Floats | None:
    """How many like pieces each span is: steps, or gaps between a logged answer's tokens."""
    if not len(spans) or spans["source"][0] != SpanSource.MARKED:
        return steps_of(spans)
    is_rest = spans["tokens"][0] > 1 and not spans["first_token_ns"].any()
    return spans["size"] - 1 if is_rest and (spans["size"] == spans["tokens"]).all() else None


def classes(size: Floats) -> Table:
    """Class 0 has the spans with no size."""
    if not len(known := size[np.isfinite(size)]):
        return constant(0, len(size), np.uint8)
    edges, spans = np.unique(known), len(known)
    count = int(np.clip(spans // FEW_GROUPS, 1, MANY_GROUPS))
    if len(edges) > max(count, min(MANY_GROUPS, spans // T.MIN_SAMPLES)):
        edges = np.unique(np.quantile(known, np.arange(count) / count, overwrite_input=True))
    return blockwise(
        lambda some: (np.searchsorted(edges, some, "right") * np.isfinite(some)).astype(np.uint8),
        size,
    )


def most_usual(size: Floats, fence_power: float) -> float:
    """A size beyond this is rare among all, and more than most stretches of spans have."""
    known = size[(size > 0) & (size < MAX_SIZE)]
    if len(known) < T.MIN_SPANS:
        return np.inf
    low, high = np.quantile(known, QUARTILES)
    blocks = np.arange(max(len(known) // MANY_GROUPS, T.MIN_SAMPLES))
    width, wider = divmod(len(known), len(blocks))
    largest = np.median(np.maximum.reduceat(known, blocks * width + np.minimum(blocks, wider)))
    return float(max(high * (high / low) ** fence_power, T.RISE_TIMES * largest))


class SizeCurve:
    """A line through the typical duration of each class and the next."""

    def __init__(self, size: Floats, dur_ns: Floats, is_calm: Mask) -> None:
        typical_ns, self._sizes, numbers = {}, [], classes(size)
        for number in distinct(numbers):
            is_member = numbers == number
            count = np.count_nonzero(calm := is_member & is_calm)
            if count < T.MIN_SAMPLES:
                typical_ns[number] = _quantile(dur_ns, is_member, ROUGH_USUAL_QUANTILE)
            else:
                most_ns = _quantile(dur_ns, calm, OUTLIER_QUANTILE)
                typical_ns[number] = np.minimum(
                    calm_ns := dur_ns[calm], most_ns, out=calm_ns
                ).mean()
            if number:
                self._sizes.append(float(size[calm if count else is_member].mean()))
        self._unsized_ns = typical_ns.get(0, np.mean(list(typical_ns.values())))
        self._sized_ns = [ns for number, ns in typical_ns.items() if number]

    def expected_ns(self, size: Floats) -> Floats:
        if not self._sizes:
            return constant(self._unsized_ns, len(size), float)
        return blockwise(self._on_line_ns, size)

    def _on_line_ns(self, size: Floats) -> Floats:
        found, known, sizes = np.full(len(size), self._unsized_ns), np.isfinite(size), self._sizes
        rise_ns = max(self._sized_ns[-1] - self._sized_ns[0], 0)
        slope = rise_ns / (sizes[-1] - sizes[0]) if rise_ns else 0
        beyond = np.maximum(size[known] - sizes[-1], 0)
        found[known] = np.interp(size[known], sizes, self._sized_ns) + slope * beyond
        return found


def _quantile(values: Floats, is_chosen: Mask, share: float) -> float:
    return float(np.quantile(values[is_chosen], share, overwrite_input=True))


def rough_ratio(size: Floats, dur_ns: Floats) -> Floats:
    """Each duration over the usual one for its size, before it is known which spans are calm."""
    return dur_ns / SizeCurve(size, dur_ns, np.zeros(len(size), bool)).expected_ns(size)
