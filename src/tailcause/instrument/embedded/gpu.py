"""Watches the GPU's clock, once the process has started CUDA.

NVML may be slow or hang, so a thread asks it. That thread runs C callables only and makes no
container, so it never starts a collection, which would run the job's finalizers there.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import struct
import time
from collections import deque
from ctypes import byref
from itertools import chain, cycle, repeat, starmap
from operator import attrgetter, not_
from typing import Any, NamedTuple

from tailcause.instrument.interrupts import raise_if_interrupt
from tailcause.model.thresholds import MINOR_SHARE

_REASONS = {"power": 0x4 | 0x80, "heat": 0x20 | 0x40, "a hardware slowdown": 0x8}
_IDLE, _SM_CLOCK = 0x1, 1
_PERIOD_S, _LOOK_PERIOD_NS = 0.25, 10**9
_READING = struct.Struct("qqQ")  # time, clock and reasons


class ClockDrop(NamedTuple):
    at_ns: int
    mhz: int
    usual_mhz: float
    reason: str


class GpuClock:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._is_started, self._next_look_ns = False, 0
        self._usual_mhz = 0.0
        self._last_drop: ClockDrop | None = None
        self._gpus = ctypes.c_uint(1)  # until NVML says
        self._readings: deque[bytes] = deque()
        self._until_wanted = _thread.allocate_lock()

    def ask_for_reading(self) -> None:
        if not self._is_started:
            if (now_ns := time.monotonic_ns()) > self._next_look_ns:
                self._next_look_ns = now_ns + _LOOK_PERIOD_NS
                self._start()
        elif self._is_the_only_gpu():
            self._take_readings()
            if self._until_wanted.locked():
                self._until_wanted.release()

    def drop_since(self, start_ns: int) -> ClockDrop | None:
        if self._is_the_only_gpu():
            self._take_readings()
        drop = self._last_drop
        return drop if drop and drop.at_ns >= start_ns - _PERIOD_S * 10**9 else None

    def _is_the_only_gpu(self) -> bool:
        """With several in sight, a sandbox's pids do not tell which is ours."""
        return self._gpus.value == 1

    def _start(self) -> None:
        """Only once CUDA has threads of its own, so that ours changes nothing for a fork."""
        try:
            cuda, unused = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD), byref(ctypes.c_uint())
            if cuda.cuDevicePrimaryCtxGetState(0, unused, unused):  # an error until it has started
                return
            self._is_started = True
            nvml = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise_if_interrupt(error)
            return
        gpu, mhz, reasons = ctypes.c_void_p(), ctypes.c_uint(), ctypes.c_ulonglong()
        setup = chain(
            starmap(nvml.nvmlInitWithFlags, [(0,)]),
            starmap(nvml.nvmlDeviceGetCount_v2, [(byref(self._gpus),)]),
            starmap(nvml.nvmlDeviceGetHandleByIndex_v2, [(0, byref(gpu))]),
        )
        times = iter(time.monotonic_ns, None)
        values = (map(attrgetter("value"), repeat(number)) for number in (mhz, reasons))
        # Each gives 0 or None unless NVML fails, which ends the thread.
        steps: list[Any] = [
            map(not_, iter(self._until_wanted.acquire, None)),
            starmap(nvml.nvmlDeviceGetClockInfo, repeat((gpu, _SM_CLOCK, byref(mhz)))),
            starmap(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, repeat((gpu, byref(reasons)))),
            map(self._readings.append, map(_READING.pack, times, *values)),
            map(time.sleep, repeat(_PERIOD_S)),
        ]
        _thread.start_new_thread(any, (chain(setup, map(next, cycle(steps))),))

    def _take_readings(self) -> None:
        while self._readings:
            at_ns, mhz, mask = _READING.unpack(self._readings.popleft())
            reason = next((name for name, bits in _REASONS.items() if mask & bits), None)
            if reason and mhz < (1 - MINOR_SHARE) * self._usual_mhz:
                self._last_drop = ClockDrop(at_ns, mhz, self._usual_mhz, reason)
            elif not mask & _IDLE:
                self._usual_mhz += (mhz - self._usual_mhz) * (0.05 if self._usual_mhz else 1)
