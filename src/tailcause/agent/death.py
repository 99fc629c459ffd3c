"""The last word on a target that has crashed."""

from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2s

from tailcause.model.findings import Cause, Incident
from tailcause.model.updates import Update
from tailcause.model.verdicts import Ending
from tailcause.report.phrases import how_it_ended
from tailcause.report.summary import is_urgent

_SAME_MOMENT_S = 2


def with_death(updates: list[Update], ending: Ending, host: str) -> Iterator[Update]:
    """Takes the agent's last updates. The outage that ended in the death does not close."""
    job, outage = ending.task.job, None
    for one in updates:
        is_then = one.job == job and one.incident.end > ending.unix - _SAME_MOMENT_S
        if is_then and is_urgent(one.incident) and (not outage or outage.id == one.incident.id):
            outage = one.incident
        else:
            yield one
    was_open = outage is not None and not any(
        one.incident.id == outage.id and one.state == "open" and not one.is_worse for one in updates
    )
    outage = outage or _plain(ending, host)
    first, *others = outage.causes
    evidence = tuple(dict.fromkeys((how_it_ended(ending), *first.evidence)))
    causes = (replace(first, evidence=evidence), *others)
    yield Update(job, "open", replace(outage, causes=causes), was_open, is_down=True)


def _plain(ending: Ending, host: str) -> Incident:
    """For a job that had no requests."""
    cause = Cause(
        cause="unknown", excess_ms=None, confidence=0, advice="read the process's last output"
    )
    return Incident(
        id=blake2s(f"{host} {ending.exit}".encode(), digest_size=5).hexdigest(),
        name=ending.task.process_comm,
        host=host,
        start=ending.unix,
        end=ending.unix,
        slow_spans=0,
        excess_ms=0,
        normal_ms=0,
        worst_ms=0,
        method="exit",
        ruled_out=(),
        causes=(cause,),
    )
