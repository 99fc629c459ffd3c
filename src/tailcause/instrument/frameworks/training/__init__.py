"""Hooks that find a training or inference loop's steps."""

from __future__ import annotations

HOOKS: dict[str, tuple[str, str]] = {
    "torch": ("torch", "pytorch.hook"),
    "torch._dynamo.eval_frame": ("torch", "pytorch.hide_from_dynamo"),
    "torch.distributed.checkpoint.state_dict_saver": (
        "torch",
        "pytorch.hook_distributed_checkpoint",
    ),
    "torch._dynamo.convert_frame": ("dynamo", "dynamo.hook"),
    "accelerate.data_loader": ("accelerate", "trainers.hook_accelerate_loaders"),
    "accelerate.accelerator": ("accelerate", "trainers.hook_accelerator"),
    "transformers.modeling_utils": ("transformers", "trainers.hook_pretrained"),
    "transformers.trainer": ("transformers", "trainers.hook_transformers"),
    "lightning.pytorch": ("lightning", "trainers.hook_lightning"),
    "pytorch_lightning": ("lightning", "trainers.hook_lightning"),
    "deepspeed.runtime.engine": ("deepspeed", "trainers.hook_deepspeed"),
    "jax": ("jax", "jax_calls.hook"),
}
