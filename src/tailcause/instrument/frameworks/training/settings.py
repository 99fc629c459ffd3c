"""Reads the settings that advice quotes. It calls none of the job's own code."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import marks

_THREAD_VARIABLE = "OMP_NUM_THREADS"


def _plain(owner: object, *names: str) -> dict[str, object]:
    """Those of its attributes that are plain values. A property might do anything."""
    own = getattr(owner, "__dict__", {})
    return {name: own[name] for name in names if type(own.get(name)) in (int, bool, float)}


def of_loader(loader: object) -> dict[str, object]:
    """Empty for what is no DataLoader."""
    own = getattr(loader, "__dict__", {})
    loader = own.get("base_dataloader", loader)  # Accelerate's
    found = _plain(loader, "num_workers", "pin_memory", "persistent_workers", "batch_size")
    if not found:
        return found
    sampler = vars(loader).get("batch_sampler")
    for one in (sampler, getattr(sampler, "__dict__", {}).get("batch_sampler")):
        found.update(_plain(one, "batch_size"))
    iterable = sys.modules["torch"].utils.data.IterableDataset
    found["is_iterable"] = iterable in type(vars(loader).get("dataset")).__mro__
    return found


def report_threads() -> None:
    """Once the job has computed, so that asking starts no pool."""
    if torch := sys.modules.get("torch"):
        given = os.environ.get(_THREAD_VARIABLE, "")
        marks.report_settings(
            "threads", {"count": torch.get_num_threads(), _THREAD_VARIABLE: given[:8]}
        )


def report_trainer(arguments: object, state: object) -> None:
    """The state has an interval in steps, also where it was given as a share of the run."""
    found = _plain(state, "eval_steps", "save_steps")
    found.update(_plain(arguments, "load_best_model_at_end"))
    for name in ("eval", "save"):
        if getattr(getattr(arguments, f"{name}_strategy", None), "value", None) != "steps":
            found.pop(f"{name}_steps", None)
    marks.report_settings("trainer", {"name": "Trainer", **found})


def report_lightning(trainer: Any) -> None:
    found = _plain(trainer, "val_check_interval", "check_val_every_n_epoch")
    found["batches"] = getattr(trainer, "num_training_batches", "")
    marks.report_settings("trainer", {"name": "Lightning", **found})
