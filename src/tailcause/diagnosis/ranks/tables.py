"""Late ranks from files alone, which can say who but not why."""

import numpy as np

from tailcause.diagnosis.ranks import lateness
from tailcause.model import units
from tailcause.model.errors import InputError
from tailcause.model.findings import Findings, Straggler
from tailcause.model.ranks import OPERATIONS, RankGrid, RankTable
from tailcause.model.tables import MS, Floats, Table, groups

_MAX_CELLS = 200_000_000
_BY_DESIGN = 1.1
_ADVICE = "record that rank with `tailcause run` to see why"


def compare(files: list[RankTable]) -> tuple[Findings, RankGrid]:
    rows, names, group_names = _joined(files)
    ranks, rows["rank"] = np.unique(rows["rank"], return_inverse=True)
    steps, rows["step"] = np.unique(rows["step"], return_inverse=True)
    shape = len(ranks), len(steps)
    if shape[0] * shape[1] > _MAX_CELLS:
        raise InputError(f"{shape[0]:,} ranks by {shape[1]:,} steps is too many; give a part.")
    group_of = np.zeros(len(ranks), int)
    group_of[rows["rank"]] = rows["group"]
    work = rows[rows["is_work"]]
    late_ns, by_name = np.full(shape, np.nan), {}
    for name, chosen in groups(work["name"]).items():
        part_ns = np.full(shape, np.nan)
        for inside in groups(work["group"][chosen]).values():
            sums_ns = _sums(work[chosen[inside]], shape)
            part_ns = np.fmax(part_ns, sums_ns - lateness.median(sums_ns, 0))
        late_ns = np.where(np.isnan(part_ns), late_ns, np.nan_to_num(late_ns) + part_ns)
        by_name[names[name]] = np.nansum(part_ns, axis=1)
    work_ns = _sums(work, shape)
    # Where only waits were measured, "work" is a small difference between them.
    step_ns = max(_typical(work_ns), _typical(_sums(rows, shape)) / 2)
    hosts = {rank: host for file in files for rank, host in file.hosts.items()}
    # Of two ranks, one may as well have been short, with a row missing say.
    is_pair = np.bincount(group_of)[group_of] == 2
    usual_ns = lateness.quantile(work_ns, 1, 0.2)
    rise_ns = np.where(is_pair[:, None], work_ns - usual_ns[:, None], np.inf)
    where = [hosts.get(rank) for rank in ranks.tolist()]
    found, remarks = lateness.judge(late_ns, work_ns, step_ns, where, rise_ns, least_steps=1)
    stragglers = [
        Straggler(
            rank=int(ranks[late.row]),
            excess_ms=round(late.excess_ns / MS, 1),
            cause="unknown",
            host=hosts.get(int(ranks[late.row])),
            scope=late.scope,
            evidence=(
                late.evidence,
                f"most of all in {max(by_name, key=lambda n: by_name[n][late.row])}",
            ),
            advice=_ADVICE,
        )
        for late in found
    ]
    remarks += by_design(work_ns, [group_names[group] for group in group_of.tolist()])
    remarks = [text for file in files for text in file.remarks] + remarks
    findings = Findings(spans=len(rows), stragglers=tuple(stragglers), remarks=tuple(remarks))
    return findings, RankGrid(ranks, steps, late_ns / MS)


def by_design(work_ns: Floats, group_names: list[str]) -> list[str]:
    members = lateness.members(group_names)
    levels = {group: _typical(work_ns[rows]) for group, rows in members.items()}
    usual_ns = sorted(levels.values())[(len(levels) - 1) // 2]
    return [
        f"Group {group} works {units.duration(level_ns)} a step, against "
        f"{units.duration(usual_ns)} in the usual group. Groups may differ by design, so no rank "
        "is blamed for that."
        for group, level_ns in levels.items()
        if level_ns > _BY_DESIGN * usual_ns + MS
    ][:3]


def _typical(values_ns: Floats) -> float:
    seen = values_ns[np.isfinite(values_ns)]
    return float(np.median(seen)) if len(seen) else 0


def _sums(rows: Table, shape: tuple[int, int]) -> Floats:
    cell, size = rows["rank"] * shape[1] + rows["step"], shape[0] * shape[1]
    sums_ns = np.bincount(cell, rows["dur_ns"], size).astype(float)
    return np.where(np.bincount(cell, minlength=size) > 0, sums_ns, np.nan).reshape(shape)


def _joined(files: list[RankTable]) -> tuple[Table, list[str], list[str]]:
    names = list(dict.fromkeys(name for file in files for name in file.names))
    group_names = list(dict.fromkeys(group for file in files for group in file.groups))
    parts = [np.zeros(0, OPERATIONS)]
    for file in files:
        parts.append(rows := file.rows.copy())
        for column, own, known in (
            ("name", file.names, names),
            ("group", file.groups, group_names),
        ):
            numbers = {text: number for number, text in enumerate(known)}
            rows[column] = np.array([numbers[text] for text in own])[rows[column]]
    return np.concatenate(parts), names, group_names
