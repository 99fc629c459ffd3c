"""Hooks Accelerate, Transformers' Trainer, Lightning, DeepSpeed and Megatron.

They wrap methods, as a callback would show in the trainer's lists, logs and pickles.
"""

from __future__ import annotations

import sys
from typing import Any

from . import loop, numbering, settings
from .loaders import Loaders, begin_copy, end_copy
from .loop import CHECKPOINT, EVALUATION, TRAIN_STEP, Loop, this_thread
from .pytorch import begin_step
from .wrapping import Hook

_accelerate = Hook("accelerate", "accelerate", loop.forget)
_transformers = Hook("transformers", "transformers", loop.forget)
_megatron = Hook("megatron", "megatron.core", loop.forget)


def hook_accelerate_loaders(module: Any) -> None:
    """They read one batch ahead, so the loader inside them is out of step with the job."""
    from inspect import isgeneratorfunction

    kinds = module.DataLoaderShard, module.DataLoaderDispatcher
    if not all(isgeneratorfunction(kind.__iter__) for kind in kinds):
        raise TypeError("not a generator")
    loaders = Loaders(_accelerate, sys.modules["torch"])
    for kind in kinds:
        kind.__iter__ = loaders.around_generator(kind.__iter__)
    _accelerate.wrap((module, "send_to_device", begin_copy, end_copy))


def hook_accelerator(module: Any) -> None:
    _accelerate.wrap(
        (module.Accelerator, "save_state", loop.begin_checkpoint, loop.end_phase),
        (module.Accelerator, "save_model", loop.begin_checkpoint, loop.end_phase),
    )


def hook_pretrained(module: Any) -> None:
    model = module.PreTrainedModel
    _transformers.wrap((model, "save_pretrained", loop.begin_checkpoint, loop.end_phase))


def hook_transformers(module: Any) -> None:
    trainer, events = module.Trainer, module.CallbackHandler
    # A subclass may have an `evaluate` of its own, which training reaches through `_evaluate`.
    evaluating = ["evaluate", "_evaluate"] if hasattr(trainer, "_evaluate") else ["evaluate"]
    _transformers.wrap(
        (trainer, "train", _begin_leading, _end_leading),
        (events, "on_train_begin", _begin_training, _interrupt),
        (events, "on_step_begin", _begin_step, None),
        (events, "on_step_end", _end_step, None),
        (trainer, "_save_checkpoint", _begin_checkpoint, loop.end_phase),
        (trainer, "save_model", _begin_checkpoint, loop.end_phase),
        *((trainer, name, _begin_evaluation, loop.end_phase) for name in evaluating),
    )


def hook_lightning(package: Any) -> None:
    """Its steps are the optimizer's, as `global_step` counts each of several optimizers."""
    loops, saver = package.loops, package.callbacks.ModelCheckpoint
    Hook("lightning", package.__name__, loop.forget).wrap(
        (loops._FitLoop, "on_run_start", _begin_fitting, _interrupt),
        (loops._FitLoop, "on_advance_end", None, _interrupt),
        (loops._EvaluationLoop, "run", _begin_lightning_evaluation, loop.end_phase),
        (loops._PredictionLoop, "on_run_end", _end_predicting, None),
        (package.Trainer, "save_checkpoint", _begin_checkpoint, loop.end_phase),
        (saver, "_remove_checkpoint", None, _interrupt),
    )


def hook_deepspeed(module: Any) -> None:
    """ZeRO steps the job's optimizer once for each group or sub-group of parameters."""
    Hook("deepspeed", "deepspeed", loop.forget).wrap(
        (module.DeepSpeedEngine, "_take_model_step", begin_step, Loop.end_optimizing)
    )


def hook_megatron_training(checkpointing: Any) -> None:
    """Its checkpoints go through none of PyTorch's own ways to save."""
    _megatron.wrap((checkpointing, "save_checkpoint", loop.begin_checkpoint, loop.end_phase))


def hook_megatron_core(serialization: Any) -> None:
    _megatron.wrap((serialization, "save", loop.begin_checkpoint, loop.end_phase))


def hook_megatron_saver(saver: Any) -> None:
    """Megatron's own, or in later versions that of NVIDIA's resiliency package."""
    _megatron.wrap(
        (saver, "save_state_dict_async_plan", loop.begin_checkpoint, loop.end_phase),
        (saver, "save_state_dict_async_finalize", _begin_commit, loop.end_phase),
    )


def _begin_training(
    self: object, args: object = None, state: object = None, *_: object, **__: object
) -> bool:
    numbering.steps.resume(getattr(state, "global_step", None))
    settings.report_trainer(args, state)
    return True


def _begin_fitting(self: Any) -> bool:
    numbering.steps.resume(self.trainer.global_step)
    settings.report_lightning(self.trainer)
    return True


def _begin_leading(*args: object, **kwargs: object) -> Loop | None:
    """Trainer knows its steps also where DeepSpeed or another engine steps the optimizer."""
    current = this_thread.loop
    if current.is_led:
        return None
    current.is_led = Loop.has_optimizer = True
    return current


def _end_leading(current: Loop, result: object) -> None:
    current.is_led = False
    current.interrupt()


def _begin_step(*args: object, **kwargs: object) -> None:
    if this_thread.loop.is_led:
        this_thread.loop.expect_step()


def _end_step(*args: object, **kwargs: object) -> None:
    if this_thread.loop.is_led:
        this_thread.loop.end_step(TRAIN_STEP)


def _interrupt(token: object, result: object) -> None:
    if not this_thread.loop.phase_name:
        this_thread.loop.interrupt()


def _begin_checkpoint(*args: object, **kwargs: object) -> object:
    # Lightning saves from within its evaluation loop.
    return loop.begin_phase(CHECKPOINT, may_nest=True)


def _begin_commit(*args: object, **kwargs: object) -> object:
    """It comes some steps later and is much shorter, so beside it every save would look slow."""
    return loop.begin_phase("checkpoint_commit")


def _begin_evaluation(*args: object, **kwargs: object) -> object:
    return loop.begin_phase(EVALUATION)


def _begin_lightning_evaluation(self: Any) -> object:
    # The sanity check is a few batches, and would make every real evaluation look slow.
    return loop.begin_phase(EVALUATION, is_kept=not self.trainer.sanity_checking)


def _end_predicting(*args: object, **kwargs: object) -> None:
    """Lightning counts the batches, and never asks a loader for one more."""
    this_thread.loop.end_passes()
