"""Finds the recorded spans that a log has too, under whatever name."""

from collections.abc import Iterator

import numpy as np

from tailcause.analysis import thresholds as T
from tailcause.model.notes import Rank
from tailcause.model.tables import Ints, SpanSource, Table, groups, is_in, lengths_ns
from tailcause.model.telemetry import Telemetry

_REQUESTS = (SpanSource.TRACE, SpanSource.REQUEST_HOOK, SpanSource.SOCKET)


def pairs(logged: Table, recorded: Table, seen: Telemetry) -> Iterator[tuple[Ints, Ints]]:
    """For each source, rows of the log, and the recorded rows that are the same work."""
    ranked = [note.pid for note in seen.all(Rank) if note.size > 1]  # a log has only one of them
    is_single = (recorded["count"] == 0) & ~is_in(recorded["pid"], ranked)
    for source, rows in groups(recorded["source"]).items():
        rows = rows[is_single[rows]]
        if source in _REQUESTS:
            ours, theirs = _matched(logged, recorded[rows])
            # Among many jobs, some request ends during any span.
            if not seen.origin.has_many_jobs or _are_alike(logged[ours], recorded[rows[theirs]]):
                yield ours, rows[theirs]
        elif source == SpanSource.MARKED:
            yield from _marked(logged, recorded, rows)


def _are_alike(logged: Table, recorded: Table) -> bool:
    apart_ns = np.abs(lengths_ns(logged) - lengths_ns(recorded))
    is_alike = apart_ns < np.maximum(T.TWIN_LENGTH_NS, T.MOST_SHARE * lengths_ns(logged))
    return bool(np.count_nonzero(is_alike) > T.MOST_SHARE * len(logged))


def _marked(logged: Table, recorded: Table, rows: Ints) -> Iterator[tuple[Ints, Ints]]:
    """A mark may be around a small part of the work, or around much more than one request."""
    left = np.arange(len(logged))
    names = [rows[at] for at in groups(recorded["name"][rows]).values()]
    for own in sorted(names, key=lambda own: -np.median(lengths_ns(recorded[own]))):
        ours, theirs = _matched(logged[left], recorded[own])
        if len(ours) < T.MOST_SHARE * min(len(left), len(own)) or not len(ours):
            continue
        logged_ns, marked_ns = lengths_ns(logged[left[ours]]), lengths_ns(recorded[own[theirs]])
        is_whole = (marked_ns >= T.MOST_SHARE * logged_ns) & (marked_ns < logged_ns + T.TWIN_END_NS)
        if is_whole.mean() > T.MOST_SHARE:
            yield left[ours], own[theirs]
            left = np.delete(left, ours)


def _matched(logged: Table, recorded: Table) -> tuple[Ints, Ints]:
    """Each with the one that ended nearest to it and during it, unless that one is taken."""
    left, free = (np.argsort(rows["end_ns"], kind="stable") for rows in (logged, recorded))
    ours, theirs = [left[:0]], [left[:0]]
    while len(left) and len(free):
        end_ns, wanted_ns = recorded["end_ns"][free], logged["end_ns"][left]
        after = np.searchsorted(end_ns, wanted_ns + T.TWIN_END_NS, "right")
        nearest = np.searchsorted((end_ns[:-1] + end_ns[1:]) // 2, wanted_ns)
        at = np.minimum(nearest, after - 1)
        is_during = (at >= 0) & (end_ns[at] >= logged["start_ns"][left])
        left, at = left[is_during], at[is_during]
        # Those that want the same one, as where a log's times are coarse, take the ones before it.
        at -= np.searchsorted(at, at, "right") - np.arange(len(at)) - 1
        asking = np.flatnonzero((at >= 0) & (end_ns[at.clip(0)] >= logged["start_ns"][left]))
        taken, first = np.unique(at[asking], return_index=True)
        first = asking[first]
        if not len(taken):
            break
        ours.append(left[first])
        theirs.append(free[taken])
        left, free = np.delete(left, first), np.delete(free, taken)
    return np.concatenate(ours), np.concatenate(theirs)
