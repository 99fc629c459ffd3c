"""Loops that a framework drives, with its default settings."""

import os
from typing import Any

import torch

from . import Phase
from .model import SAMPLES, Job, Model


def trainer() -> None:
    import transformers

    model = Model(job := Job())

    def mark_backward(*_: Any) -> None:
        job.mark(Phase.BACKWARD)

    class Trainer(transformers.Trainer):  # type: ignore[misc]
        def training_step(self, *arguments: Any, **options: Any) -> Any:
            loss = super().training_step(*arguments, **options)
            job.mark(Phase.OTHER)
            return loss

    class Marks(transformers.TrainerCallback):  # type: ignore[misc]
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            job.mark(Phase.OPTIMIZER)

        def on_optimizer_step(self, *_: Any, **__: Any) -> None:
            job.mark(Phase.END)

    model.register_forward_hook(mark_backward)
    job.batch = job.batch.pin_memory()  # or pinning it again at each step would take a whole CPU
    arguments = transformers.TrainingArguments(
        os.environ["LAB_KNOBS"],
        per_device_train_batch_size=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    Trainer(
        model, arguments, data_collator=job.collate, train_dataset=SAMPLES, callbacks=[Marks]
    ).train()


def lightning() -> None:
    import lightning

    job = Job()

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Model(job)

        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return self.model(batch["x"])["loss"]

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), lr=1e-6)

        def on_before_backward(self, loss: Any) -> None:
            job.mark(Phase.BACKWARD)

        def on_before_optimizer_step(self, optimizer: Any) -> None:
            job.mark(Phase.OPTIMIZER)

        def optimizer_step(self, *arguments: Any, **options: Any) -> None:
            super().optimizer_step(*arguments, **options)
            job.mark(Phase.END)

    lightning.Trainer(
        accelerator="cuda",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), job.loader(is_pinned=True))
