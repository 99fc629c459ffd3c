"""A server's load: how many requests came, and how many it could serve."""

import numpy as np

from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.breakdown.sizes import MANY_GROUPS
from tailcause.analysis.compare import bottleneck, in_line
from tailcause.analysis.compare.scope import Scope
from tailcause.analysis.compare.usage import SLICE_NS
from tailcause.analysis.limits import READ_BLOCK_NS
from tailcause.analysis.window import Window
from tailcause.model import thresholds as T
from tailcause.model.profiles import Load
from tailcause.model.rows import lengths_ns
from tailcause.model.tables import SECOND, Activity, Level, SpanSource, Table
from tailcause.model.verdicts import Fact, Slowdown


def of(job: Job, incidents: list[Slowdown]) -> Load | None:
    """What one request needs of the bottleneck is measured in calm time, and gives the capacity."""
    requests = job.users_requests
    if len(requests) < T.MIN_SPANS or requests["count"].any():
        return None
    per_s = (len(requests) - 1) * SECOND / max(int(np.ptp(requests["start_ns"])), 1)
    kept = requests.compress(~job.lacks(Level.WAITS, requests) & (requests["failed"] == 0))
    if len(kept) < T.MIN_SPANS or not job.has_ledger:
        return Load(per_s)
    end_ns = kept["end_ns"]
    counts = np.searchsorted(end_ns, end_ns + READ_BLOCK_NS) - np.arange(len(kept))
    first = int(counts.argmax())
    whole = Window(end_ns[[first]], end_ns[[first + counts[first] - 1]])
    window = job.with_waits(whole) or whole
    if troubled := [(x.start_ns, x.end_ns) for x in incidents if x.parts[0].cause != "queueing"]:
        window = window.without(Window(*np.array(troubled).T)) or window
    scope = Scope(job, window.start_ns, window.end_ns)
    found = bottleneck.of(scope, window, job.requests)
    served = window.count(np.asarray(end_ns))
    lined = _by_line(scope, window, requests)
    if lined and lined[0] < min(per_s, served / window.length_s):  # it was slowed by a trouble
        lined = None
    if lined and (not found or lined[0] < served / window.length_s / found.utilisation):
        return Load(
            per_s, per_s / lined[0], lined[0], Fact("text", text=lined[1].what), lined[1].place
        )
    # What a nearly idle server spends is mostly not for its requests.
    if not found or served < T.MIN_SPANS or found.utilisation < T.NOISE_SHARE:
        return Load(per_s)
    # Python's threads may take turns for the GIL, which only the probes can tell.
    is_python = requests["source"][0] == SpanSource.REQUEST_HOOK
    processes = len(np.unique(requests["pid"]))
    if (
        is_python
        and found.is_cpus
        and not scope.has_probes
        and found.what.values["count"] > processes
    ):
        return Load(per_s)
    capacity_per_s = served / window.length_s / found.utilisation
    place = bottleneck.busiest(scope, window, found.tids)[0]
    # Most of a request's time may be spent elsewhere, behind a limit that it has not yet reached.
    served_ns = np.median(lengths_ns(kept) - kept["queue_ns"])
    is_all = served_ns * capacity_per_s < T.MIN_REPEATS * len(found.tids) * SECOND
    return Load(per_s, per_s / capacity_per_s, capacity_per_s, found.what, place, bool(is_all))


def _by_line(scope: Scope, window: Window, requests: Table) -> tuple[float, in_line.Line] | None:
    """While some are in line for a pool, it lets through all that it can."""
    waits = scope.job_activities(Activity.WAITING, window)
    if not len(waits) or not (line := in_line.longest(scope, window.touching(requests))):
        return None
    start_ns, end_ns = Window.of(waits).padded(0, SLICE_NS).intervals()
    is_lasting = end_ns - start_ns > T.NOTABLE_SHARE * SECOND
    if line.is_held_elsewhere or not is_lasting.any():
        return None
    full = Window(start_ns[is_lasting], end_ns[is_lasting])
    if full.count(np.asarray(requests["end_ns"])) < MANY_GROUPS:
        return None
    return full.count(np.asarray(requests["end_ns"])) / full.length_s, line
