"""Reads Nsight Systems' SQLite export as a profiler's trace, with NVTX ranges for its steps."""

import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from tailcause.importers import profiler
from tailcause.importers.log import LatencyLog
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.ranks import RankTable

# A global id holds the host, the process and, in its last 24 bits, the thread.
_RANGES = """SELECT e.globalTid >> 24, e.globalTid, e.start, e.end, COALESCE(e.text, s.value, '')
    FROM NVTX_EVENTS e LEFT JOIN StringIds s ON s.id = e.textId WHERE e.end > e.start
    ORDER BY e.start"""
_WORK = "SELECT {} >> 24, start, end, correlationId, {} FROM CUPTI_ACTIVITY_KIND_{}"
_KINDS = {
    "KERNEL": ("kernel", "globalPid", "(SELECT value FROM StringIds WHERE id = demangledName)"),
    "GRAPH_TRACE": ("kernel", "globalPid", "'CUDA graph'"),
    "MEMCPY": ("gpu_memcpy", "globalPid", "'Memcpy'"),
    "MEMSET": ("gpu_memset", "globalPid", "'Memset'"),
    "RUNTIME": ("cuda_runtime", "globalTid", "''"),
}
_STEP = re.compile(r"(?i)(?!.*(optim|sched|data|load|::)).*(step|iter|batch)(?!_?norm)")
_LOADER = re.compile(r"(?i)data$|.*(data.?load|load.?(data|batch)|(next|get|fetch).?batch)")
_Range = tuple[int, int, int, str]  # its thread, start, end and name


def read(path: Path, step_name: str, first_rank: int) -> list[tuple[RankTable, LatencyLog]]:
    """One for each process with steps. An export has no ranks, so they are numbered in order."""
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as base:
            return list(_processes(path, base, step_name, first_rank))
    except (sqlite3.Error, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is not a complete Nsight Systems export ({error}); export it again with "
            "`nsys export --type sqlite REPORT.nsys-rep`."
        ) from None


def _processes(
    path: Path, base: sqlite3.Connection, step_name: str, first_rank: int
) -> Iterator[tuple[RankTable, LatencyLog]]:
    tables = {name for (name,) in base.execute("SELECT name FROM sqlite_master WHERE type='table'")}
    if "StringIds" not in tables:
        raise InputError(f"{path} is SQLite, but not from Nsight; export its table as CSV.")
    ranges = defaultdict[int, list[_Range]](list)
    for process, *rest, name in base.execute(_RANGES) if "NVTX_EVENTS" in tables else ():
        # PyTorch's emit_nvtx() adds a number of its own to each operator.
        ranges[process].append((rest[0], rest[1], rest[2], str(name).partition(", ")[0]))
    step_name = _step_name(path, [one for own in ranges.values() for one in own], step_name)
    events = {x: found for x in sorted(ranges) if (found := _marked(ranges[x], step_name))}
    for kind, (category, owner, named) in _KINDS.items():
        is_there = f"CUPTI_ACTIVITY_KIND_{kind}" in tables
        rows = base.execute(_WORK.format(owner, named, kind)) if is_there else ()
        for process, start, end, launch, name in rows:
            if process in events:
                more = {"args": {"correlation": launch or 0}}
                events[process].take(_event(category, name, start, end) | more)
    about: dict[str, Any] = {}
    if "TARGET_INFO_SESSION_START_TIME" in tables:
        for (t_ns,) in base.execute("SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME"):
            about["baseTimeNanoseconds"] = t_ns
    for rank, (process, own) in enumerate(events.items(), first_rank):
        is_alone = len(events) == 1 and not first_rank
        about["distributedInfo"] = {} if is_alone else {"rank": rank}
        table, log = profiler.of_events(path, about, own)
        table.remarks.append(
            f"Rank {rank} here is process {process & 0xFFFFFF} in {path.name}, and its steps are "
            f"the NVTX ranges {step_name!r}."
        )
        yield table, log


def _stem(name: str) -> str:
    return re.sub(r"[\W_]*\d+\W*$", "", name)


def _step_name(path: Path, ranges: list[_Range], chosen: str) -> str:
    """Of the ranges that are named like steps, those that took longest."""
    total_ns = Counter[str]()
    for _, start, end, name in ranges:
        total_ns[_stem(name)] += end - start
    names = [name for name, _ in total_ns.most_common()]
    if found := [x for x in names if (x == _stem(chosen) if chosen else _STEP.match(x))]:
        return found[0]
    if names:
        raise InputError(
            f"{path} has the NVTX ranges {units.some([x[:60] for x in names], 8)}; say which are "
            "its steps with --column step=NAME."
        )
    raise InputError(
        f"{path} has no NVTX ranges that mark its steps; put each step inside "
        '`torch.cuda.nvtx.range("step")`, and run `nsys profile --trace=cuda,nvtx`.'
    )


def _marked(ranges: list[_Range], step_name: str) -> profiler.Events | None:
    """None if the process has no steps."""
    steps = [one for one in ranges if _stem(one[3]) == step_name]
    numbers = [re.sub(r"\D", "", one[3][len(step_name) :])[:15] or "0" for one in steps]
    are_numbered, events = len(set(numbers)) == len(steps), profiler.Events()
    for at, (thread, start, end, _) in enumerate(steps):
        name = f"ProfilerStep#{numbers[at] if are_numbered else at}"
        events.take(_event("user_annotation", name, start, end) | {"tid": thread})
    longest_ns = max((end - start for _, start, end, _ in steps), default=0)
    for thread, start, end, name in ranges:
        if (name := _stem(name)) != step_name and end - start <= longest_ns:
            name = "enumerate(DataLoader)" if _LOADER.match(name) else name
            events.take(_event("user_annotation", name, start, end) | {"tid": thread})
    return events if steps else None


def _event(category: str, name: str, start_ns: int, end_ns: int) -> dict[str, Any]:
    times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    return {"ph": "X", "cat": category, "name": name, **times}
