"""What keeps a run's spans from telling its whole story: a cut recording, or a hang."""

from collections.abc import Iterable, Iterator

from tailcause.analysis.breakdown import open_spans, same_work
from tailcause.analysis.breakdown.job import Job
from tailcause.model.coverage import Topic
from tailcause.model.findings import NeverEnded
from tailcause.model.notes import DROPPED, Loss
from tailcause.model.rows import is_in, lengths_ns, split
from tailcause.model.tables import SECOND

_OF_SPANS = (
    "spans",
    "OTLP spans",
    "OTLP exports",
    "chunks, as the disk was slow",
    DROPPED,
)


class Completeness:
    """Of one run."""

    def __init__(self) -> None:
        self.gaps: list[str] = []
        self.longest_ns: dict[str, int] = {}  # of those that ended
        self.open_ns: dict[str, int] = {}

    def noting(self, jobs: Iterable[Job]) -> Iterator[Job]:
        for job in jobs:
            self._note(job)
            yield job

    def _note(self, job: Job) -> None:
        seen = job.outline
        self.gaps += filter(None, map(seen.unobserved.get, (Topic.RECORDING, "the end")))
        self.gaps += [f"it lost some {x.what}" for x in seen.all(Loss) if x.what in _OF_SPANS]
        spans, still_open, overdue = (
            seen["spans"],
            open_spans.still_open(seen),
            open_spans.overdue(seen),
        )
        # A request that has not failed is only in flight. A name's first span has no usual length.
        overdue = overdue[(overdue["failed"] > 0) | ~is_in(overdue["source"], same_work.REQUESTS)]
        firsts = (
            still_open[~is_in(still_open["name"], spans["name"])] if len(still_open) else overdue
        )
        for most_ns, rows in (
            (self.longest_ns, spans),
            (self.open_ns, overdue),
            (self.open_ns, firsts),
        ):
            for number, own in split(rows, "name").items():
                name = seen.label("span", number)
                most_ns[name] = max(most_ns.get(name, 0), int(lengths_ns(own).max()))


def never_ended(before: Completeness, after: Completeness) -> Iterator[NeverEnded]:
    """A recording may simply end during a checkpoint, so a hang must outlast all that ended."""
    for side, run in (("before", before), ("after", after)):
        for name, open_ns in run.open_ns.items():
            longest_ns = max(one.longest_ns.get(name, 0) for one in (before, after))
            is_hang = longest_ns > 0 and open_ns > 2 * longest_ns + open_spans.OVERDUE_MARGIN_NS
            if is_hang or name in run.longest_ns:
                yield NeverEnded(side=side, name=name, seconds=open_ns / SECOND, is_hang=is_hang)
