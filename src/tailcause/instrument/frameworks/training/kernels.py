"""For `run --kernels`: profiles a few usual steps, and a few while the job is slow.

Each capture is a file named `PID-START-END-KIND`, which is empty if it was given up.
"""

from __future__ import annotations

import atexit
import os
import warnings
from time import monotonic_ns
from typing import Any

from ....model.thresholds import MIN_LOSS_MS, MIN_SAMPLES, NOTABLE_SHARE
from ...interrupts import raise_if_interrupt
from ...trigger import Trigger
from . import loop
from .wrapping import Hook

FOLDER_VARIABLE = "TAILCAUSE_KERNELS"
STEPS, MAX_SLOW_CAPTURES, MAX_CAPTURE_NS, REST_NS = 3, 5, 5 * 10**9, 30 * 10**9
_SETTLING_STEPS, _SLOW_TIMES = 30, 1 + NOTABLE_SHARE
# A process can have only one user of CUPTI.
_OTHER_PROFILERS = ("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "KINETO_USE_DAEMON")
# Unless this is 1, CUPTI stays attached after a capture and slows every launch. Before CUDA 12.6,
# attaching it again after that can crash a job that uses CUDA graphs.
_TEARDOWN, _SAFE_TEARDOWN = "TEARDOWN_CUPTI", (12, 6)


def hook(torch: Any) -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        captures = Captures(torch, folder)
        profiler = torch.autograd.profiler
        owners = (profiler.profile, profiler.emit_nvtx, profiler.emit_itt)
        captures.hook.wrap(*((owner, "__init__", captures.make_way, None) for owner in owners))
        loop.after_step.append(lambda: captures.hook.call(captures.end_step))
        atexit.register(captures.give_up)


class Captures:
    def __init__(self, torch: Any, folder: str) -> None:
        self.hook = Hook("--kernels", "torch", self.give_up)
        self._torch, self._folder, self._pid = torch, folder, os.getpid()
        self._usual, self._last_captured = Trigger(_SLOW_TIMES), Trigger(_SLOW_TIMES)
        self._leader: object = None
        self._last_ns = self._slow_steps = self._slow_ns = 0
        self._start_ns = self._rest_until_ns = self._captured_steps = self._slow_captures = 0
        self._profiler: Any = None
        self._mark: Any = None
        self._kind, self._has_usual, self._is_starting = "", False, False
        self._is_teardown_chosen = _TEARDOWN in os.environ  # by the user, as PyTorch is yet to run
        self._has_cupti = self._has_set_teardown = False

    def make_way(self, *args: object, **kwargs: object) -> None:
        if not self._is_starting:
            self.give_up()
            self.hook.is_on = False
            self._write_file("busy")

    def end_step(self) -> None:
        self._leader = self._leader or loop.this_thread.loop
        if self._leader is not loop.this_thread.loop or self._pid != os.getpid():
            return
        cuda = self._torch.cuda
        if cuda.is_initialized() and cuda.is_current_stream_capturing():
            return  # stopping the profiler waits for the GPU, which would break the graph
        now_ns = monotonic_ns()
        took_ns, self._last_ns = now_ns - self._last_ns, now_ns
        if self._profiler:
            self._mark.__exit__(None, None, None)
            self._mark, self._captured_steps = None, self._captured_steps + 1
            is_late = now_ns + took_ns > self._start_ns + MAX_CAPTURE_NS
            if is_late or self._captured_steps == STEPS:
                self._finish()
            else:
                self._begin_mark()
        elif kind := self._capture_due(took_ns, now_ns):
            self._begin(kind)

    def _capture_due(self, took_ns: int, now_ns: int) -> str:
        """The kind of capture that is due, if any."""
        self._usual.learn(took_ns)
        if self._usual.learned < _SETTLING_STEPS or took_ns > MAX_CAPTURE_NS:
            return ""
        # Soon after a capture, only steps that are slower yet are news.
        is_resting = now_ns < self._rest_until_ns
        trigger = self._last_captured if is_resting else self._usual
        if not trigger.is_slow(took_ns):
            self._slow_steps = self._slow_ns = 0
            return "" if self._has_usual or is_resting else "usual"
        self._slow_steps += 1
        self._slow_ns += took_ns
        lost_ms = (self._slow_ns - self._slow_steps * trigger.usual_ns) / 1e6
        is_lasting = self._slow_steps >= MIN_SAMPLES and lost_ms > MIN_LOSS_MS
        if not is_lasting or self._slow_captures >= MAX_SLOW_CAPTURES:
            return ""
        self._last_captured = Trigger(_SLOW_TIMES)
        self._last_captured.learn(self._slow_ns, self._slow_steps)
        return "slow"

    def _begin(self, kind: str) -> None:
        torch = self._torch
        if torch.autograd._profiler_enabled() or any(map(os.environ.get, _OTHER_PROFILERS)):
            self.make_way()
            return
        self._has_cupti = bool(torch.cuda.is_initialized() and torch.version.cuda)
        if self._has_cupti and not (self._is_teardown_chosen or self._can_tear_down()):
            self.hook.is_on = False
            self._write_file("unsafe")
            return
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():  # or else asking for it would start CUDA
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._kind, self._start_ns, self._captured_steps = kind, monotonic_ns(), 0
        self._is_starting = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                profiler = torch.profiler.profile(activities=activities)
                profiler.start()
        finally:
            self._is_starting = False
        self._profiler, self._last_ns = profiler, monotonic_ns()
        self._begin_mark()

    def _can_tear_down(self) -> bool:
        """PyTorch sets the variable to 0 where it knows of a danger."""
        version = tuple(map(int, self._torch.version.cuda.split(".")[:2]))
        return version >= _SAFE_TEARDOWN and _TEARDOWN not in os.environ

    def _begin_mark(self) -> None:
        name = f"ProfilerStep#{self._captured_steps}"
        self._mark = self._torch.autograd.profiler.record_function(name).__enter__()

    def _finish(self) -> None:
        profiler, self._profiler = self._profiler, None
        if self._has_cupti and _TEARDOWN not in os.environ:
            os.putenv(_TEARDOWN, "1")  # and left so, as a thread of the profiler's reads it later
            self._has_set_teardown = True
        profiler.stop()
        self._write_file(self._kind, profiler)
        if self._has_cupti:
            # CUPTI detaches in the next CUDA call, and the job may make none. The GPU is idle now.
            self._torch.cuda.synchronize()
        self._has_usual |= self._kind == "usual"
        self._last_ns, self._slow_steps, self._slow_ns = monotonic_ns(), 0, 0
        if self._kind == "slow":
            self._slow_captures += 1
            self._rest_until_ns = self._last_ns + REST_NS

    def give_up(self) -> None:
        # A teardown would cut into the job's own profile, or wait for ever as the job exits.
        if self._has_set_teardown and _TEARDOWN not in os.environ:
            os.unsetenv(_TEARDOWN)
        profiler, self._profiler = self._profiler, None
        if profiler and self._pid == os.getpid():
            try:
                if self._mark:
                    self._mark.__exit__(None, None, None)
                profiler.stop()
                self._write_file(self._kind)
            except Exception as error:
                raise_if_interrupt(error)

    def _write_file(self, kind: str, profiler: Any = None) -> None:
        partial = f"{self._folder}/{self._pid}.partial"
        if profiler:
            profiler.export_chrome_trace(partial)
        else:
            open(partial, "w").close()
        os.rename(partial, f"{self._folder}/{self._pid}-{self._start_ns}-{monotonic_ns()}-{kind}")
