"""Turns a thread's jitted calls into spans.

A step lasts from one return of the loop's main function to the next. A call returns before its work
is done, so where the loop runs ahead of the device, the `Queue` evens that out.
"""

from __future__ import annotations

import _socket
import atexit
import os
import sys
import threading
from time import monotonic_ns
from types import CodeType

from .. import marks
from . import loop as with_loaders
from . import numbering
from .jax_queue import Queue
from .loop import EVALUATION, INFERENCE_STEP, TRAIN_STEP
from .turns import Turns

_SHORTEST_IDLE_NS, _MAX_DESCRIPTORS, _MAX_FUNCTIONS = 2 * 10**6, 256, 1024


class Function:
    """A function that the job has jitted."""

    def __init__(self, name: str, code: CodeType | None, *, is_the_jobs: bool) -> None:
        self.name, self.code, self.is_the_jobs = name, code, is_the_jobs
        self.is_training = False  # it takes a gradient
        self.jaxpr_id = self.calls_in_python = 0
        self.last_step = -2  # the one in which it was last called
        self.is_occasional = False


class JaxLoop:
    def __init__(self) -> None:
        self._period: marks.Period | None = None
        self._turns, self._steps, self._queue = Turns(), 0, Queue()
        self._is_training = False
        # Servers answer on other threads, and the time between their calls is idle.
        self._may_infer = threading.current_thread() is threading.main_thread()
        self._last_length_ns = 0
        self._first_calls: dict[Function, tuple[int, int]] = {}
        self.evaluated_ns = 0  # the last sign of an evaluation since the last step

    def end_call(self, function: Function, output: object, start_ns: int = 0) -> None:
        """The start is known for a call that went through Python, as a first one does."""
        if function.is_training:
            self._end_training_call(function, start_ns)
        elif self._is_training:
            self._end_other_call(function)
        elif self._may_infer:
            self._end_inference_call(function, start_ns)
        if self._turns.leader is function:
            self._queue.watch(output)

    def begin_wait(self) -> int | None:
        return self._queue.begin_wait() if self._period else None

    def end_wait(self, start_ns: int) -> None:
        """The job has read a result, and so waited for the work before it."""
        self._queue.report_wait(start_ns, monotonic_ns())
        if self._period:
            self._queue.look(self._period)
        if self.evaluated_ns:
            self.evaluated_ns = monotonic_ns()

    def end_evaluation(self) -> None:
        if self.evaluated_ns and (period := self._period):
            marks.report_step(EVALUATION, period.start_ns, self.evaluated_ns)
            period.start_ns, self.evaluated_ns = self.evaluated_ns, 0

    def _end_training_call(self, function: Function, start_ns: int) -> None:
        if not self._is_training or not self._period:
            self._is_training = True
            self._turns.hand_to(None)
            period = self._restart(start_ns)
        else:
            period = self._period
        self.end_evaluation()
        if self._turns.take(function, TRAIN_STEP, period, monotonic_ns()):
            numbering.steps.end_step()
            self._end_step(period, TRAIN_STEP)

    def _end_other_call(self, function: Function) -> None:
        """What every step calls is part of the step, and the rest is taken for an evaluation."""
        if function.last_step != self._steps:
            is_first_round = self._steps == 1 and not self.evaluated_ns
            function.is_occasional = function.last_step < self._steps - 1 and not is_first_round
            function.last_step = self._steps
        if function.is_occasional and self._period:
            self._queue.look(self._period)
            self.evaluated_ns = monotonic_ns()

    def _end_inference_call(self, function: Function, start_ns: int) -> None:
        now_ns = monotonic_ns()
        with_loaders.this_thread.loop.is_led = True
        if not (period := self._period):
            # A function that is called once, as to make the weights, is no loop.
            if function not in self._first_calls:
                if len(self._first_calls) < _MAX_FUNCTIONS:
                    self._first_calls[function] = start_ns or now_ns, now_ns
                return
            first_start_ns, first_end_ns = self._first_calls[function]
            if not self._is_serving(now_ns - first_end_ns, is_new=True):
                marks.report_step(INFERENCE_STEP, first_start_ns, first_end_ns)
                self._turns.hand_to(function)
                self._end_step(self._restart(first_end_ns), INFERENCE_STEP)
        elif not self._is_serving(now_ns - period.start_ns) and self._turns.take(
            function, INFERENCE_STEP, period, now_ns
        ):
            self._last_length_ns = now_ns - period.start_ns
            self._end_step(period, INFERENCE_STEP)

    def _is_serving(self, length_ns: int, *, is_new: bool = False) -> bool:
        """A server may warm up before it listens, so each gap that might be idle time asks anew."""
        if is_new or length_ns > max(2 * self._last_length_ns, _SHORTEST_IDLE_NS):
            events = sys.modules.get("asyncio.events")
            if (events and events._get_running_loop()) or _is_listening():
                self._may_infer = False
                self._stop()
        return not self._may_infer

    def _end_step(self, period: marks.Period, name: str) -> None:
        self._queue.end_step(period, name)
        self._steps += 1

    def _restart(self, start_ns: int) -> marks.Period:
        with_loaders.this_thread.loop.is_led = True  # a loader then only says how long it took
        self._stop()
        self._period, self._steps, self._queue = marks.Period(), 0, Queue()
        self._period.start_ns = start_ns or self._period.start_ns
        return self._period

    def _stop(self) -> None:
        if self._period:
            self._period.drop()
        self._period = None


def _is_listening() -> bool:
    # Not by a socket object, which may change the blocking mode of the job's descriptor.
    import ctypes

    get_option, answer = ctypes.CDLL(None).getsockopt, ctypes.c_int()
    for name in os.listdir("/proc/self/fd")[:_MAX_DESCRIPTORS]:
        room = ctypes.c_uint(ctypes.sizeof(answer))
        option = _socket.SOL_SOCKET, _socket.SO_ACCEPTCONN
        if not get_option(int(name), *option, ctypes.byref(answer), ctypes.byref(room)) and answer:
            return True
    return False


class _Threads(threading.local):
    def __init__(self) -> None:
        self.loop = JaxLoop()
        self.traced_ns = 0  # when the call in progress began to be traced


this_thread = _Threads()


def forget() -> None:
    this_thread.loop._stop()
    this_thread.loop = JaxLoop()


os.register_at_fork(after_in_child=forget)
atexit.register(lambda: this_thread.loop.end_evaluation())
