"""Cuts a loop's work on its GPU into phases: data, copy, forward, backward and so on."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from functools import partial
from typing import Any
from weakref import ref

from ...ring import BACKWARD, COMMUNICATION, COPY, DATA, FORWARD, GRAPH, OPTIMIZER, OTHER
from .. import is_skipped
from . import device
from .wrapping import Hook

_HOOK_ID = -1  # PyTorch's own count up from 0
_ALWAYS_LOOK, _THEN_EVERY = 64, 16  # steps, for a job that has not used a GPU yet


class Phases:
    """One thread's. `phase` is the one in progress, as far as is known until it ends."""

    # PyTorch's hooks for all modules. A compiled function would be compiled again for one of ours.
    module_hooks: dict[int, object] | None = None

    def __init__(self, torch: Any, timeline: device.Timeline) -> None:
        self._torch, self.timeline, self._thread = torch, timeline, threading.get_ident()
        self.phase = OTHER
        self._has_batch = False  # that no module has seen yet
        self._in_forward: ref[Any] | None = None

    def begin(self, phase: int, span: device.Span | None = None) -> None:
        self._in_forward, self._has_batch = None, False
        self.timeline.mark(self.phase, span)
        self.phase = phase

    def end_span(self, name: str, start_ns: int, size: float | None = None) -> None:
        self.begin(OTHER, (name, start_ns, size))
        if name:  # the next may have no loader
            self._await_forward()

    def begin_loading(self) -> None:
        self.stop_watching()
        self.begin(DATA)

    def end_loading(self) -> None:
        self.begin(FORWARD)  # unless a module's call shows where that begins
        self._has_batch = True
        self._await_forward()

    def begin_backward(self, tensors: Any) -> Any:
        """Returns the handle of a hook, to be removed."""
        self.stop_watching()
        self.phase = FORWARD  # with the loss
        self.begin(BACKWARD)
        return self._await_gradients(tensors)

    def end_backward(self) -> None:
        self.begin(OTHER)
        self._await_forward()

    def begin_optimizing(self) -> None:
        if not self._has_batch:  # or else it has a closure, as in Lightning
            self.begin(OPTIMIZER)

    def begin_graph(self) -> None:
        self.stop_watching()
        if self._has_batch:
            self.phase = COPY
        self.begin(GRAPH)

    def finish(self) -> None:
        """Another thread may have another current device, with no context."""
        if threading.get_ident() == self._thread:
            self.stop_watching()
            self.timeline.flush()

    def stop_watching(self) -> None:
        self._in_forward = None
        if Phases.module_hooks:
            Phases.module_hooks.pop(_HOOK_ID, None)

    def _await_forward(self) -> None:
        """The hook takes itself out at the first call, so that the others cost nothing."""
        if (hooks := Phases.module_hooks) is not None and self.timeline.is_on:
            hooks[_HOOK_ID] = partial(_hook.call, self._begin_forward)

    def _begin_forward(self, module: Any, args: object) -> None:
        hooks = Phases.module_hooks
        if threading.get_ident() != self._thread or not hooks:
            return
        hook = hooks.pop(_HOOK_ID, None)
        if device.captures or hook is None:
            return
        self.phase = COPY if self._has_batch else OTHER
        self.begin(FORWARD)
        # PyTorch holds its last hook until the module returns. A mark there tells the model's work
        # from the host's where the job then reads a result, and leaves nothing on the module.
        if self.timeline.is_on and not module._forward_pre_hooks:
            self._in_forward = ref(hook, self.timeline.marker(FORWARD))

    def _await_gradients(self, tensors: Any) -> Any:
        """DDP makes the stream wait for its collectives in a callback at the end of the backward
        pass. One that is queued at its start comes before that."""
        distributed = self._torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        loss = tensors[0] if isinstance(tensors, (list, tuple)) and tensors else tensors
        node = getattr(loss, "grad_fn", None)
        if node is None or getattr(compiler, "compiled_autograd_enabled", False):
            return None
        queue = self._torch.autograd.Variable._execution_engine.queue_callback
        return node.register_prehook(lambda _: queue(partial(self.begin, COMMUNICATION)))


class _Threads(threading.local):
    phases: Phases | None = None
    looks = 0


_threads = _Threads()
_timelines: dict[int, device.Timeline] = {}  # by thread


def _stop_watching() -> None:
    if _threads.phases:
        _threads.phases.stop_watching()


_hook = Hook("gpu", "torch", _stop_watching)


def hook(torch: Any) -> None:
    Phases.module_hooks = torch.nn.modules.module._global_forward_pre_hooks


def leave_modules_alone(*args: object, **kwargs: object) -> None:
    hooks, Phases.module_hooks = Phases.module_hooks, None
    if hooks:
        hooks.pop(_HOOK_ID, None)


def of_this_thread() -> Phases | None:
    """None until the job has used a GPU."""
    if found := _threads.phases:
        return found if found.timeline.is_on else None
    _threads.looks += 1
    if _threads.looks < _ALWAYS_LOOK or _threads.looks % _THEN_EVERY == 0:
        _hook.call(_start)
    return _threads.phases


def _start() -> None:
    if is_skipped("gpu") or not (torch := sys.modules.get("torch")):
        return
    if not (timeline := device.busiest(torch)):
        return
    _threads.phases = Phases(torch, timeline)
    if not _timelines:
        atexit.register(_flush)
        if processes := sys.modules.get("multiprocessing.util"):  # its forks skip `atexit`
            processes.Finalize(None, _flush, exitpriority=0)
    _timelines[threading.get_ident()] = timeline


def _flush() -> None:
    if _threads.phases:
        _threads.phases.finish()


def _after_fork() -> None:
    """A child must not call CUDA, not even to free an event."""
    if Phases.module_hooks:
        Phases.module_hooks.pop(_HOOK_ID, None)
    for timeline in _timelines.values():
        timeline.is_on = False


os.register_at_fork(after_in_child=_after_fork)
