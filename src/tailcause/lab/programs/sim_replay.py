"""Makes a real PyTorch job's CUDA and NCCL calls again, from its profiler's trace.

The host's time between calls is the trace's. The GPU's work goes in one queue, where each piece
takes the time by which it extended the trace's busy time.
"""

import gzip
import json
import time
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from tailcause.lab.programs.sim_device import MAIN, SIDE, SPINNING_EVENT, SimulatedDevice

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_NCCL_BYTES = 1 << 20  # most traces do not say, so each of a step's collectives gets its own size
_CALL_S = 30e-6  # a longer call waited, and a shorter one is part of the trace's own time


class _Call(NamedTuple):
    is_main: bool  # the backward pass has a thread of its own
    host_s: float  # since the call before it began, less any wait in that
    make: Callable[[], object]


class Replay:
    def __init__(self, path: str, device: SimulatedDevice) -> None:
        data = Path(path).read_bytes()
        events = json.loads(gzip.decompress(data) if path.endswith(".gz") else data)["traceEvents"]
        events = sorted((one for one in events if one.get("ph") == "X"), key=lambda e: e["ts"])
        self._device, self._backward = device, ThreadPoolExecutor(1)
        self._work: dict[int, list[dict[str, Any]]] = {}
        free_us = 0.0
        for one in (one for one in events if one["cat"] in _ON_GPU):
            end_us = max(one["ts"] + one["dur"], free_us)
            one["own_ms"], free_us = (end_us - max(one["ts"], free_us)) / 1000, end_us
            self._work.setdefault(one["args"]["correlation"], []).append(one)
        streams = [one["tid"] for one in events if one["cat"] == "kernel"]
        self._main_stream = max(set(streams), key=streams.count)
        marks = (one for one in events if one["cat"] == "user_annotation")
        steps = [one for one in marks if one["name"].startswith("ProfilerStep#")]
        calls = [one for one in events if one["cat"] in ("cuda_runtime", "cuda_driver")]
        starts_us = [one["ts"] for one in calls]
        self.step_ms = sum(step["dur"] for step in steps) / len(steps) / 1000
        self._steps = [
            self._script(step, calls[slice(*(bisect_right(starts_us, t) for t in edges_us))])
            for step in steps
            for edges_us in [(step["ts"], step["ts"] + step["dur"])]
        ]

    def _script(self, step: dict[str, Any], calls: list[dict[str, Any]]) -> list[_Call]:
        script, since_us, collectives = [], step["ts"], 0
        for call in calls:
            work = self._work.get(call["args"]["correlation"], [])
            collectives += any(one["name"].startswith("nccl") for one in work)
            if make := self._maker(call["name"], work, collectives):
                host_s = max(call["ts"] - since_us, 0) / 1e6
                script.append(_Call(call["tid"] == step["tid"], host_s, make))
                is_pageable = any("Pageable" in one["name"] for one in work)
                wait_us = call["dur"] if is_pageable or "Synchronize" in call["name"] else 0
                since_us = max(since_us, call["ts"] + wait_us)
        return [*script, _Call(True, max(step["ts"] + step["dur"] - since_us, 0) / 1e6, int)]

    def _maker(
        self, name: str, work: list[dict[str, Any]], collectives: int
    ) -> Callable[[], object] | None:
        device, ms = self._device, sum(one["own_ms"] for one in work)
        what, size_bytes = (work[0]["name"], work[0]["args"].get("bytes")) if work else ("", 0)
        if what.startswith("nccl"):
            return partial(device.all_reduce, collectives * _NCCL_BYTES, max(ms, 0.001))
        if "DtoH" in what:
            return partial(device.copy_out, size_bytes, is_pinned="Pinned" in what)
        if "HtoD" in what:
            stream = MAIN if work[0]["tid"] == self._main_stream else SIDE
            return partial(device.copy_in, size_bytes, stream, is_pinned="Pinned" in what)
        if work:
            return partial(device.launch, ms)
        if name == "cudaEventQuery":
            return partial(device.is_done, SPINNING_EVENT)
        return device.wait if name.endswith("Synchronize") else None

    def step(self, number: int) -> None:
        for is_main, calls in groupby(self._steps[number % len(self._steps)], lambda x: x.is_main):
            if is_main:
                _make(list(calls))
            else:
                self._backward.submit(_make, list(calls)).result()


def _make(calls: list[_Call]) -> None:
    # By the thread's own time, so that losing the CPU delays it as it would a real job.
    due_s = time.thread_time()
    for call in calls:
        due_s += call.host_s
        while time.thread_time() < due_s:
            pass
        before_s = time.thread_time()
        call.make()
        if (took_s := time.thread_time() - before_s) > _CALL_S:
            due_s += took_s
