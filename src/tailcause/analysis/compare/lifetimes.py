"""Workers that are replaced by plan, each of which starts cold."""

import numpy as np

from tailcause.analysis.breakdown.job import Job
from tailcause.model import thresholds as T
from tailcause.model.notes import Exit, Settings
from tailcause.model.verdicts import Fact


def advice(job: Job) -> Fact | None:
    """Quotes the limit on a worker's requests, if workers ended at one."""
    seen, requests = job.outline, job.requests
    pids, counts = np.unique(requests["pid"], return_counts=True)
    newest_ns = requests["end_ns"].max(initial=0)
    ended = {x.pid for x in seen.all(Exit) if x.t_ns < newest_ns and not (x.signal or x.status)}
    if not len(counts := counts[np.isin(pids, list(ended))]):
        return None
    for one in seen.all(Settings):
        limit = one.values.get("max_requests", "") if one.pid in ended else ""
        if one.of == "gunicorn" and limit.isdecimal() and counts.max() >= 0.5 * int(limit) > 0:
            is_loaded = one.values.get("preload_app") == "True"
            key = "try_max_requests" if is_loaded else "try_max_requests_or_preload"
            return Fact(key, limit=int(limit))
    usual = int(np.median(counts))
    is_limit = len(counts) > 1 and np.mean(np.abs(counts - usual) < T.NOTABLE_SHARE * usual) > 0.5
    return Fact("try_longer_lives", count=usual) if is_limit else None
