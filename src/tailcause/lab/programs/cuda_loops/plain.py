"""Loops that are written by hand."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from . import Phase
from .model import Harness, Model


def _optimizer(model: Any, **options: bool) -> Any:
    return torch.optim.AdamW(model.parameters(), lr=1e-6, **options)


def _train(
    harness: Harness,
    model: Any,
    optimizer: Any,
    loader: Any,
    sync_every: int = 0,
    backward: Callable[[torch.Tensor], None] = lambda loss: loss.backward(),
) -> None:
    for step, batch in enumerate(loader, 1):
        x = batch["x"].to("cuda", non_blocking=sync_every > 1)
        harness.mark(Phase.FORWARD)
        loss = model(x)["loss"]
        harness.mark(Phase.BACKWARD)
        backward(loss)
        harness.mark(Phase.OPTIMIZER)
        optimizer.step()
        harness.mark(Phase.END)
        optimizer.zero_grad()
        if sync_every and step % sync_every == 0:
            loss.item()


def every1() -> None:
    model = Model(harness := Harness())
    _train(harness, model, _optimizer(model), harness.loader(), sync_every=1)


def every50() -> None:
    model = Model(harness := Harness())
    _train(harness, model, _optimizer(model), harness.loader(is_pinned=True), sync_every=50)


def accelerate() -> None:
    from accelerate import Accelerator  # type: ignore[import-untyped]

    model, accelerator = Model(harness := Harness()), Accelerator()
    model, optimizer, loader = accelerator.prepare(model, _optimizer(model), harness.loader())
    _train(harness, model, optimizer, loader, backward=accelerator.backward)


def _join_ranks() -> int:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl", os.environ["LAB_STORE"], rank=rank, world_size=size
    )
    return rank


def ddp() -> None:
    rank = _join_ranks()
    model = torch.nn.parallel.DistributedDataParallel(Model(harness := Harness()), [rank])
    _train(harness, model, _optimizer(model), harness.loader(), sync_every=1)


def fsdp() -> None:
    from torch.distributed.fsdp import fully_shard

    _join_ranks()
    model = Model(harness := Harness())
    for module in (*model.layers[::2], model):
        fully_shard(module)
    _train(harness, model, _optimizer(model), harness.loader(), sync_every=1)


def deepspeed() -> None:
    """ZeRO-2 with two groups of parameters, for each of which it steps its optimizer."""
    _join_ranks()
    model = Model(harness := Harness())
    groups = [{"params": [x for x in model.parameters() if x.ndim == ndim]} for ndim in (1, 2)]
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    engine, *_ = import_module("deepspeed").initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    _train(harness, engine, engine, harness.loader(), sync_every=1, backward=engine.backward)


def graph() -> None:
    """The whole step is captured, as in PyTorch's "Whole-network capture"."""
    model = Model(harness := Harness())
    optimizer, loader = _optimizer(model, capturable=True), harness.loader(is_pinned=True)
    x, side, captured = harness.batch.cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(x)["loss"]
        loss.backward()
        optimizer.step()
        return loss.detach()

    harness.is_capturing = True
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(captured):
        loss = step()
    harness.is_capturing = False
    for number, batch in enumerate(loader, 1):
        x.copy_(batch["x"], non_blocking=True)
        harness.mark(Phase.OTHER)
        harness.obey_knobs()
        captured.replay()
        harness.mark(Phase.END)
        if number % 10 == 0:
            loss.item()
