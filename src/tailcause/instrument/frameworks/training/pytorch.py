"""Hooks PyTorch's optimizers, loaders and checkpoints.

The optimizer's own step hooks will not do: Dynamo traces them into a compiled step, where they
would either break the graph or never run.
"""

from __future__ import annotations

import io
import sys

from ...interrupts import raise_if_interrupt
from . import kernels, loop, wrapping
from .loaders import Loaders, report_rank
from .loop import Loop, this_thread
from .wrapping import Hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_hook = Hook("torch", "torch", loop.forget)


def hook(torch: Any) -> None:
    compiler = getattr(torch, "compiler", None)
    is_tracing = getattr(compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
    wrapping.bypass_while(is_tracing)
    loaders, data = Loaders(_hook, torch), torch.utils.data
    optimizer, add_profiling = torch.optim.Optimizer, torch.optim.Optimizer.profile_hook_step
    scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    _hook.wrap(
        (optimizer, "__init__", None, lambda *_: this_thread.loop.add_optimizer()),
        (scaler, "step", _begin_scaled_step, Loop.end_optimizing),
        (torch.autograd, "backward", Loop.begin_backward, None),
        (torch.nn.Module, "eval", lambda self: this_thread.loop.note_eval_mode(self), None),
        (torch.serialization, "save", _begin_save, loop.end_phase),
        (data.DataLoader, "__iter__", loaders.begin_pass, loaders.end_start),
        (data.dataloader._BaseDataLoaderIter, "__next__", loaders.begin_fetch, loaders.end_fetch),
        (data._utils.worker, "_worker_loop", lambda *_, **__: wrapping.bypass_for_good(), None),
    )
    torch.save = torch.serialization.save
    # Each class of optimizer passes its `step` through this, as its first instance is made.
    optimizer.profile_hook_step = staticmethod(
        lambda step: _hook.around(add_profiling(step), _begin_step, Loop.end_optimizing)
    )
    kernels.hook(torch)


def hide_from_dynamo(eval_frame: Any) -> None:
    try:
        in_c = sys.modules["torch"]._C._dynamo.eval_frame
        wrapping.hide_from_dynamo(eval_frame.skip_code, in_c.set_eval_frame)
    except Exception as error:
        raise_if_interrupt(error)
        wrapping.bypass_for_good()
        loop.forget()
        raise


def hook_distributed_checkpoint(saver: Any) -> None:
    names = [name for name in ("async_save", "save_state_dict") if hasattr(saver, name)]
    _hook.wrap(*((saver, name, loop.begin_checkpoint, loop.end_phase) for name in ("save", *names)))


def _begin_step(self: object, *args: object, **kwargs: object) -> tuple[Loop, object] | None:
    current = this_thread.loop
    if current.is_optimizing or current.is_loading:  # an optimizer within an optimizer
        return None
    current.is_optimizing = True
    if not (current.is_due and current.steps):
        current.begin_optimizing()
        if not current.steps:
            report_rank()
    return current, self


def _begin_scaled_step(
    self: object, optimizer: object, *args: object, **kwargs: object
) -> tuple[Loop, object] | None:
    """A step that the scaler skips took its time all the same."""
    return _begin_step(optimizer)


def _begin_save(obj: object = None, f: object = None, *args: object, **kwargs: object) -> object:
    # Pickling a tensor saves it to memory.
    return None if isinstance(f, io.BytesIO) else loop.begin_checkpoint()
