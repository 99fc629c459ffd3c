"""Stores times as differences, and the ledger, which is most of a recording, in microseconds.

Rounding each edge and not each duration keeps a slice's rows adding up to its length.
"""

from collections.abc import Callable

import numpy as np

from tailcause.model.tables import LEDGER, Mask, Table, convert

SliceFilter = Callable[[Table, Table], Mask]  # from threads and lengths in nanoseconds

# A slice's first row has `opens` set, the gap since the end of the slice before it in the file,
# and what its length has beyond its rows' sum.
PACKED = np.dtype(
    [
        ("opens", "u1"),
        ("gap_us", "i8"),
        ("slack_us", "i8"),
        ("dur_us_low", "u1"),  # apart from the rest, as only this byte is noise
        ("dur_us_high", "i8"),
        ("tid", "u4"),
        ("who", "u4"),
        ("what", "u4"),
        ("state", "u1"),
    ]
)


class Packer:
    """One for each file."""

    def __init__(self) -> None:
        self._end_us = 0

    def pack(self, rows: Table) -> Table:
        rows = rows.take(np.argsort(rows["tid"], kind="stable"))
        start_ns, end_ns, dur_ns, tid = (rows[n] for n in ("start_ns", "end_ns", "dur_ns", "tid"))
        opens = np.ones(len(rows), bool)
        opens[1:] = (
            (start_ns[1:] != start_ns[:-1]) | (end_ns[1:] != end_ns[:-1]) | (tid[1:] != tid[:-1])
        )
        first, total_ns = np.flatnonzero(opens), np.cumsum(dur_ns)
        edge_ns = start_ns + total_ns - (total_ns - dur_ns)[first][np.cumsum(opens) - 1]
        dur_us = edge_ns // 1000 - (edge_ns - dur_ns) // 1000
        start_us, end_us = start_ns[first] // 1000, end_ns[first] // 1000
        packed = convert(
            rows, PACKED, opens=opens, dur_us_low=dur_us & 255, dur_us_high=dur_us >> 8
        )
        packed["gap_us"][first] = start_us - np.concatenate(([self._end_us], end_us[:-1]))
        packed["slack_us"][first] = end_us - start_us - np.add.reduceat(dur_us, first)
        self._end_us = int(end_us[-1])
        return packed


def as_steps(rows: Table) -> Table:
    """Sorted rows on a grid of time become runs of one number. Each batch starts anew."""
    rows = rows.copy()
    if "t_ns" in (rows.dtype.names or ()):
        rows["t_ns"][1:] = np.diff(rows["t_ns"])
    else:
        rows["end_ns"] -= rows["start_ns"]
        rows["start_ns"][1:] = np.diff(rows["start_ns"])
    return rows


def from_steps(rows: Table, batch_lengths: list[int]) -> None:
    column = "t_ns" if "t_ns" in (rows.dtype.names or ()) else "start_ns"
    for batch in np.split(rows[column], np.cumsum(batch_lengths)[:-1]):
        np.cumsum(batch, out=batch)
    if column == "start_ns":
        rows["end_ns"] += rows["start_ns"]


def unpack(columns: dict[str, Table], is_kept: SliceFilter | None = None) -> Table:
    """Takes a file's rows from its start."""
    dur_us = columns["dur_us_high"] << 8
    dur_us |= columns["dur_us_low"]
    first = np.flatnonzero(columns["opens"])
    length_us = np.add.reduceat(dur_us, first) + columns["slack_us"][first]
    end_ns, length_ns = np.cumsum(columns["gap_us"][first] + length_us) * 1000, length_us * 1000
    counts = np.diff(first, append=len(dur_us))
    chosen: slice | Mask = np.s_[:]
    if is_kept:
        kept = is_kept(columns["tid"][first], length_ns)
        chosen, counts = np.repeat(kept, counts), counts * kept
    rows = np.empty(counts.sum(), LEDGER)
    rows["start_ns"] = np.repeat(end_ns - length_ns, counts)
    rows["end_ns"], rows["dur_ns"] = np.repeat(end_ns, counts), dur_us[chosen] * 1000
    for name in ("tid", "who", "what", "state"):
        rows[name] = columns[name][chosen]
    return rows
