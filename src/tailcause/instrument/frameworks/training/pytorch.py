"""Hooks PyTorch's optimizers, loaders and checkpoints.

The optimizer's own step hooks will not do: Dynamo traces them into a compiled step, where they
would either break the graph or never run. And cloudpickle would copy them along with an optimizer
class of `__main__`.
"""

from __future__ import annotations

import io
import sys
from typing import Any
from weakref import WeakKeyDictionary, ref

from ...interrupts import raise_if_interrupt
from ...ring import BACKWARD
from . import collectives, device, kernels, loop, numbering, phases, wrapping
from .loaders import Loaders, report_rank
from .loop import Loop, this_thread
from .wrapping import FAILED, Hook

_hook = Hook("torch", "torch", loop.forget)
# The graphs that hold a backward pass or more, each with the optimizers whose steps it holds.
_training_graphs: WeakKeyDictionary[object, list[ref[Any]]] = WeakKeyDictionary()
_captured: list[ref[Any] | None] = []  # in the capture that is in progress; None is a backward pass


def hook(torch: Any) -> None:
    compiler = getattr(torch, "compiler", None)
    is_tracing = getattr(compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
    wrapping.bypass_while(is_tracing)
    loaders, data = Loaders(_hook, torch), torch.utils.data
    optimizer, add_profiling = torch.optim.Optimizer, torch.optim.Optimizer.profile_hook_step
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    backward, save = torch.autograd.backward, torch.save
    _hook.wrap(
        (optimizer, "__init__", None, lambda *_: this_thread.loop.add_optimizer()),
        (optimizer, "load_state_dict", numbering.steps.resume_optimizer, None),
        (scaler, "step", _begin_scaled_step, Loop.end_optimizing),
        (torch.autograd, "backward", _begin_backward, _end_backward),
        (torch.nn.Module, "eval", lambda self: this_thread.loop.note_eval_mode(self), None),
        (torch.serialization, "save", _begin_save, loop.end_phase),
        (data.DataLoader, "__iter__", loaders.begin_pass, loaders.end_start),
        (data.dataloader._BaseDataLoaderIter, "__next__", loaders.begin_fetch, loaders.end_fetch),
        (data._utils.worker, "_worker_loop", lambda *_, **__: wrapping.bypass_for_good(), None),
    )
    _hook.wrap(
        (graph := torch.cuda.CUDAGraph, "capture_begin", _begin_capture, _check_capture),
        (graph, "capture_end", lambda self: self, _end_capture),
        (graph, "replay", _begin_replay, _end_replay),
    )
    phases.hook(torch)
    torch.save = torch.serialization.save
    # TorchScript knows these by their identity, and would try to compile our wrappers.
    for function, hooked in ((backward, torch.autograd.backward), (save, torch.save)):
        if name := torch.jit._builtins._find_builtin(function):
            torch.jit._builtins._register_builtin(hooked, name)

    def hook_step(step: Any) -> Any:
        hooked = _hook.around(profiled := add_profiling(step), begin_step, Loop.end_optimizing)
        if str(getattr(step, "__module__", "")).startswith("torch."):
            return hooked
        return wrapping.left_out_of_pickles(hooked, profiled, is_tracing)

    # Each class of optimizer passes its `step` through this, as its first instance is made.
    optimizer.profile_hook_step = staticmethod(hook_step)
    kernels.hook(torch)


def hide_from_dynamo(eval_frame: Any) -> None:
    try:
        in_c = sys.modules["torch"]._C._dynamo.eval_frame
        wrapping.hide_from_dynamo(eval_frame.skip_code, in_c.set_eval_frame)
        _hook.wrap((eval_frame.OptimizeContext, "__init__", phases.leave_modules_alone, None))
    except Exception as error:
        raise_if_interrupt(error)
        wrapping.bypass_for_good()
        phases.leave_modules_alone()
        loop.forget()
        raise


def hook_distributed_checkpoint(saver: Any) -> None:
    names = [name for name in ("async_save", "save_state_dict") if hasattr(saver, name)]
    _hook.wrap(*((saver, name, loop.begin_checkpoint, loop.end_phase) for name in ("save", *names)))


def begin_step(self: object, *args: object, **kwargs: object) -> tuple[Loop, object] | None:
    current = this_thread.loop
    if current.is_optimizing or current.is_loading:  # an optimizer within an optimizer
        return None
    current.is_optimizing = True
    if not (current.is_due and current.steps):
        current.begin_optimizing()
        if not current.steps:
            report_rank()
    if device.captures:
        _captured.append(ref(self))
    elif current.gpu:
        current.gpu.begin_optimizing()
    return current, self


def _begin_backward(tensors: object = None, *args: object, **kwargs: object) -> object:
    current = this_thread.loop
    if device.captures:
        _captured.append(None)
        return None
    current.begin_backward()
    collectives.begin_backward()
    if not (gpu := current.gpu) or current.is_loading or gpu.phase == BACKWARD:
        return None
    return gpu, gpu.begin_backward(tensors)


def _end_backward(token: tuple[phases.Phases, Any], result: object) -> None:
    gpu, handle = token
    if handle:
        handle.remove()
    gpu.end_backward()


def _begin_capture(self: object, *args: object, **kwargs: object) -> object:
    if gpu := this_thread.loop.gpu:
        gpu.stop_watching()
    _captured.clear()
    device.captures.add(id(self))
    return self


def _check_capture(graph: object, result: object) -> None:
    if result is FAILED:
        device.captures.discard(id(graph))


def _end_capture(graph: object, result: object) -> None:
    device.captures.discard(id(graph))
    if _captured:
        _training_graphs[graph] = optimizers = [one for one in _captured if one]
        if optimizers:  # the capture ran no step
            this_thread.loop.interrupt()


def _begin_replay(self: object) -> object:
    if device.captures or (optimizers := _training_graphs.get(self)) is None:
        return None
    current = this_thread.loop
    current.begin_backward()
    if current.gpu:
        current.gpu.begin_graph()
    return current, optimizers


def _end_replay(token: tuple[Loop, list[ref[Any]]], result: object) -> None:
    current, optimizers = token
    for optimizer in optimizers:
        # The graph goes on stepping an optimizer that the job has let go of.
        current.end_optimizing((current, optimizer() or optimizer), result)
    if current.gpu and not optimizers:
        current.gpu.end_backward()


def _begin_scaled_step(
    self: object, optimizer: object, *args: object, **kwargs: object
) -> tuple[Loop, object] | None:
    """A step that the scaler skips took its time all the same."""
    return begin_step(optimizer)


def _begin_save(obj: object = None, f: object = None, *args: object, **kwargs: object) -> object:
    # Pickling a tensor saves it to memory.
    return None if isinstance(f, io.BytesIO) else loop.begin_checkpoint()
