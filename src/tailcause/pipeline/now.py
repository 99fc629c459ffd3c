"""Where a running job is now, by the latest word of each of its nodes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tailcause.analysis.ranks import standstills
from tailcause.model import units
from tailcause.model.errors import InputError, as_input_error
from tailcause.model.hangs import Group, Sighting
from tailcause.model.tables import SECOND
from tailcause.model.verdicts import JobId
from tailcause.model.waits import Wait
from tailcause.report.whereabouts import Whereabouts
from tailcause.store import status
from tailcause.store.status import Status

_SILENT_S = 75  # a recorder writes at least every 30 s, and clocks differ


def read(folder: Path) -> list[Status]:
    """Of one node's recording, or of a folder of them."""
    with as_input_error(
        f"Cannot read {folder}", "give the folder that `tailcause run` writes, as its user"
    ):
        paths = [folder] if (folder / status.NAME).exists() else sorted(folder.iterdir())
        return list(filter(None, map(status.read, paths)))


def of_folder(folder: Path, now_unix: float) -> Whereabouts:
    if not (nodes := read(folder)):
        raise InputError(
            f"{folder} has no status from any Python process; give the folder that `tailcause "
            "run` is writing, or use --pid."
        )
    found = whereabouts(nodes)
    ages_s = {one.host: now_unix - _unix(one) for one in nodes}
    is_over = all(waits[0][2] == "exited" for waits in (x.position.waits for x in found.processes))
    if is_past := is_over or min(ages_s.values()) > _SILENT_S:
        ago = units.long_duration(min(ages_s.values()) * SECOND)
        what = (
            "The job's last Python process ended"
            if is_over
            else "This is the job's last known state, from"
        )
        remark = f"{what} {ago} ago; `tailcause diagnose {folder}` has the findings."
    elif silent := [host for host, age_s in ages_s.items() if age_s > _SILENT_S]:
        remark = f"No update from {units.some(silent)} for over {_SILENT_S} s."
    else:
        remark = f"This status is up to {max(*ages_s.values(), 1):.0f} s old."
    return replace(found, remarks=[*found.remarks, remark], is_past=is_past)


def _unix(node: Status) -> float:
    return (node.t_ns + node.unix_offset_ns) / SECOND


def whereabouts(nodes: Sequence[Status]) -> Whereabouts:
    latest = {one.host: one for one in sorted(nodes, key=_unix)}  # a requeued job has two
    newest = max(map(_unix, latest.values()))
    processes = []
    for number, node in enumerate(x for x in nodes if _unix(x) > _unix(latest[x.host]) - _SILENT_S):
        # Nodes write at different times, so one that stands is taken to stand until the latest.
        is_silent = _unix(node) < newest - _SILENT_S
        heard = _unix(node) if is_silent else newest
        for one in node.positions:
            if is_silent and one.waits[0][2] != "exited":
                one = replace(one, since_ns=0, waits=[Wait(one.pid, one.role, "lost")])
            processes.append(Sighting(one, node.host, node.unix_offset_ns, heard, JobId(number)))
    leaders = [one for one in processes if one.position.role in ("rank", "main")]
    hangs = [hang for hang, _ in standstills.hangs(leaders)]
    faults = dict.fromkeys(rank for hang in hangs for rank in hang.ranks_at_fault)
    groups, remarks = list[Group](), []
    for job in standstills.by_job(leaders):
        ranks = {one.position.rank or 0: one for one in job}
        groups += standstills.grouped(ranks, faults)
        if missing := set(range(job[0].position.size)) - ranks.keys():
            remarks.append(f"No data for {units.ranks(missing)}.")
    if any(one.is_simulated for one in nodes):
        remarks.append("The GPU is simulated.")
    return Whereabouts(processes, groups, hangs, remarks)
