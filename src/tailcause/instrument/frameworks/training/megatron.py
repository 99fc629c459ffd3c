"""Marks Megatron's checkpoints, which go through none of PyTorch's own ways to save."""

from __future__ import annotations

from . import loop
from .wrapping import Hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

COMMIT = "checkpoint_commit"
_hook = Hook("megatron", "megatron.core", loop.forget)


def hook_training(checkpointing: Any) -> None:
    _hook.wrap((checkpointing, "save_checkpoint", loop.begin_checkpoint, loop.end_phase))


def hook_core(serialization: Any) -> None:
    _hook.wrap((serialization, "save", loop.begin_checkpoint, loop.end_phase))


def hook_saver(saver: Any) -> None:
    """Megatron's own, or in later versions that of NVIDIA's resiliency package."""
    _hook.wrap(
        (saver, "save_state_dict_async_plan", loop.begin_checkpoint, loop.end_phase),
        (saver, "save_state_dict_async_finalize", _begin_commit, loop.end_phase),
    )


def _begin_commit(*args: object, **kwargs: object) -> object:
    """It comes some steps later and is much shorter, so beside it every save would look slow."""
    return loop.begin_phase(COMMIT)
