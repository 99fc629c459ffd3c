"""Loops that a framework drives, with its default settings."""

import os
from typing import Any

import torch

from . import Phase
from .model import SAMPLES, Harness, Model


def trainer() -> None:
    import transformers

    model = Model(harness := Harness())

    def mark_backward(*_: Any) -> None:
        harness.mark(Phase.BACKWARD)

    class Trainer(transformers.Trainer):  # type: ignore[misc]
        def training_step(self, *arguments: Any, **options: Any) -> Any:
            loss = super().training_step(*arguments, **options)
            harness.mark(Phase.OTHER)
            return loss

    class Marks(transformers.TrainerCallback):  # type: ignore[misc]
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            harness.mark(Phase.OPTIMIZER)

        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            harness.mark(Phase.END)

    model.register_forward_hook(mark_backward)
    # Or pinning it again at each step would take a whole CPU.
    harness.batch = harness.batch.pin_memory()
    arguments = transformers.TrainingArguments(
        os.environ["LAB_KNOBS"],
        per_device_train_batch_size=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    Trainer(
        model, arguments, data_collator=harness.collate, train_dataset=SAMPLES, callbacks=[Marks]
    ).train()


def lightning() -> None:
    import lightning

    harness = Harness()

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Model(harness)

        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return self.model(batch["x"])["loss"]

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), lr=1e-6)

        def on_before_backward(self, loss: Any) -> None:
            harness.mark(Phase.BACKWARD)

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            harness.mark(Phase.OPTIMIZER)

        def optimizer_step(self, *arguments: Any, **options: Any) -> None:
            super().optimizer_step(*arguments, **options)
            harness.mark(Phase.END)

    lightning.Trainer(
        accelerator="cuda",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), harness.loader(is_pinned=True))
