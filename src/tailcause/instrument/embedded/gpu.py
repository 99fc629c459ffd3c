"""Watches the GPU's clock from a background thread, once the process has loaded CUDA."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any

_REASONS = {"power": 0x4 | 0x80, "heat": 0x20 | 0x40, "a hardware slowdown": 0x8}
_PERIOD_S = 0.25
_CUDA_MODULES = ("torch", "jax", "cupy", "onnxruntime", "tensorflow", "tensorrt")


class GpuClock:
    """NVML may be slow or hang, so a call only ever reads what the thread last saw."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._thread: threading.Thread | None = None
        self._usual_mhz = 0.0
        self._last_drop = (0, "")
        self._is_wanted = threading.Event()

    def want(self) -> None:
        if self._thread is None and any(name in sys.modules for name in _CUDA_MODULES):
            self._thread = threading.Thread(target=self._watch, name="tailcause-gpu", daemon=True)
            self._thread.start()
        if not self._is_wanted.is_set():
            self._is_wanted.set()

    def throttling_since(self, start_ns: int) -> str | None:
        at_ns, text = self._last_drop
        return text if at_ns >= start_ns - _PERIOD_S * 10**9 and text else None

    def _watch(self) -> None:
        try:
            import pynvml as nv

            nv.nvmlInit()
            # With several GPUs in sight, a sandbox's pids do not tell which is ours.
            while nv.nvmlDeviceGetCount() == 1 and self._is_wanted.wait():
                self._is_wanted.clear()
                self._sample(nv, nv.nvmlDeviceGetHandleByIndex(0))
                time.sleep(_PERIOD_S)
        except Exception:
            pass

    def _sample(self, nv: Any, handle: Any) -> None:
        mhz = nv.nvmlDeviceGetClockInfo(handle, nv.NVML_CLOCK_SM)
        mask = nv.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
        reason = next((name for name, bits in _REASONS.items() if mask & bits), None)
        if reason and mhz < 0.85 * self._usual_mhz:
            text = (
                f"the GPU's clock was down to {mhz} MHz (normally "
                f"{self._usual_mhz:.0f}) for {reason}"
            )
            self._last_drop = (time.monotonic_ns(), text)
        elif not mask & 0x1:  # not idle
            self._usual_mhz += (mhz - self._usual_mhz) * (0.05 if self._usual_mhz else 1)
