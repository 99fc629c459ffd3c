"""Reports what a slower core cost. On shared hosts that happens all the time, so only a long
spell is an incident."""

from collections.abc import Iterator, Sequence

import numpy as np

from tailcause.diagnosis.detect import Detection, detect
from tailcause.diagnosis.incidents import Extent, extent, unknown_cause
from tailcause.model.findings import Cause
from tailcause.model.tables import SECOND, Floats, Table
from tailcause.model.units import duration

_SPELL_NS, _MIN_REMARK_SHARE = 5 * SECOND, 0.03
_TEXT = "the core ran the same work more slowly, as with a busy hyperthread or a lower clock"
_ADVICE = "give the job whole cores, or a dedicated host"


def remark(name: str, spans: Table, slowed_ns: Floats | None) -> str:
    total_ns = 0 if slowed_ns is None else float(slowed_ns.sum())
    share = total_ns / max(int((spans["end_ns"] - spans["start_ns"]).sum()), 1)
    lost = f"{name} lost {duration(total_ns)} ({share:.0%})"
    return f"CPU speed: {lost} while {_TEXT}" if share >= _MIN_REMARK_SHARE else ""


def spells(
    spans: Table, explained: Detection, cold_ns: Sequence[int]
) -> Iterator[tuple[Extent, Cause]]:
    """Those that lie clear of the explained incidents and of cold calls."""
    if explained.slowed_ns is None or not explained.slowed_ns.any():
        return
    detection, end_ns = detect(spans), spans["end_ns"]
    taken_ns = [end_ns[rows[at]] for rows in explained.incidents for at in (0, -1)]
    edges_ns = np.sort([*taken_ns, *cold_ns, *cold_ns])
    for rows in detection.incidents:
        # Odd numbers lie inside the other incidents, and even ones between them.
        before = np.searchsorted(edges_ns, end_ns[rows] - SECOND)
        is_clear = (before % 2 == 0) & (before == np.searchsorted(edges_ns, end_ns[rows] + SECOND))
        for gap in np.unique(before[is_clear]):
            spell = rows[is_clear & (before == gap)]
            size = extent(spans, detection, spell)
            is_long = detection.dur_ns[spell].sum() >= _SPELL_NS
            if is_long and explained.slowed_ns[spell].sum() > size.excess_ns / 2 > 0:
                yield size, unknown_cause(size.excess_ns, _TEXT, _ADVICE)
