"""Where spans' time went. A wait for another thread goes on in that thread's time."""

from collections.abc import Collection

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.analysis.timelines.build import Timelines
from tailcause.analysis.timelines.overlay import cut
from tailcause.model.states import OWN_DOING, State
from tailcause.model.tables import Floats, Ints, Table, convert, groups, is_in, joined

# `first_call` is the Call in which the span's own thread waited, where `hops` is not 0.
PIECES = np.dtype(
    [
        ("start_ns", "i8"),
        ("end_ns", "i8"),
        ("dur_ns", "f8"),
        ("tid", "u4"),
        ("who", "u4"),
        ("what", "u4"),
        ("span", "u4"),
        ("state", "u1"),
        ("hops", "u1"),
        ("first_call", "u1"),
    ]
)


def pieces(timelines: Timelines, spans: Table, tids: Ints, weights: Floats) -> Table:
    """Splits the spans' weighted time into pieces that add up to it."""
    taken_ns = spans["start_ns"] + spans["queue_ns"]
    dur_ns = (spans["end_ns"] - taken_ns) * weights
    whole = convert(spans, PIECES, tid=tids, span=np.arange(len(spans)))
    waits = convert(whole, PIECES, start_ns=taken_ns, dur_ns=dur_ns, who=tids, state=State.UNSEEN)
    queued = convert(
        whole, PIECES, end_ns=taken_ns, dur_ns=spans["queue_ns"] * weights, state=State.QUEUED
    )
    done = [np.zeros(0, PIECES), queued[spans["queue_ns"] > 0]]
    for hops in range(T.MAX_HOPS + 1):
        split = [
            _split(waits.take(rows), timelines[tid], hops)
            for tid, rows in groups(waits["who"]).items()
        ]
        found = joined([done[0], *(parts for parts, _ in split)])
        done += [rest for _, rest in split]
        goes_on = (found["state"] == State.THREAD) & (hops < T.MAX_HOPS)
        done.append(found.compress(~goes_on))
        if not len(waits := found.compress(goes_on)):
            break
    return joined(done)


def _split(waits: Table, rows: Table, hops: int) -> tuple[Table, Table]:
    """The awaited thread's time during the waits, and what is left of them where it is unseen."""
    wait, parts = cut(rows, waits["start_ns"], waits["end_ns"])
    length_ns = np.maximum(waits["end_ns"] - waits["start_ns"], 1)
    seen_ns = np.bincount(wait, parts["dur_ns"], len(waits))
    # Where short waits are mixed, part of the other thread's time is spent waiting for this one.
    is_circular = (
        (parts["state"] == State.THREAD) & (parts["who"] == waits["tid"][wait]) & (hops > 0)
    )
    wait, parts = wait[~is_circular], parts.compress(~is_circular)
    kept_ns = np.bincount(wait, parts["dur_ns"], len(waits))
    explained = np.minimum(seen_ns / length_ns, 1) * (kept_ns > 0)
    scale = waits["dur_ns"] * explained / np.maximum(kept_ns, 1)
    first_call = (waits["what"] if hops == 1 else waits["first_call"])[wait]
    found = convert(
        parts, PIECES, dur_ns=parts["dur_ns"] * scale[wait], hops=hops, first_call=first_call
    )
    found["span"] = waits["span"][wait]
    rest = convert(waits, PIECES, dur_ns=waits["dur_ns"] * (1 - explained))
    return found, rest.compress(explained < T.WHOLE_SHARE)


def phases_of(timelines: Timelines, found: Table, waiters: Ints) -> Ints:
    """The Phase that each piece lies in, or 0. `waiters` are the threads of the pieces' spans."""
    numbers, middle_ns = np.zeros(len(found), int), (found["start_ns"] + found["end_ns"]) // 2
    for tid, rows in groups(waiters).items():
        if len(phases := timelines.phases(tid)):
            at = np.searchsorted(phases["end_ns"], middle_ns[rows], "right")
            near = phases.take(at, mode="clip")
            is_inside = (at < len(phases)) & (near["start_ns"] <= middle_ns[rows])
            numbers[rows] = near["value"] * is_inside
    return numbers


def by_state(found: Table) -> Floats:
    return np.bincount(found["state"], found["dur_ns"], len(State)).astype(float)


def by_span(found: Table, span: Ints | int, count: int) -> Floats:
    """A row for each span, and a column for each state."""
    cell = span * len(State) + own_states(found)
    return np.bincount(cell, found["dur_ns"], count * len(State)).astype(float).reshape(count, -1)


def own_states(found: Table) -> Table:
    """Another thread's work must not read as the span's own."""
    is_helping = (found["hops"] > 0) & is_in(found["state"], OWN_DOING)
    return np.where(is_helping, State.HELPER, found["state"])


def time_in_threads(
    timelines: Timelines, spans: Table, tids: Collection[int], weights: Floats
) -> Floats:
    """By state, what those threads themselves did while the spans were being served."""
    found = np.zeros(len(State))
    for tid in tids:
        span, parts = cut(timelines[tid], spans["start_ns"] + spans["queue_ns"], spans["end_ns"])
        found += np.bincount(parts["state"], parts["dur_ns"] * weights[span], len(State))
    return found
