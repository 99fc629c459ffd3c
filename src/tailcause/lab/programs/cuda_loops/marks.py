"""The two ways in which a loop logs its device times. Both write CSV that `lab.gpu_truth` reads."""

import ctypes
import os
import time
from collections import deque
from collections.abc import Callable

import torch

from . import Phase

Mark = Callable[[Phase], None]


class _Events:
    """With CUDA events of its own, which it reads once they are done."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "w")  # noqa: SIM115 - until the process ends
        print("phase,host_ns,device_ns", file=self._file)
        self._spare: list[torch.cuda.Event] = []
        self._pending: deque[tuple[Phase, int, torch.cuda.Event]] = deque()
        self._last = self._record()
        self._last.synchronize()
        self._last_ns = time.monotonic_ns()

    def _record(self) -> torch.cuda.Event:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def mark(self, phase: Phase) -> None:
        self._pending.append((phase, time.monotonic_ns(), self._record()))
        if phase == Phase.END:
            self._write_done()

    def _write_done(self) -> None:
        while self._pending and self._pending[0][2].query():
            phase, host_ns, event = self._pending.popleft()
            self._last_ns += round(self._last.elapsed_time(event) * 1e6)
            self._spare.append(self._last)
            self._last = event
            print(int(phase), host_ns, self._last_ns, sep=",", file=self._file)
        self._file.flush()


def open_log() -> Mark:
    if path := os.environ.get("LAB_EVENT_LOG"):
        return _Events(path).mark
    # A PyDLL keeps the GIL, so that a mark changes as little as it can.
    mark: Mark = ctypes.PyDLL("libcuda.so.1").simgpu_mark
    return mark
