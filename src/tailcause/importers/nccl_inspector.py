"""Reads the logs of NCCL's Inspector plugin.

A collective's time includes waiting for the others, so the last rank to arrive has the shortest.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tailcause.importers.json_text import batches
from tailcause.model.errors import InputError
from tailcause.model.ranks import OPERATIONS, RankTable
from tailcause.model.units import counted


class Collective(NamedTuple):
    communicator: str
    size: int
    rank: int
    host: str
    pid: int
    name: str
    number: int
    dur_ns: float


def read(path: Path, text: str) -> list[Collective]:
    rows = (row for x in batches(path, text) for row in zip(x.lines, x.records, strict=True))
    found = []
    for line, record in rows:
        if "coll_perf" not in record:
            continue
        try:
            header, where, timing = record["header"], record["metadata"], record["coll_perf"]
            one = Collective(
                str(header["id"]),
                int(header["n_ranks"]),
                int(header["rank"]),
                str(where["hostname"]),
                int(where["pid"]),
                str(timing["coll"]),
                int(timing["coll_sn"]),
                float(timing["coll_exec_time_us"]) * 1000,
            )
            if not (0 <= one.dur_ns < 1e17 and 0 <= one.number < 2**62 and 0 <= one.rank < 2**31):
                raise ValueError("a value is out of range")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            problem = f"this NCCL Inspector record is malformed ({error!r}); delete it."
            raise InputError(f"{path}, line {line}: {problem}") from None
        found.append(one)
    if not found:
        raise InputError(
            f"{path} has no collectives; rerun with a lower NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES."
        )
    return found


def join(logs: list[list[Collective]]) -> RankTable:
    """Uses each process's busiest communicator among the largest. A process has a rank in it for
    each of its GPUs."""
    by_process: dict[tuple[str, int], dict[str, list[Collective]]] = defaultdict(dict)
    for one in (one for log in logs for one in log):
        by_process[one.host, one.pid].setdefault(one.communicator, []).append(one)
    chosen: dict[tuple[str, int, int], list[Collective]] = defaultdict(list)
    for process, used in sorted(by_process.items()):
        for one in max(used.values(), key=lambda calls: (calls[0].size, len(calls))):
            chosen[(*process, one.rank)].append(one)
    groups = list(dict.fromkeys(calls[0].communicator for calls in chosen.values()))
    # A communicator's ranks are the job's only if it spans the whole job.
    ranks = [calls[0].rank for calls in chosen.values()] if len(groups) == 1 else range(len(chosen))
    times: dict[tuple[str, str, int], dict[int, float]] = defaultdict(dict)
    for rank, calls in zip(ranks, chosen.values(), strict=True):
        for one in calls:
            times[one.communicator, one.name, one.number][rank] = one.dur_ns
    names = list(dict.fromkeys(name for _, name, _ in times))
    rows = []
    for (group, name, number), by_rank in times.items():
        longest_ns, key = max(by_rank.values()), (names.index(name), groups.index(group))
        for rank, dur_ns in by_rank.items():
            rows.append((rank, number, *key, True, longest_ns - dur_ns))
            rows.append((rank, number, *key, False, dur_ns))
    remarks = [
        f"NCCL Inspector: {counted(len(times), 'collective')} on {counted(len(chosen), 'rank')}."
    ]
    if len(groups) > 1:
        remarks.append("No NCCL communicator has all ranks, so ranks are numbered by host and pid.")
    hosts = {rank: host for rank, (host, *_) in zip(ranks, chosen, strict=True)}
    arrivals = [f"arriving at {name}" for name in names]
    return RankTable(np.array(rows, OPERATIONS), arrivals, groups, hosts, remarks)
