"""vLLM's engine steps, each with the tokens of its batch."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from time import monotonic_ns
from types import ModuleType
from typing import Any

from ...interrupts import raise_if_interrupt
from .. import connect, hook_after_import, is_skipped, marks
from .patch import Guard, call_before, replacing

_ENGINE_MODULE = "vllm.v1.engine.core"
_OUTPUTS_MODULE = "vllm.v1.outputs"
_QUEUE_MODULE = "vllm.distributed.device_communicators.shm_broadcast"
_PLUGIN_NAME = "tailcause"


def register() -> None:
    """The `vllm.general_plugins` entry. vLLM calls it in each process, and catches nothing."""
    try:
        if is_skipped("vllm") or "_tailcause_run.instrument.frameworks.serving" in sys.modules:
            return
        function = f"{__name__}.hook_vllm"
        if core := sys.modules.get(_ENGINE_MODULE):
            connect("vllm", function, core)
        else:  # an engine that is forked from here does not load plugins again
            hook_after_import({_ENGINE_MODULE: ("vllm", function)})
    except Exception as error:
        raise_if_interrupt(error)


def _is_allowed() -> bool:
    allowed = os.environ.get("VLLM_PLUGINS")
    return allowed is None or _PLUGIN_NAME in allowed.split(",")


class _Steps:
    """Follows one scheduler.

    A step ends when its batch's output has been taken in, for which the engine waits for the GPU.
    Under async scheduling, that batch was submitted by an earlier call, and the call that collects
    it first submits a later one.
    """

    def __init__(self, scheduler: Any, guard: Guard) -> None:
        self._step: marks.Step | None = None
        self._queued_tokens = self._collected_tokens = self._preempted = 0
        schedule = scheduler.schedule

        @replacing(scheduler, "schedule")
        def noting_schedule(*args: Any, **kwargs: Any) -> Any:
            # Outside this call, requests are preempted to reset the cache, not for lack of it.
            start_ns, self._preempted = monotonic_ns(), 0
            batch = schedule(*args, **kwargs)
            guard.attempt(self._note_scheduled, batch, start_ns)
            return batch

        call_before(scheduler, "update_from_output", guard, self._note_collected)
        call_before(scheduler, "_preempt_request", guard, self._note_preempted)

    def _note_scheduled(self, batch: Any, start_ns: int) -> None:
        self._queued_tokens += batch.total_num_scheduled_tokens
        if self._preempted:
            marks.report_preempting(start_ns, monotonic_ns(), self._preempted)

    def _note_collected(self, batch: Any, *_: Any) -> None:
        self._collected_tokens += batch.total_num_scheduled_tokens
        self._queued_tokens = max(self._queued_tokens - batch.total_num_scheduled_tokens, 0)

    def _note_preempted(self, *_: Any) -> None:
        self._preempted += 1

    def begin(self) -> None:
        if self._step is None:
            self._step = marks.Step("engine_step")
            self._collected_tokens = 0

    def end(self, is_called_again: bool) -> None:
        if self._step is None:
            return
        if self._collected_tokens:
            self._step.size = self._collected_tokens
            self._step.end()
        elif self._queued_tokens and is_called_again:
            return  # it left to submit more, as after idling, and the GPU works on
        else:
            self._step.drop()
        self._step = None


def _mark_waits(engine: Any) -> None:
    """The engine may spin in these, and without probes that would pass for its own work."""

    def mark(owner: Any, name: str, report: Callable[[int, int], None]) -> None:
        if not (original := vars(owner).get(name)) or hasattr(original, "marks_waits"):
            return

        @replacing(owner, name)
        def waiting(*args: Any, **kwargs: Any) -> Any:
            start_ns = monotonic_ns()
            result = original(*args, **kwargs)
            report(start_ns, monotonic_ns())
            return result

        vars(getattr(owner, name))["marks_waits"] = True

    if output := getattr(sys.modules.get(_OUTPUTS_MODULE), "AsyncModelRunnerOutput", None):
        for kind in output.__subclasses__():
            mark(kind, "get_output", marks.report_gpu_wait)
    # With several GPUs, each has a worker process, which answers through shared memory.
    if queue := getattr(sys.modules.get(_QUEUE_MODULE), "MessageQueue", None):
        mark(queue, "dequeue", marks.report_worker_wait)
    for kind in type(engine).__mro__:
        mark(kind, "_handle_inputs_while_waiting", marks.report_worker_wait)


def hook_vllm(core: ModuleType) -> None:
    engines, guard = core.EngineCore, Guard("vllm", core)
    if hasattr(engines.step, "marks_steps"):  # by another copy of this code
        return

    def begin(engine: Any) -> _Steps | None:
        state = vars(engine.scheduler)
        if "_tailcause_steps" not in state:
            # As late as this, since a program may set the variable after importing vLLM.
            state["_tailcause_steps"] = _Steps(engine.scheduler, guard) if _is_allowed() else None
            if state["_tailcause_steps"]:
                _mark_waits(engine)
        steps: _Steps | None = state["_tailcause_steps"]
        if steps:
            steps.begin()
        return steps

    def is_called_again(engine: Any) -> bool:
        """Only an engine with a loop of its own is sure to come back for a batch at once."""
        return bool(engine.batch_queue) and hasattr(engine, "run_busy_loop")

    def hook(name: str) -> None:
        original = getattr(engines, name)

        @replacing(engines, name)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not (steps := guard.attempt(begin, self)):
                return original(self, *args, **kwargs)
            goes_on = False
            try:
                result = original(self, *args, **kwargs)
                goes_on = guard.attempt(is_called_again, self)
                return result
            finally:
                steps.end(goes_on)

        vars(getattr(engines, name))["marks_steps"] = True

    hook("step_with_batch_queue")
    hook("step")
