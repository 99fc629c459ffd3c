"""Reads a PyTorch profiler trace. A step's work is its time outside the collectives."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from tailcause.model.errors import InputError
from tailcause.model.ranks import OPERATIONS, RankTable
from tailcause.model.tables import SECOND, SPANS, Floats, table
from tailcause.model.units import counted
from tailcause.sources.files.latency import LatencyLog
from tailcause.sources.files.sheet import json_document

_STEP = re.compile(r"ProfilerStep#(\d{1,15})")
_MIN_STEPS_ALONE = 8


def read(path: Path, text: str) -> tuple[RankTable, LatencyLog | None]:
    """The second result has the steps as spans, if there are enough to find spikes in."""
    trace = json_document(path, text)
    try:
        return _read(path, trace)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{path} is not a whole profiler trace ({error!r}); export it again."
        ) from None


def _read(path: Path, trace: dict[str, Any]) -> tuple[RankTable, LatencyLog | None]:
    steps, kernels, on_cpu = {}, [], []
    for event in trace["traceEvents"]:
        name, kind = str(event.get("name", "")), str(event.get("cat", "")).lower()
        if event.get("ph") != "X" or kind == "gpu_user_annotation":
            continue
        if step := _STEP.fullmatch(name):
            steps[int(step[1])] = float(event["ts"]), float(event["dur"])
        elif kind == "kernel" and name.lower().startswith("nccl"):
            kernels.append((float(event["ts"]), float(event["dur"])))
        elif name.startswith("gloo:"):
            on_cpu.append((float(event["ts"]), float(event["dur"])))
    if not steps:
        raise InputError(f"{path} has no steps; profile with a schedule, and call its step().")
    rank = int(trace.get("distributedInfo", {}).get("rank", 0))
    start_us, dur_us = np.array(list(steps.values())).T
    if not (np.isfinite(start_us + dur_us).all() and (dur_us >= 0).all()):
        raise ValueError("a step's time")
    waited_us = _covered(np.array(kernels or on_cpu).reshape(-1, 2), start_us, start_us + dur_us)
    rows = table(
        OPERATIONS,
        2 * len(steps),
        rank=rank,
        step=[*steps, *steps],
        name=np.repeat([0, 1], len(steps)),
        is_work=np.repeat([True, False], len(steps)),
        dur_ns=np.r_[dur_us - waited_us, waited_us] * 1000,
    )
    remark = (
        f"Rank {rank}: {counted(len(steps), 'step')} and {counted(len(kernels), 'NCCL kernel')}"
    )
    if kernels:
        longest = f"{max(dur for _, dur in kernels):,.3f}".rstrip("0").rstrip(".")
        remark += f", the longest {longest} us"
    hosts = {rank: str(trace["host_name"])} if "host_name" in trace else {}
    names = ["the time outside collectives", "collectives"]
    start_ns = int(trace.get("baseTimeNanoseconds", 0)) + (start_us * 1000).astype(np.int64)
    end_ns = start_ns + (dur_us * 1000).astype(np.int64)
    spans = table(SPANS, len(steps), start_ns=start_ns, end_ns=end_ns, size=np.nan)
    log = LatencyLog(path, spans, ["step"], ("start",), [], bool(start_ns[0] < 6e8 * SECOND))
    is_enough = len(steps) >= _MIN_STEPS_ALONE
    return RankTable(rows, names, [""], hosts, [f"{remark}."]), log if is_enough else None


def _covered(intervals: Floats, start: Floats, end: Floats) -> Floats:
    """How much of each stretch lies in any of the intervals, given as start and length."""
    if not len(intervals):
        return np.zeros(len(start))
    opens, lengths = intervals[np.argsort(intervals[:, 0])].T
    closes = np.maximum.accumulate(opens + lengths)
    opens = np.maximum(opens, np.r_[opens[0], closes[:-1]])
    totals = np.cumsum(closes - opens)
    edges = np.column_stack([opens, closes]).ravel()
    covered = np.column_stack([totals - (closes - opens), totals]).ravel()
    return np.asarray(np.interp(end, edges, covered) - np.interp(start, edges, covered))
