"""A comparison of the two runs that a user names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tailcause.analysis import node
from tailcause.analysis.breakdown.job import Job
from tailcause.analysis.detect import failures
from tailcause.analysis.limits import MAX_PROFILED_NAMES
from tailcause.analysis.queries import two_runs
from tailcause.analysis.queries.two_runs import Pool
from tailcause.importers import layouts
from tailcause.importers.values import Hints
from tailcause.model import units
from tailcause.model.columns import compact
from tailcause.model.errors import InputError
from tailcause.model.findings import Comparison
from tailcause.model.profiles import Difference
from tailcause.model.servers import BETWEEN_TOKENS, FIRST_TOKEN, NOT_STREAMED
from tailcause.model.tables import Floats
from tailcause.model.verdicts import JobId
from tailcause.pipeline import inputs, span_queries
from tailcause.pipeline.completeness import Completeness, never_ended
from tailcause.report.findings import change
from tailcause.store import format, reader

_PARTS = re.compile(rf" \(({FIRST_TOKEN}|{BETWEEN_TOKENS}|{NOT_STREAMED})\)$")
_ANY_START = "2000-01-01T00:00:00Z"  # for a log with no dates: here only its order matters


@dataclass(frozen=True)
class Compared:
    comparison: Comparison
    differences: list[Difference]  # the same as data


def compare(
    before: Path, after: Path, hints: Hints, since: str | None = None, until: str | None = None
) -> Compared:
    unobserved: list[str] = []
    remarks: list[str] = []
    runs = (before, Completeness()), (after, Completeness())
    old, new = (
        two_runs.pools(run.noting(_jobs(path, hints, run.gaps, remarks, since, until)))
        for path, run in runs
    )
    incomplete = [f"{path} is incomplete: {gap}" for path, run in runs for gap in run.gaps]
    names = [(name, name) for name in new if name in old]
    stems = [{_PARTS.sub("", name) for name in side} for side in (old, new)]
    if all(len(side) == 1 for side in stems):
        was, now = (side.pop() for side in stems)
        names = [(x, name) for name in new if (x := was + name.removeprefix(now)) in old]
        if was != now:
            unobserved.append(f"names: {now} was compared with the first run's {was}")
    for path, own, paired in ((before, old, dict(names)), (after, new, {b: a for a, b in names})):
        if not own:
            unobserved.append(f"{path} has no spans; run `tailcause diagnose` on it to see why")
        elif lone := [name for name in own if name not in paired]:
            unobserved.append(f"only {path} has spans named {units.some(lone, 5)}")
    names.sort(key=lambda pair: -sum(x.sum() for x in new[pair[1]].durations_ns))
    found = []
    for place, (was, now) in enumerate(names):
        gaps = list(_gaps(old[was], new[now]))
        is_alike = len({_ledger(pool) for pool in (old[was], new[now])}) == 1
        reads_ledger = is_alike and place < MAX_PROFILED_NAMES
        found.append(two_runs.between(old[was], new[now], reads_ledger=reads_ledger))
        unobserved += gaps
    pools = [*old.values(), *new.values()]
    comparison = Comparison(
        changes=tuple(map(change, found)),
        failed_change=failures.change(_tally(old), _tally(new)),
        incomplete=tuple(dict.fromkeys(incomplete)),
        never_ended=tuple(never_ended(*(run for _, run in runs))),
        unobserved=tuple(dict.fromkeys(unobserved)),
        simulated=any(pool.job.outline.is_simulated for pool in pools),
        remarks=tuple(remarks),
    )
    return Compared(comparison, found)


def _tally(pools: dict[str, Pool]) -> Floats:
    """Of all names, as a proxy may log a failure under a name that the good run never had."""
    wholes = (pool.tally for name, pool in pools.items() if not _PARTS.search(name))
    return sum(wholes, failures.no_tally())


def is_recorded(path: Path) -> bool:
    found = reader.find(path)
    return any(one.suffix == ".rec" or (one / format.MANIFEST).exists() for one in found)


def _jobs(
    path: Path,
    hints: Hints,
    gaps: list[str],
    remarks: list[str],
    since: str | None,
    until: str | None,
) -> Iterator[Job]:
    if not path.exists():
        raise InputError(f"{path} does not exist; give a recording, a folder of them, or a log.")
    if is_recorded(path):
        sources, unread = inputs.recordings([path])
        gaps += map(str, unread)
    else:
        hints = replace(hints, start_time=_ANY_START, wants_ids=False)
        files = layouts.read(hints, spans=[path])
        logs, samples = files.logs, files.samples
        remarks += [text for log in logs for text in log.remarks]
        logs = [replace(log, spans=compact(log.spans)) for log in logs]
        sources = inputs.of_traces(samples, []) or inputs.with_files([], logs + samples, [])
    period = span_queries.period(since, until, sources, hints)
    for number, source in enumerate(sources):
        yield from (job.during(period) for job in node.jobs(Job(source.open(), JobId(number))))


def _ledger(pool: Pool) -> str:
    return "trace" if pool.job.is_traced else pool.job.outline.origin.ledger_source


def _gaps(before: Pool, after: Pool) -> Iterator[str]:
    name = after.profile.name
    count = min(before.measured, after.measured)
    if "metrics" in (before.profile.source, after.profile.source):
        yield f"{name}: scraped metrics have no percentiles; compare requests, traces or logs"
    elif count < two_runs.MIN_P99_SPANS:
        least, what = (
            (two_runs.MIN_P99_SPANS, "p99")
            if count >= two_runs.MIN_MEDIAN_SPANS
            else (two_runs.MIN_MEDIAN_SPANS, "median")
        )
        yield f"{name}: the {what} needs {least} spans in each run, and one has only {count}"
    if _ledger(before) != _ledger(after):
        yield (
            "time breakdown: the two runs were not recorded in the same way, so only durations "
            "were compared"
        )
    elif _ledger(after) == "none":
        yield (
            "time breakdown: a log has only durations; record both with `tailcause run` to see more"
        )
