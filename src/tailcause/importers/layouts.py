"""Reads all that `--latency` was given, each file in the way that its kind needs."""

from itertools import chain
from pathlib import Path

import numpy as np

from tailcause.importers import latency, nccl_inspector, opening, profiler, rank_table, sheet
from tailcause.importers.layout import HOME_MADE
from tailcause.importers.log import LatencyLog
from tailcause.importers.values import Hints
from tailcause.model.errors import InputError
from tailcause.model.ranks import RankTable


def read(
    given: list[Path], hints: Hints
) -> tuple[list[LatencyLog], list[RankTable], list[LatencyLog]]:
    """A folder stands for the files in it. The last result has single ranks of the tables, in
    which a slowdown of all ranks shows."""
    logs, tables, collectives, ranked, samples = [], [], [], [], []
    for path in dict.fromkeys(file for one in given for file in _files(one)):
        opened = opening.open_file(path, hints)
        if isinstance(opened, opening.Document):
            if opened.is_trace:
                table, steps = profiler.read(path, opened.text)
                tables.append(table)
                samples.append(steps)
            else:
                collectives.append(nccl_inspector.read(path, opened.text))
            continue
        first = next(opened.sheets)
        blocks, roles = (
            chain([first], opened.sheets),
            HOME_MADE.assign(first.columns, hints.columns),
        )
        if opened.layout is HOME_MADE and {"rank", "step"} <= roles.keys() and len(first):
            ranked.append(sheet.joined(blocks, roles.values()))
            tables.append(rank_table.read(ranked[-1], hints))
        else:
            del first
            logs.append(latency.gather(opened.layout, blocks, hints))
    ranks = {rank for table in tables for rank in np.unique(table.rows["rank"]).tolist()}
    if len(ranked) == len(tables) and len(ranks) < 2:  # an ordinary log, with nothing to compare
        logs, tables = logs + [latency.gather(HOME_MADE, [one], hints) for one in ranked], []
    elif ranked and (sample := rank_table.first_rank(ranked[0], hints)):
        samples.append(sample)
    return logs, tables + ([nccl_inspector.join(collectives)] if collectives else []), samples


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if any(path.glob("*.clock.arrows")):
        raise InputError(f"{path} is a recording, and no log; give it without --latency.")
    if found := sorted(file for file in path.glob("[!.]*") if file.is_file()):
        return found
    raise InputError(f"{path} is a folder with no files; give a log, or a folder of them.")
