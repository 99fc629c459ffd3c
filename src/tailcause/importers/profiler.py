"""Reads a PyTorch profiler trace, and splits each step by what the GPU or else the host did."""

import re
from array import array
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tailcause.importers.json_text import document
from tailcause.importers.log import LatencyLog
from tailcause.model.errors import InputError
from tailcause.model.ranks import OPERATIONS, RankTable
from tailcause.model.rows import table
from tailcause.model.tables import KERNELS, SECOND, SPANS, Floats, Ints, Table, Work
from tailcause.model.units import counted

_STEP, _OPTIMIZER, _KERNEL, _NCCL, _COPY, _GLOO, _LOADER, _OPERATOR, _MARK, _OTHER = range(10)
# Traces from 2021 have the last name of each.
_CATEGORIES = {
    "kernel": _KERNEL,
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), _COPY),
    **dict.fromkeys(("cpu_op", "operator"), _OPERATOR),
    "user_annotation": _MARK,
}
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_STEP_NAME = re.compile(r"ProfilerStep#(\d{1,15})")
_MAX_NAME_CHARS, _MAX_TIME_US = 160, 4e15


@lru_cache(maxsize=4096)
def _role(category: str, name: str) -> int:
    role = _CATEGORIES.get(category.lower(), _OTHER)
    if role == _KERNEL:
        return _NCCL if name.lower().startswith("nccl") else role
    if category == "gpu_user_annotation":
        return _OTHER
    prefixes = {"Optimizer.step#": _OPTIMIZER, "gloo:": _GLOO, "enumerate(DataLoader)": _LOADER}
    named = (found for prefix, found in prefixes.items() if name.startswith(prefix))
    return _STEP if _STEP_NAME.fullmatch(name) else next(named, role)


class Events:
    """Takes each event as it is parsed, as a trace's objects would fill many gigabytes."""

    def __init__(self) -> None:
        self._values, self._launches = array("d"), array("d")
        self.names: dict[str, int] = {"": 0}
        self._threads: dict[object, int] = {}

    def take(self, event: dict[str, Any]) -> object:
        if "ph" not in event:
            return event
        if event["ph"] != "X":
            return None
        category, name = str(event.get("cat", "")), str(event.get("name", ""))
        if category.lower() in _LAUNCHES:
            if launch := _correlation(event):
                self._launches.extend((launch, float(event["ts"])))
        elif (role := _role(category, name)) != _OTHER:
            number = self.names.setdefault(name, len(self.names))
            thread = self._threads.setdefault(event.get("tid"), len(self._threads))
            launch = _correlation(event) if role == _KERNEL else 0
            times_us = float(event["ts"]), float(event["dur"])
            self._values.extend((*times_us, role, number, thread, launch))
        return None

    def launched_us(self, kernels: Table) -> Floats:
        """Ids rise with time, so one with no record was launched after the id before it, or else
        before the trace began. With no id, a kernel's own start serves."""
        ids, t_us = np.frombuffer(self._launches).reshape(-1, 2).T
        if not len(ids):
            return np.asarray(kernels["start_us"])
        order = np.argsort(ids)
        found_us = np.r_[-np.inf, t_us[order]][
            np.searchsorted(ids[order], kernels["launch"], "right")
        ]
        return np.where(kernels["launch"] > 0, found_us, kernels["start_us"])

    def table(self) -> Table:
        """In order of their starts, and the outer before the inner."""
        names = ("start_us", "dur_us", "role", "name", "thread", "launch")
        rows = np.frombuffer(self._values, [(name, "f8") for name in names])
        if not (np.abs(rows["start_us"]) + np.abs(rows["dur_us"]) < _MAX_TIME_US).all():
            raise ValueError("an event's time")
        return rows[np.lexsort((-rows["dur_us"], rows["start_us"]))]


def _correlation(event: dict[str, Any]) -> float:
    return float(event.get("args", {}).get("correlation", 0))


def read(path: Path, text: str) -> tuple[RankTable, LatencyLog]:
    events = Events()
    try:
        trace = document(path, text, events.take)
        return of_events(path, trace, events)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} is not a complete profiler trace ({error!r}); export it again."
        ) from None


def of_events(path: Path, trace: dict[str, Any], parsed: Events) -> tuple[RankTable, LatencyLog]:
    events, names = parsed.table(), list(parsed.names)
    steps, numbers = _steps(events, names)
    if not len(steps):
        raise InputError(f"{path} has no steps; call the profiler's step() after each of them.")
    if (steps["dur_us"] < 0).any():
        raise ValueError("a step's time")
    computing = events[events["role"] == _KERNEL]
    steps = _on_device(steps, computing, parsed.launched_us(computing))
    start_ns = int(trace.get("baseTimeNanoseconds", 0)) + _ns(steps["start_us"])
    end_ns = start_ns + _ns(steps["dur_us"])
    step, kind, what, dur_us = _split(events, steps)
    edges = {"start_ns": start_ns[step], "end_ns": end_ns[step]}
    kernels = table(KERNELS, len(step), kind=kind, what=what, dur_ns=_ns(dur_us), **edges)
    spans = table(SPANS, len(steps), start_ns=start_ns, end_ns=end_ns, size=np.nan)
    if (steps["role"] == _STEP).all():
        spans["step"] = np.add(numbers, 1)
    ranks = trace.get("distributedInfo", {})
    rank = int(ranks.get("rank", 0))
    log = LatencyLog(
        path,
        spans,
        ["step"],
        ("start",),
        [],
        bool(start_ns[0] < 6e8 * SECOND),
        kernels=kernels,
        kernel_names=tuple(map(_shortened, names)),
        rank=rank if ranks and ranks.get("world_size") != 1 else None,
    )
    hosts = {rank: str(trace["host_name"])} if "host_name" in trace else {}
    return _rank_table(events, steps, numbers, rank, hosts), log


def _ns(us: Floats) -> Ints:
    """A float does not hold today's date in nanoseconds."""
    return np.asarray(us.astype(np.int64) * 1000 + np.rint(np.modf(us)[0] * 1000).astype(np.int64))


def _steps(events: Table, names: list[str]) -> tuple[Table, list[int]]:
    """With no marks, a step lasts from the end of the optimizer's to the end of its next."""
    if len(steps := events[events["role"] == _STEP]):
        steps = steps[np.sort(np.unique(steps["name"], return_index=True)[1])]
        return steps, [int(names[int(number)].partition("#")[2]) for number in steps["name"]]
    steps = events[events["role"] == _OPTIMIZER]
    steps = steps[steps["name"] == steps["name"][-1]] if len(steps) else steps
    end_us = steps["start_us"] + steps["dur_us"]
    steps = steps[1:]
    steps["start_us"], steps["dur_us"] = end_us[:-1], np.diff(end_us)
    return steps, list(range(len(steps)))


def _on_device(steps: Table, kernels: Table, launched_us: Floats) -> Table:
    """Moves each edge to when the GPU had finished the kernels launched before it. Copies and
    collectives do not count, as they may run beside many later steps."""
    order = np.argsort(launched_us)
    done_us = np.maximum.accumulate((kernels["start_us"] + kernels["dur_us"])[order])
    edges_us = np.array([steps["start_us"], steps["start_us"] + steps["dur_us"]])
    behind_us = np.r_[-np.inf, done_us][np.searchsorted(launched_us[order], edges_us)] - edges_us
    at_start_us, at_end_us = behind_us.clip(0)
    steps = steps.copy()
    steps["start_us"] += at_start_us
    steps["dur_us"] = (steps["dur_us"] + at_end_us - at_start_us).clip(0)
    return steps


def _apart(events: Table) -> tuple[Floats, Floats]:
    """Starts and ends. Time that two share goes to the one that began first."""
    end_us = np.maximum.accumulate(events["start_us"] + events["dur_us"].clip(0))
    return np.maximum(events["start_us"], np.r_[-np.inf, end_us[:-1]]), end_us


def _holder(events: Table, t_us: Floats) -> Ints:
    """The row in progress at each time, or -1."""
    start_us, end_us = _apart(events)
    row = np.searchsorted(end_us, t_us, "right")
    return np.where(np.r_[start_us, np.inf][row] <= t_us, row, -1)


def _split(events: Table, steps: Table) -> tuple[Ints, Ints, Ints, Floats]:
    """For each step, Work and name, the microseconds that nothing more important covers."""
    role = events["role"]
    is_own = events["thread"] == steps["thread"][0]
    operators, gloo = (Work.HOST, role == _OPERATOR), (Work.COMMUNICATION, role == _GLOO)
    phases = (Work.HOST, np.isin(role, (_MARK, _OPTIMIZER)))
    # Later layers cover earlier ones. Beside a GPU, a phase's name says more than an operator's.
    # On a CPU the operators are the kernels, and gloo's threads work beside them.
    has_gpu = np.isin(role, (_KERNEL, _NCCL)).any()
    layers = [operators, phases, gloo] if has_gpu else [phases, gloo, operators]
    layers += [
        (Work.LOADING, (role == _LOADER) & is_own),
        (Work.COPY, role == _COPY),
        (Work.COMMUNICATION, role == _NCCL),
        (Work.KERNEL, role == _KERNEL),
    ]
    edges_us = np.unique(
        np.concatenate(
            [*_apart(steps), *(x for _, chosen in layers for x in _apart(events[chosen]))]
        )
    )
    t_us, step = edges_us[:-1], _holder(steps, edges_us[:-1])
    kind, what = np.full(len(t_us), Work.HOST, np.int64), np.zeros(len(t_us), np.int64)
    for work, chosen in layers:
        row = _holder(rows := events[chosen], t_us)
        kind[row >= 0], what[row >= 0] = work, rows["name"][row[row >= 0]]
    shape = len(steps), len(Work), int(what.max(initial=0)) + 1
    cells = np.ravel_multi_index((step[step >= 0], kind[step >= 0], what[step >= 0]), shape)
    cells, at = np.unique(cells, return_inverse=True)
    step_of, kind_of, what_of = np.unravel_index(cells, shape)
    return step_of, kind_of, what_of, np.bincount(at, np.diff(edges_us)[step >= 0]).astype(float)


def _shortened(name: str) -> str:
    """Without a C++ kernel's return type and arguments."""
    if name.startswith(("void ", "nccl")):
        name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
        name = name.rpartition(">(")[0] + ">" if ">(" in name else name.partition("(")[0]
    return name if len(name) <= _MAX_NAME_CHARS else f"{name[:_MAX_NAME_CHARS]}..."


def _rank_table(
    events: Table, steps: Table, numbers: list[int], rank: int, hosts: dict[int, str]
) -> RankTable:
    """A step's work is its time outside the collectives."""
    kernels = events[events["role"] == _NCCL]
    start_us, end_us = _apart(kernels if len(kernels) else events[events["role"] == _GLOO])
    totals_us = np.cumsum(end_us - start_us)
    edges_us = np.column_stack([start_us, end_us]).ravel()
    covered_us = np.column_stack([totals_us - (end_us - start_us), totals_us]).ravel()
    before_us, after_us = (
        np.interp(t_us, edges_us, covered_us) if len(edges_us) else np.zeros(len(steps))
        for t_us in (steps["start_us"], steps["start_us"] + steps["dur_us"])
    )
    waited_us = after_us - before_us
    rows = table(
        OPERATIONS,
        2 * len(steps),
        rank=rank,
        step=[*numbers, *numbers],
        name=np.repeat([0, 1], len(steps)),
        is_work=np.repeat([True, False], len(steps)),
        dur_ns=np.r_[steps["dur_us"] - waited_us, waited_us] * 1000,
    )
    remark = (
        f"Rank {rank}: {counted(len(steps), 'step')} and {counted(len(kernels), 'NCCL kernel')}"
    )
    if len(kernels):
        longest = f"{kernels['dur_us'].max():,.3f}".rstrip("0").rstrip(".")
        remark += f", the longest {longest} us"
    names = ["the time outside collectives", "collectives"]
    return RankTable(rows, names, [""], hosts, [f"{remark}."])
