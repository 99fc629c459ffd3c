"""Reads all the files that a user gave, each in the way that its kind needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa

from tailcause.importers import (
    gpu_log,
    latency,
    nccl_inspector,
    nsight,
    opening,
    profiler,
    rank_table,
    raw,
)
from tailcause.importers.layout import HOME_MADE, Opened
from tailcause.importers.log import LatencyLog
from tailcause.importers.refusals import IsGpuLog
from tailcause.importers.sheet import Sheet
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.ranks import RankTable

_RANKED = {"rank", "step"}


@dataclass
class Files:
    logs: list[LatencyLog] = field(default_factory=list)
    rank_tables: list[RankTable] = field(default_factory=list)
    samples: list[LatencyLog] = field(default_factory=list)  # single ranks of those tables
    gpu_logs: list[gpu_log.GpuLog] = field(default_factory=list)
    unread: list[InputError] = field(default_factory=list)  # a folder's other files
    _collectives: list[list[nccl_inspector.Collective]] = field(default_factory=list)
    _ranked: list[Sheet] = field(default_factory=list)


def read(
    hints: Hints,
    *,
    spans: Sequence[Path] = (),
    gpus: Sequence[Path] = (),
    any_kind: Sequence[Path] = (),
) -> Files:
    """A folder stands for the files in it. One of any kind may hold other files too."""
    found = Files(gpu_logs=[gpu_log.read(raw.File(path), hints) for path in gpus])
    for path in dict.fromkeys(file for one in spans for file in _files(one)):
        _add(found, raw.File(path), hints)
    for given in dict.fromkeys(any_kind):
        errors = list(filter(None, (_try(found, x, hints) for x in _files(given))))
        if len(errors) == len(_files(given)):
            raise errors[0]
        found.unread += errors
    ranked, tables = found._ranked, found.rank_tables
    ranks = {rank for table in tables for rank in np.unique(table.rows["rank"]).tolist()}
    if len(ranked) == len(tables) and len(ranks) < 2:  # an ordinary log, with nothing to compare
        found.logs += [latency.of_sheet(HOME_MADE, one, hints) for one in ranked]
        tables.clear()
    elif ranked and (sample := rank_table.first_rank(ranked[0], hints)):
        found.samples.append(sample)
    if found._collectives:
        tables.append(nccl_inspector.join(found._collectives))
    pa.default_memory_pool().release_unused()  # or the diagnosis adds to what the blocks took
    return replace(found, logs=_apart(found.logs), _ranked=[], _collectives=[])


def _try(found: Files, path: Path, hints: Hints) -> InputError | None:
    try:
        try:
            _add(found, file := raw.File(path), hints)
        except IsGpuLog:
            found.gpu_logs.append(gpu_log.read(file, hints))
    except InputError as error:
        return error
    return None


def _add(found: Files, file: raw.File, hints: Hints) -> None:
    path, opened = file.path, opening.open_file(file, hints)
    if isinstance(opened, Opened):
        sheet, layout = latency.gather(*opened, hints), opened.layout
        if layout is HOME_MADE and layout.assign(sheet.columns, hints.columns).keys() >= _RANKED:
            found.rank_tables.append(sheet.whole_or_cut(partial(rank_table.read, hints=hints)))
            found._ranked.append(sheet)
        else:
            found.logs.append(latency.of_sheet(layout, sheet, hints))
    elif opened == "inspector":
        found._collectives.append(nccl_inspector.read(path, file.text()))
    else:
        for table, steps in (
            nsight.read(path, hints.columns.get("step", ""), len(found.samples))
            if opened == "nsight"
            else [profiler.read(path, file.text())]
        ):
            found.rank_tables.append(table)
            found.samples.append(steps)


def _apart(logs: list[LatencyLog]) -> list[LatencyLog]:
    """One job's steps come one at a time. So logs of steps that may overlap are not of one job,
    or tell of the same steps, and are not added up."""
    own = [log for log in logs if log.has_steps]
    periods = [(log.spans["start_ns"].min(), log.spans["end_ns"].max()) for log in own]
    do_overlap = any(a[0] < b[1] and b[0] < a[1] for a, b in combinations(periods, 2))
    if len(own) < 2 or not (do_overlap or any(log.is_relative for log in own)):
        return logs
    return [
        replace(log, names=[f"{x} in {log.path.name}" for x in log.names]) if log.has_steps else log
        for log in logs
    ]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if any(path.glob("*.clock.arrows")):
        raise InputError(f"{path} is a recording, not a log; pass it without --latency.")
    if found := sorted(file for file in path.glob("[!.]*") if file.is_file()):
        return found
    raise InputError(f"{path} is not a recording, and has no files; check the path.")
